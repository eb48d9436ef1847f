"""Users' array-likes as NumPy arrays, without a copy where they have memory of their own."""

import functools
import numbers
import sys
from typing import Any

import numpy as np

from numbakit.device import device_kind

_OVERLAP_EFFORT = 1000  # candidates that NumPy tries before it assumes an overlap
_EXACT_INTEGERS = 2**53  # in a float64


def may_overlap(a: np.ndarray, b: np.ndarray) -> bool:
    return np.may_share_memory(a, b, _OVERLAP_EFFORT)  # type: ignore[arg-type]


def addend_dtype(dtype: np.dtype) -> np.dtype:
    """Complex numbers add as pairs of reals, and signed integers as unsigned ones."""
    kind, size = {"c": ("f", 2), "i": ("u", 1)}.get(dtype.kind, ("", 1))
    return np.dtype(f"{dtype.byteorder}{kind}{dtype.itemsize // size}") if kind else dtype


def as_array(value: Any, name: str) -> np.ndarray:
    if type(value) is np.ndarray:
        return value
    if kind := device_kind(value):
        raise TypeError(
            f"{name} is on a {kind.upper()} device, but this call runs on the CPU; "
            "a layer moves with .to(device)"
        )
    if np.ma.isMaskedArray(value):
        raise TypeError(f"{name} is a masked array, whose mask would be lost; pass {name}.filled()")
    if _is_tensor(value):
        return _tensor_memory(value.resolve_conj().resolve_neg(), name)
    try:
        array = np.asarray(value)
    except (TypeError, RuntimeError) as error:
        raise TypeError(f"{name} holds something that NumPy cannot read: {error}") from None
    except ValueError as error:
        raise ValueError(f"{name} is not a regular array: {error}") from None
    if hasattr(value, "shape"):
        _check_faithful(array, value, name)
    return array


def _check_faithful(array: np.ndarray, value: Any, name: str) -> None:
    """NumPy converts some other libraries' arrays to something else, without a word."""
    if array.dtype == object and not array.ndim and value.shape != () and np.iterable(value.shape):
        kind = type(value).__name__
        if hasattr(value, "toarray"):
            raise TypeError(f"{name} is a sparse {kind}, but must be dense; pass {name}.toarray()")
        raise TypeError(f"{name} is a {kind}, which NumPy takes for one object; pass a dense array")
    is_pandas = hasattr(value, "isna")
    if is_pandas and array.dtype.kind in "fc" and getattr(value, "dtype", object) != array.dtype:
        is_huge = abs(array) >= _EXACT_INTEGERS
        for exact in np.asarray(value.astype(object))[is_huge] if is_huge.any() else ():
            if isinstance(exact, numbers.Integral) and float(exact) != int(exact):
                raise TypeError(
                    f"{name} holds {exact}, which would be rounded: beside missing values (NA) or "
                    f"floats, integers become {array.dtype}; pass {name}.fillna(0) if it has no "
                    f"floats, or {name}.astype(object).to_numpy()"
                )


def mark_written(value: Any) -> None:
    """Call before writing to a user's array, so that autograd refuses what it has saved of it."""
    if type(value) is not np.ndarray and _is_tensor(value):
        sys.modules["torch"].autograd.graph.increment_version(value)


def as_writable(value: Any, name: str) -> np.ndarray:
    """The memory of `value`, which a call will write in place."""
    if type(value) is np.ndarray:
        array = value
    elif _is_tensor(value):
        array = _tensor_memory(value, name)
    elif isinstance(value, np.ndarray):
        array = as_array(value, name)
    else:
        try:
            array = np.asarray(value, copy=False)
        except (TypeError, ValueError):
            kind = type(value).__name__
            raise TypeError(
                f"{name} is written in place, so it must be an array, not {kind}"
            ) from None
    flags = array.flags
    if not flags.writeable:
        raise ValueError(f"{name} is read-only")
    is_plain = flags.forc or nests(array.shape, array.strides, array.itemsize)
    if not is_plain and overlaps_itself(array):
        raise self_overlap_error(array, name)
    return array


def self_overlap_error(array: Any, name: str) -> ValueError:
    return ValueError(f"{name} overlaps itself: shape {array.shape} with strides {array.strides}")


@functools.lru_cache(maxsize=256)
def nests(shape: tuple[int, ...], strides: tuple[int, ...], itemsize: int) -> bool:
    """Whether each axis steps past all the finer ones, as in any view made by slicing."""
    span = itemsize
    for stride, size in sorted(zip(map(abs, strides), shape, strict=True)):
        if size > 1 and stride < span:
            return False
        span += stride * (size - 1)
    return True


def overlaps_itself(array: np.ndarray) -> bool:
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
