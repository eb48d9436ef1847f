"""The CPU's lookups in bags. `Backend` says what each does."""

import math
from typing import NamedTuple

import numba
import numpy as np
from numba import types

from numbakit.backends.cpu import threads
from numbakit.backends.cpu.lookup import binding, long_sums, odd_dtypes
from numbakit.backends.cpu.lookup.binding import Layout, Task, layout_of
from numbakit.backends.cpu.lookup.row_movers import INTO_ROWS, INTO_TABLE, WEIGHTED, WIDENED
from numbakit.backends.cpu.lookup.rows import fold_rows
from numbakit.backends.cpu.strided.conversion import converted
from numbakit.compiler.frame import Kept
from numbakit.compiler.jit import routine
from numbakit.compiler.pointer import Bytes, Ints, pointer_to, swap_bytes
from numbakit.compiler.vector import load
from numbakit.core.dtypes import computing_dtype, float64, int64, is_widened, lane_dtype
from numbakit.core.errors import BadValueError
from numbakit.core.host import Array, Kernel, integer_at, longest_step, reshaped, set_to_zero
from numbakit.core.marks import deferred, planner, procedure, remembered
from numbakit.core.scalars import Shape
from numbakit.indexmath import ALL_GOOD, FILL, MEAN, NO_ROW, SUM, share
from numbakit.plans.lookups import Bags, Pairing, along, in_bags, plan_pairing, refuse_index

_FEW_ITEMS = 1 << 15  # are cleared sooner than the empty bags among them are found


class _Bounding(NamedTuple):
    no_job: int
    bounds: Ints
    offsets: Bytes
    bags: int
    lookups: int
    stride: int
    length: int  # of every bag, or -1 to read the offsets


@routine
def bound_reader(dtype: np.dtype) -> threads.KernelRoutine:
    """Its status is the first offset that falls, or leaves the lookups."""
    kind, is_swapped = numba.from_dtype(dtype.newbyteorder("=")), not dtype.isnative

    def read(job: _Bounding, part: int, parts: int) -> int:
        least = 0
        for n in range(job.bags + 1):
            bound = n * job.length
            if job.length < 0:
                stored = load(kind, job.offsets + n * job.stride)
                bound = types.int64(swap_bytes(stored) if is_swapped else stored)
            job.bounds[n] = bound
            if not least <= bound <= job.lookups:
                return n
            least = bound
        return ALL_GOOD

    return read


@planner
def _bounder(dtype: np.dtype) -> Kernel:
    return threads.bind(bound_reader(dtype), (0,))


@procedure
def bag_bounds(offsets: Array, bags: int, lookups: int, length: int) -> Array:
    """`Bags.bounds`: the offsets, or if `length` is not negative, those of bags of that length."""
    bounds, stride = np.empty((bags + 1,), int64()), offsets.strides[0] if length < 0 else 0
    status = _bounder(offsets.dtype)((bounds, offsets, bags, lookups, stride, length))
    if status != ALL_GOOD:
        least = integer_at(bounds, status - 1) if status else 0
        message = "offsets[{}] = {} is not in [{}, {}]: offsets must not fall or leave the indices"
        raise BadValueError(message, status, integer_at(bounds, status), least, lookups)
    return bounds


class _Finishing(NamedTuple):
    bags: int
    row_bytes: int
    has_bounds: bool  # rather than sizes


class _FinishingCall(NamedTuple):
    job: Kept[_Finishing]
    rows: Bytes
    sizes: Ints


@routine
def finisher(lane: np.dtype, divides: bool) -> threads.KernelRoutine:
    """Clear the rows of empty bags, and divide means."""
    kind, size = numba.from_dtype(lane), lane.itemsize

    def finish(call: _FinishingCall, part: int, parts: int) -> int:
        job, sizes, lanes = call.job, call.sizes, call.job.row_bytes // size
        (first, last), items = share(job.bags, 1, part, parts), pointer_to(kind, call.rows)
        for bag in range(first, last):
            count = sizes[bag + 1] - sizes[bag] if job.has_bounds else sizes[bag]
            row = items + bag * lanes
            for n in range(lanes if divides or count == 0 else 0):
                row[n] = row[n] / kind(count) if count else kind(0)
        return ALL_GOOD

    return finish


@remembered
def _finisher_for(dtype: np.dtype, fold: int) -> threads.KernelRoutine:
    return finisher(lane_dtype(dtype, fold), fold == MEAN)


@planner
def _finish(dtype: np.dtype, fold: int, job: _Finishing) -> Kernel:
    workers = threads.most_workers(job.bags * (2 + 0.05 * job.row_bytes))
    return threads.bind(_finisher_for(dtype, fold), job, workers)


@procedure
def finish_bags(rows: Array, sizes: Array, fold: int) -> None:
    job = _Finishing(rows.shape[0], rows.shape[1] * rows.itemsize, sizes.shape[0] > rows.shape[0])
    _finish(rows.dtype, fold, job)((rows, sizes))


@planner
def _bound(pairs: Pairing, layout: Layout, rows: Shape, fold: int, way: int) -> tuple[Kernel, int]:
    """A kernel, and how many spare rows it needs."""
    size, is_search = layout.dtype.itemsize, fold >= binding.FIND_BEST
    bag_bytes = rows[1] * (8 if is_search or (way & WIDENED and not way & INTO_TABLE) else size)
    spares = 0 if is_search or way & INTO_TABLE else binding.spares_for(pairs, bag_bytes)
    task = Task(fold, way, bags=rows[0], bag_bytes=bag_bytes, spares=spares)
    whole = Layout(
        layout.table, in_bags(pairs, size), layout.dtype, layout.indices, layout.index_dtypes
    )
    return binding.kernel_for(pairs, whole, task), spares


@procedure
def _run(
    pairs: Pairing,
    table: Array,
    indices: Array,
    rows: Array,
    bags: Bags,
    fold: int,
    way: int,
    memory: Array,
) -> None:
    """`memory` is `table`, or else float64 sums that take its place."""
    read = [indices, bags.weights] if bags.is_weighted else [indices]
    layout = layout_of(table.strides, table.strides, table.dtype, read)
    kernel, parts = _bound(pairs, layout, rows.shape, fold, way | WEIGHTED * bags.is_weighted)
    spares = shared = rows
    if parts:
        shape, shared = (parts, rows.shape[1]), np.empty((parts,), int64())
        spares = np.zeros(shape, rows.dtype) if way & WIDENED else np.empty(shape, rows.dtype)
    status = kernel([memory, rows, bags.bounds, spares, shared] + read)
    if status != ALL_GOOD:
        refuse_index(pairs, indices, status)
    for part in range(parts):
        if integer_at(shared, part) != NO_ROW:  # or no bag was long enough to cut
            _fold_spares(rows, shared, spares, fold)
            break


@deferred
def _fold_spares(rows: Array, shared: Array, spares: Array, fold: int) -> Array:
    pairs = plan_pairing(rows.shape, shared.shape, along(0), 0, FILL)
    fold_rows(pairs, rows, [shared], spares, fold, False)
    return rows


@procedure
def reduce_bags(
    pairs: Pairing, table: Array, indices: Array, rows: Array, bags: Bags, fold: int
) -> None:
    if is_widened(table.dtype):
        pairs, table, indices = odd_dtypes.for_bags(pairs, table, indices, bags.bounds)
    is_many = long_sums.are_needed(table.dtype, fold, math.prod(indices.shape))
    if is_many and longest_step(bags.bounds) > long_sums.MOST_TERMS:
        _reduce_widened(pairs, table, indices, rows, bags)
    else:
        is_small = fold == SUM and rows.shape[0] * rows.shape[1] < _FEW_ITEMS
        if is_small:
            set_to_zero(rows)
        _run(pairs, table, indices, rows, bags, fold, INTO_ROWS, table)
        if fold == SUM and not is_small:
            finish_bags(rows, bags.bounds, SUM)


@deferred
def _reduce_widened(pairs: Pairing, table: Array, indices: Array, rows: Array, bags: Bags) -> Array:
    count, lanes = rows.shape[0], rows.shape[1] * rows.itemsize // 4
    sums = np.zeros((count, lanes), float64())
    _run(pairs, table, indices, sums, bags, SUM, INTO_ROWS | WIDENED, table)
    long_sums.round_into(rows, reshaped(sums, tuple([1, count * lanes])), True)
    return rows


@procedure
def spread_bags(pairs: Pairing, table: Array, indices: Array, rows: Array, bags: Bags) -> None:
    if long_sums.are_needed(table.dtype, SUM, math.prod(indices.shape[pairs.batch :])):
        _spread_widened(pairs, table, indices, rows, bags)
    else:
        _run(pairs, table, indices, rows, bags, SUM, INTO_TABLE, table)


@deferred
def _spread_widened(pairs: Pairing, table: Array, indices: Array, rows: Array, bags: Bags) -> Array:
    sums = long_sums.zeros_for(table, 1)
    _run(pairs, table, indices, rows, bags, SUM, INTO_TABLE | WIDENED, sums)
    long_sums.round_into(table, sums, False)
    return table


@procedure
def find_best(
    pairs: Pairing, table: Array, indices: Array, best: Array, bags: Bags, fold: int
) -> None:
    if is_widened(table.dtype):
        table = converted(table, computing_dtype(table.dtype))
    _run(pairs, table, indices, best, bags, binding.FIND_BEST + fold, INTO_ROWS, table)
