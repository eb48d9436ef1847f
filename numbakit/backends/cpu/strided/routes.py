"""Choosing the movers for a `CopyPlan`, and the order of its axes."""

import math
from typing import NamedTuple

from numbakit.backends.cpu.grids import grid_of
from numbakit.backends.cpu.strided import movers, patterns
from numbakit.backends.cpu.strided.patterns import PERIOD_BYTES, Pattern, find_pattern
from numbakit.compiler.frame import NULL, Kept
from numbakit.compiler.pointer import CACHE_LINE
from numbakit.compiler.unboxing import kept
from numbakit.core.marks import deferred, planner, procedure
from numbakit.indexmath import ceil_div, power_of_two_in
from numbakit.plans.axes import Axis, count_elements, merge_axes

_RUN_BYTES = 2 * CACHE_LINE  # a narrower item is moved in one or two moves
_FEW_ITEMS = 4096  # do not repay the planning, or the compiling, of anything special
_SHORT_LOOP, _LONG_LOOP = 8, 256
_BLOCK_LINES, _BLOCK_BYTES = 64, 16 << 10  # of the source, that the caches keep for another pass
_LEAD_BYTES, _CACHED_BYTES = 4096, 1 << 20
_LEAST_PERIODS = 32  # that repay the making of one's tables
_ITEM_NS, _BYTE_NS = 0.5, 0.04


class Box(NamedTuple):
    """Part of a copy."""

    axes: list[Axis]
    target_at: int
    source_at: int


class Leg(NamedTuple):
    """A box with its mover."""

    loop: int  # the address of a `Loop`
    target_at: int
    source_at: int
    work: float


@planner
def route(axes: tuple[Axis, ...], width: int, count: int) -> list[Leg]:
    """The legs that copy `width` bytes at every point of these axes, from `count` arrays."""
    box = Box(list(axes), 0, 0)
    if count > 1:
        leg = _leg(movers.joining_mover(power_of_two_in(width), count), box, width)
        return [Leg(leg.loop, 0, 0, leg.work * count)]
    if width >= CACHE_LINE or count_elements(box.axes) < _FEW_ITEMS:
        return [_plainly(box, width)]
    return _specially(box, width)


def most_joined(axes: list[Axis], width: int) -> int:
    """How many neighbouring copies like this one are best run together.

    One at a time, each would come back to every line of the target.
    """
    is_narrow = width < _RUN_BYTES and abs(axes[-1][2]) < _RUN_BYTES
    return 8 if is_narrow and count_elements(axes) >= _FEW_ITEMS // 4 else 1


def _with_axes(box: Box, axes: list[Axis]) -> Box:
    return Box(axes, box.target_at, box.source_at)


@procedure
def _cut(box: Box, axis: int, length: int, overlaps: bool = False) -> list[Box]:
    """Make one axis into two: blocks, and `length` within each.

    Any rest is a second box, which may be a whole block that overlaps the one before.
    """
    size, target, source, _ = box.axes[axis]
    blocks, rest = divmod(size, length)
    boxes, rest = [], length if rest and overlaps else rest
    for count, inside, start in [(blocks, length, 0), (1, rest, size - rest)]:
        if count and inside:
            both = [(count, inside * target, inside * source, 0), (inside, target, source, 0)]
            axes = box.axes[:axis] + both + box.axes[axis + 1 :]
            boxes.append(Box(axes, box.target_at + start * target, box.source_at + start * source))
    return boxes


@deferred
def _specially(whole: Box, width: int) -> list[Leg]:
    legs, is_number = [], width <= 8 and width == power_of_two_in(width)
    for block in _blocks(whole, width):
        box = _with_axes(block, merge_axes(block.axes))
        if count_elements(box.axes) < _FEW_ITEMS:
            legs.append(_plainly(box, width))
        elif is_number and _is_filled(box.axes, width):
            legs.append(_leg(movers.filling_mover(width), box, width))
        elif is_number and _has_squares(box.axes, width):
            legs.extend(_by_squares(box, width))
        else:
            legs.extend(_by_pattern(box, width) or _by_long_loops(box, width))
    return legs


@procedure
def _blocks(box: Box, width: int) -> list[Box]:
    """Reorder a copy that reads each line of the source on several passes, to bring them close."""
    axes, along, span = box.axes, len(box.axes) - 1, width * box.axes[-1][0]
    while along > 0 and span < CACHE_LINE:
        along -= 1
        span *= axes[along][0]
    step = abs(axes[along][2])
    across, closest = -1, min(step, CACHE_LINE)
    for n in range(along):
        if 0 < abs(axes[n][2]) < closest:
            across, closest = n, abs(axes[n][2])
    if across < 0:
        return [box]
    strips = []
    for strip in _cut(box, along, max(_BLOCK_BYTES // step, _BLOCK_LINES)):
        outer = strip.axes[:across] + strip.axes[across + 1 : along + 1]
        strips.append(_with_axes(strip, outer + [strip.axes[across]] + strip.axes[along + 1 :]))
    return strips


def _is_filled(axes: list[Axis], width: int) -> bool:
    size, target, source, _ = axes[-1]
    return target == width and source == 0 and size * width >= _RUN_BYTES


def _has_squares(axes: list[Axis], width: int) -> bool:
    if len(axes) < 2:
        return False
    down, along = axes[-2], axes[-1]
    is_turned = down[2] == along[1] == width and along[2] != 0  # rather than repeated
    return is_turned and min(down[0], along[0]) >= movers.square_side(width)


@deferred
def _by_squares(box: Box, width: int) -> list[Leg]:
    side, mover, legs = movers.square_side(width), movers.square_mover(width), []
    target_line, source_line = box.axes[-2][1], box.axes[-1][2]
    for strip in _cut(box, len(box.axes) - 1, side, True):
        for block in _cut(strip, len(box.axes) - 2, side, True):
            squares = _with_axes(block, block.axes[:-3] + [block.axes[-2]])
            legs.append(_leg(mover, squares, side * side * width, target_line, source_line))
    return legs


def _is_cramped(axes: list[Axis]) -> bool:
    """Whether a plain mover would be called for a few items at a time."""
    return count_elements(axes[-2:]) <= 2 * _SHORT_LOOP


@procedure
def _by_pattern(box: Box, width: int) -> list[Leg]:
    axes, lanes = box.axes, patterns.shuffle_width()
    legs: list[Leg] = []
    if width * (1 if _is_cramped(axes) else 2) > lanes:  # only then do wide items gain
        return legs
    # A period is the axes that fit whole and some of the next, in whole vectors if possible.
    worthwhile = count_elements(axes) * width // _LEAST_PERIODS
    room, cut = min(max(worthwhile, PERIOD_BYTES // 4), PERIOD_BYTES), len(axes) - 1
    while cut > 0 and axes[cut][0] * axes[cut][1] <= room:
        cut -= 1
    most, whole_vectors = room // axes[cut][1], lanes // math.gcd(lanes, axes[cut][1])
    for part in _cut(box, cut, most // whole_vectors * whole_vectors or most or 1):
        shuffled = _periodic(part, cut + 1, width)
        if not (shuffled or legs):
            break
        legs.extend(shuffled or _by_long_loops(part, width))
    return legs


@procedure
def _periodic(box: Box, outer_rank: int, width: int) -> list[Leg]:
    """The leg that shuffles the inner axes, if that beats moving their items."""
    if count_elements(box.axes) < _FEW_ITEMS // 4:
        return []
    outer, period = merge_axes(box.axes[:outer_rank]), merge_axes(box.axes[outer_rank:])
    pattern, lanes = find_pattern(tuple(period), width), patterns.shuffle_width()
    loaded = pattern.windows * pattern.vectors * lanes
    moves = 2 + loaded / min(lanes, 32) + pattern.vectors / 2  # a window costs at least an item
    if not patterns.masks_bytes() and (pattern.width % lanes or pattern.short_source):
        moves += 8  # for part of a vector, byte by byte
    is_dear = _is_cramped(period) or (width != power_of_two_in(width) and patterns.masks_bytes())
    if not pattern.windows or moves >= count_elements(period) * (2 if is_dear else 1):
        return []
    fresh = min(abs(outer[-1][2]), loaded)  # bytes of the source that each period adds
    lead = ceil_div(_LEAD_BYTES, fresh) if count_elements(outer) * fresh > _CACHED_BYTES else 0
    mover = movers.pattern_mover(pattern.windows, pattern.has_gaps)
    return [_leg(mover, _with_axes(box, outer), pattern.width, 0, 0, kept(pattern), lead)]


@procedure
def _by_long_loops(box: Box, width: int) -> list[Leg]:
    """Item by item, with a short innermost axis moved outside a stretch of a longer one."""
    axes = merge_axes(box.axes)
    longer = [n for n in range(len(axes)) if axes[n][0] >= 4 * axes[-1][0]]
    if axes[-1][0] >= _SHORT_LOOP or not longer:
        return [_plainly(box, width)]
    n, legs = longer[-1], []
    reach = max(abs(axes[n][1]), abs(axes[n][2]))
    length = min(max(_BLOCK_BYTES // reach, _SHORT_LOOP), _LONG_LOOP)
    for part in _cut(_with_axes(box, axes), n, length):
        turned = part.axes[: n + 1] + part.axes[n + 2 :] + [part.axes[n + 1]]
        legs.append(_plainly(_with_axes(part, turned), width))
    return legs


def _plainly(box: Box, width: int) -> Leg:
    if width >= _RUN_BYTES:
        return _leg(movers.run_mover(), _with_axes(box, box.axes + [(width, 1, 1, 0)]), 1)
    lead = 1 if count_elements(box.axes) * max(width, _SHORT_LOOP) > _CACHED_BYTES else 0
    return _leg(movers.item_mover(power_of_two_in(width)), box, width, 0, 0, NULL, lead)


@procedure
def _leg(
    mover: movers.Mover,
    box: Box,
    width: int,
    target_line: int = 0,
    source_line: int = 0,
    pattern: Kept[Pattern] = NULL,
    lead: int = 0,
) -> Leg:
    outer = merge_axes(box.axes)
    columns, target_step, source_step, _ = outer.pop()
    if not outer:
        outer.append((1, 0, 0, 0))
    loop = movers.Loop(
        mover=mover,
        outer=grid_of(outer),
        target_row=outer[-1][1],
        source_row=outer[-1][2],
        columns=columns,
        target_step=target_step,
        source_step=source_step,
        width=width,
        target_line=target_line,
        source_line=source_line,
        pattern=pattern,
        lead=lead,
    )
    rows, is_run = loop.outer.points, width == target_step == source_step
    work = rows * (columns * width * _BYTE_NS + (1 if is_run else columns) * _ITEM_NS)
    return Leg(kept(loop), box.target_at, box.source_at, work)
