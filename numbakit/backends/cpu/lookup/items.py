"""Lookups of single items in one pass, where the walker's offsets would cost more than the items.

At each of some points of the sweep, a taker goes on from lookup `first` for as long as the indices
lie in [0, size). It says where it has stopped, and the rest are for the walker.
The indices, and the table's items, are contiguous.
"""

import numba
import numpy as np
from numba import types

from numbakit.backends.cpu.grids import point_at, steps_of
from numbakit.backends.cpu.lookup.jobs import GROUP, Call, Taker
from numbakit.backends.cpu.lookup.row_movers import WIDENED, fold_item, widening_adder
from numbakit.compiler.jit import routine
from numbakit.compiler.pointer import (
    CACHE_LINE,
    Bytes,
    keep_rolled,
    pointer_to,
    prefetch,
    prefetch_far,
)
from numbakit.compiler.vector import Vector, load

_LEAD = 256  # lookups between a prefetch and its use
_POINTS = 128  # whose items stay in the cache for another pass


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


@routine
def item_taker(dtype: np.dtype, size: int, index_dtype: np.dtype, fold: int, way: int) -> Taker:
    """Fold items of `size` bytes, one way or the other."""
    kind = numba.from_dtype(index_dtype)
    item = Vector(numba.from_dtype(dtype), size // dtype.itemsize)
    group = types.UniTuple(kind, GROUP)
    scale, fold_one = (2, widening_adder(item.lanes)) if way & WIDENED else (1, fold_item)
    stride = scale * size

    def take(call: Call, table: Bytes, first: int, last: int, point: int, last_point: int) -> int:
        job, indices = call.job, pointer_to(kind, call.indices)
        limit, step = types.uint64(job.size), steps_of(job.lookups)[1]
        table_step, rows_step, _ = steps_of(job.sweep)
        table_step *= scale
        # Random reads would keep the hardware from fetching the next point's items. Each group
        # asks for a share of their bytes, since asking for all at once would stall.
        fetched = job.size * stride * GROUP // (last - first + 1) + 1
        if last_point - point < 2 or fetched > GROUP * CACHE_LINE:
            fetched = 0
        while point < last_point:
            run, in_table, in_rows, _ = point_at(job.sweep, point)
            run = run if run < _POINTS else _POINTS
            run = run if run < last_point - point else last_point - point
            items, rows = table + scale * in_table, call.rows + in_rows
            for p in range(run if last - first >= GROUP else 0):
                own, row, n = items + p * table_step, rows + (p * rows_step + first * step), first
                ahead = own + table_step
                while n + GROUP <= last:
                    for at in range(0, fetched, CACHE_LINE):
                        keep_rolled()
                        prefetch_far(ahead + at)
                    ahead += fetched
                    prefetch(indices + (n + _LEAD))
                    prefetch(row + _LEAD * step)
                    chosen, is_outside = load(group, indices + n), False
                    for k in range(GROUP):
                        is_outside |= types.uint64(types.int64(chosen[k])) >= limit
                    if is_outside:
                        last = n
                        break
                    for k in range(GROUP):
                        found = own + types.int64(chosen[k]) * stride
                        fold_one(item, fold, way, found, row + k * step, row)
                    row, n = row + GROUP * step, n + GROUP
            # The last few run along the points instead.
            for n in range(last - (last - first) % GROUP, last):
                index = types.int64(indices[n])
                if types.uint64(index) >= limit:
                    last = n
                    break
                found, row = items + index * stride, rows + n * step
                for p in range(run):
                    fold_one(item, fold, way, found + p * table_step, row + p * rows_step, row)
            point += run
        return last

    return take
