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

from numbakit.cpu.jit import helper, routine
from numbakit.cpu.llvm.frame import call
from numbakit.cpu.llvm.pointer import CACHE_LINE, Bytes, Ints, pointer_to, stack, swap_bytes
from numbakit.cpu.llvm.vector import load
from numbakit.cpu.threads import DONE
from numbakit.indexmath import FILL, NO_ROW, WRAP, inner_strides, locate, resolve_index, share
from numbakit.ops.lookups import LookupPlan

BLOCK = 1024  # lookups, or sweep points, whose offsets are held at once
# In place of a table offset where mode "fill" finds no row. Adding a real offset leaves it far out.
MISSING = -(1 << 62)

_LINES_AHEAD = 32  # cache lines requested before they are needed
_ROW_HEAD = 8 * CACHE_LINE  # of each row is prefetched; the hardware takes over from there
_CACHED_BYTES = 256 << 10  # a table this small is not worth prefetching
_SHORT_LOOP = 8
_WIDE_SHARE = 1024  # bytes of one row that are worth a thread
_SAMPLES = 64


class Job(NamedTuple):
    plan: LookupPlan
    reader: int
    indices: Bytes
    mover: int = 0  # none: only check the indices
    table: Bytes = 0
    rows: Bytes = 0
    owner_range: int = 0  # given if the mover writes the table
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
            if index_step == itemsize and stop - n >= _SHORT_LOOP and not is_swapped:
                # The usual case, with no branch so that it vectorises: every index is in [0, size).
                outside, indices = 0, pointer_to(kind, job.indices + in_indices)
                for i in range(stop - n):
                    row = types.int64(indices[i])
                    outside |= row | (plan.size - 1 - row)
                    table_at[n + i] = in_table + i * table_step + row * plan.stride
                    rows_at[n + i] = in_rows + i * rows_step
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
def owner_range() -> Callable[..., None]:
    """The range of table offsets that one of several threads writes, so that sums keep their order.

    The bounds come from a sample of the lookups, which balances skewed indices too.
    """

    def find(job: Job, owner: int, owners: int, bounds: Ints) -> None:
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

    return find


@routine
def walker() -> Callable[..., int]:
    room = BLOCK + _LINES_AHEAD + 1  # movers pad the offsets, to prefetch past the last one

    def walk(job: Job, part: int, parts: int) -> int:
        plan = job.plan
        table_step, rows_step, _ = inner_strides(plan.sweep_axes, plan.sweep_rank)
        few_lookups = plan.lookups < _SHORT_LOOP
        close_sweep = abs(table_step) < abs(plan.stride) and plan.sweeps >= _SHORT_LOOP

        # Share out whichever of these keeps the threads off each other's cache lines.
        first, last, point, last_point = 0, plan.lookups, 0, plan.sweeps
        byte, last_byte, table = 0, plan.width, job.table
        bounds, shares_rows = stack(types.int64, 2), False
        if job.copy_stride:
            first, last = share(plan.lookups, 1, part, parts)
            table += part * job.copy_stride
        elif plan.sweeps >= 4 * parts and (few_lookups or abs(rows_step) >= 4 * CACHE_LINE):
            point, last_point = share(plan.sweeps, 1, part, parts)
        elif plan.width >= _WIDE_SHARE * parts and (job.owner_range or plan.lookups < 4 * parts):
            byte, last_byte = share(plan.width, CACHE_LINE, part, parts)
        elif job.owner_range == 0:
            first, last = share(plan.lookups, 1, part, parts)
        elif parts > 1:
            call(job.owner_range, job, part, parts, bounds)
            shares_rows = True

        head = min(last_byte - byte, _ROW_HEAD)
        ahead = _LINES_AHEAD // (1 + head // CACHE_LINE) + 1
        is_cached = plan.size * abs(plan.stride) <= _CACHED_BYTES and plan.sweeps == 1
        lookups = stack(types.int64, room), stack(types.int64, room)
        sweep = stack(types.int64, room), stack(types.int64, room)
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
                count = min(BLOCK, last - block)
                status = call(job.reader, job, block, count, *lookups)
                if status != DONE:
                    return status
                block += count
                if shares_rows:
                    count = _keep_within(bounds[0], bounds[1], *lookups, count)
                outer, outers, inner, inners = sweep, points, lookups, count
                if few_lookups or close_sweep:
                    outer, outers, inner, inners = lookups, count, sweep, points
                n = 0
                while n < outers and inners > 0 and job.mover != 0:
                    # Narrow rows are fetched a whole pass early, others a few rows early.
                    is_early = n + 1 < outers and head <= CACHE_LINE
                    call(
                        job.mover, inners, last_byte - byte,
                        table + byte, outer[0][n], inner[0],
                        job.rows + (byte + outer[1][n]), inner[1],
                        outer[0][n + is_early], 0 if is_early else ahead,
                        0 if is_cached else head, head if shares_rows else 0,
                    )  # fmt: skip
                    n += 1
        return DONE

    return walk


@helper
def _keep_within(low: int, high: int, table_at: Ints, rows_at: Ints, count: int) -> int:
    kept = 0
    for n in range(count):
        offset = table_at[n]
        table_at[kept], rows_at[kept] = offset, rows_at[n]
        kept += (low <= offset) & (offset < high)
    return kept
