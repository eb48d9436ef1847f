"""The gradients of `inputs @ weight.T + bias`, over all steps at once, on the packed product."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numba
import numpy as np

from numbakit.cpu import threads
from numbakit.cpu.jit import frame_type, routine
from numbakit.cpu.llvm.frame import frame_at
from numbakit.cpu.llvm.modes import flush_subnormals, restore_mode
from numbakit.cpu.llvm.pointer import (
    CACHE_LINE,
    Items,
    address_of,
    keep_rolled,
    pointer_to,
    prefetch,
    stack,
)
from numbakit.cpu.llvm.vector import Vector, add_each, load_each, store_each, transpose, zeros
from numbakit.cpu.memory import Allocate
from numbakit.cpu.rnn.packing import pack
from numbakit.cpu.rnn.product import DEPTH_BLOCK, product, product_work
from numbakit.cpu.target import lanes
from numbakit.indexmath import ceil_div

_BAND = 48  # rows of a result that make one part: whole tiles, and whole vectors on every target


class _Product(NamedTuple):
    packed: Items  # the weight, or the inputs
    result: Items
    columns: int


class _Job(NamedTuple):
    rows: int
    outputs: int
    d_out: Items  # (rows, outputs), with a cache line to spare after each row
    d_out_row: int
    d_bias: Items
    products: int
    first: _Product  # any second one follows


def input_gradient(d_out: np.ndarray, packed_weight: np.ndarray, inputs: int) -> np.ndarray:
    """`d_out @ weight`."""
    (rows, outputs), dtype, stride = d_out.shape, d_out.dtype, d_out.strides[0] // d_out.itemsize
    result = np.empty((rows, inputs), dtype)
    job = _Job(rows, outputs, d_out, stride, 0, 1, _Product(packed_weight, result, inputs))
    workers = threads.most_workers(product_work(rows, outputs * inputs, dtype))
    threads.run(input_gradient_kernel(dtype), job, workers, ceil_div(rows, _BAND))
    return result


def weight_gradients(
    d_out: np.ndarray, inputs: Sequence[np.ndarray], allocate: Allocate
) -> list[np.ndarray]:
    """`d_out.sum(0)`, then `d_out.T @ each` of the inputs, for at least one row."""
    (rows, outputs), dtype, stride = d_out.shape, d_out.dtype, d_out.strides[0] // d_out.itemsize
    d_bias, widths = np.zeros(outputs, dtype), [each.shape[1] for each in inputs]
    d_weights = [np.empty((outputs, width), dtype) for width in widths]
    products = zip([pack(each, allocate) for each in inputs], d_weights, widths, strict=True)
    job = rows, outputs, d_out, stride, d_bias, len(inputs), *products
    workers = threads.most_workers(product_work(rows, outputs * sum(widths), dtype))
    threads.run(weight_gradient_kernel(dtype), job, workers, ceil_div(outputs, _BAND))
    return [d_bias, *d_weights]


@routine
def input_gradient_kernel(dtype: np.dtype) -> Callable[..., int]:
    multiply, element = product(dtype), numba.from_dtype(dtype)

    def run(job: _Job, band: int, bands: int) -> int:
        row, mode = band * _BAND, flush_subnormals()
        multiply(
            min(_BAND, job.rows - row), job.first.columns, job.outputs,
            job.d_out + row * job.d_out_row, job.d_out_row,
            job.first.packed, job.outputs,
            pointer_to(element, 0), 0,
            job.first.result + row * job.first.columns, job.first.columns,
            False,
        )  # fmt: skip
        restore_mode(mode)
        return threads.DONE

    return run


@routine
def weight_gradient_kernel(dtype: np.dtype) -> Callable[..., int]:
    multiply, element, side = product(dtype), numba.from_dtype(dtype), lanes(dtype)
    square, one = Vector(element, side).times(side), Vector(element, side).times(1)
    line = CACHE_LINE // dtype.itemsize
    turned_row = DEPTH_BLOCK + line
    turned_size = _BAND * turned_row
    product_type, product_bytes = frame_type(_Product, dtype), 8 * len(_Product._fields)

    def run(job: _Job, band: int, bands: int) -> int:
        first, stride, mode = band * _BAND, job.d_out_row, flush_subnormals()
        outputs = min(_BAND, job.outputs - first)
        turned = stack(element, turned_size)
        for row in range(0, job.rows, DEPTH_BLOCK):
            depth, block = min(DEPTH_BLOCK, job.rows - row), job.d_out + (row * stride + first)
            for output in range(0, outputs, side):
                source, target, total = block + output, turned + output * turned_row, zeros(one)
                for k in range(depth):
                    total = add_each(total, load_each(one, source + k * stride, 0, side))
                    if output % line == 0:
                        prefetch(source + (k + DEPTH_BLOCK) * stride)
                bias, count = job.d_bias + (first + output), outputs - output
                store_each(bias, 0, add_each(total, load_each(one, bias, 0, count)), count)
                for k in range(0, depth - side + 1, side):
                    values = transpose(load_each(square, source + k * stride, stride, side))
                    store_each(target + k, turned_row, values, side)
                for k in range(depth // side * side, depth):
                    for lane in range(side):
                        keep_rolled()
                        target[lane * turned_row + k] = source[k * stride + lane]
            for n in range(job.products):
                keep_rolled()
                each = frame_at(product_type, address_of(job.first) + n * product_bytes)
                out = each.result + first * each.columns
                multiply(
                    outputs, each.columns, depth,
                    turned, turned_row,
                    each.packed + row * 2 * side, job.rows,
                    out if row else pointer_to(element, 0), each.columns,
                    out, each.columns,
                    False,
                )  # fmt: skip
        restore_mode(mode)
        return threads.DONE

    return run
