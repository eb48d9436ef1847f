"""Turning users' arguments into checked arrays."""

import numbers
import warnings
from typing import Any

import numpy as np

from numbakit.backends import cpu
from numbakit.backends.interface import Backend
from numbakit.core.errors import BadValueError
from numbakit.core.host import Array, device_kind
from numbakit.core.marks import by_type, procedure, python_only
from numbakit.core.scalars import Shape


def warn_of_tuple(count: int, stacklevel: int) -> None:
    warnings.warn(
        f"indices is a tuple of {count} index arrays, which are stacked and all index one axis. "
        f"NumPy would give each an axis of its own, as if with axis={tuple(range(count))}, but "
        "axis takes only one: flatten those axes and use np.ravel_multi_index. To stack them "
        "without this warning, pass np.stack(indices)",
        stacklevel=stacklevel + 1,
    )


@by_type
def as_indices(backend: Backend, value: Any) -> Array:
    if isinstance(value, tuple) and value and np.iterable(value[0]):
        warn_of_tuple(len(value), stacklevel=3)
    owner = backend if device_kind(value) else cpu  # indices may stay on the host
    indices = owner.as_array(value, "indices")
    if indices.dtype.kind not in "iu":
        if indices.size or hasattr(value, "dtype"):  # NumPy takes [] for floats
            raise not_indices(indices.dtype, value)
        indices = indices.astype(np.intp)
    return indices if owner is backend else backend.from_host(indices)


def not_indices(dtype: np.dtype, value: Any = None) -> TypeError:
    advice = ""
    if dtype.kind == "b":
        advice = "; for a boolean mask, pass np.flatnonzero(mask)"
    elif hasattr(value, "isna") and np.asarray(value.isna()).any():
        advice = "; they have missing values (NA): pass indices.fillna(-1), with mode='fill'"
    return TypeError(f"indices must be integers of at most 64 bits, but read as {dtype}{advice}")


@procedure
def as_result(backend: Backend, out: Any, shape: Shape, dtype: np.dtype) -> Array:
    """`out` once it is checked, or a new array."""
    if out is None:
        return backend.empty(shape, dtype)
    array = backend.as_writable(out, "out")
    if array.shape != shape:
        message = "out has shape {}, but the result has shape {}"
        raise BadValueError(message, tuple(array.shape), tuple(shape))
    check_out_dtype(array.dtype, dtype)
    return array


@python_only
def check_out_dtype(given: np.dtype, dtype: np.dtype) -> None:
    if given != dtype:
        raise TypeError(f"out has dtype {given}, but the result has dtype {dtype}")


def as_cast(backend: Backend, value: Any, name: str, target: Array) -> Array:
    """`value`, ready to be written to `target`: of its dtype, and in other memory."""
    given, dtype = backend.as_array(value, name), target.dtype
    if given.dtype == dtype and not backend.may_overlap(given, target):
        return given
    if 0 in given.strides and given.size > 1:  # cast a repeated value only once
        distinct = given[tuple(slice(None if stride else 1) for stride in given.strides)]
        if distinct.size < given.size:
            return np.broadcast_to(as_cast(backend, distinct, name, target), given.shape)
    if isinstance(value, list | tuple | range) and dtype.kind in "iufc" and given.size:
        given = _by_value(given, value, name, dtype)
    values = backend.empty(given.shape, dtype)
    # A Python number has no dtype of its own, so 1 fits a uint8 target.
    source = value if isinstance(value, (int, float, complex)) else given
    try:
        np.copyto(values, source, "same_kind" if given.size else "unsafe")
    except TypeError:
        raise TypeError(f"{name} of dtype {given.dtype} cannot be cast to {dtype}") from None
    except OverflowError:
        raise ValueError(f"{name} = {value} does not fit {dtype}") from None
    return values


def _by_value(given: np.ndarray, value: Any, name: str, dtype: np.dtype) -> np.ndarray:
    """A Python sequence of integers as `dtype`, whatever NumPy has made of it in `given`."""
    if given.dtype == object or (given.dtype.kind == "f" and dtype.kind in "iu"):
        exact = np.array(value, object)  # integers past 64 bits end up as either
        if not all(isinstance(each, numbers.Integral) for each in exact.flat):
            return given
    elif given.dtype.kind in "iu" and dtype.kind in "iu":
        exact = given
    else:
        return given
    for extreme in (int(exact.min()), int(exact.max())):
        try:
            np.array(extreme, dtype)
        except OverflowError:
            raise ValueError(f"{name} = {extreme} does not fit {dtype}") from None
    return exact.astype(dtype)
