"""Arrays that start on a cache line, so that no vector straddles two and no two threads share one."""

import math
from typing import Any

import numpy as np
from numba import types

from numbakit.cpu.jit import entry_point, once
from numbakit.cpu.llvm.frame import Frame
from numbakit.cpu.llvm.pointer import CACHE_LINE
from numbakit.indexmath import ceil_div


def aligned_empty(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    memory = np.empty(math.prod(shape) * dtype.itemsize + CACHE_LINE, np.uint8)
    return np.ndarray(shape, dtype, memory, _distance_to_line()((memory,)))


@once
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
