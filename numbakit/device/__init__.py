"""What the backends other than the CPU share, and telling their arrays from the host's."""

from typing import Any

import numpy as np

HOST_TYPES = frozenset([np.ndarray, type(None), int, float, complex, bool, list, tuple])


def device_kind(value: Any) -> str | None:
    """The name of the backend's package, or None for anything on the host."""
    kind = type(value)
    if kind in HOST_TYPES:
        return None
    if hasattr(kind, "is_cuda"):  # a tensor, whose array interface may refuse to answer
        return "cuda" if value.is_cuda else None
    if hasattr(kind, "__cuda_ndarray__") or hasattr(value, "__cuda_array_interface__"):
        return "cuda"
    if hasattr(kind, "__sycl_usm_array_interface__"):
        return "sycl"
    return getattr(value, "_numbakit_kind", None)
