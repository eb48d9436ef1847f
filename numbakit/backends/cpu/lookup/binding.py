"""Binding lookups to routines. A kernel takes the arrays of a `Call`."""

import math
from typing import NamedTuple

import numpy as np

from numbakit.backends.cpu import threads
from numbakit.backends.cpu.grids import grid_of
from numbakit.backends.cpu.lookup import compound, items, jobs, row_movers, walker
from numbakit.backends.cpu.lookup.jobs import (
    Bagging,
    Copies,
    Job,
    Mover,
    OwnerFilter,
    Reader,
    Route,
    Sources,
    Taker,
)
from numbakit.backends.cpu.lookup.row_movers import INTO_ROWS, INTO_TABLE, WEIGHTED, WIDENED
from numbakit.compiler.frame import NULL
from numbakit.compiler.pointer import CACHE_LINE
from numbakit.compiler.target import needs_led_stores
from numbakit.compiler.unboxing import kept
from numbakit.core.dtypes import is_swapped, lane_dtype, neutral_word
from numbakit.core.host import Array, Kernel, one_integer
from numbakit.core.marks import planner, procedure, python_only, remembered
from numbakit.core.scalars import Shape
from numbakit.indexmath import ALL_GOOD, SET, SUM, ceil_div, power_of_two_in
from numbakit.plans.axes import merge_axes
from numbakit.plans.lookups import (
    LookupPlan,
    Pairing,
    plan_check,
    plan_lookups,
    plan_pairing,
    refuse_index,
)

_NEAR_NS, _FAR_NS = (1.5, 0.04), (16.0, 0.1)  # of a row, and of each of its bytes
_FAR_BYTES = 4 << 20  # rows of a larger table miss the caches
_CACHED_BYTES = 1 << 20  # a table this small is not worth prefetching
_ROW_HEAD = 64 * CACHE_LINE  # the farthest that a prefetch runs ahead within a row
_WIDE_SHARE = 1024  # bytes of one row that are worth a thread
_TAKEN_BYTES = 16 << 20  # a larger one needs it even for a taker's items
_POINT_BYTES = 8 << 20  # the same with several coordinates, since fewer reads then overlap
_CACHED_WIDE_BYTES = _TAKEN_BYTES if needs_led_stores() else _CACHED_BYTES
_MANY_ITEMS, MANY_WIDE_ITEMS = 256, 1 << 14  # fewer do not repay compiling one
_NARROW_ITEM = 16  # bytes; a wide one has whole words, up to a cache line
_MOST_SPARES, _MOST_SPARE_BYTES = 64, 4 << 20


class Layout(NamedTuple):
    """A call's strides and dtypes."""

    table: Shape
    rows: Shape
    dtype: np.dtype
    indices: tuple[Shape, ...]  # of each coordinate; with bags, of the indices and any weights
    index_dtypes: tuple[np.dtype, ...]


def layout_of(table: Shape, rows: Shape, dtype: np.dtype, indices: list[Array]) -> Layout:
    strides, dtypes = [each.strides for each in indices], [each.dtype for each in indices]
    return Layout(table, rows, dtype, tuple(strides), tuple(dtypes))


class Task(NamedTuple):
    """What is to become of each row."""

    fold: int
    way: int = INTO_ROWS
    clears: int = 0
    copies: int = 1  # of the table, which follow each other and share the lookups out
    copy_bytes: int = 0
    bags: int = -1
    bag_bytes: int = 0
    spares: int = 0


CHECK, WRITE_OFFSETS, FIND_BEST = -1, -2, 8  # in place of a fold; the last is added to one
_BAGS = -1  # in place of a number of coordinates


def _route(plan: LookupPlan, workers: int, task: Task) -> Route:
    adds, is_bagged = task.way & INTO_TABLE, task.bags >= 0
    table_step, rows_step = abs(plan.sweep_axes[-1][1]), abs(plan.sweep_axes[-1][2])
    few_lookups = plan.lookups < jobs.SHORT_LOOP
    close_sweep = table_step < abs(plan.stride) and plan.sweeps >= jobs.SHORT_LOOP
    is_outer = table_step > abs(plan.stride) and rows_step > abs(plan.lookup_axes[-1][2])

    # Share out whichever of these keeps the threads off each other's cache lines.
    if task.copies > 1:
        split = jobs.BY_LOOKUPS
    elif task.spares or task.fold >= FIND_BEST:
        split = jobs.BY_BAGS
    elif plan.sweeps >= 4 * workers and (few_lookups or is_outer or rows_step >= 4 * CACHE_LINE):
        split = jobs.BY_SWEEP
    elif plan.width >= _WIDE_SHARE * workers and (adds or is_bagged or plan.lookups < 4 * workers):
        split = jobs.BY_BYTES
    else:
        split = jobs.BY_TABLE_ROWS if adds else jobs.BY_BAGS if is_bagged else jobs.BY_LOOKUPS

    is_wide_copy = plan.width >= 2 * CACHE_LINE and not adds and not is_bagged
    near = _CACHED_WIDE_BYTES if is_wide_copy else _CACHED_BYTES
    is_cached = plan.size * abs(plan.stride) <= near and plan.sweeps == 1
    is_streamed = few_lookups and table_step <= CACHE_LINE and plan.sweeps > 1
    sweeps_inside = (few_lookups or close_sweep) and not is_bagged  # weights go with the lookups
    if is_cached or is_streamed:
        return Route(split, sweeps_inside, jobs.BLOCK // 4, 0, 0)
    head = min(plan.width // (workers if split == jobs.BY_BYTES else 1), _ROW_HEAD)
    ahead = jobs.LINES_AHEAD // (1 + head // CACHE_LINE) + 1
    return Route(split, sweeps_inside, jobs.BLOCK, ahead, head)


def _work(plan: LookupPlan) -> float:
    row, byte = _FAR_NS if plan.size * abs(plan.stride) > _FAR_BYTES else _NEAR_NS
    return plan.lookups * plan.sweeps * (row + plan.width * byte)


def spares_for(pairs: Pairing, bag_bytes: int) -> int:
    """Into how many parts to cut bags' lookups, or 0. The bits depend on it, and it on shapes."""
    lookups = 2 * power_of_two_in(math.prod(pairs.index_shape))
    worthwhile = min(lookups * max(bag_bytes, CACHE_LINE) >> 20, lookups // jobs.BLOCK)
    parts = min(worthwhile, _MOST_SPARES, _MOST_SPARE_BYTES // max(bag_bytes, 1))
    return power_of_two_in(parts) if parts > 1 and bag_bytes else 0


@procedure
def _job(
    plan: LookupPlan,
    reader: Reader,
    task: Task,
    route: Route,
    routines: tuple[Mover, Taker, OwnerFilter],
    blank: int,
    sources: list[int],
) -> Job:
    mover, taker, owner_filter = routines
    return Job(
        lookups=grid_of(plan.lookup_axes),
        sweep=grid_of(plan.sweep_axes),
        width=plan.width,
        size=plan.size,
        stride=plan.stride,
        mode=plan.mode,
        route=route,
        reader=reader,
        mover=mover,
        taker=taker,
        owner_filter=owner_filter,
        clears=task.clears > 0,
        copies=Copies(task.copy_bytes, blank),
        sources=Sources(kept(sources) if sources else NULL, len(sources)),
        bags=Bagging(task.bags, task.bag_bytes, task.spares > 0),
    )


@procedure
def _plan(pairs: Pairing, layout: Layout, task: Task, n: int) -> LookupPlan:
    coordinate, own = n if task.bags < 0 else 0, layout.indices[n]
    if task.fold == CHECK:
        return plan_check(pairs, own, coordinate)
    return plan_lookups(pairs, (layout.table, layout.rows, own), layout.dtype.itemsize, coordinate)


@python_only
def _shared_kernel(pairs: Pairing, layout: Layout, task: Task) -> Kernel | None:
    """A call says how many lookups it has. So a flat run takes the job of a rounder number."""
    if pairs.batch or len(pairs.sizes) > 1 or not pairs.index_shape:
        return None
    first, end, strides = pairs.axis, pairs.axis + len(pairs.index_shape), layout.indices
    steps = layout.rows[first:end] or strides[0]  # a check has no rows
    axes = zip(pairs.index_shape, steps, strides[0], strides[-1], strict=True)
    (count, in_rows, *in_indices), *inner = merge_axes(list(axes))
    grain = 1 << max(count.bit_length() - 3, 0)
    shape = (ceil_div(count, grain) * grain,)
    if inner or shape == pairs.index_shape:
        return None
    rows = layout.rows and (*layout.rows[:first], in_rows, *layout.rows[end:])
    flat = layout._replace(rows=rows, indices=tuple(zip(in_indices[: len(strides)])))
    rounded = plan_pairing(pairs.table_shape, shape, pairs.indexing, 0, pairs.mode)
    return kernel_for(rounded, flat, task)


@planner
def kernel_for(pairs: Pairing, layout: Layout, task: Task) -> Kernel:
    shared = _shared_kernel(pairs, layout, task)
    if shared is not None:
        return shared
    plan, index_dtype = _plan(pairs, layout, task, 0), layout.index_dtypes[0]
    if not plan.sweeps:  # nothing moves, but the indices are still checked
        task = Task(CHECK, bags=task.bags)
        plan = _plan(pairs, layout, task, 0)
    reader, sources, idle = walker.reader(index_dtype), [0][:0], Route(0, False, 0, 0, 0)
    last, are_runs = plan, _is_run(plan, index_dtype)
    if len(layout.indices) > 1 or task.bags >= 0:
        for n, dtype in enumerate(layout.index_dtypes):
            own = _plan(pairs, layout, task, n)
            is_weight = n > 0 and task.bags >= 0
            read = _weight_reader(layout.dtype, dtype) if is_weight else walker.reader(dtype)
            sources.append(kept(_job(own, read, task, idle, (NULL, NULL, NULL), 0, sources[:0])))
            wanted = layout.dtype if is_weight else index_dtype
            last, are_runs = own, are_runs and dtype == wanted and _is_run(own, dtype)
            if own.size * abs(own.stride) > plan.size * abs(plan.stride):
                plan = own  # whose reach says how near the rows are
        reader = compound.coordinate_reader() if task.bags < 0 else compound.bag_reader()

    mover = taker = blank = NULL
    if task.fold != CHECK:
        is_into_bags = task.bags >= 0 and not task.way & INTO_TABLE
        width = (
            (plan.width - 1) % jobs.STRIP + 1 if is_into_bags else min(plan.width, 2 * CACHE_LINE)
        )
        mover = _mover(layout.dtype, width, task.fold, task.way)
    if are_runs and _takes_items(last, plan.size * abs(plan.stride), task, len(sources)):
        outer = _BAGS if task.bags >= 0 else len(layout.indices) - 1
        dense = int(plan.lookup_axes[0][2] == plan.width)
        taker = _taker(layout.dtype, plan.width, index_dtype, task.fold, task.way, outer, dense)
    if task.copies > 1 and not task.way & WIDENED:
        blank = neutral_word(layout.dtype, task.fold)
    workers = threads.most_workers(_work(plan) * len(pairs.sizes))
    route = _route(plan, workers, task)
    if taker and route.split == jobs.BY_TABLE_ROWS:  # sifting lookups takes longer than adding them
        workers = 1
    shares_rows = workers > 1 and route.split == jobs.BY_TABLE_ROWS
    routines = mover, taker, walker.owner_filter() if shares_rows else NULL
    job = _job(plan, reader, task, route, routines, blank, sources)
    parts = task.copies if task.copies > 1 else task.spares
    return threads.bind(walker.walker(int(task.bags >= 0)), job, workers, parts)


@planner
def _count(pairs: Pairing) -> Array:
    return one_integer(math.prod(pairs.index_shape))


def run(kernel: Kernel, pairs: Pairing, table: Array, indices: list[Array], rows: Array) -> None:
    """One that has no bags, and so no spare rows."""
    status = kernel([table, rows, _count(pairs), rows, rows] + indices)
    if status != ALL_GOOD:
        refuse_index(pairs, indices[status % len(indices)], status)


def _is_run(plan: LookupPlan, dtype: np.dtype) -> bool:
    _, table_step, _, step = plan.lookup_axes[0]
    is_flat = len(plan.lookup_axes) == 1 and not table_step
    return is_flat and step == dtype.itemsize and not is_swapped(dtype)


@procedure
def _takes_items(plan: LookupPlan, reach: int, task: Task, sources: int) -> bool:
    """The plan is that of the last coordinate."""
    count, width = plan.lookups * plan.sweeps, plan.width
    if count < _MANY_ITEMS or plan.stride != width:
        return False
    if task.bags >= 0:
        is_folded = 0 <= task.fold < FIND_BEST and task.way in (INTO_ROWS, WEIGHTED)
        return is_folded and plan.sweeps == 1 and width <= jobs.STRIP
    may_be_wide = count >= MANY_WIDE_ITEMS and reach <= _FAR_BYTES and width % 4 == 0
    if width > (CACHE_LINE if may_be_wide else _NARROW_ITEM):
        return False
    is_dense = plan.sweeps == 1 or abs(plan.lookup_axes[0][2]) <= plan.width
    return is_dense and task.fold >= CHECK and reach <= (_POINT_BYTES if sources else _TAKEN_BYTES)


@remembered
def _weight_reader(dtype: np.dtype, weight_dtype: np.dtype) -> Reader:
    return compound.weight_reader(lane_dtype(dtype, SUM), weight_dtype)


@remembered
def _taker(
    dtype: np.dtype, width: int, indices: np.dtype, fold: int, way: int, outer: int, dense: int
) -> Taker:
    if fold == CHECK:
        return items.item_checker(indices)
    variant = lane_dtype(dtype, fold), width, indices, fold, way
    return items.bag_taker(*variant) if outer == _BAGS else items.item_taker(*variant, outer, dense)


@remembered
def _mover(dtype: np.dtype, width: int, fold: int, way: int) -> Mover:
    if fold == WRITE_OFFSETS:
        return row_movers.offset_writer()
    if way & WIDENED:
        return row_movers.widening_mover(way)
    if fold >= FIND_BEST:
        return row_movers.best_finder(lane_dtype(dtype, fold - FIND_BEST), fold - FIND_BEST)
    lane, unit = lane_dtype(dtype, fold), power_of_two_in(width)
    if fold != SET and not way & INTO_TABLE:
        return row_movers.bag_mover(lane, width, fold, way)
    if fold == SET and width < 2 * CACHE_LINE:
        return row_movers.narrow_mover(lane, unit, width != unit, fold, way)
    if fold != SET and width == lane.itemsize:
        return row_movers.narrow_mover(lane, width, False, fold, way)
    return row_movers.wide_mover(lane, fold, way)
