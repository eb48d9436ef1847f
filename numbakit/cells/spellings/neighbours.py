"""Products, running totals and differences: what combines slices of one array along an axis."""

import functools
from typing import Any

import numpy as np

from numbakit.cells.maps import resized
from numbakit.cells.spellings.elementwise import dtype_of
from numbakit.cells.spellings.moves import one_axis, part, row_axes
from numbakit.cells.standins import SPELLINGS, Trace, Value, spells


@spells(np.prod)
def _prod(trace: Trace, a: Value, axis: Any = None, *, keepdims: bool = False) -> Any:
    axes = tuple(each + a.has_rows for each in row_axes("prod", a, axis))
    x: Any = a.astype(dtype_of(np.prod, [a]))
    for own in axes:
        while half := x.shape[own] // 2:
            first, second, rest = np.split(x, [half, 2 * half], own)
            x = np.concatenate([first * second, rest], own)
        x = x if x.shape[own] else x.sum(own, keepdims=True) + 1
    return x if keepdims else x.squeeze(axes)


def _running(ufunc: Any, x: Any, axis: int) -> Any:
    """The totals of its pairs give those at odd positions. So the work is twice a plain loop's."""
    if (size := x.shape[axis]) < 2:
        return x
    evens, odds = (part(x, axis, slice(start, None, 2)) for start in (0, 1))
    odds = _running(ufunc, ufunc(part(evens, axis, slice(size // 2)), odds), axis)
    first, later = np.split(evens, [1], axis)
    later = ufunc(part(odds, axis, slice(later.shape[axis])), later)
    evens, last = np.split(np.concatenate([first, later], axis), [size // 2], axis)
    pairs = np.stack([evens, odds], axis + 1).reshape(resized(x.shape, axis, size // 2 * 2))
    return np.concatenate([pairs, last], axis)


def _cumulative(function: Any, ufunc: Any, trace: Trace, a: Value, axis: Any = None) -> Any:
    a, own = one_axis(function.__name__, a, axis)
    return _running(ufunc, a.astype(dtype_of(function, [a])), own + a.has_rows)


SPELLINGS[np.cumsum] = functools.partial(_cumulative, np.cumsum, np.add)
SPELLINGS[np.cumprod] = functools.partial(_cumulative, np.cumprod, np.multiply)


@spells(np.diff)
def _diff(trace: Trace, a: Any, n: int = 1, axis: int = -1) -> Any:
    row_axes("diff", a, axis)
    if n < 0:
        raise ValueError(f"diff's n must not be negative, not {n}")
    difference = np.not_equal if a.dtype == bool else np.subtract
    for _ in range(n):
        a = difference(part(a, axis, slice(1, None)), part(a, axis, slice(-1)))
    return a
