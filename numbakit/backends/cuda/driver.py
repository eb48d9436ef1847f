"""Queues on a real GPU, through NVIDIA's driver API. Every status is checked."""

import ctypes
import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from cuda.bindings import driver
from numba import cuda
from numba.cuda.cudadrv.driver import CudaAPIError

from numbakit.backends.cuda.kernels import BLOCK, CudaKernel
from numbakit.backends.cuda.queues import Queue
from numbakit.compiler.building import once

_BLOCKS_PER_PROCESSOR = 32  # several times what fits at once, so that the last wave is short
_SPARE_FRACTION = 16


def _call(function: Callable[..., Any], *arguments: Any) -> Any:
    status, *results = function(*arguments)
    if status != driver.CUresult.CUDA_SUCCESS:
        raise RuntimeError(f"{function.__name__} failed: {status.name}")
    return results[0] if results else None


@functools.cache
def gpu_count() -> int:
    try:
        _call(driver.cuInit, 0)
    except (RuntimeError, OSError) as error:
        raise RuntimeError(f"there is no NVIDIA driver, or no GPU for it: {error}") from None
    return _call(driver.cuDeviceGetCount)


def current_gpu() -> int:
    gpu_count()
    return int(_call(driver.cuCtxGetDevice)) if int(_call(driver.cuCtxGetCurrent)) else 0


def gpu_holding(address: int) -> int:
    gpu_count()
    attribute = driver.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
    return int(_call(driver.cuPointerGetAttribute, attribute, address))


class _Card:
    def __init__(self, number: int) -> None:
        if not 0 <= number < gpu_count():
            raise ValueError(f"there is no device 'cuda:{number}' among {gpu_count()} GPUs")
        device = _call(driver.cuDeviceGet, number)

        def attribute(name: str) -> int:
            which = getattr(driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
            return _call(driver.cuDeviceGetAttribute, which, device)

        self.context = _call(driver.cuDevicePrimaryCtxRetain, device)  # that of every library
        self.capability = tuple(attribute(f"COMPUTE_CAPABILITY_{n}") for n in ("MAJOR", "MINOR"))
        self.processors = attribute("MULTIPROCESSOR_COUNT")
        self.memory = _call(driver.cuDeviceTotalMem, device)


_gpu = once(_Card)


@once
def _loaded(gpu: _Card, kernel: CudaKernel) -> Any:
    entry, cubin = kernel.cached(gpu.capability)
    return _call(driver.cuModuleGetFunction, _call(driver.cuModuleLoadData, cubin), entry.encode())


class DriverQueue(Queue):
    def __init__(self, number: int, stream: int) -> None:
        super().__init__(number, stream)
        self._gpu = _gpu(number)
        self.most_blocks = self._gpu.processors * _BLOCKS_PER_PROCESSOR
        self.most_spare_bytes = self._gpu.memory // _SPARE_FRACTION

    def __enter__(self) -> None:
        _call(driver.cuCtxPushCurrent, self._gpu.context)

    def __exit__(self, *error: object) -> None:
        _call(driver.cuCtxPopCurrent)

    def allocate(self, size: int) -> tuple[Any, int]:
        try:
            memory = cuda.device_array(size, np.uint8)
        except CudaAPIError as error:
            if error.code != driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
                raise
            raise MemoryError(f"cuda:{self.number} has no room for {size} bytes") from None
        return memory, memory.__cuda_array_interface__["data"][0]

    def launch(self, kernel: CudaKernel, blocks: int, arguments: Sequence[int]) -> None:
        function = _loaded(self._gpu, kernel)
        typed = tuple(arguments), (ctypes.c_int64,) * kernel.arity
        _call(driver.cuLaunchKernel, function, blocks, 1, 1, BLOCK, 1, 1, 0, self.stream, typed, 0)

    def fill(self, address: int, size: int, byte: int) -> None:
        _call(driver.cuMemsetD8Async, address, byte, size, self.stream)

    def upload(self, address: int, array: np.ndarray) -> None:
        _call(driver.cuMemcpyHtoDAsync, address, array.ctypes.data, array.nbytes, self.stream)

    def download(self, array: np.ndarray, address: int) -> None:
        _call(driver.cuMemcpyDtoHAsync, array.ctypes.data, address, array.nbytes, self.stream)
        _call(driver.cuStreamSynchronize, self.stream)

    def order(self, earlier: int, later: int) -> None:
        event = _call(driver.cuEventCreate, driver.CUevent_flags.CU_EVENT_DISABLE_TIMING)
        try:
            _call(driver.cuEventRecord, event, earlier)
            _call(driver.cuStreamWaitEvent, later, event, 0)
        finally:
            _call(driver.cuEventDestroy, event)  # the driver keeps it until it has happened

    def recorder(self) -> Queue:
        stream = _call(driver.cuStreamCreate, driver.CUstream_flags.CU_STREAM_NON_BLOCKING)
        queue = DriverQueue(self.number, int(stream))
        weakref.finalize(queue, _call, driver.cuStreamDestroy, stream).atexit = False
        return queue

    def record(self, work: Callable[[], None]) -> Callable[[int], None]:
        _ = self.cublas  # making it allocates, which a recording must not do
        relaxed = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED  # bars no other thread
        with cuda.defer_cleanup():  # freeing memory waits for the whole GPU
            _call(driver.cuStreamBeginCapture, self.stream, relaxed)
            try:
                work()
            finally:
                graph = _call(driver.cuStreamEndCapture, self.stream)
        try:
            executable = _call(driver.cuGraphInstantiate, graph, 0)
        finally:
            _call(driver.cuGraphDestroy, graph)
        run = functools.partial(_call, driver.cuGraphLaunch, executable)
        weakref.finalize(run, _call, driver.cuGraphExecDestroy, executable).atexit = False
        return run
