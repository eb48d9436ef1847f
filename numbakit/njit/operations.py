"""Each copy's and product's overload: what the types decide, and the type of the result.

It then calls the operation itself, which is compiled for `View`s.
"""

from collections.abc import Sequence
from typing import Any

import numba
from numba import types

from numbakit.compiler import values
from numbakit.compiler.lists import new_list
from numbakit.compiler.values import Value, constant
from numbakit.compiler.views import arrays_from, numpy_dtype, view_of, views_of
from numbakit.core.dtypes import check_summable
from numbakit.njit import checks, launching  # noqa: F401
from numbakit.njit.arrays import integers_in
from numbakit.njit.checks import as_array, as_int, dtype_of, element_of, is_given, rank_of
from numbakit.njit.indexing import as_key
from numbakit.ops import gemm as products
from numbakit.ops import slicing
from numbakit.ops import split as parting
from numbakit.ops import tile as tiling
from numbakit.ops.arguments import check_out_dtype
from numbakit.plans.axes import normalize_axis
from numbakit.plans.matrices import check_dtypes, check_real
from numbakit.plans.parts import check_any, common_dtype

_LONGEST_TUPLE = 1000  # that Numba takes


def view(array: Value) -> Value:
    return array.through(view_of)


def result_of(operation: Any, args: Sequence[Value], out: Value, element: Any, rank: int) -> Value:
    """A call that ends with `out`. A negative rank is that of one which will raise."""
    if is_given(out):
        out = checks.as_writable(out)
        check_out_dtype(dtype_of(out), numpy_dtype(element))
        return values.call(operation, *args, view(out)).then(out)
    kind = types.Array(element, checks.checked_rank(max(rank, 0), "the result"), "C")
    return values.call(operation, *args, out).through(arrays_from, constant(kind))


def strided_slice(x: Value, key: Value, out: Value) -> Value:
    x = as_array(x)
    key, rank = as_key(key, rank_of(x))
    return result_of(slicing.strided_slice, (view(x), key), out, element_of(x), rank)


def strided_slice_grad(grad: Value, key: Value, shape: Value, out: Value) -> Value:
    grad, (shape, rank) = as_array(grad), checks.as_ints(shape)
    args = view(grad), as_key(key, rank)[0], shape
    return result_of(slicing.strided_slice_grad, args, out, element_of(grad), rank)


def strided_slice_assign(x: Value, key: Value, value: Value) -> Value:
    x = checks.as_writable(x)
    args = view(x), as_key(key, rank_of(x))[0], view(checks.as_cast(value, element_of(x)))
    return values.call(slicing.strided_slice_assign, *args).then(x)


def tile(x: Value, multiples: Value, out: Value) -> Value:
    x, (multiples, count) = as_array(x), checks.as_ints(multiples)
    return result_of(tiling.tile, (view(x), multiples), out, element_of(x), max(rank_of(x), count))


def tile_grad(grad: Value, multiples: Value, shape: Value, out: Value) -> Value:
    grad = as_array(grad)
    multiples, _ = checks.as_ints(multiples)
    shape, rank = checks.as_ints(shape)
    check_summable(dtype_of(grad), "grad")
    return result_of(tiling.tile_grad, (view(grad), multiples, shape), out, element_of(grad), rank)


def split(x: Value, num: Value, axis: Value, sizes: Value, copy: Value) -> Value:
    whole, number = as_array(x), as_int(axis)
    if not isinstance(whole.kind, types.Array):  # a view must not lie on the stack
        whole = whole.through(checks.to_array)
    if is_given(num) == is_given(sizes):
        raise TypeError("give either num or sizes")
    if rank_of(whole) == 0:
        normalize_axis(getattr(axis.kind, "literal_value", 0), 0)
    if isinstance(num.kind, types.IterableType | types.BaseTuple):
        kind = checks.described(num.kind)
        raise TypeError(f"num must be an integer, not {kind}; for unequal parts, pass sizes=")
    count = getattr(num.kind, "literal_value", 0)  # of the parts, if that is a constant
    if isinstance(sizes.kind, types.BaseTuple):
        count = len(sizes.kind)
    num, sizes = (as_int(num), sizes) if is_given(num) else (num, _as_sizes(sizes))
    flag = checks.as_flag(copy) if is_given(copy) else copy
    parts = values.call(parting.split, view(whole), num, number, sizes, flag)
    copies_all = getattr(copy.kind, "literal_value", None) is True
    is_readonly = not (copies_all or getattr(whole.kind, "mutable", True))
    part = types.Array(element_of(whole), rank_of(whole), "C" if copies_all else "A", is_readonly)
    kind = types.UniTuple(part, count) if 0 < count <= _LONGEST_TUPLE else types.List(part)
    return parts.through(arrays_from, constant(kind))


def concat(arrays: Value, axis: Value, out: Value) -> Value:
    arrays = checks.plain(arrays)
    if isinstance(arrays.kind, types.BaseTuple):
        first, *others = _as_parts(arrays)
        member, views = first.kind, view(first).through(new_list, *map(view, others))
    else:
        is_sequence = isinstance(arrays.kind, types.List | types.ListType | types.Array)
        member = arrays.kind.iterator_type.yield_type if is_sequence else None
        if not isinstance(member, types.Array):
            raise TypeError(f"arrays must be a sequence of arrays, not {arrays.kind}")
        views = arrays.through(views_of)
    like = Value("", member, views.emit)
    return result_of(parting.concat, (views, as_int(axis)), out, element_of(like), rank_of(like))


def gemm(
    a: Value, b: Value, trans_a: Value, trans_b: Value, alpha: Value, beta: Value, out: Value
) -> Value:
    a, b = as_array(a), as_array(b)
    for matrix in (a, b):
        check_real(dtype_of(matrix), matrix.name)
    check_dtypes(dtype_of(a), dtype_of(b))
    flags, factors = map(checks.as_flag, (trans_a, trans_b)), map(checks.as_real, (alpha, beta))
    args = view(a), view(b), *flags, *factors
    return result_of(products.gemm, args, out, element_of(a), 2)


def _as_sizes(value: Value) -> Value:
    sizes = as_array(value)
    if dtype_of(sizes).kind not in "iu" or rank_of(sizes) > 1:
        raise TypeError(f"sizes must be a sequence of integers, not {sizes.kind}")
    return values.call(integers_in, view(checks.as_cast(sizes, types.int64)))


def _as_parts(arrays: Value) -> list[Value]:
    """The members of a tuple, of one rank and dtype."""
    check_any(len(arrays.kind))
    parts = [as_array(arrays.member(n, f"arrays[{n}]", kind)) for n, kind in enumerate(arrays.kind)]
    for part in parts:
        if rank_of(part) != rank_of(parts[0]):
            raise ValueError(
                f"{part.name} has rank {rank_of(part)}, but arrays[0] has rank {rank_of(parts[0])}"
            )
    dtypes = list(map(dtype_of, parts))
    if len(set(dtypes)) == 1:
        return parts
    return [checks.as_cast(part, numba.from_dtype(common_dtype(dtypes))) for part in parts]
