"""The plans of strided copies and sums, which serve slice, tile, split and their gradients."""

from collections.abc import Sequence
from typing import NamedTuple

from numbakit.core.marks import procedure
from numbakit.core.scalars import Shape
from numbakit.plans.axes import Axis, merge_axes, merge_into_width

STAGED_BYTES = 1 << 20  # a temporary this small stays in the cache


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
    """Sum a source, read along its axes as if its shape were `sizes`, over every other axis."""

    sizes: list[int]
    first_is_summed: bool
    source_axes: list[Axis]  # each array's own sizes and strides, outermost first
    result_axes: list[Axis]


class Range(NamedTuple):
    """The positions that a key selects on one axis."""

    first: int
    size: int
    step: int


@procedure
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


@procedure
def own_axes(shape: Sequence[int], strides: Sequence[int]) -> list[Axis]:
    return merge_axes([(shape[n], strides[n], 0, 0) for n in range(len(shape))])


def plan_zeros_around(
    ranges: Sequence[Range], shape: Shape, strides: Shape, itemsize: int
) -> list[CopyPlan]:
    """From a zero, array 3, to all of array 2 that lies outside these ranges. None is empty."""
    whole = copy_axes(shape, strides, [0 for _ in shape])
    plans, inside, offset = [], whole[:0], 0
    # Each zero belongs to the first axis on which it lies outside.
    for axis, chosen in enumerate(ranges):
        stride, step = strides[axis], abs(chosen.step) if chosen.size > 1 else 1
        first = min(chosen.first, chosen.first + (chosen.size - 1) * chosen.step)
        end = first + (chosen.size - 1) * step + 1
        before = (0, 1, first)
        between = (first + 1, chosen.size - 1, step - 1)
        after = (end, 1, shape[axis] - end)
        for start, gaps, length in [before, between, after]:
            gap = [(gaps, step * stride, 0, 0), (length, stride, 0, 0)]
            axes = inside + gap + whole[axis + 1 :]
            plans.append(plan_copy(axes, itemsize, 2, offset + start * stride, 3, 0))
        inside.append((chosen.size, step * stride, 0, 0))
        offset += first * stride
    return plans


@procedure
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
