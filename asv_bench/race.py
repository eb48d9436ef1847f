"""Race numbakit against the installed peers: `python -m asv_bench.race [SUITE ...]`.

Prints a Markdown table per suite. A ratio is the fastest peer's time over ours: under 1 is a loss.
"""

import argparse
import contextlib
import statistics
import time
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

import numba
import numpy as np

from asv_bench import limits, peers
from asv_bench.benchmarks.suites import SUITES
from asv_bench.benchmarks.workloads import Call, Workload
from numbakit.cpu.target import vector_unit

ROUNDS, PAUSE_SECONDS, TURN_SECONDS = 3, 0.1, 0.15
OURS = "numbakit"


class Contender(NamedTuple):
    name: str
    call: Call
    context: Callable[[], Any] = contextlib.nullcontext


def median_seconds(contender: Contender) -> float:
    time.sleep(PAUSE_SECONDS)  # until the last contender's idle threads stop spinning
    times: list[float] = []
    with contender.context():
        deadline = time.perf_counter() + TURN_SECONDS
        while len(times) < 5 or time.perf_counter() < deadline:
            start = time.perf_counter()
            contender.call()
            times.append(time.perf_counter() - start)
    return statistics.median(times)


def enter(workload: Workload, rivals: dict[str, ModuleType]) -> list[Contender]:
    """Everyone who can do the job, warmed up and checked against our result."""
    data = workload.data()
    contenders = [Contender(OURS, workload.ours(data))]
    for name, module in rivals.items():
        if hasattr(module, workload.job):
            calls = getattr(module, workload.job)(*data)
            context = getattr(module, "timing_context", contextlib.nullcontext)
            if workload.job.endswith("training"):
                context = contextlib.nullcontext
            contenders += [Contender(name, call, context) for call in np.atleast_1d(calls)]
    expected = np.asarray(contenders[0].call()).copy()
    for name, call, context in contenders[1:]:
        with context():
            result = np.asarray(call())
        tolerance = 1e-4 * np.abs(expected).max()  # the peers' long float32 sums drift this far
        np.testing.assert_allclose(result, expected, rtol=0, atol=tolerance, err_msg=name)
    return contenders


def race(workload: Workload, rivals: dict[str, ModuleType]) -> dict[str, float]:
    """Each contender's best median time."""
    contenders, best = enter(workload, rivals), {}
    for _ in range(ROUNDS):
        for contender in contenders:
            best[contender.name] = min(best.get(contender.name, np.inf), median_seconds(contender))
    return best


def report(suite: str, workloads: list[Workload], rivals: dict[str, ModuleType]) -> None:
    print(f"\n| {suite:<44} | ours, us |        rate | fastest peer |   its us | ratio |")
    print(f"|{'-' * 46}|{'-' * 9}:|{'-' * 12}:|{'-' * 14}|{'-' * 9}:|{'-' * 6}:|")
    ratios = []
    for workload in workloads:
        times = race(workload, rivals)
        ours = times.pop(OURS)
        rate = f"{(workload.flops or workload.bytes) / ours / 1e9:.0f} "
        rate += "GFLOP/s" if workload.flops else "GB/s"
        row = f"| {workload.name:<44} | {ours * 1e6:8,.0f} | {rate:>11} |"
        if times:
            fastest = min(times, key=times.__getitem__)
            ratios.append(times[fastest] / ours)
            row += f" {fastest:<12} | {times[fastest] * 1e6:8,.0f} | {ratios[-1]:5.2f} |"
        print(row, flush=True)
    if ratios:
        mean, lost = statistics.geometric_mean(ratios), sum(ratio < 1 for ratio in ratios)
        print(f"\n{suite}: geometric mean {mean:.2f}x, worst row {min(ratios):.2f}x, {lost} lost")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"of {', '.join(SUITES)}")
    parser.add_argument("--only", default="", metavar="TEXT", help="rows whose name has this text")
    parser.add_argument("--peers", nargs="*", choices=peers.PEERS, default=list(peers.PEERS))
    args = parser.parse_args()
    if unknown := set(args.suites) - set(SUITES):
        parser.error(f"no suite is named {', '.join(unknown)}")

    rivals = peers.installed(args.peers)
    print(
        ", ".join([f"Numba {numba.__version__}", *(f"{n} {m.VERSION}" for n, m in rivals.items())])
    )
    print(
        f"{numba.get_num_threads()} threads, {vector_unit().name}: "
        f"copy {limits.copy_bandwidth():.0f} GB/s, FMA peak {limits.fma_peak():.0f} GFLOP/s"
    )
    for suite in args.suites or SUITES:
        if workloads := [w for w in SUITES[suite] if args.only in w.name and w.can_run()]:
            report(suite, workloads, rivals)


if __name__ == "__main__":
    main()
