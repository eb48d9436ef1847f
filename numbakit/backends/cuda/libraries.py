"""Each library's CUDA arrays: where they lie, which stream they follow, and how to make more."""

import functools
import operator
import sys
from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import ml_dtypes  # noqa: F401  (gives NumPy the names of PyTorch's short floats)
import numpy as np
from numba import cuda

from numbakit.backends.cuda.driver import current_gpu, gpu_holding
from numbakit.backends.cuda.queues import DEFAULT_STREAM, Queue
from numbakit.backends.device_array import DeviceArray
from numbakit.core.scalars import Shape

_LEGACY_STREAM, _PER_THREAD_STREAM = 1, 2


class Origin(NamedTuple):
    """A library, and the GPU and the stream on which it expects its arrays to be ready."""

    library: "Library"
    gpu: int
    handle: int  # of the stream
    holder: Any = None  # Numba's own object for it, which its results need

    @property
    def stream(self) -> int:
        """The default stream stands for its two kinds, which wait for each other."""
        return self.handle if self.handle > _PER_THREAD_STREAM else DEFAULT_STREAM


Description = tuple[int, Shape, np.dtype, Shape | None]  # with the address and the strides


class Library(ABC):
    has_current_stream = False  # its work goes to a stream of the thread's, not of the array's

    @abstractmethod
    def origin(self, value: Any) -> Origin: ...

    def gpu(self, value: Any) -> int:
        return self.origin(value).gpu

    def for_results(self, origin: Origin) -> Origin:
        """That of the results, in a call whose first array has this one."""
        return origin

    def renewed(self, origin: Origin) -> Origin:
        """That of the results in a later call with no array, when the stream may be gone."""
        return Origin(self, origin.gpu, min(origin.handle, _LEGACY_STREAM))

    @abstractmethod
    def describe(self, value: Any, name: str, writes: bool) -> Description: ...

    @abstractmethod
    def empty(self, origin: Origin, queue: Queue, shape: Shape, dtype: np.dtype) -> tuple[Any, int]:
        """An array, and its address."""

    @abstractmethod
    def view(self, origin: Origin, array: DeviceArray) -> Any:
        """The library's view of part of one of its arrays."""


class WithCurrentStream(Library):
    has_current_stream = True

    @abstractmethod
    def current(self, gpu: int) -> Origin: ...

    def origin(self, value: Any) -> Origin:
        return self.current(self.gpu(value))

    def renewed(self, origin: Origin) -> Origin:
        return self.current(origin.gpu)


_origin = functools.lru_cache(maxsize=64)(Origin)  # quicker than making one
_torch_dtype = functools.cache(lambda dtype: getattr(sys.modules["torch"], dtype.name))


@functools.lru_cache(maxsize=1024)
def _in_numpys_terms(torch_dtype: Any, strides: Shape) -> tuple[np.dtype, Shape]:
    dtype = np.dtype(str(torch_dtype).removeprefix("torch."))
    return dtype, tuple(stride * dtype.itemsize for stride in strides)


class PyTorch(WithCurrentStream):
    gpu: Any = operator.methodcaller("get_device")

    def current(self, gpu: int) -> Origin:
        # As Triton asks for it: the public way takes longer than a launch.
        return _origin(self, gpu, sys.modules["torch"]._C._cuda_getCurrentRawStream(gpu))

    def describe(self, value: Any, name: str, writes: bool) -> Description:
        if value.requires_grad:
            raise TypeError(f"{name} requires grad, which would be lost; pass {name}.detach()")
        if value.layout is not sys.modules["torch"].strided:
            raise TypeError(f"{name} must be a dense tensor, not {value.layout}")
        if value.is_conj() or value.is_neg():
            raise TypeError(f"{name} has a pending sign; pass {name}.resolve_conj().resolve_neg()")
        try:
            dtype, strides = _in_numpys_terms(value.dtype, value.stride())
        except TypeError:
            raise TypeError(f"{name} has the dtype {value.dtype}, which NumPy lacks") from None
        return value.data_ptr(), tuple(value.shape), dtype, strides

    def empty(self, origin: Origin, queue: Queue, shape: Shape, dtype: np.dtype) -> tuple[Any, int]:
        tensor = sys.modules["torch"].empty(shape, dtype=_torch_dtype(dtype), device=origin.gpu)
        return tensor, tensor.data_ptr()

    def view(self, origin: Origin, array: DeviceArray) -> Any:
        tensor, size = array.owner, array.itemsize
        start = tensor.storage_offset() + (array.address - tensor.data_ptr()) // size
        return tensor.as_strided(array.shape, [stride // size for stride in array.strides], start)


class CuPy(WithCurrentStream):
    gpu: Any = operator.attrgetter("data.device_id")

    def current(self, gpu: int) -> Origin:
        return _origin(self, gpu, sys.modules["cupy"].cuda.get_current_stream(gpu).ptr)

    def describe(self, value: Any, name: str, writes: bool) -> Description:
        return value.data.ptr, value.shape, value.dtype, value.strides

    def empty(self, origin: Origin, queue: Queue, shape: Shape, dtype: np.dtype) -> tuple[Any, int]:
        cupy = sys.modules["cupy"]
        with cupy.cuda.Device(origin.gpu):
            array = cupy.ndarray(shape, dtype)
        return array, array.data.ptr

    def view(self, origin: Origin, array: DeviceArray) -> Any:
        start = array.owner.data + (array.address - array.owner.data.ptr)
        return sys.modules["cupy"].ndarray(array.shape, array.dtype, start, array.strides)


class Numba(Library):
    def origin(self, value: Any) -> Origin:
        interface = value.__cuda_array_interface__
        address, handle = interface["data"][0], interface.get("stream") or DEFAULT_STREAM
        holder = value.stream if hasattr(value, "__cuda_ndarray__") else None
        return Origin(self, gpu_holding(address) if address else current_gpu(), handle, holder)

    def describe(self, value: Any, name: str, writes: bool) -> Description:
        interface = value.__cuda_array_interface__
        address, is_read_only = interface["data"]
        if interface.get("mask") is not None:
            raise TypeError(f"{name} is a masked array, whose mask would be lost")
        if writes and is_read_only:
            raise ValueError(f"{name} is read-only")
        if hasattr(value, "__cuda_ndarray__"):  # its interface calls a broadcast array contiguous
            return address, value.shape, value.dtype, value.strides
        dtype = getattr(value, "dtype", None)  # the interface has no name for bfloat16
        dtype = dtype if isinstance(dtype, np.dtype) else np.dtype(interface["typestr"])
        strides = interface.get("strides")
        return address, tuple(interface["shape"]), dtype, strides and tuple(strides)

    def _stream(self, origin: Origin) -> Any:
        return (origin.holder or cuda.legacy_default_stream()) if origin.handle else 0

    def empty(self, origin: Origin, queue: Queue, shape: Shape, dtype: np.dtype) -> tuple[Any, int]:
        with queue:  # Numba allocates in the current context
            array = cuda.device_array(shape, dtype, stream=self._stream(origin))
        return array, array.__cuda_array_interface__["data"][0]

    def view(self, origin: Origin, array: DeviceArray) -> Any:
        size = array.bounds()[1] - array.address
        interface = {
            "version": 3,
            "data": (array.address, False),
            "shape": (size,),
            "typestr": "u1",
        }
        memory = cuda.from_cuda_array_interface(interface, array.owner).gpu_data
        layout = array.shape, array.strides, array.dtype
        return cuda.devicearray.DeviceNDArray(*layout, self._stream(origin), memory)


class Foreign(Numba):
    """Any other array with the CUDA array interface, whose results are Numba's."""

    def for_results(self, origin: Origin) -> Origin:
        """Its stream need not outlive it, so nothing may keep that beyond the call."""
        return Origin(self, origin.gpu, _LEGACY_STREAM)


_OTHERS = {("torch", "Tensor"): PyTorch(), ("cupy", "ndarray"): CuPy()}
_FOREIGN = Foreign()
own: Library = Numba()  # or a stand-in's, whose arrays pass for Numba's


def _library_of(kind: type) -> Library:
    for (module, name), library in _OTHERS.items():
        if issubclass(kind, getattr(sys.modules.get(module), name, ())):
            return library
    return own if hasattr(kind, "__cuda_ndarray__") else _FOREIGN


library_of: Any = functools.lru_cache(maxsize=64)(_library_of)


def replace_own(library: Library) -> Library:
    """Gives the one before."""
    global own
    before, own = own, library
    library_of.cache_clear()
    return before
