"""Strided slice, its gradient, and assignment to a slice."""

import functools
from typing import Any

import numpy as np

from numbakit.backend import Array, Backend, backend_of
from numbakit.cpu.arrays import mark_written
from numbakit.ops.arguments import as_broadcast, as_cast, as_out, as_shape, casts_surely
from numbakit.ops.axes import Axis, check_addressable
from numbakit.ops.copying import (
    Shape,
    apart_from,
    copier,
    copy_into,
    copy_of,
    moves_as_bytes,
    write_whole,
)
from numbakit.ops.keys import as_key, select, selected_ranges
from numbakit.ops.strided import CopyKernel, CopyPlan, copy_axes, plan_copy
from numbakit.overloads import compilable

# A smaller gradient stays in the cache while it is zeroed, and a larger one comes as fresh pages,
# which the system has zeroed already.
_ZEROED_AROUND_BYTES = range(256 << 10, 32 << 20)
_STAGED_CAST_BYTES = 1 << 20  # a larger value is cast where it goes, with no temporary


@compilable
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
    view = select(backend.as_array(x, "x"), as_key(key))
    if out is None:
        return backend.result(copy_of(backend, view))
    result = as_out(backend, out, view.shape, view.dtype)
    mark_written(out)
    copy_into(backend, result, apart_from(backend, result, view))
    return out


@compilable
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
    values, key, shape = backend.as_array(grad, "grad"), as_key(key), as_shape(shape, "shape")
    dtype = values.dtype
    size = check_addressable(shape, dtype.itemsize)
    is_zeroed = out is None and size not in _ZEROED_AROUND_BYTES
    if out is None:
        result = (backend.zeros if is_zeroed else backend.empty)(shape, dtype)
    else:
        result = as_out(backend, out, shape, dtype)
        values = apart_from(backend, result, values)
    view = select(result, key)
    if values.shape != view.shape:
        raise ValueError(
            f"grad has shape {values.shape}, but key selects {view.shape} from shape {shape}"
        )
    mark_written(out)
    if is_zeroed:
        copy_into(backend, view, values)
    elif size < _ZEROED_AROUND_BYTES.start or not view.size or not moves_as_bytes(dtype):
        clear = copier(backend, result, backend.zeros((), dtype))
        write_whole(clear, copier(backend, view, values))
    else:
        ranges = tuple(selected_ranges(key, shape))
        layouts = shape, result.strides, view.shape, view.strides, values.strides
        kernel = _gradient_kernel(backend, ranges, *layouts, dtype.itemsize)
        kernel((view, values, result, backend.zeros((), dtype)))
    return backend.result(result) if out is None else out


@functools.lru_cache(maxsize=256)
def _gradient_kernel(
    backend: Backend,
    ranges: tuple[range, ...],
    shape: Shape,
    strides: Shape,
    view_shape: Shape,
    view_strides: Shape,
    grad_strides: Shape,
    itemsize: int,
) -> CopyKernel:
    """Takes the slice, the gradient, the whole and a zero. It writes every element once."""
    plans: list[CopyPlan] = [plan_copy(copy_axes(view_shape, view_strides, grad_strides), itemsize)]
    whole = copy_axes(shape, strides, [0] * len(shape))
    inside: list[Axis] = []
    offset = 0
    # Each zero belongs to the first axis on which it lies outside the slice.
    for axis, chosen in enumerate(ranges):
        stride, first, last = strides[axis], chosen[0], chosen[-1]
        step = chosen.step if len(chosen) > 1 else 1
        for start, gaps in (
            (0, [(first, stride, 0, 0)]),
            (first + 1, [(len(chosen) - 1, step * stride, 0, 0), (step - 1, stride, 0, 0)]),
            (last + 1, [(shape[axis] - last - 1, stride, 0, 0)]),
        ):
            axes = inside + gaps + whole[axis + 1 :]
            plans.append(plan_copy(axes, itemsize, 2, offset + start * stride, 3))
        inside.append((len(chosen), step * stride, 0, 0))
        offset += first * stride
    return backend.strided_copy(plans)


@compilable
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
    if view.nbytes > _STAGED_CAST_BYTES and hasattr(value, "__array__"):
        given = backend.as_array(value, "value")
        is_large_cast = given.dtype != view.dtype and given.nbytes > _STAGED_CAST_BYTES
        if is_large_cast and casts_surely(given.dtype, view.dtype):
            given = as_broadcast(given, "value", view.shape)
            mark_written(x)
            with np.errstate(all="ignore"):  # a warning could be an error, after the writing
                np.copyto(view, given)
            return x
    write = copier(backend, view, as_cast(backend, value, "value", view))
    mark_written(x)
    write()
    return x
