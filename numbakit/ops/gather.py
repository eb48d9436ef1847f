"""Gather and its gradient."""

import math
from typing import Any

import numpy as np

from numbakit.backends import shortcuts
from numbakit.backends.choice import backend_of
from numbakit.backends.copying import apart_from, as_broadcast, copy_of, copy_rarely, for_rereading
from numbakit.backends.interface import Backend
from numbakit.compiler.overloads import overloaded_in
from numbakit.core.dtypes import check_summable, needs_numpy
from numbakit.core.errors import BadValueError
from numbakit.core.host import Array, mark_written
from numbakit.core.marks import by_type, python_only
from numbakit.core.scalars import as_shape
from numbakit.indexmath import FILL, SUM
from numbakit.ops import traced
from numbakit.ops.arguments import as_cast, as_result
from numbakit.ops.indices import arrays_among, as_indexing, as_indices, paired
from numbakit.plans.axes import check_addressable
from numbakit.plans.lookups import Pairing

_FEW_COLUMNS = 16


@overloaded_in("lookups")
def gather(
    params: Any,
    indices: Any,
    axis: int | tuple[int, ...] | None = None,
    *,
    batch_dims: int = 0,
    mode: str = "raise",
    fill_value: Any = 0,
    out: Any = None,
) -> Array:
    """Take the slices of `params` that `indices` name along one axis, or along several.

    >>> import numbakit as nk
    >>> nk.gather([[0, 1], [10, 11], [20, 21]], [2, 0])
    array([[20, 21],
           [ 0,  1]])
    >>> nk.gather([[0, 1], [10, 11], [20, 21]], [1, 0, 1], batch_dims=1)
    array([ 1, 10, 21])
    >>> nk.gather([[0, 1], [10, 11]], ([1, 0, 5], 1), axis=(0, 1), mode="fill", fill_value=-1)
    array([11,  1, -1])

    Parameters
    ----------
    params : array_like
        Of any dtype and layout.
    indices : array_like of integers, or a tuple of them
        For a tuple of K axes: a tuple of K arrays that broadcast, as in NumPy, or one array whose
        last axis has the K coordinates, as in ``tf.gather_nd``. For one axis, a tuple of arrays
        is a `TypeError`.
    axis : int or tuple of int, optional
        The indexed axis, or several consecutive ones. By default, the first after the batch axes.
    batch_dims : int
        How many leading axes `params` and `indices` have in common: each batch entry has its own
        indices. A negative number counts from the rank of `indices`.
    mode : {"raise", "strict", "fill", "clip", "wrap"}
        For an axis of size n, "raise" takes indices in [-n, n) and "strict" in [0, n); any other
        is an `IndexError`. "fill" gives `fill_value` outside [0, n). "clip" and "wrap" are those
        of `numpy.take`. It acts on each coordinate alone.
    fill_value : array_like
        For "fill". It broadcasts to the result, and is cast by NumPy's "same_kind" rule. 0 stands
        for the zero of any dtype.
    out : array, optional
        Receives the result, whose shape and dtype it must have. An error leaves it untouched.

    Returns
    -------
    array
        Of shape ``params.shape[:axis] + indices.shape[batch_dims:] + params.shape[axis + 1:]``.
        With several axes, the shape of one coordinate takes the place of them all.
    """
    taken = shortcuts.taken(params, indices, axis, batch_dims, mode, fill_value, out)
    if taken is not None:
        return taken
    backend = backend_of(params, out, arrays_among(indices))
    if traced.is_tracing(backend):
        return traced.gather(backend, params, indices, axis, batch_dims, mode, fill_value, out)
    table, given = backend.as_array(params, "params"), as_indices(backend, indices, axis)
    if _were_converted(params, indices, given):
        retaken = shortcuts.taken(table, given[0], axis, batch_dims, mode, fill_value, out)
        if retaken is not None:
            return retaken
    filling = _as_filling(fill_value)
    pairs, chosen = paired(table.shape, given, as_indexing(axis, indices, given), batch_dims, mode)
    if out is None and filling is None:
        columns = _as_slice(pairs, table, chosen[0])
        if columns is not None:
            return copy_of(backend, columns)
    rows = as_result(backend, out, pairs.rows_shape, table.dtype)
    table = for_rereading(backend, table, math.prod(pairs.rows_shape))
    if out is None:
        _fill(backend, pairs, table, chosen, rows, filling)
        return backend.result(rows)
    # It would be left half written between a filling and the rows, or between NumPy's allocations.
    is_staged = filling is not None or needs_numpy(rows.dtype) or backend.may_overlap(rows, table)
    for each in chosen:
        is_staged = is_staged or backend.may_overlap(rows, each)
    if is_staged:
        staged = backend.empty(rows.shape, rows.dtype)
        _fill(backend, pairs, table, chosen, staged, filling)
        mark_written(out)
        copy_rarely(backend, rows, staged)
    else:
        backend.check_indices(pairs, chosen)
        mark_written(out)
        backend.copy_rows(pairs, table, chosen, rows, True)
    return out


@python_only
def _were_converted(params: Any, indices: Any, given: list[Array]) -> bool:
    return type(params) is not np.ndarray or given[0] is not indices


@by_type
def _as_filling(value: Any) -> Any:
    """None for the zeros that kernels give."""
    return (
        None if type(value) is int and not value else np.asarray(None) if value is None else value
    )


def _fill(
    backend: Backend, pairs: Pairing, table: Array, indices: list[Array], rows: Array, filling: Any
) -> None:
    if filling is not None:
        value = as_cast(backend, filling, "fill_value", rows)
        value = as_broadcast(value, "fill_value", rows.shape)
        if pairs.mode == FILL:
            copy_rarely(backend, rows, value)
    backend.copy_rows(pairs, table, indices, rows, filling is None)


@overloaded_in("lookups")
def gather_grad(
    grad: Any,
    indices: Any,
    shape: Any,
    axis: int | tuple[int, ...] | None = None,
    *,
    batch_dims: int = 0,
    mode: str = "raise",
    out: Any = None,
) -> Array:
    """The gradient of `gather` for its `params`: the slices of `grad`, summed where they came from.

    >>> import numbakit as nk
    >>> nk.gather_grad([1.0, 2.0, 4.0], [3, 0, 3], shape=(4,))
    array([2., 0., 0., 5.])

    Parameters
    ----------
    grad : array_like
        Integer, floating or complex, with the shape of the result of `gather`. float16 and
        bfloat16 are summed in float32.
    indices, axis, batch_dims, mode
        As given to `gather`. Under "fill", the slices of indices outside [0, n) are dropped.
    shape : tuple of int
        The shape of `params`.
    out : array, optional
        Is overwritten with the result, whose shape and dtype it must have. An error leaves it
        untouched.

    Returns
    -------
    array
        Of shape `shape` and the dtype of `grad`, with the same bits for any number of threads.
    """
    backend = backend_of(grad, out, arrays_among(indices))
    rows, given = backend.as_array(grad, "grad"), as_indices(backend, indices, axis)
    indexing = as_indexing(axis, indices, given)
    pairs, chosen = paired(as_shape(shape), given, indexing, batch_dims, mode)
    check_summable(rows.dtype, "grad")
    if rows.shape != pairs.rows_shape:
        raise BadValueError(
            "grad has shape {}, but indices of shape {} gather {} from shape {}",
            tuple(rows.shape),
            tuple(pairs.index_shape),
            tuple(pairs.rows_shape),
            tuple(pairs.table_shape),
        )
    if out is None:
        check_addressable(pairs.table_shape, rows.itemsize)
        table = backend.zeros(pairs.table_shape, rows.dtype)
        backend.fold_rows(pairs, table, chosen, rows, SUM, False)
        return backend.result(table)
    table = as_result(backend, out, pairs.table_shape, rows.dtype)
    rows = apart_from(backend, table, rows)
    chosen = [apart_from(backend, table, each) for each in chosen]
    backend.check_indices(pairs, chosen)
    mark_written(out)
    backend.fold_rows(pairs, table, chosen, rows, SUM, True)
    return out


@python_only
def _as_slice(pairs: Pairing, table: Array, indices: Array) -> Array | None:
    """A few evenly spaced columns, as in a swap of channels, which a copy shuffles many at once."""
    if not (pairs.axis and indices.ndim == 1 and 0 < len(indices) <= _FEW_COLUMNS):
        return None
    if pairs.batch or len(pairs.sizes) > 1 or type(table) is not np.ndarray:
        return None
    columns = indices.tolist()
    first, step = columns[0], columns[1] - columns[0] if len(columns) > 1 else 1
    key = slice(first, first + step * len(columns), step or 1)
    key = key if key.stop >= 0 else slice(first, None, key.step)
    if list(range(table.shape[pairs.axis])[key][: _FEW_COLUMNS + 1]) != columns:
        return None
    return table[(slice(None),) * pairs.axis + (key,)]
