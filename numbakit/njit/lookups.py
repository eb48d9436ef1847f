"""The overloads of the lookups. `operations` says what an overload is."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numba import types

from numbakit.compiler import values
from numbakit.compiler.lists import new_list
from numbakit.compiler.values import Value, constant
from numbakit.core.dtypes import check_foldable, check_summable
from numbakit.core.scalars import Shape
from numbakit.indexmath import MEAN, MIN, MODES, REDUCTIONS, SET, SUM
from numbakit.njit import checks
from numbakit.njit.checks import as_array, as_int, dtype_of, element_of, is_given, rank_of
from numbakit.njit.operations import result_of, view
from numbakit.ops import bags
from numbakit.ops import gather as gathering
from numbakit.ops import scatter as scattering
from numbakit.ops.indices import ambiguous_tuple, not_integers
from numbakit.plans.lookups import PLAIN, STACKED, TUPLE, Indexing, fold_number, mode_number


def gather(
    params: Value,
    indices: Value,
    axis: Value,
    batch_dims: Value,
    mode: Value,
    fill_value: Value,
    out: Value,
) -> Value:
    table, (given, indexing, rank, axes) = as_array(params), _as_indices(indices, axis)
    if getattr(fill_value.kind, "literal_value", None) == 0:
        filling = constant(None)
    else:
        filling = view(checks.as_cast(fill_value, element_of(table)))
    args = view(table), given, indexing, as_int(batch_dims), _as_mode(mode), filling
    added = 0 if is_given(out) else rank - _batch_axes(batch_dims, rank)
    return result_of(gathering.gather, args, out, element_of(table), rank_of(table) - axes + added)


def gather_grad(
    grad: Value,
    indices: Value,
    shape: Value,
    axis: Value,
    batch_dims: Value,
    mode: Value,
    out: Value,
) -> Value:
    rows, (given, indexing, _, _) = as_array(grad), _as_indices(indices, axis)
    shape, rank = checks.as_ints(shape)
    args = view(rows), given, shape, indexing, as_int(batch_dims), _as_mode(mode)
    check_summable(dtype_of(rows), "grad")
    return result_of(gathering.gather_grad, args, out, element_of(rows), rank)


def scatter(
    target: Value,
    indices: Value,
    updates: Value,
    axis: Value,
    reduce: Value,
    batch_dims: Value,
    mode: Value,
) -> Value:
    table, (given, indexing, _, _) = checks.as_writable(target), _as_indices(indices, axis)
    fold = _as_fold(reduce, SET, MIN, lambda fold: check_foldable(dtype_of(table), "target", fold))
    rows = view(checks.as_cast(updates, element_of(table)))
    args = view(table), given, rows, indexing, fold, as_int(batch_dims), _as_mode(mode)
    return values.call(scattering.scatter, *args).then(table)


def scatter_add(
    target: Value, indices: Value, updates: Value, axis: Value, batch_dims: Value, mode: Value
) -> Value:
    reduce = constant("sum")._replace(kind=types.literal("sum"))
    return scatter(target, indices, updates, axis, reduce, batch_dims, mode)


def gather_reduce(
    params: Value,
    indices: Value,
    offsets: Value,
    reduce: Value,
    weights: Value,
    mode: Value,
    out: Value,
) -> Value:
    table = as_array(params)
    fold = _as_fold(reduce, SUM, MEAN, lambda f: bags.check_reducible(dtype_of(table), "params", f))
    *arrays, factors, rank = _as_bags(indices, offsets, weights, dtype_of(table))
    args = view(table), *arrays, fold, factors, _as_mode(mode)
    return result_of(bags.gather_reduce, args, out, element_of(table), rank + rank_of(table) - 1)


def gather_reduce_grad(
    grad: Value,
    params: Value,
    indices: Value,
    offsets: Value,
    reduce: Value,
    weights: Value,
    mode: Value,
    out: Value,
) -> Value:
    rows, table = as_array(grad), as_array(params)
    dtypes = dtype_of(rows), dtype_of(table)
    fold = _as_fold(reduce, SUM, MEAN, lambda fold: bags.check_gradient_dtypes(*dtypes, fold))
    *arrays, factors, _ = _as_bags(indices, offsets, weights, dtype_of(rows))
    args = view(rows), view(table), *arrays, fold, factors, _as_mode(mode)
    return result_of(bags.gather_reduce_grad, args, out, element_of(rows), rank_of(table))


def _as_integers(value: Value) -> Value:
    array = as_array(value)
    if (dtype := dtype_of(array)).kind not in "iu":
        raise not_integers(dtype, value.name)
    return array


def _check_not_coordinates(indices: Value, is_for_bags: bool = False) -> None:
    if isinstance(kinds := checks.plain(indices).kind, types.BaseTuple) and any(
        getattr(each, "ndim", isinstance(each, types.IterableType | types.BaseTuple))
        for each in kinds
    ):
        raise ambiguous_tuple(len(kinds), is_for_bags)


def _as_indices(indices: Value, axis: Value) -> tuple[Value, Value, int, int]:
    """A list of views and their `Indexing`; then a coordinate's rank, and the number of axes."""
    indices, is_tuple = checks.plain(indices), isinstance(indices.kind, types.BaseTuple)
    has_axes = isinstance(axis.kind, types.BaseTuple)
    if has_axes and is_tuple and len(indices.kind):
        members = [indices.member(n, f"indices[{n}]", k) for n, k in enumerate(indices.kind)]
        arrays = list(map(_as_integers, members))
    else:
        _check_not_coordinates(indices)
        arrays = [_as_integers(indices)]
    rank, (first, *others) = max(map(rank_of, arrays)), map(view, arrays)
    given = first.through(new_list, *others)
    if has_axes:
        axes, count = checks.as_ints(axis)
        indexing = values.call(_several_axes, given, constant(TUPLE if is_tuple else STACKED), axes)
        return given, indexing, max(rank - (not is_tuple), 0), count
    if is_given(axis):
        number, is_optional = as_int(axis), isinstance(axis.kind, types.Optional)
        axis = axis.cast(types.Optional(types.int64)) if is_optional else number
    return given, values.call(_one_axis, axis), rank, 1


def _one_axis(axis: int | None) -> Indexing:
    axes = [0 if axis is None else int(axis)]
    return Indexing(PLAIN, tuple(axes[: axis is not None]), tuple(axes[:0]))


def _several_axes(given: list[Any], form: int, axes: Shape) -> Indexing:
    return Indexing(form, axes, tuple([len(each.shape) for each in given]))


def _as_bags(
    indices: Value, offsets: Value, weights: Value, dtype: np.dtype
) -> tuple[Value, Value, Value, int]:
    """The three as the operation takes them, and how many axes the bags make."""
    bags.check_has_offsets(is_given(indices) or is_given(offsets))
    rank = 1
    if is_given(indices):
        _check_not_coordinates(indices, is_for_bags=True)
        indices = _as_integers(indices)
        rank = 1 if is_given(offsets) else max(rank_of(indices) - 1, 0)
        indices = view(indices)
    if is_given(offsets):
        offsets = view(_as_integers(offsets))
    if is_given(weights):
        bags.check_weights(dtype_of(as_array(weights)), dtype)
        weights = view(as_array(weights))
    return indices, offsets, weights, rank


def _as_mode(mode: Value) -> Value:
    if isinstance(mode.kind, types.StringLiteral):
        return constant(mode_number(mode.kind.literal_value))
    if isinstance(mode.kind, types.UnicodeType):
        return mode.through(mode_number)
    raise ValueError(f"mode is of type {checks.described(mode.kind)}, not one of {MODES}")


def _as_fold(reduce: Value, first: int, last: int, check: Callable[[int], None]) -> Value:
    """`check` refuses a fold that the dtypes do not allow."""
    if isinstance(reduce.kind, types.StringLiteral):
        check(fold := fold_number(reduce.kind.literal_value, first, last))
        return constant(fold)
    if not isinstance(reduce.kind, types.UnicodeType):
        kind, names = checks.described(reduce.kind), REDUCTIONS[first : last + 1]
        raise ValueError(f"reduce is of type {kind}, not one of {names}")
    refusals = [""] * len(REDUCTIONS)
    for fold in range(first, last + 1):
        try:
            check(fold)
        except TypeError as error:
            refusals[fold] = str(error)
    number = reduce.through(fold_number, constant(first), constant(last))
    return number.through(_unless_refused, constant(tuple(refusals)))


def _unless_refused(fold: int, refusals: tuple[str, ...]) -> int:
    if len(refusals[fold]):
        raise TypeError(refusals[fold])
    return fold


def _batch_axes(batch_dims: Value, rank: int) -> int:
    if not isinstance(batch_dims.kind, types.IntegerLiteral):
        raise TypeError(
            "in compiled code, batch_dims sets the rank of the result, so it must be a constant "
            "unless out is given"
        )
    count: int = batch_dims.kind.literal_value
    return int(np.clip(count + rank * (count < 0), 0, rank))
