"""The queue and the arrays of Numba's simulator, where the GPU's memory is the host's."""

import ctypes
import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any
from unittest import mock

import numpy as np
from numba.cuda.simulator.cudadrv.devicearray import FakeCUDAArray
from numba.cuda.simulator.kernelapi import FakeCUDAShared

from numbakit.backends.cuda.access import WIDEST
from numbakit.backends.cuda.kernels import BLOCK, CudaKernel
from numbakit.backends.cuda.libraries import Description, Library, Origin
from numbakit.backends.cuda.queues import DEFAULT_STREAM, Queue
from numbakit.backends.device_array import DeviceArray
from numbakit.core.scalars import Shape
from numbakit.indexmath import ceil_div

_one_launch = threading.Lock()  # the simulator keeps a launch's state in globals


def _shared_array(shared: Any, shape: Any, dtype: Any) -> np.ndarray:
    """The simulator's own lets threads that race each make an array of their own."""
    return shared._allocations.setdefault(sys._getframe(1).f_lineno, np.empty(shape, dtype))


class SimulatedQueue(Queue):
    most_blocks, most_spare_bytes = 2, 64 << 20

    def __init__(self, number: int, stream: int) -> None:
        if number:
            raise ValueError(f"there is no device 'cuda:{number}' in the simulator")
        super().__init__(number, stream)
        self._recorded: list[tuple[Any, ...]] | None = None

    def __enter__(self) -> None:
        """There is no context."""

    def __exit__(self, *error: object) -> None: ...

    def allocate(self, size: int) -> tuple[Any, int]:
        memory = np.empty(size + WIDEST, np.uint8)
        return memory, ceil_div(memory.ctypes.data, WIDEST) * WIDEST

    def launch(self, kernel: CudaKernel, blocks: int, arguments: Sequence[int]) -> None:
        def run() -> None:
            with _one_launch, mock.patch.object(FakeCUDAShared, "array", _shared_array):
                kernel.dispatcher[blocks, BLOCK](*arguments)

        self.submit(run)

    def submit(self, function: Callable[..., None], *arguments: Any) -> None:
        if self._recorded is None:
            function(*arguments)
        else:
            self._recorded.append((function, *arguments))

    def fill(self, address: int, size: int, byte: int) -> None:
        ctypes.memset(address, byte, size)

    def upload(self, address: int, array: np.ndarray) -> None:
        ctypes.memmove(address, array.ctypes.data, array.nbytes)

    def download(self, array: np.ndarray, address: int) -> None:
        ctypes.memmove(array.ctypes.data, address, array.nbytes)

    def order(self, earlier: int, later: int) -> None:
        """Everything has happened already."""

    def recorder(self) -> Queue:
        return SimulatedQueue(self.number, self.stream)

    def record(self, work: Callable[[], None]) -> Callable[[int], None]:
        recorded: list[tuple[Any, ...]] = []
        self._recorded = recorded
        work()

        def run(stream: int) -> None:
            for function, *arguments in recorded:
                function(*arguments)

        return run


class SimulatedArrays(Library):
    def origin(self, value: Any) -> Origin:
        return Origin(self, 0, DEFAULT_STREAM)

    def describe(self, value: Any, name: str, writes: bool) -> Description:
        if writes and not value.flags.writeable:
            raise ValueError(f"{name} is read-only")
        return Description(value, value.ctypes.data, tuple(value.shape), value.dtype, value.strides)

    def empty(self, origin: Origin, shape: Shape, dtype: np.dtype) -> tuple[Any, int]:
        memory = np.empty(shape, dtype)
        return FakeCUDAArray(memory), memory.ctypes.data

    def view(self, origin: Origin, array: DeviceArray) -> Any:
        return FakeCUDAArray(array.outline().view(array.dtype))
