"""Working memory. It starts on a cache line, so that no vector straddles two."""

import contextlib
import functools
import math
import mmap
import operator
from collections import deque
from typing import Any

import numpy as np
from numba import types

from numbakit.compiler.building import compiled_once
from numbakit.compiler.frame import Frame
from numbakit.compiler.jit import entry_point
from numbakit.compiler.pointer import CACHE_LINE
from numbakit.core.scalars import Shape
from numbakit.indexmath import ceil_div

_RECYCLED_BYTES = range(128 << 10, 64 << 20)  # malloc itself reuses less; more is too much to hoard
_PAGE_COST, _MAPPING_BYTES = 4, 256 << 10  # over zeroing it; and what a mapping costs as much as
_BYTE = np.dtype(np.uint8)


def aligned_empty(shape: Shape, dtype: np.dtype, new: Any = np.empty) -> np.ndarray:
    block = new(math.prod(shape) * dtype.itemsize + CACHE_LINE, _BYTE)
    return np.ndarray(shape, dtype, block, _distance_to_line()((block,)))


def aligned_zeros(shape: Shape, dtype: np.dtype) -> np.ndarray:
    return aligned_empty(shape, dtype, np.zeros)


def sparse_zeros(shape: Shape, dtype: np.dtype, written_rows: int) -> np.ndarray:
    """If few rows will be written: fresh pages, which cost nothing until they are touched."""
    size, row = math.prod(shape) * dtype.itemsize, shape[-1] * dtype.itemsize
    if size < _PAGE_COST * (written_rows * (row + mmap.PAGESIZE) + _MAPPING_BYTES):
        return aligned_zeros(shape, dtype)
    return np.ndarray(shape, dtype, mmap.mmap(-1, size, access=mmap.ACCESS_COPY))


def aligned_bytes(count: int) -> np.ndarray:
    return aligned_empty((count,), _BYTE)


class Arena:
    """Lends arrays until it dies, then leaves their memory in `spares` for the next arena.

    A training step asks for the same sizes as the last one, and faulting in fresh pages would take
    a tenth of its time. Threads may share `spares`: a deque's pops and appends are atomic.
    """

    # It runs no Python, in which a Ctrl-C would be raised and then dropped.
    __del__ = property(operator.attrgetter("_give_back"))
    _give_back: Any = tuple  # does nothing, if `__init__` was interrupted

    def __init__(self, spares: deque[np.ndarray]) -> None:
        self.spares = spares
        self._lent: list[np.ndarray] = []
        self._give_back = functools.partial(spares.extend, self._lent)

    def allocate(self, shape: Shape, dtype: np.dtype) -> np.ndarray:
        is_recycled = math.prod(shape) * dtype.itemsize in _RECYCLED_BYTES
        return aligned_empty(shape, dtype, self._lend if is_recycled else np.empty)

    def _lend(self, size: int, _: np.dtype) -> np.ndarray:
        self._lent.append(block := self._spare(size))
        return block

    def _spare(self, size: int) -> np.ndarray:
        """The smallest that fits, since a larger one may be asked for next."""
        sizes = list(map(len, self.spares.copy()))  # an arena may die meanwhile
        best = min((each for each in sizes if size <= each < 2 * size), default=0)
        with contextlib.suppress(IndexError):
            for _ in sizes:
                if len(block := self.spares.popleft()) == best:
                    return block
                self.spares.append(block)
        return np.empty(size, _BYTE)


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
