"""Each peer's best way to do each job, with inputs already in its own types.

A module's functions are named after the jobs of `workloads`. Each returns the call to time, or a
list of calls of which the fastest counts.
"""

import importlib
from importlib.util import find_spec
from types import ModuleType
from typing import Any

import numpy as np

PEERS = {
    "NumPy": "numpy",
    "PyTorch": "torch",
    "JAX": "jax",
    "TensorFlow": "tensorflow",
    "onnxruntime": "onnxruntime",
    "SciPy": "scipy",
    "@njit loop": "numba",
}


def bag_numbers(offsets: np.ndarray) -> np.ndarray:
    return np.repeat(np.arange(len(offsets) - 1), np.diff(offsets))


def advance(cell: str, xp: Any, sigmoid: Any, from_x: Any, from_h: Any, h: Any, c: Any) -> Any:
    """The next h and c, in the array library `xp`. A GRU passes c along."""
    if cell == "LSTM":
        i, f, g, o = xp.split(from_x + from_h, 4, axis=1)
        c = sigmoid(f) * c + sigmoid(i) * xp.tanh(g)
        return sigmoid(o) * xp.tanh(c), c
    (x_r, x_z, x_n), (h_r, h_z, h_n) = xp.split(from_x, 3, axis=1), xp.split(from_h, 3, axis=1)
    n = xp.tanh(x_n + sigmoid(x_r + h_r) * h_n)
    return n + sigmoid(x_z + h_z) * (h - n), c


def installed(names: list[str]) -> dict[str, ModuleType]:
    return {
        name: importlib.import_module(f"{__name__}.with_{PEERS[name]}")
        for name in names
        if find_spec(PEERS[name])
    }
