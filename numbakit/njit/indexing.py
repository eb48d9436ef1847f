"""Keys in compiled code. Numba's own indexing checks no bounds."""

import sys

from numba import types

from numbakit.compiler.procedures import stand_in
from numbakit.compiler.subscripts import ELLIPSIS, NEW_AXIS, POSITION, SLICE, KeyMaker, entries_of
from numbakit.compiler.values import Value
from numbakit.compiler.views import View
from numbakit.core.errors import BadIndexError, BadValueError
from numbakit.core.marks import procedure
from numbakit.core.scalars import Shape
from numbakit.indexmath import NO_ROW, RAISE, resolve_index
from numbakit.njit.arrays import viewed
from numbakit.njit.checks import MOST_AXES, described, plain
from numbakit.ops import keys
from numbakit.plans.strided import Range

KEY_MAKER = KeyMaker("np.s_")
_ENTRIES = types.Integer, types.SliceType, types.NoneType, types.EllipsisType

Entry = tuple[int, int, int, int]


def as_key(key: Value, rank: int) -> tuple[Value, int]:
    """With the rank of what it selects from an array of this rank."""
    key = plain(key)
    entries = list(key.kind) if isinstance(key.kind, types.BaseTuple) else [key.kind]
    for entry in entries:
        if not isinstance(entry, _ENTRIES):
            raise keys.not_basic(described(entry), "bool" in described(entry))
    positions = sum(isinstance(entry, types.Integer) for entry in entries)
    new_axes, ellipses = entries.count(types.none), entries.count(types.ellipsis)
    if ellipses > 1:
        raise IndexError("key may hold only a single ellipsis")
    if (used := len(entries) - new_axes - ellipses) > rank:
        raise IndexError(f"key has too many indices: {used} for an array of rank {rank}")
    if (selected := rank - positions + new_axes) > MOST_AXES:
        raise IndexError(f"key selects {selected} axes, but an array may have only {MOST_AXES}")
    return key.through(entries_of), selected


def _clamped(bound: int, size: int, step: int) -> int:
    """An end of a slice, as `slice.indices` gives it."""
    backwards = int(step < 0)
    return min(max(bound + size if bound < 0 else bound, -backwards), size - backwards)


def _spelled_out(key: list[Entry], rank: int) -> list[Entry]:
    """With whole slices in place of the ellipsis."""
    at, skipped = 0, rank
    for n, entry in enumerate(key):
        at = n if entry[0] == ELLIPSIS else at
        skipped -= entry[0] == POSITION or entry[0] == SLICE
    return key[:at] + [(SLICE, 0, sys.maxsize, 1) for _ in range(skipped)] + key[at + 1 :]


def _chosen(entry: Entry, shape: Shape, axis: int) -> Range:
    (kind, start, stop, step), size = entry, shape[axis]
    if kind == POSITION:
        first = resolve_index(start, size, RAISE)
        if first == NO_ROW:
            message = "key on shape {}: index {} is out of bounds for axis {} with size {}"
            raise BadIndexError(message, tuple(shape), start, axis, size)
        return Range(first, 1, 1)
    if step == 0:
        raise BadValueError("key on shape {}: slice step cannot be zero", tuple(shape))
    first = _clamped(start, size, step)
    reach = _clamped(stop, size, step) - first + (1 if step < 0 else -1)
    count = max((reach if step == 1 else reach // step) + 1, 0)
    return Range(first, count, step if count > 1 else 1)


@stand_in(keys.selected_ranges)
def _selected_ranges(key: list[Entry], shape: Shape) -> list[Range]:
    entries = [entry for entry in _spelled_out(key, len(shape)) if entry[0] != NEW_AXIS]
    return [_chosen(entries[axis], shape, axis) for axis in range(len(shape))]


@stand_in(keys.select)
@procedure
def _select(array: View, key: list[Entry]) -> View:
    shape, strides, offset, axis = array.shape[:0], array.strides[:0], 0, 0
    for entry in _spelled_out(key, len(array.shape)):
        if entry[0] == NEW_AXIS:
            shape.append(1)
            strides.append(0)
            continue
        chosen, stride = _chosen(entry, array.shape, axis), array.strides[axis]
        offset, axis = offset + chosen.first * stride, axis + 1
        if entry[0] == SLICE:
            shape.append(chosen.size)
            strides.append(chosen.step * stride)
    return viewed(array, offset, shape, strides)
