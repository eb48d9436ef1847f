"""The CPU's lookups in bags. `Backend` says what each does."""

from typing import NamedTuple

import numba
import numpy as np
from numba import types

from numbakit.backends.cpu import threads
from numbakit.backends.cpu.lookup import binding, odd_dtypes
from numbakit.backends.cpu.lookup.binding import Task, layout_of
from numbakit.backends.cpu.lookup.row_movers import INTO_ROWS, INTO_TABLE, WEIGHTED
from numbakit.backends.cpu.lookup.rows import fold_rows
from numbakit.backends.cpu.strided.conversion import converted
from numbakit.compiler.frame import Kept
from numbakit.compiler.jit import routine
from numbakit.compiler.pointer import Bytes, Ints, pointer_to, swap_bytes
from numbakit.compiler.vector import load
from numbakit.core.dtypes import computing_dtype, int64, is_widened, lane_dtype
from numbakit.core.errors import BadValueError
from numbakit.core.host import Array, Kernel, integer_at
from numbakit.core.marks import deferred, planner, procedure, remembered
from numbakit.indexmath import ALL_GOOD, FILL, MEAN, SUM, share
from numbakit.plans.lookups import Bags, Pairing, along, in_bags, plan_pairing, refuse_index


class _Bounding(NamedTuple):
    bags: int
    lookups: int
    stride: int
    length: int  # of every bag, or -1 to read the offsets


class _BoundingCall(NamedTuple):
    job: Kept[_Bounding]
    bounds: Ints
    offsets: Bytes


@routine
def bound_reader(dtype: np.dtype) -> threads.KernelRoutine:
    """Its status is the first offset that falls, or leaves the lookups."""
    kind, is_swapped = numba.from_dtype(dtype.newbyteorder("=")), not dtype.isnative

    def read(call: _BoundingCall, part: int, parts: int) -> int:
        job, least = call.job, 0
        for n in range(job.bags + 1):
            bound = n * job.length
            if job.length < 0:
                stored = load(kind, call.offsets + n * job.stride)
                bound = types.int64(swap_bytes(stored) if is_swapped else stored)
            call.bounds[n] = bound
            if not least <= bound <= job.lookups:
                return n
            least = bound
        return ALL_GOOD

    return read


@planner
def _bounder(dtype: np.dtype, bags: int, lookups: int, stride: int, length: int) -> Kernel:
    return threads.bind(bound_reader(dtype), _Bounding(bags, lookups, stride, length))


@procedure
def bag_bounds(offsets: Array, bags: int, lookups: int, length: int) -> Array:
    """`Bags.bounds`: the offsets, or if `length` is not negative, those of bags of that length."""
    bounds, stride = np.empty((bags + 1,), int64()), offsets.strides[0] if length < 0 else 0
    status = _bounder(offsets.dtype, bags, lookups, stride, length)((bounds, offsets))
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
def finisher(lane: np.dtype, fold: int) -> threads.KernelRoutine:
    """Clear the rows of empty bags, and divide means."""
    kind, size = numba.from_dtype(lane), lane.itemsize

    def finish(call: _FinishingCall, part: int, parts: int) -> int:
        job, sizes, lanes = call.job, call.sizes, call.job.row_bytes // size
        (first, last), items = share(job.bags, 1, part, parts), pointer_to(kind, call.rows)
        for bag in range(first, last):
            count = sizes[bag + 1] - sizes[bag] if job.has_bounds else sizes[bag]
            row = items + bag * lanes
            for n in range(lanes if fold == MEAN or count == 0 else 0):
                row[n] = row[n] / kind(count) if count else kind(0)
        return ALL_GOOD

    return finish


@remembered
def _finisher_for(dtype: np.dtype, fold: int) -> threads.KernelRoutine:
    return finisher(lane_dtype(dtype, fold), fold)


@planner
def _finish(dtype: np.dtype, fold: int, job: _Finishing) -> Kernel:
    workers = threads.most_workers(job.bags * (2 + 0.05 * job.row_bytes))
    return threads.bind(_finisher_for(dtype, fold), job, workers)


@procedure
def finish_bags(rows: Array, sizes: Array, fold: int) -> None:
    job = _Finishing(rows.shape[0], rows.shape[1] * rows.itemsize, sizes.shape[0] > rows.shape[0])
    _finish(rows.dtype, fold, job)((rows, sizes))


@procedure
def _run(
    pairs: Pairing, table: Array, indices: Array, bags: Bags, task: Task, arrays: list[Array]
) -> None:
    """`arrays` are the rows, the spares and the bags that those belong to."""
    read = [indices, bags.weights] if bags.is_weighted else [indices]
    layout = layout_of(table.strides, in_bags(pairs, table.itemsize), table.dtype, read)
    kernel = binding.kernel_for(pairs, layout, task)
    status = kernel([table, arrays[0], bags.bounds, arrays[1], arrays[2]] + read)
    if status != ALL_GOOD:
        refuse_index(pairs, indices, status)


def _task(fold: int, way: int, rows: Array, bags: Bags, spares: int) -> Task:
    way, bag_bytes = way | WEIGHTED * bags.is_weighted, rows.shape[1] * rows.itemsize
    return Task(fold, way, bags=rows.shape[0], bag_bytes=bag_bytes, spares=spares)


@procedure
def reduce_bags(
    pairs: Pairing, table: Array, indices: Array, rows: Array, bags: Bags, fold: int
) -> None:
    if is_widened(table.dtype):
        pairs, table, indices = odd_dtypes.for_bags(pairs, table, indices, bags.bounds)
    parts = binding.spares_for(pairs, rows.shape[1] * rows.itemsize)
    task = _task(fold, INTO_ROWS, rows, bags, parts)
    if parts:
        _reduce_in_parts(pairs, table, indices, rows, bags, task)
    else:
        _run(pairs, table, indices, bags, task, [rows, rows, rows])


@deferred
def _reduce_in_parts(
    pairs: Pairing, table: Array, indices: Array, rows: Array, bags: Bags, task: Task
) -> Array:
    spares = np.empty((task.spares, rows.shape[1]), rows.dtype)
    shared = np.empty((task.spares,), int64())
    _run(pairs, table, indices, bags, task, [rows, spares, shared])
    into_bags = plan_pairing(rows.shape, shared.shape, along(0), 0, FILL)
    fold_rows(into_bags, rows, [shared], spares, task.fold, False)
    return rows


@procedure
def spread_bags(pairs: Pairing, table: Array, indices: Array, rows: Array, bags: Bags) -> None:
    _run(pairs, table, indices, bags, _task(SUM, INTO_TABLE, rows, bags, 0), [rows, rows, rows])


@procedure
def find_best(
    pairs: Pairing, table: Array, indices: Array, best: Array, bags: Bags, fold: int
) -> None:
    if is_widened(table.dtype):
        table = converted(table, computing_dtype(table.dtype))
    task = _task(binding.FIND_BEST + fold, INTO_ROWS, best, bags, 0)
    _run(pairs, table, indices, bags, task, [best, best, best])
