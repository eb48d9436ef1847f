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
import tracemalloc
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import numbakit as nk
from asv_bench.benchmarks import busy, compiled, features, models, narrow, speed
from asv_bench.benchmarks.narrow_steps import garch
from asv_bench.benchmarks.workloads import Call, random_floats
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


def _time_ratio(first: Call, second: Call, rounds: int = 41) -> float:
    """They take turns, so that the machine's changing speed cancels."""
    times = [[timeit.timeit(call, number=1) for call in (first, second)] for _ in range(rounds)]
    return statistics.median(a / b for a, b in times)


def padding() -> None:
    print("| (T, B, I, H) | LSTM | GRU |\n|---|--:|--:|")
    for sizes in (50, 64, 256, 256), (100, 32, 128, 128), (100, 8, 128, 128):
        x, lengths = random_floats(*sizes[:3]), np.linspace(1, *sizes[:2]).round().astype(int)
        layers = nk.LSTM(*sizes[2:], rng=0), nk.GRU(*sizes[2:], rng=0)
        shares = [_time_ratio(partial(f, x, lengths=lengths), partial(f, x)) for f in layers]
        print(f"| {sizes} | {shares[0]:.0%} | {shares[1]:.0%} |")


def _train(layer: Any, x: np.ndarray, state: Any = None) -> None:
    layer.vjp(x, state)[1](x)


def long_sequences() -> None:
    print("| (T, B) | Time, ms | Peak memory with the results, MB |\n|---|--:|--:|")
    for sizes in (1000, 2000), (10000, 2000), (1000, 20000):
        x, state, weights = garch().arrays(*sizes)
        train = partial(_train, garch().layer(weights), x, state)
        _train(garch().layer(weights), x, state)  # compiles, and keeps its memory to itself
        tracemalloc.start()
        train()
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        seconds = statistics.median(timeit.repeat(train, number=1, repeat=9))
        print(f"| {sizes} | {seconds * 1e3:.0f} | {peak / 1e6:,.0f} |")


def delay_lines() -> None:
    print("| B | A call of 48,000 steps | Training on those | A stream's chunk of 64 |")
    print("|--:|--:|--:|--:|")
    layers = [nk.Recurrent(speed.echo, {}, 1, (delay,)) for delay in (3000, 3)]
    for batch in 1, 8, 64:
        x = random_floats(48000, batch, 1)
        ratios = (
            _time_ratio(*(partial(layer, x) for layer in layers)),
            _time_ratio(*(partial(_train, layer, x) for layer in layers), rounds=11),
            _time_ratio(*(partial(layer.stream(batch), x[:64]) for layer in layers), rounds=501),
        )
        print(f"| {batch} | {' | '.join(f'{ratio:.2f}' for ratio in ratios)} |")


def idle_rows() -> None:
    print("| Steps | 16 rows among 2,048, us | Those alone, us |\n|--:|--:|--:|")
    layer = nk.LSTM(64, 128, rng=0)
    for steps in 1, 16:
        x, lengths = random_floats(steps, 2048, 64), steps * (np.arange(2048) % 128 == 0)
        among = partial(layer.stream(2048), x, lengths=lengths)
        calls = among, partial(layer.stream(16), x[:, ::128].copy())
        times = (statistics.median(timeit.repeat(call, number=1, repeat=301)) for call in calls)
        print(f"| {steps} | {' | '.join(f'{each * 1e6:,.0f}' for each in times)} |")


TABLES: dict[str, Callable[[], None]] = {
    "starting-up": starting_up,
    "int8": narrow.main,
    "padding": padding,
    "long-sequences": long_sequences,
    "delay-lines": delay_lines,
    "idle-rows": idle_rows,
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
