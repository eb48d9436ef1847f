"""A cell's equations, applied to a block of batch rows and hidden units. Both engines use these."""

from collections.abc import Callable
from typing import NamedTuple

import numba
import numpy as np

import numbakit.cpu.activations  # noqa: F401  (defines the gates' functions for vectors)
from numbakit.cpu import threads
from numbakit.cpu.jit import helper, once, routine
from numbakit.cpu.llvm.pointer import Items, address_of
from numbakit.cpu.llvm.vector import Vector, load_each, store_each
from numbakit.cpu.rnn.product import panel_width
from numbakit.indexmath import ceil_div
from numbakit.rnn.gates import Cell


class Layout(NamedTuple):
    """Where a step's values lie, in elements.

    States are (S, B, H), and y and dy (B, H). Units come in groups of a panel's width, two
    registers whose long chains of operations overlap. Gate g of the group that starts at unit u
    lies at `u * unit_stride + g * gate_stride` in its row.
    """

    batch: int
    hidden: int
    gates_row: int
    gate_stride: int
    unit_stride: int
    saved_row: int


def saved_width(cell: Cell, dtype: np.dtype, hidden: int) -> int:
    """How many elements a step saves for each batch row."""
    return cell.saved * ceil_div(hidden, panel_width(dtype)) * panel_width(dtype)


def natural_layout(cell: Cell, dtype: np.dtype, batch: int, hidden: int, gates_row: int) -> Layout:
    """Gates side by side, as a product with PyTorch's weights gives them."""
    return Layout(batch, hidden, gates_row, hidden, 1, saved_width(cell, dtype, hidden))


_compilable = once(helper)


@routine
def cell_forward(dtype: np.dtype, cell: Cell) -> Callable[..., None]:
    """Advance `state` in place and write `y`, and `saved` unless it is null."""
    width, saved_count, equations = panel_width(dtype), cell.saved, _compilable(cell.forward)
    vector = Vector(numba.from_dtype(dtype), width)
    gates, states = vector.times(cell.gates), vector.times(len(cell.states))

    def forward(
        at: Layout,
        rows: int,
        units: int,
        from_input: Items,
        from_hidden: Items,
        state: Items,
        y: Items,
        saved: Items,
    ) -> None:
        for row in range(rows):
            for unit in range(0, units, width):
                count, here = units - unit, row * at.hidden + unit
                gate = row * at.gates_row + unit * at.unit_stride
                after, to_save = equations(
                    load_each(gates, from_input + gate, at.gate_stride, count),
                    load_each(gates, from_hidden + gate, at.gate_stride, count),
                    load_each(states, state + here, at.batch * at.hidden, count),
                )
                store_each(state + here, at.batch * at.hidden, after, count)
                store_each(y + here, 0, after[:1], count)
                if address_of(saved):
                    group = saved + (row * at.saved_row + unit * saved_count)
                    store_each(group, width, to_save, width)

    return forward


@routine
def cell_backward(dtype: np.dtype, cell: Cell) -> Callable[..., None]:
    """Take `d_state` one step back in place, and write the gradients of the two products."""
    width, saved_count, equations = panel_width(dtype), cell.saved, _compilable(cell.backward)
    vector = Vector(numba.from_dtype(dtype), width)
    one, kept, states = (vector.times(n) for n in (1, cell.saved, len(cell.states)))
    has_two_gradients = not cell.sums_products

    def backward(
        at: Layout,
        rows: int,
        units: int,
        d_from_input: Items,
        d_from_hidden: Items,
        d_state: Items,
        dy: Items,
        saved: Items,
    ) -> None:
        for row in range(rows):
            for unit in range(0, units, width):
                count, here = units - unit, row * at.hidden + unit
                d_input_gates, d_hidden_gates, d_before = equations(
                    load_each(
                        kept, saved + (row * at.saved_row + unit * saved_count), width, width
                    ),
                    load_each(one, dy + here, 0, count)[0],
                    load_each(states, d_state + here, at.batch * at.hidden, count),
                )
                store_each(d_state + here, at.batch * at.hidden, d_before, count)
                gate = row * at.gates_row + unit * at.unit_stride
                store_each(d_from_input + gate, at.gate_stride, d_input_gates, count)
                if has_two_gradients:
                    store_each(d_from_hidden + gate, at.gate_stride, d_hidden_gates, count)

    return backward


class _WholeStep(NamedTuple):
    at: Layout
    from_input: Items
    from_hidden: Items
    state: Items
    y: Items
    saved: Items


@routine
def whole_step(dtype: np.dtype, cell: Cell, is_forward: bool) -> Callable[..., int]:
    apply = (cell_forward if is_forward else cell_backward)(dtype, cell)

    def step(job: _WholeStep, part: int, parts: int) -> int:
        at = job.at
        apply(at, at.batch, at.hidden, job.from_input, job.from_hidden, job.state, job.y, job.saved)
        return threads.DONE

    return step


def run_step(
    cell: Cell,
    from_input: np.ndarray,
    from_hidden: np.ndarray,
    state: np.ndarray,
    y: np.ndarray,
    saved: np.ndarray | None,
    *,
    is_forward: bool,
) -> None:
    """One step over contiguous arrays; backwards, the first four are gradients.

    It is serial: it runs between BLAS calls, whose idle threads would fight ours for the cores.
    """
    at = natural_layout(cell, y.dtype, len(y), y.shape[1], from_input.shape[1])
    job = _WholeStep(at, from_input, from_hidden, state, y, 0 if saved is None else saved)
    threads.run(whole_step(y.dtype, cell, is_forward), job)
