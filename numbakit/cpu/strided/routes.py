"""Choosing the movers for a `CopyPlan`, and the order of its axes."""

import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from numbakit.cpu.jit import Routine
from numbakit.cpu.llvm.frame import flattened
from numbakit.cpu.llvm.pointer import CACHE_LINE
from numbakit.cpu.strided import movers
from numbakit.cpu.strided.patterns import PERIOD_BYTES, find_pattern
from numbakit.cpu.target import ByteShuffle, byte_shuffle
from numbakit.indexmath import ceil_div
from numbakit.ops.axes import Axis, axis_table, count_elements, merge_axes

RUN_BYTES = 2 * CACHE_LINE  # a narrower item is moved in one or two moves
FEW_ITEMS = 4096  # do not repay the planning, or the compiling, of anything special
SHORT_LOOP, LONG_LOOP = 8, 256
_BLOCK_LINES, BLOCK_BYTES = 64, 16 << 10  # of the source, that the caches keep for another pass
_LEAD_BYTES, _CACHED_BYTES = 2048, 1 << 20
_ITEM_NS, _BYTE_NS = 0.5, 0.04


class Box(NamedTuple):
    """Part of a copy."""

    axes: list[Axis]
    target_at: int = 0
    source_at: int = 0

    def cut(self, axis: int, length: int) -> Iterator["Box"]:
        """Make one axis into two: blocks, and `length` within each. Any rest is a second box."""
        size, target, source, _ = self.axes[axis]
        blocks, rest = divmod(size, length)
        for count, inside, start in ((blocks, length, 0), (1, rest, size - rest)):
            if count and inside:
                both = [(count, inside * target, inside * source, 0), (inside, target, source, 0)]
                axes = self.axes[:axis] + both + self.axes[axis + 1 :]
                yield Box(axes, self.target_at + start * target, self.source_at + start * source)

    def with_axes(self, axes: list[Axis]) -> "Box":
        return Box(axes, self.target_at, self.source_at)


class Leg(NamedTuple):
    """A box with its mover."""

    loop: int  # the address of a `Loop`
    target_at: int
    source_at: int
    work: float
    memory: tuple[Any, ...]  # what the addresses point to


@functools.lru_cache(maxsize=4096)
def route(axes: tuple[Axis, ...], width: int) -> list[Leg]:
    """The legs that together copy `width` bytes at every point of these axes."""
    box = Box(list(axes))
    if width >= CACHE_LINE or count_elements(box.axes) < FEW_ITEMS:
        return [_plainly(box, width)]
    return [leg for block in _blocks(box, width) for leg in _specially(block, width)]


def most_joined(axes: list[Axis], width: int) -> int:
    """How many neighbouring copies like this one are best run together.

    One at a time, each would come back to every line of the target.
    """
    shuffle = byte_shuffle()
    has_pattern = width <= 2 and axes[-1][1] <= 16 and shuffle and shuffle.masks_bytes
    is_narrow = width < CACHE_LINE and abs(axes[-1][2]) < CACHE_LINE
    return 8 if is_narrow and not has_pattern and count_elements(axes) >= FEW_ITEMS // 4 else 1


@functools.lru_cache(maxsize=256)
def joined_route(axes: tuple[Axis, ...], width: int, count: int) -> list[Leg]:
    leg = _leg(movers.joining_mover(_unit(width), count), Box(list(axes)), width)
    return [leg._replace(work=leg.work * count)]


def _unit(width: int) -> int:
    return 1 << (width.bit_length() - 1)


def _blocks(box: Box, width: int) -> Iterator[Box]:
    """Reorder a copy that reads each line of the source on several passes, to bring them close."""
    axes, along, span = box.axes, len(box.axes) - 1, width * box.axes[-1][0]
    while along > 0 and span < CACHE_LINE:
        along -= 1
        span *= axes[along][0]
    strides = [abs(axis[2]) or math.inf for axis in axes[:along]]
    step = abs(axes[along][2])
    if min(strides, default=step) >= min(step, CACHE_LINE):
        yield box
        return
    across = strides.index(min(strides))
    for strip in box.cut(along, max(BLOCK_BYTES // step, _BLOCK_LINES)):
        outer, inner = strip.axes[: along + 1], strip.axes[along + 1 :]
        passes = outer.pop(across)
        yield strip.with_axes([*outer, passes, *inner])


def _specially(box: Box, width: int) -> list[Leg]:
    box = box.with_axes(merge_axes(box.axes))
    if count_elements(box.axes) < FEW_ITEMS:
        return [_plainly(box, width)]
    return _by_squares(box, width) or _by_pattern(box, width) or _by_long_loops(box, width)


def _by_squares(box: Box, width: int) -> list[Leg]:
    if len(box.axes) < 2 or width not in (1, 2, 4, 8):
        return []
    (down, target_line, source_step, _), (along, target_step, source_line, _) = box.axes[-2:]
    side = movers.square_side(width)
    if source_step != width or target_step != width or min(down, along) < side:
        return []
    legs = []
    for strip in box.cut(len(box.axes) - 1, side):
        for block in strip.cut(len(box.axes) - 2, side):
            *outer, rows, height, columns, breadth = block.axes
            if height[0] == breadth[0] == side:
                squares = block.with_axes([*outer, rows, columns])
                lines = {"target_line": target_line, "source_line": source_line}
                legs.append(_leg(movers.square_mover(width), squares, side * side * width, **lines))
            else:
                legs += _by_long_loops(block.with_axes(merge_axes(block.axes)), width)
    return legs


def _by_pattern(box: Box, width: int) -> list[Leg]:
    shuffle = byte_shuffle()
    if shuffle is None:
        return []
    # Wide items gain only when a plain mover would be called for a few at a time.
    is_cramped = count_elements(box.axes[-2:]) <= 2 * SHORT_LOOP
    if width * (1 if is_cramped else 2) > shuffle.width:
        return []
    # A period is the axes that fit whole and some of the next, in whole vectors if possible.
    axes, cut = box.axes, len(box.axes) - 1
    while cut > 0 and axes[cut][0] * axes[cut][1] <= PERIOD_BYTES:
        cut -= 1
    most = PERIOD_BYTES // axes[cut][1]
    whole_vectors = shuffle.width // math.gcd(shuffle.width, axes[cut][1])
    legs: list[Leg] = []
    for part in box.cut(cut, most // whole_vectors * whole_vectors or most or 1):
        if leg := _periodic(part, cut + 1, width, shuffle):
            legs.append(leg)
        elif not legs:
            return []
        else:
            legs += _by_long_loops(part.with_axes(merge_axes(part.axes)), width)
    return legs


def _periodic(box: Box, outer_rank: int, width: int, shuffle: ByteShuffle) -> Leg | None:
    """The leg that shuffles the inner axes, if that beats moving their items."""
    outer, period = box.axes[:outer_rank], merge_axes(box.axes[outer_rank:])
    if count_elements(box.axes) < FEW_ITEMS // 4:
        return None
    if (pattern := find_pattern(tuple(period), width, shuffle)) is None:
        return None
    loaded = pattern.starts.size * shuffle.width
    moves = 2 + loaded / 40 + len(pattern.starts) / 2
    if not shuffle.masks_bytes and (pattern.width % shuffle.width or pattern.short_source):
        moves += 8  # for part of a vector, byte by byte
    if moves >= count_elements(period) * (1 if width == _unit(width) else 2):
        return None
    return _leg(
        movers.pattern_mover(pattern.windows, pattern.has_gaps),
        box.with_axes(outer),
        pattern.width,
        starts=pattern.starts,
        orders=pattern.orders,
        short_source=pattern.short_source,
        lead=_lead(merge_axes(outer), loaded),
    )


def _lead(axes: list[Axis], loaded: int) -> int:
    """How many periods ahead to prefetch, if each loads this many bytes of the source."""
    fresh = min(abs(axes[-1][2]), loaded)
    return ceil_div(_LEAD_BYTES, fresh) if count_elements(axes) * fresh > _CACHED_BYTES else 0


def _by_long_loops(box: Box, width: int) -> list[Leg]:
    """Item by item, with a short innermost axis moved outside a stretch of a longer one."""
    sizes = [axis[0] for axis in box.axes]
    longer = [n for n, size in enumerate(sizes) if size >= 4 * sizes[-1]]
    if sizes[-1] >= SHORT_LOOP or not longer:
        return [_plainly(box, width)]
    n, legs = longer[-1], []
    reach = max(abs(stride) for stride in box.axes[n][1:])
    for part in box.cut(n, min(max(BLOCK_BYTES // reach, SHORT_LOOP), LONG_LOOP)):
        axes = part.axes[: n + 1] + part.axes[n + 2 :] + [part.axes[n + 1]]
        legs.append(_plainly(part.with_axes(axes), width))
    return legs


def _plainly(box: Box, width: int) -> Leg:
    if width >= RUN_BYTES:
        return _leg(movers.run_mover(), box.with_axes([*box.axes, (width, 1, 1, 0)]), 1)
    return _leg(movers.item_mover(_unit(width)), box, width)


def loop_over(
    mover: int,
    axes: list[Axis],
    width: int,
    target_line: int = 0,
    source_line: int = 0,
    starts: Any = 0,
    orders: Any = 0,
    short_source: int = 0,
    lead: int = 0,
) -> movers.Loop:
    """For axes that are merged. It uses them up."""
    items = count_elements(axes)
    columns, target_step, source_step, _ = axes.pop()
    if len(axes) == 0:
        axes.append((1, 0, 0, 0))
    return movers.Loop(
        mover, items, axis_table(axes), len(axes), axes[-1][1], axes[-1][2],
        columns, target_step, source_step, width,
        target_line, source_line, starts, orders, short_source, lead,
    )  # fmt: skip


def _leg(mover: Routine, box: Box, width: int, **more: Any) -> Leg:
    loop = loop_over(mover.address, merge_axes(box.axes), width, **more)
    words, items = flattened(loop), loop.items
    is_run = width == loop.target_step == loop.source_step
    work = items * width * _BYTE_NS + (items // loop.columns if is_run else items) * _ITEM_NS
    return Leg(words.ctypes.data, box.target_at, box.source_at, work, (words, loop))
