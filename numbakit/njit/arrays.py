"""What NumPy and Python do for the operations, done for `View`s and a call's lists."""

import math
from typing import Any

import numpy as np
from numba import types

from numbakit.backends import copying, cpu
from numbakit.backends.cpu import memory
from numbakit.backends.interface import Backend
from numbakit.compiler import unboxing
from numbakit.compiler.arena import new_block
from numbakit.compiler.lists import as_list
from numbakit.compiler.pointer import pointer_to, zero_items
from numbakit.compiler.procedures import run_on, stand_in
from numbakit.compiler.views import DType, View, kept_in_arena
from numbakit.core import dtypes, host
from numbakit.core.marks import procedure
from numbakit.core.scalars import Shape
from numbakit.ops import arguments
from numbakit.plans import axes, parts
from numbakit.plans.axes import Axis
from numbakit.plans.strided import own_axes

_INTEGER, _FLOAT = ord("i"), ord("f")

run_on(cpu, [name for name in vars(Backend) if not name.startswith("_")])
stand_in(tuple)(as_list)
stand_in(unboxing.kept)(kept_in_arena)


@stand_in(list)
def _copy_of_list(values: Any) -> Any:
    return values[:]


@stand_in(sorted)
def _sorted(values: Any, reverse: bool = False) -> Any:
    ordered = values[:]
    for n in range(1, len(ordered)):
        own, at = ordered[n], n
        while at and (ordered[at - 1] < own if reverse else own < ordered[at - 1]):
            ordered[at] = ordered[at - 1]
            at -= 1
        ordered[at] = own
    return ordered


@stand_in(math.prod)
def _product(values: Any) -> int:
    product = 1
    for value in values:
        product *= value
    return product


@stand_in(axes.all_offsets)
@procedure
def _all_offsets(walked: list[Axis], array: int) -> int:
    offsets = [0]
    for axis in walked:
        offsets = [start + n * axis[array] for start in offsets for n in range(axis[0])]
    return unboxing.kept(offsets)


@stand_in(parts.common_dtype)
def _only_dtype(dtypes: list[DType]) -> DType:
    return dtypes[0]


# Making arrays


@stand_in(np.empty)
@stand_in(memory.aligned_empty)
def _empty(shape: Any, dtype: DType) -> View:
    return _allocate(tuple(shape), dtype)


@procedure
def _allocate(shape: Shape, dtype: DType) -> View:
    address, owner = new_block(axes.check_addressable(shape, dtype.itemsize))
    strides = axes.c_strides(shape, dtype.itemsize)
    return View(address, shape, strides, dtype, dtype.itemsize, owner)


@stand_in(np.zeros)
def _zeros(shape: Any, dtype: DType) -> View:
    array = _empty(shape, dtype)
    zero_bytes(array.address, math.prod(array.shape) * array.itemsize)
    return array


@stand_in(memory.aligned_bytes)
def _bytes(count: int) -> View:
    return _empty((count,), DType(0, 1))


@stand_in(dtypes.int64)
def _int64() -> DType:
    return DType(_INTEGER, 8)


@stand_in(dtypes.float64)
def _float64() -> DType:
    return DType(_FLOAT, 8)


@stand_in(host.one_integer)
def _one_integer(value: int) -> View:
    one = _empty((1,), _int64())
    pointer_to(types.int64, one.address)[0] = value
    return one


def zero_bytes(address: int, count: int) -> None:
    zero_items(pointer_to(types.uint8, address), count)


@stand_in(host.set_to_zero)
@procedure
def _set_to_zero(array: View) -> None:
    if _is_c_contiguous(array):
        zero_bytes(array.address, math.prod(array.shape) * array.itemsize)
    else:
        _copy_to(array, _zeros((1,), array.dtype))


@stand_in(np.copyto)
def _copy_to(target: View, source: View, backend: Any = None) -> None:
    copying.copy_rarely(backend, target, source)


@stand_in(arguments.as_cast)
def _as_apart(backend: Any, value: View, name: str, target: View) -> View:
    return copying.apart_from(backend, target, value)


# Views


@stand_in(np.asarray)
@stand_in(dtypes.computing_dtype)
def _itself(array: View) -> View:
    return array


def viewed(array: View, offset: int, shape: Any, strides: Any) -> View:
    return View(array.address + offset, shape, strides, array.dtype, array.itemsize, array.owner)


@stand_in(copying.as_broadcast)
def _broadcast(values: View, name: str, shape: Shape) -> View:
    strides = axes.broadcast_strides(values.shape, values.strides, shape, name)
    return viewed(values, 0, shape, strides)


@stand_in(host.transposed)
@procedure
def _transposed(matrix: View) -> View:
    shape, strides = matrix.shape, matrix.strides
    return viewed(matrix, 0, [shape[1], shape[0]], [strides[1], strides[0]])


@stand_in(host.cut)
def _cut(array: View, axis: int, start: int, size: int) -> View:
    shape = parts.resized(array.shape, axis, size)
    return viewed(array, start * array.strides[axis], shape, array.strides)


@stand_in(host.coordinate)
def _coordinate(array: View, number: int) -> View:
    return viewed(array, number * array.strides[-1], array.shape[:-1], array.strides[:-1])


@stand_in(host.as_column)
def _as_column(array: View) -> View:
    shape, strides = array.shape, array.strides
    return viewed(array, 0, shape[:1] + [1] + shape[1:], strides[:1] + [0] + strides[1:])


@stand_in(host.reshaped)
def _reshaped(contiguous: View, shape: Shape) -> View:
    return viewed(contiguous, 0, shape, axes.c_strides(shape, contiguous.itemsize))


@stand_in(host.integer_at)
def _integer_at(contiguous: View, position: int) -> int:
    return pointer_to(types.int64, contiguous.address)[position]


@stand_in(host.longest_step)
def _longest_step(contiguous: View) -> int:
    numbers, longest = pointer_to(types.int64, contiguous.address), 0
    for n in range(1, contiguous.shape[0]):
        longest = max(longest, numbers[n] - numbers[n - 1])
    return longest


def integers_in(array: View) -> list[int]:
    """A copy of int64s, which no other thread can change once they are checked."""
    walked = own_axes(array.shape, array.strides)
    offsets = pointer_to(types.int64, _all_offsets(walked, 1))
    return [
        pointer_to(types.int64, array.address + offsets[n])[0]
        for n in range(math.prod(array.shape))
    ]


# Layouts


@stand_in(host.is_aligned)
def _is_aligned(array: View) -> bool:
    return not array.address & (array.itemsize - 1)


@stand_in(host.is_c_contiguous)
@procedure
def _is_c_contiguous(array: View) -> bool:
    strides = axes.c_strides(array.shape, array.itemsize)
    for axis, size in enumerate(array.shape):
        if size > 1 and array.strides[axis] != strides[axis]:
            return math.prod(array.shape) == 0
    return True


@stand_in(host.as_writable)
@procedure
def _as_writable(value: View, name: str) -> View:
    if math.prod(value.shape) and not host.nests(value.shape, value.strides, value.itemsize):
        host.refuse_self_overlap(value, name)
    return value


@procedure
def _extent(array: View, period: int) -> tuple[int, int]:
    """The least address and the bytes from there, along axes whose strides are below `period`."""
    start, span = array.address, array.itemsize
    for axis, size in enumerate(array.shape):
        if size == 0:
            return start, 0
        if abs(array.strides[axis]) < period:
            reach = (size - 1) * array.strides[axis]
            start, span = start + min(reach, 0), span + abs(reach)
    return start, span


@procedure
def _period(array: View, least: int) -> int:
    """The greatest common divisor of the strides that are at least `least`, or 0."""
    period = 0
    for axis, size in enumerate(array.shape):
        if size > 1 and abs(array.strides[axis]) >= least:
            period = math.gcd(period, array.strides[axis])
    return period


@stand_in(host.may_overlap)
@procedure
def _may_overlap(a: View, b: View) -> bool:
    (a_start, a_span), (b_start, b_span) = _extent(a, 2**63 - 1), _extent(b, 2**63 - 1)
    if not (a_span and b_span and a_start < b_start + b_span and b_start < a_start + a_span):
        return False
    # Columns of one matrix interleave: each keeps to its own part of a period that they share.
    for stride in a.strides:
        period = math.gcd(_period(a, abs(stride)), _period(b, abs(stride)))
        (a_start, a_span), (b_start, b_span) = _extent(a, abs(stride)), _extent(b, abs(stride))
        if period and a_span <= (b_start - a_start) % period <= period - b_span:
            return False
    return True
