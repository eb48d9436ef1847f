"""Turning users' arguments into checked arrays."""

import numbers
from typing import Any

import numpy as np

from numbakit.backends.interface import Backend
from numbakit.core.errors import BadValueError
from numbakit.core.host import Array
from numbakit.core.marks import procedure, python_only
from numbakit.core.scalars import Shape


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
