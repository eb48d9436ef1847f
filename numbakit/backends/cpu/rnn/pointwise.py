"""A stage's equations, applied to a block of batch rows and units. Both engines use these."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numba
import numpy as np

import numbakit.backends.cpu.exponentials  # noqa: F401  (defines the gates' functions for vectors)
from numbakit.backends.cpu import threads
from numbakit.backends.cpu.rnn.product import panel_width
from numbakit.backends.engine import BackwardStage, ForwardStage, StageWeights, units_of
from numbakit.cells import equations
from numbakit.cells.equations import Stage
from numbakit.compiler.building import once
from numbakit.compiler.frame import NULL, frame_of
from numbakit.compiler.jit import helper, routine
from numbakit.compiler.modes import flush_subnormals, restore_mode
from numbakit.compiler.pointer import Items, prefetch_far
from numbakit.compiler.vector import Vector, add_each, load_each, store_each
from numbakit.indexmath import ALL_GOOD


class Block(NamedTuple):
    """The rows `row`, `row + spread` and so on, and the units from `unit` to `last_unit`."""

    step: int
    first: int  # the step's first row, if the sequence is packed
    row: int
    rows: int
    spread: int
    unit: int
    last_unit: int
    from_input: Items  # forwards, the products for just this block
    from_hidden: Items


Equations = Callable[["StageData", Block], None]


class StageData(NamedTuple):
    """Where a stage's values lie. Strides count elements.

    Units come in groups of a panel's width, two registers whose long chains of operations overlap.
    """

    apply: Equations
    gates: int
    units: int
    batch: int
    constants: Items
    memory: Items  # or its gradient
    memory_plane: int
    saved: Items  # may be null
    saved_row: int
    saved_plane: int
    out: Items  # a sequence, see `row_of`; backwards it is dy, which may be null
    out_step: int
    out_steps: int  # a mask for the step's number: 1 keeps only the last two
    out_packed: int
    out_row: int
    # Gate g of the group that starts at unit u lies at `u * unit_stride + g * gate_stride`.
    gates_row: int
    gate_stride: int
    unit_stride: int
    weight_ih: Items = 0  # these two are packed
    weight_hh: Items = 0
    d_out: Items = 0  # (B, U): the gradient that comes from the next stage
    d_from_input: Items = 0  # (N, gates_row)
    d_from_hidden: Items = 0


def sequence_fields(sequence: np.ndarray | None) -> tuple[Any, int, int, int, int]:
    """Those of a `StageData` from `out` to `out_row`."""
    if sequence is None:
        return 0, 0, 0, 0, 0
    strides, size = sequence.strides, sequence.itemsize
    if len(strides) == 2:
        return sequence, 0, 0, 1, strides[0] // size
    return sequence, strides[0] // size, -1, 0, strides[1] // size


def stage_data(
    apply: Equations,
    weights: StageWeights,
    memory: np.ndarray,
    saved: np.ndarray | None,
    *rest: Any,
) -> StageData:
    """`rest` are the fields from `out` on."""
    size, tape = memory.itemsize, (NULL, 0, 0)
    if saved is not None:
        tape = saved, saved.strides[0] // size, saved.strides[1] // size
    sizes = weights.stage.gates, units_of(weights), memory.shape[1]
    return StageData(
        apply, *sizes, weights.constants, memory, memory.strides[0] // size, *tape, *rest
    )


@helper
def row_of(stage: StageData, step: int, first: int, row: int) -> Items:
    """A row of the stage's sequence, at a step whose rows begin at `first` if they are packed."""
    at_step = stage.out + (step & stage.out_steps) * stage.out_step
    return at_step + (first * stage.out_packed + row) * stage.out_row


@helper
def _prefetch_group(first: Items, stride: int, planes: int, width: int) -> None:
    """Ask now for what the next step will touch of the tape, which is too long for the caches."""
    for plane in range(planes):
        prefetch_far(first + plane * stride)
        prefetch_far(first + (plane * stride + width // 2))


_compilable = once(helper)
for _function in equations.SHARED:
    _compilable(_function)


@routine
def stage_forward(dtype: np.dtype, stage: Stage) -> Equations:
    """From the products, advance the memory and write the output, and `saved` unless it is null."""
    width, equations = panel_width(dtype), _compilable(stage.forward)
    vector, bias_count = Vector(numba.from_dtype(dtype), width), stage.gates * stage.products
    product, biases = vector.times(stage.gates), vector.times(bias_count)
    planes, extras = vector.times(stage.memory), vector.times(stage.extras)
    takes_input, sums_products, saved = stage.takes_input, stage.sums_products, stage.saved

    def forward(at: StageData, block: Block) -> None:
        step, first, unit, last_unit = block.step, block.first, block.unit, block.last_unit
        for n in range(block.rows):
            mine = block.row + n * block.spread
            out, memory = row_of(at, step, first, mine), at.memory + mine * at.units
            for u in range(unit, last_unit, width):
                count, gate = last_unit - u, n * at.gates_row + (u - unit) * at.unit_stride
                hidden = load_each(product, block.from_hidden + gate, at.gate_stride, count)
                if takes_input:
                    of_input = load_each(product, block.from_input + gate, at.gate_stride, count)
                    products = add_each(of_input, hidden) if sums_products else of_input + hidden
                else:
                    products = hidden
                output, after, to_save = equations(
                    add_each(products, load_each(biases, at.constants + u, at.units, count)),
                    load_each(planes, memory + u, at.memory_plane, count),
                    load_each(extras, at.constants + (bias_count * at.units + u), at.units, count),
                )
                store_each(memory + u, at.memory_plane, after, count)
                store_each(out + u, 0, (output,), count)
                if at.saved:
                    tape = at.saved + ((first + mine) * at.saved_row + u)
                    store_each(tape, at.saved_plane, to_save, count)
                    _prefetch_group(tape + at.batch * at.saved_row, at.saved_plane, saved, width)

    return forward


@routine
def stage_backward(dtype: np.dtype, stage: Stage) -> Equations:
    """Take the memory's gradient one stage back, and write the gradients of the products."""
    width, equations, gate_count = panel_width(dtype), _compilable(stage.backward), stage.gates
    vector, bias_count = Vector(numba.from_dtype(dtype), width), stage.gates * stage.products
    one, kept, extras = vector.times(1), vector.times(stage.saved), vector.times(stage.extras)
    saved = stage.saved
    planes, sums_products = vector.times(stage.memory + stage.d_extras), stage.sums_products

    def backward(at: StageData, block: Block) -> None:
        step, first, unit, last_unit = block.step, block.first, block.unit, block.last_unit
        for n in range(block.rows):
            mine = block.row + n * block.spread
            dy, tape = row_of(at, step, first, mine), at.saved + (first + mine) * at.saved_row
            for u in range(unit, last_unit, width):
                count, here = last_unit - u, mine * at.units + u
                d_output = load_each(one, at.d_out + here, 0, count)
                if at.out:
                    d_output = add_each(d_output, load_each(one, dy + u, 0, count))
                d_gates, d_before = equations(
                    load_each(kept, tape + u, at.saved_plane, count),
                    d_output[0],
                    load_each(planes, at.memory + here, at.memory_plane, count),
                    load_each(extras, at.constants + (bias_count * at.units + u), at.units, count),
                )
                store_each(at.memory + here, at.memory_plane, d_before, count)
                gate = (first + mine) * at.gates_row + u
                store_each(at.d_from_input + gate, at.units, d_gates[:gate_count], count)
                earlier = gate - at.batch * at.gates_row
                _prefetch_group(tape + (u - at.batch * at.saved_row), at.saved_plane, saved, width)
                _prefetch_group(at.d_from_input + earlier, at.units, gate_count, width)
                if not sums_products:
                    store_each(at.d_from_hidden + gate, at.units, d_gates[gate_count:], count)
                    _prefetch_group(at.d_from_hidden + earlier, at.units, gate_count, width)

    return backward


class _WholeStage(NamedTuple):
    at: StageData
    step: int
    first: int
    rows: int
    products: Items  # the recurrent product, and from `input_row` on the input's
    input_row: int


@routine
def whole_stage(dtype: np.dtype) -> threads.KernelRoutine:
    """Serial, since it runs between BLAS calls, whose idle threads would fight ours for cores."""

    def run(job: _WholeStage, part: int, parts: int) -> int:
        at, mode = job.at, flush_subnormals()
        from_input = job.products + job.input_row * at.gates_row
        block = Block(job.step, job.first, 0, job.rows, 1, 0, at.units, from_input, job.products)
        at.apply(at, frame_of(block))
        restore_mode(mode)
        return ALL_GOOD

    return run


def bind_forward(stage: ForwardStage) -> Callable[[int, int, int, int], None]:
    weights, memory, out, saved, products, sequence = stage
    units, run = out.shape[1], threads.runner(whole_stage(out.dtype), 1)
    layout = out, 0, 0, 0, units, products.shape[1], units, 1
    at = stage_data(stage_forward(out.dtype, weights.stage), weights, memory, saved, *layout)

    def forward(step: int, first: int, rows: int, input_row: int) -> None:
        run(_WholeStage(at, 0, first, rows, products, input_row))
        if sequence is not None:
            sequence[step if sequence.ndim == 3 else slice(first, first + rows)] = out[:rows]

    return forward


def bind_backward(stage: BackwardStage) -> Callable[[int, int, int], object]:
    at, run = backward_data(stage), threads.runner(whole_stage(stage.d_out.dtype), 1)
    return lambda step, first, rows: run(_WholeStage(at, step, first, rows, NULL, 0))


def backward_data(stage: BackwardStage) -> StageData:
    weights, d_memory, dy, saved, d_out, d_gates = stage
    layout = *sequence_fields(dy), d_gates.strides[1] // d_gates.itemsize, d_out.shape[1], 1
    arrays = NULL, weights.weight_hh, d_out, d_gates[0], d_gates[-1]
    apply = stage_backward(d_out.dtype, weights.stage)
    return stage_data(apply, weights, d_memory, saved, *layout, *arrays)
