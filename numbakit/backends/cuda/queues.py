"""A stream of one GPU, with the memory, the cuBLAS handle and the recordings tied to it."""

import contextlib
import heapq
import sys
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from numbakit.backends.cuda import cublas
from numbakit.backends.cuda.graphs import Graphs
from numbakit.backends.cuda.kernels import CudaKernel
from numbakit.core.lazy import lazy

DEFAULT_STREAM = 0
_LEAST_BLOCK = 512


class Queue(ABC):
    """Its methods are for use inside `with queue:`, which makes the GPU's context current."""

    stream: int
    most_blocks: int  # in a grid; kernels stride over any more work
    most_spare_bytes: int

    def __init__(self, number: int, stream: int) -> None:
        self.number, self.stream = number, stream
        self.pool, self.graphs = Pool(self), Graphs()

    @lazy
    def cublas(self) -> cublas.Handle:
        return cublas.Handle(self)

    @abstractmethod
    def __enter__(self) -> None: ...

    @abstractmethod
    def __exit__(self, *error: object) -> None: ...

    @abstractmethod
    def allocate(self, size: int) -> tuple[Any, int]:
        """What keeps the memory alive, and its address."""

    @abstractmethod
    def launch(self, kernel: CudaKernel, blocks: int, arguments: Sequence[int]) -> None: ...

    def submit(self, function: Callable[..., None], *arguments: Any) -> None:
        """Call a library that puts work on the stream."""
        function(*arguments)

    @abstractmethod
    def fill(self, address: int, size: int, byte: int) -> None: ...

    @abstractmethod
    def upload(self, address: int, array: np.ndarray) -> None:
        """`array` is in ordinary memory, so it has been read when this returns."""

    @abstractmethod
    def download(self, array: np.ndarray, address: int) -> None:
        """Waits for the stream."""

    @abstractmethod
    def order(self, earlier: int, later: int) -> None:
        """Make the stream `later` wait for what the stream `earlier` has been given so far."""

    @abstractmethod
    def recorder(self) -> "Queue":
        """A new queue, for `record` alone."""

    @abstractmethod
    def record(self, work: Callable[[], None]) -> Callable[[int], None]:
        """Note what `work` puts on this queue. The result runs that on the stream it is given."""


class Block:
    """Memory that goes back to its pool when it dies."""

    def __init__(self, pool: "Pool", size: int, address: int) -> None:
        self.pool, self.size, self.address = pool, size, address

    def __del__(self, is_exiting: Callable[[], bool] = sys.is_finalizing) -> None:
        if not is_exiting():
            self.pool.keep(self)


class Pool:
    """Working memory for one stream, whose order makes it safe to reuse a block at once.

    The lowest address goes first, so that a repeated call gets the same ones and can be replayed.
    There is no lock, which a collected block could meet held: a heap's pushes and pops are atomic.
    """

    def __init__(self, queue: Queue) -> None:
        self._queue, self._spare_bytes = queue, 0
        self._spares: dict[int, list[int]] = defaultdict(list)  # addresses, by size
        # Not in the blocks: the collector would free a cycle's memory before its blocks came back.
        self._memory: dict[int, Any] = {}

    def take(self, wanted: int) -> Block:
        step = max(1 << max(wanted.bit_length() - 3, 0), _LEAST_BLOCK)  # wastes under a quarter
        size = max(wanted + -wanted % step, _LEAST_BLOCK)
        try:
            address = heapq.heappop(self._spares[size])
            self._spare_bytes -= size
        except IndexError:
            memory, address = self._allocate(size)
            self._memory[address] = memory
        return Block(self, size, address)

    def _allocate(self, size: int) -> tuple[Any, int]:
        with self._queue:
            try:
                return self._queue.allocate(size)
            except MemoryError:
                self._free_spares()
                return self._queue.allocate(size)

    def keep(self, block: Block) -> None:
        if block.size > self._queue.most_spare_bytes:
            del self._memory[block.address]
            return
        if self._spare_bytes + block.size > self._queue.most_spare_bytes:
            self._free_spares()  # the sizes in use have changed
        self._spare_bytes += block.size
        heapq.heappush(self._spares[block.size], block.address)

    def _free_spares(self) -> None:
        self._spare_bytes = 0
        for addresses in list(self._spares.values()):
            with contextlib.suppress(IndexError):
                while True:
                    del self._memory[addresses.pop()]
