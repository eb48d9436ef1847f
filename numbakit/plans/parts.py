"""The parts of a split or a concat: their checks, and their copies to or from the whole."""

import sys
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from numbakit.core.dtypes import needs_numpy
from numbakit.core.errors import BadValueError
from numbakit.core.marks import bulky_planner, by_identity, procedure, python_only
from numbakit.core.scalars import Shape
from numbakit.plans.axes import c_strides, check_addressable, normalize_axis
from numbakit.plans.strided import CopyPlan, copy_axes, plan_copy

_MOST_EMPTY_PARTS = 1 << 24

Layout = tuple[Shape, Shape, np.dtype]  # an array's shape, strides and dtype


@by_identity
class Cuts(NamedTuple):
    axis: int
    shapes: tuple[Shape, ...]


@by_identity
class Joining(NamedTuple):
    axis: int
    parts: tuple[Layout, ...]
    shape: Shape
    dtype: np.dtype
    converts: bool  # whether only NumPy can make the parts into that dtype


@procedure
def resized(shape: Shape, axis: int, size: int) -> Shape:
    sizes = list(shape)
    sizes[axis] = size
    return tuple(sizes)


@bulky_planner
def plan_equal_cuts(shape: Shape, given_axis: int, num: int) -> Cuts:
    axis = normalize_axis(given_axis, len(shape))
    size = shape[axis]
    if num < 1 or size % num:
        raise BadValueError("num = {} must be a positive divisor of the axis's size, {}", num, size)
    if num > max(size, _MOST_EMPTY_PARTS):
        raise BadValueError("num = {} is too many parts for an empty axis", num)
    part = resized(shape, axis, size // num)
    return Cuts(axis, tuple([part for _ in range(num)]))


@bulky_planner
def plan_cuts(shape: Shape, given_axis: int, sizes: Shape) -> Cuts:
    axis = normalize_axis(given_axis, len(shape))
    rest, is_open = shape[axis], False
    for each in sizes:
        if each < -1 or (each == -1 and is_open):
            message = "sizes = {} may hold one -1, and no other negative number"
            raise BadValueError(message, tuple(sizes))
        if each == -1:
            is_open = True
        elif rest >= 0:  # or it could overflow
            rest -= each
    if len(sizes) == 0 or rest < 0 or (rest > 0 and not is_open):
        message = "sizes = {} do not add up to the axis's size, {}"
        raise BadValueError(message, tuple(sizes), shape[axis])
    shapes = [resized(shape, axis, rest if each == -1 else each) for each in sizes]
    return Cuts(axis, tuple(shapes))


def check_any(count: int) -> None:
    if count == 0:
        raise BadValueError("arrays is empty, but there must be at least one to concat")


def common_dtype(dtypes: Sequence[np.dtype]) -> np.dtype:
    distinct = dict.fromkeys(dtypes)
    try:
        return np.result_type(*distinct)
    except TypeError:
        raise TypeError(f"arrays have no common dtype: {', '.join(map(str, distinct))}") from None


@python_only
def _converts(dtypes: list[np.dtype], dtype: np.dtype) -> bool:
    return needs_numpy(dtype) or dtypes.count(dtype) < len(dtypes)


@bulky_planner
def plan_joining(parts: tuple[Layout, ...], given_axis: int) -> Joining:
    check_any(len(parts))
    first = parts[0][0]
    axis, size = normalize_axis(given_axis, len(first)), 0
    for number, (shape, _, _) in enumerate(parts):
        if len(shape) != len(first) or resized(shape, axis, first[axis]) != first:
            message = (
                "arrays[{}] has shape {} and arrays[0] {}, but they may differ only on axis {}"
            )
            raise BadValueError(message, number, tuple(shape), tuple(first), axis)
        if shape[axis] > sys.maxsize - size:
            raise BadValueError("arrays are together too large to address")
        size += shape[axis]
    dtypes = [part[2] for part in parts]
    shape, dtype = resized(first, axis, size), common_dtype(dtypes)
    check_addressable(shape, dtype.itemsize)
    return Joining(axis, parts, shape, dtype, _converts(dtypes, dtype))


def split_copies(cuts: Cuts, strides: Shape, itemsize: int) -> list[CopyPlan]:
    """From array 0, the whole with these strides, to the contiguous arrays after it."""
    plans, offset = [], 0
    for n, shape in enumerate(cuts.shapes):
        axes = copy_axes(shape, c_strides(shape, itemsize), strides)
        plans.append(plan_copy(axes, itemsize, n + 1, 0, 0, offset))
        offset += shape[cuts.axis] * strides[cuts.axis]
    return plans


def joining_copies(joining: Joining, strides: Shape) -> list[CopyPlan]:
    """To array 0, the whole with these strides, from the arrays after it."""
    plans, offset = [], 0
    for n, (shape, own_strides, dtype) in enumerate(joining.parts):
        axes = copy_axes(shape, strides, own_strides)
        plans.append(plan_copy(axes, dtype.itemsize, 0, offset, n + 1, 0))
        offset += shape[joining.axis] * strides[joining.axis]
    return plans
