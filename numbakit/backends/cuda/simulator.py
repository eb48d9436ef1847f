"""Launches in Numba's simulator, which runs a kernel's Python on a thread for each of the GPU's."""

import functools
import sys
import threading
from collections.abc import Callable
from typing import Any

import numpy as np
from numba.cuda.simulator.kernelapi import Dim3, FakeCUDAModule, swapped_cuda_module

from numbakit.backends.cuda.hosted import HostQueue
from numbakit.backends.cuda.kernels import BLOCK, CudaKernel
from numbakit.backends.cuda.queues import Card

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


class SimulatedQueue(HostQueue):
    title, most_spare_bytes = "Numba's simulator", 64 << 20
    card = Card(processors=2, shared_bytes=48 << 10, most_blocks=2)

    def launch(
        self, kernel: CudaKernel, blocks: int, words: list[int], shared_bytes: int, meet: bool
    ) -> None:
        function, errors = kernel.dispatcher.py_func, list[BaseException]()
        module = FakeCUDAModule((blocks, 1, 1), (BLOCK, 1, 1), 0)
        module.shared.array = _shared_array
        grid = [_Block(number, shared_bytes, errors) for number in range(blocks)]
        work = functools.partial(function, *words)
        threads = [block.thread(number, work) for block in grid for number in range(BLOCK)]
        with _one_launch, swapped_cuda_module(function, module):
            for thread in threads:
                thread.start()
            for thread in threads:
                thread.join()
        if errors:
            raise errors[0]
