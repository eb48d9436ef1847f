"""The plans of strided copies and sums, which serve slice, tile, split and their gradients.

Everything here is pure, and in the Python that `overloads.inlining` compiles.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from numbakit.ops.axes import Axis, merge_axes, merge_into_width

MOST_ARRAYS = 4000  # that one copy kernel takes


class CopyPlan(NamedTuple):
    """Move `width` bytes at every point of `axes`, between two of the kernel's arrays.

    An axis holds its size and its strides in the target and the source. Offsets are in bytes.
    """

    axes: list[Axis]
    width: int
    target: int
    target_at: int
    source: int
    source_at: int


class SumPlan(NamedTuple):
    """Sum a source, read in C order as if its shape were `sizes`, over every other axis."""

    sizes: list[int]
    first_is_summed: bool
    source_axes: list[Axis]  # each array's own sizes and strides
    result_axes: list[Axis]


CopyKernel = Callable[[tuple[Any, ...]], object]  # takes the arrays that the plans number
SumKernel = Callable[[Any, Any], object]  # takes the result and the source


def plan_copy(
    axes: list[Axis],
    itemsize: int,
    target: int = 0,
    target_at: int = 0,
    source: int = 1,
    source_at: int = 0,
) -> CopyPlan:
    """The same copy with the fewest axes, ordered so that it moves forwards through the target."""
    ordered = []
    for size, target_stride, source_stride, _ in axes:
        if size > 1 and target_stride < 0:
            target_at += (size - 1) * target_stride
            source_at += (size - 1) * source_stride
            target_stride, source_stride = -target_stride, -source_stride
        ordered.append((target_stride, size, source_stride))
    in_order = [(size, first, second, 0) for first, size, second in sorted(ordered, reverse=True)]
    merged, width = merge_into_width(in_order, itemsize)
    return CopyPlan(merged, width, target, target_at, source, source_at)


def copy_axes(shape: Sequence[int], target: Sequence[int], source: Sequence[int]) -> list[Axis]:
    return [(shape[n], target[n], source[n], 0) for n in range(len(shape))]


def own_axes(shape: Sequence[int], strides: Sequence[int]) -> list[Axis]:
    return merge_axes([(shape[n], strides[n], 0, 0) for n in range(len(shape))])


def plan_sum(
    sizes: Sequence[int], is_summed: Sequence[bool], source: list[Axis], result: list[Axis]
) -> SumPlan:
    """Plan for a source that is not empty, seen as `sizes`."""
    merged = [1]
    first_is_summed = summing = False
    for n, size in enumerate(sizes):
        if size > 1 and is_summed[n] != summing:
            summing = not summing
            if merged[-1] == 1:
                first_is_summed = True
            else:
                merged.append(1)
        merged[-1] *= size
    return SumPlan(merged, first_is_summed, source, result)
