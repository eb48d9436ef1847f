"""Queues on a real GPU, through NVIDIA's driver API. Every status is checked."""

import array
import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from cuda.bindings import driver

from numbakit.backends.cuda.finalizing import when_gone
from numbakit.backends.cuda.kernels import BLOCK, CudaKernel
from numbakit.backends.cuda.queues import Block, Card, Grid, Queue
from numbakit.compiler.building import once

_BLOCKS_PER_PROCESSOR = 32  # several times what fits at once, so that the last wave is short
_SPARE_FRACTION = 16
_STATIC_SHARED_BYTES = 8 * BLOCK  # at most, in a kernel that asks for more
_SUCCESS = driver.CUresult.CUDA_SUCCESS


def call(function: Callable[..., Any], *arguments: Any) -> Any:
    """Its result, or a tuple of them."""
    answer = function(*arguments)
    if answer[0] != _SUCCESS:
        is_full = answer[0] == driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY
        kind = MemoryError if is_full else RuntimeError
        raise kind(f"{function.__name__} failed: {answer[0].name}")
    return answer[1] if len(answer) == 2 else answer[1:]


@functools.cache
def gpu_count() -> int:
    try:
        call(driver.cuInit, 0)
    except (RuntimeError, OSError) as error:
        raise RuntimeError(f"there is no NVIDIA driver, or no GPU for it: {error}") from None
    return call(driver.cuDeviceGetCount)


def current_gpu() -> int:
    gpu_count()
    return int(call(driver.cuCtxGetDevice)) if int(call(driver.cuCtxGetCurrent)) else 0


def gpu_holding(address: int) -> int:
    gpu_count()
    attribute = driver.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
    return int(call(driver.cuPointerGetAttribute, attribute, address))


class _Gpu:
    def __init__(self, number: int) -> None:
        if not 0 <= number < gpu_count():
            raise ValueError(f"there is no device 'cuda:{number}' among {gpu_count()} GPUs")
        device = call(driver.cuDeviceGet, number)

        def attribute(name: str) -> int:
            which = getattr(driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
            return call(driver.cuDeviceGetAttribute, which, device)

        self.context = call(driver.cuDevicePrimaryCtxRetain, device)  # that of every library
        self.capability = tuple(attribute(f"COMPUTE_CAPABILITY_{n}") for n in ("MAJOR", "MINOR"))
        self.memory = call(driver.cuDeviceTotalMem, device)
        processors = attribute("MULTIPROCESSOR_COUNT")
        shared_bytes = attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN") - _STATIC_SHARED_BYTES
        self.card = Card(processors, shared_bytes, processors * _BLOCKS_PER_PROCESSOR)

    @contextlib.contextmanager
    def setting_up(self) -> Iterator[None]:
        """Allocating or freeing would otherwise spoil any graph that is being captured."""
        with contextlib.ExitStack() as stack:
            call(driver.cuCtxPushCurrent, self.context)
            stack.callback(call, driver.cuCtxPopCurrent)
            relaxed = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
            mode = call(driver.cuThreadExchangeStreamCaptureMode, relaxed)
            stack.callback(call, driver.cuThreadExchangeStreamCaptureMode, mode)
            yield

    def release(self, release: Callable[[], object]) -> None:
        with self.setting_up():
            release()


_gpu = once(_Gpu)


@once
def _loaded(gpu: _Gpu, kernel: CudaKernel, asks_for_shared: bool) -> Any:
    entry, cubin = kernel.cached(gpu.capability)
    with gpu.setting_up():
        module = call(driver.cuModuleLoadData, cubin)
        function = call(driver.cuModuleGetFunction, module, entry.encode())
        if asks_for_shared:
            limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            call(driver.cuFuncSetAttribute, function, limit, gpu.card.shared_bytes)
    return function


class _Memory:
    """What an allocation lives as long as."""


class DriverQueue(Queue):
    def __init__(self, number: int, stream: int) -> None:
        super().__init__(number, stream)
        self._gpu, self._handle = _gpu(number), driver.CUstream(stream)
        self.card, self.most_spare_bytes = self._gpu.card, self._gpu.memory // _SPARE_FRACTION

    def __enter__(self) -> None:
        call(driver.cuCtxPushCurrent, self._gpu.context)

    def __exit__(self, *error: object) -> None:
        call(driver.cuCtxPopCurrent)

    def setting_up(self) -> contextlib.AbstractContextManager[None]:
        return self._gpu.setting_up()

    def finalize(self, owner: Any, release: Callable[[], object]) -> None:
        when_gone(owner, functools.partial(self._gpu.release, release))

    def allocate(self, size: int) -> tuple[Any, int]:
        """Not through Numba, which puts off freeing, out of every other library's reach."""
        try:
            address = int(call(driver.cuMemAlloc, size))
        except MemoryError:
            raise MemoryError(f"cuda:{self.number} has no room for {size} bytes") from None
        self.finalize(memory := _Memory(), functools.partial(call, driver.cuMemFree, address))
        return memory, address

    def launch(self, kernel: CudaKernel, grid: Grid, arguments: Sequence[int]) -> None:
        blocks, shared_bytes, is_together = grid
        values = array.array("q", arguments)
        start = values.buffer_info()[0]
        pointers = array.array("q", range(start, start + 8 * kernel.arity, 8))
        function = _loaded(self._gpu, kernel, shared_bytes > 0)
        launch = function, blocks, 1, 1, BLOCK, 1, 1, shared_bytes, self._handle
        if is_together:
            call(driver.cuLaunchCooperativeKernel, *launch, pointers.buffer_info()[0])
        else:
            call(driver.cuLaunchKernel, *launch, pointers.buffer_info()[0], 0)

    def fill(self, address: int, size: int, byte: int) -> None:
        call(driver.cuMemsetD8Async, address, byte, size, self._handle)

    def upload(self, array: np.ndarray) -> Block:
        block = self.pool.take(array.nbytes)
        call(driver.cuMemcpyHtoDAsync, block.address, array.ctypes.data, array.nbytes, self._handle)
        return block

    def download(self, array: np.ndarray, address: int) -> None:
        call(driver.cuMemcpyDtoHAsync, array.ctypes.data, address, array.nbytes, self._handle)
        call(driver.cuStreamSynchronize, self._handle)

    def order(self, earlier: int, later: int) -> None:
        event = call(driver.cuEventCreate, driver.CUevent_flags.CU_EVENT_DISABLE_TIMING)
        try:
            call(driver.cuEventRecord, event, earlier)
            call(driver.cuStreamWaitEvent, later, event, 0)
        finally:
            call(driver.cuEventDestroy, event)  # the driver keeps it until it has happened
