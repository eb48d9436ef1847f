"""Working memory. It starts on a cache line, so that no vector straddles two."""

import contextlib
import math
from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np
from numba import types

from numbakit.cpu.building import compiled_once
from numbakit.cpu.jit import entry_point
from numbakit.cpu.llvm.frame import Frame
from numbakit.cpu.llvm.pointer import CACHE_LINE
from numbakit.indexmath import ceil_div

Allocate = Callable[[tuple[int, ...], np.dtype], np.ndarray]

_RECYCLED_BYTES = range(128 << 10, 64 << 20)  # malloc itself reuses less; more is too much to hoard
_SPARE_BLOCKS = 8


def aligned_empty(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    return _aligned(
        shape, dtype, np.empty(math.prod(shape) * dtype.itemsize + CACHE_LINE, np.uint8)
    )


def aligned_zeros(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    return _aligned(
        shape, dtype, np.zeros(math.prod(shape) * dtype.itemsize + CACHE_LINE, np.uint8)
    )


def _aligned(shape: tuple[int, ...], dtype: np.dtype, block: np.ndarray) -> np.ndarray:
    return np.ndarray(shape, dtype, block, _distance_to_line()((block,)))


def no_spares(directions: int) -> deque[np.ndarray]:
    return deque(maxlen=_SPARE_BLOCKS * directions)


class Arena:
    """Lends arrays until it dies, then leaves their memory in `spares` for the next arena.

    A training step asks for the same sizes as the last one, and faulting in fresh pages would take
    a tenth of its time. Threads may share `spares`: a deque's pops and appends are atomic.
    """

    def __init__(self, spares: deque[np.ndarray]) -> None:
        self.spares = spares
        self._lent: list[np.ndarray] = []

    def allocate(self, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        size = math.prod(shape) * dtype.itemsize + CACHE_LINE
        if size not in _RECYCLED_BYTES:
            return aligned_empty(shape, dtype)
        block = self._spare(size)
        self._lent.append(block)
        return _aligned(shape, dtype, block)

    def _spare(self, size: int) -> np.ndarray:
        with contextlib.suppress(IndexError):
            for _ in range(len(self.spares)):
                block = self.spares.popleft()
                if size <= len(block) < 2 * size:
                    return block
                self.spares.append(block)
        return np.empty(size, np.uint8)

    def __del__(self) -> None:
        self.spares.extend(self._lent)


@compiled_once
def _distance_to_line() -> Any:
    def distance_to_line(array: Any) -> int:  # `array.ctypes.data` takes ten times as long
        return -array.address % CACHE_LINE

    return entry_point(distance_to_line, types.int64(Frame("array", {"address": types.int64})))


def padded_row(count: int, dtype: np.dtype) -> int:
    """A row stride of an odd number of cache lines, with at least one to spare.

    Rows a power of two apart would compete for the same few sets of the cache.
    """
    line = CACHE_LINE // dtype.itemsize
    return ((ceil_div(count, line) + 1) | 1) * line
