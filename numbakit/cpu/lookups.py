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
from numbakit.cpu.llvm.pointer import CACHE_LINE, Bytes, Ints, stack, swap_bytes
from numbakit.cpu.llvm.vector import load
from numbakit.cpu.threads import DONE
from numbakit.indexmath import FILL, NO_ROW, WRAP, inner_strides, locate, resolve_index, share
from numbakit.ops.lookups import LookupPlan

BLOCK = 1024  # lookups whose offsets are held at once
MISSING = -sys.maxsize  # in place of a table offset, where mode "fill" finds no row

_SWEEP_CHUNK = 256  # sweep points per block of lookups: few enough to stay in cache for the next
_SHORT_LOOP = 8
_WIDE_SHARE = 1024  # bytes of one row that are worth a thread


class Job(NamedTuple):
    plan: LookupPlan
    reader: int
    indices: Bytes
    mover: int = 0  # none: only check the indices
    table: Bytes = 0
    rows: Bytes = 0
    writes_table: bool = False
    copies: int = 1  # of the table, each of which serves its own range of the lookups
    copy_stride: int = 0


@routine
def reader(dtype: np.dtype) -> Callable[..., int]:
    """Fill in the offsets of `count` lookups. Returns the position of a bad index, or DONE."""
    kind = numba.from_dtype(dtype.newbyteorder("="))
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


@helper
def _keep_owned(table_at: Ints, rows_at: Ints, count: int, owner: int, owners: int) -> int:
    """Drop the lookups of rows that other threads write, so that each row's sum keeps its order."""
    kept = 0
    for n in range(count):
        offset = table_at[n]
        table_at[kept], rows_at[kept] = offset, rows_at[n]
        scrambled = (offset // CACHE_LINE * 0x9E3779B1) & 0xFFFFFFFF  # Knuth's multiplicative hash
        kept += (scrambled * owners) >> 32 == owner
    return kept


@routine
def walker() -> Callable[..., int]:
    def walk(job: Job, part: int, parts: int) -> int:
        plan = job.plan
        table_at, rows_at = stack(types.int64, BLOCK), stack(types.int64, BLOCK)
        table_step, rows_step, _ = inner_strides(plan.sweep_axes, plan.sweep_rank)
        few_lookups = plan.lookups < _SHORT_LOOP
        sweep_inside = few_lookups or (
            abs(table_step) < abs(plan.stride) and plan.sweeps >= _SHORT_LOOP
        )
        chunk = _SWEEP_CHUNK * _SHORT_LOOP if few_lookups else _SWEEP_CHUNK

        # Share out whichever of these keeps the threads off each other's cache lines.
        copy, last_copy, sweep_start, sweep_stop = 0, job.copies, 0, plan.sweeps
        byte, last_byte, lookup_parts, owners = 0, plan.width, 1, 1
        if job.mover == 0:
            sweep_stop, lookup_parts = 1, parts
        elif job.copies > 1:
            copy, last_copy = share(job.copies, 1, part, parts)
        elif plan.sweeps >= 4 * parts and (few_lookups or abs(rows_step) >= 4 * CACHE_LINE):
            sweep_start, sweep_stop = share(plan.sweeps, 1, part, parts)
        elif plan.width >= _WIDE_SHARE * parts and (job.writes_table or plan.lookups < 8 * parts):
            byte, last_byte = share(plan.width, CACHE_LINE, part, parts)
        elif job.writes_table:
            owners = parts
        else:
            lookup_parts = parts

        while copy < last_copy:
            piece = copy if lookup_parts == 1 else part
            start, stop = share(plan.lookups, 1, piece, job.copies * lookup_parts)
            table, rows = job.table + (copy * job.copy_stride + byte), job.rows + byte
            for chunk_start in range(sweep_start, sweep_stop, chunk):
                chunk_stop = min(chunk_start + chunk, sweep_stop)
                for first in range(start, stop, BLOCK):
                    count = min(BLOCK, stop - first)
                    status = call(job.reader, job, first, count, table_at, rows_at)
                    if status != DONE:
                        return status
                    if owners > 1:
                        count = _keep_owned(table_at, rows_at, count, part, owners)
                    point = chunk_start
                    while job.mover != 0 and point < chunk_stop:
                        run, in_table, in_rows, _ = locate(plan.sweep_axes, plan.sweep_rank, point)
                        pieces = min(run, chunk_stop - point) if sweep_inside else 1
                        in_table_at = table + in_table, table_at, table_step
                        in_rows_at = rows + in_rows, rows_at, rows_step
                        call(job.mover, *in_table_at, *in_rows_at, count, pieces, last_byte - byte)
                        point += pieces
            copy += 1
        return DONE

    return walk
