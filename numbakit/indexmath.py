"""The index arithmetic of every kernel, as plain Python that each backend compiles.

Kernels walk *axes*: a flat table with a row of four integers per axis, outermost first. A row
holds the axis's size, then its stride in bytes in each of up to three arrays. Rank is therefore
data, and one compiled kernel serves every rank.
"""

import sys
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

Axes: TypeAlias = NDArray[np.int64]
AXIS_FIELDS = 4

MODES = ("raise", "strict", "fill", "clip", "wrap")
RAISE, STRICT, FILL, CLIP, WRAP = range(len(MODES))

# How a row is *folded* into another. The mean is a sum, and then a division.
REDUCTIONS = ("set", "sum", "max", "min", "mean")
SET, SUM, MAX, MIN, MEAN = range(len(REDUCTIONS))

NO_ROW = -1
NOWHERE = -(1 << 62)  # its offset, which stays far out when a real one is added
_LARGEST = sys.maxsize
ALL_GOOD = _LARGEST  # a kernel's status, which is otherwise the position of the first bad index


def lowest_index(size: int, mode: int) -> int:
    """Under a mode that refuses indices."""
    return -size if mode == RAISE else 0


def may_refuse(size: int, mode: int) -> bool:
    """Whether an index can be bad, on an axis of this size."""
    return mode in (RAISE, STRICT) or (size == 0 and mode != FILL)


def resolve_index(index: int, size: int, mode: int) -> int:
    """The row in [0, size) that `index` names under `mode`, or NO_ROW."""
    row = index + size if index < 0 and mode == RAISE else index
    if 0 <= row < size:
        return row
    if mode == CLIP and size > 0:
        return 0 if index < 0 else size - 1
    if mode == WRAP and size > 0:
        return index % size
    return NO_ROW


def resolve_unsigned(bits: int, size: int, mode: int) -> int:
    """`resolve_index` for a uint64, given as the int64 with the same bits."""
    index = bits if bits >= 0 else _LARGEST
    if bits < 0 and mode == WRAP and size > 0:
        index = (bits & _LARGEST) % size - (size - 1 - _LARGEST % size)  # plus 2**63, modulo size
    return resolve_index(index, size, mode)


def row_offset(start: int, row: int, size: int, stride: int) -> int:
    """Where a row lies in its table, or NOWHERE if there is no such row."""
    return start + row * stride if 0 <= row < size else NOWHERE


def bag_at(bounds: Axes, bags: int, position: int) -> int:
    """The last n up to `bags` with `bounds[n] <= position`, or 0."""
    low, high = 0, bags + 1
    while high - low > 1:
        middle = (low + high) >> 1
        if bounds[middle] <= position:
            low = middle
        else:
            high = middle
    return low


def locate(axes: Axes, rank: int, position: int) -> tuple[int, int, int, int]:
    """Find element number `position`, counted in C order. Needs rank >= 1 and no empty axis.

    Returns how many elements remain on the innermost axis, this one included, and the
    element's offset in each of the three arrays.
    """
    first = second = third = remaining = 0
    at = (rank - 1) * AXIS_FIELDS
    while at >= 0:
        size, step = axes[at], position
        if position < size:  # always so on the outermost axis, and cheaper than dividing
            position = 0
        else:
            position //= size
            step -= position * size
        if remaining == 0:
            remaining = size - step
        first += step * axes[at + 1]
        second += step * axes[at + 2]
        third += step * axes[at + 3]
        at -= AXIS_FIELDS
    return remaining, first, second, third


def inner_strides(axes: Axes, rank: int) -> tuple[int, int, int]:
    """The innermost axis's stride in each of the three arrays."""
    at = (rank - 1) * AXIS_FIELDS
    return axes[at + 1], axes[at + 2], axes[at + 3]


def ceil_div(count: int, size: int) -> int:
    """How many groups of `size` hold `count` things."""
    return (count + size - 1) // size


def power_of_two_in(count: int) -> int:
    """The greatest one that is no more than `count`, or 1."""
    power = 1
    while 2 * power <= count:
        power *= 2
    return power


def chunk(count: int, length: int, number: int) -> tuple[int, int]:
    """One of the ranges of `length` that cover [0, count)."""
    start = number * length
    return start, (start + length if start + length < count else count)


def share(count: int, grain: int, part: int, parts: int) -> tuple[int, int]:
    """One of `parts` nearly equal ranges of [0, count), cut at multiples of `grain`."""
    grains = (count + grain - 1) // grain
    each, extra = grains // parts, grains % parts  # `grains * part` could overflow
    start = (each * part + extra * part // parts) * grain
    stop = (each * (part + 1) + extra * (part + 1) // parts) * grain
    return (start if start < count else count), (stop if stop < count else count)


IN_KERNELS = (
    resolve_index,
    resolve_unsigned,
    row_offset,
    bag_at,
    locate,
    inner_strides,
    ceil_div,
    chunk,
    share,
)

# A GPU is slow at 64-bit integers and slower at dividing. Where positions and offsets fit 31 bits,
# it walks *narrow* axes, whose rows go on with the two numbers of `prepare_divisor`.
NARROW_FIELDS = AXIS_FIELDS + 2


def prepare_divisor(size: int) -> tuple[int, int]:
    """A 32-bit multiplier and a shift that divide any number below 2**31 by `size`."""
    shift = 31 + (size - 1).bit_length()
    return (1 << shift) // size + 1, shift


def narrow(value: int) -> int:
    """Tells the compiler that `value` fits an int32, which Numba would otherwise widen."""
    return value


def locate_narrow(axes: Axes, rank: int, position: int) -> tuple[int, int, int]:
    """The offsets of `locate`, on narrow axes."""
    first = second = third = narrow(0)
    rest = narrow(position)
    for axis in range(rank - 1, -1, -1):
        at, step = axis * NARROW_FIELDS, rest
        if axis:
            rest = narrow((rest & 0x7FFFFFFF) * (axes[at + 4] & 0xFFFFFFFF) >> (axes[at + 5] & 63))
            step = narrow(step - rest * narrow(axes[at]))
        first = narrow(first + step * narrow(axes[at + 1]))
        second = narrow(second + step * narrow(axes[at + 2]))
        third = narrow(third + step * narrow(axes[at + 3]))
    return first, second, third
