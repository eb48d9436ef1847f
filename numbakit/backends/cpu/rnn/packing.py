"""Laying matrices out as the panels of `product`."""

from typing import NamedTuple

import numba
import numpy as np

from numbakit.backends.cpu import threads
from numbakit.backends.cpu.memory import aligned_empty
from numbakit.backends.cpu.rnn.tiles import panel_width
from numbakit.compiler.jit import helper, routine
from numbakit.compiler.pointer import Items, keep_rolled
from numbakit.compiler.target import lanes
from numbakit.compiler.vector import Vector, load_each, store_each, transpose, zeros
from numbakit.core.host import Allocate
from numbakit.indexmath import ALL_GOOD, ceil_div, share

_BYTE_NS = 0.1
_ROWS_AT_ONCE = 16  # few enough for the hardware's prefetcher to follow each


class _Job(NamedTuple):
    source: Items
    stride: int  # along the axis that is not contiguous
    packed: Items
    depth: int
    units: int
    gates: int


def pack(matrix: np.ndarray, gates: int = 1, allocate: Allocate = aligned_empty) -> np.ndarray:
    """A (depth, gates * units) matrix, packed, with its gates interleaved as in an `Access`."""
    (depth, columns), dtype, width = matrix.shape, matrix.dtype, panel_width(matrix.dtype)
    packed = allocate((ceil_div(columns, width), depth, width), dtype)
    if dtype.itemsize not in matrix.strides or not matrix.flags.aligned:
        matrix = matrix.copy()
    is_turned = matrix.strides[1] != dtype.itemsize
    stride = matrix.strides[is_turned] // dtype.itemsize
    job = _Job(matrix, stride, packed, depth, columns // gates, gates)
    side = width if gates == 1 else lanes(dtype)
    packer = turning_packer(dtype) if is_turned else plain_packer(dtype, side)
    threads.run(packer, job, threads.most_workers(packed.nbytes * _BYTE_NS))
    return packed


@helper
def _run_at(job: _Job, column: int, side: int) -> tuple[int, int]:
    """Which of the source's columns a packed one is, and how many follow it within its vector."""
    if job.gates == 1:
        return column, min(job.units - column, side)
    unit, within = divmod(column, side * job.gates)
    group = min(side, job.units - unit * side)
    gate, lane = divmod(within, group)
    return gate * job.units + unit * side + lane, min(group - lane, side - column % side)


@helper
def _packed_at(job: _Job, column: int, width: int) -> Items:
    return job.packed + (column // width * job.depth * width + column % width)


@routine
def plain_packer(dtype: np.dtype, side: int) -> threads.KernelRoutine:
    """From contiguous rows, `side` columns at a time."""
    width = panel_width(dtype)
    one = Vector(numba.from_dtype(dtype), side).times(1)

    def pack_part(job: _Job, part: int, parts: int) -> int:
        columns, (start, stop) = job.units * job.gates, share(job.depth, _ROWS_AT_ONCE, part, parts)
        for first in range(start, stop, _ROWS_AT_ONCE):
            column = 0
            while column % width or column < columns:
                source, count, room = 0, 0, side - column % side
                if column < columns:
                    source, count = _run_at(job, column, side)
                packed = _packed_at(job, column, width)
                for k in range(first, min(first + _ROWS_AT_ONCE, stop)):
                    keep_rolled()
                    values = load_each(one, job.source + (k * job.stride + source), 0, count)
                    store_each(packed + k * width, 0, values, room)
                column += count or room
        return ALL_GOOD

    return pack_part


@routine
def turning_packer(dtype: np.dtype) -> threads.KernelRoutine:
    """From contiguous columns."""
    side, width = lanes(dtype), panel_width(dtype)
    vector = Vector(numba.from_dtype(dtype), side)
    square, one = vector.times(side), vector.times(1)

    def pack_part(job: _Job, part: int, parts: int) -> int:
        columns, depth = job.units * job.gates, job.depth
        column, stop = share(ceil_div(columns, width) * width, width, part, parts)
        while column < stop:
            packed, k = _packed_at(job, column, width), 0
            if column >= columns:
                count = side - column % side
                for k in range(depth):
                    keep_rolled()
                    store_each(packed + k * width, 0, zeros(one), count)
            else:
                first, count = _run_at(job, column, side)
                source = job.source + first * job.stride
                while count == side and k + side <= depth:
                    turned = transpose(load_each(square, source + k, job.stride, side))
                    store_each(packed + k * width, width, turned, side)
                    k += side
                for rest in range(k, depth):
                    for lane in range(count):
                        keep_rolled()
                        packed[rest * width + lane] = source[lane * job.stride + rest]
            column += count
        return ALL_GOOD

    return pack_part
