"""The checks and the plan that gather, its gradient and scatter-add share.

All three pair the elements of a *table* (`params` or `target`) with those of the *rows* (the
result, `grad` or `updates`). With b batch axes, m axes between those and `axis`, and the axes j of
the indices and q after `axis`:

    rows[b.., m.., j.., q..]  <->  table[b.., m.., indices[b.., j..], q..]

Everything here is pure, and in Python that Numba can compile too.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from numbakit.errors import BadValueError
from numbakit.indexmath import MODES, Axes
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
            "batch_dims = {} does not fit indices of shape {}", batch_dims, list(index_shape)
        )
    indexed = normalize_axis(batch if axis is None else axis, len(table_shape))
    if indexed < batch:
        raise BadValueError("axis = {} is one of the batch_dims = {} batch axes", axis, batch_dims)
    for n in range(batch):
        if table_shape[n] != index_shape[n]:
            raise BadValueError(
                "with batch_dims = {}, indices of shape {} must begin like the indexed shape {}",
                batch_dims,
                list(index_shape),
                list(table_shape),
            )
    return indexed, batch


def rows_shape(
    table_shape: Sequence[int], index_shape: Sequence[int], axis: int, batch: int
) -> list[int]:
    return list(table_shape)[:axis] + list(index_shape)[batch:] + list(table_shape)[axis + 1 :]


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
