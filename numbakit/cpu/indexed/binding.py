"""Binding a `LookupPlan` to the CPU's routines."""

import numpy as np

from numbakit.cpu import threads
from numbakit.cpu.arrays import addend_dtype
from numbakit.cpu.indexed import movers, walker
from numbakit.cpu.indexed.walker import BLOCK, LINES_AHEAD, SHORT_LOOP, Route
from numbakit.cpu.llvm.pointer import CACHE_LINE
from numbakit.indexmath import inner_strides
from numbakit.ops.axes import axis_table
from numbakit.ops.lookups import IndexedKernel, LookupPlan

_NEAR_ROW_NS, _FAR_ROW_NS, _BYTE_NS = 2, 16, 0.1
_FAR_BYTES = 4 << 20  # rows of a larger table miss the caches
_CACHED_BYTES = 1 << 20  # a table this small is not worth prefetching
_ROW_HEAD = 64 * CACHE_LINE  # the farthest that a prefetch runs ahead within a row
_WIDE_SHARE = 1024  # bytes of one row that are worth a thread


def route_for(plan: LookupPlan, workers: int, adds: bool, copies: int) -> Route:
    steps = inner_strides(plan.sweep_axes, plan.sweep_rank)
    table_step, rows_step = abs(int(steps[0])), abs(int(steps[1]))
    few_lookups = plan.lookups < SHORT_LOOP
    close_sweep = table_step < abs(plan.stride) and plan.sweeps >= SHORT_LOOP

    # Share out whichever of these keeps the threads off each other's cache lines.
    if copies > 1:
        split = walker.BY_LOOKUPS
    elif plan.sweeps >= 4 * workers and (few_lookups or rows_step >= 4 * CACHE_LINE):
        split = walker.BY_SWEEP
    elif plan.width >= _WIDE_SHARE * workers and (adds or plan.lookups < 4 * workers):
        split = walker.BY_BYTES
    else:
        split = walker.BY_TABLE_ROWS if adds else walker.BY_LOOKUPS

    is_cached = plan.size * abs(plan.stride) <= _CACHED_BYTES and plan.sweeps == 1
    is_streamed = few_lookups and table_step <= CACHE_LINE and plan.sweeps > 1
    if is_cached or is_streamed:
        return Route(split, few_lookups or close_sweep, BLOCK // 4, 0, 0)
    head = min(plan.width // (workers if split == walker.BY_BYTES else 1), _ROW_HEAD)
    ahead = LINES_AHEAD // (1 + head // CACHE_LINE) + 1
    return Route(split, few_lookups or close_sweep, BLOCK, ahead, head)


def without_rows(plan: LookupPlan) -> LookupPlan:
    """The plan that reads the same indices once, and moves nothing."""
    return LookupPlan(
        plan.lookup_axes, plan.lookup_rank, plan.lookups,
        axis_table([(1, 0, 0, 0)]), 1, 1, 0,
        plan.size, plan.stride, plan.mode,
    )  # fmt: skip


def _bind(
    plan: LookupPlan, index_dtype: np.dtype, mover: int, adds: bool = False, copies: int = 1
) -> IndexedKernel:
    if not (mover and plan.sweeps):  # nothing moves, but the indices are still checked
        plan, mover, adds = without_rows(plan), 0, False
    row = _FAR_ROW_NS if plan.size * abs(plan.stride) > _FAR_BYTES else _NEAR_ROW_NS
    workers = threads.most_workers(plan.lookups * plan.sweeps * (row + plan.width * _BYTE_NS))
    route, read = route_for(plan, workers, adds, copies), walker.reader(index_dtype).address
    owners = walker.owner_filter().address if route.split == walker.BY_TABLE_ROWS else 0
    run = threads.runner(walker.walker(), workers, copies if copies > 1 else 0)

    def kernel(table: np.ndarray, indices: np.ndarray, rows: np.ndarray) -> int | None:
        copy_stride = table.strides[0] if copies > 1 else 0
        # The fields of a `Job`, whose constructor would take a tenth of a small call's time.
        status = run((plan, route, read, indices, mover, table, rows, owners, copy_stride))
        return None if status == threads.DONE else status

    return kernel


def index_check(plan: LookupPlan, dtype: np.dtype, index_dtype: np.dtype) -> IndexedKernel:
    return _bind(plan, index_dtype, 0)


def indexed_copy(plan: LookupPlan, dtype: np.dtype, index_dtype: np.dtype) -> IndexedKernel:
    return _bind(plan, index_dtype, movers.copier(plan.width).address)


def indexed_add(
    plan: LookupPlan, dtype: np.dtype, index_dtype: np.dtype, copies: int
) -> IndexedKernel:
    add = movers.adder(addend_dtype(dtype), plan.width)
    return _bind(plan, index_dtype, add.address, True, copies)


def write_offsets(plan: LookupPlan, indices: np.ndarray, offsets: np.ndarray) -> int | None:
    """Write where in the table each lookup leads, or `MISSING`. No table is read."""
    return _bind(plan, indices.dtype, movers.offset_writer().address)(0, indices, offsets)
