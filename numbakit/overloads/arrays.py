"""What procedures share: results, temporaries, and whether two arrays overlap."""

import math

from numba import types

from numbakit.cpu.llvm.pointer import copy_items, pointer_to, zero_items
from numbakit.cpu.llvm.views import Out, Scratch, View, allocate_result, borrow
from numbakit.errors import BadValueError
from numbakit.ops.axes import check_addressable, normalize_axis
from numbakit.overloads.procedures import procedure

procedure(check_addressable)
procedure(normalize_axis)


@procedure
def is_same(these: list[int], those: list[int]) -> bool:
    n = 0
    while n < len(these) and n < len(those) and these[n] == those[n]:
        n += 1
    return n == len(these) == len(those)


@procedure
def check_shape(shape: list[int]) -> None:
    for size in shape:
        if size < 0:
            raise BadValueError("shape = {} has a negative size", tuple(shape))


@procedure
def is_c_contiguous(array: View) -> bool:
    axis, stride = len(array.shape), array.itemsize
    while axis:
        axis -= 1
        if array.shape[axis] > 1 and array.strides[axis] != stride:
            return False
        stride *= array.shape[axis]
    return True


@procedure
def nests(array: View) -> bool:
    """Whether each axis steps past all the finer ones, as in any view made by slicing."""
    shape, strides = array.shape, array.strides
    if math.prod(shape) == 0:
        return True
    for axis, size in enumerate(shape):
        span, stride = array.itemsize, abs(strides[axis])
        for other, length in enumerate(shape):
            if other != axis and abs(strides[other]) <= stride:
                span += abs(strides[other]) * (length - 1)
        if size > 1 and stride < span:
            return False
    return True


def check_writable(array: View, name: str) -> None:
    if not nests(array):
        message = "{} overlaps itself: shape {} with strides {}"
        raise BadValueError(message, name, tuple(array.shape), tuple(array.strides))


@procedure
def _lay_out(shape: list[int], array: View) -> int:
    """Fill in the lists of a C-contiguous array, which have the right length. Returns its bytes."""
    size = check_addressable(shape, array.itemsize)
    axis, stride = len(shape), array.itemsize
    while axis:
        axis -= 1
        array.shape[axis], array.strides[axis] = shape[axis], stride
        stride *= shape[axis]
    return size


@procedure
def as_result(shape: list[int], out: Out) -> View:
    array = out.array
    if not out.is_given:
        data = allocate_result(out.owner, _lay_out(shape, array))
        return View(data, array.shape, array.strides, array.itemsize)
    check_writable(array, "out")
    if not is_same(array.shape, shape):
        message = "out has shape {}, but the result has shape {}"
        raise BadValueError(message, tuple(array.shape), tuple(shape))
    return array


def empty_like(scratch: Scratch, array: View) -> View:
    blank = View(0, array.shape, list(array.shape), array.itemsize)
    data = borrow(scratch, _lay_out(array.shape, blank))
    return View(data, blank.shape, blank.strides, blank.itemsize)


def copy_bytes(target: int, source: int, count: int) -> None:
    copy_items(pointer_to(types.uint8, target), pointer_to(types.uint8, source), count)


def zero_bytes(address: int, count: int) -> None:
    zero_items(pointer_to(types.uint8, address), count)


@procedure
def _extent(array: View, period: int) -> tuple[int, int]:
    """The least address and the bytes from there, along axes whose strides are below `period`."""
    start, span = array.data, array.itemsize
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


@procedure
def may_overlap(a: View, b: View) -> bool:
    """False only if the arrays share no memory."""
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
