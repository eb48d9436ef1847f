"""Laying weights out as the panels of `product`."""

from typing import NamedTuple

import numba
import numpy as np

from numbakit.backends.cpu import threads
from numbakit.backends.cpu.memory import aligned_empty
from numbakit.backends.cpu.rnn.product import panel_width
from numbakit.compiler.jit import routine
from numbakit.compiler.pointer import Items, keep_rolled
from numbakit.compiler.target import lanes
from numbakit.compiler.vector import Vector, load_each, store_each, transpose
from numbakit.core.host import Allocate
from numbakit.indexmath import ALL_GOOD, ceil_div, share

_BYTE_NS = 0.1
_ROWS_AT_ONCE = 16  # few enough for the hardware's prefetcher to follow each


class _Job(NamedTuple):
    source: Items
    packed: Items
    depth: int
    columns: int
    gates: int


def pack(matrix: np.ndarray, allocate: Allocate = aligned_empty) -> np.ndarray:
    """A contiguous (depth, columns) matrix, packed."""
    (depth, columns), width = matrix.shape, panel_width(matrix.dtype)
    packed = allocate((ceil_div(columns, width), depth, width), matrix.dtype)
    job = _Job(matrix, packed, depth, columns, 1)
    threads.run(plain_packer(matrix.dtype), job, threads.most_workers(packed.nbytes * _BYTE_NS))
    return packed


def unpack(packed: np.ndarray, columns: int) -> np.ndarray:
    """The matrix that `pack` was given."""
    return packed.swapaxes(0, 1).reshape(packed.shape[1], -1)[:, :columns]


def pack_gates(weight: np.ndarray, depth: int, gates: int) -> np.ndarray:
    """The transpose of a (gates * H, depth) matrix, which `pack` has laid out already, packed.

    The columns are reordered: a panel for each gate of the first units, then of the next, and so
    on. A range of units is then a range of panels.
    """
    hidden, width = weight.shape[1] // gates, panel_width(weight.dtype)
    packed = aligned_empty((ceil_div(hidden, width) * gates, depth, width), weight.dtype)
    job = _Job(weight, packed, depth, hidden, gates)
    threads.run(gate_packer(weight.dtype), job, threads.most_workers(packed.nbytes * _BYTE_NS))
    return packed


@routine
def plain_packer(dtype: np.dtype) -> threads.KernelRoutine:
    width = panel_width(dtype)
    panel_row = Vector(numba.from_dtype(dtype), width).times(1)

    def pack_part(job: _Job, part: int, parts: int) -> int:
        start, stop = share(job.depth, _ROWS_AT_ONCE, part, parts)
        for first in range(start, stop, _ROWS_AT_ONCE):
            for column in range(0, job.columns, width):
                source, packed = job.source + column, job.packed + column * job.depth
                for k in range(first, min(first + _ROWS_AT_ONCE, stop)):
                    keep_rolled()
                    values = load_each(panel_row, source + k * job.columns, 0, job.columns - column)
                    store_each(packed + k * width, 0, values, width)
        return ALL_GOOD

    return pack_part


@routine
def gate_packer(dtype: np.dtype) -> threads.KernelRoutine:
    side, width = lanes(dtype), panel_width(dtype)
    square = Vector(numba.from_dtype(dtype), side).times(side)

    def pack_part(job: _Job, part: int, parts: int) -> int:
        hidden, depth = job.columns, job.depth
        first, last = share(ceil_div(hidden, width) * job.gates * 2, 2, part, parts)
        for half in range(first, last):
            panel, column = half // 2, half % 2 * side
            unit = panel // job.gates * width + column
            source = job.source + (panel % job.gates * hidden + unit) * width
            packed = job.packed + (panel * depth * width + column)
            k = 0
            while k < depth:
                rows = source + (k // width * job.gates * hidden * width + k % width)
                if k + side <= depth and unit + side <= hidden:
                    turned = transpose(load_each(square, rows, width, side))
                    store_each(packed + k * width, width, turned, side)
                    k += side
                else:
                    for lane in range(side):
                        keep_rolled()
                        packed[k * width + lane] = rows[lane * width] if unit + lane < hidden else 0
                    k += 1
        return ALL_GOOD

    return pack_part
