"""The memory of a stream's rings, and the moving of its delay lines between those and its state.

A ring has spare slots, so a call overwrites nothing that counts until the clock is advanced.
"""

import functools
import math
from typing import NamedTuple

import numpy as np

from numbakit.backends.cpu import threads
from numbakit.backends.cpu.memory import aligned_empty
from numbakit.backends.engine import Ring, Run
from numbakit.cells.lines import Line, with_rings
from numbakit.cells.recurrence import NEXT_STATE, Recurrence, columns_of, place_of
from numbakit.compiler.frame import Kept, member_of
from numbakit.compiler.jit import helper, routine
from numbakit.compiler.pointer import Ints, Items, keep_rolled
from numbakit.compiler.unboxing import kept
from numbakit.indexmath import ALL_GOOD

_SLOTS_AT_ONCE = 32  # to move for each row in turn, while the first cache holds them


class _Line(NamedTuple):
    state: Items  # (B, outer, slots, inner)
    ring: Items  # (period, B, outer, inner)
    period: int
    outer: int
    slots: int
    inner: int
    is_newest_first: bool


class _Move(NamedTuple):
    to_rings: bool
    clock: Ints  # and then whether the rings have the lines
    batch: int
    state_row: int
    lines: Kept[_Line]  # the first of them
    line_count: int


class Rings:
    """`take` and `give_back` move the lines, unless they are there already."""

    def __init__(self, recurrence: Recurrence, lines: list[Line], state: np.ndarray) -> None:
        self._recurrence, self._sequences, own = recurrence, list[Ring](), []
        self.arrays: list[np.ndarray] = []  # (slots, B, width)
        self.clock = np.zeros(2, np.int64)
        self.most_steps = 2 * min(line.slots for line in lines)  # more would repay the copies
        for line in lines:
            slot, period = line.slot_shape, line.slots + self.most_steps
            ring = aligned_empty((period, len(state), math.prod(slot)), state.dtype)
            self.arrays.append(ring)
            self._sequences += [Ring(ring, self.clock, period - age) for age in line.ages]
            sizes = math.prod(slot[: line.axis]), line.slots, math.prod(slot[line.axis :])
            columns = state[:, columns_of(line.state)]
            own.append(_Line(columns, ring, period, *sizes, line.is_newest_first))
        others = (w.target for w in recurrence.writes if place_of(w.target) == NEXT_STATE)
        self.changing_width = max((columns_of(each).stop for each in others), default=0)
        self.mover, (batch, width) = line_mover(state.dtype), state.shape
        back = _Move(False, self.clock, batch, width, kept(own), len(own))
        self.moves = [kept(back), kept(back._replace(to_rings=True))]
        run = threads.runner(self.mover, 1)
        self.give_back, self.take = (functools.partial(run, move) for move in self.moves)

    def instead_of(self, run: Run) -> tuple[Recurrence, Run]:
        return self._recurrence, run._replace(sequences=[*run.sequences, *self._sequences])


def rings_for(recurrence: Recurrence, run: Run) -> Rings | None:
    own, lines = with_rings(recurrence, len(run.sequences))
    return Rings(own, lines, run.state) if lines and len(run.state) else None


@routine
def line_mover(dtype: np.dtype) -> threads.KernelRoutine:
    def move(job: _Move, part: int, parts: int) -> int:
        if job.clock[1] == job.to_rings:
            return ALL_GOOD
        job.clock[1] = job.to_rings
        for n in range(job.line_count):
            line, done = member_of(job.lines, n), 0
            while done < line.slots:
                slot = (job.clock[0] + line.period - line.slots + done) % line.period
                count = min(_SLOTS_AT_ONCE, line.slots - done, line.period - slot)
                for row in range(job.batch):
                    for outer in range(line.outer):
                        _move_slots(job, line, row, outer, done, slot, count)
                done += count
        return ALL_GOOD

    return move


@helper
def _move_slots(
    job: _Move, line: _Line, row: int, outer: int, done: int, slot: int, count: int
) -> None:
    """Those that follow the `done` oldest, which begin at `slot` in the ring."""
    inner, direction = line.inner, -1 if line.is_newest_first else 1
    at = outer * line.slots + (done if direction > 0 else line.slots - 1 - done)
    source, source_step = line.state + (row * job.state_row + at * inner), direction * inner
    target = line.ring + ((slot * job.batch + row) * line.outer + outer) * inner
    target_step = job.batch * line.outer * inner
    if not job.to_rings:
        source, source_step, target, target_step = target, target_step, source, source_step
    for item in range(inner):
        for n in range(count):
            keep_rolled()
            target[n * target_step + item] = source[n * source_step + item]
