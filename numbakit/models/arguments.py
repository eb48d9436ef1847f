"""Checks on what a model is called with."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from numbakit.core.host import as_array, device_kind
from numbakit.models.source import Arrays, Source


def in_order(names: tuple[str, ...], given: tuple[Any, ...], named: Mapping[str, Any]) -> Any:
    try:
        if len(given) + len(named) == len(names):
            return *given, *map(named.__getitem__, names[len(given) :])
    except KeyError:
        pass
    raise TypeError(
        f"the model takes the inputs {list(names)}, but got {len(given)} by position and "
        f"{list(named)} by name"
    )


def checked(source: Source, inputs: Sequence[Any]) -> Arrays:
    arrays: Arrays = []
    for value, (name, (shape, dtype)) in zip(inputs, source.inputs.items(), strict=True):
        if source.is_batched and shape:
            shape = len(arrays[0]) if arrays else None, *shape[1:]
        arrays.append(as_input(value, name, shape, dtype))
    return arrays


def as_input(value: Any, name: str, shape: Sequence[int | None] | None, dtype: np.dtype) -> Any:
    """It is not yet cast. Any integer will do for another that can hold it."""
    if kind := device_kind(value):
        raise TypeError(f"{name} is on a {kind.upper()} device, but a model runs on the CPU")
    array = as_array(value, name)
    are_integers = array.dtype.kind in "iu" and dtype.kind in "iu"
    if not (are_integers or np.can_cast(array.dtype, dtype, "same_kind")):
        raise TypeError(f"{name} must hold {dtype}, to which {array.dtype} cannot be cast")
    if are_integers and len(changed := array[array.astype(dtype) != array]):
        raise OverflowError(f"{name} holds {changed[0]}, which does not fit its dtype, {dtype}")
    if shape is not None and (
        len(shape) != array.ndim
        or any(size not in (None, own) for own, size in zip(array.shape, shape, strict=True))
    ):
        raise ValueError(f"{name} must have shape {shape}, not {array.shape}")
    return array
