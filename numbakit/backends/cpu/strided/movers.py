"""The inner loops of a strided copy.

A mover takes `rows` x `columns` items from a source to a target. What an item is depends on the
mover: a byte, a few bytes, a square to transpose, or a period of a pattern. It also gets the
addresses of the call's arrays, from the source's on.
"""

from collections.abc import Callable
from typing import NamedTuple

import numba
import numpy as np
from numba import types

from numbakit.backends.cpu.grids import Grid
from numbakit.backends.cpu.strided.patterns import Pattern
from numbakit.compiler.frame import Kept
from numbakit.compiler.jit import routine
from numbakit.compiler.pointer import (
    CACHE_LINE,
    Bytes,
    Ints,
    address_of,
    copy_items,
    keep_rolled,
    prefetch,
    prefetch_far,
    stack,
)
from numbakit.compiler.target import byte_shuffle, needs_led_stores, vector_unit
from numbakit.compiler.vector import (
    Vector,
    filled,
    load,
    load_each,
    load_interleaved,
    pick_bytes,
    store,
    store_each,
    store_flagged,
    transpose,
    zeros,
)
from numbakit.core.marks import remembered

_LONG_RUN = 8 << 10  # from where C's memcpy need not read the lines that it overwrites
_STORE_LEAD = 16 * CACHE_LINE  # a store that misses would hold up all later ones

Mover = Callable[["Loop", Bytes, Bytes, int, int, Ints], None]


class Loop(NamedTuple):
    """A mover and the axes that it runs over: outer ones that end with the rows, then columns."""

    mover: Mover
    outer: Grid
    target_row: int
    source_row: int
    columns: int
    target_step: int
    source_step: int
    width: int  # of an item in the target
    target_line: int  # for squares, the stride between their rows in each array
    source_line: int
    pattern: Kept[Pattern]
    lead: int  # 0 if the arrays are cached; for a pattern, periods between a prefetch and its use


@routine
def item_mover(unit: int) -> Mover:
    """Items of `unit` bytes, or of fewer than twice that in two moves that overlap."""
    word = Vector(types.uint8, unit)

    def move(loop: Loop, target: Bytes, source: Bytes, rows: int, columns: int, _: Ints) -> None:
        last, target_step, source_step = loop.width - unit, loop.target_step, loop.source_step
        target_lead, is_far = 2 * loop.target_row, loop.lead > 0
        source_lead = loop.source_row * (1 if loop.source_row >= CACHE_LINE else 32)
        while rows:
            to, of, n = target, source, columns
            while n:
                keep_rolled()
                if is_far:
                    prefetch(to + target_lead)
                    prefetch(of + source_lead)
                store(to, load(word, of))
                if last:
                    store(to + last, load(word, of + last))
                to, of, n = to + target_step, of + source_step, n - 1
            target, source, rows = target + loop.target_row, source + loop.source_row, rows - 1

    return move


@routine
def joining_mover(unit: int, count: int) -> Mover:
    """As `item_mover`, from `count` arrays at once, whose items lie side by side in the target."""
    word, addresses = Vector(types.uint8, unit), types.UniTuple(types.int64, count)
    lanes = 16 // unit  # items from each array that are shuffled at once, where they leave no gaps
    several = Vector(types.Integer.from_bitwidth(8 * min(unit, 8)), max(lanes, 1) * count)

    def move(
        loop: Loop, target: Bytes, source: Bytes, rows: int, columns: int, arrays: Ints
    ) -> None:
        last, sources = loop.width - unit, load(addresses, arrays)
        is_dense = not last and loop.source_step == unit and loop.target_step == count * unit
        while rows:
            to, of, n = target, source + -sources[0], columns
            while lanes > 1 and is_dense and n >= lanes:
                prefetch(to + _STORE_LEAD)
                store(to, load_interleaved(several, of, sources))
                to, of, n = to + lanes * count * unit, of + lanes * unit, n - lanes
            while n:
                keep_rolled()
                if loop.target_step > 4 * CACHE_LINE:  # too far apart for the hardware to follow
                    for line in range(0, count * loop.width, CACHE_LINE):
                        keep_rolled()
                        prefetch_far(to + (count * loop.width + CACHE_LINE + line))
                    next_block = of + columns * loop.source_step
                    prefetch_far(next_block + sources[n % count])
                    prefetch_far(next_block + sources[(n + count // 2) % count])
                prefetch(to + _STORE_LEAD)
                for k in range(count):
                    if last:
                        store(to + (k * loop.width + last), load(word, of + (sources[k] + last)))
                    store(to + k * (loop.width if last else unit), load(word, of + sources[k]))
                to, of, n = to + loop.target_step, of + loop.source_step, n - 1
            target, source, rows = target + loop.target_row, source + loop.source_row, rows - 1

    return move


@routine
def run_mover() -> Mover:
    """Rows that are contiguous in both arrays. An item is a byte."""
    line, leads_stores = Vector(types.uint8, CACHE_LINE), needs_led_stores()

    def move(loop: Loop, target: Bytes, source: Bytes, rows: int, columns: int, _: Ints) -> None:
        last = columns - CACHE_LINE
        while rows:
            if last < 0 or columns >= _LONG_RUN:  # the first: the end of a row that blocks share
                copy_items(target, source, columns)
            else:
                # Stores between the first and the last fill whole cache lines.
                store(target, load(line, source))
                at = CACHE_LINE - (address_of(target) & (CACHE_LINE - 1))
                while at < last:
                    if leads_stores:
                        prefetch(target + (at + loop.target_row))
                    store(target + at, load(line, source + at))
                    at += CACHE_LINE
                store(target + last, load(line, source + last))
            target, source, rows = target + loop.target_row, source + loop.source_row, rows - 1

    return move


@routine
def filling_mover(width: int) -> Mover:
    """Long rows that repeat one item."""
    item = numba.from_dtype(np.dtype(f"u{width}"))
    line = Vector(item, CACHE_LINE // width)

    def move(loop: Loop, target: Bytes, source: Bytes, rows: int, columns: int, _: Ints) -> None:
        last = columns * width - CACHE_LINE
        while rows:
            value = load(item, source)
            for at in range(0, last, CACHE_LINE):
                store(target + at, filled(line, value))
            if last >= 0:
                store(target + last, filled(line, value))
            for n in range(columns if last < 0 else 0):  # the end of a row that blocks share
                store(target + n * width, value)
            target, source, rows = target + loop.target_row, source + loop.source_row, rows - 1

    return move


@remembered
def square_side(width: int) -> int:
    return min(vector_unit().register_bytes // width, vector_unit().registers // 2)


@routine
def square_mover(width: int) -> Mover:
    """Squares of elements of `width` bytes, transposed in the registers."""
    side = square_side(width)
    square = Vector(numba.from_dtype(np.dtype(f"u{width}")), side).times(side)

    def move(loop: Loop, target: Bytes, source: Bytes, rows: int, columns: int, _: Ints) -> None:
        while rows:
            to, of, n = target, source, columns
            while n:
                for line in range(side):
                    prefetch(of + (line * loop.source_line + 2 * CACHE_LINE))
                    prefetch(to + (line * loop.target_line + 2 * CACHE_LINE))
                values = transpose(load_each(square, of, loop.source_line, side))
                store_each(to, loop.target_line, values, side)
                to, of, n = to + loop.target_step, of + loop.source_step, n - 1
            target, source, rows = target + loop.target_row, source + loop.source_row, rows - 1

    return move


@routine
def pattern_mover(windows: int, has_gaps: bool) -> Mover:
    """Periods of a `Pattern`, whose every vector is picked from this many windows."""
    shuffle = byte_shuffle()
    instruction, size = shuffle.intrinsic, shuffle.width
    vector = Vector(types.uint8, size)
    one = vector.times(1)

    def move(loop: Loop, target: Bytes, source: Bytes, rows: int, columns: int, _: Ints) -> None:
        spare, pattern = stack(types.uint8, size), loop.pattern
        vectors, plane = pattern.vectors, pattern.vectors * size
        while rows:
            to, of, n = target, source, columns
            while n:
                base, starts, orders, at = of, pattern.starts, pattern.orders, 0
                if pattern.short_source:  # a whole window would reach outside the array
                    store(spare, load_each(one, of + starts[0], 0, pattern.short_source)[0])
                    base = spare + -starts[0]
                ahead = of + loop.lead * loop.source_step
                if n <= loop.lead:
                    ahead = source + (loop.source_row + (loop.lead - n) * loop.source_step)
                while at < loop.width:
                    value = zeros(vector)
                    for window in range(windows):
                        start = starts[window * vectors]
                        order = load(vector, orders + window * plane)
                        if loop.lead and window * size % CACHE_LINE == 0:
                            prefetch_far(ahead + start)
                        value = pick_bytes(instruction, load(vector, base + start), order, value)
                    prefetch(to + (at + 2 * loop.target_step))
                    if has_gaps:
                        store_flagged(to + at, value, load(vector, orders + windows * plane))
                    else:
                        store_each(to + at, 0, (value,), loop.width - at)
                    starts, orders, at = starts + 1, orders + size, at + size
                to, of, n = to + loop.target_step, of + loop.source_step, n - 1
            target, source, rows = target + loop.target_row, source + loop.source_row, rows - 1

    return move
