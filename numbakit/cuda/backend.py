"""A GPU, a stream and an array library, as a `backend.Backend`."""

import contextlib
import functools
import math
import sys
from collections.abc import Callable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any, cast

import numpy as np

from numbakit.backend import Backend
from numbakit.cuda import copies, cublas, elementwise, gates, libraries, lookups, scatter, sums
from numbakit.cuda.jit import IS_SIMULATED, Kernel
from numbakit.cuda.libraries import Library, Origin, WithCurrentStream
from numbakit.cuda.queues import DEFAULT_STREAM, Block, Queue
from numbakit.device import device_kind
from numbakit.device.array import DeviceArray
from numbakit.device.base import DeviceBackend
from numbakit.ops.copying import Shape, copy_of, moves_as_bytes
from numbakit.ops.lookups import IndexedKernel, LookupPlan
from numbakit.ops.strided import CopyKernel, CopyPlan, SumKernel, SumPlan

_queue_type: Callable[[int, int], Queue]
_default_library: Library
if IS_SIMULATED:
    from numbakit.cuda import simulator

    _queue_type, _default_library = simulator.SimulatedQueue, simulator.SimulatedArrays()
else:
    from numbakit.cuda import driver

    _queue_type, _default_library = driver.DriverQueue, libraries.Numba()
_PYTORCH, _CUPY = libraries.PyTorch(), libraries.CuPy()

_WORKSPACE_ITEMS = 1 << 24  # of a layer's, for one input product or one piece of a ragged batch


class CudaBackend(DeviceBackend):
    """Work goes on `queue`, inside `with backend:`, after the `others` streams and before them."""

    kind = "cuda"

    def __init__(self, origin: Origin, queue: Queue, others: tuple[int, ...] = ()) -> None:
        self.origin, self.queue, self._others = origin, queue, others
        self.device = f"cuda:{queue.number}"

    def __enter__(self) -> None:
        self.queue.__enter__()
        for stream in self._others:
            self.queue.order(stream, self.queue.stream)

    def __exit__(self, *error: object) -> None:
        try:
            for stream in self._others:  # they may write to an input, or reuse its memory
                self.queue.order(self.queue.stream, stream)
        finally:
            self.queue.__exit__()

    @contextlib.contextmanager
    def serving(self, *values: Any) -> Iterator["CudaBackend"]:
        """What lives on a GPU works on its default stream, which so orders all its uses."""
        origins = [origin for origin in _origins(values) if origin.gpu == self.queue.number]
        origins = origins or [self.origin.library.renewed(self.origin)]
        with _backend(origins[0], DEFAULT_STREAM, _streams(origins, DEFAULT_STREAM)):
            yield _backend(origins[0], DEFAULT_STREAM, ())

    def recorder(self) -> "CudaBackend":
        return CudaBackend(self.origin, self.queue.recorder())

    def launch(self, kernel: Kernel, blocks: int, *arguments: Any) -> None:
        """An array stands for its address."""
        words = [each.address if type(each) is DeviceArray else each for each in arguments]
        with self:
            self.queue.launch(kernel, min(blocks, self.queue.most_blocks), words)

    # Memory

    def wrap(self, value: Any, name: str, writes: bool) -> DeviceArray:
        library = _library_of(value)
        array = DeviceArray(self, *library.describe(value, name, writes))
        if 0 not in array.shape and (gpu := library.gpu(value)) != self.queue.number:
            raise TypeError(f"{name} is on cuda:{gpu}, but this call runs on {self.device}")
        if not moves_as_bytes(array.dtype):
            raise TypeError(f"{name} has the dtype {array.dtype}, which a GPU cannot move")
        return array

    def result(self, array: DeviceArray) -> Any:
        if type(array.owner) is Block or not (array.is_whole or array.size):
            array = copy_of(cast(Backend, self), array)
        if array.is_whole:
            return array.owner
        with self.queue:
            return self.origin.library.view(self.origin, array)

    def empty(self, shape: Shape, dtype: np.dtype) -> DeviceArray:
        with self.queue:
            return DeviceArray(
                self, *self.origin.library.empty(self.origin, shape, dtype), shape, dtype
            )

    def aligned_empty(self, shape: Shape, dtype: np.dtype) -> DeviceArray:
        block = self.queue.pool.take(math.prod(shape) * dtype.itemsize)
        return DeviceArray(self, block, block.address, shape, dtype)

    def _fill(self, array: DeviceArray, byte: int) -> DeviceArray:
        if array.size:
            with self:
                self.queue.fill(array.address, array.nbytes, byte)
        return array

    def filled(self, shape: Shape, dtype: np.dtype, byte: int = 0) -> DeviceArray:
        return self._fill(self.aligned_empty(shape, dtype), byte)

    aligned_zeros = filled

    def zeros(self, shape: Shape, dtype: np.dtype) -> DeviceArray:
        return self._fill(self.empty(shape, dtype), 0)

    def upload(self, array: np.ndarray) -> DeviceArray:
        target = self.aligned_empty(array.shape, array.dtype)
        if array.size:
            with self.queue:
                self.queue.upload(target.address, array)
        return target

    def table(self, numbers: Any) -> DeviceArray:
        return self.upload(np.array(numbers, np.int64))

    def to_host(self, array: DeviceArray) -> np.ndarray:
        host, source = np.empty(array.shape, array.dtype), array.astype(array.dtype, copy=False)
        if host.size:
            with self:
                self.queue.download(host, source.address)
        return host

    # Kernels

    def index_check(self, plan: LookupPlan, *dtypes: np.dtype) -> IndexedKernel:
        return lookups.index_check(self, plan)

    def indexed_copy(self, plan: LookupPlan, *dtypes: np.dtype) -> IndexedKernel:
        return lookups.indexed_copy(self, plan, into_table=False)

    def indexed_put(self, plan: LookupPlan, *dtypes: np.dtype) -> IndexedKernel:
        return lookups.indexed_copy(self, plan, into_table=True)

    def indexed_add(self, plan: LookupPlan, dtype: np.dtype, *unused: Any) -> IndexedKernel:
        return scatter.indexed_add(self, plan, dtype)

    def strided_copy(self, plans: Sequence[CopyPlan]) -> CopyKernel:
        return copies.strided_copy(self, plans)

    def strided_sum(self, plan: SumPlan, dtype: np.dtype) -> SumKernel:
        return sums.strided_sum(self, plan, dtype)

    def combine(self, action: str, target: DeviceArray, source: DeviceArray) -> None:
        elementwise.combine(self, action, target, source)

    def gemm(self, *operands: Any) -> None:
        cublas.bind_gemm(self, *operands)()

    def steps(self) -> Any:
        return SimpleNamespace(
            piece_items=_WORKSPACE_ITEMS,
            chunk_rows=lambda columns: _WORKSPACE_ITEMS // columns,
            bind_gemm=functools.partial(cublas.bind_gemm, self),
            bind_forward=functools.partial(gates.bind_forward, self),
            bind_backward=functools.partial(gates.bind_backward, self),
            replay=functools.partial(self.queue.graphs.replay, self),
            dropout_mask=functools.partial(elementwise.dropout_mask, self),
        )


def _library_of(value: Any) -> Library:
    if hasattr(type(value), "is_cuda"):
        return _PYTORCH
    cupy = sys.modules.get("cupy")
    return _CUPY if cupy and isinstance(value, cupy.ndarray) else _default_library


def _origins(values: Sequence[Any]) -> list[Origin]:
    origins, asked = [], set()
    for value in values:
        if (
            type(value) not in asked
            and type(value) is not DeviceArray
            and device_kind(value) == "cuda"
        ):
            library = _library_of(value)
            origins.append(library.origin(value))
            if isinstance(library, WithCurrentStream):  # asking takes microseconds
                asked.add(type(value))
    return origins


def _streams(origins: list[Origin], own: int) -> tuple[int, ...]:
    return tuple(sorted({each.stream for each in origins if each.gpu == origins[0].gpu} - {own}))


_default_queue = functools.cache(lambda gpu: _queue_type(gpu, DEFAULT_STREAM))
_other_queue = functools.lru_cache(maxsize=64)(_queue_type)


@functools.lru_cache(maxsize=64)
def _backend(origin: Origin, stream: int, others: tuple[int, ...]) -> CudaBackend:
    queue = _other_queue(origin.gpu, stream) if stream else _default_queue(origin.gpu)
    return CudaBackend(origin, queue, others)


def backend_for(values: Sequence[Any]) -> CudaBackend:
    """The first CUDA array among the values decides the GPU, the stream and the library."""
    origins = _origins(values)
    return _backend(origins[0], origins[0].stream, _streams(origins, origins[0].stream))


def backend_on(gpu: int | None) -> CudaBackend:
    if gpu is None:
        gpu = 0 if IS_SIMULATED else driver.current_gpu()
    return _backend(Origin(_default_library, gpu, DEFAULT_STREAM), DEFAULT_STREAM, ())
