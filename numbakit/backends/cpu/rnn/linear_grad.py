"""The gradients of `weight` and `bias` in `inputs @ weight.T + bias`, over all steps at once."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numba
import numpy as np

from numbakit.backends.cpu import threads
from numbakit.backends.cpu.rnn.packing import pack
from numbakit.backends.cpu.rnn.product import DEPTH_BLOCK, Task, product, product_work
from numbakit.backends.pieces import PIECE_NS
from numbakit.compiler.frame import Kept, frame_of, member_of
from numbakit.compiler.jit import routine
from numbakit.compiler.modes import flush_subnormals, restore_mode
from numbakit.compiler.pointer import CACHE_LINE, Items, address_of, keep_rolled, prefetch, stack
from numbakit.compiler.target import lanes
from numbakit.compiler.unboxing import kept
from numbakit.compiler.vector import Vector, add_each, load_each, store_each, transpose, zeros
from numbakit.core.host import Allocate
from numbakit.indexmath import ALL_GOOD, ceil_div

_BAND = 48  # rows of a result that make one part: whole tiles, and whole vectors on every target


class _Product(NamedTuple):
    packed: Items  # the inputs
    result: Items
    columns: int


class _Job(NamedTuple):
    rows: int
    outputs: int
    d_out: Items  # (rows, outputs), with a cache line to spare after each row
    d_out_row: int
    d_bias: Items
    adds: bool  # to results that earlier rows have begun
    products: Kept[_Product]  # the first of them
    product_count: int


def _pieces(rows: int, weights: int, bands: int, dtype: np.dtype) -> Iterator[tuple[slice, int]]:
    """Ranges of the rows, in whole blocks so that no sum changes, and the workers for each."""
    block_work = product_work(DEPTH_BLOCK, weights, dtype)
    start = 0
    while start < rows:
        blocks = int(PIECE_NS // block_work) + 1
        if rows - start > blocks * DEPTH_BLOCK:
            blocks *= min(threads.allowed(), bands)
        stop = min(start + blocks * DEPTH_BLOCK, rows)
        yield slice(start, stop), threads.most_workers(product_work(stop - start, weights, dtype))
        start = stop


def weight_gradients(
    d_out: np.ndarray, inputs: Sequence[np.ndarray], allocate: Allocate
) -> list[np.ndarray]:
    """`d_out.sum(0)`, then `d_out.T @ each` of the inputs, for at least one row."""
    (rows, outputs), dtype, stride = d_out.shape, d_out.dtype, d_out.strides[0] // d_out.itemsize
    d_bias, widths = np.zeros(outputs, dtype), [each.shape[1] for each in inputs]
    d_weights = [np.empty((outputs, width), dtype) for width in widths]
    bands = ceil_div(outputs, _BAND)
    for piece, workers in _pieces(rows, outputs * (sum(widths) + 1), bands, dtype):
        packed = [pack(each[piece], 1, allocate) for each in inputs]
        products = list(map(_Product, packed, d_weights, widths))
        job = _Job(
            rows=piece.stop - piece.start,
            outputs=outputs,
            d_out=d_out[piece],
            d_out_row=stride,
            d_bias=d_bias,
            adds=piece.start > 0,
            products=kept(products),
            product_count=len(products),
        )
        threads.run(weight_gradient_kernel(dtype), job, workers, bands)
    return [d_bias, *d_weights]


@routine
def weight_gradient_kernel(dtype: np.dtype) -> threads.KernelRoutine:
    multiply, element, side = product(dtype, dtype), numba.from_dtype(dtype), lanes(dtype)
    square, one = Vector(element, side).times(side), Vector(element, side).times(1)
    line = CACHE_LINE // dtype.itemsize
    turned_row = DEPTH_BLOCK + line
    size = dtype.itemsize
    panel_row = 2 * side * size
    turned_size = _BAND * turned_row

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
                if not job.product_count:
                    continue
                for k in range(0, depth - side + 1, side):
                    values = transpose(load_each(square, source + k * stride, stride, side))
                    store_each(target + k, turned_row, values, side)
                for k in range(depth // side * side, depth):
                    for lane in range(side):
                        keep_rolled()
                        target[lane * turned_row + k] = source[k * stride + lane]
            for n in range(job.product_count):
                keep_rolled()
                each = member_of(job.products, n)
                task = Task(
                    rows=outputs,
                    column=0,
                    columns=each.columns,
                    a=address_of(turned),
                    a_row=turned_row * size,
                    out=address_of(each.result + first * each.columns),
                    out_row=each.columns * size,
                    adds=row + job.adds > 0,
                    backwards=False,
                )
                multiply(frame_of(task), address_of(each.packed) + row * panel_row, job.rows, depth)
        restore_mode(mode)
        return ALL_GOOD

    return run
