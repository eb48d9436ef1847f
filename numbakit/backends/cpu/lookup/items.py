"""Lookups of single items in one pass, where the walker's offsets would cost more than the items.

A taker goes on from lookup `first` for as long as the indices lie in [0, size), and says where it
has stopped. The rest are for the walker. The indices, and the table's items, are contiguous.
"""

import numba
import numpy as np
from numba import types

from numbakit.backends.cpu.grids import steps_of
from numbakit.backends.cpu.lookup.jobs import GROUP, Call, Taker
from numbakit.compiler.jit import routine
from numbakit.compiler.pointer import Bytes, pointer_to
from numbakit.compiler.vector import Vector, load, store


@routine
def item_checker(index_dtype: np.dtype) -> Taker:
    """It moves nothing, and takes all or none, with no branch so that it vectorises."""
    kind = numba.from_dtype(index_dtype)

    def check(call: Call, table: Bytes, first: int, last: int) -> int:
        outside, indices, size = 0, pointer_to(kind, call.indices), call.job.size
        for n in range(first, last):
            row = types.int64(indices[n])
            outside |= row | (size - 1 - row)
        return last if outside >= 0 else first

    return check


@routine
def item_taker(dtype: np.dtype, size: int, index_dtype: np.dtype, adds: bool) -> Taker:
    """Copy items of `size` bytes out of the table, or add them into it."""
    kind = numba.from_dtype(index_dtype)
    item = Vector(numba.from_dtype(dtype), size // dtype.itemsize)

    def take(call: Call, table: Bytes, first: int, last: int) -> int:
        step = steps_of(call.job.lookups)[1]
        indices = pointer_to(kind, call.indices)
        limit = call.job.size
        rows, stop = call.rows + first * step, first + ((last - first) & -GROUP)
        for n in range(first, stop, GROUP):
            for k in range(GROUP):
                row = types.int64(indices[n + k])
                if types.uint64(row) >= types.uint64(limit):
                    return n + k
                found = table + row * size
                if adds:
                    store(found, load(item, found) + load(item, rows))
                else:
                    store(rows, load(item, found))
                rows += step
        return stop

    return take
