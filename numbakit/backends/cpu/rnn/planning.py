"""A program as the packed engine's loop reads it, and its threads and memory for a run's sizes."""

import itertools
from typing import Any, NamedTuple

import numpy as np

from numbakit.backends.cpu import threads
from numbakit.backends.cpu.memory import padded_row
from numbakit.backends.cpu.rnn import recurrence as loop
from numbakit.backends.cpu.rnn.kernels import code_of
from numbakit.backends.cpu.rnn.narrow import turned_items
from numbakit.backends.cpu.rnn.nests import cost_of, lane_axis
from numbakit.backends.cpu.rnn.product import product_work
from numbakit.backends.cpu.rnn.rows import takes_all_rows
from numbakit.backends.cpu.rnn.teams import MOST_ROWS, Teams, form_teams
from numbakit.backends.cpu.rnn.tiles import panel_width
from numbakit.backends.pieces import PIECE_NS
from numbakit.cells.compiling import program_of
from numbakit.cells.narrow import is_narrow
from numbakit.cells.program import Across, Form, Kernel, Nest, Product, Program, Stage, unlooped
from numbakit.cells.recurrence import (
    AFTER,
    BEFORE,
    CALL,
    CHUNK,
    END,
    LOOP,
    START,
    STEP,
    VECTORS,
    Recurrence,
)
from numbakit.compiler.frame import NULL
from numbakit.compiler.pointer import CACHE_LINE
from numbakit.compiler.target import lanes
from numbakit.compiler.unboxing import kept
from numbakit.core.lazy import kept_on_first
from numbakit.indexmath import ceil_div

_INLINE_BYTES = 28 << 10  # of matrices that stay in any L1, and so need no tiles of several rows
_CHUNK_BYTES = 64 << 10  # narrow rows make longer chunks
_ADDITION_NS, _STEP_NS = 0.25, 50  # of a vector; and the least that a step takes
_NEST_COST, _TURNING_COST = 2, 4  # in additions: beside those of its loop, and for each item
_GROUP_BYTES, _MOST_NARROW_ITEMS = 24 << 10, 1 << 16
_CACHED_BYTES, _LOOPED_BYTES = 512 << 10, 32 << 20  # of a group's working memory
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
        self._code = code_of(program, dtype)
        self._lanes = lanes(dtype) if any(k.lanes is Across.ROWS for k in program.kernels) else 1
        self._turned = max(map(turned_items, program.kernels), default=0)
        self._products = [_products_in(stages) for stages in program.phases]
        self._additions = [sum(self._cost(k) for _, k in stages if k) for stages in program.phases]
        self._phases = [
            loop.Phase(
                stages=kept(list(map(self._stage, stages))),
                stage_count=len(stages),
                is_stepwise=number == LOOP and bool(self._products[LOOP]),
            )
            for number, stages in enumerate(program.phases)
        ]
        self.kernel = loop.run_kernel(dtype)
        self.run_alone = threads.runner(self.kernel, 1)
        self._plans: dict[tuple[int, ...], Planned] = {}

    def _cost(self, kernel: Kernel) -> float:
        """Of its nests, for a row or a vector of them, in additions of vectors."""
        repeated = [
            (turns, each) for turns, each in unlooped(kernel.work) if isinstance(each, Nest)
        ]
        nests, width = [nest for _, nest in repeated], lanes(self._dtype)
        if kernel.lanes is Across.UNITS:
            return sum(
                turns * (cost_of(nest, lane_axis(nest, width), width) + _NEST_COST)
                for turns, nest in repeated
            )
        accesses = (each for nest in nests for each in nest.accesses())
        gathers = sum(
            each.at.size for each in accesses if each.home not in (STEP, CALL, CHUNK, VECTORS)
        )
        cost = sum(cost_of(nest, None, width) for nest in nests) + gathers * _TURNING_COST
        return cost / (width if kernel.lanes is Across.STEPS else 1)

    def nest_work(self, steps: int, rows: int) -> float:
        """The nanoseconds that a step's nests take on one thread, in a run of so many."""
        once = (self._additions[START] + self._additions[END]) / min(steps, self.program.most_steps)
        return (
            ceil_div(rows, self._lanes) * (sum(self._additions[BEFORE:END]) + once) * _ADDITION_NS
        )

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
        inside = (pair for kernel in self.program.kernels for pair in unlooped(kernel.work))
        others = sum(turns * _terms([each]) for turns, each in inside if isinstance(each, Product))
        others += _terms([*self._products[BEFORE], *self._products[AFTER]])
        work = product_work(rows, in_loop, dtype, self._stored_bytes)
        work += product_work(rows * steps, others, dtype, self._stored_bytes) / steps
        work += product_work(rows, _terms(self._products[START]), dtype, self._stored_bytes) / steps
        return work + self.nest_work(steps, rows)

    def _most_rows(self) -> int:
        """In a group. Long rows stay in the cache, unless that would read more of the weights."""
        program = self.program
        weights = sum(each.size for each in program.matrices if not each.is_inline)
        room = max(_CACHED_BYTES // self._dtype.itemsize, 4 * weights)
        if any(takes_all_rows(each) for kernel in program.kernels for each in kernel.work):
            room = _LOOPED_BYTES // self._dtype.itemsize  # a turn touches little of a row
        return max(room // (program.widths[STEP] or 1), 1)

    def _teams(self, steps: int, batch: int, rows: int, work: float, allowed: int) -> Teams:
        chunks = ceil_div(steps * min(rows, MOST_ROWS), MOST_ROWS)
        meetings = sum(p.stage_count * (steps if p.is_stepwise else chunks) for p in self._phases)
        shared = self._products[LOOP] or [each for own in self._products for each in own]
        panels = ceil_div(max((each.units for each in shared), default=1), panel_width(self._dtype))
        weight_bytes = sum(p.depth * p.width for p in self._products[LOOP]) * self._stored_bytes
        meetings = max(meetings, 1)
        blocks = ceil_div(batch, self._lanes)
        teams = form_teams(meetings, blocks, work * steps / meetings, weight_bytes, panels, allowed)
        if self._lanes > 1:  # a group then lies in the first cache, and is a long run of each step
            block_bytes = self._lanes * self._dtype.itemsize * max(self.program.widths[CALL], 1)
            own, most = ceil_div(blocks, teams.teams), max(_GROUP_BYTES // block_bytes, 2)
            group_rows = ceil_div(own, ceil_div(own, most)) * self._lanes
            teams = teams._replace(group_rows=group_rows, granule=self._lanes)
        if teams.group_rows > (most := self._most_rows()) and self._lanes == 1:
            own = ceil_div(batch, teams.teams)
            teams = teams._replace(group_rows=ceil_div(own, ceil_div(own, most)))
        if self._stored_bytes == 1:  # each share rounds the operand anew
            teams = teams._replace(shares_each=min(teams.shares_each, 2))
        return teams._replace(spread=teams.teams if rows < batch else 1)

    def _plan(self, steps: int, batch: int, rows: int, state_width: int, allowed: int) -> Planned:
        """For steps of `rows` rows on average, and at most `allowed` threads."""
        dtype, work = self._dtype, self._step_work(steps, rows)
        teams = self._teams(steps, batch, rows, work, allowed)
        size, program, group = dtype.itemsize, self.program, teams.group_rows
        is_tight = any(k.lanes is not Across.UNITS or k.in_registers for k in program.kernels)
        widths = [program.widths[place] for place in (CALL, STEP, CHUNK)]
        call_row, step_row, chunk_row = (
            (w if is_tight or not w else padded_row(w, dtype)) * size for w in widths
        )
        chunk_rows = min(max(_CHUNK_BYTES // (chunk_row or 1), MOST_ROWS), steps * group)
        chunk_rows = group if program.plane else chunk_rows if chunk_row else 1 << 62
        rooms = (
            group * program.swapped * size,
            group * call_row + self._turned * lanes(dtype) * size,
            max(group, lanes(dtype) * is_tight) * step_row,
        )
        starts = itertools.accumulate(
            ceil_div(n, CACHE_LINE) * CACHE_LINE for n in (*rooms, chunk_rows * chunk_row)
        )
        strides = state_width * size, program.swapped * size, call_row, step_row, chunk_row
        plan = loop.Plan(
            kept(self._phases),
            teams,
            program.most_steps,
            chunk_rows,
            program.plane,
            *strides,
            *starts,
        )
        piece_rows = int(PIECE_NS * rows / (work + _STEP_NS)) + 1
        piece_rows *= steps * rows > piece_rows
        return Planned(kept(plan), teams, teams.teams * plan.team_room + CACHE_LINE, piece_rows)


def form_for(dtype: np.dtype, is_one_step: bool) -> Form:
    return Form(is_one_step, True, _INLINE_BYTES // dtype.itemsize, is_packed=True)


@kept_on_first
def planners_of(
    recurrence: Recurrence, dtype: np.dtype, stored_bytes: int, is_one_step: bool
) -> list[Planner]:
    """A narrow step has two: for few rows and for many. No batch size then compiles anew."""
    form = form_for(dtype, is_one_step)
    programs = []
    if not is_one_step and is_narrow(write.node for write in recurrence.writes):
        few, many = (
            program_of(recurrence, form._replace(lanes=n)) for n in (Across.STEPS, Across.ROWS)
        )
        programs = list(itertools.takewhile(_fits_in_lanes, [few, many]))
    programs = programs or [program_of(recurrence, form)]
    return [Planner(program, dtype, stored_bytes) for program in programs]


def _fits_in_lanes(program: Program) -> bool:
    """Each item that such a kernel has in hand takes a whole vector of memory."""
    own = program.widths[CALL] * any(kernel.lanes is Across.ROWS for kernel in program.kernels)
    return own + max(map(turned_items, program.kernels), default=0) <= _MOST_NARROW_ITEMS


def _products_in(stages: tuple[Stage, ...]) -> list[Product]:
    return [each for stage in stages for each in stage.products]


def _terms(products: list[Product]) -> int:
    return sum(each.lines * each.depth * each.width for each in products)
