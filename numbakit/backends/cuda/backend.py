"""The `Backend` of a GPU: its kernels, and the stream on which a call runs."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

from numbakit.backends.cuda import (
    bags,
    copies,
    cublas,
    elementwise,
    gathering,
    loops,
    nests,
    scatter,
    sums,
)
from numbakit.backends.cuda.gpu import Gpu, default_library, library_of
from numbakit.backends.cuda.kernels import IS_SIMULATED
from numbakit.backends.cuda.libraries import Origin, WithCurrentStream
from numbakit.backends.cuda.queues import DEFAULT_STREAM, Queue
from numbakit.backends.device_array import DeviceArray
from numbakit.cells.structure import arrays_in
from numbakit.core.host import Kernel, device_kind
from numbakit.core.lazy import lazy
from numbakit.indexmath import REDUCTIONS
from numbakit.plans.lookups import LookupPlan

if IS_SIMULATED:
    from numbakit.backends.cuda.simulator import SimulatedQueue as StreamQueue
else:
    from numbakit.backends.cuda import capture, driver
    from numbakit.backends.cuda.driver import DriverQueue as StreamQueue  # type: ignore[assignment]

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
        with _backend_among(origins, DEFAULT_STREAM) as waiting:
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
    origins, asked = [], set()
    for value in values:
        if (
            type(value) not in asked
            and type(value) is not DeviceArray
            and device_kind(value) == "cuda"
        ):
            library = library_of(value)
            origins.append(library.origin(value))
            if isinstance(library, WithCurrentStream):  # asking takes microseconds
                asked.add(type(value))
    return origins


_default_queue = functools.cache(lambda gpu: StreamQueue(gpu, DEFAULT_STREAM))
_other_queue = functools.lru_cache(maxsize=64)(StreamQueue)
_backend = functools.lru_cache(maxsize=64)(CudaBackend)


def _backend_among(origins: list[Origin], stream: int | None = None) -> CudaBackend:
    """It works on `stream`, or else on that of its results, in order with all the others."""
    origin = origins[0].library.for_results(origins[0])
    stream = origin.stream if stream is None else stream
    others = sorted({each.stream for each in origins if each.gpu == origin.gpu} - {stream})
    queue: Queue | None = None
    if stream or others:  # the default stream cannot be captured
        queue, others = capture.queue_among(origin.gpu, stream, others)
    if not (IS_SIMULATED or queue) and capture.queues:
        capture.free_ended()
    queue = queue or (_other_queue(origin.gpu, stream) if stream else _default_queue(origin.gpu))
    return _backend(origin, queue, tuple(others))


def backend_for(values: Sequence[Any]) -> CudaBackend:
    """The first CUDA array among the values decides the GPU, the stream and the library."""
    return _backend_among(_origins(values))


def backend_on(gpu: int | None) -> CudaBackend:
    if gpu is None:
        gpu = 0 if IS_SIMULATED else driver.current_gpu()
    return _backend_among([Origin(default_library, gpu, DEFAULT_STREAM)])
