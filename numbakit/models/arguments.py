"""Checks on what a model is called with."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from numbakit.backends import cpu
from numbakit.models.source import Tensor


def in_order(
    inputs: Mapping[str, Tensor], given: Sequence[Any], named: Mapping[str, Any]
) -> Sequence[Any]:
    rest = list(inputs)[len(given) :]
    if len(given) > len(inputs) or named.keys() != set(rest):
        raise TypeError(
            f"the model takes the inputs {list(inputs)}, but got {len(given)} by position and "
            f"{list(named)} by name"
        )
    return [*given, *map(named.__getitem__, rest)]


def as_input(wanted: tuple[str, Tensor], value: Any) -> np.ndarray:
    name, (shape, dtype) = wanted
    array = cpu.as_array(value, name)
    if not np.can_cast(array.dtype, dtype, "same_kind") and array.dtype.kind + dtype.kind != "iu":
        raise TypeError(f"{name} must hold {dtype}, to which {array.dtype} cannot be cast")
    if shape is not None and not fits(array.shape, shape):
        raise ValueError(f"{name} must have shape {shape}, not {array.shape}")
    cast = np.require(array, dtype, ["C", "ALIGNED"])
    if cast is not array and dtype.kind in "iu" and len(changed := array[cast != array]):
        raise OverflowError(f"{name} holds {changed[0]}, which does not fit its dtype, {dtype}")
    return cast


def fits(shape: Sequence[int], wanted: Sequence[int | None]) -> bool:
    pairs = zip(shape, wanted, strict=False)
    return len(shape) == len(wanted) and all(size in (None, own) for own, size in pairs)
