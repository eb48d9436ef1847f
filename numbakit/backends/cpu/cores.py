"""How many cores the process really has: its quota, and whether threads are paying their way."""

import contextlib
import math
from pathlib import Path

_MOST_CREDIT = 5e-3  # seconds: one hiccup on an idle machine is forgiven
_FRESH_CREDIT = 5e-4  # enough to wake a pool that has gone to sleep
# Serial work for each second lost, which doubles while the losses go on. A loss costs more than it
# shows, since idle threads spin on.
_LEAST_PENALTY, _MOST_PENALTY = 4, 32
_LONGEST_REST = 1.0


class Ledger:
    """Keeps the time that threads have saved, and rests them once they have lost more.

    A parallel call ends only when each of its threads has had a core. If cores are short that takes
    milliseconds, however small the work. A rest is counted in the serial work done, not by the
    clock, so that the losses stay a small share of the time even if calls are rare.
    """

    __slots__ = "credit", "penalty", "rest"

    def __init__(self) -> None:
        self.credit, self.penalty = _FRESH_CREDIT, _LEAST_PENALTY
        self.rest = 0.0  # seconds of serial work before the threads get another try

    def add(self, saved: float) -> None:
        self.credit += saved
        if self.credit > _MOST_CREDIT:
            self.credit, self.penalty = _MOST_CREDIT, _LEAST_PENALTY
        elif self.credit < 0:
            self.rest = min((_FRESH_CREDIT - self.credit) * self.penalty, _LONGEST_REST)
            self.credit, self.penalty = _FRESH_CREDIT, min(2 * self.penalty, _MOST_PENALTY)


def quota(root: Path = Path("/")) -> float:
    """The cores' worth of time that Linux's control groups allow this process, or infinity."""
    least = math.inf
    with contextlib.suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            group = Path(path.lstrip("/"))
            for mount in _mounts(root / "sys/fs/cgroup", controllers):
                # Any group above may be stricter, and a container has its own at the mount's top.
                least = min(least, *(_quota_of(mount / each) for each in (group, *group.parents)))
    return least


def _mounts(top: Path, controllers: str) -> list[Path]:
    """Version 1 names a folder for its controllers, but not always for all or in the same order."""
    if "cpu" not in controllers.split(","):
        return [] if controllers else [top]
    return [each for each in top.glob("*cpu*") if "cpu" in each.name.split(",")]


def _quota_of(group: Path) -> float:
    for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):  # versions 2 and 1
        with contextlib.suppress(OSError):
            time, period = " ".join((group / name).read_text() for name in names).split()
            return math.inf if time in ("max", "-1") else int(time) / int(period)
    return math.inf
