"""Calls on a machine that has fewer free cores than threads. Linux only.

`python -m asv_bench.benchmarks.busy` prints each call's mean time on all threads, over its time on
one thread in the same conditions.
"""

import contextlib
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from typing import ClassVar

import numba
import numpy as np

import numbakit as nk

from .features import skip_unless
from .workloads import Call, exists, random_floats

SECONDS, ROUNDS = 1.0, 3


def _step() -> Call:
    stream, x = nk.LSTM(256, 512, rng=0).stream(), random_floats(256)
    return lambda: stream.step(x)


def _gather(rows: int) -> Call:
    table, indices = random_floats(30_000, 128), np.arange(rows) * 7
    return lambda: nk.gather(table, indices)


def _layer(steps: int, batch: int, hidden: int) -> Call:
    layer, x = nk.LSTM(hidden, hidden, rng=0), random_floats(steps, batch, hidden)
    return lambda: layer(x)


def _training() -> Call:
    layer, x = nk.GRU(128, 128, rng=0), random_floats(100, 32, 128)
    return lambda: layer.vjp(x)[1](x)


CALLS: dict[str, Callable[[], Call]] = {
    "LSTM one step 256 -> 512": _step,
    "gather 512 x 128": lambda: _gather(512),
    "gather 4096 x 128": lambda: _gather(4096),
    "LSTM (100, 1, 256, 256)": lambda: _layer(100, 1, 256),
    "LSTM (1000, 4, 512, 512)": lambda: _layer(1000, 4, 512),
    "GRU training (100, 32, 128, 128)": _training,
}


@contextlib.contextmanager
def on_one_core() -> Iterator[None]:
    def confine(cores: set[int]) -> None:
        for thread in os.listdir("/proc/self/task"):
            with contextlib.suppress(ProcessLookupError):  # a compiler's thread may be ending
                os.sched_setaffinity(int(thread), cores)

    cores = os.sched_getaffinity(0)
    confine({min(cores)})
    try:
        yield
    finally:
        confine(cores)


@contextlib.contextmanager
def beside_spinners(count: int) -> Iterator[None]:
    spinners = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(count)]
    try:
        yield
    finally:
        for spinner in spinners:
            spinner.kill()
            spinner.wait()


CONDITIONS: dict[str, Callable[[], contextlib.AbstractContextManager[None]]] = {
    "on one core": on_one_core,
    "one core busy": lambda: beside_spinners(1),
    "every core busy": lambda: beside_spinners(os.cpu_count() or 1),
    "free again": contextlib.nullcontext,
}


def mean_seconds(call: Call, threads: int) -> float:
    numba.set_num_threads(threads)
    start, calls = time.perf_counter(), 0
    while time.perf_counter() - start < SECONDS:
        call()
        calls += 1
    return (time.perf_counter() - start) / calls


def slowdown(call: Call, condition: str) -> float:
    call()
    with CONDITIONS[condition]():
        counts = [1, numba.config.NUMBA_NUM_THREADS] * ROUNDS
        times = [mean_seconds(call, threads) for threads in counts]
    return sum(times[1::2]) / sum(times[::2])


class BusyCores:
    params: ClassVar = [list(CALLS), list(CONDITIONS)[:-1]]
    param_names: ClassVar = ["call", "condition"]
    timeout, unit = 300, "times the serial time"

    def setup(self, name: str, condition: str) -> None:
        skip_unless(sys.platform == "linux" and exists("GRU.stream"))

    def track_slowdown(self, name: str, condition: str) -> float:
        return slowdown(CALLS[name](), condition)


def main() -> None:
    print(f"| Call | {' | '.join(CONDITIONS)} |\n|---|{'--:|' * len(CONDITIONS)}")
    for name, make in CALLS.items():
        call = make()
        ratios = " | ".join(f"{slowdown(call, condition):.2f}" for condition in CONDITIONS)
        print(f"| `{name}` | {ratios} |", flush=True)


if __name__ == "__main__":
    main()
