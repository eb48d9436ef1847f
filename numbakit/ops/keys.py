"""Keys: NumPy's basic indices, and TensorFlow's way to spell them."""

import operator
from types import EllipsisType, NoneType
from typing import Any

from numbakit.core.host import Array
from numbakit.core.marks import by_type
from numbakit.core.scalars import Shape, as_int, as_ints
from numbakit.plans.strided import Range

Key = tuple[int | slice | EllipsisType | None, ...]

_BASIC = frozenset([int, slice, EllipsisType, NoneType])


class NotBasicError(TypeError, IndexError):
    """A key holds something of the wrong type. NumPy calls that an `IndexError`."""


@by_type
def as_key(value: Any) -> Key:
    """A tuple of basic indices, with an ellipsis so that it always selects an array."""
    key = tuple(value) if isinstance(value, tuple) else (value,)
    if not _BASIC.issuperset(map(type, key)):
        key = tuple(entry if type(entry) in _BASIC else _as_position(entry) for entry in key)
    return key if ... in key else (*key, ...)


def _as_position(entry: Any) -> int:
    if getattr(entry, "ndim", 0) == 0 and "bool" not in str(getattr(entry, "dtype", type(entry))):
        try:
            return operator.index(entry)
        except TypeError:
            pass
    first = entry
    while isinstance(first, list | tuple) and first:
        first = first[0]
    raise not_basic(repr(entry), "bool" in str(getattr(first, "dtype", type(first))))


def not_basic(entry: str, is_mask: bool) -> NotBasicError:
    advice = "for arrays of indices, use gather to read and NumPy's indexing to assign"
    if is_mask:
        advice = "for a boolean mask, use NumPy's indexing, or gather with np.flatnonzero(mask)"
    return NotBasicError(
        f"key holds {entry}, but takes only integers, slices, ... and None; {advice}"
    )


def select(array: Array, key: Key) -> Array:
    """The view `array[key]`."""
    try:
        return array[key]
    except (IndexError, TypeError, ValueError, OverflowError) as error:
        kind = IndexError if isinstance(error, OverflowError) else type(error)
        raise kind(f"key [{_spelled(key)}] on shape {array.shape}: {error}") from None


def _spelled(key: Key) -> str:
    def spell(entry: Any) -> str:
        if not isinstance(entry, slice):
            return "..." if entry is ... else repr(entry)
        bounds = entry.start, entry.stop, entry.step
        return ":".join("" if bound is None else repr(bound) for bound in bounds).removesuffix(":")

    return ", ".join(map(spell, key[:-1] if key[-1] is ... and key.count(...) == 1 else key))


def selected_ranges(key: Key, shape: Shape) -> list[Range]:
    """The positions that a valid key selects on each axis."""
    entries: list[Any] = [entry for entry in key if entry is not None]
    at = entries.index(...)
    entries[at : at + 1] = [slice(None)] * (len(shape) - len(entries) + 1)
    ranges = []
    for entry, size in zip(entries, shape, strict=True):
        chosen = range(size)[entry if isinstance(entry, slice) else slice(entry, entry + 1 or None)]
        ranges.append(Range(chosen.start, len(chosen), chosen.step))
    return ranges


def slice_key(
    begin: Any,
    end: Any,
    strides: Any = None,
    *,
    begin_mask: int = 0,
    end_mask: int = 0,
    ellipsis_mask: int = 0,
    new_axis_mask: int = 0,
    shrink_axis_mask: int = 0,
) -> Key:
    """Turn the arguments of TensorFlow's ``strided_slice`` into a key.

    >>> import numbakit as nk
    >>> nk.slice_key([1, 3], [2, 0], [1, -1], end_mask=0b10, shrink_axis_mask=0b01)
    (1, slice(3, None, -1))

    Parameters
    ----------
    begin, end, strides : sequences of int
        Of one length. Each position gives one entry of the key. The strides default to 1.
    ellipsis_mask, new_axis_mask, shrink_axis_mask : int
        Bit j makes entry j an ellipsis, None or the integer ``begin[j]``; the first that applies
        wins.
    begin_mask, end_mask : int
        Bit j leaves that end of slice j open.

    Returns
    -------
    tuple
        A basic index, for `strided_slice` or for NumPy.
    """
    starts, stops = as_ints(begin, "begin"), as_ints(end, "end")
    steps = (1,) * len(starts) if strides is None else as_ints(strides, "strides")
    if not len(starts) == len(stops) == len(steps):
        raise ValueError(f"begin = {starts}, end = {stops} and strides = {steps} differ in length")
    open_starts, open_stops = _as_mask(begin_mask, "begin_mask"), _as_mask(end_mask, "end_mask")
    ellipses = _as_mask(ellipsis_mask, "ellipsis_mask")
    new_axes = _as_mask(new_axis_mask, "new_axis_mask")
    shrunk = _as_mask(shrink_axis_mask, "shrink_axis_mask")
    if ellipses.bit_count() > 1:
        raise ValueError(f"ellipsis_mask = {ellipses:#b} asks for more than one ellipsis")

    def entry(j: int) -> int | slice | EllipsisType | None:
        bit = 1 << j
        if (ellipses | new_axes) & bit:
            return ... if ellipses & bit else None
        if steps[j] == 0:
            raise ValueError(f"strides[{j}] must not be zero")
        if shrunk & bit and steps[j] < 0:
            raise ValueError(f"strides[{j}] = {steps[j]} must be positive under shrink_axis_mask")
        if shrunk & bit:
            return starts[j]
        start = None if open_starts & bit else starts[j]
        return slice(start, None if open_stops & bit else stops[j], steps[j])

    return tuple(map(entry, range(len(starts))))


def _as_mask(value: Any, name: str) -> int:
    mask = as_int(value, name)
    if mask < 0:
        raise ValueError(f"{name} = {mask} must not be negative")
    return mask
