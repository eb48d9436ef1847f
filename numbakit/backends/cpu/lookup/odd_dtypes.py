"""Lookups in dtypes that no kernel moves or adds. Compiled code never meets one."""

from collections.abc import Callable
from typing import Any

import numpy as np

from numbakit.backends.cpu.lookup import binding
from numbakit.backends.cpu.strided.conversion import converted
from numbakit.compiler.frame import NULL
from numbakit.core.dtypes import computing_dtype, is_long_double
from numbakit.core.host import Array
from numbakit.core.marks import python_only
from numbakit.indexmath import FILL
from numbakit.plans.lookups import Pairing, plan_pairing, run_lookup

_SMALL_TABLE = 16 << 10  # items, which are converted sooner than picked


def copy_rows(pairs: Pairing, table: np.ndarray, indices: np.ndarray, rows: np.ndarray) -> None:
    by_row, by_lookup, found, key = _for_numpy(pairs, table, indices, rows)
    by_lookup[~found] = np.zeros((), table.dtype)
    by_lookup[found] = by_row[key]


@python_only
def is_added_otherwise(dtype: np.dtype) -> bool:
    return not dtype.isnative or not (dtype.kind in "iu" or dtype.char in "fdFD")


def add_rows(
    add: Callable[..., None],
    pairs: Pairing,
    table: Array,
    indices: Array,
    rows: Array,
    replaces: bool,
) -> None:
    """`add` does the same for the other dtypes."""
    sums, dtype = np.zeros(table.shape, table.dtype) if replaces else table, table.dtype
    if is_long_double(dtype):
        by_row, by_lookup, found, key = _for_numpy(pairs, sums, indices, rows)
        np.add.at(by_row, key, by_lookup[found])
    else:
        _add_converted(add, pairs, sums, indices, rows)
    if replaces:
        table[...] = sums


def _add_converted(
    add: Callable[..., None], pairs: Pairing, table: Array, indices: Array, rows: Array
) -> None:
    """Sum in a kernel's dtype, converting no more rows of a large table than there are lookups."""
    dtype, size, axis = computing_dtype(table.dtype), table.shape[pairs.axis], pairs.axis
    touched: Any = ...
    if indices.size < size and table.size > _SMALL_TABLE:
        distinct, indices = _renumbered(_row_numbers(pairs, indices), size)
        touched = (slice(None),) * axis + (distinct,)
    sums = converted(table[touched], dtype)
    if touched is not ...:
        pairs = plan_pairing(sums.shape, indices.shape, axis, pairs.batch, FILL)
    add(pairs, sums, indices, converted(rows, dtype), False)
    table[touched] = converted(sums, table.dtype)


def _renumbered(named: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray]:
    """The distinct rows that are named, and each lookup's place among them, or -1. With no sort."""
    rows = np.maximum(named, -1)
    found = rows[rows >= 0]
    places = np.empty(size + 1, np.min_scalar_type(-1 - len(found)))
    places[found] = order = np.arange(len(found))
    distinct = found[places[found] == order]
    places[distinct], places[-1] = order[: len(distinct)], -1
    return distinct, places[rows].astype(np.intp)


def _row_numbers(pairs: Pairing, indices: np.ndarray) -> np.ndarray:
    """The row that each index names, negative if none: its offset in a table of single bytes."""
    numbers = np.empty(indices.shape, np.int64)
    in_bytes = plan_pairing((pairs.table_shape[pairs.axis],), indices.shape, 0, 0, pairs.mode)
    write = binding.offset_writer(in_bytes, ((1,), numbers.strides, indices.strides), indices.dtype)
    run_lookup(write, pairs, NULL, indices, numbers)
    return numbers


def _for_numpy(
    pairs: Pairing, table: np.ndarray, indices: np.ndarray, rows: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray, tuple[np.ndarray, ...]]:
    """Views, a mask and a key for NumPy's indexing: `by_lookup[found]` pairs with `by_row[key]`."""
    numbers = _row_numbers(pairs, indices)
    found = numbers >= 0
    axis, batch, added = pairs.axis, pairs.batch, indices.ndim - pairs.batch
    by_row = np.moveaxis(table, axis, batch)
    by_lookup = np.moveaxis(rows, range(axis, axis + added), range(batch, batch + added))
    batch_key = np.nonzero(found)[:batch] if batch else ()
    return by_row, by_lookup, found, (*batch_key, numbers[found])
