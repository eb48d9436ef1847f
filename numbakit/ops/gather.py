"""Gather, its gradient, and scatter-add."""

import math
from typing import Any

import numpy as np

from numbakit.backends import shortcuts
from numbakit.backends.choice import backend_of
from numbakit.backends.copying import apart_from, as_broadcast, copy_of, copy_rarely, for_rereading
from numbakit.core.dtypes import check_summable, needs_numpy
from numbakit.core.errors import BadValueError
from numbakit.core.host import Array, mark_written
from numbakit.core.marks import by_type, python_only
from numbakit.core.scalars import Shape, as_int, as_shape
from numbakit.indexmath import MODES, RAISE
from numbakit.ops.arguments import as_cast, as_indices, as_result
from numbakit.plans.axes import check_addressable
from numbakit.plans.lookups import Pairing, mode_number, plan_pairing

_FEW_COLUMNS = 16


def gather(
    params: Any,
    indices: Any,
    axis: int | None = None,
    *,
    batch_dims: int = 0,
    mode: str = "raise",
    out: Any = None,
) -> Array:
    """Take the slices of `params` that `indices` name along one axis.

    >>> import numbakit as nk
    >>> nk.gather([[0, 1], [10, 11], [20, 21]], [2, 0])
    array([[20, 21],
           [ 0,  1]])
    >>> nk.gather([[0, 1], [10, 11], [20, 21]], [1, 0, 1], batch_dims=1)
    array([ 1, 10, 21])

    Parameters
    ----------
    params : array_like
        Of any dtype and layout.
    indices : array_like of integers
    axis : int, optional
        The indexed axis. By default, the first one after the batch axes.
    batch_dims : int
        How many leading axes `params` and `indices` have in common: each batch entry has its own
        indices. A negative number counts from the rank of `indices`.
    mode : {"raise", "strict", "fill", "clip", "wrap"}
        For an axis of size n, "raise" takes indices in [-n, n) and "strict" in [0, n); any other
        is an `IndexError`. "fill" gives zeros outside [0, n). "clip" and "wrap" are those of
        `numpy.take`.
    out : array, optional
        Receives the result, whose shape and dtype it must have. An error leaves it untouched.

    Returns
    -------
    array
        Of shape ``params.shape[:axis] + indices.shape[batch_dims:] + params.shape[axis + 1:]``.
    """
    backend = backend_of(params, out, indices)
    table, chosen = backend.as_array(params, "params"), as_indices(backend, indices)
    if out is None:
        taken = shortcuts.taken(table, chosen, axis, batch_dims, mode)
        if taken is not None:
            return taken
    pairs = _pairing(table.shape, chosen.shape, axis, batch_dims, mode)
    if out is None:
        columns = _as_slice(pairs, table, chosen)
        if columns is not None:
            return copy_of(backend, columns)
    rows = as_result(backend, out, pairs.rows_shape, table.dtype)
    table = for_rereading(backend, table, math.prod(pairs.rows_shape))
    if out is None:
        backend.copy_rows(pairs, table, chosen, rows)
        return backend.result(rows)
    backend.check_indices(pairs, chosen)
    mark_written(out)
    overlaps = backend.may_overlap(rows, table) or backend.may_overlap(rows, chosen)
    if overlaps or needs_numpy(rows.dtype):  # NumPy allocates between its writes
        staged = backend.empty(rows.shape, rows.dtype)
        backend.copy_rows(pairs, table, chosen, staged)
        copy_rarely(backend, rows, staged)
    else:
        backend.copy_rows(pairs, table, chosen, rows)
    return out


def gather_grad(
    grad: Any,
    indices: Any,
    shape: Any,
    axis: int | None = None,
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
    backend = backend_of(grad, out, indices)
    rows, chosen = backend.as_array(grad, "grad"), as_indices(backend, indices)
    pairs = _pairing(as_shape(shape), chosen.shape, axis, batch_dims, mode)
    check_summable(rows.dtype, "grad")
    if rows.shape != pairs.rows_shape:
        raise BadValueError(
            "grad has shape {}, but indices of shape {} gather {} from shape {}",
            tuple(rows.shape),
            tuple(chosen.shape),
            tuple(pairs.rows_shape),
            tuple(pairs.table_shape),
        )
    if out is None:
        check_addressable(pairs.table_shape, rows.itemsize)
        table = backend.zeros(pairs.table_shape, rows.dtype)
        backend.add_rows(pairs, table, chosen, rows, False)
        return backend.result(table)
    table = as_result(backend, out, pairs.table_shape, rows.dtype)
    rows, chosen = apart_from(backend, table, rows), apart_from(backend, table, chosen)
    backend.check_indices(pairs, chosen)
    mark_written(out)
    backend.add_rows(pairs, table, chosen, rows, True)
    return out


def scatter_add(
    target: Any,
    indices: Any,
    updates: Any,
    axis: int | None = None,
    *,
    batch_dims: int = 0,
    mode: str = "raise",
) -> Array:
    """Add `updates`, in place, to the slices of `target` that `indices` name. Repeats accumulate.

    >>> import numbakit as nk, numpy as np
    >>> nk.scatter_add(np.zeros(4, int), [3, 0, 3], 1)
    array([1, 0, 0, 2])

    Parameters
    ----------
    target : array
        Integer, floating or complex. float16 and bfloat16 are summed in float32. An error leaves
        it untouched.
    indices, axis, batch_dims, mode
        As for `gather`. Under "fill", the updates of indices outside [0, n) are dropped.
    updates : array_like
        Broadcasts to the shape that `gather` would return, and is cast by NumPy's "same_kind" rule.

    Returns
    -------
    array
        `target`, with the same bits for any number of threads.
    """
    backend = backend_of(target, updates, indices)
    table, chosen = backend.as_writable(target, "target"), as_indices(backend, indices)
    pairs = _pairing(table.shape, chosen.shape, axis, batch_dims, mode)
    check_summable(table.dtype, "target")
    rows = as_broadcast(as_cast(backend, updates, "updates", table), "updates", pairs.rows_shape)
    chosen = apart_from(backend, table, chosen)
    backend.check_indices(pairs, chosen)
    mark_written(target)
    backend.add_rows(pairs, table, chosen, rows, False)
    return target


@python_only
def _as_slice(pairs: Pairing, table: Array, indices: Array) -> Array | None:
    """A few evenly spaced columns, as in a swap of channels, which a copy shuffles many at once."""
    if not (pairs.axis and indices.ndim == 1 and 0 < len(indices) <= _FEW_COLUMNS):
        return None
    if pairs.batch or type(table) is not np.ndarray:
        return None
    columns = indices.tolist()
    first, step = columns[0], columns[1] - columns[0] if len(columns) > 1 else 1
    key = slice(first, first + step * len(columns), step or 1)
    key = key if key.stop >= 0 else slice(first, None, key.step)
    if list(range(table.shape[pairs.axis])[key][: _FEW_COLUMNS + 1]) != columns:
        return None
    return table[(slice(None),) * pairs.axis + (key,)]


def _pairing(table: Shape, indices: Shape, axis: Any, batch_dims: Any, mode: Any) -> Pairing:
    number = None if axis is None else as_int(axis, "axis")
    return plan_pairing(table, indices, number, as_int(batch_dims, "batch_dims"), _as_mode(mode))


@by_type
def _as_mode(value: Any) -> int:
    return RAISE if value is MODES[RAISE] else mode_number(str(value))
