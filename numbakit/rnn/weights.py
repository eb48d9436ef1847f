"""Weights under PyTorch's keys: checking them, and reading a layer's sizes from them."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from numbakit.backends import cpu
from numbakit.backends.choice import backend_of, on_host
from numbakit.backends.interface import Backend
from numbakit.core.host import Array
from numbakit.rnn.inputs import as_reals
from numbakit.rnn.options import Options


def check_mapping(weights: Any) -> None:
    if not isinstance(weights, Mapping):
        raise TypeError(f"weights must map names to arrays, not be {type(weights).__name__}")


def check_keys(options: Options, weights: Mapping[str, Any]) -> None:
    check_mapping(weights)
    shapes = options.keyed_shapes
    if weights.keys() != shapes.keys():
        faults = {"lacks": [key for key in shapes if key not in weights]}
        faults["has surplus"] = [key for key in weights if key not in shapes]
        found = (f"{fault} {keys}" for fault, keys in faults.items() if keys)
        raise ValueError(f"weights {' and '.join(found)}")


def own_weights(backend: Backend, options: Options, weights: Mapping[str, Any]) -> dict[str, Array]:
    """Contiguous copies of the layer's dtype, from any device."""
    arrays = {}
    for key, shape in options.keyed_shapes.items():
        if (owner := backend_of(weights[key])).device == backend.device:
            array = as_reals(backend, weights[key], key, shape)
            arrays[key] = array.astype(options.dtype, "C")
        else:
            host = owner.to_host(as_reals(owner, weights[key], key, shape))
            arrays[key] = backend.from_host(host.astype(options.dtype, "C"))
    return arrays


def select_layer(weights: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    """The arrays under `prefix`, by our keys. A cell module's keys, which lack `_l0`, will do."""
    check_mapping(weights)
    if not isinstance(prefix, str):
        raise TypeError(f"prefix must be a string, not {prefix!r}")
    inside = {str(key)[len(prefix) :]: key for key in weights if str(key).startswith(prefix)}
    if "weight_ih" in inside:
        inside = {f"{name}_l0": key for name, key in inside.items()}
    if "weight_ih_l0" not in inside:
        others = sorted(
            {str(key).partition("weight_ih")[0] for key in weights if "weight_ih" in str(key)}
        )
        hint = f"; the prefixes that have one are {others}" if others else ""
        raise ValueError(f"weights has no 'weight_ih_l0' for prefix = {prefix!r}{hint}")
    for key in inside.values():
        as_reals(backend_of(weights[key]), weights[key], key)  # so that an error has the whole key
    return {name: weights[key] for name, key in inside.items()}


def implied_options(arrays: Mapping[str, Array], gates: int) -> dict[str, Any]:
    """The options that the keys and shapes reveal."""
    for key in ("weight_ih_l0", "weight_hh_l0", "weight_hr_l0"):
        if key in arrays and arrays[key].ndim != 2:
            raise ValueError(f"{key} must be a matrix, but has shape {arrays[key].shape}")
    rows, inputs = arrays["weight_ih_l0"].shape
    if rows % gates:
        raise ValueError(
            f"weight_ih_l0 has shape {rows, inputs}, but its rows must make {gates} gates"
        )
    is_double = any(array.dtype.type is np.float64 for array in arrays.values())
    return {
        "input_size": inputs,
        "hidden_size": rows // gates,
        "num_layers": sum(bool(re.fullmatch(r"weight_ih_l\d+", key)) for key in arrays),
        "bias": "bias_ih_l0" in arrays or "bias_hh_l0" in arrays,
        "bidirectional": "weight_ih_l0_reverse" in arrays,
        "dtype": np.float64 if is_double else np.float32,
    }


def _host_reals(value: Any, name: str, shape: tuple[int, ...] | None = None) -> np.ndarray:
    return as_reals(cpu, on_host(value, name), name, shape)


def _as_block(w: Any, b: Any, names: tuple[str, str], gates: int) -> dict[str, np.ndarray]:
    """TensorFlow's (I + H, gates * H) matrix and its bias, by our keys."""
    matrix = _host_reals(w, names[0])
    hidden, rest = divmod(matrix.shape[1], gates) if matrix.ndim == 2 else (0, 0)
    if rest or not (hidden and hidden < len(matrix)):
        raise ValueError(f"{names[0]} must have shape (I + H, {gates} * H), not {matrix.shape}")
    bias, inputs = _host_reals(b, names[1], matrix.shape[1:]), len(matrix) - hidden
    return {
        "weight_ih_l0": matrix[:inputs].T,
        "weight_hh_l0": matrix[inputs:].T,
        "bias_ih_l0": bias,
        "bias_hh_l0": np.zeros_like(bias),
    }


def from_lstm_block(
    w: Any, b: Any, peepholes: dict[str, Any], gate_order: str, forget_bias: float
) -> dict[str, np.ndarray]:
    if not isinstance(gate_order, str) or sorted(gate_order) != sorted("ifco"):
        raise ValueError(f"gate_order = {gate_order!r} must be an order of i, c, f and o")
    arrays = _as_block(w, b, ("w", "b"), 4)
    hidden = arrays["weight_hh_l0"].shape[1]
    rows = np.arange(4 * hidden).reshape(4, hidden)[[gate_order.index(gate) for gate in "ifco"]]
    arrays = {key: array[rows.ravel()] for key, array in arrays.items()}
    is_double = arrays["bias_hh_l0"].dtype.type is np.float64
    arrays["bias_hh_l0"] = np.repeat([0, forget_bias, 0, 0], hidden).astype(
        "f8" if is_double else "f4"
    )
    if missing := [name for name, value in peepholes.items() if value is None]:
        if len(missing) < len(peepholes):
            raise ValueError(f"give wci, wcf and wco together, not with {missing[0]} = None")
    else:
        arrays["weight_ch_l0"] = np.stack(
            [_host_reals(value, name, (hidden,)) for name, value in peepholes.items()]
        )
    return arrays


def from_gru_block(w_ru: Any, w_c: Any, b_ru: Any, b_c: Any) -> dict[str, np.ndarray]:
    first = _as_block(w_ru, b_ru, ("w_ru", "b_ru"), 2)
    inputs, hidden = first["weight_ih_l0"].shape[1], first["weight_hh_l0"].shape[1]
    second = _as_block(_host_reals(w_c, "w_c", (inputs + hidden, hidden)), b_c, ("w_c", "b_c"), 1)
    return {key: np.concatenate([first[key], second[key]]) for key in first}
