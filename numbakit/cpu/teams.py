"""How threads share a recurrence.

*Teams* take different batch rows and never meet. The *members* of a team take different hidden
units, which keeps each one's weights in its own cache, and so must meet after every step.

`prange` does not promise that its iterations run at the same time, so a plain barrier could wait
for ever. Instead each step has one *share* of work per member, and a member that has done its own
takes any share that nobody has begun. One thread alone finishes the job.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from numbakit.cpu import threads
from numbakit.cpu.jit import routine
from numbakit.cpu.llvm.atomic import (
    compare_and_swap,
    load_acquire,
    pause,
    store_release,
    yield_core,
)
from numbakit.cpu.llvm.pointer import Ints
from numbakit.cpu.product import panel_width
from numbakit.indexmath import ceil_div

NO_SHARE = -1

# A share has two counters, of the steps begun and the steps done, each on cache lines of its own.
_DONE, SHARE_WORDS = 16, 32
_SPINS_BEFORE_TAKING, _SPINS_BEFORE_YIELDING = 32, 256

_MEMBER_STEP_BYTES = 32 << 10  # weights times rows: a smaller share costs less than meeting
_CACHED_WEIGHT_BYTES = 256 << 10
_ROWS_TO_HIDE_WEIGHTS = 24  # with these, weights arrive from L3 as fast as they are used


class Teams(NamedTuple):
    count: int
    members: int
    board: Ints  # every share's counters


def form_teams(steps: int, batch: int, hidden: int, weight: np.ndarray, work: float) -> Teams:
    """Share out `work` nanoseconds of a recurrence whose every step multiplies by `weight`."""
    parts = threads.parts_for(work)
    rows_wanted = 4 if weight.nbytes <= _CACHED_WEIGHT_BYTES else _ROWS_TO_HIDE_WEIGHTS
    most_members = ceil_div(hidden, panel_width(weight.dtype))
    best = 1, 1
    for count in range(1, min(parts, batch) + 1):
        rows = batch // count
        members = max(min(parts // count, most_members, rows * weight.nbytes // _MEMBER_STEP_BYTES), 1)
        used, best_used = count * members, best[0] * best[1]
        if used > best_used or (used == best_used and rows >= rows_wanted):
            best = count, members
    count, members = best
    return Teams(count, members, np.zeros(count * members * SHARE_WORDS, np.int64))


@routine
def next_share() -> Callable[..., int]:
    """Record the share just `finished`, if any, and claim another of this step.

    Returns NO_SHARE once all the team's shares of the step are done.
    """

    def claim(board: Ints, member: int, members: int, step: int, finished: int) -> int:
        if finished != NO_SHARE:
            store_release(board + (finished * SHARE_WORDS + _DONE), step + 1)
        elif compare_and_swap(board + member * SHARE_WORDS, step, step + 1):
            return member
        spins = 0
        for other in range(members):
            begun = board + other * SHARE_WORDS
            while load_acquire(begun + _DONE) <= step:
                spins += 1
                is_free = spins > _SPINS_BEFORE_TAKING and load_acquire(begun) == step
                if is_free and compare_and_swap(begun, step, step + 1):
                    return other
                if spins > _SPINS_BEFORE_YIELDING:
                    yield_core()
                else:
                    pause()
        return NO_SHARE

    return claim
