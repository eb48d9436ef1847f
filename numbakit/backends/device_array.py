"""An array in a device's memory, with as much of NumPy's interface as numbakit itself uses."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

from numbakit.backends.copying import copy_into
from numbakit.core.scalars import Shape
from numbakit.plans.axes import c_strides

_ANYWHERE = 1 << 62  # an address from which a view may go either way


def _over(
    address: int, shape: Shape, strides: Shape, itemsize: int, owner: Any = None
) -> np.ndarray:
    """A NumPy array at a device's address. Only one whose items are empty may ever be read."""
    # NumPy takes a null address, which an empty array may have, to mean no data at all.
    layout = {"shape": shape, "strides": strides, "typestr": f"V{itemsize}"}
    interface = {"version": 3, "data": (address or 1, False), **layout}
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=owner))


_c_strides = functools.lru_cache(maxsize=1024)(lambda *layout: tuple(c_strides(*layout)))


@functools.lru_cache(maxsize=1024)
def _flags(shape: Shape, strides: Shape, dtype: np.dtype, misalignment: int) -> Any:
    flags = _over(0, shape, strides, dtype.itemsize).flags
    aligned = math.gcd(misalignment, *strides) % dtype.alignment == 0
    return SimpleNamespace(c_contiguous=flags.c_contiguous, forc=flags.forc, aligned=aligned)


@functools.lru_cache(maxsize=1024)
def _reach(shape: Shape, strides: Shape) -> tuple[int, int]:
    """The offsets of the lowest item and of the highest."""
    spans = [(size - 1) * stride for size, stride in zip(shape, strides, strict=True)]
    return sum(n for n in spans if n < 0), sum(n for n in spans if n > 0)


@functools.lru_cache(maxsize=4096)
def _view(
    shape: Shape, strides: Shape, change: Callable[..., np.ndarray], *arguments: Any
) -> tuple[int, Shape, Shape]:
    """The offset and layout of the view that NumPy would give, found on an array of empty items."""
    view = change(_over(_ANYWHERE, shape, strides, 0), *arguments)
    return view.__array_interface__["data"][0] - _ANYWHERE, view.shape, view.strides


def _indexed(array: np.ndarray, *entries: Any) -> np.ndarray:
    """A slice comes as a tuple, which can be hashed."""
    key = tuple(slice(*entry) if type(entry) is tuple else entry for entry in entries)
    return array[key if ... in key else (*key, ...)]


@functools.lru_cache(maxsize=1024)
def _reshaped(shape: Shape, strides: Shape, itemsize: int, *wanted: Any) -> tuple[Shape, Shape]:
    view = _over(0, shape, strides, itemsize).reshape(*wanted, copy=False)
    return view.shape, view.strides


class DeviceArray:
    """Users never see one: `backend.as_array` wraps theirs, and `backend.result` unwraps it."""

    __slots__ = "address", "backend", "dtype", "is_whole", "owner", "shape", "strides"

    def __init__(
        self,
        backend: Any,
        owner: Any,
        address: int,
        shape: Shape,
        dtype: np.dtype,
        strides: Shape | None = None,
    ) -> None:
        self.backend, self.owner, self.address = backend, owner, address
        self.shape, self.dtype, self.is_whole = shape, dtype, True  # all of `owner`, as it is
        self.strides = _c_strides(shape, dtype.itemsize) if strides is None else strides

    ndim = property(lambda self: len(self.shape))
    size = property(lambda self: math.prod(self.shape))
    itemsize = property(operator.attrgetter("dtype.itemsize"))
    nbytes = property(lambda self: math.prod(self.shape) * self.dtype.itemsize)
    T = property(lambda self: self._viewed(np.transpose))
    _numbakit_kind = property(lambda self: self.backend.kind)

    def __len__(self) -> int:
        return self.shape[0]

    def __repr__(self) -> str:
        return f"<{self.dtype} array of shape {self.shape} on {self.backend.device}>"

    def outline(self) -> np.ndarray:
        """For NumPy's questions about layout and overlap. Reading it would crash."""
        return _over(self.address, self.shape, self.strides, self.itemsize, self.owner)

    def bounds(self) -> tuple[int, int]:
        """The addresses of its first byte and of the one after its last, unless it is empty."""
        before, after = _reach(self.shape, self.strides)
        return self.address + before, self.address + after + self.dtype.itemsize

    def description(self) -> tuple[Any, ...]:
        return self.address, self.shape, self.strides, self.dtype

    @property
    def flags(self) -> Any:
        return _flags(self.shape, self.strides, self.dtype, self.address % self.dtype.alignment)

    def at(
        self, offset: int, shape: Shape, strides: Shape | None, dtype: np.dtype | None = None
    ) -> "DeviceArray":
        """Another view of the same memory."""
        dtype = self.dtype if dtype is None else dtype
        view = DeviceArray(self.backend, self.owner, self.address + offset, shape, dtype, strides)
        view.is_whole = False
        return view

    def _viewed(self, change: Callable[..., np.ndarray], *arguments: Any) -> "DeviceArray":
        return self.at(*_view(self.shape, self.strides, change, *arguments))

    def swapaxes(self, first: int, second: int) -> "DeviceArray":
        return self._viewed(np.swapaxes, first, second)

    def reshape(self, *shape: Any) -> "DeviceArray":
        try:
            return self.at(0, *_reshaped(self.shape, self.strides, self.dtype.itemsize, *shape))
        except ValueError:
            if self.flags.c_contiguous:
                raise
            return self.copy().reshape(*shape)

    def __getitem__(self, key: Any) -> "DeviceArray":
        key = key if type(key) is tuple else (key,)
        if key and type(key[-1]) is np.ndarray:
            return self.backend.take(*self._lookup(key))
        entries = [(k.start, k.stop, k.step) if type(k) is slice else k for k in key]
        return self.at(*_view(self.shape, self.strides, _indexed, *entries))

    def __setitem__(self, key: Any, value: Any) -> None:
        key = key if type(key) is tuple else (key,)
        if key and type(key[-1]) is np.ndarray:
            self.backend.put(*self._lookup(key), value)
        else:
            self.backend.assign(self[key], value)

    def _lookup(self, key: tuple[Any, ...]) -> tuple["DeviceArray", np.ndarray, int]:
        """A table, indices and an axis, for whole slices and then valid positions on the host."""
        axis = sum(type(entry) is slice for entry in key)
        strides = self.strides[axis : len(key)]
        offsets = functools.reduce(np.add, map(np.multiply, key[axis:], strides))
        step, lowest = math.gcd(*strides) or 1, int(offsets.min(initial=0))
        size = (int(offsets.max(initial=0)) - lowest) // step + 1
        table = self.at(
            lowest,
            (*self.shape[:axis], size, *self.shape[len(key) :]),
            (*self.strides[:axis], step, *self.strides[len(key) :]),
        )
        return table, (offsets - lowest) // step, axis

    def astype(self, dtype: Any, order: str = "C", copy: bool = True) -> "DeviceArray":
        """Unlike NumPy's, the result is aligned and, under "K" too, contiguous one way or other."""
        if not copy and self.dtype == dtype:
            flags = self.flags
            if flags.aligned and (flags.forc if order == "K" else flags.c_contiguous):
                return self
        converted = self.backend.aligned_empty(self.shape, np.dtype(dtype))
        if converted.dtype == self.dtype:
            return copy_into(self.backend, converted, self)
        self.backend.assign(converted, self)
        return converted

    def copy(self) -> "DeviceArray":
        return self.astype(self.dtype)

    def item(self) -> Any:
        return self.backend.to_host(self).item()

    def __iadd__(self, other: Any) -> "DeviceArray":
        self.backend.assign(self, other, "add")
        return self

    def __imul__(self, other: Any) -> "DeviceArray":
        self.backend.assign(self, other, "multiply")
        return self

    def __add__(self, other: Any) -> "DeviceArray":
        return self.copy().__iadd__(other)

    def __array__(self, *args: Any, **kwargs: Any) -> np.ndarray:
        raise TypeError(f"{self!r} is not on the host")

    def __array_function__(self, function: Any, kinds: Any, args: Any, kwargs: Any) -> Any:
        ours = _FUNCTIONS.get(function)
        return ours(*args, **kwargs) if ours else NotImplemented


def _broadcast_to(array: DeviceArray, shape: Shape) -> DeviceArray:
    return array._viewed(np.broadcast_to, tuple(shape))


def _copyto(target: DeviceArray, source: Any, casting: Any = "same_kind") -> None:
    if not isinstance(source, DeviceArray):
        source, given = np.empty(np.shape(source), target.dtype), source
        np.copyto(source, given, casting)
    elif not np.can_cast(source.dtype, target.dtype, casting):
        raise TypeError(f"cannot cast {source.dtype} to {target.dtype}")
    target[...] = source


def _concatenate(
    arrays: Sequence[DeviceArray], axis: int = 0, out: DeviceArray | None = None
) -> DeviceArray:
    """Without `out`, the result has the first array's dtype."""
    first, start = arrays[0], 0
    if out is None:
        size = sum(array.shape[axis] for array in arrays)
        shape = *first.shape[:axis], size, *first.shape[axis + 1 :]
        out = first.backend.aligned_empty(shape, first.dtype)
    before = (slice(None),) * (axis % out.ndim)
    for array in arrays:
        out[(*before, slice(start, start + array.shape[axis]))] = array
        start += array.shape[axis]
    return out


_FUNCTIONS: dict[Any, Callable[..., Any]] = {
    np.broadcast_to: _broadcast_to,
    np.concatenate: _concatenate,
    np.copyto: _copyto,
    np.stack: lambda arrays: _concatenate([array[None] for array in arrays]),
}
