"""Strided copies in procedures, on the CPU's movers."""

import math
from typing import NamedTuple

from numbakit.cpu.jit import Address
from numbakit.cpu.llvm.frame import call, frame_of
from numbakit.cpu.llvm.linking import constant
from numbakit.cpu.llvm.pointer import Ints
from numbakit.cpu.llvm.views import Scratch, View, borrow
from numbakit.cpu.strided import movers
from numbakit.cpu.strided.copies import copy_walker
from numbakit.cpu.strided.routes import RUN_BYTES, loop_over
from numbakit.ops.axes import Axis, count_elements
from numbakit.ops.strided import copy_axes, plan_copy
from numbakit.overloads.arrays import (
    copy_bytes,
    empty_like,
    is_c_contiguous,
    may_overlap,
    zero_bytes,
)
from numbakit.overloads.procedures import procedure

LEVELS = RUN_BYTES.bit_length()


class _Kernels(NamedTuple):
    walker: Address
    movers: Ints  # for each level


@constant
def _kernels() -> _Kernels:
    narrow = [movers.item_mover(1 << level) for level in range(LEVELS - 1)]
    return _Kernels(copy_walker(), (*narrow, movers.run_mover()))


def level_of(width: int) -> int:
    """The exponent of the greatest power of two in `width`, up to the last level."""
    level = 0
    while level < LEVELS - 1 and width >> (level + 1):
        level += 1
    return level


def run_loop(loop: movers.Loop, target: int, source: int) -> None:
    """A job of `copy_walker`, with one leg and one block."""
    leg = frame_of((frame_of(loop), 0, target, 0, source))
    call(_kernels().walker, frame_of((leg, 1, 0, 0)), 0, 1)


@procedure
def move_plainly(axes: list[Axis], width: int, target: int, source: int) -> None:
    """Copy `width` bytes at each point of these merged axes, and use the axes up."""
    mover = _kernels().movers[level_of(width)]
    if width >= RUN_BYTES:
        if axes[0][0] == 1:
            axes.pop()
        axes.append((width, 1, 1, 0))
        width = 1
    run_loop(loop_over(mover, axes, width), target, source)


@procedure
def ordered_copy(axes: list[Axis], itemsize: int, target: int, source: int) -> tuple[int, int, int]:
    """Put the axes of a `CopyPlan` in place of `axes`. Returns its width and two addresses."""
    plan = plan_copy(axes, itemsize, 0, target, 0, source)
    while len(axes):
        axes.pop()
    for axis in plan.axes:
        axes.append(axis)
    return plan.width * (count_elements(axes) > 0), plan.target_at, plan.source_at


@procedure
def copied_whole(target: View, source: View) -> bool:
    """Copy if both arrays are contiguous, which takes no plan."""
    if not (is_c_contiguous(target) and is_c_contiguous(source)):
        return False
    copy_bytes(target.data, source.data, math.prod(target.shape) * target.itemsize)
    return True


@procedure
def copy_plainly(target: View, source: View) -> None:
    """For the rare copies in operations that do something else, since it compiles sooner."""
    if copied_whole(target, source):
        return
    axes = copy_axes(target.shape, target.strides, source.strides)
    width, to, of = ordered_copy(axes, target.itemsize, target.data, source.data)
    if width:
        move_plainly(axes, width, to, of)


def copy_of(scratch: Scratch, array: View) -> View:
    result = empty_like(scratch, array)
    copy_plainly(result, array)
    return result


def apart_from(scratch: Scratch, target: View, source: View) -> View:
    """`source`, or a copy if writing to `target` could change it."""
    return copy_of(scratch, source) if may_overlap(target, source) else source


@procedure
def fill_with_zeros(scratch: Scratch, array: View) -> None:
    if is_c_contiguous(array):
        zero_bytes(array.data, math.prod(array.shape) * array.itemsize)
    else:
        zero = borrow(scratch, array.itemsize)
        zero_bytes(zero, array.itemsize)
        copy_plainly(array, View(zero, array.shape, [0 for _ in array.shape], array.itemsize))
