"""Indexing: basic indices, which give views; lookups by arrays; and assignment."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from numbakit.cells import graph
from numbakit.cells.adjoints import of_view
from numbakit.cells.faults import Check, Fault
from numbakit.cells.graph import Node, joined, pointwise, reshaped, sliced, transposed, where
from numbakit.cells.maps import Shape, whole
from numbakit.cells.spellings.elementwise import cast, lined_up
from numbakit.cells.spellings.moves import as_numpy_views, row_axes
from numbakit.cells.standins import (
    BOOL,
    MOST_ITEMS,
    Trace,
    Value,
    refuse,
    refuse_across_rows,
    spells,
)


def _is_array(entry: Any) -> bool:
    return isinstance(entry, Value | Sequence | bool | np.bool) or np.ndim(entry) > 0


@spells("index")
def _index(trace: Trace, a: Value, key: Any) -> Value:
    entries = list(key) if isinstance(key, tuple) else [key]
    entries = [entry[()] if type(entry) is np.ndarray else entry for entry in entries]  # rank 0
    if not any(entry is ... for entry in entries):
        entries.append(...)
    if not any(map(_is_array, entries)):
        return as_numpy_views("an index", a, lambda own: own[tuple(entries)])
    # Beside an array, an integer counts as one too.
    arrays = [n for n, e in enumerate(entries) if not (e is None or e is ... or type(e) is slice)]
    table: Any = a[tuple(slice(None) if n in arrays else entry for n, entry in enumerate(entries))]
    rest = next(n for n, entry in enumerate(entries) if entry is ...)
    axes = [n if n < rest else n + table.ndim - len(entries) for n in arrays]
    indices = [
        _as_positions(entries[n], table.shape[at]) for n, at in zip(arrays, axes, strict=True)
    ]
    if arrays[-1] - arrays[0] >= len(arrays):  # NumPy then puts their axes first
        table, axes = np.moveaxis(table, axes, range(len(axes))), [0]
    return looked_up(table, indices, axes[0])


def _as_positions(entry: Any, size: Any) -> Any:
    """A constant mask for one axis becomes the positions that it keeps."""
    if isinstance(entry, Value):
        return entry
    array = np.asarray(entry)
    if array.dtype == BOOL and type(size) is int and array.shape == (size,):
        return np.flatnonzero(array)
    return array if array.size else array.astype(np.intp)


def looked_up(
    table: Value,
    indices: Sequence[Any],
    axis: int,
    batch_dims: int = 0,
    mode: str = "raise",
    fill: Any = 0,
) -> Value:
    """As `nk.gather`, with an index array for `axis` and for each of some axes after it."""
    trace, count = table.owner, len(indices)
    values = list(map(trace.value_of, indices))
    if any(value.dtype == BOOL for value in values):
        refuse("indexing by a mask, which makes a shape vary", "choose with np.where")
    has_rows = any(value.has_rows for value in values)
    if has_rows and table.has_rows and not (batch_dims or axis):
        refuse("a value as an index into the batch", "use nk.gather(v, index, batch_dims=1)")
    if table.has_rows != bool(batch_dims or axis) if has_rows else table.has_rows and not axis:
        refuse_across_rows(f"a lookup in {table.shape} along axis {axis}, by {values[0].shape}")
    if has_rows and table.has_rows and not batch_dims:
        refuse("a value as an index into every row", "use nk.gather(v, index, batch_dims=1)")
    axis, batch = axis - table.has_rows, max(batch_dims - table.has_rows, 0)
    shape, nodes = table.row_shape, lined_up(values)
    sizes, index_shape = shape[axis : axis + count], np.broadcast_shapes(*(n.shape for n in nodes))
    if (lines := math.prod(shape[:batch] + sizes)) > MOST_ITEMS:
        raise ValueError(
            f"a step looks up in a table of {lines:,} rows, and the limit is {MOST_ITEMS:,}"
        )
    line, is_inside = _iota(trace, shape[:batch], len(index_shape)), None
    for given, value, node, size in zip(indices, values, nodes, sizes, strict=True):
        position, own = _position(given, value, node, size, mode)
        line = position if line is None else line * size + position
        is_inside = own if is_inside is None else is_inside * own
    assert line
    indexed = [*range(batch), *range(axis, axis + count)]
    others = [each for each in range(len(shape)) if each not in indexed]
    line_shape = tuple(shape[each] for each in others)
    by_line = reshaped(transposed(table.node, indexed + others), (lines, math.prod(line_shape)))
    index = reshaped(graph.broadcast(line, index_shape), (math.prod(index_shape),))

    def in_order(node: Node) -> Node:
        """The axes between the batch's and the indexed ones come before those of the index."""
        rank, between = len(index_shape), axis - batch
        order = *range(batch), *range(rank, rank + between), *range(batch, rank)
        return transposed(node, [*order, *range(rank + between, len(node.shape))])

    found = table.like(in_order(reshaped(graph.taken(by_line, index), index_shape + line_shape)))
    if mode != "fill":
        return found
    assert is_inside
    mask = reshaped(graph.broadcast(is_inside, index_shape), index_shape + (1,) * len(others))
    filling = lined_up([found, cast(trace, fill, table.dtype)])[1]
    return table.like(where(in_order(mask), found.node, filling))


def _iota(trace: Trace, shape: Shape, rank: int) -> Node | None:
    numbers = np.arange(math.prod(shape)).reshape(shape + (1,) * (rank - len(shape)))
    return trace.value_of(numbers).node if shape else None


def _position(given: Any, value: Value, index: Node, size: int, mode: str) -> tuple[Node, Node]:
    """Where an index points on an axis, and for "fill" whether that is inside."""
    is_traced, lowest = isinstance(given, Value), -size if mode == "raise" else 0
    if value.dtype.kind == "f" and not is_traced:
        raise IndexError(f"indices must be integers, not {np.asarray(given).dtype}")
    message = f"index {{}} is out of bounds for an axis of size {size}, in a lookup of the step"
    is_inside, checks = (index >= lowest) * (index < size), []
    if mode in ("raise", "strict") or (mode != "fill" and not size):
        if is_traced:
            checks.append(Check(is_inside, index, Fault(IndexError, message)))
        elif len(
            bad := np.extract((np.asarray(given) < lowest) | (np.asarray(given) >= size), given)
        ):
            raise IndexError(message.format(bad[0]))
    if value.dtype.kind == "f":  # as an input of integers is
        fault = Fault(IndexError, "index {} is not an integer, in a lookup of the step")
        checks.append(Check(pointwise("equal", index, pointwise("floor", index)), index, fault))
    value.owner.checks.update(dict.fromkeys(checks if index.size else ()))
    if mode in ("clip", "wrap"):
        wrapped = index - pointwise("floor", index / size) * size if mode == "wrap" else index
        return where(wrapped > 0, pointwise("minimum", wrapped, size - 1), 0), is_inside  # NaN too
    return (where(index < 0, index + size, index) if mode == "raise" else index), is_inside


@spells(np.take)
def _take(trace: Trace, a: Value, indices: Any, axis: Any = None, *, mode: str = "raise") -> Value:
    if mode not in ("raise", "clip", "wrap"):
        raise ValueError(f"mode = {mode!r} is not one of 'raise', 'clip' and 'wrap'")
    if axis is None and not a.has_rows:
        a, axis = a.ravel(), 0
    return looked_up(a, [indices], row_axes("take", a, axis)[0] + a.has_rows, mode=mode)


@spells(np.take_along_axis)
def _take_along_axis(trace: Trace, arr: Any, indices: Any, axis: Any = -1) -> Any:
    table: Any = trace.value_of(arr)
    index: Any = trace.value_of(indices)
    if table.ndim != index.ndim:
        raise ValueError(f"indices of shape {index.shape} and {table.shape} differ in rank")
    axis = row_axes("take_along_axis", index if index.has_rows else table, axis)[0]
    axis += index.has_rows or table.has_rows
    table, index = (np.moveaxis(each, axis, -1) for each in (table, index))
    others = (table[..., :1] * index[..., :1]).shape[:-1] if table.shape[-1] else index.shape[:-1]
    table, index = (np.broadcast_to(each, (*others, each.shape[-1])) for each in (table, index))
    found: Any = looked_up(table, [index], len(others), len(others))
    return np.moveaxis(found, -1, axis)


@spells("assign at")
def _assign_at(trace: Trace, a: Value, key: Any, value: Any) -> None:
    if any(map(_is_array, key if isinstance(key, tuple) else [key])):
        refuse("assignment to an array of indices", "choose with np.where")
    if (view := a[key]).node.size:
        _assign(trace, view, np.full_like(view, value), "unsafe")


@spells("assign")
def _assign(trace: Trace, a: Value, value: Value, casting: Any) -> Value:
    base, at = a.view_of or (a, whole(a.row_shape))
    if base.node.op == "weight" or value.has_rows > a.has_rows:
        refuse("an assignment in place to weights, or of rows to what has none", "write a = a + b")
    if value.shape != a.shape or not np.can_cast(value.dtype, a.dtype, casting):
        raise ValueError(f"{value!r} cannot be assigned in place to {a!r}")
    if at.size:
        corner, box = of_view(value.node, base.node, at)
        if at.overlaps or (box.op == "spread" and box.size == base.node.size):
            refuse("an assignment to a view with gaps", "join the parts with np.stack, and reshape")
        base.node = overwritten(base.node, corner, box)
    return a


def overwritten(node: Node, corner: Sequence[int], box: Node, axis: int = 0) -> Node:
    if axis == len(corner):
        return box
    start, stop = corner[axis], corner[axis] + box.shape[axis]
    middle = overwritten(sliced(node, start, stop, axis), corner, box, axis + 1)
    return joined(
        [sliced(node, 0, start, axis), middle, sliced(node, stop, node.shape[axis], axis)], axis
    )
