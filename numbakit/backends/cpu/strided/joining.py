"""Joining many contiguous arrays end to end.

That needs no plan. Python would take longer to look at a short part than to copy it, so compiled
code reads the arrays' own headers.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numba import types

from numbakit.backends.cpu import threads
from numbakit.compiler.building import compiled_once
from numbakit.compiler.frame import numba_type
from numbakit.compiler.jit import entry_point, routine
from numbakit.compiler.pointer import Bytes, Ints, copy_items, found_at, pointer_to
from numbakit.core.marks import python_only
from numbakit.indexmath import ALL_GOOD, bag_at, share

MANY_PARTS = 16  # fewer do not repay compiling this
_BYTE_NS, _MOST_BYTES = 0.04, 1 << 61
_TYPE_OFFSET, _ITEMS_OFFSET = object.__basicsize__ - 8, tuple.__basicsize__
_C_CONTIGUOUS = 1


class _Header(NamedTuple):
    """A Python object's type, and then NumPy's `PyArrayObject_fields`."""

    kind: int
    data: int
    rank: int  # a C int, as are the flags
    shape: Ints
    strides: Ints
    base: int
    dtype: int
    flags: int


class _Measuring(NamedTuple):
    parts: int  # the address of a tuple
    number: int
    itemsize: int
    table: Ints  # gets where each part begins in the result and the last ends, then their data


class _Call(NamedTuple):
    result: Bytes
    size: int
    number: int
    table: Ints


@compiled_once
def _measurer() -> Any:
    header = numba_type(_Header)

    def measure(job: Any) -> int:
        """Gives the result's bytes, or 0 unless every part is like the first. It holds the GIL."""
        parts, total = pointer_to(types.int64, job.parts + _ITEMS_OFFSET), 0
        first = found_at(header, parts[0] + _TYPE_OFFSET)
        for n in range(job.number):
            own = found_at(header, parts[n] + _TYPE_OFFSET)
            if own.kind != first.kind or total > _MOST_BYTES:
                return 0
            rank, size = types.int32(own.rank), job.itemsize
            is_alike = own.dtype == first.dtype and rank == types.int32(first.rank)
            if not (is_alike and own.flags & _C_CONTIGUOUS):
                return 0
            for axis in range(rank):
                if axis and own.shape[axis] != first.shape[axis]:
                    return 0
                size *= own.shape[axis]
            job.table[n], job.table[job.number + 1 + n] = total, own.data
            total += size
        job.table[job.number] = total
        return total

    return entry_point(measure, types.int64(numba_type(_Measuring)))


@routine
def part_joiner() -> threads.KernelRoutine:
    def join(call: _Call, part: int, parts: int) -> int:
        (at, last), starts = share(call.size, 1, part, parts), call.table
        n = bag_at(starts, call.number, at)
        while at < last:
            end = starts[n + 1] if starts[n + 1] < last else last
            source = pointer_to(types.uint8, starts[call.number + 1 + n] + at - starts[n])
            copy_items(call.result + at, source, end - at)
            at, n = end, n + 1
        return ALL_GOOD

    return join


@python_only
def end_to_end(arrays: Sequence[Any], axis: Any) -> np.ndarray | None:
    """None unless they are many C-contiguous arrays of one plain dtype, to join on axis 0."""
    parts = tuple(arrays)  # which no other thread can change
    if len(parts) < MANY_PARTS or type(parts[0]) is not np.ndarray or type(axis) is not int:
        return None
    shape, dtype = parts[0].shape, parts[0].dtype
    if not (shape and axis in (0, -len(shape)) and dtype.isbuiltin == 1 and dtype.kind in "biufc"):
        return None
    table = np.empty(2 * len(parts) + 1, np.int64)
    if not (size := _measurer()(_Measuring(id(parts), len(parts), dtype.itemsize, table))):
        return None
    result = np.empty((size // (dtype.itemsize * math.prod(shape[1:])), *shape[1:]), dtype)
    call = _Call(result, result.nbytes, len(parts), table)
    threads.run(part_joiner(), call, threads.most_workers(size * _BYTE_NS))
    return result
