"""Leaving a copy to NumPy, where a kernel would not repay its launch, or a new layout its plan.

A *gain* is roughly the nanoseconds by which a kernel beats NumPy. Sums never come here, since their
bits would then depend on the route. A function that makes a result gives None to decline.
"""

import functools
import itertools
import math
import operator
import sys
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import numba
import numpy as np

from numbakit.core.host import Array
from numbakit.core.marks import python_only
from numbakit.core.scalars import Shape
from numbakit.indexmath import MODES, RAISE
from numbakit.plans.parts import Cuts
from numbakit.plans.strided import STAGED_BYTES

_LAUNCH_NS, _PART_NS = 4000, 400
_PLAN_NS, _PART_PLAN_NS = 60_000, 6000
_LOOP_NS, _ITEM_NS, _BYTE_NS = 5, 0.5, 0.01  # of NumPy's inner loops, strided items and staging
_NEAR_ROW_NS, _FAR_ROW_NS, _FAR_BYTES = 0.6, 8, 4 << 20
_FEW_ITEMS, _SMALL_BYTES = 1024, 32 << 10
_SHARED_BYTES = 512 << 10 if numba.config.NUMBA_NUM_THREADS > 1 else math.inf
_FEW_ROWS = _LAUNCH_NS // _FAR_ROW_NS  # which no table makes worth a launch
_ARRAY, _RAISE = np.ndarray, MODES[RAISE]
_SHORT_LOOP, _MOST_AXES, _MOST_BYTES = 8, 32, 1 << 40
# A program that repeats its calls has each planned and compiled the first time. Only where over a
# fifth of the layouts are new does a layout wait until it has been seen a few times.
_NEW, _MANY_NEW, _SIGHTINGS = 4, 32, 3

forced: bool | None = None  # for `warmup` and the tests: whether NumPy gets all it can, or nothing
_novelty = 0


@functools.lru_cache(maxsize=256)
def _sightings(layout: Hashable) -> Iterator[int]:
    return itertools.count()


def _suits_numpy(gain: float, layout: Hashable, parts: int = 0) -> bool:
    global _novelty
    if forced is not None:
        return forced
    if gain < _LAUNCH_NS:
        return True
    if gain > _PLAN_NS + parts * _PART_PLAN_NS:
        return False
    seen = next(_sightings(layout))
    _novelty = max(_novelty - 1, 0) if seen else min(_novelty + _NEW, 2 * _MANY_NEW)
    return _novelty > _MANY_NEW and seen < _SIGHTINGS


def _are_arrays(values: Sequence[Any]) -> bool:
    return operator.countOf(map(type, values), np.ndarray) == len(values)


def _gain_by_threads(size: int) -> float:
    return 2 * _BYTE_NS * size if size > _SHARED_BYTES else 0


def _gain_by_layout(array: np.ndarray) -> float:
    shape, strides, run = array.shape, array.strides, array.itemsize
    axis = len(shape) - 1
    while axis >= 0 and (strides[axis] == run or shape[axis] == 1):
        run *= shape[axis]
        axis -= 1
    if axis < 0 or not run:
        return 0
    is_long_loop = run == array.itemsize and shape[axis] >= _SHORT_LOOP
    return array.nbytes // run * (_ITEM_NS if is_long_loop else _LOOP_NS)


@python_only
def copies(target: Array, source: Array = None) -> bool:
    """Whether NumPy is to copy to `target`, or without a source, to make a copy of it."""
    if type(target) is not np.ndarray:
        return False
    if target.size < _FEW_ITEMS:
        return forced is not False
    gain = _gain_by_layout(target) + _gain_by_threads(target.nbytes)
    if source is not None:  # NumPy stages one that only interleaves with its target
        gain += _gain_by_layout(source) if target.nbytes <= STAGED_BYTES else math.inf
    return _suits_numpy(gain, target.shape)


@python_only
def pads(values: Array, shape: Shape, size: int) -> bool:
    """Whether to write `values` over zeros of this shape and size, and plan no single pass."""
    return type(values) is np.ndarray and _suits_numpy(_BYTE_NS * size, (values.shape, shape))


@python_only
def joins(arrays: Sequence[Any], axis: Any) -> bool:
    """Whether NumPy is to concat these. The first stands for all."""
    if not (arrays and type(axis) is int and _are_arrays(arrays)):
        return False
    first, count = arrays[0], len(arrays)
    gain = _gain_by_layout(first) + (count > 1) * _LOOP_NS * math.prod(first.shape[:axis])
    gain = count * (gain - _PART_NS) + _gain_by_threads(count * first.nbytes)
    return _suits_numpy(gain, gain > 0 and tuple([each.shape for each in arrays]), count)


def joined(arrays: Sequence[np.ndarray], axis: int) -> np.ndarray | None:
    try:
        lengths = [each.shape[axis] for each in arrays] if axis else map(len, arrays)
        if sum(lengths) > sys.maxsize:  # NumPy would wrap around, and write past its result
            return None
        return np.asarray(np.concatenate(arrays, axis), order="C")
    except (TypeError, ValueError, IndexError):  # for the operation to put in its own words
        return None


@python_only
def parts(whole: Array, cuts: Cuts) -> tuple[np.ndarray, ...] | None:
    if type(whole) is not np.ndarray:
        return None
    axis, count = cuts.axis, len(cuts.shapes)
    gain = _gain_by_layout(whole) + _gain_by_threads(whole.nbytes)
    if not _suits_numpy(gain + _LOOP_NS * count * math.prod(whole.shape[:axis]), cuts, count):
        return None
    before, sizes = (slice(None),) * axis, [shape[axis] for shape in cuts.shapes]
    spans = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    return tuple([(whole[*before, a:b] if axis else whole[a:b]).copy() for a, b in spans])


@python_only
def tiled(source: Array, multiples: Shape) -> np.ndarray | None:
    """From the inside out, so that each axis repeats longer runs than the last."""
    if type(source) is not np.ndarray or not 0 < len(multiples) <= _MOST_AXES:
        return None
    count, size = math.prod(multiples), source.nbytes
    if min(multiples) < 1 or not 0 < count * size < _MOST_BYTES:
        return None
    padding = len(multiples) - source.ndim
    sizes, counts = (1,) * padding + source.shape, (1,) * -padding + multiples
    gain = _LOOP_NS * source.size / sizes[-1] * (counts[-1] - 1) + _gain_by_layout(source)
    gain += _LOOP_NS * counts[0] + _BYTE_NS * count * size / counts[0]
    gain += _gain_by_threads(count * size)
    if not _suits_numpy(gain, (sizes, counts)):
        return None
    result, run = source if count > 1 else source.copy(), 1
    for length, copies in zip(sizes[::-1], counts[::-1], strict=True):
        if copies > 1:
            result = result.reshape(-1, run * length).repeat(copies, 0)
        run *= length * copies
    return result.reshape(*map(operator.mul, sizes, counts))


@python_only
def taken(
    table: Any, indices: Any, axis: Any, batch_dims: Any, mode: Any, fill: Any, out: Any
) -> np.ndarray | None:
    """It has the arguments of `gather`, unchecked."""
    if not (type(table) is type(indices) is _ARRAY and type(batch_dims) is type(fill) is int):
        return None
    if batch_dims or fill or out is not None or mode is not _RAISE:
        return None
    shape, size, axis = table.shape, table.nbytes, 0 if axis is None else axis
    if not (type(axis) is int and size and -len(shape) <= axis < len(shape)):
        return None
    count = indices.size
    rows, moved = count * math.prod(shape[:axis]) if axis else count, count * size // shape[axis]
    if forced is False or rows > _FEW_ROWS or moved > _SMALL_BYTES:
        gain = rows * _NEAR_ROW_NS
        if size > _FAR_BYTES:  # then threads pay sooner too
            gain, moved = max(rows * _FAR_ROW_NS, moved * _BYTE_NS), 3 * moved
        if not _suits_numpy(gain + _gain_by_threads(moved), (shape, indices.shape)):
            return None
    # NumPy would copy a strided table, wrap unsigned indices, and give a scalar for a scalar.
    is_ready = size < _SMALL_BYTES or ((flags := table.flags).c_contiguous and flags.aligned)
    if not (is_ready and indices.dtype.kind == "i" and indices.ndim):
        return None
    try:
        return table.take(indices, axis)
    except (IndexError, ValueError):
        return None
