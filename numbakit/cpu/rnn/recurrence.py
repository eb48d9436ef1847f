"""The packed engine's loops over time, forward and backward, for any cell."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from numbakit.cpu.jit import routine
from numbakit.cpu.llvm.pointer import Items, address_of, copy_items
from numbakit.cpu.rnn.pointwise import Layout, cell_backward, cell_forward
from numbakit.cpu.rnn.product import panel_width, product
from numbakit.cpu.rnn.teams import NO_SHARE, Teams, next_share
from numbakit.cpu.threads import DONE
from numbakit.indexmath import share
from numbakit.rnn.gates import Cell


class PackedWeights(NamedTuple):
    input: Items
    hidden: Items
    input_bias: Items
    hidden_bias: Items


class Workspace(NamedTuple):
    """Each share's scratch memory: a chunk of inputs, their products, and one step's product."""

    memory: Items
    share_size: int
    rows: int  # the most batch rows that go through the steps together
    chunk: int  # steps whose input product is taken at once, to reuse the weights
    input_row: int


class Forward(NamedTuple):
    at: Layout
    teams: Teams
    weights: PackedWeights
    space: Workspace
    steps: int
    inputs: int
    x: Items  # (T, B, I), with contiguous rows
    x_step: int
    x_row: int
    first_hidden: Items  # (B, H)
    state: Items  # (S, B, H), advanced in place
    y: Items  # (T, B, H)
    saved: Items  # (T, B, saved_row), or null


class Backward(NamedTuple):
    at: Layout
    teams: Teams
    steps: int
    weight: Items  # weight_hh, packed
    saved: Items
    dy: Items  # (T, B, H)
    d_state: Items  # (S, B, H), taken back in place
    d_from_input: Items  # (T, B, gates_row)
    d_from_hidden: Items


@routine
def forward_kernel(dtype: np.dtype, cell: Cell) -> Callable[..., int]:
    multiply, apply_gates, claim = product(dtype), cell_forward(dtype, cell), next_share()
    width, gates, saved_count = panel_width(dtype), cell.gates, cell.saved

    def run(job: Forward, worker: int, workers: int) -> int:
        at, weights, space = job.at, job.weights, job.space
        team, shares = worker // job.teams.members, job.teams.members * job.teams.shares_each
        team_start, team_stop = share(at.batch, 1, team, job.teams.teams)
        meeting = 0
        for row in range(team_start, team_stop, space.rows):
            rows = min(space.rows, team_stop - row)
            for t in range(job.steps):
                mine = claim(job.teams, worker, meeting, NO_SHARE)
                while mine != NO_SHARE:
                    unit, last_unit = share(at.hidden, width, mine, shares)
                    column = unit * gates
                    columns = (last_unit - unit + width - 1) // width * width * gates
                    chunk_inputs = space.memory + (team * shares + mine) * space.share_size
                    from_hidden = chunk_inputs + space.chunk * space.rows * space.input_row
                    from_input = from_hidden + space.rows * at.gates_row
                    if t % space.chunk == 0:
                        count = min(space.chunk, job.steps - t) * rows
                        x, x_row = job.x + (t * job.x_step + row * job.x_row), job.x_row
                        if count > rows and job.x_step != rows * x_row:  # not evenly spaced
                            for n in range(count):
                                source = x + (n // rows * job.x_step + n % rows * x_row)
                                copy_items(chunk_inputs + n * space.input_row, source, job.inputs)
                            x, x_row = chunk_inputs, space.input_row
                        multiply(
                            count, columns, job.inputs,
                            x, x_row,
                            weights.input + column * job.inputs, job.inputs,
                            weights.input_bias + column, 0,
                            from_input, at.gates_row,
                            False,
                        )  # fmt: skip
                    now = t * at.batch + row
                    before = (
                        job.y + (now - at.batch) * at.hidden
                        if t
                        else job.first_hidden + row * at.hidden
                    )
                    multiply(
                        rows, columns, at.hidden,
                        before, at.hidden,
                        weights.hidden + column * at.hidden, at.hidden,
                        weights.hidden_bias + column, 0,
                        from_hidden, at.gates_row,
                        t % 2,
                    )  # fmt: skip
                    saved = now * at.saved_row + unit * saved_count if address_of(job.saved) else 0
                    apply_gates(
                        at, rows, last_unit - unit,
                        from_input + t % space.chunk * rows * at.gates_row,
                        from_hidden,
                        job.state + (row * at.hidden + unit),
                        job.y + (now * at.hidden + unit),
                        job.saved + saved,
                    )  # fmt: skip
                    mine = claim(job.teams, worker, meeting, mine)
                meeting += 1
        return DONE

    return run


@routine
def backward_kernel(dtype: np.dtype, cell: Cell) -> Callable[..., int]:
    multiply, apply_gates, claim = product(dtype), cell_backward(dtype, cell), next_share()
    width, gates, saved_count = panel_width(dtype), cell.gates, cell.saved

    def run(job: Backward, worker: int, workers: int) -> int:
        at = job.at
        team, shares = worker // job.teams.members, job.teams.members * job.teams.shares_each
        row, last_row = share(at.batch, 1, team, job.teams.teams)
        rows, depth = last_row - row, gates * at.hidden
        # Between meetings: end step t + 1 with the product that needs all its units, begin step t.
        for meeting in range(job.steps + 1):
            t = job.steps - 1 - meeting
            now = t * at.batch + row
            mine = claim(job.teams, worker, meeting, NO_SHARE)
            while mine != NO_SHARE:
                unit, last_unit = share(at.hidden, width, mine, shares)
                d_state = job.d_state + (row * at.hidden + unit)
                if meeting > 0:
                    multiply(
                        rows, last_unit - unit, depth,
                        job.d_from_hidden + (now + at.batch) * at.gates_row, at.gates_row,
                        job.weight + unit * depth, depth,
                        d_state, at.hidden,
                        d_state, at.hidden,
                        meeting % 2,
                    )  # fmt: skip
                if t >= 0:
                    apply_gates(
                        at, rows, last_unit - unit,
                        job.d_from_input + (now * at.gates_row + unit),
                        job.d_from_hidden + (now * at.gates_row + unit),
                        d_state,
                        job.dy + (now * at.hidden + unit),
                        job.saved + (now * at.saved_row + unit * saved_count),
                    )  # fmt: skip
                mine = claim(job.teams, worker, meeting, mine)
        return DONE

    return run
