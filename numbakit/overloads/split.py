"""Split and concat in compiled code."""

import math
import sys
from typing import Any

import numba
import numpy as np
from numba import types
from numba.cpython.unsafe.tuple import tuple_setitem

from numbakit.cpu.llvm.lists import list_at
from numbakit.cpu.llvm.pointer import pointer_to
from numbakit.cpu.llvm.views import Out, Scratch, View, Views, cut
from numbakit.errors import BadValueError
from numbakit.ops import parts as checks
from numbakit.ops.axes import normalize_axis
from numbakit.ops.slicing import strided_slice
from numbakit.overloads import arguments
from numbakit.overloads.arguments import as_array, as_int, dtype_of, is_given, rank_of
from numbakit.overloads.arrays import as_result, empty_like, may_overlap
from numbakit.overloads.copies import copy_plainly
from numbakit.overloads.procedures import compiled, procedure
from numbakit.overloads.routes import copy
from numbakit.overloads.values import Value, call, constant, new_array, packed

__all__ = ["concat", "split"]

_BLOCK_BYTES = 128 << 10  # of the whole, that stay in the cache while each part takes its turn
_VISIT_BYTES = 2048  # the least that repays turning to a part
_LONGEST_TUPLE = 1000  # that Numba takes


def split(x: Value, num: Value, axis: Value, sizes: Value, copy: Value) -> Value:
    whole, axis = as_array(x), as_int(axis)
    if is_given(num) == is_given(sizes):
        raise TypeError("give either num or sizes")
    if rank_of(whole) == 0:
        normalize_axis(getattr(axis.kind, "literal_value", 0), 0)
    whole, (cuts, count) = _as_ndarray(whole), _cuts(whole, num, axis, sizes)
    if getattr(copy.kind, "literal_value", None) is True:
        parts = whole.through(_copies, cuts, axis)
    else:
        flag = arguments.as_flag(copy) if is_given(copy) else constant(True)
        parts = whole.through(_views, cuts, axis, flag, constant(not is_given(copy)))
    return parts.first(count) if 0 < count <= _LONGEST_TUPLE else parts


def _as_ndarray(array: Value) -> Value:
    return array if isinstance(array.kind, types.Array) else array.through(arguments.to_array)


def _cuts(whole: Value, num: Value, axis: Value, sizes: Value) -> tuple[Value, int]:
    """An array of the parts' checked sizes, and their number if that is a constant, or else 0."""
    checked = new_array(types.int64, 1)
    if is_given(num):
        if isinstance(num.kind, types.IterableType | types.BaseTuple):
            kind = arguments.described(num.kind)
            raise TypeError(f"num must be an integer, not {kind}; for unequal parts, pass sizes=")
        cuts = call(_equal_sizes, whole, as_int(num), axis, checked)
        return cuts, getattr(num.kind, "literal_value", 0)
    given = as_array(sizes)
    if dtype_of(given).kind not in "iu" or rank_of(given) > 1:
        raise TypeError(f"sizes must be a sequence of integers, not {given.kind}")
    cuts = call(_given_sizes, whole, arguments.as_cast(given, types.int64), axis, checked)
    return cuts, len(sizes.kind) if isinstance(sizes.kind, types.BaseTuple) else 0


@procedure
def _equal_sizes(whole: View, num: int, axis: int, out: Out) -> None:
    size = checks.equal_size(whole.shape[normalize_axis(axis, len(whole.shape))], num)
    sizes = pointer_to(types.int64, as_result([num], out).data)
    for n in range(num):
        sizes[n] = size


@procedure
def _given_sizes(whole: View, given: View, axis: int, out: Out) -> None:
    count, step = (given.shape[0], given.strides[0]) if len(given.shape) else (1, 0)
    sizes = list_at(pointer_to(types.int64, as_result([count], out).data), count)
    for n in range(count):  # checked once they are ours, and no other thread can change them
        sizes[n] = pointer_to(types.int64, given.data + n * step)[0]
    rest = checks.size_left(whole.shape[normalize_axis(axis, len(whole.shape))], sizes)
    for n in range(count):
        sizes[n] = rest if sizes[n] == -1 else sizes[n]


def _copies(whole: np.ndarray, sizes: np.ndarray, axis: int) -> list[np.ndarray]:
    axis %= whole.ndim
    parts = [np.empty(tuple_setitem(whole.shape, axis, size), whole.dtype) for size in sizes]
    _call_move_parts(whole, parts, axis, False)
    return parts


def _views(
    whole: np.ndarray, sizes: np.ndarray, axis: int, copy: bool, may_share: bool
) -> list[np.ndarray]:
    """With `copy` and `may_share`, only the parts that are not contiguous are copied."""
    axis %= whole.ndim
    parts, start = [], 0
    for size in sizes:
        view = cut(whole, axis, start, size)
        is_kept = not copy or (may_share and view.flags.c_contiguous)
        # Cutting a copy changes only its type, to that of the views.
        parts.append(view if is_kept else cut(strided_slice(view, ...), axis, 0, size))
        start += size
    return parts


def concat(arrays: Value, axis: Value, out: Value) -> Value:
    parts, axis = _as_parts(arguments.plain(arrays)), as_int(axis)
    first = parts.kind[0] if isinstance(parts.kind, types.BaseTuple) else _member(parts.kind)
    return call(_concat, parts, axis, arguments.as_out(out, first.dtype, first.ndim))


def _member(kind: Any) -> Any:
    return kind.iterator_type.yield_type if isinstance(kind, types.IterableType) else None


def _as_parts(arrays: Value) -> Value:
    """Arrays of one rank and dtype."""
    if not isinstance(arrays.kind, types.BaseTuple):
        member, sequences = _member(arrays.kind), (types.List, types.ListType, types.Array)
        if not (isinstance(arrays.kind, sequences) and isinstance(member, types.Array)):
            raise TypeError(f"arrays must be a sequence of arrays, not {arrays.kind}")
        arguments.checked_rank(member.ndim, "each of arrays")
        return arrays
    checks.check_any(len(arrays.kind))
    members = (arrays.member(n, f"arrays[{n}]", kind) for n, kind in enumerate(arrays.kind))
    parts = [_as_ndarray(as_array(member)) for member in members]
    for part in parts:
        if rank_of(part) != rank_of(parts[0]):
            raise ValueError(
                f"{part.name} has rank {rank_of(part)}, but arrays[0] has rank {rank_of(parts[0])}"
            )
    dtypes = list(dict.fromkeys(map(dtype_of, parts)))
    if len(dtypes) > 1:
        common = checks.common_dtype(dtypes)
        parts = [arguments.as_cast(part, numba.from_dtype(common)) for part in parts]
    return packed(arrays.name, parts)


def _part(parts: Views, number: int) -> View:
    row, rank = parts.rows + number * (1 + 2 * parts.rank), parts.rank
    return View(row[0], list_at(row + 1, rank), list_at(row + (1 + rank), rank), parts.itemsize)


@procedure
def _concat(scratch: Scratch, parts: Views, axis: int, out: Out) -> None:
    checks.check_any(parts.length)
    first, axis, size = _part(parts, 0).shape, normalize_axis(axis, parts.rank), 0
    for n in range(parts.length):
        part = _part(parts, n).shape
        checks.check_part(n, part, first, axis)
        if part[axis] > sys.maxsize - size:
            raise BadValueError("arrays are together too large to address")
        size += part[axis]
    shape = list(first)
    shape[axis] = size
    result, is_direct = as_result(shape, out), True
    for n in range(parts.length if out.is_given else 0):
        is_direct = is_direct and not may_overlap(result, _part(parts, n))
    if is_direct:
        _move_parts(result, parts, axis, True)
    else:
        joined = empty_like(scratch, result)
        _move_parts(joined, parts, axis, True)
        copy_plainly(result, joined)


@procedure
def _move_parts(whole: View, parts: Views, axis: int, joins: bool) -> None:
    """Parts that interleave in the whole take turns, a block of its first axis at a time."""
    if math.prod(whole.shape) == 0:
        return
    rows = block = 1
    if axis:
        rows, wanted = whole.shape[0], max(_BLOCK_BYTES, parts.length * _VISIT_BYTES)
        block = wanted // max(abs(whole.strides[0]), 1) + 1
    shape = list(whole.shape)
    for row in range(0, rows, block):
        at = whole.data + row * whole.strides[0]
        if axis:
            shape[0] = min(block, rows - row)
        for n in range(parts.length):
            part = _part(parts, n)
            shape[axis] = part.shape[axis]
            inside = View(at, shape, whole.strides, whole.itemsize)
            alone = View(part.data + row * part.strides[0], shape, part.strides, part.itemsize)
            copy(inside if joins else alone, alone if joins else inside)
            at += shape[axis] * whole.strides[axis]


_call_move_parts = compiled(_move_parts).caller()
