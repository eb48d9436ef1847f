"""The packed engine's loop over time. It runs any program, forwards or backwards.

A team takes a *group* of rows through all the steps, a *stretch* at a time: steps that have the
same rows. It sets out the places, runs the first phase, takes each *chunk* of the stretch through
the next three, and runs the last.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numba import types

from numbakit.backends.cpu import threads
from numbakit.backends.cpu.rnn.kernels import Code
from numbakit.backends.cpu.rnn.matrices import Packed
from numbakit.backends.cpu.rnn.product import Task
from numbakit.backends.cpu.rnn.rows import Place
from numbakit.backends.cpu.rnn.teams import (
    NO_SHARE,
    Teams,
    active_rows,
    next_share,
    rows_of_team,
    status_of,
)
from numbakit.backends.cpu.rnn.tiles import panel_width
from numbakit.cells.recurrence import (
    AFTER,
    BEFORE,
    CALL,
    CHUNK,
    END,
    HELD,
    MOST_SEQUENCES,
    NEXT_STATE,
    SEQUENCES,
    START,
    STATE,
    STEP,
    VECTORS,
)
from numbakit.compiler.frame import Kept, frame_of, member_of, numba_type
from numbakit.compiler.jit import helper, routine
from numbakit.compiler.modes import flush_subnormals, restore_mode
from numbakit.compiler.pointer import (
    CACHE_LINE,
    Bytes,
    Ints,
    address_of,
    copy_items,
    found_at,
    keep_rolled,
    pointer_to,
    stack,
)
from numbakit.indexmath import ceil_div, share

_PLACE_WORDS = len(Place._fields)
_TABLE_WORDS = (SEQUENCES + MOST_SEQUENCES) * _PLACE_WORDS


class Product(NamedTuple):
    operand_place: int
    operand_offset: int  # in bytes
    operand_line: int
    result_place: int
    result_offset: int
    result_line: int
    lines: int
    matrix: int
    units: int
    gates: int


class Stage(NamedTuple):
    products: Kept[Product]  # the first of them
    product_count: int
    code: Code  # may be null
    by_units: bool


class Phase(NamedTuple):
    stages: Kept[Stage]
    stage_count: int
    is_stepwise: bool  # if not, each stage takes the whole chunk


class Plan(NamedTuple):
    """What a program and a run's sizes decide. Strides and sizes count bytes."""

    phases: Kept[Phase]  # the first of all five
    teams: Teams
    most_steps: int  # of a stretch
    chunk_rows: int
    chunk_steps: int  # if not 0, those of any chunk, which lie side by side for each item
    state_row: int
    swapped_row: int  # the part of that which changes places at each step
    call_row: int
    step_row: int
    chunk_row: int
    # A team's memory begins with a group's next state. Where the other places follow, and its end:
    call_start: int
    step_start: int
    chunk_start: int
    team_room: int


class Sequence(NamedTuple):
    address: int
    step: int  # in bytes
    row: int
    starts: Ints  # if not null, where each row's first step lies
    is_packed: bool
    period: int  # if not 0, it is an `engine.Ring` of so many slots
    clock: Ints
    first: int


class Job(NamedTuple):
    """Each `Sequence` follows it."""

    plan: Kept[Plan]
    weights: Ints  # the addresses of the vectors, and then of each matrix's `Packed`
    scratch: Bytes  # with a cache line to spare
    board: Ints
    state: Bytes
    batch: int
    steps: int
    counts: Ints  # may be null
    total: int  # rows in all steps
    backwards: bool
    sequence_count: int
    turn: int = 0  # 1 to begin with the last weights, which the last call left in the cache


_SEQUENCE, _JOB_BYTES = numba_type(Sequence), 8 * len(Job._fields)


@helper
def sequence_of(job: Job, number: int) -> Sequence:
    return member_of(found_at(_SEQUENCE, address_of(job) + _JOB_BYTES), number)


@helper
def _slot_at(ring: Sequence, done: int) -> int:
    return (ring.clock[0] + ring.first + done) % ring.period


class _Stretch(NamedTuple):
    places: Ints
    steps: int
    rows: int  # of the team's
    row: int  # the first of those
    all_rows: int  # of the whole batch's
    done: int  # steps before it
    rows_done: int


@helper
def _count_at(job: Job, done: int) -> int:
    """How many rows take the step that comes after `done` others."""
    if not job.counts:
        return job.batch
    return job.counts[job.steps - 1 - done if job.backwards else done]


@helper
def _steps_alike(job: Job, done: int, most: int) -> int:
    """How many steps from there on have the same rows and lie evenly, up to `most`."""
    steps = min(most, job.steps - done)
    for n in range(job.sequence_count):
        keep_rolled()
        ring = sequence_of(job, n)
        if ring.period:
            steps = min(steps, ring.period - _slot_at(ring, done))
    if job.counts:
        for n in range(1, steps):
            keep_rolled()
            if _count_at(job, done + n) != _count_at(job, done):
                return n
    return steps


@routine
def run_kernel(dtype: np.dtype) -> threads.KernelRoutine:
    set_out, run_stretch = place_setter(dtype), stretch_runner(dtype)

    def run(job: Job, worker: int, workers: int) -> int:
        teams, mode = job.plan.teams, flush_subnormals()
        places = stack(types.int64, _TABLE_WORDS)
        team, meeting = worker // teams.members, 0
        row, rows_left = rows_of_team(teams, job.batch, team)
        while rows_left > 0:
            group = min(teams.group_rows, rows_left)
            done = rows_done = 0
            while done < job.steps:
                count = _count_at(job, done)
                rows = active_rows(teams, count, row, group)
                steps = _steps_alike(job, done, job.plan.most_steps)
                if rows:
                    stretch = frame_of(_Stretch(places, steps, rows, row, count, done, rows_done))
                    set_out(job, stretch, team)
                    is_last = done + steps == job.steps and rows_left == group
                    meeting = run_stretch(job, stretch, worker, meeting, is_last)
                done += steps
                rows_done += steps * count
            row += group * teams.spread
            rows_left -= group
        restore_mode(mode)
        return status_of(teams, job.board, worker)

    return run


@helper
def _set_place(places: Ints, number: int, address: int, step: int, row: int, starts: int) -> None:
    words = places + number * _PLACE_WORDS
    words[0], words[1], words[2], words[3] = address, step, row, starts


@routine
def place_setter(dtype: np.dtype) -> Callable[..., None]:
    size = dtype.itemsize

    def set_out(job: Job, stretch: _Stretch, team: int) -> None:
        plan, places, spread = job.plan, stretch.places, job.plan.teams.spread
        state = address_of(job.state) + stretch.row * plan.state_row
        memory = ceil_div(address_of(job.scratch), CACHE_LINE) * CACHE_LINE + team * plan.team_room
        _set_place(places, STATE, state, 0, plan.state_row * spread, 0)
        _set_place(places, HELD, state, 0, plan.state_row * spread, 0)
        _set_place(places, NEXT_STATE, state, 0, plan.state_row * spread, 0)
        if plan.swapped_row:
            _set_place(places, NEXT_STATE, memory, 0, plan.swapped_row, 0)
        _set_place(places, CALL, memory + plan.call_start, 0, plan.call_row, 0)
        _set_place(places, STEP, memory + plan.step_start, 0, plan.step_row, 0)
        for_chunk = memory + plan.chunk_start
        step = size if plan.chunk_steps else stretch.rows * plan.chunk_row
        _set_place(places, CHUNK, for_chunk, step, plan.chunk_row, 0)
        _set_place(places, VECTORS, job.weights[0], 0, 0, 0)
        time, first, direction = stretch.done, stretch.rows_done, 1
        if job.backwards:
            time, first, direction = job.steps - 1 - time, job.total - first - stretch.all_rows, -1
        for n in range(job.sequence_count):
            keep_rolled()
            sequence = sequence_of(job, n)
            slot = _slot_at(sequence, time) if sequence.period else time
            address, step = sequence.address + slot * sequence.step, sequence.step
            if sequence.is_packed:
                address = sequence.address + first * sequence.row
                step = stretch.all_rows * sequence.row
            if sequence.starts:
                starts, row = address_of(sequence.starts + stretch.row), 8 * spread
            else:
                starts, row = 0, sequence.row * spread
                address += stretch.row * sequence.row
            _set_place(places, SEQUENCES + n, address, step * direction, row, starts)

    return set_out


@helper
def _row_at(places: Ints, number: int, step: int) -> tuple[int, int]:
    """The address of a step's first row, and the stride of its rows."""
    words = places + (step & 1 if number == STATE else number) * _PLACE_WORDS
    return words[0] + step * words[1], words[2]


@helper
def _keep_state(stretch: _Stretch, mine: int, shares: int) -> None:
    """After an odd number of steps, the state lies in working memory."""
    state, row = _row_at(stretch.places, STATE, 0)
    latest, size = _row_at(stretch.places, STATE, 1)
    for n in range(mine, stretch.rows, shares):
        keep_rolled()
        target: Bytes = pointer_to(types.uint8, state + n * row)
        copy_items(target, pointer_to(types.uint8, latest + n * size), size)


@routine
def stretch_runner(dtype: np.dtype) -> Callable[..., int]:
    """It returns how many meetings the team has then had."""
    claim, run_share = next_share(), share_runner(dtype)

    def run(job: Job, stretch: _Stretch, worker: int, meeting: int, is_last: bool) -> int:
        teams = job.plan.teams
        shares = teams.members * teams.shares_each
        most = job.plan.chunk_steps or job.plan.chunk_rows // stretch.rows
        for_chunk = stretch.places + CHUNK * _PLACE_WORDS
        number, first, last = START, 0, 1
        while number <= END:
            phase = member_of(job.plan.phases, number)
            steps, step = 1 if phase.is_stepwise else last - first, first
            while step < last and phase.stage_count:
                turn = (job.turn + stretch.done + step) & 1
                for n in range(phase.stage_count):
                    keep_rolled()
                    stage = member_of(phase.stages, n)
                    mine = claim(teams, job.board, worker, meeting, turn, NO_SHARE)
                    while mine != NO_SHARE:
                        run_share(job, stretch, stage, step, steps, mine, shares, turn)
                        mine = claim(teams, job.board, worker, meeting, turn, mine)
                    meeting += 1
                step += steps
            if number == START:
                number, last = BEFORE, min(most, stretch.steps)
            elif number == AFTER and last < stretch.steps:
                for_chunk[0] -= most * for_chunk[1]  # so that the next chunk has the same memory
                number, first, last = BEFORE, last, min(last + most, stretch.steps)
            elif number == AFTER:
                number, first, last = END, last, last + 1
            else:
                number += 1
        if not (stretch.steps & 1 and job.plan.swapped_row):
            return meeting
        if is_last:  # nobody is left to wait for it
            _keep_state(stretch, worker % teams.members, teams.members)
            return meeting
        mine = claim(teams, job.board, worker, meeting, 0, NO_SHARE)
        while mine != NO_SHARE:
            _keep_state(stretch, mine, shares)
            mine = claim(teams, job.board, worker, meeting, 0, mine)
        return meeting + 1

    return run


@routine
def share_runner(dtype: np.dtype) -> Callable[..., None]:
    """One share of a stage, for some steps."""
    packed, width, size = numba_type(Packed, dtype), panel_width(dtype), dtype.itemsize

    def run(
        job: Job,
        stretch: _Stretch,
        stage: Stage,
        step: int,
        steps: int,
        mine: int,
        shares: int,
        turn: int,
    ) -> None:
        matrices = job.weights + 1
        for n in range(stage.product_count):
            keep_rolled()
            product = member_of(stage.products, n)
            unit, last_unit = 0, product.units
            if shares > 1:
                unit, last_unit = share(product.units, width, mine, shares)
            if unit < last_unit:
                operand, operand_row = _row_at(stretch.places, product.operand_place, step)
                result, result_row = _row_at(stretch.places, product.result_place, step)
                operand += product.operand_offset
                result += product.result_offset + unit * product.gates * size
                rows, lines = steps * stretch.rows, product.lines
                operand_line, result_line = product.operand_line, product.result_line
                if lines > rows:  # a task takes whichever there are more of
                    rows, operand_row, result_row, lines, operand_line, result_line = (
                        lines, operand_line, result_line, rows, operand_row, result_row
                    )  # fmt: skip
                matrix = found_at(packed, matrices[product.matrix])
                for line in range(lines):
                    keep_rolled()
                    task = Task(
                        rows=rows,
                        column=unit * product.gates,
                        columns=ceil_div((last_unit - unit) * product.gates, width) * width,
                        a=operand + line * operand_line,
                        a_row=operand_row,
                        out=result + line * result_line,
                        out_row=result_row,
                        adds=False,
                        backwards=turn == 1,
                    )
                    matrix.multiply(matrix, frame_of(task))
        if stage.code:
            row, last_row = 0, stretch.rows
            if shares > 1 and not stage.by_units:
                row, last_row = share(stretch.rows, 1, mine, shares)
            stage.code(stretch.places, matrices, step, step + steps, row, last_row, mine, shares)

    return run
