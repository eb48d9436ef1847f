"""Gathering rows and reducing them by bags, in one pass, and its gradient."""

import math
from typing import Any, NamedTuple

import numpy as np

from numbakit.backends import cpu
from numbakit.backends.choice import backend_of, on_host
from numbakit.backends.copying import as_broadcast, copy_rarely
from numbakit.backends.cpu.strided.conversion import converted
from numbakit.backends.interface import Backend
from numbakit.compiler.overloads import overloaded_in
from numbakit.core import dtypes
from numbakit.core.errors import BadValueError
from numbakit.core.host import (
    Array,
    as_column,
    device_kind,
    is_c_contiguous,
    mark_written,
    one_integer,
    reshaped,
)
from numbakit.core.marks import by_type, deferred, procedure, python_only
from numbakit.core.scalars import Shape
from numbakit.indexmath import CLIP, FILL, MAX, MEAN, MIN, NO_ROW, REDUCTIONS, SUM
from numbakit.ops.arguments import as_result
from numbakit.ops.indices import as_fold, as_integers, as_mode, check_not_coordinates
from numbakit.plans.lookups import Bags, Pairing, along, plan_bags, plan_pairing


@overloaded_in("lookups")
def gather_reduce(
    params: Any,
    indices: Any,
    offsets: Any = None,
    *,
    reduce: str = "sum",
    weights: Any = None,
    mode: str = "raise",
    out: Any = None,
) -> Array:
    """Reduce bags of rows, which are never stored: one row of the result for each bag.

    >>> import numbakit as nk
    >>> table = [[1.0, 2.0], [10.0, 20.0], [100.0, 200.0]]
    >>> nk.gather_reduce(table, [2, 0, 1], offsets=[0, 2, 2, 3])
    array([[101., 202.],
           [  0.,   0.],
           [ 10.,  20.]])
    >>> nk.gather_reduce(table, [[0, 1], [2, -1]], reduce="mean", mode="fill")
    array([[  5.5,  11. ],
           [100. , 200. ]])

    Parameters
    ----------
    params : array_like
        Numbers, with the rows along the first axis. float16 and bfloat16 are summed in float32.
    indices : array_like of integers, or None
        None stands for all the rows in order, so that bags are runs of them.
    offsets : array_like of integers, optional
        Bag n is ``indices[offsets[n]:offsets[n + 1]]``, so there is one more than there are bags,
        as in a CSR matrix's `indptr`. Without them, the bags are the last axis of `indices`.
    reduce : {"sum", "mean", "max", "min"}
        An empty bag gives zeros. The last two spread NaN.
    weights : array_like, optional
        For "sum" and "mean": a real number for each index, which multiplies its row. The mean is
        still divided by the number of rows.
    mode : str
        As for `gather`. "fill" leaves an index outside [0, n) out of its bag.
    out : array, optional
        Receives the result, whose shape and dtype it must have. An error leaves it untouched.

    Returns
    -------
    array
        Of shape ``(len(offsets) - 1, *params.shape[1:])``, or without offsets
        ``indices.shape[:-1] + params.shape[1:]``, with the same bits for any number of threads.
    """
    backend = backend_of(params, out, indices, weights, offsets)
    table, fold = backend.as_array(params, "params"), as_fold(reduce, SUM, MEAN)
    check_reducible(table.dtype, "params", fold)
    given = None if indices is None else _as_indices(backend, indices)
    call = _read(backend, table, given, offsets, weights, table.dtype, fold, as_mode(mode))
    target = None if out is None else as_result(backend, out, call.shape, table.dtype)
    result = backend.empty(call.shape, dtypes.computing_dtype(table.dtype))
    rows, first_fold = reshaped(result, call.flat_shape), SUM if fold == MEAN else fold
    backend.reduce_bags(call.pairs, call.table, call.indices, rows, call.bags, first_fold)
    if fold != SUM:
        backend.finish_bags(rows, _sizes(backend, call), fold)
    return _delivered(backend, result, table.dtype, out, target)


@overloaded_in("lookups")
def gather_reduce_grad(
    grad: Any,
    params: Any,
    indices: Any,
    offsets: Any = None,
    *,
    reduce: str = "sum",
    weights: Any = None,
    mode: str = "raise",
    out: Any = None,
) -> Array:
    """The gradient of `gather_reduce` for its `params`.

    >>> import numbakit as nk
    >>> nk.gather_reduce_grad([1.0, 2.0], [5.0, 7.0, 7.0], [[0, 2, 1], [1, 0, 0]], reduce="max")
    array([0., 2., 1.])

    Parameters
    ----------
    grad : array_like
        With the shape of the result of `gather_reduce`.
    params, indices, offsets, reduce, weights, mode
        As given to `gather_reduce`. Only "max" and "min" read the values of `params`: in each
        column, a bag's gradient goes to the first of its rows that has the result.
    out : array, optional
        Is overwritten with the result, whose shape and dtype it must have. An error leaves it
        untouched.

    Returns
    -------
    array
        Of the shape of `params` and the dtype of `grad`, with the same bits for any number of
        threads.
    """
    backend = backend_of(grad, params, out, indices, weights, offsets)
    terms, table = backend.as_array(grad, "grad"), backend.as_array(params, "params")
    dtype, fold = terms.dtype, as_fold(reduce, SUM, MEAN)
    check_gradient_dtypes(dtype, table.dtype, fold)
    given = None if indices is None else _as_indices(backend, indices)
    call = _read(backend, table, given, offsets, weights, dtype, fold, as_mode(mode))
    if terms.shape != call.shape:
        message = "grad has shape {}, but these bags of params with shape {} give {}"
        raise BadValueError(message, tuple(terms.shape), tuple(table.shape), tuple(call.shape))
    target = None if out is None else as_result(backend, out, table.shape, dtype)
    if dtypes.is_widened(dtype):
        terms = _cast(terms, dtypes.computing_dtype(dtype))
    rows = reshaped(_contiguous(backend, terms, fold == MEAN), call.flat_shape)
    result = backend.zeros(table.shape, rows.dtype)
    if fold in (MAX, MIN):
        _add_to_best(backend, call, result, rows, fold)
    else:
        if fold == MEAN:
            backend.finish_bags(rows, _sizes(backend, call), fold)
        sums = reshaped(result, call.table.shape)
        backend.spread_bags(call.pairs, sums, call.indices, rows, call.bags)
    return _delivered(backend, result, dtype, out, target)


class _Call(NamedTuple):
    pairs: Pairing
    table: Array
    indices: Array
    bags: Bags
    shape: Shape  # of the reduced rows
    flat_shape: Shape  # as a matrix


def _read(
    backend: Backend,
    params: Array,
    given: Array,
    offsets: Any,
    weights: Any,
    dtype: np.dtype,
    fold: int,
    mode: int,
) -> _Call:
    if len(params.shape) == 0:
        raise BadValueError("params must have an axis of rows, but has shape ()")
    if given is None:  # each row is a table of one row, which its own lookup names
        check_has_offsets(offsets is not None)
        table, batch, number = as_column(params), 1, CLIP
        indices = as_broadcast(backend.from_host(one_integer(0)), "indices", params.shape[:1])
    else:
        table, batch, number, indices = params, 0, mode, given
    if offsets is None:
        if len(indices.shape) == 0:
            raise BadValueError("without offsets, indices must have an axis, not shape ()")
        outer = indices.shape[:-1]
        bounds = _bounds_by_length(backend, math.prod(outer), indices.shape[-1])
    else:
        bounds = _bounds_by_offsets(backend, _as_offsets(offsets), indices.shape)
        outer = tuple([bounds.shape[0] - 1])
    if weights is None:
        bags = Bags(bounds, indices, False)
    else:
        if fold in (MAX, MIN):
            raise BadValueError("weights need reduce = 'sum' or 'mean', not 'max' or 'min'")
        factors = as_broadcast(_as_weights(backend, weights, dtype), "weights", indices.shape)
        bags = Bags(bounds, factors, True)
    pairs, shape, flat_shape = plan_bags(table.shape, indices.shape, outer, batch, number)
    return _Call(pairs, table, indices, bags, shape, flat_shape)


@procedure
def _bounds_by_length(backend: Backend, bags: int, length: int) -> Array:
    unused = np.empty((0,), dtypes.int64())
    return backend.from_host(cpu.bag_bounds(unused, bags, bags * length, length))


@procedure
def _bounds_by_offsets(backend: Backend, offsets: Array, index_shape: Shape) -> Array:
    if len(offsets.shape) != 1 or offsets.shape[0] == 0:
        raise BadValueError("offsets must have shape (bags + 1,), not {}", tuple(offsets.shape))
    if len(index_shape) != 1:
        message = "with offsets, indices must have one axis, not shape {}"
        raise BadValueError(message, tuple(index_shape))
    return backend.from_host(cpu.bag_bounds(offsets, offsets.shape[0] - 1, index_shape[0], -1))


@by_type
def _as_indices(backend: Backend, value: Any) -> Array:
    check_not_coordinates(value, is_for_bags=True)
    return as_integers(backend, value, "indices")


@by_type
def _as_offsets(value: Any) -> Array:
    return as_integers(cpu, on_host(value, "offsets") if device_kind(value) else value, "offsets")


@by_type
def _as_weights(backend: Backend, value: Any, dtype: np.dtype) -> Array:
    weights = backend.as_array(value, "weights")
    check_weights(weights.dtype if weights.size else np.dtype(bool), dtype)
    if dtypes.is_widened(weights.dtype) or dtypes.is_long_double(weights.dtype) or not weights.size:
        return _cast(weights, dtypes.lane_dtype(dtypes.computing_dtype(dtype), SUM))
    return weights


def check_weights(given: np.dtype, dtype: np.dtype) -> None:
    is_real = dtypes.can_fold(given, MAX)
    if not is_real or (dtype.kind in "iu" and given.kind not in "biu"):
        wanted = "integers" if dtype.kind in "iu" else "real numbers"
        raise TypeError(f"weights for rows of {dtype} must be {wanted}, not {given}")


@python_only
def check_has_offsets(has_offsets: bool) -> None:
    if not has_offsets:
        raise TypeError("indices = None needs offsets")


@python_only
def check_reducible(dtype: np.dtype, name: str, fold: int) -> None:
    dtypes.check_foldable(dtype, name, fold)
    if dtypes.is_long_double(dtype):
        raise TypeError(f"reduce = {REDUCTIONS[fold]!r} does not take {name} of {dtype} in bags")


@python_only
def check_gradient_dtypes(grad: np.dtype, params: np.dtype, fold: int) -> None:
    check_reducible(grad, "grad", MEAN if fold == MEAN else SUM)
    if fold in (MAX, MIN):
        check_reducible(params, "params", fold)


def _sizes(backend: Backend, call: _Call) -> Array:
    """For `finish_bags`."""
    return _counted(backend, call) if call.pairs.mode == FILL else call.bags.bounds


@deferred
def _counted(backend: Backend, call: _Call) -> Array:
    """How many of each bag's indices name a row."""
    table = as_broadcast(backend.from_host(one_integer(1)), "params", call.table.shape[:1])
    pairs = plan_pairing(table.shape, call.indices.shape, along(0), 0, FILL)
    counts = backend.empty(call.flat_shape[:1], table.dtype)
    bags = Bags(call.bags.bounds, table, False)
    backend.reduce_bags(pairs, table, call.indices, as_column(counts), bags, SUM)
    return counts


@deferred
def _add_to_best(backend: Backend, call: _Call, result: Array, rows: Array, fold: int) -> Array:
    best, table = backend.empty(rows.shape, dtypes.int64()), _contiguous(backend, call.table, False)
    copy_rarely(backend, best, backend.from_host(one_integer(NO_ROW)))
    backend.find_best(call.pairs, table, call.indices, best, call.bags, fold)
    items = reshaped(result, tuple([math.prod(result.shape)]))
    pairs = plan_pairing(items.shape, best.shape, along(0), 0, FILL)
    backend.fold_rows(pairs, items, [best], rows, SUM, False)
    return result


def _contiguous(backend: Backend, array: Array, is_changed: bool) -> Array:
    if is_c_contiguous(array) and not is_changed:
        return array
    return copy_rarely(backend, backend.empty(array.shape, array.dtype), array)


def _cast(array: Array, dtype: np.dtype) -> Array:
    return converted(array, dtype) if type(array) is np.ndarray else array.astype(dtype)


def _delivered(backend: Backend, result: Array, dtype: np.dtype, out: Any, target: Array) -> Array:
    """`out` is written only now, so neither an error nor an overlap can spoil it."""
    if dtypes.is_widened(dtype):
        result = _cast(result, dtype)
    if out is None:
        return backend.result(result)
    mark_written(out)
    copy_rarely(backend, target, result)
    return out
