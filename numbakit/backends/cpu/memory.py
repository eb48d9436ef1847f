"""Working memory. It starts on a cache line, so that no vector straddles two."""

import bisect
import contextlib
import ctypes
import functools
import math
import mmap
import operator
from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np
from numba import types

from numbakit.compiler.building import compiled_once
from numbakit.compiler.frame import Frame
from numbakit.compiler.jit import entry_point
from numbakit.compiler.pointer import CACHE_LINE
from numbakit.core.scalars import Shape
from numbakit.indexmath import ceil_div

# malloc itself reuses less than the first, and for a result less than the second.
_RECYCLED_BYTES, _RECYCLED_RESULT_BYTES = 128 << 10, 32 << 20
_HOARDED_BYTES = 64 << 20  # a larger spare block is the system's to take back, if it runs short
_MADV_FREE = getattr(mmap, "MADV_FREE", None)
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
        self._last_calls: list[Callable[[], object]] = []
        self._give_back = functools.partial(list, map(operator.call, self._last_calls))

    def allocate(self, shape: Shape, dtype: np.dtype) -> np.ndarray:
        size = math.prod(shape) * dtype.itemsize
        is_recycled = size >= _RECYCLED_BYTES and (size < _HOARDED_BYTES or _MADV_FREE)
        return aligned_empty(shape, dtype, self._lend if is_recycled else np.empty)

    def _lend(self, size: int, _: np.dtype) -> np.ndarray:
        block = self._spare(size)
        offers = [_offer_of(block)] if _MADV_FREE and len(block) >= _HOARDED_BYTES else []
        self._last_calls += *offers, functools.partial(self.spares.append, block)
        return block

    def _spare(self, size: int) -> np.ndarray:
        """The smallest that fits, since a larger one may be asked for next."""
        sizes = sorted(map(len, self.spares.copy()))  # an arena may die meanwhile
        best = [*sizes, math.inf][bisect.bisect_left(sizes, size)]
        with contextlib.suppress(IndexError):
            for _ in sizes if best < 2 * size else ():
                if len(block := self.spares.popleft()) == best:
                    return block
                self.spares.append(block)
        return np.empty(size, _BYTE)


def _offer_of(block: np.ndarray) -> Callable[[], object]:
    """After that call the system may take its pages, until they are next written."""
    start, stop = (block.ctypes.data + n for n in (mmap.PAGESIZE - 1, len(block)))
    start, stop = (n - n % mmap.PAGESIZE for n in (start, stop))
    pages = ctypes.c_void_p(start), ctypes.c_size_t(stop - start)
    return functools.partial(ctypes.CDLL(None).madvise, *pages, _MADV_FREE)


def recycled_result(spares: deque[np.ndarray], shape: Shape, dtype: np.dtype) -> np.ndarray:
    """An array for the user. A large one has an arena of its own, which dies with its views."""
    if math.prod(shape) * dtype.itemsize < _RECYCLED_RESULT_BYTES:
        return aligned_empty(shape, dtype)
    arena: Any = Arena(spares)
    arena.array = arena.allocate(shape, dtype)
    arena.__array_interface__ = arena.array.__array_interface__
    return np.asarray(arena)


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
