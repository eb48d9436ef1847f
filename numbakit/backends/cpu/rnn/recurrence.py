"""The packed engine's loops over time, forward and backward, for any cell."""

from collections.abc import Callable
from typing import NamedTuple

import numba
import numpy as np

from numbakit.backends.cpu import threads
from numbakit.backends.cpu.rnn.pointwise import Block, StageData, row_of
from numbakit.backends.cpu.rnn.product import panel_width, product
from numbakit.backends.cpu.rnn.teams import (
    NO_SHARE,
    Teams,
    active_rows,
    next_share,
    rows_of_team,
    status_of,
)
from numbakit.compiler.frame import frame_of, numba_type
from numbakit.compiler.jit import helper, routine
from numbakit.compiler.modes import flush_subnormals, restore_mode
from numbakit.compiler.pointer import (
    CACHE_LINE,
    Ints,
    Items,
    address_of,
    copy_items,
    found_at,
    keep_rolled,
    pointer_to,
)
from numbakit.indexmath import ceil_div, share

_STAGE_BYTES = 8 * len(StageData._fields)


class Workspace(NamedTuple):
    """A chunk of inputs for each worker; then each share's recurrent and input products."""

    chunk_rows: int  # of several steps, whose input product is taken at once to reuse the weights
    input_row: int
    share_size: int


class Scattered(NamedTuple):
    """Ragged rows that stay where they are in (T, B, width) arrays, if `x_starts` is not null."""

    x_starts: Ints = 0  # where each row's first step lies
    y_starts: Ints = 0
    y: Items = 0  # gets a copy of the last stage's output
    y_step: int = 0


class Forward(NamedTuple):
    teams: Teams
    space: Workspace
    board: Ints
    scratch: Items  # with a cache line to spare
    turn: int  # 1 to begin with the last weights, which the last call left in the cache
    steps: int
    counts: Ints  # may be null
    inputs: int
    x: Items  # a sequence, as in `StageData`
    x_step: int
    x_steps: int
    x_packed: int
    x_row: int
    scattered: Scattered
    hidden: Items  # (B, P)
    stages: int
    first_stage: StageData  # any second one follows


class Backward(NamedTuple):
    teams: Teams
    board: Ints
    steps: int
    counts: Ints
    total: int  # rows in all steps
    stages: int
    first_stage: StageData


@helper
def _rows_at(job: Forward, step: int, row: int, rows: int) -> tuple[int, int]:
    """How many rows a step has, and how many of them are among these `rows` of a team."""
    count = 0
    if step < job.steps:
        count = job.counts[step] if job.counts else job.teams.batch
    return count, active_rows(job.teams, count, row, rows)


@helper
def _units_of(stage: StageData, width: int, mine: int, shares: int) -> tuple[int, int]:
    return (0, stage.units) if shares == 1 else share(stage.units, width, mine, shares)


@routine
def forward_kernel(dtype: np.dtype) -> threads.KernelRoutine:
    multiply, multiply_inputs, claim = product(dtype), input_chunk(dtype), next_share()
    element, width, scatter = numba.from_dtype(dtype), panel_width(dtype), output_scatter(dtype)
    stage_type = numba_type(StageData, dtype)

    def run(job: Forward, worker: int, workers: int) -> int:
        teams, space, spread, mode = job.teams, job.space, job.teams.spread, flush_subnormals()
        team, shares = worker // teams.members, teams.members * teams.shares_each
        scratch = pointer_to(element, (address_of(job.scratch) + CACHE_LINE - 1) & -CACHE_LINE)
        inputs = scratch + worker * space.chunk_rows * space.input_row
        products, copied = scratch + workers * space.chunk_rows * space.input_row, -1
        stages, meeting = address_of(job.first_stage), 0
        outputs = found_at(stage_type, stages + (job.stages - 1) * _STAGE_BYTES).units
        row, rows_left = rows_of_team(teams, team)
        while rows_left > 0:
            group = teams.group_rows if teams.group_rows < rows_left else rows_left
            operand, operand_row, depth = job.hidden + row * outputs, outputs * spread, outputs
            step = first = chunk_end = in_chunk = n = 0
            count, rows = _rows_at(job, 0, row, group)
            while rows:
                stage = found_at(stage_type, stages + n * _STAGE_BYTES)
                backwards = step + job.turn
                if step == chunk_end:
                    chunk_end, in_chunk = step + space.chunk_rows // rows, 0
                mine = claim(teams, job.board, worker, meeting, backwards & 1, NO_SHARE)
                while mine != NO_SHARE:
                    unit, last_unit = _units_of(stage, width, mine, shares)
                    column = unit * stage.gates
                    columns = ceil_div(last_unit - unit, width) * width * stage.gates
                    from_hidden = products + (team * shares + mine) * space.share_size
                    from_input = from_hidden + (group + n * space.chunk_rows) * stage.gates_row
                    if columns and in_chunk == 0 and address_of(stage.weight_ih):
                        multiply_inputs(
                            job, step, chunk_end, first, row, group,
                            inputs, copied == meeting - n,
                            columns, stage.weight_ih + column * job.inputs, from_input,
                        )  # fmt: skip
                        copied = meeting - n
                    if columns:
                        multiply(
                            rows, columns, depth,
                            operand, operand_row,
                            stage.weight_hh + column * depth, depth,
                            pointer_to(element, 0), 0,
                            from_hidden, stage.gates_row,
                            backwards & 1,
                        )  # fmt: skip
                    from_input += in_chunk * stage.gates_row
                    block = Block(
                        step, first, row, rows, spread, unit, last_unit, from_input, from_hidden
                    )
                    stage.apply(stage, frame_of(block))
                    if address_of(job.scattered.y) and n + 1 == job.stages:
                        scatter(job, stage, step, row, rows, unit, last_unit)
                    mine = claim(teams, job.board, worker, meeting, backwards & 1, mine)
                operand, operand_row = row_of(stage, step, first, row), stage.out_row * spread
                depth, n, meeting = stage.units, n + 1, meeting + 1
                if n == job.stages:
                    step, first, in_chunk, n = step + 1, first + count, in_chunk + rows, 0
                    ended = rows if worker == team * teams.members else 0
                    count, rows = _rows_at(job, step, row, group)
                    while ended > rows:  # these rows have taken their last step
                        keep_rolled()
                        ended -= 1
                        final = job.hidden + (row + ended * spread) * outputs
                        copy_items(final, operand + ended * operand_row, outputs)
            row, rows_left = row + group * spread, rows_left - group
        restore_mode(mode)
        return status_of(teams, job.board, worker)

    return run


@routine
def output_scatter(dtype: np.dtype) -> Callable[..., None]:
    def scatter(
        job: Forward, stage: StageData, step: int, row: int, rows: int, unit: int, last_unit: int
    ) -> None:
        y = job.scattered.y + (step * job.scattered.y_step + unit)
        while rows:
            keep_rolled()
            output = row_of(stage, step, 0, row) + unit
            copy_items(y + job.scattered.y_starts[row], output, last_unit - unit)
            row, rows = row + job.teams.spread, rows - 1

    return scatter


@routine
def input_chunk(dtype: np.dtype) -> Callable[..., None]:
    """The input product of a team's rows, for the steps from `step` to `last_step`.

    Rows that are not evenly spaced are first copied to `inputs`, unless they are there already.
    """
    multiply, element = product(dtype), numba.from_dtype(dtype)

    def take(
        job: Forward,
        step: int,
        last_step: int,
        first: int,
        row: int,
        group: int,
        inputs: Items,
        is_copied: bool,
        columns: int,
        weight: Items,
        out: Items,
    ) -> None:
        x_row, total = job.x_row * job.teams.spread, 0
        x = job.x + (step * job.x_step + (first * job.x_packed + row) * job.x_row)
        is_even = job.x_step == group * x_row and not job.x_packed
        starts = job.scattered.x_starts
        copies = address_of(starts) or (not is_even and job.steps > step + 1 < last_step)
        while step < last_step and step < job.steps:
            keep_rolled()
            count, rows = _rows_at(job, step, row, group)
            source = job.x + (step * job.x_step + first * job.x_packed * job.x_row)
            for n in range(rows if copies and not is_copied else 0):
                keep_rolled()
                mine = row + n * job.teams.spread
                start = starts[mine] if starts else mine * job.x_row
                copy_items(inputs + (total + n) * job.space.input_row, source + start, job.inputs)
            step, first, total = step + 1, first + count, total + rows
        multiply(
            total, columns, job.inputs,
            inputs if copies else x, job.space.input_row if copies else x_row,
            weight, job.inputs,
            pointer_to(element, 0), 0,
            out, job.first_stage.gates_row,
            job.turn,
        )  # fmt: skip

    return take


@routine
def backward_kernel(dtype: np.dtype) -> threads.KernelRoutine:
    multiply, claim, element = product(dtype), next_share(), numba.from_dtype(dtype)
    width, stage_type = panel_width(dtype), numba_type(StageData, dtype)

    def run(job: Backward, worker: int, workers: int) -> int:
        teams, mode = job.teams, flush_subnormals()
        team, shares = worker // teams.members, teams.members * teams.shares_each
        row, group = rows_of_team(teams, team)
        step, first, n, meeting, rows = job.steps, job.total, 0, 0, 0
        stage, null = job.first_stage, pointer_to(element, 0)
        # Between meetings: end the later stage with the product that needs all its units, and
        # begin the one before it.
        while step >= 0:
            later, later_rows, later_first, n = stage, rows, first, n - 1
            if n < 0:
                n, step, rows = job.stages - 1, step - 1, 0
                if step >= 0:
                    count = job.counts[step] if job.counts else teams.batch
                    first, rows = first - count, active_rows(teams, count, row, group)
            stage = found_at(stage_type, address_of(job.first_stage) + n * _STAGE_BYTES)
            mine = claim(teams, job.board, worker, meeting, step & 1, NO_SHARE)
            while mine != NO_SHARE:
                unit, last_unit = _units_of(stage, width, mine, shares)
                depth = later.gates * later.units
                if later_rows and unit < last_unit:
                    multiply(
                        later_rows, last_unit - unit, depth,
                        later.d_from_hidden + (later_first + row) * later.gates_row,
                        later.gates_row * teams.spread,
                        later.weight_hh + unit * depth, depth,
                        null, 0,
                        stage.d_out + (row * stage.units + unit), stage.units * teams.spread,
                        step & 1,
                    )  # fmt: skip
                block = Block(step, first, row, rows, teams.spread, unit, last_unit, null, null)
                stage.apply(stage, frame_of(block))
                mine = claim(teams, job.board, worker, meeting, step & 1, mine)
            meeting += 1
        restore_mode(mode)
        return status_of(teams, job.board, worker)

    return run
