"""Each peer's best way to do each job, with inputs already in its own types.

A module's functions are named after the jobs of `workloads`. Each returns the call to time, or a
list of calls of which the fastest counts.
"""

import importlib
from importlib.util import find_spec
from types import ModuleType

PEERS = {
    "NumPy": "numpy",
    "PyTorch": "torch",
    "JAX": "jax",
    "TensorFlow": "tensorflow",
    "onnxruntime": "onnxruntime",
}


def installed(names: list[str]) -> dict[str, ModuleType]:
    return {
        name: importlib.import_module(f"{__name__}.with_{PEERS[name]}")
        for name in names
        if find_spec(PEERS[name])
    }
