"""Stand-ins for a GPU whose memory is the host's: for the simulator, and to compile ahead."""

import ctypes
import re
from typing import Any

import numpy as np
from numba.cuda.simulator.cudadrv.devicearray import FakeCUDAArray

from numbakit.backends.cuda import toolkit
from numbakit.backends.cuda.access import WIDEST
from numbakit.backends.cuda.kernels import CudaKernel, cache_folder
from numbakit.backends.cuda.libraries import Description, Library, Origin
from numbakit.backends.cuda.queues import DEFAULT_STREAM, Block, Card, Queue
from numbakit.backends.device_array import DeviceArray
from numbakit.core.scalars import Shape
from numbakit.indexmath import ceil_div

# By architecture: the processors of a common card, and the KiB of shared memory for a block.
_CARDS = {
    70: (80, 96),  # V100
    75: (40, 64),  # T4
    80: (108, 163),  # A100
    86: (72, 99),  # A10
    87: (16, 163),  # AGX Orin
    89: (142, 99),  # L40S
    90: (132, 227),  # H100
    100: (148, 227),  # B200
    103: (148, 227),  # B300
    110: (20, 227),  # Thor
    120: (170, 99),  # RTX 5090
    121: (48, 99),  # GB10
}


class HostQueue(Queue):
    """There is no context, and everything has happened by the time that a method returns."""

    new_array: Any = staticmethod(np.empty)

    def __init__(self) -> None:
        super().__init__(0, DEFAULT_STREAM)

    def allocate(self, size: int) -> tuple[Any, int]:
        memory = self.new_array(size + WIDEST, np.uint8)
        return memory, ceil_div(memory.ctypes.data, WIDEST) * WIDEST

    def fill(self, address: int, size: int, byte: int) -> None:
        ctypes.memset(address, byte, size)

    def upload(self, array: np.ndarray) -> Block:
        block = self.pool.take(array.nbytes)
        ctypes.memmove(block.address, array.ctypes.data, array.nbytes)
        return block

    def download(self, array: np.ndarray, address: int) -> None:
        ctypes.memmove(array.ctypes.data, address, array.nbytes)

    def _nothing(self, *arguments: Any, **named: Any) -> None: ...

    __enter__ = __exit__ = finalize = order = _nothing


class CompilingQueue(HostQueue):
    """For a GPU that is elsewhere. A launch only compiles its kernel into the cache."""

    # What no kernel has written then reads as zeros, and not as a bad index.
    new_array, most_spare_bytes = staticmethod(np.zeros), 0

    def __init__(self, gpu: str) -> None:
        super().__init__()
        named = re.fullmatch(r"sm_([1-9]\d+)(?::([1-9]\d{0,3}))?", gpu)
        if not named or int(named[1]) not in _CARDS:
            raise ValueError(
                f"gpu = {gpu!r} is not one of {', '.join(f'sm_{each}' for each in _CARDS)}, with "
                "or without its number of processors, as in sm_90:114"
            )
        processors, shared_kib = _CARDS[int(named[1])]
        self.title, self.card = gpu, Card.of(int(named[2] or processors), shared_kib << 10)
        self.architecture = toolkit.architecture_for(divmod(int(named[1]), 10), gpu)
        self.folder, self.launched = cache_folder(self.architecture), set[CudaKernel]()
        vars(self)["cublas"] = self._nothing

    def launch(self, kernel: CudaKernel, *arguments: Any) -> None:
        if kernel not in self.launched:
            kernel.cached(self.architecture)
            self.launched.add(kernel)


class HostArrays(Library):
    """The simulator's, which all follow one queue."""

    def __init__(self, queue: HostQueue) -> None:
        self.queue = queue

    def origin(self, value: Any) -> Origin:
        return Origin(self, 0, DEFAULT_STREAM)

    def describe(self, value: Any, name: str, writes: bool) -> Description:
        if writes and not value.flags.writeable:
            raise ValueError(f"{name} is read-only")
        return value.ctypes.data, tuple(value.shape), value.dtype, value.strides

    def empty(self, origin: Origin, queue: Queue, shape: Shape, dtype: np.dtype) -> tuple[Any, int]:
        memory = self.queue.new_array(shape, dtype)
        return FakeCUDAArray(memory), memory.ctypes.data

    def view(self, origin: Origin, array: DeviceArray) -> Any:
        return FakeCUDAArray(array.outline().view(array.dtype))
