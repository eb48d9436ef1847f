"""The kernel that walks a `LookupPlan`, for every kind of lookup.

A *reader* turns a block of indices into checked byte offsets, and a *mover* copies or folds the
rows at those offsets. So the readers grow with the index dtypes and the movers with the row
widths, and no code is compiled per pair. Only the checked offsets are ever used: indices that
another thread changes cannot lead outside an array.
"""

import numba
import numpy as np
from numba import types

from numbakit import indexmath
from numbakit.backends.cpu import threads
from numbakit.backends.cpu.grids import count_to, next_run, point_at, steps_of
from numbakit.backends.cpu.lookup import jobs
from numbakit.backends.cpu.lookup.jobs import ROOM, Call, OwnerFilter, Pass, Reader
from numbakit.compiler.frame import frame_of
from numbakit.compiler.jit import helper, routine
from numbakit.compiler.pointer import (
    CACHE_LINE,
    Ints,
    address_of,
    keep_rolled,
    pointer_to,
    prefetch_far,
    stack,
    swap_bytes,
)
from numbakit.compiler.vector import load
from numbakit.indexmath import ALL_GOOD, FILL, NO_ROW, NOWHERE, bag_at, row_offset, share

_SAMPLES = 64
_MOST_AXES = 64  # as in NumPy


@routine
def reader(dtype: np.dtype) -> Reader:
    """Fill in the offsets of `count` lookups, and give a status."""
    kind, itemsize = numba.from_dtype(dtype.newbyteorder("=")), dtype.itemsize
    is_swapped = not dtype.isnative
    resolve = indexmath.resolve_unsigned if kind == types.uint64 else indexmath.resolve_index

    def read(call: Call, first: int, count: int, table_at: Ints, rows_at: Ints) -> int:
        job, n = call.job, 0
        table_step, rows_step, index_step = steps_of(job.lookups)
        run, in_table, in_rows, in_indices = point_at(job.lookups, first)
        counters = stack(types.int64, _MOST_AXES)
        if run < count:
            count_to(job.lookups, first, counters)
        while n < count:
            if n:
                point = next_run(job.lookups, counters, in_table, in_rows, in_indices)
                run, in_table, in_rows, in_indices = point
            stop = n + run if n + run < count else count
            if index_step == itemsize and stop - n >= jobs.SHORT_LOOP and not is_swapped:
                # The usual case, with no branch so that it vectorises: every index is in [0, size).
                outside, indices = 0, pointer_to(kind, call.indices + in_indices)
                for i in range(stop - n):
                    row = types.int64(indices[i])
                    outside |= row | (job.size - 1 - row)
                    table_at[n + i] = in_table + i * table_step + row * job.stride
                    rows_at[n + i] = in_rows + i * rows_step
                for line in range(0, (stop - n) * itemsize, CACHE_LINE):  # for the next block
                    keep_rolled()
                    prefetch_far(pointer_to(types.uint8, indices + (stop - n)) + line)
                if outside >= 0:
                    in_table += (stop - n) * table_step
                    in_rows += (stop - n) * rows_step
                    in_indices += (stop - n) * index_step
                    n = stop
            while n < stop:
                stored = load(kind, call.indices + in_indices)
                if is_swapped:
                    stored = swap_bytes(stored)
                row = resolve(types.int64(stored), job.size, job.mode)
                if row == NO_ROW and job.mode != FILL:
                    return first + n
                table_at[n], rows_at[n] = row_offset(in_table, row, job.size, job.stride), in_rows
                in_table += table_step
                in_rows += rows_step
                in_indices += index_step
                n += 1
        return ALL_GOOD

    return read


@routine
def owner_filter() -> OwnerFilter:
    """Keep the lookups in the rows that one of several threads owns, so sums keep their order.

    The bounds come from a sample of the lookups, which balances skewed indices too. They are found
    on a call with no lookups, which gives the range of all lookups in their place.
    """

    def keep(
        call: Call, owner: int, owners: int, bounds: Ints, count: int, table_at: Ints, rows_at: Ints
    ) -> int:
        if count == 0:
            sample, first, last = stack(types.int64, _SAMPLES), bounds[0], bounds[1]
            for n in range(_SAMPLES):
                table_at[0] = 0
                position = first + n * ((last - first) // _SAMPLES)
                call.job.reader(call, position, 1, table_at, rows_at)
                at = n
                while at > 0 and sample[at - 1] > table_at[0]:
                    sample[at] = sample[at - 1]
                    at -= 1
                sample[at] = table_at[0]
            bounds[0] = sample[owner * _SAMPLES // owners] if owner > 0 else NOWHERE
            bounds[1] = sample[(owner + 1) * _SAMPLES // owners] if owner + 1 < owners else -NOWHERE
        low, high, owned = bounds[0], bounds[1], 0
        for n in range(count):
            offset = table_at[n]
            table_at[owned], rows_at[owned] = offset, rows_at[n]
            if call.job.bags.number >= 0:
                rows_at[ROOM + owned] = rows_at[ROOM + n]
            owned += (low <= offset) & (offset < high)
        return owned

    return keep


@helper
def _cut(call: Call, part: int, parts: int) -> tuple[int, int]:
    """The bag and the lookup at which a part begins. Only a long bag is ever cut."""
    bounds, bags = call.bounds, call.job.bags.number
    position = bounds[0] + share(bounds[bags] - bounds[0], 1, part, parts)[0]
    bag = bag_at(bounds, bags, position)
    is_cut = call.job.bags.has_spares and bag < bags and bounds[bag + 1] - bounds[bag] > jobs.BLOCK
    return bag, position if is_cut else bounds[bag]


@routine
def walker(has_bags: int) -> threads.KernelRoutine:
    """Without the code for bags, a first gather compiles sooner."""
    room = 2 * ROOM

    def walk(call: Call, part: int, parts: int) -> int:
        job, route = call.job, call.job.route
        table_step, rows_step, _ = steps_of(job.sweep)
        first, last, point, last_point = 0, call.bounds[0], 0, job.sweep.points
        byte, last_byte, table = 0, job.width, call.table + part * job.copies.bytes
        lookups = stack(types.int64, room), stack(types.int64, room)
        sweep = stack(types.int64, ROOM), stack(types.int64, ROOM)
        bounds = stack(types.int64, 2)
        owns_rows = parts > 1 and route.split == jobs.BY_TABLE_ROWS
        spared = 0  # the lookups before this go to the part's spare row
        if has_bags:
            first, last = call.bounds[0], call.bounds[job.bags.number]
        if owns_rows and first < last:
            bounds[0], bounds[1] = first, last
            job.owner_filter(call, part, parts, bounds, 0, *lookups)
        elif has_bags and parts > 1 and route.split == jobs.BY_BAGS:
            (bag, first), (_, last) = _cut(call, part, parts), _cut(call, part + 1, parts)
            spared = call.bounds[bag + 1] if call.bounds[bag] < first < last else 0
            if job.bags.has_spares:
                call.shared[part] = bag if spared else NO_ROW
        elif parts > 1 and route.split == jobs.BY_LOOKUPS:
            first, last = share(last, 1, part, parts)
        elif parts > 1 and route.split == jobs.BY_SWEEP:
            point, last_point = share(last_point, 1, part, parts)
        elif parts > 1:
            byte, last_byte = share(last_byte, jobs.STRIP, part, parts)
        for word in range(job.copies.bytes // 8):
            pointer_to(types.int64, table)[word] = job.copies.blank
        spare = call.spares + part * job.bags.row_bytes
        if job.taker and not owns_rows:
            first = job.taker(call, spare if has_bags else table, first, last, point, last_point)

        while point < last_point and first < last:
            points = run = in_table = in_rows = 0
            while points < jobs.BLOCK and point < last_point:
                if run == 0:
                    run, in_table, in_rows, _ = point_at(job.sweep, point)
                sweep[0][points], sweep[1][points] = in_table, in_rows
                in_table, in_rows = in_table + table_step, in_rows + rows_step
                points, point, run = points + 1, point + 1, run - 1
            block, latest = first, NOWHERE
            while block < last:
                count = route.block if block + route.block < last else last - block
                status = job.reader(call, block, count, *lookups)
                if status != ALL_GOOD:
                    return status
                if has_bags:
                    for n in range(count if block + count < spared else spared - block):
                        lookups[1][n] = address_of(spare) - address_of(call.rows)
                block, begun, latest = block + count, latest, lookups[1][count - 1]
                if owns_rows:
                    count = job.owner_filter(call, part, parts, bounds, count, *lookups)
                outer, outers, inner, inners = sweep, points, lookups, count
                if route.sweeps_inside:
                    outer, outers, inner, inners = lookups, count, sweep, points
                n = 0
                while n < outers and inners > 0 and job.mover:
                    # Narrow rows are fetched a whole pass early, others a few rows early.
                    is_early = n + 1 < outers and route.head <= CACHE_LINE
                    rows = Pass(
                        length=inners,
                        width=last_byte - byte,
                        table=table + byte,
                        base=outer[0][n],
                        table_at=inner[0],
                        rows=call.rows + (byte + outer[1][n]),
                        rows_at=inner[1],
                        next_base=outer[0][n + is_early],
                        ahead=0 if is_early else route.ahead,
                        head=route.head,
                        clears=job.clears,
                        begun=begun,
                        in_table=byte,
                        in_rows=byte + outer[1][n],
                    )
                    job.mover(frame_of(rows))
                    n += 1
        return ALL_GOOD

    return walk
