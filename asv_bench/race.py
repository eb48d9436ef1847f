"""Race numbakit against the installed peers: `python -m asv_bench.race [SUITE ...]`.

Prints a Markdown table per suite. A ratio is the fastest peer's time over ours: under 1 is a loss.
NUMBAKIT_MODELS names a folder with the published models, as .onnx files or wheels.
"""

import argparse
import contextlib
import json
import platform
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numba
import numpy as np

from asv_bench.benchmarks.workloads import Call, Workload
from asv_bench.tracks import TRACKS, Cpu

ROUNDS = 3
HOPELESS = 4  # times the fastest peer's time in the first round: such a peer drops out
OURS, CPU = "numbakit", Cpu()


class Contender(NamedTuple):
    name: str
    call: Call
    context: Callable[[], Any] = contextlib.nullcontext


class Row(NamedTuple):
    name: str
    ours: float  # seconds
    rate: str
    peer: str  # the fastest, if any ran
    its: float

    @property
    def ratio(self) -> float:
        return self.its / self.ours


def median_seconds(contender: Contender, track: Cpu) -> float:
    time.sleep(track.pause_seconds)
    times: list[float] = []
    with contender.context():
        deadline = time.perf_counter() + track.turn_seconds
        while len(times) < 5 or time.perf_counter() < deadline:
            times.append(track.seconds(contender.call))
    return statistics.median(times)


def enter(workload: Workload, rivals: dict[str, Any], track: Cpu = CPU) -> list[Contender]:
    """Everyone who can do the job, warmed up and checked against our result."""
    data = workload.data()
    contenders = [Contender(OURS, workload.ours(track.place(data)))]
    for name, module in rivals.items():
        if hasattr(module, workload.job):
            calls = getattr(module, workload.job)(*data)
            context = getattr(module, "timing_context", contextlib.nullcontext)
            if workload.job.endswith("training"):
                context = contextlib.nullcontext
            contenders += [Contender(name, call, context) for call in np.atleast_1d(calls)]
    expected = track.fetch(contenders[0].call())
    for name, call, context in contenders[1:]:
        with context():
            result = track.fetch(call())
        track.check(result, expected, workload.tolerance * float(abs(expected).max()), name)
    return contenders


def race(workload: Workload, rivals: dict[str, Any], track: Cpu = CPU) -> dict[str, float]:
    """Each contender's best median time."""
    contenders, best = enter(workload, rivals, track), {}
    for _ in range(ROUNDS):
        for each in contenders:
            best[each] = min(best.get(each, np.inf), median_seconds(each, track))
        ours, *peers = contenders
        slowest = HOPELESS * min(map(best.get, peers), default=0)
        contenders = [ours, *(each for each in peers if best[each] <= slowest)]
    return {each.name: best[each] for each in sorted(best, key=best.get, reverse=True)}


def summary(rows: list[Row]) -> tuple[float, float, int]:
    """The ratios' geometric mean, the worst of them, and how many are losses."""
    ratios = [row.ratio for row in rows]
    return statistics.geometric_mean(ratios), min(ratios), sum(ratio < 1 for ratio in ratios)


def report(
    suite: str, workloads: list[Workload], rivals: dict[str, Any], track: Cpu = CPU
) -> list[Row]:
    """Print a table as it is measured, and return the rows in which we had a rival."""
    print(f"\n| {suite:<44} | ours, us |        rate | fastest peer |   its us | ratio |")
    print(f"|{'-' * 46}|{'-' * 9}:|{'-' * 12}:|{'-' * 14}|{'-' * 9}:|{'-' * 6}:|")
    rows = []
    for workload in workloads:
        times = race(workload, rivals, track)
        ours = times.pop(OURS)
        work, unit = (workload.flops, "GFLOP/s") if workload.flops else (workload.bytes, "GB/s")
        rate = f"{work / ours / 1e9:.0f} {unit}" if work else ""
        line = f"| {workload.name:<44} | {ours * 1e6:8,.0f} | {rate:>11} |"
        if times:
            fastest = min(times, key=times.__getitem__)
            rows.append(row := Row(workload.name, ours, rate, fastest, times[fastest]))
            line += f" {fastest:<12} | {row.its * 1e6:8,.0f} | {row.ratio:5.2f} |"
        print(line, flush=True)
    if rows:
        print(
            "\n{}: geometric mean {:.2f}x, worst row {:.2f}x, {} lost".format(suite, *summary(rows))
        )
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "suites", nargs="*", metavar="SUITE", help="by default, all of the device's"
    )
    parser.add_argument("--device", choices=TRACKS, default="cpu")
    parser.add_argument("--only", default="", metavar="TEXT", help="rows whose name has this text")
    parser.add_argument("--peers", nargs="*", metavar="PEER", help="by default, all installed")
    parser.add_argument("--save", type=Path, metavar="FILE", help="as JSON, for asv_bench.page")
    args = parser.parse_args()
    kind = TRACKS[args.device]
    for given, known in ((args.suites, kind.suites), (args.peers or [], kind.peer_names)):
        if unknown := set(given) - set(known):
            parser.error(f"{', '.join(unknown)} is not one of {', '.join(known)}")

    track = kind()
    rivals = track.rivals(kind.peer_names if args.peers is None else args.peers)
    versions = {"Python": platform.python_version(), "Numba": numba.__version__}
    versions |= {name: module.VERSION for name, module in rivals.items()}
    results: dict[str, Any] = {
        "versions": ", ".join(f"{name} {version}" for name, version in versions.items()),
        "hardware": track.hardware(),
        "suites": {},
    }
    print(results["versions"], results["hardware"], sep="\n")
    for suite in args.suites or kind.suites:
        wanted = [w for w in kind.suites[suite] if args.only in w.name]
        if skipped := [w.name for w in wanted if not w.can_run()]:
            print(f"\n{suite}: skipped for want of a file or a library: {'; '.join(skipped)}")
        if workloads := [w for w in wanted if w.name not in skipped]:
            results["suites"][suite] = report(suite, workloads, rivals, track)
            if args.save:
                args.save.write_text(json.dumps(results), encoding="utf-8")


if __name__ == "__main__":
    main()
