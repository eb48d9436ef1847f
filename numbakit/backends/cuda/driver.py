"""Queues on a real GPU, through NVIDIA's driver API. Every status is checked."""

import contextlib
import ctypes
import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from cuda.bindings import driver

from numbakit.backends.cuda import toolkit
from numbakit.backends.cuda.finalizing import when_gone
from numbakit.backends.cuda.kernels import BLOCK, MOST_PARAMETERS, CudaKernel
from numbakit.backends.cuda.queues import Block, Card, Queue
from numbakit.compiler.building import once

_SPARE_FRACTION = 16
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
        needed = f"NVIDIA driver from version {toolkit.LEAST_DRIVER} on"
        raise RuntimeError(f"there is no {needed}, or no GPU for it: {error}") from None
    toolkit.check_driver(call(driver.cuDriverGetVersion))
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

        name = call(driver.cuDeviceGetName, 256, device).partition(b"\0")[0].decode()
        capability = attribute("COMPUTE_CAPABILITY_MAJOR"), attribute("COMPUTE_CAPABILITY_MINOR")
        self.architecture = toolkit.architecture_for(capability, f"cuda:{number} ({name})")
        self.context = call(driver.cuDevicePrimaryCtxRetain, device)  # that of every library
        self.memory = call(driver.cuDeviceTotalMem, device)
        shared_bytes = attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN")
        self.card = Card.of(attribute("MULTIPROCESSOR_COUNT"), shared_bytes)
        kind = "sm_{}{}:{}".format(*capability, self.card.processors)  # as `warmup` takes it
        self.title = f"{name}, {kind}, CUDA {toolkit.version()}"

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
    entry, cubin = kernel.cached(gpu.architecture)
    with gpu.setting_up():
        module = call(driver.cuModuleLoadData, cubin)
        function = call(driver.cuModuleGetFunction, module, entry.encode())
        if asks_for_shared:
            limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            call(driver.cuFuncSetAttribute, function, limit, gpu.card.shared_bytes)
    return function


class _Memory:
    """What an allocation lives as long as."""


class _Parameters:
    """Room for a launch's words. The driver reads them through the pointers at `address`."""

    def __init__(self) -> None:
        self.words = (ctypes.c_int64 * MOST_PARAMETERS)()
        self._pointers = ctypes.addressof(self.words) + 8 * np.arange(MOST_PARAMETERS)
        self.address = self._pointers.ctypes.data


_spare_parameters: list[_Parameters] = []  # making them takes longer than a launch


class DriverQueue(Queue):
    def __init__(self, number: int, stream: int) -> None:
        super().__init__(number, stream)
        self._gpu, self._handle = _gpu(number), driver.CUstream(stream)
        self.card, self.most_spare_bytes = self._gpu.card, self._gpu.memory // _SPARE_FRACTION
        self.title = self._gpu.title

    def __enter__(self) -> None:
        call(driver.cuCtxPushCurrent, self._gpu.context)

    def __exit__(self, *error: object) -> None:
        call(driver.cuCtxPopCurrent)

    def _call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """In the GPU's context, which the array's library has mostly made current already."""
        if driver.cuCtxGetCurrent()[1] == self._gpu.context:
            return call(function, *arguments)
        with self:
            return call(function, *arguments)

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

    def launch(
        self, kernel: CudaKernel, blocks: int, words: list[int], shared_bytes: int, meet: bool
    ) -> None:
        function = _loaded(self._gpu, kernel, shared_bytes > 0)
        try:
            parameters = _spare_parameters.pop()
        except IndexError:
            parameters = _Parameters()
        kernel.packing.pack_into(parameters.words, 0, *words)
        launch = function, blocks, 1, 1, BLOCK, 1, 1, shared_bytes, self._handle, parameters.address
        if meet:
            self._call(driver.cuLaunchCooperativeKernel, *launch)
        else:
            self._call(driver.cuLaunchKernel, *launch, 0)
        _spare_parameters.append(parameters)

    def fill(self, address: int, size: int, byte: int) -> None:
        self._call(driver.cuMemsetD8Async, address, byte, size, self._handle)

    def upload(self, array: np.ndarray) -> Block:
        block = self.pool.take(array.nbytes)
        ends = block.address, array.ctypes.data
        self._call(driver.cuMemcpyHtoDAsync, *ends, array.nbytes, self._handle)
        return block

    def download(self, array: np.ndarray, address: int) -> None:
        self._call(driver.cuMemcpyDtoHAsync, array.ctypes.data, address, array.nbytes, self._handle)
        self._call(driver.cuStreamSynchronize, self._handle)

    def order(self, earlier: int, later: int) -> None:
        with self:
            event = call(driver.cuEventCreate, driver.CUevent_flags.CU_EVENT_DISABLE_TIMING)
            try:
                call(driver.cuEventRecord, event, earlier)
                call(driver.cuStreamWaitEvent, later, event, 0)
            finally:
                call(driver.cuEventDestroy, event)  # the driver keeps it until it has happened
