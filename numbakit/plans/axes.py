"""Building the axis tables of `indexmath`."""

import sys
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

from numbakit.core.errors import BadValueError
from numbakit.core.marks import procedure

Axis: TypeAlias = tuple[int, int, int, int]  # a size, and a byte stride in each of three arrays


def normalize_axis(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise np.exceptions.AxisError(axis, rank)
    return axis + rank if axis < 0 else axis


@procedure
def check_addressable(shape: Sequence[int], itemsize: int) -> int:
    """The bytes of an array. As in NumPy, they must fit 64 bits even without its empty axes."""
    reach, size = itemsize or 1, itemsize
    for length in shape:
        if (reach | length) >> 31 and length > sys.maxsize // reach:  # seldom worth a division
            raise BadValueError("an array of shape {} is too large to address", tuple(shape))
        reach, size = reach * (length or 1), size * length
    return size


@procedure
def c_strides(shape: Sequence[int], itemsize: int) -> list[int]:
    """The byte strides of a C-contiguous array."""
    strides = [itemsize for _ in shape]
    for axis in range(len(shape) - 1, 0, -1):
        strides[axis - 1] = strides[axis] * shape[axis]
    return strides


@procedure
def broadcast_strides(
    shape: Sequence[int], strides: Sequence[int], wanted: Sequence[int], name: str
) -> list[int]:
    """The strides that repeat an array to the shape `wanted`. Surplus leading 1s are dropped."""
    result = [0 for _ in wanted]
    for axis, size in enumerate(shape):
        at = axis + len(wanted) - len(shape)
        if size != 1:
            if at < 0 or size != wanted[at]:
                message = "{} of shape {} does not broadcast to {}"
                raise BadValueError(message, name, tuple(shape), tuple(wanted))
            result[at] = strides[axis]
    return result


@procedure
def merge_axes(axes: list[Axis]) -> list[Axis]:
    """The same walk with the fewest axes, and at least one."""
    merged = [(1, 0, 0, 0)]
    for size, first, second, third in axes:
        outer = merged[-1]
        if size == 1:
            continue
        if outer[0] == 1 or outer[1:] == (size * first, size * second, size * third):
            merged[-1] = (outer[0] * size, first, second, third)
        else:
            merged.append((size, first, second, third))
    return merged


def merge_into_width(axes: list[Axis], itemsize: int) -> tuple[list[Axis], int]:
    """Merged axes without the run that is contiguous in the first two arrays, and its bytes."""
    merged, width = merge_axes(axes), itemsize
    if merged[-1][1] == itemsize and merged[-1][2] == itemsize:
        width *= merged.pop()[0]
        if len(merged) == 0:
            merged.append((1, 0, 0, 0))
    return merged, width


def all_offsets(axes: list[Axis], array: int) -> np.ndarray:
    """The offset of every point, in C order, in the first, second or third array."""
    offsets = np.zeros(1, np.int64)
    for axis in axes:
        offsets = (offsets[:, None] + np.arange(axis[0]) * axis[array]).ravel()
    return offsets


def count_elements(axes: list[Axis]) -> int:
    count = 1
    for axis in axes:
        count *= axis[0]
    return count
