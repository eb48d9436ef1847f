"""Gather, its gradient and scatter-add in compiled code."""

import numpy as np
from numba import types

from numbakit.cpu.llvm.views import Out, Scratch, View
from numbakit.indexmath import MODES
from numbakit.ops import lookups
from numbakit.ops.arguments import check_summable, not_indices, warn_of_tuple
from numbakit.ops.axes import broadcast_strides
from numbakit.overloads import arguments, indexed
from numbakit.overloads.arguments import as_array, as_out, dtype_of, element_of, rank_of
from numbakit.overloads.arrays import (
    as_result,
    check_shape,
    check_writable,
    empty_like,
    is_same,
    may_overlap,
)
from numbakit.overloads.copies import apart_from, copy_plainly, fill_with_zeros
from numbakit.overloads.indexed import Kernels, add_rows, check_indices, walk
from numbakit.overloads.procedures import procedure
from numbakit.overloads.values import Value, call, constant, frame

__all__ = ["gather", "gather_grad", "scatter_add"]

procedure(lookups.check_axes)
procedure(lookups.grad_mismatch)


def gather(
    params: Value, indices: Value, axis: Value, batch_dims: Value, mode: Value, out: Value
) -> Value:
    table, indices = as_array(params), _as_indices(indices)
    options, is_new = _options(axis, batch_dims, mode), not arguments.is_given(out)
    added = rank_of(indices) - _batch_axes(batch_dims, indices) if is_new else 0
    rows = as_out(out, element_of(table), rank_of(table) - 1 + added)
    kernels = indexed.copying(dtype_of(table), dtype_of(indices), rank_of(table))
    return call(_gather if is_new else _gather_into, frame(kernels), table, indices, *options, rows)


@procedure
def _gather(
    kernels: Kernels,
    table: View,
    indices: View,
    axis: int | None,
    batch_dims: int,
    mode: int,
    out: Out,
) -> None:
    indexed, batch = lookups.check_axes(table.shape, indices.shape, axis, batch_dims)
    rows = as_result(lookups.rows_shape(table.shape, indices.shape, indexed, batch), out)
    walk(kernels, table, indices, rows, (indexed, batch, mode), 1)


@procedure
def _gather_into(
    scratch: Scratch,
    kernels: Kernels,
    table: View,
    indices: View,
    axis: int | None,
    batch_dims: int,
    mode: int,
    out: Out,
) -> None:
    indexed, batch = lookups.check_axes(table.shape, indices.shape, axis, batch_dims)
    rows = as_result(lookups.rows_shape(table.shape, indices.shape, indexed, batch), out)
    if may_overlap(rows, table) or may_overlap(rows, indices):
        staged = empty_like(scratch, rows)
        walk(kernels, table, indices, staged, (indexed, batch, mode), 1)
        copy_plainly(rows, staged)
    else:
        check_indices(kernels, indices, table.shape[indexed], mode)
        walk(kernels, table, indices, rows, (indexed, batch, mode), 1)


def gather_grad(
    grad: Value,
    indices: Value,
    shape: Value,
    axis: Value,
    batch_dims: Value,
    mode: Value,
    out: Value,
) -> Value:
    rows, indices, (shape, rank) = as_array(grad), _as_indices(indices), arguments.as_ints(shape)
    options = _options(axis, batch_dims, mode)
    check_summable(dtype_of(rows), "grad")
    table = as_out(out, element_of(rows), rank)
    kernels = indexed.adding(dtype_of(rows), dtype_of(indices))
    return call(_gather_grad, frame(kernels), rows, indices, shape, *options, table)


@procedure
def _gather_grad(
    scratch: Scratch,
    kernels: Kernels,
    rows: View,
    indices: View,
    shape: list[int],
    axis: int | None,
    batch_dims: int,
    mode: int,
    out: Out,
) -> None:
    check_shape(shape)
    indexed, batch = lookups.check_axes(shape, indices.shape, axis, batch_dims)
    expected = lookups.rows_shape(shape, indices.shape, indexed, batch)
    if not is_same(rows.shape, expected):
        lookups.grad_mismatch(rows.shape, indices.shape, expected, shape)
    table = as_result(shape, out)
    if out.is_given:
        rows, indices = apart_from(scratch, table, rows), apart_from(scratch, table, indices)
        check_indices(kernels, indices, shape[indexed], mode)
    fill_with_zeros(scratch, table)
    add_rows(scratch, kernels, table, indices, rows, (indexed, batch, mode))


def scatter_add(
    target: Value, indices: Value, updates: Value, axis: Value, batch_dims: Value, mode: Value
) -> Value:
    table, indices = arguments.as_writable(target), _as_indices(indices)
    options = _options(axis, batch_dims, mode)
    check_summable(dtype_of(table), "target")
    rows = arguments.as_cast(updates, element_of(table))
    kernels = indexed.adding(dtype_of(table), dtype_of(indices))
    return call(_scatter_add, frame(kernels), indices, rows, *options, table)


@procedure
def _scatter_add(
    scratch: Scratch,
    kernels: Kernels,
    indices: View,
    updates: View,
    axis: int | None,
    batch_dims: int,
    mode: int,
    target: Out,
) -> None:
    table = target.array
    check_writable(table, "target")
    indexed, batch = lookups.check_axes(table.shape, indices.shape, axis, batch_dims)
    shape = lookups.rows_shape(table.shape, indices.shape, indexed, batch)
    updates, indices = apart_from(scratch, table, updates), apart_from(scratch, table, indices)
    strides = broadcast_strides(updates.shape, updates.strides, shape, "updates")
    check_indices(kernels, indices, table.shape[indexed], mode)
    rows = View(updates.data, shape, strides, updates.itemsize)
    add_rows(scratch, kernels, table, indices, rows, (indexed, batch, mode))


def _as_indices(value: Value) -> Value:
    indices = as_array(value)
    if (dtype := dtype_of(indices)).kind not in "iu":
        raise not_indices(dtype)
    if isinstance(value.kind, types.BaseTuple) and rank_of(indices) > 1:
        warn_of_tuple(len(value.kind), stacklevel=1)
    return indices


def _options(axis: Value, batch_dims: Value, mode: Value) -> tuple[Value, Value, Value]:
    if arguments.is_given(axis):
        number = arguments.as_int(axis)
        axis = axis if isinstance(axis.kind, types.Optional) else number
    if isinstance(mode.kind, types.StringLiteral):
        mode = constant(lookups.mode_number(mode.kind.literal_value))
    elif isinstance(mode.kind, types.UnicodeType):
        mode = mode.through(lookups.mode_number)
    else:
        raise ValueError(f"mode is of type {arguments.described(mode.kind)}, not one of {MODES}")
    return axis, arguments.as_int(batch_dims), mode


def _batch_axes(batch_dims: Value, indices: Value) -> int:
    if not isinstance(batch_dims.kind, types.IntegerLiteral):
        raise TypeError(
            "in compiled code, batch_dims sets the rank of the result, so it must be a constant "
            "unless out is given"
        )
    count: int = batch_dims.kind.literal_value
    return int(np.clip(count + rank_of(indices) * (count < 0), 0, rank_of(indices)))
