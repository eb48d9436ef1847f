"""Telling the host's array-likes from a device's, and reading them as NumPy arrays in place."""

import numbers
import sys
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np

from numbakit.core.errors import BadValueError
from numbakit.core.marks import by_type, planner, python_only
from numbakit.core.scalars import Shape

Array = Any  # a backend's own: a NumPy array, or a `DeviceArray`, which acts like one
Allocate = Callable[[Shape, np.dtype], Array]
Kernel = Callable[[Sequence[Any]], Any]  # a backend's, which has a plan and takes the arrays

HOST_TYPES = frozenset([np.ndarray, type(None), int, float, complex, bool, list, tuple])
_OVERLAP_EFFORT = 1000  # candidates that NumPy tries before it assumes an overlap
_EXACT_INTEGERS = 2**53  # in a float64


def device_kind(value: Any) -> str | None:
    """The name of the backend's package, or None for anything on the host."""
    kind = type(value)
    if kind in HOST_TYPES:
        return None
    if kind is getattr(sys.modules.get("cupy"), "ndarray", None):  # its interface takes a while
        return "cuda"
    if is_tensor(value):  # whose array interface may refuse to answer
        return "cuda" if value.is_cuda else None
    if hasattr(kind, "__cuda_ndarray__") or hasattr(value, "__cuda_array_interface__"):
        return "cuda"
    if hasattr(kind, "__sycl_usm_array_interface__"):
        return "sycl"
    return getattr(value, "_numbakit_kind", None)


def may_overlap(a: np.ndarray, b: np.ndarray) -> bool:
    return np.may_share_memory(a, b, _OVERLAP_EFFORT)  # type: ignore[arg-type]


@by_type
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
    if is_tensor(value):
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


@python_only
def mark_written(value: Any) -> None:
    """Call before writing to a user's array, so that autograd refuses what it has saved of it."""
    if type(value) is not np.ndarray and is_tensor(value):
        sys.modules["torch"].autograd.graph.increment_version(value)


def as_writable(value: Any, name: str) -> np.ndarray:
    """The memory of `value`, which a call will write in place."""
    if type(value) is np.ndarray:
        array = value
    elif is_tensor(value):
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
        refuse_self_overlap(array, name)
    return array


def refuse_self_overlap(array: Array, name: str) -> NoReturn:
    message = "{} overlaps itself: shape {} with strides {}"
    raise BadValueError(message, name, tuple(array.shape), tuple(array.strides))


@planner
def nests(shape: Shape, strides: Shape, itemsize: int) -> bool:
    """Whether each axis steps past all the finer ones, as in any view made by slicing."""
    span = itemsize
    for stride, size in sorted([(abs(strides[n]), shape[n]) for n in range(len(shape))]):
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


def is_tensor(value: Any) -> bool:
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


# What compiled code cannot write as a method or an index. It has a stand-in for each.


def transposed(matrix: Array) -> Array:
    return matrix.T


def is_aligned(array: Array) -> bool:
    return array.flags.aligned


def is_c_contiguous(array: Array) -> bool:
    return array.flags.c_contiguous


def cut(array: Array, axis: int, start: int, size: int) -> Array:
    return array[(slice(None),) * axis + (slice(start, start + size),)]


def coordinate(array: Array, number: int) -> Array:
    return array[..., number]


def as_column(array: Array) -> Array:
    return array[:, None]


def reshaped(contiguous: Array, shape: Shape) -> Array:
    return contiguous.reshape(shape)


def one_integer(value: int) -> np.ndarray:
    return np.array([value], np.int64)


def integer_at(contiguous: np.ndarray, position: int) -> int:
    return int(contiguous[position])


def longest_step(contiguous: np.ndarray) -> int:
    return int(np.diff(contiguous).max(initial=0))


def set_to_zero(array: np.ndarray) -> None:
    array.fill(0)
