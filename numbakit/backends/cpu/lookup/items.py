"""Lookups of single items in one pass, where the walker's offsets would cost more than the items.

At each of some points of the sweep, a taker goes on from lookup `first` for as long as the indices
lie in [0, size). It says where it has stopped, and the rest are for the walker.
The indices, and the table's items, are contiguous.
"""

import numba
import numpy as np
from numba import types

from numbakit.backends.cpu.grids import point_at, steps_of
from numbakit.backends.cpu.lookup.jobs import GROUP, LINES_AHEAD, Call, Taker, array_of, job_of
from numbakit.backends.cpu.lookup.row_movers import (
    WIDENED,
    bag_vectors,
    fold_item,
    folded,
    widening_adder,
)
from numbakit.compiler.jit import routine
from numbakit.compiler.pointer import (
    CACHE_LINE,
    Bytes,
    keep_rolled,
    pointer_to,
    prefetch,
    prefetch_far,
    stack,
)
from numbakit.compiler.vector import Vector, filled, load, resized, scaled, store
from numbakit.indexmath import bag_at

_LEAD = 256  # lookups between a prefetch and its use
_ROW_LEAD = 48  # the same for the rows of a bag
_POINTS = 128  # whose items stay in the cache for another pass


@routine
def item_checker(index_dtype: np.dtype) -> Taker:
    """It moves nothing, and takes all or none, with no branch so that it vectorises."""
    kind = numba.from_dtype(index_dtype)

    def check(call: Call, table: Bytes, first: int, last: int, point: int, last_point: int) -> int:
        outside, coordinates = 0, call.job.sources.number
        for c in range(coordinates or 1):
            indices = pointer_to(kind, array_of(call, c))
            size = job_of(call, c).size if coordinates else call.job.size
            for n in range(first, last):
                row = types.int64(indices[n])
                outside |= row | (size - 1 - row)
        return last if outside >= 0 else first

    return check


@routine
def item_taker(
    dtype: np.dtype,
    size: int,
    index_dtype: np.dtype,
    fold: int,
    way: int,
    outer: int,
    is_dense: int,
) -> Taker:
    """Fold items of `size` bytes, one way or the other. `outer` coordinates precede the last.

    If the rows follow each other with no gap, their step is a constant, which frees registers.
    """
    kind = numba.from_dtype(index_dtype)
    item = Vector(numba.from_dtype(dtype), size // dtype.itemsize)
    group = types.UniTuple(kind, GROUP)
    scale, fold_one = (2, widening_adder(item.lanes)) if way & WIDENED else (1, fold_item)
    stride = scale * size

    def take(call: Call, table: Bytes, first: int, last: int, point: int, last_point: int) -> int:
        job, indices = call.job, pointer_to(kind, array_of(call, outer))
        limit, step = types.uint64(job.size), size if is_dense else steps_of(job.lookups)[1]
        offsets = stack(types.int64, GROUP)
        if outer:
            limit, last = types.uint64(job_of(call, outer).size), last - (last - first) % GROUP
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
                        offsets[k] = types.int64(chosen[k]) * stride
                    for c in range(outer):
                        axis, more = job_of(call, c), pointer_to(kind, array_of(call, c)) + n
                        prefetch(more + _LEAD)
                        chosen, length = load(group, more), types.uint64(axis.size)
                        for k in range(GROUP):
                            is_outside |= types.uint64(types.int64(chosen[k])) >= length
                            offsets[k] += types.int64(chosen[k]) * scale * axis.stride
                    if is_outside:
                        last = n
                        break
                    for k in range(GROUP):
                        fold_one(item, fold, way, own + offsets[k], row + k * step, row)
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


@routine
def bag_taker(dtype: np.dtype, size: int, index_dtype: np.dtype, fold: int, way: int) -> Taker:
    """Fold bags as `bag_mover` does. It stops at the start of one. Any weights are contiguous."""
    kind, element = numba.from_dtype(index_dtype), numba.from_dtype(dtype)
    stored, held, blank = bag_vectors(dtype, size, fold)
    lead = min(LINES_AHEAD // (size // CACHE_LINE + 1), _ROW_LEAD)

    def take(call: Call, spare: Bytes, first: int, last: int, point: int, last_point: int) -> int:
        job, table, indices = call.job, call.table, pointer_to(kind, call.indices)
        weights, limit = pointer_to(element, array_of(call, 1 if way else 0)), job.size
        bag, n = bag_at(call.bounds, job.bags.number, first), first
        while n < last:
            start, end, total = n, call.bounds[bag + 1], filled(held, blank)
            end = end if end < last else last
            while n < end:
                keep_rolled()
                index = types.int64(indices[n])
                if types.uint64(index) >= types.uint64(limit):
                    return start
                if job.route.head and n + lead < last:
                    upcoming = table + types.int64(indices[n + lead]) * size
                    for line in range(0, size, CACHE_LINE):
                        prefetch_far(upcoming + line)
                    if size > 8:
                        prefetch_far(upcoming + (size - 1))
                value = resized(held, load(stored, table + index * size))
                total = folded(total, scaled(value, weights + n) if way else value, fold)
                n += 1
            if start < end:
                row = spare if start > call.bounds[bag] else call.rows + bag * size
                store(row, resized(stored, total))
            bag += 1
        return last

    return take
