"""The inner loops of gather and scatter-add: what happens to each row that a lookup finds.

A mover handles `count` rows of `width` bytes: row n lies at `table + base + table_at[n]` and at
`rows + rows_at[n]`. Meanwhile it prefetches the first `head` bytes of row `n + ahead`, counted from
`next_base` in the table. A row longer than `head` also prefetches that far ahead within itself.
"""

from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from numba import types

from numbakit.cpu.indexed.walker import GROUP, MISSING
from numbakit.cpu.jit import Routine, helper, routine
from numbakit.cpu.llvm.pointer import CACHE_LINE, Bytes, Ints, keep_rolled, prefetch_far, zero_items
from numbakit.cpu.llvm.vector import Vector, load, store

_STREAM_LEAD = 32 * CACHE_LINE
_BYTE = np.dtype(np.uint8)


def copier(width: int) -> Routine:
    """The mover that copies rows out of the table, with one or two moves if they are narrow."""
    unit = min(1 << max(width.bit_length() - 1, 0), CACHE_LINE)
    return mover(_BYTE, unit, "once" if width <= unit else "twice" if width < 2 * unit else "loop")


def adder(dtype: np.dtype, width: int) -> Routine:
    """The mover that adds rows into the table."""
    return mover(dtype, dtype.itemsize, "add_once" if width == dtype.itemsize else "add_loop")


def offset_writer() -> Routine:
    """The mover that writes, as an int64, where each row lies in the table. It reads no table."""
    return mover(_BYTE, 8, "offset")


@helper
def _prefetch_row(row: Bytes, head: int) -> None:
    at = 0
    while head and at < head + CACHE_LINE - 1:
        keep_rolled()
        prefetch_far(row + (at if at < head else head - 1))
        at += CACHE_LINE


@helper
def _add_run(kind: Any, size: int, target: Bytes, source: Bytes, at: int, width: int) -> int:
    """Add from byte `at` on, as long as whole vectors of `size` bytes fit."""
    while at + size <= width:
        keep_rolled()
        store(target + at, load(kind, target + at) + load(kind, source + at))
        at += size
    return at


@helper
def _prefetch_next(row: Bytes, next_row: Bytes, lead: int, width: int) -> None:
    prefetch_far(row + lead if lead < width else next_row + (lead - width))


@routine
def mover(dtype: np.dtype, unit: int, action: str) -> Callable[..., None]:
    element = numba.from_dtype(dtype)
    word, narrow, line = (
        Vector(element, size // dtype.itemsize) for size in (unit, 16, CACHE_LINE)
    )
    adds, loops = action.startswith("add"), action.endswith("loop")
    copies_twice, writes_offset = action == "twice", action == "offset"
    # Where speculative store bypass is off, as on many cloud hosts, a load waits for the addresses
    # of all earlier stores. Reading the offsets in groups breaks that chain.
    group = 1 if loops else GROUP
    offsets = types.UniTuple(types.int64, group)

    def move(
        count: int,
        width: int,
        table: Bytes,
        base: int,
        table_at: Ints,
        rows: Bytes,
        rows_at: Ints,
        next_base: int,
        ahead: int,
        head: int,
    ) -> None:
        n = 0
        while n < ahead + group:  # padding that is harmless to move
            keep_rolled()
            table_at[count + n] = MISSING if adds and n < group - 1 else table_at[count - 1]
            rows_at[count + n] = rows_at[count - 1]
            _prefetch_row(table + (base + table_at[n]), head if n < ahead else 0)
            n += 1
        n = 0
        while n < count:
            keep_rolled()
            in_table, in_rows = load(offsets, table_at + n), load(offsets, rows_at + n)
            upcoming = load(offsets, table_at + (n + ahead))
            if adds and not loops:
                prefetch_far(rows + (in_rows[0] + _STREAM_LEAD))
            for k in range(group):
                offset, row = base + in_table[k], rows + in_rows[k]
                found, next_found = table + offset, table + (next_base + upcoming[k])
                if head and not loops:
                    prefetch_far(next_found)
                    if copies_twice and unit == CACHE_LINE:
                        prefetch_far(next_found + CACHE_LINE)
                    if copies_twice or unit > 8:
                        prefetch_far(next_found + (head - 1))
                if writes_offset:
                    store(row, offset)
                elif offset < MISSING // 2:
                    if not adds:
                        zero_items(row, width if loops or copies_twice else unit)
                elif loops:
                    at, last, next_row = 0, width - CACHE_LINE, rows + rows_at[n + ahead]
                    while at < last + adds:
                        keep_rolled()
                        if head:
                            _prefetch_next(found, next_found, at + head, width)
                            if adds:
                                _prefetch_next(row, next_row, at + head, width)
                        if adds:
                            store(found + at, load(line, found + at) + load(line, row + at))
                        else:
                            store(row + at, load(line, found + at))
                        at += CACHE_LINE
                    if head:
                        prefetch_far(next_found + (at if at < head else 0))
                        prefetch_far(next_found + (head - 1))
                        if adds:
                            prefetch_far(next_row + (head - 1))
                    if adds:
                        at = _add_run(narrow, 16, found, row, at, width)
                        _add_run(word, unit, found, row, at, width)
                    else:
                        store(row + last, load(line, found + last))
                elif adds:
                    store(found, load(word, found) + load(word, row))
                else:
                    store(row, load(word, found))
                    if copies_twice:
                        store(row + (width - unit), load(word, found + (width - unit)))
            n += group

    return move
