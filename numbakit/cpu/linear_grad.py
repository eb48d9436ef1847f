"""The gradients of `inputs @ weight.T + bias`, over all steps at once, on the packed product."""

from collections.abc import Callable
from typing import NamedTuple

import numba
import numpy as np

from numbakit.cpu import threads
from numbakit.cpu.jit import routine
from numbakit.cpu.llvm.pointer import CACHE_LINE, Items, pointer_to, prefetch, stack
from numbakit.cpu.llvm.vector import Vector, add_each, load_each, store_each, zeros
from numbakit.cpu.memory import aligned_empty
from numbakit.cpu.packing import pack_block
from numbakit.cpu.product import TILE_ROWS, panel_width, product, product_work
from numbakit.indexmath import ceil_div, share

# A block of the inputs, packed, stays in L2 while every strip of the gradient passes over it.
_BLOCK_DEPTH, _BLOCK_ROW_BYTES = 256, 1024
_STRIP = 8  # TILE_ROWS columns of the gradient, rounded up to a vector


class _Job(NamedTuple):
    rows: int
    outputs: int
    inputs: int
    d_out: Items  # (rows, outputs); a strip may read into the padding of each row
    d_out_row: int
    operand: Items  # the packed weight, or the inputs
    result: Items
    d_bias: Items = 0
    blocks: Items = 0


def input_gradient(d_out: np.ndarray, packed_weight: np.ndarray, inputs: int) -> np.ndarray:
    """`d_out @ weight`."""
    (rows, outputs), dtype = d_out.shape, d_out.dtype
    result = np.empty((rows, inputs), dtype)
    job = _Job(rows, outputs, inputs, d_out, d_out.strides[0] // dtype.itemsize, packed_weight, result)
    parts = threads.parts_for(product_work(rows, outputs * inputs, dtype))
    threads.run(input_gradient_kernel(dtype), job, parts)
    return result


def weight_gradient(d_out: np.ndarray, inputs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """`d_out.T @ inputs` and `d_out.sum(0)`, for at least one row."""
    (rows, outputs), columns, dtype = d_out.shape, inputs.shape[1], d_out.dtype
    d_weight, d_bias = np.empty((outputs, columns), dtype), np.empty(outputs, dtype)
    parts = threads.parts_for(product_work(rows, d_weight.size, dtype))
    blocks = aligned_empty((parts, _BLOCK_DEPTH, _BLOCK_ROW_BYTES // dtype.itemsize), dtype)
    stride = d_out.strides[0] // dtype.itemsize
    job = _Job(rows, outputs, columns, d_out, stride, inputs, d_weight, d_bias, blocks)
    threads.run(weight_gradient_kernel(dtype), job, parts)
    return d_weight, d_bias


@routine
def input_gradient_kernel(dtype: np.dtype) -> Callable[..., int]:
    multiply, element = product(dtype), numba.from_dtype(dtype)

    def run(job: _Job, part: int, parts: int) -> int:
        row, last_row = share(job.rows, TILE_ROWS, part, parts)
        multiply(
            last_row - row, job.inputs, job.outputs,
            job.d_out + row * job.d_out_row, job.d_out_row, 1,
            job.operand,
            pointer_to(element, 0), 0,
            job.result + row * job.inputs, job.inputs,
            False,
        )  # fmt: skip
        return threads.DONE

    return run


@routine
def weight_gradient_kernel(dtype: np.dtype) -> Callable[..., int]:
    multiply, pack, element = product(dtype), pack_block(dtype), numba.from_dtype(dtype)
    block_columns, ahead = _BLOCK_ROW_BYTES // dtype.itemsize, CACHE_LINE // dtype.itemsize + _STRIP
    strip_row, strip_size = Vector(element, _STRIP).times(1), _BLOCK_DEPTH * _STRIP

    def run(job: _Job, part: int, parts: int) -> int:
        block, strip = job.blocks + part * _BLOCK_DEPTH * block_columns, stack(element, strip_size)
        first_output, last_output = share(job.outputs, TILE_ROWS, part, parts)
        for column in range(0, job.inputs, block_columns):
            columns = min(block_columns, job.inputs - column)
            for row in range(0, job.rows, _BLOCK_DEPTH):
                depth = min(_BLOCK_DEPTH, job.rows - row)
                pack(job.operand + (row * job.inputs + column), job.inputs, depth, columns, block)
                for output in range(first_output, last_output, TILE_ROWS):
                    count = min(TILE_ROWS, last_output - output)
                    source, total = job.d_out + (row * job.d_out_row + output), zeros(strip_row)
                    for k in range(depth):
                        values = load_each(strip_row, source + k * job.d_out_row, 0, _STRIP)
                        prefetch(source + (k * job.d_out_row + ahead))
                        store_each(strip + k * _STRIP, 0, values, _STRIP)
                        total = add_each(total, values)
                    if column == 0:
                        so_far = load_each(strip_row, job.d_bias + output, 0, count if row else 0)
                        store_each(job.d_bias + output, 0, add_each(total, so_far), count)
                    out = job.result + (output * job.inputs + column)
                    multiply(
                        count, columns, depth,
                        strip, 1, _STRIP,
                        block,
                        out if row else pointer_to(element, 0), job.inputs,
                        out, job.inputs,
                        False,
                    )  # fmt: skip
        return threads.DONE

    return run
