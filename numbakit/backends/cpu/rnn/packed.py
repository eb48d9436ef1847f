"""The packed engine: weights laid out once, and each pass over time in compiled code."""

import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from numbakit.backends.cpu import threads
from numbakit.backends.cpu.rnn import linear_grad
from numbakit.backends.cpu.rnn.matrices import BYTE, packed_form
from numbakit.backends.cpu.rnn.planning import Planned, Planner, planners_of
from numbakit.backends.cpu.rnn.recurrence import Job, run_kernel
from numbakit.backends.cpu.rnn.rings import rings_for
from numbakit.backends.cpu.rnn.teams import new_board
from numbakit.backends.engine import Run, Scattered, Weights
from numbakit.backends.pieces import pieces
from numbakit.cells.program import Matrix
from numbakit.cells.recurrence import Recurrence
from numbakit.compiler.frame import NULL
from numbakit.compiler.unboxing import kept


class Bound(NamedTuple):
    """A program with its weights."""

    planner: Planner
    weights: int  # as a `Job` has them

    def plan(self, run: Run, allowed: int) -> Planned:
        _, state, steps, counts, _ = run
        batch, width = state.shape
        rows = batch if counts is None else run.total // steps
        return self.planner.plan(steps, batch, rows, width, allowed)

    def job(self, planned: Planned, run: Run) -> tuple[Any, ...]:
        """The frame of the kernel: a `Job`, and then its sequences."""
        sequences, state, steps, counts, backwards = run
        plan: Any = planned.address
        scratch, board = np.empty(planned.scratch, BYTE), new_board(planned.teams)
        batch, count = len(state), len(sequences)
        counts, total = (NULL, steps * batch) if counts is None else (counts, run.total)
        job = Job(  # keywords would take a twentieth of a small call
            plan, self.weights, scratch, board, state, batch, steps, counts, total, backwards, count
        )
        return job, *map(_described, sequences)

    def launch(self, run: Run, planned: Planned) -> None:
        if (wanted := planned.teams.workers) == 1:
            self.planner.run_alone(self.job(planned, run))
        else:
            planned = self.plan(run, threads.allowed())
            threads.run(self.planner.kernel, self.job(planned, run), wanted, planned.teams.workers)


def _described(sequence: Any) -> tuple[Any, ...]:
    """The fields of a `recurrence.Sequence`, as a plain tuple, which is quicker to make."""
    if type(sequence) is np.ndarray:
        strides = sequence.strides
        return sequence, strides[0], strides[-2], NULL, len(strides) == 2, 0, NULL, 0
    if type(sequence) is Scattered:
        return sequence.batch, sequence.batch.strides[0], 0, sequence.starts, False, 0, NULL, 0
    slots, clock, first = sequence
    return slots, *slots.strides[:2], NULL, False, len(slots), clock, first


class PackedEngine:
    """An `Engine` that packs each matrix on first use. Threads that race pack the same."""

    takes_scattered = True
    sums = staticmethod(linear_grad.weight_gradients)
    rings = staticmethod(rings_for)

    def __init__(self, weights: Weights) -> None:
        self._weights = weights
        self._packed: dict[Matrix, int] = {}
        self._bound: dict[tuple[Recurrence, bool], list[Bound]] = {}

    def bound(self, recurrence: Recurrence, run: Run, is_one_step: bool = False) -> Bound:
        """The program that is quickest for a run of these sizes."""
        if (choices := self._bound.get(key := (recurrence, is_one_step))) is None:
            weights = self._weights
            planners = planners_of(
                recurrence, weights.dtype, weights.weight_dtype.itemsize, is_one_step
            )
            choices = self._bound.setdefault(key, list(map(self._with_weights, planners)))
        if len(choices) == 1:
            return choices[0]
        return min(choices, key=lambda each: each.planner.nest_work(run.steps, len(run.state)))

    def _with_weights(self, planner: Planner) -> Bound:
        for matrix in planner.program.matrices:
            if matrix not in self._packed:
                self._packed[matrix] = packed_form(self._weights, matrix)
        matrices = map(self._packed.get, planner.program.matrices)
        return Bound(planner, kept((self._weights.vectors_of(planner.program), *matrices)))

    def run(self, recurrence: Recurrence, run: Run) -> None:
        bound = self.bound(recurrence, run)
        planned = bound.plan(run, threads.MOST)
        if planned.piece_rows and run.total > (most := planned.piece_rows * threads.allowed()):
            for piece in pieces(run, most):
                bound.launch(piece, bound.plan(piece, threads.MOST))
        else:
            bound.launch(run, planned)

    def step_jobs(self, recurrence: Recurrence, run: Run, most_threads: int) -> list[Any]:
        """A plan, and two jobs that each make this run, and are fastest run in turn."""
        bound = self.bound(recurrence, run, is_one_step=run.steps == 1)
        planned = bound.plan(run, most_threads)
        job, *sequences = bound.job(planned, run)
        return [planned, (job, *sequences), (job._replace(turn=1), *sequences)]

    def stepper(self, recurrence: Recurrence, run: Run) -> Callable[[], object]:
        planned, *jobs = self.step_jobs(recurrence, run, threads.MOST)
        teams, board, kernel = planned.teams, jobs[0][0].board, run_kernel(self._weights.dtype)
        if 0 < planned.piece_rows * threads.MOST < run.total:
            return functools.partial(self.run, recurrence, run)

        def in_turn(planned: Planned, *jobs: Any) -> Callable[[], object]:
            launch = threads.runner(kernel, teams.workers, planned.teams.workers)
            return map(launch, itertools.cycle([kept(job) for job in jobs])).__next__

        together = in_turn(planned, *jobs)
        if teams.workers == 1:
            return together
        alone = in_turn(*self.step_jobs(recurrence, run, 1))

        def step() -> object:
            if threads.ledger.rest > 0:
                return alone()
            if teams.members > 1:
                board.fill(0)
            return together()

        return step
