"""Which backend a call runs on. A device's package is imported only when it is first named."""

import functools
import importlib
from typing import Any

import numpy as np

from numbakit.backends import cpu
from numbakit.backends.interface import Backend
from numbakit.core.host import HOST_TYPES, device_kind
from numbakit.core.marks import python_only


@functools.cache
def _package(kind: str) -> Any:
    return importlib.import_module(f"numbakit.backends.{kind}")


@python_only
def backend_of(*arrays: Any) -> Backend:
    """The backend that holds a call's data."""
    for array in arrays:
        if type(array) not in HOST_TYPES and (kind := device_kind(array)):
            if hasattr(array, "_numbakit_kind"):
                return array.backend
            return _package(kind).backend_for(arrays)
    return cpu


def backend_named(device: Any) -> Backend:
    kind, colon, number = str(device).partition(":")
    if kind == "cpu" and not colon:
        return cpu
    if kind not in ("cuda", "sycl") or (colon and not number.isdecimal()):
        raise ValueError(f"device = {device!r} is not 'cpu', 'cuda' or 'cuda:N'")
    return _package(kind).backend_on(int(number) if colon else None)


def on_host(value: Any, name: str) -> np.ndarray:
    """The argument `name`, copied if it is on a device."""
    backend = backend_of(value)
    return backend.to_host(backend.as_array(value, name))
