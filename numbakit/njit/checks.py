"""The checks that an argument's type decides. They raise while the caller is compiled."""

from typing import Any

import numpy as np
from numba import types
from numba.extending import register_jitable

from numbakit.compiler.lists import as_list, saturated
from numbakit.compiler.values import Value, constant
from numbakit.compiler.views import numpy_dtype
from numbakit.core.errors import BadValueError

MOST_AXES = 64  # as in NumPy
_SCALARS = types.Number, types.Boolean, types.NPDatetime, types.NPTimedelta
# These may have been Python's numbers, which have no dtype of their own.
_WEAK = {types.boolean: True, types.int64: 1, types.float64: 1.0, types.complex128: 1j}


def is_given(value: Value) -> bool:
    return bool(value.kind != types.none)


def plain(value: Value) -> Value:
    """Neither a literal nor optional. Numba raises a `TypeError` if it is None at run time."""
    kind = value.kind.type if isinstance(value.kind, types.Optional) else value.kind
    if isinstance(kind, types.Tuple):
        kind = types.Tuple(list(map(types.unliteral, kind)))
    return value.cast(types.unliteral(kind))


def described(kind: Any) -> str:
    return str(types.unliteral(kind))


def as_int(value: Value) -> Value:
    if not isinstance(plain(value).kind, types.Integer):
        raise TypeError(f"{value.name} must be an integer, not {described(value.kind)}")
    return plain(value).through(saturated)


def as_real(value: Value) -> Value:
    if not isinstance(plain(value).kind, types.Integer | types.Float | types.Boolean):
        raise TypeError(f"{value.name} must be a real number, not {described(value.kind)}")
    return plain(value).cast(types.float64)


def as_flag(value: Value) -> Value:
    if isinstance(value.kind, types.IntegerLiteral) and value.kind.literal_value in (0, 1):
        return constant(bool(value.kind.literal_value)).cast(types.boolean)
    if plain(value).kind != types.boolean:
        raise TypeError(f"{value.name} must be True or False, not {described(value.kind)}")
    return plain(value)


def as_ints(value: Value) -> tuple[Value, int]:
    """One integer or a tuple of them, and how many they are."""
    value = plain(value)
    kinds = list(value.kind) if isinstance(value.kind, types.BaseTuple) else [value.kind]
    if not all(isinstance(kind, types.Integer) for kind in kinds):
        raise TypeError(
            f"in compiled code, {value.name} must be an integer or a tuple of integers, "
            f"not {described(value.kind)}"
        )
    return value.through(as_list), checked_rank(len(kinds), value.name)


def checked_rank(rank: int, name: str) -> int:
    if rank > MOST_AXES:
        raise ValueError(f"{name} has {rank} axes, but an array may have only {MOST_AXES}")
    return rank


def as_array(value: Value) -> Value:
    """Something that `view_of` takes."""
    value = plain(value)
    kind = value.kind
    if isinstance(kind, types.Array):
        checked_rank(kind.ndim, value.name)
    elif not isinstance(kind.dtype if isinstance(kind, types.UniTuple) else kind, _SCALARS):
        while isinstance(kind, types.List | types.ListType | types.BaseTuple):
            kind = kind[0] if isinstance(kind, types.BaseTuple) and len(kind) else _item(kind)
        if not isinstance(kind, _SCALARS):
            raise TypeError(f"{value.name} must be an array, not {described(value.kind)}")
        return value.through(to_array)
    return value


def _item(kind: Any) -> Any:
    return getattr(kind, "dtype", None)


def to_array(values: Any) -> np.ndarray:
    return np.asarray(values)


def element_of(array: Value) -> Any:
    return getattr(array.kind, "dtype", array.kind)


def dtype_of(array: Value) -> np.dtype:
    return numpy_dtype(element_of(array))


def rank_of(array: Value) -> int:
    return int(getattr(array.kind, "ndim", isinstance(array.kind, types.UniTuple)))


def as_writable(value: Value) -> Value:
    value = plain(value)
    if not isinstance(value.kind, types.Array):
        kind = described(value.kind)
        raise TypeError(f"{value.name} is written in place, so it must be an array, not {kind}")
    if not value.kind.mutable:
        raise ValueError(f"{value.name} is read-only")
    return as_array(value)


def as_cast(value: Value, element: Any) -> Value:
    """An array-like with this element type, if NumPy's "same_kind" rule allows."""
    is_array = isinstance(plain(value).kind, types.Array)
    value, dtype = as_array(value), numpy_dtype(element)
    if dtype_of(value) == dtype:
        return value
    is_weak = not is_array and element_of(value) in _WEAK and dtype.kind in "biufc"
    source = np.result_type(_WEAK[element_of(value)], dtype) if is_weak else dtype_of(value)
    if dtype.kind not in "biufc" or not np.can_cast(source, dtype, "same_kind"):
        raise TypeError(f"{value.name} of dtype {dtype_of(value)} cannot be cast to {dtype}")
    if is_weak and element_of(value) == types.int64 and dtype.kind in "iu":
        low, high = np.iinfo(dtype).min, min(np.iinfo(dtype).max, np.iinfo(np.int64).max)
        message = f"{value.name} = {{}} does not fit {dtype}"
        check = _checked_range if value.kind == types.int64 else _all_checked_range
        value = value.through(check, constant(low), constant(high), constant(message))
    if rank_of(value) == 0 and not isinstance(value.kind, types.Array):
        return value.cast(element)
    return value.through(_to_dtype, constant(dtype))


@register_jitable
def _checked_range(number: int, low: int, high: int, message: str) -> int:
    if not low <= number <= high:
        raise BadValueError(message, number)
    return number


def _all_checked_range(numbers: Any, low: int, high: int, message: str) -> np.ndarray:
    array = np.asarray(numbers)
    for number in array.flat:
        _checked_range(number, low, high, message)
    return array


def _to_dtype(values: Any, dtype: np.dtype) -> np.ndarray:
    return np.asarray(values).astype(dtype)
