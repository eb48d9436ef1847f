"""The queue and the arrays of Numba's simulator, where the GPU's memory is the host's."""

import ctypes
import functools
import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numba.cuda.simulator.cudadrv.devicearray import FakeCUDAArray
from numba.cuda.simulator.kernelapi import Dim3, FakeCUDAModule, swapped_cuda_module

from numbakit.backends.cuda.access import WIDEST
from numbakit.backends.cuda.kernels import BLOCK, CudaKernel
from numbakit.backends.cuda.libraries import Description, Library, Origin
from numbakit.backends.cuda.queues import DEFAULT_STREAM, Block, Card, Grid, Queue
from numbakit.backends.device_array import DeviceArray
from numbakit.core.scalars import Shape
from numbakit.indexmath import ceil_div

_one_launch = threading.Lock()  # the simulator keeps a launch's state in globals


class _Block:
    """Numba runs its own blocks one after another, so they could not wait for each other."""

    def __init__(self, number: int, shared_bytes: int, errors: list[BaseException]) -> None:
        self.number, self.errors, self.barrier = number, errors, threading.Barrier(BLOCK)
        self.shared_memory = np.full(shared_bytes, 0xFF, np.uint8)  # NaN until it is written
        self.arrays: dict[int, np.ndarray] = {}  # by the line that declares them

    def thread(self, number: int, work: Callable[[], None]) -> threading.Thread:
        def run() -> None:
            try:
                work()
            except BaseException as error:
                self.errors.append(error)
                self.barrier.abort()

        thread = threading.Thread(target=run, daemon=True)
        vars(thread).update(
            vars(self),
            blockIdx=Dim3(self.number, 0, 0),
            threadIdx=Dim3(number, 0, 0),
            syncthreads=self.barrier.wait,
        )
        return thread


def _shared_array(shape: Any, dtype: Any) -> np.ndarray:
    arrays = vars(threading.current_thread())["arrays"]
    return arrays.setdefault(sys._getframe(1).f_lineno, np.empty(shape, dtype))


class SimulatedQueue(Queue):
    card, most_spare_bytes = Card(processors=2, shared_bytes=48 << 10, most_blocks=2), 64 << 20

    def __init__(self, number: int, stream: int) -> None:
        if number:
            raise ValueError(f"there is no device 'cuda:{number}' in the simulator")
        super().__init__(number, stream)

    def __enter__(self) -> None:
        """There is no context."""

    def __exit__(self, *error: object) -> None: ...

    def finalize(self, owner: Any, release: Callable[[], object]) -> None:
        """All its memory is NumPy's."""

    def allocate(self, size: int) -> tuple[Any, int]:
        memory = np.empty(size + WIDEST, np.uint8)
        return memory, ceil_div(memory.ctypes.data, WIDEST) * WIDEST

    def launch(self, kernel: CudaKernel, grid: Grid, arguments: Sequence[int]) -> None:
        function, errors = kernel.dispatcher.py_func, list[BaseException]()
        module = FakeCUDAModule((grid.blocks, 1, 1), (BLOCK, 1, 1), 0)
        module.shared.array = _shared_array
        blocks = [_Block(number, grid.shared_bytes, errors) for number in range(grid.blocks)]
        work = functools.partial(function, *arguments)
        threads = [block.thread(number, work) for block in blocks for number in range(BLOCK)]
        with _one_launch, swapped_cuda_module(function, module):
            for thread in threads:
                thread.start()
            for thread in threads:
                thread.join()
        if errors:
            raise errors[0]

    def fill(self, address: int, size: int, byte: int) -> None:
        ctypes.memset(address, byte, size)

    def upload(self, array: np.ndarray) -> Block:
        block = self.pool.take(array.nbytes)
        ctypes.memmove(block.address, array.ctypes.data, array.nbytes)
        return block

    def download(self, array: np.ndarray, address: int) -> None:
        ctypes.memmove(array.ctypes.data, address, array.nbytes)

    def order(self, earlier: int, later: int) -> None:
        """Everything has happened already."""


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
