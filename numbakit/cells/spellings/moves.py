"""The functions that only rearrange items."""

import functools
import inspect
import itertools
import math
import operator
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple
from numpy.lib.stride_tricks import sliding_window_view

from numbakit.cells import graph
from numbakit.cells.graph import Node, joined, number, reshaped, sliced
from numbakit.cells.maps import IndexMap, resized, whole
from numbakit.cells.standins import (
    BATCH,
    SPELLINGS,
    Trace,
    Value,
    as_rows,
    check_size,
    refuse,
    refuse_across_rows,
    shapes_of,
    spells,
)

_SOME_ROWS = 1_000_003  # a size for B that no step would name
_ANYWHERE = 1 << 62  # an address from which a view may go either way


def as_numpy_views(name: str, a: Value, change: Callable[[np.ndarray], np.ndarray]) -> Value:
    """NumPy makes the view, of an array whose items are empty, and so checks the arguments too."""
    own = whole((_SOME_ROWS,) * a.has_rows + a.row_shape)
    rows = [(_SOME_ROWS, max(own.strides[0], 1) << 8)] if a.has_rows else []
    own = own.with_axes(rows + own.axes[a.has_rows :])
    layout = {"shape": own.shape, "strides": own.strides, "data": (_ANYWHERE, False)}
    outline = SimpleNamespace(__array_interface__={"version": 3, "typestr": "V0", **layout})
    view = change(np.asarray(outline))
    at = IndexMap(view.shape, view.strides, view.__array_interface__["data"][0] - _ANYWHERE)
    if at.axes[: a.has_rows] != rows:
        refuse_across_rows(f"{name} on the batch's axis")
    return a.viewed(at.with_axes(at.axes[a.has_rows :]))


def _spell_views(*functions: Any) -> None:
    def spelling(function: Any, trace: Trace, a: Any = None, *args: Any, **options: Any) -> Value:
        if a is None:  # it came by another name
            a = options.pop(next(iter(inspect.signature(function).parameters)))
        return as_numpy_views(function.__name__, a, lambda own: function(own, *args, **options))

    SPELLINGS.update({each: functools.partial(spelling, each) for each in functions})


_spell_views(np.transpose, np.matrix_transpose, np.swapaxes, np.moveaxis, np.flip)
_spell_views(np.diagonal, sliding_window_view)


def row_axes(name: str, a: Value, axis: Any) -> tuple[int, ...]:
    """Those of its node. None stands for all."""
    axes = range(a.ndim) if axis is None else normalize_axis_tuple(axis, a.ndim)
    if a.has_rows and 0 in axes:
        refuse_across_rows(f"{name} over axis={axis}")
    return tuple(each - a.has_rows for each in axes)


def part(x: Any, axis: int, key: Any) -> Any:
    return x[(slice(None),) * (axis % x.ndim) + (key,)]


def one_axis(name: str, a: Value, axis: Any) -> tuple[Value, int]:
    if axis is None and not a.has_rows:
        return _ravel(a.owner, a), 0
    return a, row_axes(name, a, axis)[0]


def _as_sizes(shape: Any) -> list[Any]:
    sizes = shape if isinstance(shape, Sequence | np.ndarray) else [shape]
    return [size if size is BATCH else operator.index(size) for size in sizes]


@spells(np.reshape)
def _reshape(
    trace: Trace, a: Value, shape: Any = None, order: Any = "C", newshape: Any = None
) -> Value:
    sizes = _as_sizes(newshape if shape is None else shape)
    if order != "C":
        refuse(f"reshape with order={order!r}")
    if a.has_rows:
        first, sizes = sizes[0] if sizes else 0, sizes[1:]
        is_rest = first is not BATCH and first == -1 and not any(size is BATCH for size in sizes)
        if not (first is BATCH or (is_rest and math.prod(sizes) == a.node.size)):
            refuse_across_rows(f"reshape from {a.shape} to {shape}")
    try:
        return a.viewed(whole(np.empty(a.row_shape, "V0").reshape(sizes).shape))
    except ValueError:
        raise ValueError(f"the shape {a.shape} cannot be reshaped to {shape}") from None


@spells(np.ravel)
def _ravel(trace: Trace, a: Value) -> Value:
    return _reshape(trace, a, -1)


@spells(np.expand_dims)
def _expand_dims(trace: Trace, a: Value, axis: Any) -> Value:
    axes = normalize_axis_tuple(axis, rank := a.ndim + np.size(axis))
    return a[tuple(None if each in axes else slice(None) for each in range(rank))]


@spells(np.squeeze)
def _squeeze(trace: Trace, a: Value, axis: Any = None) -> Value:
    axes = None if axis is None else row_axes("squeeze", a, axis)
    return a.viewed(whole(np.empty(a.row_shape, "V0").squeeze(axes).shape))


@spells(np.copy)
def _copy(trace: Trace, a: Value) -> Value:
    return a.like(a.node)


@spells(np.broadcast_to)
def _broadcast_to(trace: Trace, array: Value, shape: Any) -> Value:
    sizes, node = _as_sizes(shape), array.node
    if sizes and sizes[0] is BATCH:
        is_whole = array.ndim == len(sizes)
        node = as_rows(array) if is_whole else None if array.has_rows else graph.lifted(node)  # type: ignore[assignment]
        sizes = sizes[1:]
    elif array.has_rows:
        refuse_across_rows(f"broadcast_to from {array.shape} to {shape}")
    try:
        own = np.broadcast_to(np.empty(node.shape, "V0"), sizes).shape
    except (ValueError, AttributeError):
        raise ValueError(f"the shape {array.shape} does not broadcast to {shape}") from None
    return array.like(graph.broadcast(node, own))


@spells(np.concatenate)
def _concatenate(trace: Trace, arrays: Any, axis: Any = 0) -> Value:
    trace.count(len(arrays) - 1)
    values = list(map(trace.value_of, arrays))
    first = next((value for value in values if value.has_rows), values[0])
    if axis is None and not first.has_rows:
        return _concatenate(trace, [_ravel(trace, value) for value in values])
    own = row_axes("concatenate", first, axis)[0]
    parts: Any = [as_rows(value) if first.has_rows else value.node for value in values]
    if not all(parts) or len({(len(p.shape), resized(p.shape, own, 0)) for p in parts}) > 1:
        raise ValueError(f"the shapes {shapes_of(values)} cannot be concatenated")
    return trace.result(joined(parts, own), np.result_type(*(value.dtype for value in values)))


@spells(np.append)
def _append(trace: Trace, arr: Any, values: Any, axis: Any = None) -> Value:
    return _concatenate(trace, [arr, values], axis)


@spells(np.stack)
def _stack(trace: Trace, arrays: Any, axis: int = 0) -> Value:
    values = list(map(trace.value_of, arrays))
    if normalize_axis_index(axis, values[0].ndim + 1) == 0 and any(v.has_rows for v in values):
        refuse_across_rows(f"stack over axis={axis}")
    return _concatenate(trace, [_expand_dims(trace, value, axis) for value in values], axis)


@spells(np.hstack)
def _hstack(trace: Trace, tup: Any) -> Value:
    values = [v if v.ndim else v[None] for v in map(trace.value_of, tup)]
    return _concatenate(trace, values, int(values[0].ndim > 1))


@spells(np.column_stack)
def _column_stack(trace: Trace, tup: Any) -> Value:
    return _concatenate(
        trace, [v[:, None] if v.ndim == 1 else v for v in map(trace.value_of, tup)], 1
    )


def _cut(a: Value, axis: int, bounds: Any) -> list[Value]:
    return [part(a, axis + a.has_rows, slice(*ends)) for ends in itertools.pairwise(bounds)]


@spells(np.split)
def _split(trace: Trace, ary: Value, indices_or_sections: Any, axis: int = 0) -> list[Value]:
    (axis,), cuts = row_axes("split", ary, operator.index(axis)), indices_or_sections
    size = ary.row_shape[axis]
    trace.check_room(operator.length_hint(cuts) if np.iterable(cuts) else cuts)
    if np.iterable(cuts):
        return _cut(ary, axis, itertools.chain([0], cuts, [size]))
    if cuts < 1 or size % cuts:
        raise ValueError(f"the shape {ary.shape} does not split into {cuts} equal parts")
    return _cut(ary, axis, (n * size // int(cuts) for n in range(int(cuts) + 1)))


@spells(np.unstack)
def _unstack(trace: Trace, x: Value, axis: int = 0) -> tuple[Value, ...]:
    (axis,) = row_axes("unstack", x, operator.index(axis))
    trace.check_room(x.row_shape[axis])
    return tuple(part(x, axis + x.has_rows, n) for n in range(x.row_shape[axis]))


def _repeated(node: Node, counts: Sequence[int], is_each_item: bool) -> Node:
    """Along each axis, either each item or all of them in turn."""
    if min(counts, default=0) < 0:
        raise ValueError(f"the counts {tuple(counts)} must not be negative")
    own, axes = whole(node.shape), list[tuple[int, int]]()
    for axis, count in zip(own.axes, counts, strict=True):
        axes += (axis, (count, 0)) if is_each_item else ((count, 0), axis)
    shape = tuple(map(operator.mul, node.shape, counts))
    return reshaped(graph.viewed(node, own.with_axes(axes)), shape)


@spells(np.tile)
def _tile(trace: Trace, A: Any, reps: Any) -> Value:
    a, counts = trace.value_of(A), _as_sizes(reps)
    counts = [1] * (a.ndim - len(counts)) + counts
    if a.has_rows and (len(counts) > a.ndim or counts[0] is BATCH or counts[0] != 1):
        refuse_across_rows(f"tile by {reps}")
    counts = list(map(operator.index, counts[a.has_rows :]))
    node = reshaped(a.node, (1,) * (len(counts) - len(a.row_shape)) + a.row_shape)
    return a.like(_repeated(node, counts, False))


@spells(np.repeat)
def _repeat(trace: Trace, a: Value, repeats: Any, axis: Any = None) -> Any:
    a, own = one_axis("repeat", a, axis)
    if np.iterable(repeats):
        size = sum(np.broadcast_to(np.asarray(repeats), a.row_shape[own]).tolist())
        check_size(math.prod(resized(a.row_shape, own, size)), a.has_rows)
        return a.take(np.arange(a.row_shape[own]).repeat(np.asarray(repeats)), own + a.has_rows)
    counts = resized((1,) * len(a.row_shape), own, operator.index(repeats))
    return a.like(_repeated(a.node, counts, True))


@spells(np.roll)
def _roll(trace: Trace, a: Value, shift: Any, axis: Any = None) -> Value:
    if axis is None and not a.has_rows:
        return a.like(reshaped(_roll(trace, _ravel(trace, a), shift, 0).node, a.row_shape))
    node = a.node
    for distance, each in np.broadcast(np.asarray(shift), axis):
        (own,) = row_axes("roll", a, each)
        cut = -int(distance) % ((size := node.shape[own]) or 1)
        node = joined([sliced(node, cut, size, own), sliced(node, 0, cut, own)], own)
    return a.like(node)


@spells(np.pad)
def _pad(
    trace: Trace, array: Value, pad_width: Any, mode: str = "constant", constant_values: Any = 0
) -> Value:
    if mode not in ("constant", "edge", "wrap", "reflect", "symmetric"):
        refuse(f"pad with mode={mode!r}")
    widths = np.broadcast_to(pad_width, (array.ndim, 2))
    if widths.dtype.kind not in "iu" or (widths < 0).any():
        raise ValueError(f"pad_width must hold integers that are not negative, not {pad_width}")
    if isinstance(constant_values, Value):
        refuse("pad with a value for constant_values", "join the parts with np.concatenate")
    fillings = np.broadcast_to(constant_values, widths.shape).astype(array.dtype).tolist()
    sizes = zip(array.row_shape, widths[array.has_rows :].tolist(), strict=True)
    check_size(math.prod(size + sum(ends) for size, ends in sizes), array.has_rows)
    for axis in np.flatnonzero(widths.any(axis=1)).tolist():
        (own,), node = row_axes("pad", array, axis), array.node
        if mode == "constant":
            pairs = zip(fillings[axis], widths[axis].tolist(), strict=True)
            before, after = (number(v, resized(node.shape, own, n)) for v, n in pairs)
            array = array.like(joined([before, node, after], own))
        else:
            array = array.take(np.pad(np.arange(node.shape[own]), widths[axis], mode), axis)  # type: ignore[call-overload]
    return _copy(trace, array)


@spells(np.diag)
def _diag(trace: Trace, v: Value, k: int = 0) -> Any:
    if v.has_rows:
        refuse(
            "diag across the batch's axis",
            "write v[:, :, None] * np.eye(n), or np.diagonal(m, 0, 1, 2)",
        )
    if v.ndim not in (1, 2):
        raise ValueError(f"diag takes a vector or a matrix, not the shape {v.shape}")
    if v.ndim == 2:
        return v.diagonal(k)
    line = _pad(trace, v, (max(k, 0), max(-k, 0)))
    check_size(len(line) ** 2, False)
    return np.where(np.eye(len(line), k=k, dtype=bool), line, False)


def _triangle(function: Any, trace: Trace, m: Value, k: int = 0) -> Any:
    row_axes(function.__name__, m, range(m.ndim)[-2:])
    return np.where(function(np.ones(m.shape[-2:], bool), k), m, False)


SPELLINGS.update({each: functools.partial(_triangle, each) for each in (np.tril, np.triu)})
spells(np.shape)(lambda trace, a: a.shape)
spells(np.ndim)(lambda trace, a: a.ndim)
spells(np.size)(lambda trace, a, axis=None: a.size if axis is None else a.shape[axis])
