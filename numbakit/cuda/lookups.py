"""Checking indices, and copying the rows that they name."""

import functools
import math
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
from numba import cuda

from numbakit.cpu.building import once
from numbakit.cuda.jit import BLOCK, helper, kernel
from numbakit.cuda.memory import Access, access_to, loader, lower_to, storer, zeros
from numbakit.cuda.walks import IN_FLIGHT, Walk, in_units, mover, walker, widest_unit
from numbakit.device.array import DeviceArray
from numbakit.indexmath import FILL, NO_ROW, WRAP, ceil_div, resolve_index
from numbakit.ops.axes import axes_in, count_elements
from numbakit.ops.lookups import IndexedKernel, LookupPlan, may_refuse

if TYPE_CHECKING:
    from numbakit.cuda.backend import CudaBackend

PAIR = Access.of(np.dtype(np.int64), 2)
_LARGEST = sys.maxsize


@once
def _row_reader(index: Access) -> Callable[[int, int, int], int]:
    load, may_pass_int64 = loader(index), index.dtype.name == "uint64"

    @helper
    def read_row(address: int, size: int, mode: int) -> int:
        stored = load(address)[0]
        row: Any = np.int64(np.uint64(stored) & np.uint64(_LARGEST)) if may_pass_int64 else stored
        if may_pass_int64 and np.uint64(stored) > np.uint64(_LARGEST):
            wraps = mode == WRAP and size > 0
            row = np.int64(np.uint64(stored) % np.uint64(size)) if wraps else _LARGEST
        return row if 0 <= row < size else resolve_index(row, size, mode)

    return read_row


@kernel
def read_rows(walk: Walk, index: Access) -> Callable[..., None]:
    """Lower `status` to the first bad position. Write (row, position) `pairs`, unless it is null.

    The row of an index that names none is `size`.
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
    ) -> None:
        axes, position = open_axes(table), cuda.grid(1)
        while position < count:
            row = read_row(indices + find(axes, rank, position)[2], size, mode)
            if row == NO_ROW and status:
                lower_to(status, position)
            if pairs:
                store(pairs + 16 * position, (size if row == NO_ROW else row, position))
            position += cuda.gridsize(1)

    return run


@kernel
def copy_rows(walk: Walk, index: Access, into_table: bool) -> Callable[..., None]:
    """A bad index gives zeros, and lowers `status` unless that is null."""
    (open_axes, find), read_row, word = walker(walk), _row_reader(index), Access.of_bytes(walk.unit)
    load, nothing = loader(word), zeros(word)

    @helper
    def fetch(job: Any, position: int) -> tuple[int, Any]:
        axes, rank, table, rows, indices, size, stride, mode, status = job
        in_table, in_rows, in_indices = find(axes, rank, position)
        row = read_row(indices + in_indices, size, mode)
        if row == NO_ROW:
            if status:
                lower_to(status, position)
            return rows + in_rows, nothing()
        if into_table:
            return table + in_table + row * stride, load(rows + in_rows)
        return rows + in_rows, load(table + in_table + row * stride)

    move = mover(fetch, walk.unit)

    def run(
        axes: int, rank: int, count: int, table: int, rows: int, indices: int,
        size: int, stride: int, mode: int, status: int,
    ) -> None:  # fmt: skip
        job = open_axes(axes), rank, table, rows, indices, size, stride, mode, status
        move(job, cuda.grid(1), cuda.gridsize(1), count)

    return run


def new_status(backend: "CudaBackend", plan: LookupPlan) -> DeviceArray | int:
    """A word for kernels to lower, or null if no index can be bad: reading it means waiting."""
    may_fail = may_refuse(plan.mode, plan.size) and plan.mode != FILL
    return backend.filled((), np.dtype(np.int64), 0xFF) if may_fail else 0


def bad_position(status: DeviceArray | int) -> int | None:
    position = status.item() if isinstance(status, DeviceArray) else -1
    return None if position < 0 else position


def row_reading(backend: "CudaBackend", plan: LookupPlan) -> Callable[..., None]:
    """`read_rows` as a function of the indices, the status and the pairs."""
    axes = [(size, 0, 0, stride) for size, _, _, stride in axes_in(plan.lookup_axes)]
    walk = Walk.over([axes])
    sizes = backend.table(walk.table(axes)), len(axes), plan.lookups
    return lambda indices, status, pairs: backend.launch(
        read_rows(walk, access_to(indices)),
        ceil_div(plan.lookups, BLOCK),
        *(*sizes, indices, plan.size, plan.mode, status, pairs),
    )


def index_check(backend: "CudaBackend", plan: LookupPlan) -> IndexedKernel:
    if not plan.lookups:
        return lambda table, indices, rows: None
    read = row_reading(backend, plan)

    def check(table: DeviceArray, indices: DeviceArray, rows: DeviceArray) -> int | None:
        if isinstance(status := new_status(backend, plan), DeviceArray):
            read(indices, status, 0)
        return bad_position(status)

    return check


def indexed_copy(backend: "CudaBackend", plan: LookupPlan, into_table: bool) -> IndexedKernel:
    check = index_check(backend, plan)
    if not plan.lookups * plan.sweeps:
        return check
    # Neighbouring threads take neighbouring parts of the rows.
    points = axes_in(plan.lookup_axes) + axes_in(plan.sweep_axes)
    points.sort(key=lambda axis: -abs(axis[2]))
    widest = widest_unit(points, plan.width, plan.stride)

    @functools.cache
    def by_units(unit: int) -> tuple[Walk, DeviceArray, int, int]:
        axes = in_units(points, plan.width, unit)
        walk = Walk.over([axes], unit)
        return walk, backend.table(walk.table(axes)), len(axes), count_elements(axes)

    def copy(table: DeviceArray, indices: DeviceArray, rows: DeviceArray) -> int | None:
        walk, axes, rank, count = by_units(math.gcd(widest, table.address, rows.address))
        run, status = copy_rows(walk, access_to(indices), into_table), new_status(backend, plan)
        arguments = axes, rank, count, table, rows, indices, plan.size, plan.stride, plan.mode
        backend.launch(run, ceil_div(count, BLOCK * IN_FLIGHT), *arguments, status)
        return None if bad_position(status) is None else check(table, indices, rows)

    return copy
