"""Checking indices, and copying the rows that they name."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numba import cuda

from numbakit import indexmath
from numbakit.backends.cuda.access import Access, access_to, loader, lower_to, storer, words, zeros
from numbakit.backends.cuda.gpu import Gpu
from numbakit.backends.cuda.kernels import BLOCK, CudaKernel, helper, kernel
from numbakit.backends.cuda.walks import IN_FLIGHT, Walk, in_units, mover, walker, widest_unit
from numbakit.backends.device_array import DeviceArray
from numbakit.compiler.building import once
from numbakit.core.host import Kernel
from numbakit.indexmath import ALL_GOOD, NO_ROW, WRAP, ceil_div, chunk
from numbakit.plans.axes import count_elements
from numbakit.plans.lookups import Bags, LookupPlan

PAIR = Access.of(np.dtype(np.int64), 2)


@once
def _row_reader(index: Access) -> Callable[[int, int, int], int]:
    is_unsigned = index.dtype.name == "uint64"
    load = loader(index._replace(dtype=np.dtype(index.dtype.str.replace("u8", "i8"))))
    resolve = indexmath.resolve_unsigned if is_unsigned else indexmath.resolve_index

    @helper
    def read_row(address: int, size: int, mode: int) -> int:
        return resolve(load(address)[0], size, mode)

    return read_row


@kernel
def read_rows(walk: Walk, index: Access) -> Callable[..., None]:
    """Lower `status` to the first bad position. Write (row, position) `pairs`, unless it is null.

    The row of an index that names none is `size`. Given `bounds`, it writes each position's bag to
    `numbers`; one that is in none has NO_ROW there, and its index counts for nothing.
    """
    (open_axes, find), read_row, store = walker(walk), _row_reader(index), storer(PAIR)

    def run(
        table: int,
        rank: int,
        count: int,
        indices: int,
        size: int,
        mode: int,
        status: int,
        pairs: int,
        bounds: int,
        bags: int,
        numbers: int,
    ) -> None:
        axes, position = open_axes(table), cuda.grid(1)
        while position < count:
            row = read_row(indices + find(axes, rank, position)[2], size, mode)
            if bounds:
                bag = indexmath.bag_at(words(bounds), bags, position)
                is_in_bag = bag < bags and words(bounds)[0] <= position
                words(numbers)[position] = bag if is_in_bag else NO_ROW
                row = row if is_in_bag else size
            if row == NO_ROW and status:
                lower_to(status, position)
            if pairs:
                store(pairs + 16 * position, (size if row == NO_ROW else row, position))
            position += cuda.gridsize(1)

    return run


@kernel
def copy_rows(walk: Walk, index: Access, action: str, wraps: bool) -> Callable[..., None]:
    """A missing row gives zeros to a "copy". Given a `status`, the zeros go there instead."""
    (open_axes, find), read_row, word = walker(walk), _row_reader(index), Access.of_bytes(walk.unit)
    load, nothing = loader(word), zeros(word)
    into_table, clears = action == "put", action == "copy"

    @helper
    def fetch(job: Any, position: int) -> tuple[int, Any]:
        """It has no branch, nor a division unless it wraps, so that several fetches overlap."""
        axes, rank, table, rows, indices, size, stride, mode, status = job
        in_table, in_rows, in_indices = find(axes, rank, position)
        row = read_row(indices + in_indices, size, WRAP if wraps else mode & (WRAP - 1))
        found, own, is_missing = table + in_table + row * stride, rows + in_rows, row == NO_ROW
        if into_table:
            return found, load(own)
        value, is_refused = load(own if is_missing else found), is_missing & (status != 0)
        is_zero = is_missing if clears else is_refused
        return status if is_refused else own, nothing() if is_zero else value

    move = mover(fetch, word)

    def run(
        axes: int, rank: int, count: int, span: int, table: int, rows: int, indices: int,
        size: int, stride: int, mode: int, status: int,
    ) -> None:  # fmt: skip
        job = open_axes(axes), rank, table, rows, indices, size, stride, mode, status
        start, stop = chunk(count, span, cuda.blockIdx.x)  # neighbours share a cache
        move(job, start + cuda.threadIdx.x, BLOCK, stop)

    return run


def new_status(backend: Gpu, plan: LookupPlan) -> DeviceArray | int:
    """Ones for kernels to lower, or null if no index can be bad: reading it means waiting."""
    if not indexmath.may_refuse(plan.size, plan.mode):
        return 0
    try:
        return backend.clean_statuses.pop()
    except IndexError:
        return backend.filled((2,), PAIR.dtype, 0xFF)[0]  # room for any unit


def bad_position(status: DeviceArray | int) -> int:
    """This ends the status's use."""
    if isinstance(status, DeviceArray):
        if (position := status.item()) != -1:
            return position
        status.backend.clean_statuses.append(status)
    return ALL_GOOD


def row_reading(backend: Gpu, plan: LookupPlan) -> Callable[..., None]:
    """`read_rows` as a function of the indices, the status, the pairs and any bags."""
    axes = [(size, 0, 0, stride) for size, _, _, stride in plan.lookup_axes]
    walk = Walk.over([axes])
    sizes = backend.table(walk.table(axes)), len(axes), plan.lookups
    return lambda indices, status, pairs, bags=(0, 0, 0): backend.launch(
        read_rows(walk, access_to(indices)),
        ceil_div(plan.lookups, BLOCK),
        *(*sizes, indices, plan.size, plan.mode, status, pairs, *bags),
    )


def entries_of(
    backend: Gpu,
    plan: LookupPlan,
    read: Callable[..., None],
    indices: DeviceArray,
    bags: Bags | None = None,
) -> tuple[DeviceArray, DeviceArray | int, DeviceArray | int]:
    """By `row_reading`: the pairs, the bags' numbers and the status."""
    entries, status = (
        backend.aligned_empty((plan.lookups, 2), PAIR.dtype),
        new_status(backend, plan),
    )
    numbers = backend.aligned_empty((plan.lookups,), PAIR.dtype) if bags else 0
    read(
        indices,
        status,
        entries,
        (bags.bounds, len(bags.bounds) - 1, numbers) if bags else (0, 0, 0),
    )
    return entries, numbers, status


def index_check(backend: Gpu, plan: LookupPlan) -> Kernel:
    if not plan.lookups:
        return lambda arrays: ALL_GOOD
    read = row_reading(backend, plan)

    def check(arrays: Sequence[DeviceArray]) -> int:
        if isinstance(status := new_status(backend, plan), DeviceArray):
            read(arrays[1], status, 0)
        return bad_position(status)

    return check


def indexed_copy(backend: Gpu, plan: LookupPlan, action: str) -> Kernel:
    check = index_check(backend, plan)
    if not plan.lookups * plan.sweeps:
        return check
    # Neighbouring threads take neighbouring parts of the rows.
    points = plan.lookup_axes + plan.sweep_axes
    points.sort(key=lambda axis: -abs(axis[2]))
    widest = widest_unit(points, plan.width, plan.stride)

    @functools.cache
    def laid_out(unit: int, index: Access) -> tuple[CudaKernel, int, Any]:
        axes = in_units(points, plan.width, unit)
        walk, count, batch = Walk.over([axes], unit), count_elements(axes), BLOCK * IN_FLIGHT
        span = batch * ceil_div(count, batch * backend.queue.card.most_blocks)
        run = copy_rows(walk, index, action, plan.mode == WRAP)
        return run, ceil_div(count, span), (backend.table(walk.table(axes)), len(axes), count, span)

    def copy(arrays: Sequence[DeviceArray]) -> int:
        table, indices, rows = arrays
        unit, status = math.gcd(widest, table.address, rows.address), new_status(backend, plan)
        run, blocks, layout = laid_out(unit, access_to(indices))
        backend.launch(
            run, blocks, *layout, table, rows, indices, plan.size, plan.stride, plan.mode, status
        )
        return ALL_GOOD if bad_position(status) == ALL_GOOD else check(arrays)

    return copy
