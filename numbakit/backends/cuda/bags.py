"""The lookups in bags. `Backend` says what each does."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numba import cuda

from numbakit.backends.cuda import gathering, scatter
from numbakit.backends.cuda.access import Access, access_to, loader, storer, words
from numbakit.backends.cuda.gpu import Gpu
from numbakit.backends.cuda.kernels import BLOCK, kernel
from numbakit.backends.cuda.scatter import Folding
from numbakit.backends.device_array import DeviceArray
from numbakit.core.dtypes import lane_dtype, neutral
from numbakit.core.host import Kernel
from numbakit.core.marks import planner
from numbakit.core.scalars import Shape
from numbakit.indexmath import ALL_GOOD, MAX, MEAN, NO_ROW, SUM, ceil_div
from numbakit.plans.lookups import Bags, Pairing, in_bags, plan_check, plan_lookups, refuse_index


@planner
def _folder(
    backend: Gpu,
    pairs: Pairing,
    in_table: Shape,
    in_indices: Shape,
    dtype: np.dtype,
    folding: Folding,
) -> Kernel:
    strides = in_table, in_bags(pairs, dtype.itemsize), in_indices
    return scatter.indexed_fold(
        backend, plan_lookups(pairs, strides, dtype.itemsize, 0), dtype, folding
    )


def _fold(
    backend: Gpu, pairs: Pairing, arrays: tuple[DeviceArray, ...], bags: Bags, folding: Folding
) -> None:
    table, indices, rows = arrays
    if bags.is_weighted:
        lanes = bags.weights.astype(lane_dtype(rows.dtype, SUM), "C", copy=False)
        bags, folding = bags._replace(weights=lanes), folding._replace(is_weighted=True)
    fold = _folder(backend, pairs, table.strides, indices.strides, table.dtype, folding)
    if (status := fold((*arrays, bags))) != ALL_GOOD:
        refuse_index(pairs, indices, status)


def reduce_bags(
    backend: Gpu, pairs: Pairing, table: Any, indices: Any, rows: Any, bags: Bags, fold: int
) -> None:
    if fold == SUM:
        backend.fill(rows, 0)
    else:
        blank = neutral(rows.dtype, fold)
        rows.at(0, rows.shape, rows.strides, blank.dtype)[...] = blank
    table = table if table.dtype == rows.dtype else table.astype(rows.dtype)
    _fold(backend, pairs, (table, indices, rows), bags, Folding(fold, True, into_bags=True))


def spread_bags(
    backend: Gpu, pairs: Pairing, table: Any, indices: Any, rows: Any, bags: Bags
) -> None:
    _fold(backend, pairs, (table, indices, rows), bags, Folding(SUM, True))


@kernel
def finish_rows(lane: Access, divides: bool) -> Callable[..., None]:
    load, store, size, real = loader(lane), storer(lane), lane.size, lane.wide.type

    def run(rows: int, items: int, lanes: int, sizes: int, has_bounds: int) -> None:
        item = cuda.grid(1)
        while item < items:
            own, at = words(sizes + item // lanes * 8), rows + item * size
            count = own[1] - own[0] if has_bounds else own[0]
            if count == 0:
                store(at, (real(0),))
            elif divides:
                store(at, (load(at)[0] / real(count),))
            item += cuda.gridsize(1)

    return run


def finish_bags(backend: Gpu, rows: DeviceArray, sizes: DeviceArray, fold: int) -> None:
    lane = access_to(rows, lane_dtype(rows.dtype, fold))
    if items := rows.nbytes // lane.size:
        arguments = rows, items, items // len(rows), sizes, len(sizes) > len(rows)
        backend.launch(finish_rows(lane, fold == MEAN), ceil_div(items, BLOCK), *arguments)


@kernel
def best_items(item: Access, fold: int) -> Callable[..., None]:
    """A thread takes one column of one bag. Each lookup's table begins `step` rows further."""
    load, size = loader(item), item.size

    def run(
        best: int,
        count: int,
        columns: int,
        bounds: int,
        pairs: int,
        table: int,
        rows: int,
        step: int,
    ) -> None:
        number = cuda.grid(1)
        while number < count:
            bag, column = divmod(number, columns)
            held = NO_ROW
            for position in range(words(bounds)[bag], words(bounds)[bag + 1]):
                row = words(pairs)[2 * position]
                if row < rows:
                    own = (position * step + row) * columns + column
                    value = load(table + own * size)[0]
                    rival = load(table + (own if held < 0 else held) * size)[0]
                    stays = value <= rival if fold == MAX else value >= rival
                    if held < 0 or not (stays or rival != rival):
                        held = own
            words(best)[number] = held
            number += cuda.gridsize(1)

    return run


def find_best(
    backend: Gpu, pairs: Pairing, table: Any, indices: Any, best: Any, bags: Bags, fold: int
) -> None:
    plan, entries = plan_check(pairs, indices.strides, 0), best
    if plan.lookups:
        read = gathering.row_reading(backend, plan)
        entries, _, status = gathering.entries_of(backend, plan, read, indices, bags)
        if (position := gathering.bad_position(status)) != ALL_GOOD:
            refuse_index(pairs, indices, position)
    if best.size:
        run = best_items(access_to(table, lane_dtype(table.dtype, fold)), fold)
        arguments = best, best.size, best.shape[1], bags.bounds, entries, table, plan.size
        backend.launch(run, ceil_div(best.size, BLOCK), *arguments, pairs.batch)
