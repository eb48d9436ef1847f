"""The `Backend` of a GPU: its kernels, and the stream on which a call runs."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

from numbakit.backends.cuda import copies, cublas, elementwise, gathering, scatter, sums, sweeps
from numbakit.backends.cuda.gpu import Gpu, default_library, library_of, queue_type
from numbakit.backends.cuda.kernels import IS_SIMULATED
from numbakit.backends.cuda.libraries import Origin, WithCurrentStream
from numbakit.backends.cuda.queues import DEFAULT_STREAM
from numbakit.backends.device_array import DeviceArray
from numbakit.core.host import Kernel, device_kind
from numbakit.plans.lookups import LookupPlan

if not IS_SIMULATED:
    from numbakit.backends.cuda import driver

_WORKSPACE_ITEMS = 1 << 24  # of a layer's, for one input product or one piece of a ragged batch


class CudaBackend(Gpu):
    strided_copy, strided_sum = copies.strided_copy, sums.strided_sum
    combine = elementwise.combine

    @contextlib.contextmanager
    def serving(self, *values: Any) -> Iterator["CudaBackend"]:
        """What lives on a GPU works on its default stream, which so orders all its uses."""
        origins = [origin for origin in _origins(values) if origin.gpu == self.queue.number]
        origins = origins or [self.origin.library.renewed(self.origin)]
        with _backend(origins[0], DEFAULT_STREAM, _streams(origins, DEFAULT_STREAM)):
            yield _backend(origins[0], DEFAULT_STREAM, ())

    def recorder(self) -> "CudaBackend":
        return CudaBackend(self.origin, self.queue.recorder())

    def lookup_kernel(self, action: str, plan: LookupPlan, dtype: np.dtype) -> Kernel:
        if action == "add":
            return scatter.indexed_add(self, plan, dtype)
        if action == "check":
            return gathering.index_check(self, plan)
        return gathering.indexed_copy(self, plan, into_table=action == "put")

    def gemm(self, *operands: Any) -> None:
        cublas.bind_gemm(self, *operands)()

    def steps(self) -> Any:
        return SimpleNamespace(
            packed_engine=None,
            allocator=lambda spares: self.aligned_empty,
            piece_items=_WORKSPACE_ITEMS,
            padded_row=lambda width, dtype: max(width, 1),
            chunk_rows=lambda width: _WORKSPACE_ITEMS // width,
            bind_gemm=functools.partial(cublas.bind_gemm, self),
            bind_kernel=functools.partial(sweeps.bind_kernel, self),
            replayable=functools.partial(functools.partial, self.queue.graphs.replay, self),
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


def _streams(origins: list[Origin], own: int) -> tuple[int, ...]:
    return tuple(sorted({each.stream for each in origins if each.gpu == origins[0].gpu} - {own}))


_default_queue = functools.cache(lambda gpu: queue_type(gpu, DEFAULT_STREAM))
_other_queue = functools.lru_cache(maxsize=64)(queue_type)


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
    return _backend(Origin(default_library, gpu, DEFAULT_STREAM), DEFAULT_STREAM, ())
