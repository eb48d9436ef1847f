"""The checks and the plan that all lookups share.

They pair the elements of a *table* (`params` or `target`) with those of the *rows* (the result,
`grad` or `updates`). With b batch axes, m axes between those and `axis`, and the axes j of the
indices and q after `axis`:

    rows[b.., m.., j.., q..]  <->  table[b.., m.., indices[b.., j..], q..]

Several axes may be indexed at once, each by a *coordinate* of its own. So kernels take a list of
index arrays, all of one shape.
"""

import math
from typing import NamedTuple, NoReturn

import numpy as np

from numbakit.core.errors import BadValueError
from numbakit.core.host import Array
from numbakit.core.marks import by_identity, planner, procedure
from numbakit.core.scalars import Shape
from numbakit.indexmath import MODES, REDUCTIONS, SET, lowest_index, may_refuse, power_of_two_in
from numbakit.plans.axes import (
    Axis,
    c_strides,
    check_addressable,
    count_elements,
    merge_axes,
    merge_into_width,
    normalize_axis,
)

Strides = tuple[Shape, Shape, Shape]  # of the table, the rows and one coordinate
PLAIN, TUPLE, STACKED = range(3)


class Indexing(NamedTuple):
    """What a caller has said about the indexed axes."""

    form: int  # one array for one axis; a tuple of arrays; or one whose last axis has coordinates
    axes: Shape  # empty for the default
    ranks: Shape  # of a tuple's arrays, before they are broadcast


@by_identity
class Pairing(NamedTuple):
    """Which elements of a table go with which of the rows, whatever the layout."""

    table_shape: Shape
    index_shape: Shape
    rows_shape: Shape
    axis: int  # the first that is indexed
    sizes: Shape  # of all those
    batch: int
    mode: int
    may_refuse: bool
    indexing: Indexing


class Bags(NamedTuple):
    """Runs of the lookups that each pair with one row of a C-contiguous array."""

    bounds: Array  # checked int64s, which no one else holds: where each begins, and the last ends
    weights: Array  # of the indices' shape, if it `is_weighted`
    is_weighted: bool


class LookupPlan(NamedTuple):
    """Every lookup is repeated at every point of the sweep, and moves `width` bytes there.

    The axes hold strides in the table, the rows and the indices, in that order.
    """

    lookup_axes: list[Axis]  # b and j, in the order of the indices
    lookups: int
    sweep_axes: list[Axis]  # m, and the part of q that is not contiguous
    sweeps: int
    width: int
    size: int  # of the table's indexed axis
    stride: int
    mode: int


def fold_number(name: str, first: int, last: int) -> int:
    """That of `reduce`, which must be among these."""
    for number, known in enumerate(REDUCTIONS):
        if name == known and first <= number <= last:
            return number
    message = "reduce = {!r} is not one of 'sum', 'max', 'min' and {!r}"
    raise BadValueError(message, name, "set" if first == SET else "mean")


def mode_number(mode: str) -> int:
    for number, name in enumerate(MODES):
        if mode == name:
            return number
    raise BadValueError("mode = {!r} is not one of {}", mode, MODES)


def along(axis: int) -> Indexing:
    axes = tuple([axis])
    return Indexing(PLAIN, axes, axes[:0])


@planner
def plan_pairing(
    table_shape: Shape, index_shape: Shape, indexing: Indexing, batch_dims: int, mode: int
) -> Pairing:
    batch = batch_dims + len(index_shape) if batch_dims < 0 else batch_dims
    if not 0 <= batch <= len(index_shape):
        message = "batch_dims = {} does not fit indices of shape {}"
        raise BadValueError(message, batch_dims, tuple(index_shape))
    axis, count = indexing.axes[0] if indexing.axes else batch, max(len(indexing.axes), 1)
    first = normalize_axis(axis, len(table_shape))
    for n in range(1, count):
        if normalize_axis(indexing.axes[n], len(table_shape)) != first + n:
            raise BadValueError("axis = {} must name consecutive axes", tuple(indexing.axes))
    if first < batch:
        raise BadValueError("axis = {} is one of the batch_dims = {} batch axes", axis, batch_dims)
    if batch and table_shape[:batch] != index_shape[:batch]:
        message = "with batch_dims = {}, indices of shape {} must begin like the indexed shape {}"
        raise BadValueError(message, batch_dims, tuple(index_shape), tuple(table_shape))
    rows_shape = table_shape[:first] + index_shape[batch:] + table_shape[first + count :]
    sizes = table_shape[first : first + count]
    refuses = may_refuse(0 if math.prod(sizes) == 0 else 1, mode)
    return Pairing(
        table_shape, index_shape, rows_shape, first, sizes, batch, mode, refuses, indexing
    )


def refuse_index(pairs: Pairing, indices: Array, status: int) -> NoReturn:
    """A kernel's status is a position times the number of coordinates, plus a coordinate."""
    where = np.unravel_index(status // len(pairs.sizes), indices.shape)
    form, _, ranks = pairs.indexing
    index = indices[tuple(map(int, where))].item()
    raise IndexError(
        index_message(indices.shape, status, index, pairs.sizes, pairs.mode, form, ranks)
    )


def index_message(
    shape: Shape, status: int, index: int, sizes: Shape, mode: int, form: int, ranks: Shape
) -> str:
    position, coordinate = divmod(status, len(sizes))
    where, name = list(map(int, np.unravel_index(position, shape))), "indices"
    if form == STACKED:
        where.append(coordinate)
    elif form == TUPLE:
        where, name = where[len(shape) - ranks[coordinate] :], f"indices[{coordinate}]"
    size = sizes[coordinate]
    return f"{name}{where or ''} = {index} is not in [{lowest_index(size, mode)}, {size})"


@planner
def copies_for(pairs: Pairing, itemsize: int) -> int:
    """How many tables to sum in, when there are many updates for each row of a small one.

    Threads can then share the updates out, and float sums stay short. The number depends on the
    shapes alone, and so do the bits of the result.
    """
    table_bytes, size = math.prod(pairs.table_shape) * itemsize, math.prod(pairs.sizes)
    lookups, least = math.prod(pairs.index_shape), 32 // len(pairs.sizes) ** 2 or 1
    if lookups < least * size or not table_bytes or pairs.batch or len(pairs.table_shape) >= 32:
        return 1
    row_cost = max(table_bytes // size, 16)  # in bytes, with a floor for reading the index
    worthwhile = lookups // max(least * size // 2, (256 << 10) // row_cost, 1)
    return power_of_two_in(min(worthwhile, (4 << 20) // table_bytes, 64))


@procedure
def plan_lookups(pairs: Pairing, strides: Strides, itemsize: int, coordinate: int) -> LookupPlan:
    """The first coordinate's plan has the batch's offsets in the table, and the others' add on."""
    in_table, in_rows, in_indices = strides
    shape, axis, batch = pairs.table_shape, pairs.axis, pairs.batch
    lookups = [
        (size, 0 if coordinate else in_table[n], in_rows[n], in_indices[n])
        if n < batch
        else (size, 0, in_rows[axis + n - batch], in_indices[n])
        for n, size in enumerate(pairs.index_shape)
    ]
    added_axes = len(in_rows) - len(shape)
    sweep = [
        (shape[n], in_table[n], in_rows[n if n < axis else n + added_axes], 0)
        for n in range(batch, len(shape))
        if not axis <= n < axis + len(pairs.sizes)
    ]
    lookups = merge_axes(lookups)
    sweep, width = merge_into_width(sweep, itemsize)
    count, sweeps = count_elements(lookups), count_elements(sweep) if width else 0
    size, stride = pairs.sizes[coordinate], in_table[axis + coordinate]
    return LookupPlan(lookups, count, sweep, sweeps, width, size, stride, pairs.mode)


@procedure
def plan_check(pairs: Pairing, in_indices: Shape, coordinate: int) -> LookupPlan:
    """The plan that reads the indices once, and moves nothing."""
    lookups = merge_axes([(size, 0, 0, in_indices[n]) for n, size in enumerate(pairs.index_shape)])
    size = pairs.sizes[coordinate]
    return LookupPlan(lookups, count_elements(lookups), [(1, 0, 0, 0)], 1, 0, size, 0, pairs.mode)


@planner
def plan_bags(
    table_shape: Shape, index_shape: Shape, bags: Shape, axis: int, mode: int
) -> tuple[Pairing, Shape, Shape]:
    """With the shape of the reduced rows, and that as a matrix. An earlier axis is a batch."""
    row_shape = table_shape[axis + 1 :]
    check_addressable(bags + row_shape, 8)
    pairs = plan_pairing(table_shape, index_shape, along(axis), axis, mode)
    return pairs, bags + row_shape, tuple([math.prod(bags), math.prod(row_shape)])


def in_bags(pairs: Pairing, itemsize: int) -> Shape:
    """The rows' strides within a bag, whose lookups all pair with one C-contiguous row."""
    row_shape = pairs.table_shape[pairs.axis + 1 :]
    return tuple([0 for _ in pairs.index_shape] + c_strides(row_shape, itemsize))
