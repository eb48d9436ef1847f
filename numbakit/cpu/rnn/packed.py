"""The packed engine: weights laid out once, and each pass over time in compiled code."""

import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from numbakit.cpu import threads
from numbakit.cpu.llvm.pointer import CACHE_LINE
from numbakit.cpu.memory import Allocate, aligned_empty, padded_row
from numbakit.cpu.rnn import linear_grad, recurrence
from numbakit.cpu.rnn.packing import pack, pack_gates, unpack
from numbakit.cpu.rnn.pointwise import backward_data, common_fields, sequence_fields
from numbakit.cpu.rnn.product import panel_width, product_work
from numbakit.cpu.rnn.recurrence import Scattered, Workspace
from numbakit.cpu.rnn.teams import MOST_ROWS, Teams, form_teams, new_board
from numbakit.indexmath import ceil_div
from numbakit.rnn.engine import Counts, StageWeights, State, extent, units_of
from numbakit.rnn.pieces import PIECE_NS, Piece, pieces
from numbakit.rnn.schedules import Ragged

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
        self,
        x: np.ndarray,
        counts: Counts,
        state: State,
        outputs: Sequence[np.ndarray | None],
        saved: Sequence[np.ndarray] | None,
        plan: _ForwardPlan,
        scattered: Scattered = _IN_ORDER,
    ) -> tuple[Any, ...]:
        """The fields of a `recurrence.Forward`, and any second stage."""
        sizes, batch, steps = self._sizes, len(state.hidden), len(x if counts is None else counts)
        dtype, width = sizes.dtype, panel_width(sizes.dtype)
        job: tuple[Any, ...] = (
            plan.teams, plan.space, new_board(plan.teams), np.empty(plan.scratch, dtype), 0,
            steps, 0 if counts is None else counts,
            sizes.inputs, *sequence_fields(x), scattered, state.hidden, len(outputs),
        )  # fmt: skip
        if not self._transposed:
            self._transposed = [self._transpose(n) for n in range(len(outputs))]
        for n, (gates, units, _) in enumerate(sizes.stages):
            out, tape = sequence_fields(outputs[n]), saved[n] if saved else None
            if outputs[n] is None:
                out = aligned_empty((2, batch, units), dtype), batch * units, 1, 0, units
            common = common_fields(self._packed[n], state.memory, tape, is_forward=True)
            job += ((*common, *out, plan.gates_row, width, gates, *self._transposed[n], 0, 0, 0),)
        return job

    def _pieces(self, sequence: np.ndarray, counts: Counts, batch: int) -> list[Piece]:
        """Empty if the sequence is short enough to take whole."""
        steps, total = extent(sequence, counts)
        most_rows = _piece_rows(self._sizes, steps, total // steps)
        if total <= most_rows or total <= (most_rows := most_rows * threads.allowed()):
            return []
        return list(pieces(steps, batch, counts, most_rows))

    def _advance(
        self,
        x: np.ndarray,
        counts: Counts,
        state: State,
        outputs: Sequence[np.ndarray | None],
        saved: Sequence[np.ndarray] | None,
        scattered: Scattered = _IN_ORDER,
    ) -> None:
        steps, total = extent(x, counts)
        sizes = self._sizes, steps, len(state.hidden), total // steps
        plan = _forward_plan(*sizes, threads.MOST)
        if (wanted := plan.teams.workers) > 1:
            plan = _forward_plan(*sizes, threads.allowed())
        job = self._forward_job(x, counts, state, outputs, saved, plan, scattered)
        threads.run(recurrence.forward_kernel(x.dtype), job, wanted, plan.teams.workers)

    def forward(
        self,
        x: np.ndarray,
        counts: Counts,
        state: State,
        outputs: Sequence[np.ndarray | None],
        saved: Sequence[np.ndarray] | None,
    ) -> None:
        if not (cut := self._pieces(x, counts, len(state.hidden))):
            self._advance(x, counts, state, outputs, saved)
        for piece in cut:
            own_outputs = [None if each is None else piece.of(each) for each in outputs]
            own_saved = [each[piece.packed] for each in saved or ()]
            self._advance(piece.of(x), piece.counts, piece.of_state(state), own_outputs, own_saved)

    def forward_in_place(self, x: np.ndarray, y: np.ndarray, steps: Ragged, state: State) -> None:
        """`forward` from the batch `x` to the batch `y`, with no packed copy of either."""
        x, y, outputs = steps.oriented(x), steps.oriented(y), [None] * len(self._packed)
        x_starts, y_starts, y_step = steps.starts(x), steps.starts(y), y.strides[0] // y.itemsize
        if not (cut := self._pieces(x, steps.counts, len(state.hidden))):
            scattered = Scattered(x_starts, y_starts, y, y_step)
            self._advance(x, steps.counts, state, outputs, None, scattered)
        for piece in cut:
            rows, times = piece.rows, piece.steps
            scattered = Scattered(x_starts[rows], y_starts[rows], y[times], y_step)
            self._advance(x[times], piece.counts, piece.of_state(state), outputs, None, scattered)

    def step_jobs(self, x: np.ndarray, state: State, most_threads: int) -> list[tuple[Any, ...]]:
        """Two jobs that each take one step, and are fastest run in turn."""
        outputs, turn = [None] * len(self._packed), recurrence.Forward._fields.index("turn")
        plan = _forward_plan(self._sizes, 1, len(x), len(x), most_threads)
        job = self._forward_job(x[None], None, state, outputs, None, plan)
        return [(*job[:turn], n, *job[turn + 1 :]) for n in (0, 1)]

    def stepper(self, x: np.ndarray, state: State) -> Callable[[], object]:
        if self._pieces(x[None], None, len(x)):
            outputs = [None] * len(self._packed)
            return functools.partial(self.forward, x[None], None, state, outputs, None)
        jobs, kernel = self.step_jobs(x, state, threads.MOST), recurrence.forward_kernel(x.dtype)
        teams, board = jobs[0][0], jobs[0][2]

        def in_turn(jobs: list[tuple[Any, ...]]) -> Callable[[], object]:
            runs = [threads.repeater(kernel, job, teams.workers, job[0].workers) for job in jobs]
            return map(operator.call, itertools.cycle(runs)).__next__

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

    def backward(
        self,
        dy: np.ndarray,
        counts: Counts,
        d_state: State,
        saved: Sequence[np.ndarray],
        allocate: Allocate,
    ) -> list[np.ndarray]:
        gradients, total = [], extent(dy, counts)[1]
        for weights, (gates, units, _) in zip(self._packed, self._sizes.stages, strict=True):
            shape = weights.stage.products, total, padded_row(gates * units, dy.dtype)
            gradients.append(allocate(shape, dy.dtype)[..., : gates * units])
        if not (cut := self._pieces(dy, counts, len(d_state.hidden))):
            self._retreat(dy, counts, d_state, saved, gradients)
        for piece in reversed(cut):
            own_saved = [each[piece.packed] for each in saved]
            own_gradients = [each[:, piece.packed] for each in gradients]
            own_state = piece.of_state(d_state)
            self._retreat(piece.of(dy), piece.counts, own_state, own_saved, own_gradients)
        return gradients

    def _retreat(
        self,
        dy: np.ndarray,
        counts: Counts,
        d_state: State,
        saved: Sequence[np.ndarray],
        gradients: Sequence[np.ndarray],
    ) -> None:
        dtype, batch, (steps, total) = dy.dtype, len(d_state.hidden), extent(dy, counts)
        sizes = self._sizes, steps, batch, total // steps, 0
        teams = _backward_teams(*sizes, threads.MOST)
        if (wanted := teams.workers) > 1:
            teams = _backward_teams(*sizes, threads.allowed())
        job: tuple[Any, ...] = (
            teams,
            new_board(teams),
            steps,
            0 if counts is None else counts,
            total,
            len(saved),
        )
        for n, weights in enumerate(self._packed):
            units, is_last = self._sizes.stages[n][1], n == len(saved) - 1
            d_out = d_state.hidden if is_last else aligned_empty((batch, units), dtype)
            job += (
                backward_data(
                    weights, d_state.memory, dy if is_last else None, saved[n], d_out, gradients[n]
                ),
            )
        threads.run(recurrence.backward_kernel(dtype), job, wanted, teams.workers)

    def input_gradient(self, stage: int, d_gates: np.ndarray) -> np.ndarray:
        weight_ih = self._packed[stage].weight_ih
        assert weight_ih is not None
        return linear_grad.input_gradient(d_gates, weight_ih, self._sizes.inputs)

    weight_gradients = staticmethod(linear_grad.weight_gradients)
