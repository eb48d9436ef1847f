"""Readers that are made of others: for several coordinates, and for bags with their weights."""

import numba
import numpy as np
from numba import types

from numbakit.backends.cpu.grids import point_at, steps_of
from numbakit.backends.cpu.lookup.jobs import BLOCK, CALL_WORDS, ROOM, Call, Reader, array_of
from numbakit.compiler.frame import numba_type
from numbakit.compiler.jit import helper, routine
from numbakit.compiler.pointer import Ints, address_of, found_at, stack
from numbakit.compiler.vector import load, store
from numbakit.indexmath import ALL_GOOD, NOWHERE, bag_at

_CALL = numba_type(Call)


@helper
def _read(call: Call, n: int, first: int, count: int, table_at: Ints, rows_at: Ints) -> int:
    """Have source n read the array that is n places after the indices."""
    words = stack(types.int64, CALL_WORDS)
    words[0], words[CALL_WORDS - 1] = call.job.sources.jobs[n], array_of(call, n)
    own = found_at(_CALL, address_of(words))
    return own.job.reader(own, first, count, table_at, rows_at)


@routine
def coordinate_reader() -> Reader:
    """A row's offset is the sum of those of its coordinates, each checked on its own axis."""

    def read(call: Call, first: int, count: int, table_at: Ints, rows_at: Ints) -> int:
        more, coordinates, least = stack(types.int64, BLOCK), call.job.sources.number, ALL_GOOD
        for k in range(coordinates):
            status = _read(call, k, first, count, more if k else table_at, rows_at)
            if status != ALL_GOOD and status * coordinates + k < least:
                least = status * coordinates + k
            for n in range(count if k else 0):
                offset = table_at[n] + more[n]
                is_missing = (table_at[n] < NOWHERE // 2) | (more[n] < NOWHERE // 2)
                table_at[n] = NOWHERE if is_missing else offset
        return least

    return read


@routine
def bag_reader() -> Reader:
    """Each lookup pairs with the row of its bag."""

    def read(call: Call, first: int, count: int, table_at: Ints, rows_at: Ints) -> int:
        job, bounds = call.job, call.bounds
        status = _read(call, 0, first, count, table_at, rows_at)  # which leaves `rows_at` zeros
        if status != ALL_GOOD:
            return status
        if job.sources.number > 1:
            _read(call, 1, first, count, table_at, rows_at + ROOM)
        # Steps and then their running sum, since a loop for each bag would be mispredicted.
        bag = bag_at(bounds, job.bags.number, first)
        offset, bag = bag * job.bags.row_bytes, bag + 1
        while bag < job.bags.number and bounds[bag] < first + count:
            rows_at[bounds[bag] - first] += job.bags.row_bytes
            bag += 1
        for n in range(count):
            offset += rows_at[n]
            rows_at[n] = offset
        return ALL_GOOD

    return read


@routine
def weight_reader(dtype: np.dtype, given: np.dtype) -> Reader:
    """Puts each weight, as `dtype`, at the start of a word."""
    lane, kind = numba.from_dtype(dtype), numba.from_dtype(given.newbyteorder("="))
    kind = types.uint8 if kind == types.boolean else kind

    def read(call: Call, first: int, count: int, unused: Ints, weights: Ints) -> int:
        grid, n = call.job.lookups, 0
        step = steps_of(grid)[2]
        while n < count:
            run, _, _, at = point_at(grid, first + n)
            run = run if run < count - n else count - n
            for i in range(run):
                store(weights + (n + i), lane(load(kind, call.indices + (at + i * step))))
            n += run
        return ALL_GOOD

    return read
