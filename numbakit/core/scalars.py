"""Turning users' arguments into checked numbers, flags and shapes."""

import contextlib
import numbers
import operator
from typing import Any

import numpy as np

from numbakit.core.errors import BadValueError
from numbakit.core.marks import by_type

Shape = tuple[int, ...]

_ONLY_INT = frozenset([int])


@by_type
def as_int(value: Any, name: str) -> int:
    if type(value) is int:
        return value
    if not isinstance(value, bool):
        with contextlib.suppress(TypeError):
            return operator.index(value)
    raise TypeError(f"{name} must be an integer, not {value!r}")


@by_type
def as_flag(value: Any, name: str) -> bool:
    if type(value) is bool:
        return value
    if isinstance(value, (int, np.integer, np.bool_)) and value in (0, 1):
        return bool(value)
    raise TypeError(f"{name} must be True or False, not {value!r}")


@by_type
def as_real(value: Any, name: str) -> float:
    if type(value) is float:
        return value
    number = value.item() if getattr(value, "ndim", None) == 0 and hasattr(value, "item") else value
    if not isinstance(number, numbers.Real):
        raise TypeError(f"{name} must be a real number, not {value!r}")
    return float(number)


@by_type
def as_ints(value: Any, name: str) -> tuple[int, ...]:
    """One integer or a sequence of them."""
    if type(value) in (tuple, list) and _ONLY_INT.issuperset(map(type, value)):
        return tuple(value)
    if isinstance(value, str | set | dict):
        raise TypeError(f"{name} must be a sequence of integers, not {value!r}")
    values = value if np.iterable(value) else (value,)
    return tuple(as_int(each, f"each number in {name}") for each in values)


def as_shape(value: Any) -> Shape:
    shape = as_ints(value, "shape")
    for size in shape:
        if size < 0:
            raise BadValueError("shape = {} has a negative size", tuple(shape))
    return shape
