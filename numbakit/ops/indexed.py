"""Copying and adding indexed rows: cached plans, and the route that each dtype takes."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from numbakit import cpu
from numbakit.backend import Array, Backend
from numbakit.cpu.indexed.binding import write_offsets
from numbakit.ops import lookups
from numbakit.ops.arguments import as_int
from numbakit.ops.copying import Shape, moves_as_bytes, write_whole
from numbakit.ops.lookups import IndexedKernel


@dataclass(frozen=True, eq=False)
class Pairing:
    """Which elements of a table go with which of the rows (see `lookups`), whatever the layout."""

    table_shape: Shape
    index_shape: Shape
    rows_shape: Shape
    axis: int
    batch: int
    mode: int
    may_refuse: bool


def pairing(
    table_shape: Shape, index_shape: Shape, axis: Any, batch_dims: Any, mode: Any
) -> Pairing:
    if axis is not None:
        axis = as_int(axis, "axis")
    if type(batch_dims) is not int or type(mode) is not str:
        batch_dims, mode = as_int(batch_dims, "batch_dims"), str(mode)
    return _pairing(table_shape, index_shape, axis, batch_dims, mode)


@functools.lru_cache(maxsize=1024)
def _pairing(
    table_shape: Shape, index_shape: Shape, axis: int | None, batch_dims: int, mode: str
) -> Pairing:
    axis, batch = lookups.check_axes(table_shape, index_shape, axis, batch_dims)
    rows_shape = tuple(lookups.rows_shape(table_shape, index_shape, axis, batch))
    number = lookups.mode_number(mode)
    may_refuse = lookups.may_refuse(number, table_shape[axis])
    return Pairing(table_shape, index_shape, rows_shape, axis, batch, number, may_refuse)


@functools.lru_cache(maxsize=1024)
def prepared(
    prepare: Callable[..., IndexedKernel],
    pairs: Pairing,
    table_strides: Shape,
    index_strides: Shape,
    rows_strides: Shape,
    dtype: np.dtype,
    index_dtype: np.dtype,
    *options: int,
) -> IndexedKernel:
    """A backend's kernel, planned for arrays of these layouts."""
    arrays = pairs.table_shape, table_strides, pairs.index_shape, index_strides, rows_strides
    plan = lookups.plan_lookups(*arrays, dtype.itemsize, pairs.axis, pairs.batch, pairs.mode)
    return prepare(plan, dtype, index_dtype, *options)


def _index_error(pairs: Pairing, indices: Array, position: int) -> IndexError:
    where = tuple(map(int, np.unravel_index(position, indices.shape)))
    size = pairs.table_shape[pairs.axis]
    return IndexError(lookups.index_message(where, indices[where].item(), size, pairs.mode))


def check_indices(backend: Backend, pairs: Pairing, indices: Array) -> None:
    """Find a bad index before anything is written to an array that the caller holds."""
    if pairs.may_refuse:
        nowhere = (0,) * len(pairs.table_shape), indices.strides, (0,) * len(pairs.rows_shape)
        check = prepared(backend.index_check, pairs, *nowhere, indices.dtype, indices.dtype)
        bad = check(indices, indices, indices)  # the table and the rows go unused
        if bad is not None:
            raise _index_error(pairs, indices, bad)


def copy_rows(backend: Backend, pairs: Pairing, table: Array, indices: Array, rows: Array) -> Array:
    """Fill `rows` from `table`, and return them."""
    dtype = table.dtype
    if not moves_as_bytes(dtype):
        by_row, by_lookup, found, key = _for_numpy(pairs, table, indices, rows)
        by_lookup[~found] = np.zeros((), dtype)
        by_lookup[found] = by_row[key]
        return rows
    copy = prepared(
        backend.indexed_copy,
        pairs,
        table.strides,
        indices.strides,
        rows.strides,
        dtype,
        indices.dtype,
    )
    bad = copy(table, indices, rows)
    if bad is not None:
        raise _index_error(pairs, indices, bad)
    return rows


def set_to_sums(
    backend: Backend, pairs: Pairing, table: Array, indices: Array, rows: Array
) -> None:
    """`add_rows` into zeros, with `table` untouched until nothing more can fail."""
    dtype = table.dtype
    is_plain = dtype.isnative and (dtype.kind in "iu" or dtype.char in "fdFD")
    if backend is cpu and is_plain and _copies_for(pairs, dtype.itemsize) == 1:
        add = _adder(backend, pairs, table, indices, rows, 1)
        write_whole(functools.partial(table.fill, 0), functools.partial(add, table, indices, rows))
    else:  # these need memory on the way
        sums = add_rows(backend, pairs, backend.zeros(table.shape, dtype), indices, rows)
        table[...] = sums


def add_rows(backend: Backend, pairs: Pairing, table: Array, indices: Array, rows: Array) -> Array:
    """Add `rows` into `table`, and return it."""
    dtype = table.dtype
    if backend is not cpu:
        _add(backend, pairs, table, indices, rows)
    elif dtype.type in (np.longdouble, np.clongdouble):
        by_row, by_lookup, found, key = _for_numpy(pairs, table, indices, rows)
        np.add.at(by_row, key, by_lookup[found])
    elif dtype.itemsize == 2 and dtype.kind not in "iu":
        _add_as(np.dtype(np.float32), backend, pairs, table, indices, rows)
    elif not dtype.isnative:
        _add_as(dtype.newbyteorder("="), backend, pairs, table, indices, rows)
    elif (copies := _copies_for(pairs, dtype.itemsize)) > 1:
        sums = backend.aligned_empty((copies, *table.shape), dtype)
        sums[...] = -np.zeros((), dtype)  # adding -0.0 changes no bit
        _add(backend, pairs, sums, indices, rows, copies)
        into_first = pairing((1, *table.shape), (copies,), 0, 0, "raise")
        _add(backend, into_first, table[None], np.zeros(copies, indices.dtype), sums)
    else:
        _add(backend, pairs, table, indices, rows)
    return table


def _adder(
    backend: Backend, pairs: Pairing, table: Array, indices: Array, rows: Array, copies: int
) -> IndexedKernel:
    strides = table.strides[copies > 1 :], indices.strides, rows.strides
    return prepared(backend.indexed_add, pairs, *strides, table.dtype, indices.dtype, copies)


def _add(
    backend: Backend, pairs: Pairing, table: Array, indices: Array, rows: Array, copies: int = 1
) -> None:
    bad = _adder(backend, pairs, table, indices, rows, copies)(table, indices, rows)
    if bad is not None:
        raise _index_error(pairs, indices, bad)


@functools.lru_cache(maxsize=1024)
def _copies_for(pairs: Pairing, itemsize: int) -> int:
    shapes = pairs.table_shape, pairs.index_shape
    return lookups.copies_for(*shapes, itemsize, pairs.axis, pairs.batch)


def _add_as(
    dtype: np.dtype, backend: Backend, pairs: Pairing, table: Array, indices: Array, rows: Array
) -> None:
    """Sum in another dtype, converting no more rows of the table than there are lookups."""
    touched: Any = ...
    if indices.size < table.shape[pairs.axis]:
        named = _row_numbers(pairs, indices)
        distinct = np.unique(named[named >= 0])
        indices = np.where(named >= 0, np.searchsorted(distinct, named), -1)
        touched = (slice(None),) * pairs.axis + (distinct,)
    sums = table[touched].astype(dtype)
    if touched is not ...:
        pairs = pairing(sums.shape, indices.shape, pairs.axis, pairs.batch, "fill")
    add_rows(backend, pairs, sums, indices, rows.astype(dtype))
    with np.errstate(over="ignore"):  # as silent as the sums of other dtypes
        table[touched] = sums


def _row_numbers(pairs: Pairing, indices: np.ndarray) -> np.ndarray:
    """The row that each index names, negative if none: its offset in a table of single bytes."""
    numbers = np.empty(indices.shape, np.int64)
    table = (pairs.table_shape[pairs.axis],), (1,)
    arrays = *table, indices.shape, indices.strides, numbers.strides
    plan = lookups.plan_lookups(*arrays, numbers.itemsize, 0, 0, pairs.mode)
    bad = write_offsets(plan, indices, numbers)
    if bad is not None:
        raise _index_error(pairs, indices, bad)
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
