"""A stream of one GPU, with the memory and the cuBLAS handle tied to it."""

import contextlib
import functools
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from numbakit.backends.cuda import cublas
from numbakit.backends.cuda.finalizing import when_gone
from numbakit.backends.cuda.kernels import BLOCK, CudaKernel
from numbakit.core.lazy import lazy

DEFAULT_STREAM = 0
_LEAST_BLOCK = 512
_BLOCKS_PER_PROCESSOR = 32  # several times what fits at once, so that the last wave is short
_STATIC_SHARED_BYTES = 8 * BLOCK  # at most, in a kernel that asks for more


class Card(NamedTuple):
    processors: int
    shared_bytes: int  # that a block may ask for
    most_blocks: int  # in a grid; kernels stride over any more work

    @classmethod
    def of(cls, processors: int, shared_bytes: int) -> "Card":
        usable = shared_bytes - _STATIC_SHARED_BYTES
        return cls(processors, usable, processors * _BLOCKS_PER_PROCESSOR)


class Queue(ABC):
    """`with queue:` makes the GPU's context current, for other libraries and for `allocate`."""

    title: str
    card: Card
    most_spare_bytes: float

    def __init__(self, number: int, stream: int) -> None:
        self.number, self.stream, self.pool = number, stream, Pool(self)

    @lazy
    def cublas(self) -> cublas.Handle:
        with self.setting_up():
            return cublas.Handle(self)

    def setting_up(self) -> contextlib.AbstractContextManager[Any]:
        """Like `with queue:`, for what takes effect at once, even while a graph is captured."""
        return self

    @abstractmethod
    def __enter__(self) -> None: ...

    @abstractmethod
    def __exit__(self, *error: object) -> None: ...

    @abstractmethod
    def finalize(self, owner: Any, release: Callable[[], object]) -> None:
        """Call `release` once `owner` is gone."""

    @abstractmethod
    def allocate(self, size: int) -> tuple[Any, int]:
        """What keeps the memory alive, and its address."""

    @abstractmethod
    def launch(
        self, kernel: CudaKernel, blocks: int, words: list[int], shared_bytes: int, meet: bool
    ) -> None:
        """Blocks that `meet` all run at once, so they may wait for each other."""

    @abstractmethod
    def fill(self, address: int, size: int, byte: int) -> None: ...

    @abstractmethod
    def upload(self, array: np.ndarray) -> "Block":
        """`array` is in ordinary memory, so it has been read when this returns."""

    @abstractmethod
    def download(self, array: np.ndarray, address: int) -> None:
        """Waits for the stream."""

    @abstractmethod
    def order(self, earlier: int, later: int) -> None:
        """Make the stream `later` wait for what the stream `earlier` has been given so far."""


class Block:
    """Memory that is in use for as long as this lives."""

    def __init__(self, address: int) -> None:
        self.address = address


class Pool:
    """Working memory for one stream, whose order makes it safe to reuse a block at once.

    There is no lock, which a collected block could meet held: a list's appends and pops are atomic.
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
            address = self._spares[size].pop()
            self._spare_bytes -= size
        except IndexError:
            memory, address = self._allocate(size)
            self._memory[address] = memory
        when_gone(block := Block(address), functools.partial(self._keep, size, address))
        return block

    def _allocate(self, size: int) -> tuple[Any, int]:
        with self._queue.setting_up():
            try:
                return self._queue.allocate(size)
            except MemoryError:
                self._free_spares()
                return self._queue.allocate(size)

    def _keep(self, size: int, address: int) -> None:
        if size > self._queue.most_spare_bytes:
            del self._memory[address]
            return
        if self._spare_bytes + size > self._queue.most_spare_bytes:
            self._free_spares()  # the sizes in use have changed
        self._spare_bytes += size
        self._spares[size].append(address)

    def _free_spares(self) -> None:
        self._spare_bytes = 0
        for addresses in list(self._spares.values()):
            with contextlib.suppress(IndexError):
                while True:
                    del self._memory[addresses.pop()]
