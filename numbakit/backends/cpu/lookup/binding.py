"""Binding a `LookupPlan` to routines. The kernels take the table, the indices and the rows."""

import numpy as np

from numbakit.backends.cpu import threads
from numbakit.backends.cpu.grids import grid_of
from numbakit.backends.cpu.lookup import items, jobs, row_movers, walker
from numbakit.backends.cpu.lookup.jobs import Job, Mover, Route, Taker
from numbakit.compiler.frame import NULL
from numbakit.compiler.pointer import CACHE_LINE
from numbakit.compiler.target import needs_led_stores
from numbakit.core.dtypes import addend_dtype, addend_size, is_swapped
from numbakit.core.host import Kernel
from numbakit.core.marks import planner, procedure, remembered
from numbakit.core.scalars import Shape
from numbakit.indexmath import power_of_two_in
from numbakit.plans.lookups import LookupPlan, Pairing, Strides, plan_check, plan_lookups

_NEAR_NS, _FAR_NS = (1.5, 0.04), (16.0, 0.1)  # of a row, and of each of its bytes
_FAR_BYTES = 4 << 20  # rows of a larger table miss the caches
_CACHED_BYTES = 1 << 20  # a table this small is not worth prefetching
_ROW_HEAD = 64 * CACHE_LINE  # the farthest that a prefetch runs ahead within a row
_WIDE_SHARE = 1024  # bytes of one row that are worth a thread
_TAKEN_BYTES = 16 << 20  # a larger one needs it even for a taker's items
_CACHED_WIDE_BYTES = _TAKEN_BYTES if needs_led_stores() else _CACHED_BYTES
_MANY_ITEMS, _WIDEST_ITEM = 256, 16  # fewer do not repay compiling one
_BYTE = np.dtype(np.uint8)


def _route(plan: LookupPlan, workers: int, adds: bool, copies: int) -> Route:
    table_step, rows_step = abs(plan.sweep_axes[-1][1]), abs(plan.sweep_axes[-1][2])
    few_lookups = plan.lookups < jobs.SHORT_LOOP
    close_sweep = table_step < abs(plan.stride) and plan.sweeps >= jobs.SHORT_LOOP
    is_outer = table_step > abs(plan.stride) and rows_step > abs(plan.lookup_axes[-1][2])

    # Share out whichever of these keeps the threads off each other's cache lines.
    if copies > 1:
        split = jobs.BY_LOOKUPS
    elif plan.sweeps >= 4 * workers and (few_lookups or is_outer or rows_step >= 4 * CACHE_LINE):
        split = jobs.BY_SWEEP
    elif plan.width >= _WIDE_SHARE * workers and (adds or plan.lookups < 4 * workers):
        split = jobs.BY_BYTES
    else:
        split = jobs.BY_TABLE_ROWS if adds else jobs.BY_LOOKUPS

    is_wide_copy = plan.width >= 2 * CACHE_LINE and not adds
    near = _CACHED_WIDE_BYTES if is_wide_copy else _CACHED_BYTES
    is_cached = plan.size * abs(plan.stride) <= near and plan.sweeps == 1
    is_streamed = few_lookups and table_step <= CACHE_LINE and plan.sweeps > 1
    if is_cached or is_streamed:
        return Route(split, few_lookups or close_sweep, jobs.BLOCK // 4, 0, 0)
    head = min(plan.width // (workers if split == jobs.BY_BYTES else 1), _ROW_HEAD)
    ahead = jobs.LINES_AHEAD // (1 + head // CACHE_LINE) + 1
    return Route(split, few_lookups or close_sweep, jobs.BLOCK, ahead, head)


@procedure
def _bind(
    plan: LookupPlan,
    index_dtype: np.dtype,
    mover: Mover,
    taker: Taker = NULL,
    adds: bool = False,
    copies: int = 1,
    copy_bytes: int = 0,
    blank: int = 0,
) -> Kernel:
    row, byte = _FAR_NS if plan.size * abs(plan.stride) > _FAR_BYTES else _NEAR_NS
    workers = threads.most_workers(plan.lookups * plan.sweeps * (row + plan.width * byte))
    route = _route(plan, workers, adds, copies)
    if taker and route.split == jobs.BY_TABLE_ROWS:  # sifting lookups takes longer than adding them
        workers = 1
    shares_rows = workers > 1 and route.split == jobs.BY_TABLE_ROWS
    job = Job(
        lookups=grid_of(plan.lookup_axes),
        sweep=grid_of(plan.sweep_axes),
        width=plan.width,
        size=plan.size,
        stride=plan.stride,
        mode=plan.mode,
        route=route,
        reader=walker.reader(index_dtype),
        mover=mover,
        taker=taker,
        owner_filter=walker.owner_filter() if shares_rows else NULL,
        copy_bytes=copy_bytes,
        blank=blank,
    )
    return threads.bind(walker.walker(), job, workers, copies if copies > 1 else 0)


@procedure
def _takes_items(plan: LookupPlan, index_dtype: np.dtype) -> bool:
    if plan.lookups * plan.sweeps < _MANY_ITEMS or is_swapped(index_dtype):
        return False
    _, table_step, rows_step, index_step = plan.lookup_axes[0]
    is_run = len(plan.lookup_axes) == 1 and index_step == index_dtype.itemsize and not table_step
    is_dense = plan.width == plan.stride and (plan.sweeps == 1 or abs(rows_step) <= plan.width)
    is_small = plan.width <= _WIDEST_ITEM and plan.size * plan.width <= _TAKEN_BYTES
    return is_run and is_dense and is_small


@planner
def checker(pairs: Pairing, in_indices: Shape, index_dtype: np.dtype) -> Kernel:
    plan = plan_check(pairs, in_indices)
    taker = items.item_checker(index_dtype) if _takes_items(plan, index_dtype) else NULL
    return _bind(plan, index_dtype, NULL, taker)


@planner
def copier(pairs: Pairing, strides: Strides, itemsize: int, index_dtype: np.dtype) -> Kernel:
    plan = plan_lookups(pairs, strides, itemsize)
    if not plan.sweeps:  # nothing moves, but the indices are still checked
        return checker(pairs, strides[2], index_dtype)
    taker = _item_copier(plan.width, index_dtype) if _takes_items(plan, index_dtype) else NULL
    return _bind(plan, index_dtype, _row_copier(min(plan.width, 2 * CACHE_LINE)), taker)


@planner
def adder(
    pairs: Pairing,
    strides: Strides,
    dtype: np.dtype,
    index_dtype: np.dtype,
    copies: int,
    copy_bytes: int,
) -> Kernel:
    """Several `copies` of the table follow each other, and share the lookups out."""
    plan = plan_lookups(pairs, strides, dtype.itemsize)
    if not plan.sweeps:
        return checker(pairs, strides[2], index_dtype)
    mover = _row_adder(dtype, plan.width == addend_size(dtype))
    taker = _item_adder(dtype, plan.width, index_dtype) if _takes_items(plan, index_dtype) else NULL
    return _bind(plan, index_dtype, mover, taker, True, copies, copy_bytes, _negative_zeros(dtype))


def offset_writer(pairs: Pairing, strides: Strides, index_dtype: np.dtype) -> Kernel:
    """It writes where in the table each lookup leads, or NOWHERE."""
    return _bind(plan_lookups(pairs, strides, 8), index_dtype, row_movers.offset_writer())


@remembered
def _item_copier(width: int, index_dtype: np.dtype) -> Taker:
    return items.item_taker(_BYTE, width, index_dtype, False)


@remembered
def _item_adder(dtype: np.dtype, width: int, index_dtype: np.dtype) -> Taker:
    return items.item_taker(addend_dtype(dtype), width, index_dtype, True)


@remembered
def _row_adder(dtype: np.dtype, is_narrow: bool) -> Mover:
    addend = addend_dtype(dtype)
    if is_narrow:
        return row_movers.narrow_mover(addend, addend.itemsize, row_movers.ADD)
    return row_movers.wide_mover(addend, True)


@remembered
def _row_copier(width: int) -> Mover:
    if width >= 2 * CACHE_LINE:
        return row_movers.wide_mover(_BYTE, False)
    unit = power_of_two_in(width)
    action = row_movers.COPY if width == unit else row_movers.COPY_TWICE
    return row_movers.narrow_mover(_BYTE, unit, action)


@remembered
def _negative_zeros(dtype: np.dtype) -> int:
    """A word of addends that change no bit."""
    return int((-np.zeros(8, addend_dtype(dtype))).view(np.int64)[0])
