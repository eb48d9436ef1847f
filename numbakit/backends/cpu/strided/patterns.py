"""Short inner axes as byte shuffles: pixel channels, stepped or reversed runs, repeated scalars.

A *period* is a few inner axes, about a kilobyte of the target. Each vector of it is picked from a
few *windows* of the source by a table. The tables are data, so new shapes compile nothing.
"""

from typing import NamedTuple

from numba import types

from numbakit.backends.cpu import threads
from numbakit.backends.cpu.grids import Grid, grid_of
from numbakit.backends.cpu.memory import aligned_bytes
from numbakit.compiler.frame import Kept
from numbakit.compiler.jit import helper, routine
from numbakit.compiler.pointer import Bytes, Ints, keep_rolled, stack
from numbakit.compiler.target import byte_shuffle
from numbakit.compiler.vector import load
from numbakit.core.marks import bulky_planner, remembered
from numbakit.indexmath import AXIS_FIELDS, ceil_div
from numbakit.plans.axes import Axis, count_elements

PERIOD_BYTES = 1024
_MOST_BYTES = 2 * PERIOD_BYTES  # that a period may span in the target
_MOST_WINDOWS = 8
_TOP_BIT = 0x80
_UNWANTED, _PICKED = 1 << 62, (1 << 62) + 1  # beyond any offset
_AXIS = types.UniTuple(types.int64, 3)


class Pattern(NamedTuple):
    width: int  # bytes of the target from a period's first to its last
    has_gaps: bool  # whether some of those are to be left alone
    vectors: int
    windows: int  # 0 if the source is too scattered
    starts: Ints  # (windows, vectors): each window's offset in the source
    orders: Bytes  # (windows + 1, vectors, bytes): what to pick, then what to store
    short_source: int  # the bytes that a period reads, if they do not fill a window


class _Period(NamedTuple):
    bytes_at: Grid
    vectors: int
    low: int  # the source's offsets lie in [low, high)
    high: int


class _Call(NamedTuple):
    period: Kept[_Period]
    starts: Ints
    orders: Bytes


@remembered
def shuffle_width() -> int:
    return byte_shuffle().width


@remembered
def masks_bytes() -> bool:
    return byte_shuffle().masks_bytes


@bulky_planner
def find_pattern(period: tuple[Axis, ...], width: int) -> Pattern:
    axes, lanes = list(period) + [(width, 1, 1, 0)], shuffle_width()
    span, low, high = 1, 0, 1
    for size, target, source, _ in axes:
        span += (size - 1) * target
        low, high = low + (size - 1) * min(source, 0), high + (size - 1) * max(source, 0)
    has_gaps, vectors = span > count_elements(axes), ceil_div(min(span, _MOST_BYTES), lanes)
    starts = aligned_bytes(_MOST_WINDOWS * vectors * 8)
    orders, windows = aligned_bytes((_MOST_WINDOWS + 1) * vectors * lanes), 0
    if span <= _MOST_BYTES and (masks_bytes() or not has_gaps):
        tabulate = threads.bind(tabulator(), _Period(grid_of(axes), vectors, low, high))
        windows = tabulate((starts, orders))
    short_source = high - low if high - low < lanes else 0
    return Pattern(span, has_gaps, vectors, windows, starts, orders, short_source)


@helper
def _list_wanted(grid: Grid, wanted: Ints) -> None:
    """For each byte of the target that a period writes, its offset in the source."""
    places, sources = stack(types.int64, _MOST_BYTES), stack(types.int64, _MOST_BYTES)
    places[0], sources[0], count = 0, 0, 1
    for axis in range(grid.rank):
        size, target, source = load(_AXIS, grid.axes + axis * AXIS_FIELDS)
        for n in range(count, count * size):
            keep_rolled()
            places[n], sources[n] = places[n - count] + target, sources[n - count] + source
        count *= size
    for n in range(count):
        keep_rolled()
        wanted[places[n]] = sources[n]


@routine
def tabulator() -> threads.KernelRoutine:
    """Fill in a pattern's tables. Its status is the number of windows."""
    lanes = shuffle_width()

    def tabulate(call: _Call, part: int, parts: int) -> int:
        period, wanted = call.period, stack(types.int64, _MOST_BYTES)
        plane, left, windows = period.vectors * lanes, period.bytes_at.points, 0
        for n in range(plane):
            wanted[n] = _UNWANTED
        _list_wanted(period.bytes_at, wanted)
        while left:
            if windows == _MOST_WINDOWS:
                return 0
            for vector in range(period.vectors):
                own, start = wanted + vector * lanes, period.high - lanes
                for n in range(lanes):
                    start = own[n] if own[n] < start else start
                start = call.starts[windows * period.vectors + vector] = max(start, period.low)
                order = call.orders + (windows * plane + vector * lanes)
                for n in range(lanes):
                    is_picked = own[n] - start < lanes
                    order[n] = own[n] - start if is_picked else _TOP_BIT
                    own[n], left = _PICKED if is_picked else own[n], left - is_picked
            windows += 1
        for n in range(plane):
            call.orders[windows * plane + n] = _TOP_BIT if wanted[n] == _PICKED else 0
        return windows

    return tabulate
