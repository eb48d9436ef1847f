"""Folding rows into a table or into bags, with no atomics and so with the same bits on every run.

The lookups are sorted by row, so that each row's terms form a *run*, and cut into chunks. A thread
sums one column of one chunk. The runs inside the chunk are whole, and go to the table; the first
and the last may go on in a neighbour, so their sums are the entries of another, shorter round.
Every element of the table is thus updated once, and a row with most of the terms is still shared.
A bag's lookups are such a run as they come.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numba import cuda

from numbakit.backends.cuda import gathering
from numbakit.backends.cuda.access import (
    WIDEST,
    Access,
    blanks,
    folder,
    loader,
    scaled,
    storer,
    words,
)
from numbakit.backends.cuda.gathering import PAIR
from numbakit.backends.cuda.gpu import Gpu
from numbakit.backends.cuda.kernels import BLOCK, helper, kernel
from numbakit.backends.cuda.sorting import sort_pairs
from numbakit.backends.cuda.walks import in_units, widest_unit
from numbakit.backends.device_array import DeviceArray
from numbakit.core.dtypes import lane_dtype
from numbakit.core.host import Kernel
from numbakit.indexmath import ALL_GOOD, NOWHERE, SET, SUM, ceil_div, chunk, locate, row_offset
from numbakit.plans.axes import count_elements
from numbakit.plans.lookups import LookupPlan

CHUNK = 32


class Folding(NamedTuple):
    fold: int
    has_bags: bool = False
    into_bags: bool = False  # rather than into the table
    is_weighted: bool = False

    def __str__(self) -> str:
        return "".join(str(int(field)) for field in self)


@kernel
def fold_runs(stored: Access, folding: Folding, is_first_round: bool) -> Callable[..., None]:
    """An entry is a row and a lookup's position; later, offsets in the target and in `rows`."""
    partial, (fold, has_bags, into_bags, is_weighted) = (
        Access.of(stored.wide, stored.lanes),
        folding,
    )
    load, store, store_partial = loader(stored), storer(stored), storer(partial)
    load_term, nothing = loader(stored if is_first_round else partial), blanks(partial, fold)
    load_pair, store_pair, partial_size = loader(PAIR), storer(PAIR), partial.size
    load_weight, weight_size = loader(Access.of(stored.wide)), stored.wide.itemsize
    added = folder(fold)

    @helper
    def read(entries: int, n: int, lookups: Any, column_at: int) -> tuple[int, Any]:
        place, at = load_pair(entries + 16 * n)
        if not is_first_round:
            return place, load_term(column_at + at)
        (axes, rank, size, stride, numbers, bag_bytes, weights), position = lookups, at
        _, in_table, at, _ = locate(axes, rank, position)
        place = row_offset(in_table, place, size, stride)
        if not has_bags:
            return place, load_term(column_at + at)
        bag = words(numbers)[position]
        at = bag * bag_bytes if bag >= 0 else NOWHERE
        if into_bags:
            place, at = at, place
        if at == NOWHERE:
            return place, nothing()
        term = load_term(column_at + at)
        return place, scaled(
            term, load_weight(weights + position * weight_size)[0]
        ) if is_weighted else term

    @helper
    def deliver(column_at: int, place: int, total: Any) -> None:
        if place != NOWHERE:
            store(column_at + place, added(load(column_at + place), total))

    @helper
    def defer(later: Any, n: int, place: int, total: Any) -> None:
        entries, sums, column, columns = later
        at = n * columns * partial_size
        store_partial(sums + at + column * partial_size, total)
        if column == 0:
            store_pair(entries + 16 * n, (place, at))

    def run(
        lookup_axes: int, lookup_rank: int, size: int, stride: int,
        numbers: int, bag_bytes: int, weights: int,
        column_axes: int, column_rank: int, columns: int, table: int,
        entries: int, count: int, rows: int, next_entries: int, next_rows: int,
    ) -> None:  # fmt: skip
        lookups = words(lookup_axes), lookup_rank, size, stride, numbers, bag_bytes, weights
        item = cuda.grid(1)
        while item < ceil_div(count, CHUNK) * columns:
            number, column = divmod(item, columns)
            start, stop = chunk(count, CHUNK, number)
            _, in_table, in_rows, _ = locate(words(column_axes), column_rank, column)
            terms = rows + (in_rows if is_first_round else column * partial_size)
            later, is_first_run = (next_entries, next_rows, column, columns), count > CHUNK
            place, total = read(entries, start, lookups, terms)
            for n in range(start + 1, stop):
                next_place, term = read(entries, n, lookups, terms)
                if next_place == place:
                    total = added(total, term)
                    continue
                if is_first_run:
                    defer(later, 2 * number, place, total)
                else:
                    deliver(table + in_table, place, total)
                place, total, is_first_run = next_place, term, False
            if is_first_run:
                defer(later, 2 * number, place, nothing() if fold == SUM else total)
            if count > CHUNK:
                defer(later, 2 * number + 1, place, total)
            else:
                deliver(table + in_table, place, total)
            item += cuda.gridsize(1)

    return run


def indexed_fold(backend: Gpu, plan: LookupPlan, dtype: np.dtype, folding: Folding) -> Kernel:
    """With bags, those follow the usual arrays, and any weights are contiguous lanes."""
    if not plan.lookups:
        return lambda arrays: ALL_GOOD
    fold, element = folding.fold, Access.of(lane_dtype(dtype, folding.fold))
    read_rows, lookup_axes = gathering.row_reading(backend, plan), backend.table(plan.lookup_axes)
    sweep = sorted(plan.sweep_axes, key=lambda axis: -abs(axis[2]))
    if folding.into_bags:
        sweep = [(size, in_rows, in_table, 0) for size, in_table, in_rows, _ in sweep]
    most = WIDEST * element.size // element.wide.itemsize
    widest = widest_unit(sweep + plan.lookup_axes, plan.width, plan.stride, most)

    @functools.cache
    def by_units(unit: int) -> tuple[Access, DeviceArray, int, int]:
        stored = Access.of(element.dtype, unit // element.size or 1, unit >= element.size)
        stored = Access.of_bytes(unit) if fold == SET else stored
        axes = in_units(sweep, plan.width, stored.size)
        return stored, backend.table(axes), len(axes), count_elements(axes)

    def fold_all(arrays: Sequence[Any]) -> int:
        table, indices, rows, *bags = arrays
        entries, numbers, status = gathering.entries_of(backend, plan, read_rows, indices, *bags)
        if not plan.sweeps * plan.size:
            return gathering.bad_position(status)
        stored, axes, rank, columns = by_units(math.gcd(widest, table.address, rows.address))
        bagging = (numbers, rows.strides[0], bags[0].weights) if bags else (0, 0, 0)
        if folding.into_bags:
            table, rows = rows, table
        else:
            entries = sort_pairs(backend, entries, plan.size)
        lookups = lookup_axes, len(plan.lookup_axes), plan.size, plan.stride, *bagging
        layout, run = (*lookups, axes, rank, columns, table), fold_runs(stored, folding, True)
        while len(entries):
            chunks = ceil_div(len(entries), CHUNK)
            deferred = 2 * chunks if chunks > 1 else 0
            later = backend.aligned_empty((deferred, 2), PAIR.dtype)
            sums = backend.aligned_empty((deferred, columns, stored.lanes), stored.wide)
            blocks = ceil_div(chunks * columns, BLOCK)
            backend.launch(run, blocks, *layout, entries, len(entries), rows, later, sums)
            entries, rows, run = later, sums, fold_runs(stored, Folding(fold), False)
        return gathering.bad_position(status)

    return fold_all
