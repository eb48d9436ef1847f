"""Strided slice, its gradient, and assignment to a slice."""

import math
from typing import Any

import numpy as np

from numbakit.backends import shortcuts
from numbakit.backends.choice import backend_of
from numbakit.backends.copying import apart_from, as_broadcast, copier, copy_into, copy_of, run_both
from numbakit.backends.interface import Backend
from numbakit.compiler.overloads import overloaded_in
from numbakit.core.dtypes import casts_surely, needs_numpy
from numbakit.core.errors import BadValueError
from numbakit.core.host import Array, Kernel, mark_written
from numbakit.core.marks import deferred, planner, python_only
from numbakit.core.scalars import Shape, as_shape
from numbakit.ops import traced
from numbakit.ops.arguments import as_cast, as_result
from numbakit.ops.keys import Key, as_key, select, selected_ranges
from numbakit.plans.axes import Axis, check_addressable
from numbakit.plans.strided import STAGED_BYTES, Range, copy_axes, plan_copy, plan_zeros_around

# A smaller gradient stays in the cache while it is zeroed, and a larger one comes as fresh pages,
# which the system has zeroed already.
_CACHED_BYTES, _FRESH_BYTES = STAGED_BYTES, 32 << 20


@overloaded_in("operations")
def strided_slice(x: Any, key: Any, *, out: Any = None) -> Array:
    """Copy ``x[key]`` to a contiguous array.

    >>> import numbakit as nk, numpy as np
    >>> nk.strided_slice(np.arange(12).reshape(3, 4), np.s_[1:, ::-2])
    array([[ 7,  5],
           [11,  9]])

    Parameters
    ----------
    x : array_like
        Of any dtype and layout.
    key : basic index
        Integers, slices, an ellipsis and None, as from `numpy.s_` or `slice_key`.
    out : array, optional
        Receives the result, whose shape and dtype it must have.

    Returns
    -------
    array
        A copy, never a view. Integers on every axis give an array of rank 0.
    """
    backend = backend_of(x, out)
    if traced.is_tracing(backend):
        return traced.strided_slice(x, key, out)
    view = select(backend.as_array(x, "x"), as_key(key))
    if out is None:
        return backend.result(copy_of(backend, view))
    result = as_result(backend, out, view.shape, view.dtype)
    view = apart_from(backend, result, view)
    mark_written(out)
    copy_into(backend, result, view)
    return out


@overloaded_in("operations")
def strided_slice_grad(grad: Any, key: Any, shape: Any, *, out: Any = None) -> Array:
    """The gradient of `strided_slice`: zeros of `shape`, with `grad` at `key`.

    >>> import numbakit as nk, numpy as np
    >>> nk.strided_slice_grad([1, 2, 3], np.s_[::-2], shape=(5,))
    array([3, 0, 2, 0, 1])

    Parameters
    ----------
    grad : array_like
        With exactly the shape of the slice.
    key : basic index
    shape : tuple of int
        The shape of `x`.
    out : array, optional
        Is overwritten with the result, whose shape and dtype it must have.

    Returns
    -------
    array
    """
    backend = backend_of(grad, out)
    values, key, shape = backend.as_array(grad, "grad"), as_key(key), as_shape(shape)
    dtype = values.dtype
    size = check_addressable(shape, dtype.itemsize)
    is_one_pass = _CACHED_BYTES <= size < _FRESH_BYTES and not shortcuts.pads(values, shape, size)
    is_zeroed = out is None and not (is_one_pass and _has_runs(backend, key, shape, dtype))
    result = backend.zeros(shape, dtype) if is_zeroed else as_result(backend, out, shape, dtype)
    view = select(result, key)
    if values.shape != view.shape:
        message = "grad has shape {}, but key selects {} from shape {}"
        raise BadValueError(message, tuple(values.shape), tuple(view.shape), tuple(shape))
    if out is not None:
        values = apart_from(backend, result, values)
        mark_written(out)
    if is_zeroed:
        copy_into(backend, view, values)
    elif size < _CACHED_BYTES or not math.prod(view.shape) or needs_numpy(dtype):
        zero = backend.zeros((1,), dtype)
        clear, copy = copier(backend, result, zero), copier(backend, view, values)
        run_both(clear, (result, zero), copy, (view, values))
    else:
        _write_once(backend, key, result, view, values)
    return backend.result(result) if out is None else out


def _has_runs(backend: Backend, key: Key, shape: Shape, dtype: np.dtype) -> bool:
    """Otherwise zeros lie between single items, and are slow to write one by one."""
    strides = select(backend.empty(shape, dtype), key).strides
    return len(strides) > 0 and abs(strides[-1]) == dtype.itemsize


@deferred
def _write_once(backend: Backend, key: Key, whole: Array, view: Array, values: Array) -> None:
    """Fill the view with the values and the rest of the whole with zeros, in one pass."""
    ranges = tuple(selected_ranges(key, whole.shape))
    inside = tuple(copy_axes(view.shape, view.strides, values.strides))
    write = _gradient_kernel(backend, ranges, whole.shape, whole.strides, inside, whole.itemsize)
    write((view, values, whole, backend.zeros((1,), whole.dtype)))


@planner
def _gradient_kernel(
    backend: Backend,
    ranges: tuple[Range, ...],
    shape: Shape,
    strides: Shape,
    inside: tuple[Axis, ...],
    itemsize: int,
) -> Kernel:
    zeros = plan_zeros_around(ranges, shape, strides, itemsize)
    return backend.strided_copy([plan_copy(list(inside), itemsize)] + zeros)


@overloaded_in("operations")
def strided_slice_assign(x: Any, key: Any, value: Any) -> Array:
    """Write `value` to ``x[key]``, in place.

    >>> import numbakit as nk, numpy as np
    >>> nk.strided_slice_assign(np.zeros(5, int), np.s_[1::2], 7)
    array([0, 7, 0, 7, 0])

    Parameters
    ----------
    x : array
        An error leaves it untouched.
    key : basic index
    value : array_like
        Broadcasts to the slice, and is cast by NumPy's "same_kind" rule. It may overlap `x`.

    Returns
    -------
    array
        `x`.
    """
    backend = backend_of(x, value)
    view = select(backend.as_writable(x, "x"), as_key(key))
    if _cast_in_place(backend, x, view, value):
        return x
    values = as_cast(backend, value, "value", view)
    write = copier(backend, view, values)
    mark_written(x)
    write((view, values))
    return x


@python_only
def _cast_in_place(backend: Backend, x: Any, view: Array, value: Any) -> bool:
    """Write a large value of another dtype with no temporary, if that cannot fail halfway."""
    if view.nbytes <= STAGED_BYTES or not hasattr(value, "__array__"):
        return False
    given = backend.as_array(value, "value")
    is_large_cast = given.dtype != view.dtype and given.nbytes > STAGED_BYTES
    if not (is_large_cast and casts_surely(given.dtype, view.dtype)):
        return False
    given = as_broadcast(given, "value", view.shape)
    mark_written(x)
    with np.errstate(all="ignore"):  # a warning could be an error, after the writing
        np.copyto(view, given)
    return True
