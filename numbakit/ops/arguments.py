"""Turning users' arguments into checked integers, shapes and arrays."""

import contextlib
import numbers
import operator
import warnings
from typing import Any

import numpy as np

from numbakit import cpu
from numbakit.backend import Array, Backend
from numbakit.device import device_kind
from numbakit.ops.axes import broadcast_strides

_ONLY_INT = frozenset([int])


def as_int(value: Any, name: str) -> int:
    if type(value) is int:
        return value
    if not isinstance(value, bool):
        with contextlib.suppress(TypeError):
            return operator.index(value)
    raise TypeError(f"{name} must be an integer, not {value!r}")


def as_flag(value: Any, name: str) -> bool:
    if isinstance(value, int | np.integer | np.bool_) and value in (0, 1):
        return bool(value)
    raise TypeError(f"{name} must be True or False, not {value!r}")


def as_real(value: Any, name: str) -> float:
    if type(value) is float:
        return value
    number = value.item() if getattr(value, "ndim", None) == 0 and hasattr(value, "item") else value
    if not isinstance(number, numbers.Real):
        raise TypeError(f"{name} must be a real number, not {value!r}")
    return float(number)


def as_ints(value: Any, name: str) -> tuple[int, ...]:
    """One integer or a sequence of them."""
    if type(value) in (tuple, list) and _ONLY_INT.issuperset(map(type, value)):
        return tuple(value)
    if isinstance(value, str | set | dict):
        raise TypeError(f"{name} must be a sequence of integers, not {value!r}")
    values = value if np.iterable(value) else (value,)
    return tuple(as_int(each, f"each number in {name}") for each in values)


def as_shape(value: Any, name: str) -> tuple[int, ...]:
    shape = as_ints(value, name)
    if shape and min(shape) < 0:
        raise ValueError(f"{name} = {shape} has a negative size")
    return shape


def warn_of_tuple(count: int, stacklevel: int) -> None:
    warnings.warn(
        f"indices is a tuple of {count} index arrays, which are stacked and all index one axis. "
        f"NumPy would give each an axis of its own, as if with axis={tuple(range(count))}, but "
        "axis takes only one: flatten those axes and use np.ravel_multi_index. To stack them "
        "without this warning, pass np.stack(indices)",
        stacklevel=stacklevel + 1,
    )


def as_indices(backend: Backend, value: Any) -> Array:
    if isinstance(value, tuple) and value and np.iterable(value[0]):
        warn_of_tuple(len(value), stacklevel=3)
    owner = backend if backend is cpu or device_kind(value) else cpu  # indices may stay on the host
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


def check_summable(dtype: np.dtype, name: str) -> None:
    if dtype.kind not in "iufc" and dtype.name != "bfloat16":
        raise TypeError(f"{name} must hold integers, floats or complex numbers, not {dtype}")


def as_out(backend: Backend, out: Any, shape: tuple[int, ...], dtype: np.dtype) -> Array:
    array = backend.as_writable(out, "out")
    if array.shape != shape:
        raise ValueError(f"out has shape {array.shape}, but the result has shape {shape}")
    if array.dtype != dtype:
        raise TypeError(f"out has dtype {array.dtype}, but the result has dtype {dtype}")
    return array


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


def casts_surely(source: np.dtype, target: np.dtype) -> bool:
    """Whether NumPy may cast straight into a target, since no value can make it stop halfway."""
    return (
        source.kind in "biufc"
        and target.kind in "biufc"
        and np.can_cast(source, target, "same_kind")
    )


def as_broadcast(values: Array, name: str, shape: tuple[int, ...]) -> Array:
    if values.shape == shape:
        return values
    broadcast_strides(values.shape, values.strides, shape, name)
    return np.broadcast_to(values[(0,) * (values.ndim - len(shape)) + (...,)], shape)
