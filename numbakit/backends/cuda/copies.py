"""Strided copies: one plan, a transposition through shared memory, or many plans in one launch."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numba import cuda

from numbakit.backends.cuda.access import Access, loader, storer, words
from numbakit.backends.cuda.gpu import Gpu
from numbakit.backends.cuda.kernels import BLOCK, helper, kernel
from numbakit.backends.cuda.walks import IN_FLIGHT, Walk, in_units, mover, walker, widest_unit
from numbakit.backends.device_array import DeviceArray
from numbakit.compiler.building import once
from numbakit.core.host import Kernel
from numbakit.indexmath import ceil_div, share
from numbakit.plans.axes import Axis, count_elements
from numbakit.plans.strided import CopyPlan

TILE = 32
_PADDED_TILE = TILE, TILE + 1  # so that a column lies in different banks
_MOST_TASKS = 1 << 14
_LEG_WORDS = 5  # an array's number and an offset for the target and the source, then the rank
_address_of = operator.attrgetter("address")


@once
def _copier(walk: Walk) -> Callable[..., None]:
    find, load = walker(walk)[1], loader(Access.of_bytes(walk.unit))

    @helper
    def fetch(job: Any, position: int) -> tuple[int, Any]:
        axes, rank, target, source = job
        to, of, _ = find(axes, rank, position)
        return target + to, load(source + of)

    return mover(fetch, Access.of_bytes(walk.unit))


@kernel
def copy(walk: Walk) -> Callable[..., None]:
    open_axes, move = walker(walk)[0], _copier(walk)

    def run(table: int, rank: int, count: int, target: int, source: int) -> None:
        move((open_axes(table), rank, target, source), cuda.grid(1), cuda.gridsize(1), count)

    return run


@kernel
def copy_many(walk: Walk) -> Callable[..., None]:
    """A block takes a *task*: where in `legs` its leg lies, and a range of positions."""
    open_axes, move = walker(walk)[0], _copier(walk)

    def run(tasks: int, task_count: int, legs: int, addresses: int) -> None:
        arrays, number = words(addresses), cuda.blockIdx.x + 0
        while number < task_count:
            task = words(tasks + 24 * number)
            leg, axes = words(legs + task[0]), open_axes(legs + task[0] + 8 * _LEG_WORDS)
            job = axes, leg[4], arrays[leg[0]] + leg[1], arrays[leg[2]] + leg[3]
            move(job, task[1] + cuda.threadIdx.x, BLOCK, task[2])
            number += cuda.gridDim.x

    return run


@kernel
def transpose(walk: Walk) -> Callable[..., None]:
    """A block reads a tile `down` the source's close axis, and writes it `along` the target's."""
    (open_axes, find), unit = walker(walk), walk.unit
    word = Access.of(np.dtype(f"u{unit}"))
    load, store, element = loader(word), storer(word), word.dtype.type

    def run(
        places: int, corners: int, rank: int, tiles: int, down: int, along: int,
        target: int, target_line: int, source: int, source_step: int, source_line: int,
    ) -> None:  # fmt: skip
        tile = cuda.shared.array(_PADDED_TILE, element)
        place_axes, corner_axes, number = open_axes(places), open_axes(corners), cuda.blockIdx.x + 0
        while number < tiles:
            to, of, _ = find(place_axes, rank, number)
            top, _, left = find(corner_axes, rank, number)
            rows, columns = down - top // unit, along - left
            for first in range(0, TILE * TILE, BLOCK):
                column, row = divmod(first + cuda.threadIdx.x, TILE)
                if row < rows and column < columns:
                    tile[column, row] = load(
                        source + of + row * source_step + column * source_line
                    )[0]
            cuda.syncthreads()
            for first in range(0, TILE * TILE, BLOCK):
                row, column = divmod(first + cuda.threadIdx.x, TILE)
                if row < rows and column < columns:
                    store(target + to + row * target_line + column * unit, (tile[column, row],))
            cuda.syncthreads()
            number += cuda.gridDim.x

    return run


def strided_copy(backend: Gpu, plans: Sequence[CopyPlan]) -> Kernel:
    plans = [plan for plan in plans if count_elements(plan.axes) * plan.width]
    if not plans:
        return lambda arrays: None
    widest = math.gcd(*(widest_unit(p.axes, p.width, p.target_at, p.source_at) for p in plans))

    @functools.cache
    def by_units(unit: int) -> Kernel:
        """It takes the arrays' addresses."""
        if len(plans) > 1:
            return _many(backend, plans, unit)
        return _transposing(backend, plans[0], unit) or _single(backend, plans[0], unit)

    def copy_arrays(arrays: Sequence[DeviceArray]) -> None:
        addresses = tuple(map(_address_of, arrays))
        by_units(math.gcd(widest, *addresses))(addresses)

    return copy_arrays


def _single(backend: Gpu, plan: CopyPlan, unit: int) -> Kernel:
    axes = in_units(plan.axes, plan.width, unit)
    walk, count = Walk.over([axes], unit), count_elements(axes)
    table, blocks = backend.table(walk.table(axes)), ceil_div(count, BLOCK * IN_FLIGHT)
    run, rank = copy(walk), len(axes)

    def copy_one(at: Sequence[int]) -> None:
        target, source = at[plan.target] + plan.target_at, at[plan.source] + plan.source_at
        backend.launch(run, blocks, table, rank, count, target, source)

    return copy_one


def _many(backend: Gpu, plans: Sequence[CopyPlan], unit: int) -> Kernel:
    tables = [in_units(plan.axes, plan.width, unit) for plan in plans]
    walk, counts = Walk.over(tables, unit), list(map(count_elements, tables))
    stride = BLOCK * IN_FLIGHT
    length = stride * ceil_div(sum(counts), stride * _MOST_TASKS)
    rows: list[int] = []
    tasks: list[tuple[float, int, int, int]] = []
    for plan, axes, count in zip(plans, tables, counts, strict=True):
        parts = ceil_div(count, length)
        tasks += [(n / parts, 8 * len(rows), *share(count, stride, n, parts)) for n in range(parts)]
        rows += plan.target, plan.target_at, plan.source, plan.source_at, len(axes)
        rows += walk.table(axes)
    # Legs that interleave in memory then meet in the cache, which writes whole lines.
    task_table = backend.table([word for task in sorted(tasks) for word in task[1:]])
    run, legs, total = copy_many(walk), backend.table(rows), len(tasks)
    # In a loop, a library's allocator soon repeats its addresses, which then need no upload.
    table_of = functools.lru_cache(maxsize=4)(backend.table)
    return lambda at: backend.launch(run, total, task_table, total, legs, table_of(at))


def _transposing(backend: Gpu, plan: CopyPlan, unit: int) -> Kernel | None:
    """None unless the target and the source are contiguous along different, long axes."""
    *outer, (along, target_step, source_line, _) = plan.axes
    close = [axis for axis in outer if abs(axis[2]) == unit and 2 * axis[0] >= TILE]
    is_far = abs(source_line) >= 32 and 2 * along >= TILE
    if not (close and is_far and unit == plan.width == target_step <= 8):
        return None
    outer.remove(close[0])
    down, target_line, source_step, _ = close[0]
    rows, columns = ceil_div(down, TILE), ceil_div(along, TILE)
    places: list[Axis] = [
        *outer,
        (rows, TILE * target_line, TILE * source_step, 0),
        (columns, TILE * unit, TILE * source_line, 0),
    ]
    corners = [(axis[0], 0, 0, 0) for axis in outer]
    corners += (rows, TILE * unit, 0, 0), (columns, 0, 0, TILE)
    walk, tiles = Walk.over([places, corners], unit), count_elements(places)
    tables = backend.table(walk.table(places)), backend.table(walk.table(corners))

    def copy_tiles(at: Sequence[int]) -> None:
        target, source = at[plan.target] + plan.target_at, at[plan.source] + plan.source_at
        ends = target, target_line, source, source_step, source_line
        backend.launch(transpose(walk), tiles, *tables, len(places), tiles, down, along, *ends)

    return copy_tiles
