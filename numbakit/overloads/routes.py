"""Choosing the movers for a copy in a procedure.

`cpu.strided.routes` can afford to search, since Python keeps its routes. These are found anew in
every call, so each takes one look at the axes.
"""

from typing import NamedTuple

from numba import types

from numbakit.cpu.jit import Address
from numbakit.cpu.llvm.frame import frame_of
from numbakit.cpu.llvm.linking import constant
from numbakit.cpu.llvm.pointer import CACHE_LINE, Ints, stack
from numbakit.cpu.llvm.views import View
from numbakit.cpu.strided import movers
from numbakit.cpu.strided.patterns import TOP_BIT
from numbakit.cpu.strided.routes import BLOCK_BYTES, FEW_ITEMS, LONG_LOOP, SHORT_LOOP, loop_over
from numbakit.cpu.target import byte_shuffle
from numbakit.ops.axes import Axis, all_offsets, count_elements
from numbakit.ops.strided import copy_axes
from numbakit.overloads.copies import copied_whole, level_of, move_plainly, ordered_copy, run_loop
from numbakit.overloads.procedures import procedure

_SQUARE_WIDTHS = 1, 2, 4, 8
_LEAST_PERIOD = 4  # items that repay a shuffle
_TABLE_BYTES = 2 * CACHE_LINE


class _Kernels(NamedTuple):
    squares: Ints  # for each level
    sides: Ints
    pattern: Address
    vector: int  # the bytes that it shuffles at once, or 0
    masks_bytes: bool


@constant
def _kernels() -> _Kernels:
    squares, sides = (
        tuple(map(f, _SQUARE_WIDTHS)) for f in (movers.square_mover, movers.square_side)
    )
    if (shuffle := byte_shuffle()) is None:
        return _Kernels(squares, sides, 0, 0, False)
    pattern = movers.pattern_mover(1, shuffle.masks_bytes)
    return _Kernels(squares, sides, pattern, shuffle.width, shuffle.masks_bytes)


@procedure
def copy(target: View, source: View) -> None:
    """Between arrays of one shape, in different memory."""
    if not copied_whole(target, source):
        axes = copy_axes(target.shape, target.strides, source.strides)
        copy_along(axes, target.itemsize, target.data, source.data)


@procedure
def copy_along(axes: list[Axis], itemsize: int, target: int, source: int) -> None:
    width, to, of = ordered_copy(axes, itemsize, target, source)
    if width and count_elements(axes) * (1 + width // CACHE_LINE) >= FEW_ITEMS // 4:
        if _by_squares(axes, width, to, of) or _by_pattern(axes, width, to, of):
            return
        _lengthen_loop(axes, width, to, of)
    if width:
        move_plainly(axes, width, to, of)


@procedure
def _lengthen_loop(axes: list[Axis], width: int, target: int, source: int) -> None:
    """Move a short innermost axis outside a stretch of the next, if that is longer."""
    short = axes[-1]
    if len(axes) > 1 and short[0] < SHORT_LOOP:
        length = min(axes[-2][0], LONG_LOOP, BLOCK_BYTES // axes[-2][1])
        if length >= 2 * short[0]:
            stretch = _cut(axes, len(axes) - 2, length, width, target, source)
            axes[-2] = _in_blocks(stretch, length)
            axes.append((length, stretch[1], stretch[2], 0))


@procedure
def _cut(axes: list[Axis], axis: int, length: int, width: int, target: int, source: int) -> Axis:
    """Shorten an axis to a multiple of `length`, and copy what that leaves out."""
    size, to, of, _ = axes[axis]
    kept = size - size % length
    if kept < size:
        rest = list(axes)
        rest[axis] = size - kept, to, of, 0
        move_plainly(rest, width, target + kept * to, source + kept * of)
    axes[axis] = kept, to, of, 0
    return axes[axis]


def _in_blocks(axis: Axis, length: int) -> Axis:
    return axis[0] // length, axis[1] * length, axis[2] * length, 0


@procedure
def _by_squares(axes: list[Axis], width: int, target: int, source: int) -> bool:
    """Copy, if the arrays are contiguous along different axes that are both long enough."""
    level, last = level_of(width), len(axes) - 1
    if level >= len(_SQUARE_WIDTHS) or width != 1 << level or axes[last][1] != width:
        return False
    side, across = _kernels().sides[level], last - 1
    while across >= 0 and axes[across][2] != width:
        across -= 1
    if across < 0 or min(axes[across][0], axes[last][0]) < side:
        return False
    along = _cut(axes, last, side, width, target, source)
    down = _cut(axes, across, side, width, target, source)
    axes[across] = axes[-2]
    axes[-2], axes[-1] = _in_blocks(down, side), _in_blocks(along, side)
    run_loop(loop_over(_kernels().squares[level], axes, width, down[1], along[2]), target, source)
    return True


@procedure
def _by_pattern(axes: list[Axis], width: int, target: int, source: int) -> bool:
    """Copy, if enough of the inner axes fit one vector in both arrays."""
    vector, period = _kernels().vector, [(width, 1, 1, 0)]
    cut, written, read, low, fit = len(axes), width, width, 0, 0
    if width * _LEAST_PERIOD > vector:
        return False
    while cut == len(axes) or (cut and fit == axes[cut][0]):
        cut -= 1
        size, to, of, _ = axes[cut]
        fit = (
            min(size - 1, (vector - written) // to, (vector - read) // abs(of) if of else size) + 1
        )
        written, read = written + (fit - 1) * to, read + (fit - 1) * abs(of)
        low += (fit - 1) * min(of, 0)
        period.append((fit, to, of, 0))
    count = count_elements(period)
    if count < width * _LEAST_PERIOD or not (_kernels().masks_bytes or count == read == vector):
        return False

    table = stack(types.uint8, _TABLE_BYTES)  # what to pick, then what to store
    for n in range(vector):
        table[n], table[vector + n] = TOP_BIT, 0
    places, picks = all_offsets(period, 1), all_offsets(period, 2)
    for n in range(count):
        table[places[n]], table[vector + places[n]] = picks[n] - low, TOP_BIT
    axes[cut] = _in_blocks(_cut(axes, cut, fit, width, target, source), fit)
    while len(axes) > cut + 1:
        axes.pop()
    starts, short_source = frame_of((low,)), read if read < vector else 0
    loop = loop_over(_kernels().pattern, axes, written, 0, 0, starts, table, short_source)
    run_loop(loop, target, source)
    return True
