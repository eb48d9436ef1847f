"""The kernel that walks a `LookupPlan`, for gather and scatter-add alike.

A *reader* turns a block of indices into checked byte offsets, and a *mover* copies or adds the
rows at those offsets. So the readers grow with the index dtypes and the movers with the row
widths, and no code is compiled per pair. Only the checked offsets are ever used: indices that
another thread changes cannot lead outside an array.
"""

import sys
from collections.abc import Callable
from typing import NamedTuple

import numba
import numpy as np
from numba import types

from numbakit.cpu.jit import routine
from numbakit.cpu.llvm.frame import call
from numbakit.cpu.llvm.pointer import (
    CACHE_LINE,
    Bytes,
    Ints,
    keep_rolled,
    pointer_to,
    prefetch_far,
    stack,
    swap_bytes,
)
from numbakit.cpu.llvm.vector import load
from numbakit.cpu.threads import DONE
from numbakit.indexmath import FILL, NO_ROW, WRAP, inner_strides, locate, resolve_index, share
from numbakit.ops.lookups import LookupPlan

BLOCK = 1024  # lookups, or sweep points, whose offsets are held at once
GROUP = 8  # narrow rows that a mover takes at once
# In place of a table offset where mode "fill" finds no row. Adding a real offset leaves it far out.
MISSING = -(1 << 62)

LINES_AHEAD = 96  # cache lines requested before they are needed
SHORT_LOOP = 8
_SAMPLES = 64

BY_LOOKUPS, BY_SWEEP, BY_BYTES, BY_TABLE_ROWS = range(4)


class Route(NamedTuple):
    """How to go through a plan."""

    split: int  # what the threads share out
    sweeps_inside: bool  # whether movers run along the sweep, not along the lookups
    block: int  # lookups read at once
    ahead: int  # rows between a prefetch and its use
    head: int  # bytes of each row to prefetch


class Job(NamedTuple):
    plan: LookupPlan
    route: Route
    reader: int
    indices: Bytes
    mover: int = 0  # none: only check the indices
    table: Bytes = 0
    rows: Bytes = 0
    owner_filter: int = 0  # given if threads own rows of the table
    copy_stride: int = 0  # given if each part has a table of its own, this far apart


@routine
def reader(dtype: np.dtype) -> Callable[..., int]:
    """Fill in the offsets of `count` lookups. Returns the position of a bad index, or DONE."""
    kind = numba.from_dtype(dtype.newbyteorder("="))
    itemsize = dtype.itemsize
    is_swapped, may_pass_int64 = not dtype.isnative, kind == types.uint64

    def read(job: Job, first: int, count: int, table_at: Ints, rows_at: Ints) -> int:
        plan = job.plan
        table_step, rows_step, index_step = inner_strides(plan.lookup_axes, plan.lookup_rank)
        n = 0
        while n < count:
            run, in_table, in_rows, in_indices = locate(
                plan.lookup_axes, plan.lookup_rank, first + n
            )
            stop = n + run if n + run < count else count
            if index_step == itemsize and stop - n >= SHORT_LOOP and not is_swapped:
                # The usual case, with no branch so that it vectorises: every index is in [0, size).
                outside, indices = 0, pointer_to(kind, job.indices + in_indices)
                for i in range(stop - n):
                    row = types.int64(indices[i])
                    outside |= row | (plan.size - 1 - row)
                    table_at[n + i] = in_table + i * table_step + row * plan.stride
                    rows_at[n + i] = in_rows + i * rows_step
                for line in range(0, (stop - n) * itemsize, CACHE_LINE):  # for the next block
                    keep_rolled()
                    prefetch_far(pointer_to(types.uint8, indices + (stop - n)) + line)
                if outside >= 0:
                    n = stop
            while n < stop:
                stored = load(kind, job.indices + in_indices)
                if is_swapped:
                    stored = swap_bytes(stored)
                row = types.int64(stored)
                if types.uint64(row) >= types.uint64(plan.size):
                    if may_pass_int64 and row < 0:
                        wraps = plan.mode == WRAP and plan.size > 0
                        row = types.int64(stored % kind(plan.size)) if wraps else sys.maxsize
                    row = resolve_index(row, plan.size, plan.mode)
                    if row == NO_ROW and plan.mode != FILL:
                        return first + n
                table_at[n] = MISSING if row == NO_ROW else in_table + row * plan.stride
                rows_at[n] = in_rows
                in_table += table_step
                in_rows += rows_step
                in_indices += index_step
                n += 1
        return DONE

    return read


@routine
def owner_filter() -> Callable[..., int]:
    """Keep the lookups in the rows that one of several threads owns, so sums keep their order.

    The bounds come from a sample of the lookups, which balances skewed indices too. They are found
    on a call with no lookups.
    """

    def keep(
        job: Job, owner: int, owners: int, bounds: Ints, count: int, table_at: Ints, rows_at: Ints
    ) -> int:
        if count == 0:
            sample = stack(types.int64, _SAMPLES)
            for n in range(_SAMPLES):
                bounds[0] = 0
                call(job.reader, job, n * (job.plan.lookups // _SAMPLES), 1, bounds, bounds + 1)
                at = n
                while at > 0 and sample[at - 1] > bounds[0]:
                    sample[at] = sample[at - 1]
                    at -= 1
                sample[at] = bounds[0]
            bounds[0] = sample[owner * _SAMPLES // owners] if owner > 0 else MISSING
            bounds[1] = sample[(owner + 1) * _SAMPLES // owners] if owner + 1 < owners else -MISSING
        low, high, kept = bounds[0], bounds[1], 0
        for n in range(count):
            offset = table_at[n]
            table_at[kept], rows_at[kept] = offset, rows_at[n]
            kept += (low <= offset) & (offset < high)
        return kept

    return keep


@routine
def walker() -> Callable[..., int]:
    room = BLOCK + LINES_AHEAD + 2 * GROUP  # movers pad the offsets, to prefetch past the last

    def walk(job: Job, part: int, parts: int) -> int:
        plan, route = job.plan, job.route
        table_step, rows_step, _ = inner_strides(plan.sweep_axes, plan.sweep_rank)
        first, last, point, last_point = 0, plan.lookups, 0, plan.sweeps
        byte, last_byte, table = 0, plan.width, job.table + part * job.copy_stride
        lookups = stack(types.int64, room), stack(types.int64, room)
        sweep = stack(types.int64, room), stack(types.int64, room)
        bounds, owns_rows = stack(types.int64, 2), False
        if route.split == BY_LOOKUPS:
            first, last = share(last, 1, part, parts)
        elif route.split == BY_SWEEP:
            point, last_point = share(last_point, 1, part, parts)
        elif route.split == BY_BYTES:
            byte, last_byte = share(last_byte, CACHE_LINE, part, parts)
        elif parts > 1:
            call(job.owner_filter, job, part, parts, bounds, 0, *lookups)
            owns_rows = True

        while point < last_point:
            points = run = in_table = in_rows = 0
            while points < BLOCK and point < last_point:
                if run == 0:
                    run, in_table, in_rows, _ = locate(plan.sweep_axes, plan.sweep_rank, point)
                sweep[0][points], sweep[1][points] = in_table, in_rows
                in_table, in_rows = in_table + table_step, in_rows + rows_step
                points, point, run = points + 1, point + 1, run - 1
            block = first
            while block < last:
                count = route.block if block + route.block < last else last - block
                status = call(job.reader, job, block, count, *lookups)
                if status != DONE:
                    return status
                block += count
                if owns_rows:
                    count = call(job.owner_filter, job, part, parts, bounds, count, *lookups)
                outer, outers, inner, inners = sweep, points, lookups, count
                if route.sweeps_inside:
                    outer, outers, inner, inners = lookups, count, sweep, points
                n = 0
                while n < outers and inners > 0 and job.mover != 0:
                    # Narrow rows are fetched a whole pass early, others a few rows early.
                    is_early = n + 1 < outers and route.head <= CACHE_LINE
                    call(
                        job.mover, inners, last_byte - byte,
                        table + byte, outer[0][n], inner[0],
                        job.rows + (byte + outer[1][n]), inner[1],
                        outer[0][n + is_early], 0 if is_early else route.ahead, route.head,
                    )  # fmt: skip
                    n += 1
        return DONE

    return walk
