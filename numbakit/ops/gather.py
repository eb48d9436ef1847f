"""Gather, its gradient, and scatter-add."""

from typing import Any

from numbakit.backend import Array, backend_of
from numbakit.cpu.arrays import mark_written
from numbakit.ops.arguments import (
    as_broadcast,
    as_cast,
    as_indices,
    as_out,
    as_shape,
    check_summable,
)
from numbakit.ops.axes import check_addressable
from numbakit.ops.copying import apart_from, moves_as_bytes
from numbakit.ops.indexed import add_rows, check_indices, copy_rows, pairing, set_to_sums
from numbakit.ops.lookups import grad_mismatch
from numbakit.overloads import compilable


@compilable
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
    table, indices = backend.as_array(params, "params"), as_indices(backend, indices)
    pairs = pairing(table.shape, indices.shape, axis, batch_dims, mode)
    if out is None:
        rows = backend.empty(pairs.rows_shape, table.dtype)
        return backend.result(copy_rows(backend, pairs, table, indices, rows))
    rows = as_out(backend, out, pairs.rows_shape, table.dtype)
    check_indices(backend, pairs, indices)
    mark_written(out)
    overlaps = backend.may_overlap(rows, table) or backend.may_overlap(rows, indices)
    if overlaps or not moves_as_bytes(rows.dtype):  # NumPy allocates between its writes
        rows[...] = copy_rows(backend, pairs, table, indices, backend.empty(rows.shape, rows.dtype))
    else:
        copy_rows(backend, pairs, table, indices, rows)
    return out


@compilable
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
    rows, indices = backend.as_array(grad, "grad"), as_indices(backend, indices)
    shape = as_shape(shape, "shape")
    pairs = pairing(shape, indices.shape, axis, batch_dims, mode)
    check_summable(rows.dtype, "grad")
    if rows.shape != pairs.rows_shape:
        grad_mismatch(rows.shape, indices.shape, pairs.rows_shape, shape)
    if out is None:
        check_addressable(shape, rows.itemsize)
        table = backend.zeros(shape, rows.dtype)
        return backend.result(add_rows(backend, pairs, table, indices, rows))
    table = as_out(backend, out, shape, rows.dtype)
    rows, indices = apart_from(backend, table, rows), apart_from(backend, table, indices)
    check_indices(backend, pairs, indices)
    mark_written(out)
    set_to_sums(backend, pairs, table, indices, rows)
    return out


@compilable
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
    table, indices = backend.as_writable(target, "target"), as_indices(backend, indices)
    pairs = pairing(table.shape, indices.shape, axis, batch_dims, mode)
    check_summable(table.dtype, "target")
    rows = as_broadcast(as_cast(backend, updates, "updates", table), "updates", pairs.rows_shape)
    indices = apart_from(backend, table, indices)
    check_indices(backend, pairs, indices)
    mark_written(target)
    add_rows(backend, pairs, table, indices, rows)
    return target
