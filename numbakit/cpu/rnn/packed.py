"""The packed engine: weights laid out once, and each pass over time a single compiled call."""

import functools
import itertools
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
from numbakit.rnn.schedules import Ragged

_GATE_NS = 0.5
_IN_ORDER = Scattered()


class _Sizes(NamedTuple):
    dtype: np.dtype
    inputs: int
    stages: tuple[tuple[int, int, int], ...]  # each one's gates, units and depth


class _ForwardPlan(NamedTuple):
    teams: Teams
    space: Workspace
    scratch: int
    gates_row: int


def _teams(sizes: _Sizes, steps: int, batch: int, rows: int, inputs: int, allowed: int) -> Teams:
    """For steps of `rows` rows on average."""
    dtype, columns = sizes.dtype, sum(gates * units for gates, units, _ in sizes.stages)
    weights = sum(gates * units * depth for gates, units, depth in sizes.stages)
    work = product_work(rows, weights, dtype) + rows * columns * _GATE_NS
    work += product_work(rows * steps, columns * inputs, dtype) / steps
    panels = ceil_div(sizes.stages[0][1], panel_width(dtype))
    meetings = len(sizes.stages)
    teams = form_teams(
        steps * meetings, batch, work / meetings, weights * dtype.itemsize, panels, allowed
    )
    return teams._replace(spread=teams.teams if rows < batch else 1)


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
        scattered: Scattered = _IN_ORDER,
        most_threads: int = threads.MOST,
    ) -> tuple[Any, ...]:
        """The fields of a `recurrence.Forward`, and any second stage."""
        sizes, batch, (steps, total) = self._sizes, len(state.hidden), extent(x, counts)
        dtype, width = sizes.dtype, panel_width(sizes.dtype)
        plan = _forward_plan(sizes, steps, batch, total // steps, most_threads)
        if plan.teams.workers > 1:  # asking for the present limit takes a microsecond
            plan = _forward_plan(sizes, steps, batch, total // steps, threads.allowed())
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

    def forward(
        self,
        x: np.ndarray,
        counts: Counts,
        state: State,
        outputs: Sequence[np.ndarray | None],
        saved: Sequence[np.ndarray] | None,
    ) -> None:
        job = self._forward_job(x, counts, state, outputs, saved)
        threads.run(recurrence.forward_kernel(x.dtype), job, job[0].workers, job[0].workers)

    def forward_in_place(self, x: np.ndarray, y: np.ndarray, steps: Ragged, state: State) -> None:
        """`forward` from the batch `x` to the batch `y`, with no packed copy of either."""
        x, y = steps.oriented(x), steps.oriented(y)
        x_starts, y_starts = steps.starts(x), steps.starts(y)
        scattered = Scattered(x_starts, y_starts, y, y.strides[0] // y.itemsize)
        job = self._forward_job(x, steps.counts, state, [None] * len(self._packed), None, scattered)
        threads.run(recurrence.forward_kernel(x.dtype), job, job[0].workers, job[0].workers)

    def step_jobs(self, x: np.ndarray, state: State, most_threads: int) -> list[tuple[Any, ...]]:
        """Two jobs that each take one step, and are fastest run in turn."""
        outputs, turn = [None] * len(self._packed), recurrence.Forward._fields.index("turn")
        job = self._forward_job(x[None], None, state, outputs, None, most_threads=most_threads)
        return [(*job[:turn], n, *job[turn + 1 :]) for n in (0, 1)]

    def stepper(self, x: np.ndarray, state: State) -> Callable[[], object]:
        jobs, kernel = self.step_jobs(x, state, threads.MOST), recurrence.forward_kernel(x.dtype)
        teams, board = jobs[0][0], jobs[0][2]
        runs = [threads.repeater(kernel, job, teams.workers) for job in jobs]
        in_turn = itertools.cycle(runs).__next__

        def step() -> None:
            if teams.members > 1:
                board.fill(0)
            in_turn()()

        return step

    def backward(
        self,
        dy: np.ndarray,
        counts: Counts,
        d_state: State,
        saved: Sequence[np.ndarray],
        allocate: Allocate,
    ) -> list[np.ndarray]:
        dtype, batch, (steps, total) = dy.dtype, len(d_state.hidden), extent(dy, counts)
        teams = _backward_teams(self._sizes, steps, batch, total // steps, 0, threads.allowed())
        job: tuple[Any, ...] = (
            teams,
            new_board(teams),
            steps,
            0 if counts is None else counts,
            total,
            len(saved),
        )
        gradients = []
        for n, weights in enumerate(self._packed):
            (gates, units, _), is_last = self._sizes.stages[n], n == len(saved) - 1
            shape = weights.stage.products, total, padded_row(gates * units, dtype)
            gradients.append(allocate(shape, dtype)[..., : gates * units])
            d_out = d_state.hidden if is_last else aligned_empty((batch, units), dtype)
            job += (
                backward_data(
                    weights, d_state.memory, dy if is_last else None, saved[n], d_out, gradients[n]
                ),
            )
        threads.run(recurrence.backward_kernel(dtype), job, teams.workers, teams.workers)
        return gradients

    def input_gradient(self, stage: int, d_gates: np.ndarray) -> np.ndarray:
        weight_ih = self._packed[stage].weight_ih
        assert weight_ih is not None
        return linear_grad.input_gradient(d_gates, weight_ih, self._sizes.inputs)

    weight_gradients = staticmethod(linear_grad.weight_gradients)
