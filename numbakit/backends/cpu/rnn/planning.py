"""A program as the packed engine's loop reads it, and its threads and memory for a run's sizes."""

from typing import Any, NamedTuple

import numpy as np

from numbakit.backends.cpu import threads
from numbakit.backends.cpu.memory import padded_row
from numbakit.backends.cpu.rnn import recurrence as loop
from numbakit.backends.cpu.rnn.kernels import code_of
from numbakit.backends.cpu.rnn.nests import cost_of, lane_axis
from numbakit.backends.cpu.rnn.product import product_work
from numbakit.backends.cpu.rnn.teams import MOST_ROWS, Teams, form_teams
from numbakit.backends.cpu.rnn.tiles import panel_width
from numbakit.backends.pieces import PIECE_NS
from numbakit.cells.compiling import program_of
from numbakit.cells.program import LOOP, Form, Product, Program, Stage
from numbakit.cells.recurrence import CHUNK, STEP, Recurrence
from numbakit.compiler.frame import NULL
from numbakit.compiler.pointer import CACHE_LINE
from numbakit.compiler.target import lanes
from numbakit.compiler.unboxing import kept
from numbakit.core.lazy import kept_on_first
from numbakit.indexmath import ceil_div

_INLINE_BYTES = 28 << 10  # of matrices that stay in any L1, and so need no tiles of several rows
_CHUNK_BYTES = 64 << 10  # narrow rows make longer chunks
_ADDITION_NS, _STEP_NS = 0.25, 50  # of a vector; and the least that a step takes
_MOST_PLANS = 64


class Planned(NamedTuple):
    address: int  # of the `recurrence.Plan`
    teams: Teams
    scratch: int  # bytes
    piece_rows: int  # that one thread takes in a piece, or 0 if it takes them all


class Planner:
    def __init__(self, program: Program, dtype: np.dtype, stored_bytes: int) -> None:
        self.program, self._dtype = program, dtype
        self._stored_bytes = stored_bytes  # of a weight
        self._code, width = code_of(program, dtype), lanes(dtype)
        self._additions = sum(cost_of(n, lane_axis(n, width), width) for n in program.nests)
        self._products = [_products_in(stages) for stages in self.program.phases]
        self._phases = [
            loop.Phase(
                stages=kept(list(map(self._stage, stages))),
                stage_count=len(stages),
                is_stepwise=number == LOOP and bool(self._products[LOOP]),
            )
            for number, stages in enumerate(self.program.phases)
            if stages
        ]
        self.kernel = loop.run_kernel(dtype)
        self.run_alone = threads.runner(self.kernel, 1)
        self._plans: dict[tuple[int, ...], Planned] = {}

    def plan(self, *sizes: int) -> Planned:
        if (planned := self._plans.get(sizes)) is None:
            if len(self._plans) >= _MOST_PLANS:
                self._plans = {}
            planned = self._plans[sizes] = self._plan(*sizes)
        return planned

    def _stage(self, stage: Stage) -> loop.Stage:
        size, kernel = self._dtype.itemsize, stage.kernel
        products = [
            loop.Product(
                operand_place=each.operand.home,
                operand_offset=each.operand.at.offset * size,
                operand_line=each.operand.at.strides[0] * size,
                result_place=each.result.home,
                result_offset=each.result.at.offset * size,
                result_line=each.result.at.strides[0] * size,
                lines=each.lines,
                matrix=each.matrix,
                units=each.units,
                gates=each.result.gates,
            )
            for each in stage.products
        ]
        code: Any = self._code[kernel] if kernel else NULL
        return loop.Stage(kept(products), len(products), code, bool(kernel and kernel.by_units))

    def _step_work(self, steps: int, rows: int) -> float:
        """The nanoseconds that a step of so many rows takes on one thread."""
        dtype, in_loop = self._dtype, _terms(self._products[LOOP])
        inline = [p for k in self.program.kernels for p in k.work if isinstance(p, Product)]
        others = _terms(inline) + sum(map(_terms, self._products)) - in_loop
        work = product_work(rows, in_loop, dtype, self._stored_bytes)
        work += product_work(rows * steps, others, dtype, self._stored_bytes) / steps
        return max(work, 0) + rows * self._additions * _ADDITION_NS

    def _teams(self, steps: int, batch: int, rows: int, work: float, allowed: int) -> Teams:
        chunks = ceil_div(steps * min(rows, MOST_ROWS), MOST_ROWS)
        meetings = sum(p.stage_count * (steps if p.is_stepwise else chunks) for p in self._phases)
        shared = self._products[LOOP] or [each for own in self._products for each in own]
        panels = ceil_div(max((each.units for each in shared), default=1), panel_width(self._dtype))
        weight_bytes = sum(p.depth * p.width for p in self._products[LOOP]) * self._stored_bytes
        meetings = max(meetings, 1)
        teams = form_teams(meetings, batch, work * steps / meetings, weight_bytes, panels, allowed)
        if self._stored_bytes == 1:  # each share rounds the operand anew
            teams = teams._replace(shares_each=min(teams.shares_each, 2))
        return teams._replace(spread=teams.teams if rows < batch else 1)

    def _plan(self, steps: int, batch: int, rows: int, state_width: int, allowed: int) -> Planned:
        """For steps of `rows` rows on average, and at most `allowed` threads."""
        dtype, work = self._dtype, self._step_work(steps, rows)
        teams = self._teams(steps, batch, rows, work, allowed)
        widths = (self.program.widths[place] for place in (STEP, CHUNK))
        step_row, chunk_row = (w and padded_row(w, dtype) * dtype.itemsize for w in widths)
        most_rows = max(_CHUNK_BYTES // max(chunk_row, 1), MOST_ROWS)
        chunk_rows = min(most_rows, steps * teams.group_rows)
        state_row = state_width * dtype.itemsize
        state_room = ceil_div(teams.group_rows * state_row, CACHE_LINE) * CACHE_LINE
        plan = loop.Plan(
            phases=kept(self._phases),
            phase_count=len(self._phases),
            teams=teams,
            chunk_rows=chunk_rows,
            state_row=state_row,
            step_row=step_row,
            chunk_row=chunk_row,
            state_room=state_room,
            team_room=state_room + teams.group_rows * step_row + chunk_rows * chunk_row,
        )
        piece_rows = int(PIECE_NS * rows / (work + _STEP_NS)) + 1
        piece_rows *= steps * rows > piece_rows
        return Planned(kept(plan), teams, teams.teams * plan.team_room + CACHE_LINE, piece_rows)


@kept_on_first
def planner_of(
    recurrence: Recurrence, dtype: np.dtype, stored_bytes: int, is_one_step: bool
) -> Planner:
    form = Form(is_one_step, True, _INLINE_BYTES // dtype.itemsize, takes_lines=True)
    return Planner(program_of(recurrence, form), dtype, stored_bytes)


def _products_in(stages: tuple[Stage, ...]) -> list[Product]:
    return [each for stage in stages for each in stage.products]


def _terms(products: list[Product]) -> int:
    return sum(each.lines * each.depth * each.width for each in products)
