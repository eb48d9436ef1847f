"""The checks and the plan that gather, its gradient and scatter-add share.

All three pair the elements of a *table* (`params` or `target`) with those of the *rows* (the
result, `grad` or `updates`). With b batch axes, m axes between those and `axis`, and the axes j of
the indices and q after `axis`:

    rows[b.., m.., j.., q..]  <->  table[b.., m.., indices[b.., j..], q..]

Everything here is pure, and in the Python that `overloads.inlining` compiles.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

from numbakit.errors import BadValueError
from numbakit.indexmath import MODES, RAISE, STRICT, Axes
from numbakit.ops.axes import (
    axis_table,
    count_elements,
    merge_axes,
    merge_into_width,
    normalize_axis,
)


class LookupPlan(NamedTuple):
    """Every lookup is repeated at every point of the sweep, and moves `width` bytes there.

    The axis tables hold strides in the table, the rows and the indices, in that order.
    """

    lookup_axes: Axes  # b and j, in the order of the indices
    lookup_rank: int
    lookups: int
    sweep_axes: Axes  # m, and the part of q that is not contiguous
    sweep_rank: int
    sweeps: int
    width: int
    size: int  # of the table's indexed axis
    stride: int
    mode: int


# Runs a plan on (table, indices, rows). It returns the position of the first bad index, if any.
IndexedKernel = Callable[[Any, Any, Any], int | None]


def mode_number(mode: str) -> int:
    for number, name in enumerate(MODES):
        if mode == name:
            return number
    raise BadValueError("mode = {!r} is not one of {}", mode, MODES)


def check_axes(
    table_shape: Sequence[int], index_shape: Sequence[int], axis: int | None, batch_dims: int
) -> tuple[int, int]:
    """`axis` and `batch_dims`, counted from the front."""
    batch = batch_dims + len(index_shape) if batch_dims < 0 else batch_dims
    if not 0 <= batch <= len(index_shape):
        raise BadValueError(
            "batch_dims = {} does not fit indices of shape {}", batch_dims, tuple(index_shape)
        )
    indexed = normalize_axis(batch if axis is None else axis, len(table_shape))
    if indexed < batch:
        raise BadValueError("axis = {} is one of the batch_dims = {} batch axes", axis, batch_dims)
    for n in range(batch):
        if table_shape[n] != index_shape[n]:
            raise BadValueError(
                "with batch_dims = {}, indices of shape {} must begin like the indexed shape {}",
                batch_dims,
                tuple(index_shape),
                tuple(table_shape),
            )
    return indexed, batch


def rows_shape(
    table_shape: Sequence[int], index_shape: Sequence[int], axis: int, batch: int
) -> list[int]:
    shape = [table_shape[n] for n in range(axis)]
    for n in range(batch, len(index_shape)):
        shape.append(index_shape[n])
    for n in range(axis + 1, len(table_shape)):
        shape.append(table_shape[n])
    return shape


def grad_mismatch(
    grad: Sequence[int], indices: Sequence[int], rows: Sequence[int], table: Sequence[int]
) -> NoReturn:
    """Refuse a gradient, given these four shapes."""
    message = "grad has shape {}, but indices of shape {} gather {} from shape {}"
    raise BadValueError(message, tuple(grad), tuple(indices), tuple(rows), tuple(table))


def index_message(where: Sequence[Any], index: int, size: int, mode: int) -> str:
    """For Python alone."""
    name = f"indices{list(map(int, where))}" if where else "indices"
    return f"{name} = {index} is not in [{-size if mode == RAISE else 0}, {size})"


def may_refuse(mode: int, size: int) -> bool:
    """Whether an index can be bad, on an axis of this size."""
    return mode in (RAISE, STRICT) or size == 0


def copies_for(
    table_shape: Sequence[int], index_shape: Sequence[int], itemsize: int, axis: int, batch: int
) -> int:
    """How many tables to sum in, when there are many updates for each row of a small one.

    Threads can then share the updates out, and float sums stay short. The number depends on the
    shapes alone, and so do the bits of the result.
    """
    table_bytes, size = math.prod(table_shape) * itemsize, table_shape[axis]
    lookups = math.prod(index_shape)
    if lookups < 32 * size or not table_bytes or batch or len(table_shape) >= 32:
        return 1
    row_cost = max(table_bytes // size, 16)  # in bytes, with a floor for reading the index
    worthwhile = lookups // max(16 * size, (256 << 10) // row_cost)
    copies, most = 1, min(worthwhile, (4 << 20) // table_bytes, 64)
    while 2 * copies <= most:
        copies *= 2
    return copies


def plan_lookups(
    table_shape: Sequence[int],
    table_strides: Sequence[int],
    index_shape: Sequence[int],
    index_strides: Sequence[int],
    rows_strides: Sequence[int],
    itemsize: int,
    axis: int,
    batch: int,
    mode: int,
) -> LookupPlan:
    """Plan for arguments that `check_axes` has passed."""
    lookups = [
        (index_shape[n], table_strides[n], rows_strides[n], index_strides[n])
        if n < batch
        else (index_shape[n], 0, rows_strides[axis + n - batch], index_strides[n])
        for n in range(len(index_shape))
    ]
    added_axes = len(index_shape) - batch - 1
    sweep = [
        (table_shape[n], table_strides[n], rows_strides[n if n < axis else n + added_axes], 0)
        for n in range(batch, len(table_shape))
        if n != axis
    ]
    lookups = merge_axes(lookups)
    sweep, width = merge_into_width(sweep, itemsize)
    return LookupPlan(
        axis_table(lookups),
        len(lookups),
        count_elements(lookups),
        axis_table(sweep),
        len(sweep),
        count_elements(sweep) if width else 0,
        width,
        table_shape[axis],
        table_strides[axis],
        mode,
    )
