"""The inner loops of gather and scatter-add: what happens to each row that a lookup finds.

A mover handles `count` rows of `width` bytes: row n lies at `table + base + table_at[n]` and at
`rows + rows_at[n]`. Meanwhile it prefetches row `n + ahead`, counted from `next_base` in the table:
its first `table_head` bytes there, and `rows_head` bytes in the rows.
"""

from collections.abc import Callable
from typing import Any

import numba
import numpy as np

from numbakit.cpu.jit import Routine, helper, routine
from numbakit.cpu.llvm.pointer import CACHE_LINE, Bytes, Ints, copy_items, prefetch, zero_items
from numbakit.cpu.llvm.vector import Vector, load, store
from numbakit.cpu.lookups import MISSING
from numbakit.cpu.target import lanes

_MEMCPY_WIDTH = 2048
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
    while at < head:
        prefetch(row + at)
        at += CACHE_LINE
    if head:
        prefetch(row + (head - 1))


@helper
def _add_run(kind: Any, size: int, target: Bytes, source: Bytes, at: int, width: int) -> int:
    """Add from byte `at` on, as long as whole vectors of `size` bytes fit."""
    while at + size <= width:
        store(target + at, load(kind, target + at) + load(kind, source + at))
        at += size
    return at


@routine
def mover(dtype: np.dtype, unit: int, action: str) -> Callable[..., None]:
    element = numba.from_dtype(dtype)
    word = Vector(element, unit // dtype.itemsize)
    wide, narrow = Vector(element, lanes(dtype)), Vector(element, 16 // dtype.itemsize)
    wide_bytes = lanes(dtype) * dtype.itemsize
    copies_once, copies_twice, copies_loop = (action == name for name in ("once", "twice", "loop"))
    adds, adds_loop = action.startswith("add"), action == "add_loop"
    writes_offset = action == "offset"
    is_one_line = not (copies_twice or copies_loop or adds_loop) and unit <= 8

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
        table_head: int,
        rows_head: int,
    ) -> None:
        n = 0
        while n < ahead:
            table_at[count + n], rows_at[count + n] = table_at[count - 1], rows_at[count - 1]
            _prefetch_row(table + (base + table_at[n]), table_head)
            n += 1
        n = 0
        while n < count:
            if is_one_line:
                prefetch(table + (next_base + table_at[n + ahead]))
            else:
                _prefetch_row(table + (next_base + table_at[n + ahead]), table_head)
            if adds:
                _prefetch_row(rows + rows_at[n + ahead], rows_head if adds_loop else 0)
            offset, row = base + table_at[n], rows + rows_at[n]
            found = table + offset
            if writes_offset:
                store(row, offset)
            elif offset < MISSING // 2:
                if not adds:
                    zero_items(row, unit if copies_once else width)
            elif adds_loop:
                at = _add_run(wide, wide_bytes, found, row, 0, width)
                at = _add_run(narrow, 16, found, row, at, width)
                _add_run(word, unit, found, row, at, width)
            elif adds:
                store(found, load(word, found) + load(word, row))
            elif copies_once:
                store(row, load(word, found))
            elif copies_twice:
                store(row, load(word, found))
                store(row + (width - unit), load(word, found + (width - unit)))
            else:
                _copy_wide(word, row, found, width)
            n += 1

    return move


@helper
def _copy_wide(line: Any, target: Bytes, source: Bytes, width: int) -> None:
    if width >= _MEMCPY_WIDTH:
        copy_items(target, source, width)
        return
    at, last = 0, width - CACHE_LINE
    while at < last:
        store(target + at, load(line, source + at))
        at += CACHE_LINE
    store(target + last, load(line, source + last))
