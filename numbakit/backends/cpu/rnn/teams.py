"""How threads share a recurrence.

*Teams* take different batch rows and never meet. The *members* of a team take different hidden
units, which keeps each one's weights in its own cache, and so must meet after every step.

`prange` does not promise that its iterations run at the same time, so a plain barrier could wait
for ever. Instead each step's units are cut into *shares*, a few for each member, and a member that
has done its own takes any that nobody has begun. One thread alone finishes the job, and a faster
core relieves a slower one.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from numbakit.compiler import atomic
from numbakit.compiler.jit import helper, routine
from numbakit.compiler.pointer import Ints
from numbakit.indexmath import ALL_GOOD, ceil_div, share

NO_SHARE = -1

# A member has two counters, of its shares begun and done, each on cache lines of its own. Beside
# the first are the ticks that it has waited for the others.
_WAITED, _DONE, MEMBER_WORDS = 1, 16, 32
_SPINS_BEFORE_TAKING, _SPINS_BEFORE_YIELDING = 32, 256

_MEETING_NS = 600  # a member needs this much work in a step to repay meeting
_SHARE_NS, _MOST_SHARES = 15_000, 8
_WORKER_NS = 5_000  # the least that repays a thread which then keeps its weights in its own cache
_CACHED_WEIGHT_BYTES = 256 << 10
MOST_ROWS = 64  # in one product: enough to repay reading the weights, few enough for L2


class Teams(NamedTuple):
    teams: int
    members: int
    shares_each: int
    group_rows: int  # of a team's, that go forward through the steps together
    spread: int = 1  # between a team's rows: rows sorted by length are dealt out in turn
    granule: int = 1  # of a team's rows, where each lane takes one

    @property
    def workers(self) -> int:
        return self.teams * self.members


def form_teams(
    meetings: int, batch: int, work: float, weight_bytes: int, panels: int, allowed: int
) -> Teams:
    """Share out a recurrence with this much work between meetings, and `panels` unit groups."""
    workers = min(int(meetings * work // _WORKER_NS), allowed)
    teams = members = shares_each = 1
    # Rows alone are best while each core can keep all the weights, and has a tile's worth.
    prefers_rows = weight_bytes <= _CACHED_WEIGHT_BYTES
    for count in range(1, min(workers, batch) + 1):
        size = max(min(workers // count, panels, int(work / count / _MEETING_NS)), 1)
        gain = count * size - teams * members
        if gain > 0 or (gain == 0 and prefers_rows and batch // count >= 4):
            teams, members = count, size
    if members > 1:
        worthwhile = int(work / (teams * members) / _SHARE_NS)
        shares_each = max(min(worthwhile, panels // members, _MOST_SHARES), 1)
    rows = ceil_div(batch, teams)
    return Teams(teams, members, shares_each, ceil_div(rows, ceil_div(rows, MOST_ROWS)))


def new_board(teams: Teams) -> Any:
    """Every member's counters, or null if nobody has to meet."""
    return np.zeros(teams.workers * MEMBER_WORDS, np.int64) if teams.members > 1 else 0


@helper
def rows_of_team(teams: Teams, batch: int, team: int) -> tuple[int, int]:
    """Its first row, and how many it has."""
    if teams.spread > 1:
        return team, ceil_div(batch - team, teams.spread)
    first, last = share(batch, teams.granule, team, teams.teams)
    return first, last - first


@helper
def active_rows(teams: Teams, count: int, row: int, rows: int) -> int:
    """How many of a team's `rows` rows, from `row` on, are among the batch's first `count`."""
    active = count - row if teams.spread == 1 else ceil_div(count - row, teams.spread)
    return 0 if active < 0 else active if active < rows else rows


@helper
def status_of(teams: Teams, boards: Ints, worker: int) -> int:
    """What a worker's part returns."""
    waited = boards[worker * MEMBER_WORDS + _WAITED] if teams.members > 1 else 0
    return -waited if waited > 0 else ALL_GOOD


@routine
def next_share() -> Callable[..., int]:
    """Record the share just `finished`, if any, and claim another of this step for `worker`.

    Shares are numbered within the team. Returns NO_SHARE once all of this step's are done.
    """

    def claim(
        teams: Teams, boards: Ints, worker: int, step: int, backwards: bool, finished: int
    ) -> int:
        members, each = teams.members, teams.shares_each
        if members == 1:
            return 0 if finished == NO_SHARE else NO_SHARE
        me = worker % members
        board, goal = boards + (worker - me) * MEMBER_WORDS, (step + 1) * each
        if finished != NO_SHARE:
            atomic.add(board + (finished // each * MEMBER_WORDS + _DONE), 1)
        spins = 0
        while True:
            is_over, owner, seen = True, me, 0
            while seen < members:
                counters = board + owner * MEMBER_WORDS
                if atomic.load_acquire(counters + _DONE) < goal:
                    is_over = False
                    if owner == me or spins > _SPINS_BEFORE_TAKING:
                        begun = atomic.load_acquire(counters)
                        if begun < goal and atomic.compare_and_swap(counters, begun, begun + 1):
                            # Back and forth, so that the last weights read are still in cache.
                            left = goal - 1 - begun
                            return owner * each + (left if backwards else each - 1 - left)
                owner, seen = owner + 1 if owner + 1 < members else 0, seen + 1
            if is_over:
                return NO_SHARE
            spins += 1
            if spins > _SPINS_BEFORE_YIELDING:
                since = atomic.ticks()
                atomic.yield_core()
                board[me * MEMBER_WORDS + _WAITED] += atomic.ticks() - since
            else:
                atomic.pause()

    return claim
