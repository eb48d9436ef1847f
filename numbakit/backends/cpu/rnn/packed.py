"""The packed engine: weights laid out once, and each pass over time in compiled code."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from numbakit.backends.cpu import threads
from numbakit.backends.cpu.memory import aligned_empty, padded_row
from numbakit.backends.cpu.rnn import linear_grad, pointwise, recurrence
from numbakit.backends.cpu.rnn.packing import pack, pack_gates, unpack
from numbakit.backends.cpu.rnn.pointwise import sequence_fields
from numbakit.backends.cpu.rnn.product import panel_width, product_work
from numbakit.backends.cpu.rnn.recurrence import Scattered, Workspace
from numbakit.backends.cpu.rnn.teams import MOST_ROWS, Teams, form_teams, new_board
from numbakit.backends.engine import (
    BackwardStage,
    Counts,
    Retreat,
    Run,
    StageWeights,
    State,
    extent,
    units_of,
)
from numbakit.backends.pieces import PIECE_NS, Piece, pieces
from numbakit.backends.schedules import Ragged
from numbakit.compiler.frame import NULL
from numbakit.compiler.pointer import CACHE_LINE
from numbakit.compiler.unboxing import kept
from numbakit.core.host import Allocate
from numbakit.indexmath import ceil_div

_GATE_NS, _STEP_NS = 0.5, 50
_IN_ORDER = Scattered()


class _Sizes(NamedTuple):
    dtype: np.dtype
    inputs: int
    stages: tuple[tuple[int, int, int], ...]  # each one's gates, units and depth

    @property
    def weights(self) -> int:
        """The elements of the recurrent matrices."""
        return sum(gates * units * depth for gates, units, depth in self.stages)


class _ForwardPlan(NamedTuple):
    teams: Teams
    space: Workspace
    scratch: int
    gates_row: int


def _step_work(sizes: _Sizes, steps: int, rows: int, inputs: int) -> float:
    dtype, columns = sizes.dtype, sum(gates * units for gates, units, _ in sizes.stages)
    work = product_work(rows, sizes.weights, dtype) + rows * columns * _GATE_NS
    return work + product_work(rows * steps, columns * inputs, dtype) / steps


def _teams(sizes: _Sizes, steps: int, batch: int, rows: int, inputs: int, allowed: int) -> Teams:
    """For steps of `rows` rows on average."""
    work, meetings = _step_work(sizes, steps, rows, inputs), len(sizes.stages)
    panels = ceil_div(sizes.stages[0][1], panel_width(sizes.dtype))
    weight_bytes = sizes.weights * sizes.dtype.itemsize
    teams = form_teams(steps * meetings, batch, work / meetings, weight_bytes, panels, allowed)
    return teams._replace(spread=teams.teams if rows < batch else 1)


@functools.lru_cache(maxsize=256)
def _piece_rows(sizes: _Sizes, steps: int, rows: int) -> int:
    """How many rows, of such steps, one thread takes in a piece."""
    return int(PIECE_NS * rows / (_step_work(sizes, steps, rows, sizes.inputs) + _STEP_NS)) + 1


_backward_teams = functools.lru_cache(maxsize=256)(_teams)


@functools.lru_cache(maxsize=256)
def _forward_plan(sizes: _Sizes, steps: int, batch: int, rows: int, allowed: int) -> _ForwardPlan:
    teams, dtype = _teams(sizes, steps, batch, rows, sizes.inputs, allowed), sizes.dtype
    shares, width = teams.members * teams.shares_each, panel_width(dtype)
    columns = max(
        ceil_div(units, width * shares) * width * gates for gates, units, _ in sizes.stages
    )
    input_row, gates_row = padded_row(sizes.inputs, dtype), padded_row(columns, dtype)
    chunk_rows = min(MOST_ROWS, steps * teams.group_rows)
    share_size = (teams.group_rows + len(sizes.stages) * chunk_rows) * gates_row
    scratch = teams.workers * (chunk_rows * input_row + teams.shares_each * share_size) + CACHE_LINE
    return _ForwardPlan(teams, Workspace(chunk_rows, input_row, share_size), scratch, gates_row)


class PackedEngine:
    """An `Engine` whose own copy of the weights is packed for the backward pass.

    The forward pass packs their transposes when it first runs; threads that race pack the same.
    """

    def __init__(self, weights: Sequence[StageWeights]) -> None:
        first = weights[0].weight_ih
        assert first is not None
        stages = tuple((w.stage.gates, units_of(w), w.weight_hh.shape[1]) for w in weights)
        self._sizes = _Sizes(first.dtype, first.shape[1], stages)
        self._packed = [
            StageWeights(stage, None if ih is None else pack(ih), pack(hh), constants.copy())
            for stage, ih, hh, constants in weights
        ]
        self._transposed: list[tuple[Any, np.ndarray]] = []

    def weights(self) -> Sequence[StageWeights]:
        weights = []
        for n, (stage, ih, hh, constants) in enumerate(self._packed):
            weight_ih = None if ih is None else unpack(ih, self._sizes.inputs)
            weight_hh = unpack(hh, self._sizes.stages[n][2])
            weights.append(StageWeights(stage, weight_ih, weight_hh, constants))
        return weights

    def _transpose(self, n: int) -> tuple[Any, np.ndarray]:
        (_, ih, hh, _), (gates, _, depth) = self._packed[n], self._sizes.stages[n]
        weight_ih = 0 if ih is None else pack_gates(ih, self._sizes.inputs, gates)
        return weight_ih, pack_gates(hh, depth, gates)

    def _forward_job(
        self, run: Run, plan: _ForwardPlan, scattered: Scattered = _IN_ORDER
    ) -> tuple[Any, ...]:
        """A `recurrence.Forward`, and any second stage."""
        (x, counts, state, outputs, saved), sizes, stages = run, self._sizes, []
        dtype, batch = sizes.dtype, len(state.hidden)
        if not self._transposed:
            self._transposed = [self._transpose(n) for n in range(len(outputs))]
        for n, (gates, units, _) in enumerate(sizes.stages):
            out, tape = sequence_fields(outputs[n]), saved[n] if saved else None
            if outputs[n] is None:
                out = aligned_empty((2, batch, units), dtype), batch * units, 1, 0, units
            rest = *out, plan.gates_row, panel_width(dtype), gates, *self._transposed[n]
            apply = pointwise.stage_forward(dtype, self._packed[n].stage)
            stages.append(pointwise.stage_data(apply, self._packed[n], state.memory, tape, *rest))
        board, scratch = new_board(plan.teams), np.empty(plan.scratch, dtype)
        workspace = plan.teams, plan.space, board, scratch
        steps = (len(x), NULL) if counts is None else (len(counts), counts)
        inputs = sizes.inputs, *sequence_fields(x), scattered
        fields = *workspace, 0, *steps, *inputs, state.hidden, len(stages), stages[0]
        job = recurrence.Forward._make(fields)
        return *job, *stages[1:]

    def _pieces(self, sequence: np.ndarray, counts: Counts, batch: int) -> list[Piece]:
        """Empty if the sequence is short enough to take whole."""
        steps, total = extent(sequence, counts)
        most_rows = _piece_rows(self._sizes, steps, total // steps)
        if total <= most_rows or total <= (most_rows := most_rows * threads.allowed()):
            return []
        return list(pieces(steps, batch, counts, most_rows))

    def _advance(self, run: Run, scattered: Scattered = _IN_ORDER) -> None:
        steps, total = extent(run.x, run.counts)
        sizes = self._sizes, steps, len(run.state.hidden), total // steps
        plan = _forward_plan(*sizes, threads.MOST)
        if (wanted := plan.teams.workers) > 1:
            plan = _forward_plan(*sizes, threads.allowed())
        job = self._forward_job(run, plan, scattered)
        threads.run(recurrence.forward_kernel(run.x.dtype), job, wanted, plan.teams.workers)

    def forward(self, run: Run) -> None:
        if not (cut := self._pieces(run.x, run.counts, len(run.state.hidden))):
            self._advance(run)
        for piece in cut:
            outputs = [None if each is None else piece.of(each) for each in run.outputs]
            saved = [each[piece.packed] for each in run.saved]
            self._advance(
                Run(piece.of(run.x), piece.counts, piece.of_state(run.state), outputs, saved)
            )

    def forward_in_place(self, x: np.ndarray, y: np.ndarray, steps: Ragged, state: State) -> None:
        """`forward` from the batch `x` to the batch `y`, with no packed copy of either."""
        x, y, outputs = steps.oriented(x), steps.oriented(y), [None] * len(self._packed)
        x_starts, y_starts, y_step = steps.starts(x), steps.starts(y), y.strides[0] // y.itemsize
        if not (cut := self._pieces(x, steps.counts, len(state.hidden))):
            self._advance(
                Run(x, steps.counts, state, outputs), Scattered(x_starts, y_starts, y, y_step)
            )
        for piece in cut:
            rows, times = piece.rows, piece.steps
            scattered = Scattered(x_starts[rows], y_starts[rows], y[times], y_step)
            self._advance(Run(x[times], piece.counts, piece.of_state(state), outputs), scattered)

    def _one_step(self, x: np.ndarray, state: State) -> Run:
        return Run(x[None], None, state, [None] * len(self._packed))

    def step_jobs(self, x: np.ndarray, state: State, most_threads: int) -> list[tuple[Any, ...]]:
        """Two jobs that each take one step, and are fastest run in turn."""
        plan = _forward_plan(self._sizes, 1, len(x), len(x), most_threads)
        job = self._forward_job(self._one_step(x, state), plan)
        turn = recurrence.Forward._fields.index("turn")
        return [(*job[:turn], n, *job[turn + 1 :]) for n in (0, 1)]

    def stepper(self, x: np.ndarray, state: State) -> Callable[[], object]:
        if self._pieces(x[None], None, len(x)):
            return functools.partial(self.forward, self._one_step(x, state))
        jobs, kernel = self.step_jobs(x, state, threads.MOST), recurrence.forward_kernel(x.dtype)
        teams, board = jobs[0][0], jobs[0][2]

        def in_turn(jobs: list[tuple[Any, ...]]) -> Callable[[], object]:
            run = threads.runner(kernel, teams.workers, jobs[0][0].workers)
            return map(run, itertools.cycle([kept(job) for job in jobs])).__next__

        if teams.workers == 1:
            return in_turn(jobs)
        together, alone = in_turn(jobs), in_turn(self.step_jobs(x, state, 1))

        def step() -> object:
            if threads.ledger.rest > 0:
                return alone()
            if teams.members > 1:
                board.fill(0)
            return together()

        return step

    def backward(self, run: Retreat, allocate: Allocate) -> list[np.ndarray]:
        dy, counts, d_state, saved = run
        gradients, total = [], extent(dy, counts)[1]
        for weights, (gates, units, _) in zip(self._packed, self._sizes.stages, strict=True):
            shape = weights.stage.products, total, padded_row(gates * units, dy.dtype)
            gradients.append(allocate(shape, dy.dtype)[..., : gates * units])
        if not (cut := self._pieces(dy, counts, len(d_state.hidden))):
            self._retreat(run, gradients)
        for piece in reversed(cut):
            own_saved = [each[piece.packed] for each in saved]
            own = Retreat(piece.of(dy), piece.counts, piece.of_state(d_state), own_saved)
            self._retreat(own, [each[:, piece.packed] for each in gradients])
        return gradients

    def _retreat(self, run: Retreat, gradients: Sequence[np.ndarray]) -> None:
        (dy, counts, d_state, saved), stages = run, []
        dtype, batch, (steps, total) = dy.dtype, len(d_state.hidden), extent(dy, counts)
        sizes = self._sizes, steps, batch, total // steps, 0
        teams = _backward_teams(*sizes, threads.MOST)
        if (wanted := teams.workers) > 1:
            teams = _backward_teams(*sizes, threads.allowed())
        for n, weights in enumerate(self._packed):
            units, is_last = self._sizes.stages[n][1], n == len(saved) - 1
            d_out = d_state.hidden if is_last else aligned_empty((batch, units), dtype)
            stage = BackwardStage(
                weights, d_state.memory, dy if is_last else None, saved[n], d_out, gradients[n]
            )
            stages.append(pointwise.backward_data(stage))
        rows = NULL if counts is None else counts
        job = recurrence.Backward(
            teams, new_board(teams), steps, rows, total, len(stages), stages[0]
        )
        threads.run(recurrence.backward_kernel(dtype), (*job, *stages[1:]), wanted, teams.workers)

    def input_gradient(self, stage: int, d_gates: np.ndarray) -> np.ndarray:
        weight_ih = self._packed[stage].weight_ih
        assert weight_ih is not None
        return linear_grad.input_gradient(d_gates, weight_ih, self._sizes.inputs)

    weight_gradients = staticmethod(linear_grad.weight_gradients)
