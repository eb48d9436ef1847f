"""Lookups of single items in one pass, where the walker's offsets would cost more than the items.

At each of some points of the sweep, a taker goes on from lookup `first` for as long as the indices
lie in [0, size). It says where it has stopped, and the rest are for the walker.
The indices, and the table's items, are contiguous.
"""

from typing import Any

import numba
import numpy as np
from numba import types

from numbakit.backends.cpu.grids import point_at, steps_of
from numbakit.backends.cpu.lookup.jobs import GROUP, Call, Taker
from numbakit.compiler.jit import helper, routine
from numbakit.compiler.pointer import (
    CACHE_LINE,
    Bytes,
    keep_rolled,
    pointer_to,
    prefetch,
    prefetch_far,
)
from numbakit.compiler.vector import Vector, load, store

_LEAD = 256  # lookups between a prefetch and its use


@routine
def item_checker(index_dtype: np.dtype) -> Taker:
    """It moves nothing, and takes all or none, with no branch so that it vectorises."""
    kind = numba.from_dtype(index_dtype)

    def check(call: Call, table: Bytes, first: int, last: int, point: int, last_point: int) -> int:
        outside, indices, size = 0, pointer_to(kind, call.indices), call.job.size
        for n in range(first, last):
            row = types.int64(indices[n])
            outside |= row | (size - 1 - row)
        return last if outside >= 0 else first

    return check


@helper
def _move(item: Any, adds: bool, found: Bytes, row: Bytes) -> None:
    if adds:
        store(found, load(item, found) + load(item, row))
    else:
        store(row, load(item, found))


@routine
def item_taker(dtype: np.dtype, size: int, index_dtype: np.dtype, adds: bool) -> Taker:
    """Copy items of `size` bytes out of the table, or add them into it."""
    kind = numba.from_dtype(index_dtype)
    item = Vector(numba.from_dtype(dtype), size // dtype.itemsize)

    def take(call: Call, table: Bytes, first: int, last: int, point: int, last_point: int) -> int:
        job, indices = call.job, pointer_to(kind, call.indices)
        limit, step = types.uint64(job.size), steps_of(job.lookups)[1]
        table_step, rows_step, _ = steps_of(job.sweep)
        # Random reads would keep the hardware from fetching the next point's items.
        fetched = (
            job.size * size if CACHE_LINE < job.size * size < (last - first) * CACHE_LINE else 0
        )
        run = in_table = in_rows = 0
        while point < last_point:
            if run == 0:
                run, in_table, in_rows, _ = point_at(job.sweep, point)
            items, row, n = table + in_table, call.rows + (in_rows + first * step), first
            at = 0
            while at < fetched and run > 1:
                keep_rolled()
                prefetch_far(items + (table_step + at))
                at += CACHE_LINE
            while n + GROUP <= last:
                prefetch(indices + (n + _LEAD))
                prefetch(row + _LEAD * step)
                for _ in range(GROUP):
                    index = types.int64(indices[n])
                    if types.uint64(index) >= limit:
                        last = n
                        break
                    _move(item, adds, items + index * size, row)
                    row, n = row + step, n + 1
            while n < last:
                keep_rolled()
                index = types.int64(indices[n])
                if types.uint64(index) >= limit:
                    last = n
                    break
                _move(item, adds, items + index * size, row)
                row, n = row + step, n + 1
            in_table, in_rows = in_table + table_step, in_rows + rows_step
            point, run = point + 1, run - 1
        return last

    return take
