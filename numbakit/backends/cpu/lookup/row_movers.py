"""The inner loops of the lookups: what happens to each row that a lookup finds."""

from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from numba import types

from numbakit.backends.cpu.lookup.jobs import GROUP, ROOM, STRIP, Mover, Pass
from numbakit.compiler.jit import helper, routine
from numbakit.compiler.pointer import (
    CACHE_LINE,
    Bytes,
    address_of,
    keep_rolled,
    pointer_to,
    prefetch,
    prefetch_far,
    zero_items,
)
from numbakit.compiler.target import needs_led_stores
from numbakit.compiler.vector import Vector, convert, extreme, filled, load, resized, scaled, store
from numbakit.core.dtypes import neutral
from numbakit.indexmath import MAX, NOWHERE, SET, SUM

# Which way a mover folds, whether it first multiplies by the lookup's weight, and whether it adds
# float32 to float64, as `long_sums` has it.
INTO_ROWS, INTO_TABLE, WEIGHTED, WIDENED = 0, 1, 2, 4
_STREAM_LEAD, _STORE_LEAD = 32 * CACHE_LINE, 16 * CACHE_LINE
_NO_ROW_BELOW = NOWHERE // 2
# Where speculative store bypass is off, as on many cloud hosts, a load waits for the addresses of
# all earlier stores. Reading the offsets of narrow rows in groups breaks that chain.
_OFFSETS = types.UniTuple(types.int64, GROUP)


@helper
def _begin(work: Pass, group: int, may_repeat: bool) -> None:
    """Pad the offsets with rows that are harmless to move, and ask for the first rows."""
    table_at, rows_at, length = work.table_at, work.rows_at, work.length
    ahead, head = work.ahead, work.head
    last_offset, last_row = table_at[length - 1], rows_at[length - 1]
    table, n = work.table + work.base, 0
    while n < ahead + group:
        keep_rolled()
        table_at[length + n] = last_offset if may_repeat or n >= group - 1 else NOWHERE
        rows_at[length + n], row, at = last_row, table + table_at[n], 0
        while head and n < ahead and at < head + CACHE_LINE - 1:
            keep_rolled()
            prefetch_far(row + (at if at < head else head - 1))
            at += CACHE_LINE
        n += 1


@helper
def _prefetch_next(row: Bytes, next_row: Bytes, lead: int, width: int) -> None:
    prefetch_far(row + lead if lead < width else next_row + (lead - width))


@helper
def folded(total: Any, value: Any, fold: int) -> Any:
    """Its callers' constants leave one branch."""
    return total + value if fold == SUM else extreme(total, value, fold == MAX)


@helper
def fold_item(kind: Any, fold: int, way: int, found: Bytes, row: Bytes, weight: Any) -> None:
    target, source = (found, row) if way & INTO_TABLE else (row, found)
    value = scaled(load(kind, source), weight) if way & WEIGHTED else load(kind, source)
    store(target, value if fold == SET else folded(load(kind, target), value, fold))


@routine
def narrow_mover(dtype: np.dtype, unit: int, has_rest: bool, fold: int, way: int) -> Mover:
    """Rows of `unit` bytes, or to copy fewer than twice that in two moves that overlap."""
    word = Vector(numba.from_dtype(dtype), unit // dtype.itemsize)
    gathers = fold == SET and way == INTO_ROWS

    def move(work: Pass) -> None:
        _begin(work, GROUP, fold != SUM)
        table, next_table = work.table + work.base, work.table + work.next_base
        rows, base, head = work.rows, work.base, work.head
        width, n = work.width if has_rest else unit, 0
        while n < work.length:
            keep_rolled()
            in_table, in_rows = load(_OFFSETS, work.table_at + n), load(_OFFSETS, work.rows_at + n)
            upcoming, weights = (
                load(_OFFSETS, work.table_at + (n + work.ahead)),
                work.rows_at + ROOM,
            )
            if way & INTO_TABLE:
                prefetch_far(rows + (in_rows[0] + _STREAM_LEAD))
            for k in range(GROUP):
                found, row = table + in_table[k], rows + in_rows[k]
                if head:
                    prefetch_far(next_table + upcoming[k])
                    if has_rest and unit == CACHE_LINE:
                        prefetch_far(next_table + (upcoming[k] + CACHE_LINE))
                    if has_rest or unit > 8:
                        prefetch_far(next_table + (upcoming[k] + head - 1))
                if base + in_table[k] < _NO_ROW_BELOW:
                    if gathers and work.clears:
                        zero_items(row, width)
                else:
                    fold_item(word, fold, way, found, row, weights + (n + k))
                    if has_rest:
                        fold_item(
                            word, fold, way, found + (width - unit), row + (width - unit), row
                        )
            n += GROUP

    return move


@routine
def wide_mover(dtype: np.dtype, fold: int, way: int) -> Mover:
    """Rows of any length to fold, or of at least a cache line to copy."""
    size, element = dtype.itemsize, numba.from_dtype(dtype)
    number, few, line = (Vector(element, each // size) for each in (size, 16, CACHE_LINE))
    copies, reads_rows = fold == SET, bool(way & INTO_TABLE)
    gathers = copies and not reads_rows
    leads_stores = gathers and needs_led_stores()

    def move(work: Pass) -> None:
        _begin(work, 1, True)
        table, next_table, base = work.table + work.base, work.table + work.next_base, work.base
        rows, table_at, rows_at, ahead = work.rows, work.table_at, work.rows_at, work.ahead
        width, head, last = work.width, work.head, work.width - CACHE_LINE
        for n in range(work.length):
            keep_rolled()
            found, row, at = table + table_at[n], rows + rows_at[n], 0
            next_found, next_row = next_table + table_at[n + ahead], rows + rows_at[n + ahead]
            weight = rows_at + (ROOM + n)
            if base + table_at[n] < _NO_ROW_BELOW:
                if gathers and work.clears:
                    zero_items(row, width)
                continue
            if leads_stores:  # those between the first and the last fill whole cache lines
                if head:
                    prefetch_far(next_found)
                store(row, load(line, found))
                at = -address_of(row) & (CACHE_LINE - 1)
            while at <= last - copies:
                keep_rolled()
                if head:
                    _prefetch_next(found, next_found, at + head, width)
                    if reads_rows:
                        _prefetch_next(row, next_row, at + head, width)
                if leads_stores:
                    prefetch(row + (at + _STORE_LEAD))
                fold_item(line, fold, way, found + at, row + at, weight)
                at += CACHE_LINE
            if head:
                prefetch_far(next_found + (at if at < head else 0))
                prefetch_far(next_found + (head - 1))
                if reads_rows:
                    prefetch_far(next_row + (head - 1))
            if copies:
                fold_item(line, fold, way, found + last, row + last, weight)
                continue
            while at + 16 <= width:
                keep_rolled()
                fold_item(few, fold, way, found + at, row + at, weight)
                at += 16
            while at < width:
                keep_rolled()
                fold_item(number, fold, way, found + at, row + at, weight)
                at += size

    return move


def widening_adder(lanes: int) -> Callable[..., None]:
    """`fold_item` for a `WIDENED` way."""
    singles, doubles = Vector(types.float32, lanes), Vector(types.float64, lanes)

    def add_widened(kind: Any, fold: int, way: int, found: Bytes, row: Bytes, weight: Any) -> None:
        target, source = (found, row) if way & INTO_TABLE else (row, found)
        value = scaled(load(singles, source), weight) if way & WEIGHTED else load(singles, source)
        store(target, load(doubles, target) + convert(doubles, value))

    return helper(add_widened)


@routine
def widening_mover(way: int) -> Mover:
    """Rows of any length. The offsets of bags' rows are those of the float64s already."""
    add_many, add_one = widening_adder(8), widening_adder(1)
    table_scale, rows_scale = (2, 1) if way & INTO_TABLE else (1, 2)

    def move(work: Pass) -> None:
        _begin(work, 1, True)
        table = work.table + (table_scale - 1) * work.in_table
        rows, base = work.rows + (rows_scale - 1) * work.in_rows, work.base
        for n in range(work.length):
            if base + work.table_at[n] < _NO_ROW_BELOW:
                continue
            found, row = table + table_scale * (base + work.table_at[n]), rows + work.rows_at[n]
            upcoming = table + table_scale * (work.next_base + work.table_at[n + work.ahead])
            weight, at = work.rows_at + (ROOM + n), 0
            while at < work.width:
                keep_rolled()
                in_table, in_row = found + table_scale * at, row + rows_scale * at
                if at < work.head:
                    prefetch_far(upcoming + table_scale * at)
                if at + 32 <= work.width:
                    add_many(0, SUM, way, in_table, in_row, weight)
                    at += 32
                else:
                    add_one(0, SUM, way, in_table, in_row, weight)
                    at += 4

    return move


def bag_vectors(dtype: np.dtype, size: int, fold: int) -> tuple[Vector, Vector, Any]:
    """The kinds of `size` bytes of a bag in memory and in registers, and a lane's first value."""
    element, lanes = numba.from_dtype(dtype), size // dtype.itemsize
    blank = dtype.type(0) if fold == SUM else neutral(dtype, fold)[0]
    # LLVM would carry any other number of lanes round a loop one by one.
    return Vector(element, lanes), Vector(element, 1 << (lanes - 1).bit_length()), blank


def _strip_folder(dtype: np.dtype, size: int, fold: int, way: int) -> Callable[..., int]:
    """Folds `size` bytes of the bag that begins at lookup `first`. Gives where the next begins."""
    stored, held, blank = bag_vectors(dtype, size, fold)

    def fold_strip(work: Pass, first: int, at: int) -> int:
        table, next_table = work.table + (work.base + at), work.table + (work.next_base + at)
        table_at, rows_at, own, n = work.table_at, work.rows_at, work.rows_at[first], first
        row, total = work.rows + (own + at), filled(held, blank)
        if own == work.begun:
            total = resized(held, load(stored, row))
        while rows_at[n] == own:
            keep_rolled()
            if work.head:
                upcoming = next_table + table_at[n + work.ahead]
                for line in range(0, size, CACHE_LINE):
                    prefetch_far(upcoming + line)
                if size > 8:
                    prefetch_far(upcoming + (size - 1))
            if work.base + table_at[n] >= _NO_ROW_BELOW:
                value = resized(held, load(stored, table + table_at[n]))
                total = folded(total, scaled(value, rows_at + (ROOM + n)) if way else value, fold)
            n += 1
        store(row, resized(stored, total))
        return n

    return helper(fold_strip)


@routine
def bag_mover(dtype: np.dtype, rest: int, fold: int, way: int) -> Mover:
    """Folds each bag in registers, by whole strips and then the `rest` of a row."""
    fold_strip, fold_rest = (_strip_folder(dtype, size, fold, way) for size in (STRIP, rest))

    def move(work: Pass) -> None:
        _begin(work, 1, True)
        work.rows_at[work.length], first = NOWHERE, 0
        while first < work.length:
            at = last = 0
            while at + STRIP <= work.width:
                last = fold_strip(work, first, at)
                at += STRIP
            first = fold_rest(work, first, at) if at < work.width else last

    return move


@routine
def best_finder(dtype: np.dtype, fold: int) -> Mover:
    """In each column of a bag's int64 row, keeps which item of a contiguous table is the best yet.

    It is negative before the first. A NaN beats any number, and of equals the first stays.
    """
    element, size = numba.from_dtype(dtype), dtype.itemsize

    def move(work: Pass) -> None:
        items = pointer_to(element, work.table)
        for n in range(work.length):
            if work.table_at[n] >= 0:
                best = pointer_to(types.int64, work.rows + work.rows_at[n])
                first = work.table_at[n] // size
                for column in range(work.width // size):
                    own, held = first + column, best[column]
                    value, rival = items[own], items[own if held < 0 else held]
                    stays = value <= rival if fold == MAX else value >= rival
                    best[column] = held if (held >= 0) & (stays | (rival != rival)) else own

    return move


@routine
def offset_writer() -> Mover:
    """Writes, as an int64, where each row lies in the table. It reads no table."""

    def move(work: Pass) -> None:
        for n in range(work.length):
            store(work.rows + work.rows_at[n], work.base + work.table_at[n])

    return move
