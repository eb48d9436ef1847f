"""A stream of one GPU, with the memory, the cuBLAS handle and the recordings tied to it."""

import functools
import heapq
import sys
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from numbakit.cuda import cublas
from numbakit.cuda.graphs import Graphs
from numbakit.cuda.jit import Kernel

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

    @functools.cached_property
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
    def launch(self, kernel: Kernel, blocks: int, arguments: Sequence[int]) -> None: ...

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

    def __init__(self, pool: "Pool", size: int, address: int, memory: Any) -> None:
        self.pool, self.size, self.address, self.memory = pool, size, address, memory

    def __del__(self, is_exiting: Callable[[], bool] = sys.is_finalizing) -> None:
        if not is_exiting():
            self.pool.keep(self)


class Pool:
    """Working memory for one stream, whose order makes it safe to reuse a block at once.

    The lowest address goes first, so that a repeated call gets the same ones and can be replayed.
    Threads need no lock: a heap's pushes and pops are atomic.
    """

    def __init__(self, queue: Queue) -> None:
        self._queue, self._spare_bytes = queue, 0
        self._spares: dict[int, list[tuple[int, Any]]] = defaultdict(list)

    def take(self, wanted: int) -> Block:
        step = max(1 << max(wanted.bit_length() - 3, 0), _LEAST_BLOCK)  # wastes under a quarter
        size = max(wanted + -wanted % step, _LEAST_BLOCK)
        try:
            address, memory = heapq.heappop(self._spares[size])
            self._spare_bytes -= size
        except IndexError:
            memory, address = self._allocate(size)
        return Block(self, size, address, memory)

    def _allocate(self, size: int) -> tuple[Any, int]:
        with self._queue:
            try:
                return self._queue.allocate(size)
            except MemoryError:
                self._clear()
                return self._queue.allocate(size)

    def keep(self, block: Block) -> None:
        if block.size > self._queue.most_spare_bytes:
            return
        if self._spare_bytes + block.size > self._queue.most_spare_bytes:
            self._clear()  # the sizes in use have changed
        self._spare_bytes += block.size
        heapq.heappush(self._spares[block.size], (block.address, block.memory))

    def _clear(self) -> None:
        self._spares, self._spare_bytes = defaultdict(list), 0
