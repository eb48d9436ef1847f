"""Lookups in dtypes that no kernel moves or folds. Compiled code never meets one."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from numbakit.backends.cpu.lookup import binding
from numbakit.backends.cpu.strided.conversion import converted
from numbakit.core.dtypes import computing_dtype, is_long_double, needs_numpy
from numbakit.core.host import Array
from numbakit.core.marks import python_only
from numbakit.indexmath import FILL, MAX, MIN, SET, SUM
from numbakit.plans.axes import c_strides
from numbakit.plans.lookups import Pairing, along, plan_pairing

_SMALL_TABLE = 16 << 10  # items, which are converted sooner than picked
_UFUNCS: dict[int, Any] = {SUM: np.add, MAX: np.maximum, MIN: np.minimum}


def copy_rows(
    pairs: Pairing, table: Array, indices: list[Array], rows: Array, clears: bool
) -> None:
    by_row, by_lookup, found, key = _for_numpy(pairs, table, indices, rows)
    if clears:
        by_lookup[~found] = np.zeros((), table.dtype)
    by_lookup[found] = by_row[key]


@python_only
def is_folded_otherwise(dtype: np.dtype, fold: int) -> bool:
    if fold == SET:
        return needs_numpy(dtype)
    return not dtype.isnative or not (dtype.kind in "biu" or dtype.char in "fdFD")


def fold_rows(
    usual: Callable[..., None],
    pairs: Pairing,
    table: Array,
    indices: list[Array],
    rows: Array,
    fold: int,
    replaces: bool,
) -> None:
    """`usual` does the same for the other dtypes."""
    folded, dtype = np.zeros(table.shape, table.dtype) if replaces else table, table.dtype
    if fold == SET or is_long_double(dtype):
        by_row, by_lookup, found, key = _for_numpy(pairs, folded, indices, rows)
        write = np.ndarray.__setitem__ if fold == SET else _UFUNCS[fold].at
        with np.errstate(invalid="ignore"):
            write(by_row, key, by_lookup[found])
    else:
        wide = computing_dtype(dtype)
        touched, pairs, indices = touched_rows(pairs, indices)
        own = converted(folded[touched], wide)
        usual(pairs, own, indices, converted(rows, wide), fold, False)
        folded[touched] = converted(own, dtype)
    if replaces:
        table[...] = folded


def touched_rows(pairs: Pairing, indices: list[Array]) -> tuple[Any, Pairing, list[Array]]:
    """A key for no more rows of a large table than there are lookups, and the lookups in those."""
    shape, size, axis = pairs.table_shape, math.prod(pairs.sizes), pairs.axis
    if indices[0].size >= size or math.prod(shape) <= _SMALL_TABLE:
        return ..., pairs, indices
    distinct, places = _renumbered(_row_numbers(pairs, indices), size)
    key = (slice(None),) * axis + np.unravel_index(distinct, pairs.sizes)
    shape = *shape[:axis], len(distinct), *shape[axis + len(pairs.sizes) :]
    return key, plan_pairing(shape, places.shape, along(axis), pairs.batch, FILL), [places]


def for_bags(
    pairs: Pairing, table: Array, indices: Array, bounds: Array
) -> tuple[Pairing, Array, Array]:
    """The same lookups, in a table of the dtype that kernels compute in."""
    touched: Any = ...
    if bounds[-1] - bounds[0] == indices.size:  # or this would check those that no bag has
        touched, pairs, (indices,) = touched_rows(pairs, [indices])
    return pairs, converted(table[touched], computing_dtype(table.dtype)), indices


def _renumbered(named: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray]:
    """The distinct rows that are named, and each lookup's place among them, or -1. With no sort."""
    rows = np.maximum(named, -1)
    found = rows[rows >= 0]
    places = np.empty(size + 1, np.min_scalar_type(-1 - len(found)))
    places[found] = order = np.arange(len(found))
    distinct = found[places[found] == order]
    places[distinct], places[-1] = order[: len(distinct)], -1
    return distinct, places[rows].astype(np.intp)


def _row_numbers(pairs: Pairing, indices: list[Array]) -> np.ndarray:
    """The row that each lookup names, negative if none: its offset in a table of single bytes."""
    numbers, indexing = np.empty(pairs.index_shape, np.int64), pairs.indexing
    all_axes = indexing._replace(axes=tuple(range(len(pairs.sizes))))
    in_bytes = plan_pairing(pairs.sizes, pairs.index_shape, all_axes, 0, pairs.mode)
    strides = tuple(c_strides(pairs.sizes, 1))
    layout = binding.layout_of(strides, numbers.strides, numbers.dtype, indices)
    write = binding.kernel_for(in_bytes, layout, binding.Task(binding.WRITE_OFFSETS))
    binding.run(write, pairs, numbers, indices, numbers)
    return numbers


def _for_numpy(
    pairs: Pairing, table: Array, indices: list[Array], rows: Array
) -> tuple[np.ndarray, np.ndarray, np.ndarray, tuple[np.ndarray, ...]]:
    """Views, a mask and a key for NumPy's indexing: `by_lookup[found]` pairs with `by_row[key]`."""
    numbers = _row_numbers(pairs, indices)
    found = numbers >= 0
    axis, batch, added, count = pairs.axis, pairs.batch, numbers.ndim - pairs.batch, len(indices)
    by_row = np.moveaxis(table, range(axis, axis + count), range(batch, batch + count))
    by_lookup = np.moveaxis(rows, range(axis, axis + added), range(batch, batch + added))
    batch_key = np.nonzero(found)[:batch] if batch else ()
    sizes = [size or 1 for size in pairs.sizes]  # NumPy would refuse even no numbers
    return by_row, by_lookup, found, (*batch_key, *np.unravel_index(numbers[found], sizes))
