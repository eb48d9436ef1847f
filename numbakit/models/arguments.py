"""Checks on what a model is called with."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from numbakit.backends import cpu
from numbakit.models.source import Tensor


def in_order(inputs: Mapping[str, Tensor], given: Sequence[Any], named: Mapping[str, Any]) -> Any:
    try:
        if len(given) + len(named) == len(inputs):
            return [*given, *map(named.__getitem__, [*inputs][len(given) :])]
    except KeyError:
        pass
    raise TypeError(
        f"the model takes the inputs {list(inputs)}, but got {len(given)} by position and "
        f"{list(named)} by name"
    )


def as_input(value: Any, name: str, dtype: np.dtype) -> np.ndarray:
    """Contiguous. Any integer will do for another that can hold it."""
    array = np.array(value) if type(value) is int else cpu.as_array(value, name)
    if array.dtype == dtype:
        return np.asarray(array, order="C")
    are_integers = array.dtype.kind in "iu" and dtype.kind in "iu"
    if not (are_integers or np.can_cast(array.dtype, dtype, "same_kind")):
        raise TypeError(f"{name} must hold {dtype}, to which {array.dtype} cannot be cast")
    cast = array.astype(dtype, "C")
    if are_integers and len(changed := array[cast != array]):
        raise OverflowError(f"{name} holds {changed[0]}, which does not fit its dtype, {dtype}")
    return cast


def check_shape(name: str, shape: Sequence[int], wanted: Sequence[int | None] | None) -> None:
    if wanted is not None and (
        len(shape) != len(wanted)
        or any(size not in (None, own) for own, size in zip(shape, wanted, strict=True))
    ):
        raise ValueError(f"{name} must have shape {wanted}, not {shape}")
