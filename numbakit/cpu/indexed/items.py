"""Lookups of single items in one pass, where the walker's offsets would cost more than the items.

Each routine takes lookups for as long as they are of the plainest kind, with contiguous indices in
[0, size), and returns how many it has taken. The rest are for the walker.
"""

from collections.abc import Callable
from typing import NamedTuple

import numba
import numpy as np
from numba import types

from numbakit.cpu.jit import routine
from numbakit.cpu.llvm.pointer import pointer_to
from numbakit.cpu.llvm.vector import Vector, load, store

_GROUP = 8  # lookups in one turn of a loop


class Each(NamedTuple):
    table: int
    rows: int
    indices: int


class Run(NamedTuple):
    """Evenly spaced lookups."""

    lookups: int
    size: int
    stride: int
    at: Each  # the first one's addresses
    steps: Each


@routine
def item_checker(index_dtype: np.dtype) -> Callable[..., int]:
    """It moves nothing, and takes all or none, with no branch so that it vectorises."""
    kind, itemsize = numba.from_dtype(index_dtype), index_dtype.itemsize

    def check(run: Run) -> int:
        outside, indices = 0, pointer_to(kind, run.at.indices)
        if run.steps.indices != itemsize:
            return 0
        for n in range(run.lookups):
            row = types.int64(indices[n])
            outside |= row | (run.size - 1 - row)
        return run.lookups if outside >= 0 else 0

    return check


@routine
def item_taker(
    dtype: np.dtype, lanes: int, index_dtype: np.dtype, adds: bool
) -> Callable[..., int]:
    """Copy items of so many lanes out of the table, or add them into it."""
    kind, item = numba.from_dtype(index_dtype), Vector(numba.from_dtype(dtype), lanes)
    size, index_size = lanes * dtype.itemsize, index_dtype.itemsize

    def take(run: Run) -> int:
        if run.steps.table or run.stride != size or run.steps.indices != index_size:
            return 0
        table, rows = pointer_to(types.uint8, run.at.table), pointer_to(types.uint8, run.at.rows)
        indices, whole = pointer_to(kind, run.at.indices), run.lookups & -_GROUP
        for n in range(0, whole, _GROUP):
            for k in range(_GROUP):
                row = types.int64(indices[n + k])
                if types.uint64(row) >= types.uint64(run.size):
                    return n + k
                found = table + row * size
                if adds:
                    store(found, load(item, found) + load(item, rows))
                else:
                    store(rows, load(item, found))
                rows += run.steps.rows
        return whole

    return take
