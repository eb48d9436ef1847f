"""Adding rows into a table, with no atomics and so with the same bits on every run.

The lookups are sorted by row, so that each row's terms form a *run*, and cut into chunks. A thread
sums one column of one chunk. The runs inside the chunk are whole, and go to the table; the first
and the last may go on in a neighbour, so their sums are the entries of another, shorter round.
Every element of the table is thus updated once, and a row with most of the terms is still shared.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numba import cuda

from numbakit.backends.cuda import gathering
from numbakit.backends.cuda.access import WIDEST, Access, added, loader, storer, words, zeros
from numbakit.backends.cuda.gathering import PAIR
from numbakit.backends.cuda.gpu import Gpu
from numbakit.backends.cuda.kernels import BLOCK, helper, kernel
from numbakit.backends.cuda.sorting import sort_pairs
from numbakit.backends.cuda.walks import in_units, widest_unit
from numbakit.backends.device_array import DeviceArray
from numbakit.core.dtypes import addend_dtype
from numbakit.core.host import Kernel
from numbakit.indexmath import NOWHERE, ceil_div, chunk, locate, row_offset
from numbakit.plans.axes import count_elements
from numbakit.plans.lookups import LookupPlan

CHUNK = 32


@kernel
def add_runs(stored: Access, is_first_round: bool) -> Callable[..., None]:
    """An entry is a row and a lookup's position; later, offsets in the table and in `rows`."""
    partial = Access.of(stored.wide, stored.lanes)
    load, store, store_partial = loader(stored), storer(stored), storer(partial)
    load_term, nothing = loader(stored if is_first_round else partial), zeros(partial)
    load_pair, store_pair, partial_size = loader(PAIR), storer(PAIR), partial.size

    @helper
    def read(entries: int, n: int, lookups: Any, column_at: int) -> tuple[int, Any]:
        place, at = load_pair(entries + 16 * n)
        if is_first_round:
            axes, rank, size, stride = lookups
            _, in_table, at, _ = locate(axes, rank, at)
            place = row_offset(in_table, place, size, stride)
        return place, load_term(column_at + at)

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
        column_axes: int, column_rank: int, columns: int, table: int,
        entries: int, count: int, rows: int, next_entries: int, next_rows: int,
    ) -> None:  # fmt: skip
        lookups, item = (words(lookup_axes), lookup_rank, size, stride), cuda.grid(1)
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
                defer(later, 2 * number, place, nothing())
            if count > CHUNK:
                defer(later, 2 * number + 1, place, total)
            else:
                deliver(table + in_table, place, total)
            item += cuda.gridsize(1)

    return run


def indexed_add(backend: Gpu, plan: LookupPlan, dtype: np.dtype) -> Kernel:
    element = Access.of(addend_dtype(dtype))
    if not plan.lookups * plan.sweeps * plan.size:
        return gathering.index_check(backend, plan)
    read_rows, lookup_axes = gathering.row_reading(backend, plan), backend.table(plan.lookup_axes)
    sweep = sorted(plan.sweep_axes, key=lambda axis: -abs(axis[2]))
    most = WIDEST * element.size // element.wide.itemsize
    widest = widest_unit(sweep + plan.lookup_axes, plan.width, plan.stride, most)

    @functools.cache
    def by_units(unit: int) -> tuple[Access, DeviceArray, int, int]:
        stored = Access.of(element.dtype, unit // element.size or 1, unit >= element.size)
        axes = in_units(sweep, plan.width, stored.size)
        return stored, backend.table(axes), len(axes), count_elements(axes)

    def add(arrays: Sequence[DeviceArray]) -> int:
        table, indices, rows = arrays
        stored, axes, rank, columns = by_units(math.gcd(widest, table.address, rows.address))
        lookups = lookup_axes, len(plan.lookup_axes), plan.size, plan.stride
        layout = *lookups, axes, rank, columns, table
        entries = backend.aligned_empty((plan.lookups, 2), PAIR.dtype)
        read_rows(indices, status := gathering.new_status(backend, plan), entries)
        entries, is_first_round = sort_pairs(backend, entries, plan.size), True
        while len(entries):
            chunks = ceil_div(len(entries), CHUNK)
            deferred = 2 * chunks if chunks > 1 else 0
            later = backend.aligned_empty((deferred, 2), PAIR.dtype)
            sums = backend.aligned_empty((deferred, columns, stored.lanes), stored.wide)
            run, blocks = add_runs(stored, is_first_round), ceil_div(chunks * columns, BLOCK)
            backend.launch(run, blocks, *layout, entries, len(entries), rows, later, sums)
            entries, rows, is_first_round = later, sums, False
        return gathering.bad_position(status)

    return add
