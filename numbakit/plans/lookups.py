"""The checks and the plan that gather, its gradient and scatter-add share.

All three pair the elements of a *table* (`params` or `target`) with those of the *rows* (the
result, `grad` or `updates`). With b batch axes, m axes between those and `axis`, and the axes j of
the indices and q after `axis`:

    rows[b.., m.., j.., q..]  <->  table[b.., m.., indices[b.., j..], q..]
"""

import math
from typing import NamedTuple, NoReturn

import numpy as np

from numbakit.core.errors import BadValueError
from numbakit.core.host import Array, Kernel
from numbakit.core.marks import by_identity, planner, procedure
from numbakit.core.scalars import Shape
from numbakit.indexmath import ALL_GOOD, MODES, lowest_index, may_refuse, power_of_two_in
from numbakit.plans.axes import Axis, count_elements, merge_axes, merge_into_width, normalize_axis

Strides = tuple[Shape, Shape, Shape]  # of the table, the rows and the indices


@by_identity
class Pairing(NamedTuple):
    """Which elements of a table go with which of the rows, whatever the layout."""

    table_shape: Shape
    index_shape: Shape
    rows_shape: Shape
    axis: int
    batch: int
    mode: int
    may_refuse: bool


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


def mode_number(mode: str) -> int:
    for number, name in enumerate(MODES):
        if mode == name:
            return number
    raise BadValueError("mode = {!r} is not one of {}", mode, MODES)


@planner
def plan_pairing(
    table_shape: Shape, index_shape: Shape, axis: int | None, batch_dims: int, mode: int
) -> Pairing:
    batch = batch_dims + len(index_shape) if batch_dims < 0 else batch_dims
    if not 0 <= batch <= len(index_shape):
        message = "batch_dims = {} does not fit indices of shape {}"
        raise BadValueError(message, batch_dims, tuple(index_shape))
    indexed = normalize_axis(batch if axis is None else int(axis), len(table_shape))
    if indexed < batch:
        raise BadValueError("axis = {} is one of the batch_dims = {} batch axes", axis, batch_dims)
    if batch and table_shape[:batch] != index_shape[:batch]:
        message = "with batch_dims = {}, indices of shape {} must begin like the indexed shape {}"
        raise BadValueError(message, batch_dims, tuple(index_shape), tuple(table_shape))
    rows_shape = table_shape[:indexed] + index_shape[batch:] + table_shape[indexed + 1 :]
    refuses = may_refuse(table_shape[indexed], mode)
    return Pairing(table_shape, index_shape, rows_shape, indexed, batch, mode, refuses)


def run_lookup(kernel: Kernel, pairs: Pairing, table: Array, indices: Array, rows: Array) -> None:
    """Run a backend's kernel, and refuse the first bad index that it reports."""
    status = kernel((table, indices, rows))
    if status != ALL_GOOD:
        refuse_index(pairs, indices, status)


def refuse_index(pairs: Pairing, indices: Array, position: int) -> NoReturn:
    index = indices[tuple(map(int, np.unravel_index(position, indices.shape)))].item()
    size = pairs.table_shape[pairs.axis]
    raise IndexError(index_message(indices.shape, position, index, size, pairs.mode))


def index_message(shape: Shape, position: int, index: int, size: int, mode: int) -> str:
    where = list(map(int, np.unravel_index(position, shape))) or ""
    return f"indices{where} = {index} is not in [{lowest_index(size, mode)}, {size})"


@planner
def copies_for(pairs: Pairing, itemsize: int) -> int:
    """How many tables to sum in, when there are many updates for each row of a small one.

    Threads can then share the updates out, and float sums stay short. The number depends on the
    shapes alone, and so do the bits of the result.
    """
    table_bytes, size = math.prod(pairs.table_shape) * itemsize, pairs.table_shape[pairs.axis]
    lookups = math.prod(pairs.index_shape)
    if lookups < 32 * size or not table_bytes or pairs.batch or len(pairs.table_shape) >= 32:
        return 1
    row_cost = max(table_bytes // size, 16)  # in bytes, with a floor for reading the index
    worthwhile = lookups // max(16 * size, (256 << 10) // row_cost)
    return power_of_two_in(min(worthwhile, (4 << 20) // table_bytes, 64))


@procedure
def plan_lookups(pairs: Pairing, strides: Strides, itemsize: int) -> LookupPlan:
    in_table, in_rows, in_indices = strides
    shape, axis, batch = pairs.table_shape, pairs.axis, pairs.batch
    lookups = [
        (size, in_table[n], in_rows[n], in_indices[n])
        if n < batch
        else (size, 0, in_rows[axis + n - batch], in_indices[n])
        for n, size in enumerate(pairs.index_shape)
    ]
    added_axes = len(in_rows) - len(shape)
    sweep = [
        (shape[n], in_table[n], in_rows[n if n < axis else n + added_axes], 0)
        for n in range(batch, len(shape))
        if n != axis
    ]
    lookups = merge_axes(lookups)
    sweep, width = merge_into_width(sweep, itemsize)
    count, sweeps = count_elements(lookups), count_elements(sweep) if width else 0
    return LookupPlan(lookups, count, sweep, sweeps, width, shape[axis], in_table[axis], pairs.mode)


@procedure
def plan_check(pairs: Pairing, in_indices: Shape) -> LookupPlan:
    """The plan that reads the indices once, and moves nothing."""
    lookups = merge_axes([(size, 0, 0, in_indices[n]) for n, size in enumerate(pairs.index_shape)])
    size = pairs.table_shape[pairs.axis]
    return LookupPlan(lookups, count_elements(lookups), [(1, 0, 0, 0)], 1, 0, size, 0, pairs.mode)
