"""A stage's equations and their gradient, with a thread for each unit of each row."""

from collections.abc import Callable

import numpy as np
from numba import cuda

from numbakit.backends.cuda.access import added
from numbakit.backends.cuda.gpu import Gpu
from numbakit.backends.cuda.kernels import BLOCK, CudaKernel, helper, kernel
from numbakit.backends.cuda.reals import spaced
from numbakit.backends.device_array import DeviceArray
from numbakit.backends.engine import BackwardStage, ForwardStage, StageWeights
from numbakit.cells import equations
from numbakit.cells.equations import Stage
from numbakit.indexmath import ceil_div

for _function in equations.SHARED:
    helper(_function)


@kernel
def stage_forward(dtype: np.dtype, stage: Stage) -> Callable[..., None]:
    """`sequence` and `saved` may be null. Addresses are those of the step's first row."""
    equations, size, biases = helper(stage.forward), dtype.itemsize, stage.gates * stage.products
    load_gates, load_extras = spaced(dtype, stage.gates)[0], spaced(dtype, stage.extras)[0]
    load_biases, store_one = spaced(dtype, biases)[0], spaced(dtype, 1)[1]
    load_memory, store_memory = spaced(dtype, stage.memory)
    store_saved, gate_count = spaced(dtype, stage.saved)[1], stage.gates

    def joined(of_input: int, of_hidden: int, plane: int) -> tuple[float, ...]:
        return load_gates(of_input, plane) + load_gates(of_hidden, plane)

    def summed(of_input: int, of_hidden: int, plane: int) -> tuple[float, ...]:
        return added(load_gates(of_input, plane), load_gates(of_hidden, plane))

    def alone(of_input: int, of_hidden: int, plane: int) -> tuple[float, ...]:
        return load_gates(of_hidden, plane)

    products = helper(alone if not stage.takes_input else summed if stage.sums_products else joined)

    def run(
        rows: int, units: int, constants: int, memory: int, memory_plane: int,
        saved: int, saved_row: int, saved_plane: int, sequence: int, sequence_row: int,
        out: int, of_input: int, of_hidden: int,
    ) -> None:  # fmt: skip
        item, plane = cuda.grid(1), units * size
        while item < rows * units:
            row, unit = divmod(item, units)
            here, column = item * size, unit * size
            gate = row * gate_count * plane + column
            sums = products(of_input + gate, of_hidden + gate, plane)
            output, after, to_save = equations(
                added(sums, load_biases(constants + column, plane)),
                load_memory(memory + here, memory_plane),
                load_extras(constants + biases * plane + column, plane),
            )
            store_memory(memory + here, memory_plane, after)
            store_one(out + here, 0, (output,))
            if sequence:
                store_one(sequence + row * sequence_row + column, 0, (output,))
            if saved:
                store_saved(saved + row * saved_row + column, saved_plane, to_save)
            item += cuda.gridsize(1)

    return run


@kernel
def stage_backward(dtype: np.dtype, stage: Stage) -> Callable[..., None]:
    """`dy` may be null."""
    equations, size, biases = helper(stage.backward), dtype.itemsize, stage.gates * stage.products
    load_one, load_saved = spaced(dtype, 1)[0], spaced(dtype, stage.saved)[0]
    load_extras, store_gates = spaced(dtype, stage.extras)[0], spaced(dtype, stage.gates)[1]
    load_memory, store_memory = spaced(dtype, stage.memory + stage.d_extras)
    gate_count, sums_products = stage.gates, stage.sums_products
    second_product = biases - gate_count

    def run(
        rows: int, units: int, constants: int, d_memory: int, memory_plane: int,
        saved: int, saved_row: int, saved_plane: int, dy: int, dy_row: int,
        d_out: int, d_of_input: int, d_of_hidden: int,
    ) -> None:  # fmt: skip
        item, plane = cuda.grid(1), units * size
        while item < rows * units:
            row, unit = divmod(item, units)
            here, column = item * size, unit * size
            d_output = load_one(d_out + here, 0)
            if dy:
                d_output = added(d_output, load_one(dy + row * dy_row + column, 0))
            d_gates, d_before = equations(
                load_saved(saved + row * saved_row + column, saved_plane),
                d_output[0],
                load_memory(d_memory + here, memory_plane),
                load_extras(constants + biases * plane + column, plane),
            )
            store_memory(d_memory + here, memory_plane, d_before)
            gate = row * gate_count * plane + column
            store_gates(d_of_input + gate, plane, d_gates)
            if not sums_products:
                store_gates(d_of_hidden + gate, plane, d_gates[second_product:])
            item += cuda.gridsize(1)

    return run


def _launcher(
    backend: Gpu,
    variant: Callable[..., CudaKernel],
    weights: StageWeights,
    memory: DeviceArray,
    saved: DeviceArray | None,
    sequence: DeviceArray | None,
    out: DeviceArray,
) -> Callable[..., None]:
    """Takes a step's number, its first packed row, its rows and the kernel's last two arguments."""
    run, units = variant(out.dtype, weights.stage), out.shape[1]

    def launch(step: int, first: int, rows: int, of_input: int, of_hidden: int) -> None:
        tape, row = (0, 0, 0), (0, 0)
        if saved is not None:
            tape = saved.address + first * saved.strides[0], saved.strides[0], saved.strides[1]
        if sequence is not None:
            start = (step if sequence.ndim == 3 else first) * sequence.strides[0]
            row = sequence.address + start, sequence.strides[-2]
        common = rows, units, weights.constants, memory, memory.strides[0], *tape, *row, out
        backend.launch(run, ceil_div(rows * units, BLOCK), *common, of_input, of_hidden)

    return launch


def bind_forward(backend: Gpu, stage: ForwardStage) -> Callable[[int, int, int, int], None]:
    weights, memory, out, saved, products, sequence = stage
    launch = _launcher(backend, stage_forward, weights, memory, saved, sequence, out)
    return lambda step, first, rows, input_row: launch(
        step, first, rows, products.address + input_row * products.strides[0], products.address
    )


def bind_backward(backend: Gpu, stage: BackwardStage) -> Callable[[int, int, int], None]:
    weights, d_memory, dy, saved, d_out, d_gates = stage
    launch = _launcher(backend, stage_backward, weights, d_memory, saved, dy, d_out)
    of_input, of_hidden, row = d_gates[0].address, d_gates[-1].address, d_gates.strides[1]
    return lambda step, first, rows: launch(
        step, first, rows, of_input + first * row, of_hidden + first * row
    )
