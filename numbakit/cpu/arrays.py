"""Users' array-likes as NumPy arrays, without a copy where they have memory of their own."""

import sys
from typing import Any

import numpy as np

may_overlap = np.may_share_memory


def as_array(value: Any, name: str) -> np.ndarray:
    if type(value) is np.ndarray:
        return value
    if np.ma.isMaskedArray(value):
        raise TypeError(f"{name} is a masked array, whose mask would be lost; pass {name}.filled()")
    if _is_tensor(value):
        return _tensor_memory(value, name)
    try:
        return np.asarray(value)
    except ValueError as error:
        raise ValueError(f"{name} is not a regular array: {error}") from None


def as_writable(value: Any, name: str) -> np.ndarray:
    """The memory of `value`, which a call will write in place."""
    if isinstance(value, np.ndarray) or _is_tensor(value):
        array = as_array(value, name)
    else:
        try:
            array = np.asarray(value, copy=False)
        except (TypeError, ValueError):
            kind = type(value).__name__
            raise TypeError(
                f"{name} is written in place, so it must be an array, not {kind}"
            ) from None
    if not array.flags.writeable:
        raise ValueError(f"{name} is read-only")
    if not array.flags.forc and _overlaps_itself(array):
        raise ValueError(
            f"{name} overlaps itself: shape {array.shape} with strides {array.strides}"
        )
    return array


def _overlaps_itself(array: np.ndarray) -> bool:
    # Two elements differ first on some axis, and shifting both makes one of them the first on it.
    while array.ndim and array.size:
        if np.shares_memory(array[:1], array[1:]):
            return True
        array = array[0, ...]
    return False


def _is_tensor(value: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def _tensor_memory(tensor: Any, name: str) -> np.ndarray:
    if tensor.requires_grad:
        raise TypeError(f"{name} requires grad, which would be lost; pass {name}.detach()")
    torch = sys.modules["torch"]
    if tensor.dtype == torch.bfloat16:
        import ml_dtypes  # NumPy has no bfloat16 of its own

        return np.asarray(tensor.view(torch.int16)).view(ml_dtypes.bfloat16)
    try:
        return np.asarray(tensor)
    except (TypeError, RuntimeError) as error:
        raise TypeError(f"{name} is a tensor that NumPy cannot read: {error}") from None
