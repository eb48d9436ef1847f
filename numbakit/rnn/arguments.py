"""Checks on the arrays, states and weights that a layer is given."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from numbakit.backend import backend_of
from numbakit.cpu.memory import aligned_empty
from numbakit.ops.arguments import as_int
from numbakit.rnn.engine import Weights
from numbakit.rnn.gates import Cell

KEYS = tuple(f"{name}_l0" for name in Weights._fields)


def as_size(value: Any, name: str) -> int:
    size = as_int(value, name)
    if size < 1:
        raise ValueError(f"{name} must be at least 1, not {size}")
    return size


def as_layer_dtype(value: Any) -> np.dtype:
    for dtype in (np.dtype(np.float32), np.dtype(np.float64)):
        if value is not None and dtype == value:
            return dtype
    raise TypeError(f"dtype must be float32 or float64, not {value!r}")


def as_reals(value: Any, name: str, shape: tuple[int, ...] | None = None) -> np.ndarray:
    array = backend_of(value).as_array(value, name)
    if array.dtype.kind not in "fiub" and array.dtype.name != "bfloat16":
        raise TypeError(f"{name} must hold real numbers, not {array.dtype}")
    if shape is not None and array.shape != shape:
        raise ValueError(f"{name} must have shape {shape}, not {array.shape}")
    return array


def stack_state(
    cell: Cell, state: Any, name: str, batch: int, hidden: int, dtype: np.dtype
) -> np.ndarray:
    """A new (S, B, H) array from a user's state, in which None stands for zeros."""
    stacked = aligned_empty((len(cell.states), batch, hidden), dtype)
    if state is None:
        stacked.fill(0)
        return stacked
    parts = (state,) if len(cell.states) == 1 else state
    if not isinstance(parts, tuple | list) or len(parts) != len(cell.states):
        given = type(state).__name__ + (
            f" of {len(state)}" if isinstance(state, tuple | list) else ""
        )
        raise TypeError(f"{name} must be a tuple ({', '.join(cell.states)}) or None, not {given}")
    for plane, letter, part in zip(stacked, cell.states, parts, strict=True):
        plane[...] = 0 if part is None else as_reals(part, f"{name}'s {letter}", (1, batch, hidden))
    return stacked


def unstack_state(stacked: np.ndarray) -> Any:
    return stacked if len(stacked) == 1 else tuple(stacked[:, None])


def weight_shapes(cell: Cell, inputs: int, hidden: int) -> dict[str, tuple[int, ...]]:
    columns = cell.gates * hidden
    return dict(
        zip(KEYS, [(columns, inputs), (columns, hidden), (columns,), (columns,)], strict=True)
    )


def check_keys(weights: Any, expected: tuple[str, ...]) -> None:
    missing = [key for key in expected if key not in check_mapping(weights)]
    surplus = [key for key in weights if key not in expected]
    faults = [
        f"{fault} {keys}" for fault, keys in (("lacks", missing), ("has surplus", surplus)) if keys
    ]
    if faults:
        raise ValueError(f"weights {' and '.join(faults)}")


def check_mapping(weights: Any) -> Mapping[str, Any]:
    if not isinstance(weights, Mapping):
        raise TypeError(f"weights must map names to arrays, not be {type(weights).__name__}")
    return weights


def select_layer(weights: Any, prefix: str) -> dict[str, np.ndarray]:
    """The arrays under `prefix`, by our keys. A cell module's keys, which lack `_l0`, will do."""
    if not isinstance(prefix, str):
        raise TypeError(f"prefix must be a string, not {prefix!r}")
    inside = {key: weights[key] for key in check_mapping(weights) if str(key).startswith(prefix)}
    names = Weights._fields if f"{prefix}weight_ih" in inside else KEYS
    expected = tuple(prefix + name for name in names)
    if expected[0] not in inside:
        others = sorted(
            {str(key).partition("weight_ih")[0] for key in weights if "weight_ih" in str(key)}
        )
        hint = f"; the prefixes that have one are {others}" if others else ""
        raise ValueError(f"weights has no {expected[0]!r} for prefix = {prefix!r}{hint}")
    check_keys(inside, expected)
    return {ours: as_reals(inside[key], key) for ours, key in zip(KEYS, expected, strict=True)}
