"""The `Backend` of a GPU: its kernels, and the stream on which a call runs."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

from numbakit.backends.cuda import (
    bags,
    capture,
    copies,
    cublas,
    driver,
    elementwise,
    gathering,
    libraries,
    loops,
    nests,
    scatter,
    sums,
)
from numbakit.backends.cuda.gpu import Gpu
from numbakit.backends.cuda.hosted import CompilingQueue, HostArrays
from numbakit.backends.cuda.kernels import IS_SIMULATED
from numbakit.backends.cuda.libraries import Origin, library_of
from numbakit.backends.cuda.queues import DEFAULT_STREAM
from numbakit.backends.cuda.simulator import SimulatedQueue
from numbakit.backends.device_array import DeviceArray
from numbakit.cells.structure import arrays_in
from numbakit.core.host import Kernel, device_kind
from numbakit.core.lazy import lazy
from numbakit.indexmath import REDUCTIONS
from numbakit.plans.lookups import LookupPlan

if IS_SIMULATED:
    libraries.replace_own(HostArrays(SimulatedQueue()))

_WORKSPACE_ITEMS = 1 << 24  # of a layer's, for one input product or one piece of a ragged batch


class CudaBackend(Gpu):
    strided_copy, strided_sum = copies.strided_copy, sums.strided_sum
    combine = elementwise.combine
    reduce_bags, finish_bags = bags.reduce_bags, bags.finish_bags
    spread_bags, find_best = bags.spread_bags, bags.find_best

    @contextlib.contextmanager
    def serving(self, *values: Any) -> Iterator["CudaBackend"]:
        """What lives on a GPU works on its default stream, which so orders all its uses."""
        arrays = [array for value in values for array in arrays_in(value)]
        origins = [origin for origin in _origins(arrays) if origin.gpu == self.queue.number]
        origins = origins or [self.origin.library.renewed(self.origin)]
        with _backend_among(tuple(origins), DEFAULT_STREAM) as waiting:
            yield _backend(waiting.origin, waiting.queue, outlives_call=True)

    def lookup_kernel(self, action: str, plan: LookupPlan, dtype: np.dtype) -> Kernel:
        if action in REDUCTIONS:
            return scatter.indexed_fold(
                self, plan, dtype, scatter.Folding(REDUCTIONS.index(action))
            )
        if action == "check":
            return gathering.index_check(self, plan)
        return gathering.indexed_copy(self, plan, action)

    def gemm(self, *operands: Any) -> None:
        cublas.bind_gemm(self, *operands)()

    def steps(self) -> Any:
        return self._steps

    @lazy
    def _steps(self) -> Any:
        return SimpleNamespace(
            packed_engine=None,
            interleaves=True,
            allocator=lambda spares: self.aligned_empty,
            sparse_zeros=lambda shape, dtype, rows: self.aligned_zeros(shape, dtype),
            piece_items=_WORKSPACE_ITEMS,
            padded_row=lambda width, dtype: max(width, 1),
            chunk_rows=lambda width: _WORKSPACE_ITEMS // width,
            bind_gemm=functools.partial(cublas.bind_gemm, self),
            bind_kernel=functools.partial(nests.bind_kernel, self),
            bind_loop=functools.partial(loops.bind_loop, self),
            dropout_mask=functools.partial(elementwise.dropout_mask, self),
        )


def _origins(values: Sequence[Any]) -> list[Origin]:
    origins, asked = [], [DeviceArray, type(None)]
    for value in values:
        if (kind := type(value)) not in asked and device_kind(value) == "cuda":
            library = library_of(kind)
            origins.append(library.origin(value))
            if library.has_current_stream:  # asking takes microseconds
                asked.append(kind)
    return origins


_default_queue = functools.cache(lambda gpu: driver.DriverQueue(gpu, DEFAULT_STREAM))
_other_queue = functools.lru_cache(maxsize=64)(driver.DriverQueue)
_backend = functools.lru_cache(maxsize=64)(CudaBackend)


@functools.lru_cache(maxsize=64)
def _uncaptured(origins: tuple[Origin, ...], stream: int | None) -> CudaBackend:
    origin = origins[0].library.for_results(origins[0])
    if isinstance(origin.library, HostArrays):
        return _backend(origin, origin.library.queue, ())
    stream = origin.stream if stream is None else stream
    others = sorted({each.stream for each in origins if each.gpu == origin.gpu} - {stream})
    queue = _other_queue(origin.gpu, stream) if stream else _default_queue(origin.gpu)
    return _backend(origin, queue, tuple(others))


def _backend_among(origins: tuple[Origin, ...], stream: int | None = None) -> CudaBackend:
    """It works on `stream`, or else on that of its results, in order with all the others."""
    backend = _uncaptured(origins, stream)
    may_be_captured = backend.queue.stream or backend.others  # the default stream cannot be
    if may_be_captured and (captured := capture.queue_among(backend.queue, backend.others)):
        return _backend(backend.origin, *captured)
    if capture.queues:
        capture.free_ended()
    return backend


def backend_for(values: Sequence[Any]) -> CudaBackend:
    """The first CUDA array among the values decides the GPU, the stream and the library."""
    return _backend_among(tuple(_origins(values)))


def backend_on(gpu: int | None) -> CudaBackend:
    if isinstance(libraries.own, HostArrays) and gpu:
        raise ValueError(f"there is no device 'cuda:{gpu}' in {libraries.own.queue.title}")
    if gpu is None:
        gpu = 0 if isinstance(libraries.own, HostArrays) else driver.current_gpu()
    return _backend_among((Origin(libraries.own, gpu, DEFAULT_STREAM),))


@contextlib.contextmanager
def compiling_for(gpu: str) -> Iterator[CompilingQueue]:
    """Within this, calls on the device "cuda" only compile, and their results mean nothing."""
    if IS_SIMULATED:
        raise RuntimeError("the simulator compiles nothing: unset NUMBA_ENABLE_CUDASIM")
    before = libraries.replace_own(HostArrays(queue := CompilingQueue(gpu)))
    try:
        yield queue
    finally:
        libraries.replace_own(before)
