"""Measure the performance page's other tables: `python -m asv_bench.tables [NAME ...]`.

Each is written into the page, under a line that names this machine.
"""

import argparse
import contextlib
import io
import os
import statistics
import subprocess
import sys
import tempfile
import timeit
from collections.abc import Callable
from functools import partial

import numpy as np

import numbakit as nk
from asv_bench.benchmarks import busy, compiled, features, models, narrow
from asv_bench.benchmarks.workloads import random_floats
from asv_bench.page import DOCS, filled, measured_on
from asv_bench.tracks import Cpu

_FIRST_CALLS = {
    "A gather on all threads": "gather",
    "An LSTM": "LSTM",
    "An LSTM with its gradient": "LSTM.vjp",
    "A step function": "Recurrent",
}


def first_call_seconds(preparation: str, call: str, cache: str) -> float:
    timed = f"import time; start = time.perf_counter(); {call}; print(time.perf_counter() - start)"
    command = [sys.executable, "-c", f"{preparation}\n{timed}"]
    return float(subprocess.check_output(command, env=os.environ | {"NUMBA_CACHE_DIR": cache}))


def starting_up() -> None:
    calls = {
        title: (features.preparation(name, 1024), features.FEATURES[name][1])
        for title, name in _FIRST_CALLS.items()
    }
    if path := models.published("gtcrn_simple.onnx"):
        calls["Loading and calling GTCRN"] = (
            "import numpy as np, numbakit as nk, onnx",
            f"m = nk.load_model({str(path)!r}); m(*(np.zeros(*x) for x in m.inputs.values()))",
        )
    print("| First call | Empty cache, s | Filled cache, s |\n|---|--:|--:|")
    for title, code in calls.items():
        with tempfile.TemporaryDirectory() as cache:
            empty, *later = (first_call_seconds(*code, cache) for _ in range(4))
        print(f"| {title} | {empty:.1f} | {statistics.median(later):.2f} |")


def padding() -> None:
    print("| (T, B, I, H) | LSTM | GRU |\n|---|--:|--:|")
    for sizes in (50, 64, 256, 256), (100, 32, 128, 128), (100, 8, 128, 128):
        x, lengths = random_floats(*sizes[:3]), np.linspace(1, *sizes[:2]).round().astype(int)
        shares = []
        for layer in nk.LSTM(*sizes[2:], rng=0), nk.GRU(*sizes[2:], rng=0):
            calls = partial(layer, x, lengths=lengths), partial(layer, x)
            rounds = [[timeit.timeit(call, number=1) for call in calls] for _ in range(41)]
            shares.append(statistics.median(part / whole for part, whole in rounds))
        print(f"| {sizes} | {shares[0]:.0%} | {shares[1]:.0%} |")


TABLES: dict[str, Callable[[], None]] = {
    "starting-up": starting_up,
    "int8": narrow.main,
    "padding": padding,
    "busy": busy.main,
    "njit": compiled.main,  # last, since it leaves the process one thread
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(TABLES)}")
    names = parser.parse_args().names or list(TABLES)
    if unknown := set(names) - set(TABLES):
        parser.error(f"{', '.join(unknown)} is not one of {', '.join(TABLES)}")
    page, machine = DOCS / "performance.md", measured_on(Cpu().hardware())
    for name in sorted(names, key=list(TABLES).index):
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            TABLES[name]()
        print(section := f"{machine}\n\n{printed.getvalue().strip()}", end="\n\n", flush=True)
        text = filled(page.read_text(encoding="utf-8"), **{name: section})
        page.write_text(text, encoding="utf-8")


if __name__ == "__main__":
    main()
