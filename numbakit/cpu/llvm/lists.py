"""Short lists on the stack, which cost nothing to make. Numba's own cost two allocations each.

They take `len`, an integer index, `append`, `pop` and `for`. One lasts until the function that
made it returns, or until the expression that made it runs again.
"""

import operator
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.imputils import RefType, iternext_impl
from numba.core.typing import signature as signature_of
from numba.core.typing.templates import (
    AbstractTemplate,
    AttributeTemplate,
    bound_function,
    infer_getattr,
    infer_global,
)
from numba.extending import box, intrinsic, lower_builtin, models, register_model

from numbakit.cpu.llvm.pointer import Pointer

MOST_AXES = 64  # NumPy's limit
_CAPACITY = 2 * MOST_AXES + 8  # a tiling has two axes for each of its input's
_WORD = ir.IntType(64)


class StackList(types.IterableType):
    def __init__(self, dtype: Any) -> None:
        self.dtype = dtype
        super().__init__(f"StackList({dtype})")

    @property
    def iterator_type(self) -> Any:
        return _Iterator(self)

    def is_precise(self) -> bool:
        return bool(self.dtype.is_precise())

    def unify(self, typer: Any, other: Any) -> Any:
        """An empty list takes its dtype from the first `append`."""
        dtype = typer.unify_pairs(self.dtype, other.dtype) if type(other) is StackList else None
        return None if dtype is None else StackList(dtype)


class _Iterator(types.SimpleIteratorType):
    def __init__(self, container: StackList) -> None:
        super().__init__(f"iter({container})", container.dtype)


@register_model(StackList)
@register_model(_Iterator)
class _Model(models.StructModel):
    """The count lies apart from the items, so that it can stay in a register."""

    def __init__(self, manager: Any, kind: Any) -> None:
        dtype = kind.dtype if type(kind) is StackList else kind.yield_type
        members = [("items", Pointer(dtype)), ("count", Pointer(types.int64))]
        super().__init__(manager, kind, members)


INTS = StackList(types.int64)


def list_over(builder: Any, items: Any, count: Any) -> Any:
    return cgutils.make_anonymous_struct(
        builder, [items, cgutils.alloca_once_value(builder, count)]
    )


def make_list(builder: Any, element: Any, values: Any, room: int = _CAPACITY) -> Any:
    with builder.goto_entry_block():
        items = builder.alloca(element, max(room, len(values)))
    for n, value in enumerate(values):
        builder.store(value, builder.gep(items, [_WORD(n)]))
    return list_over(builder, items, _WORD(len(values)))


@intrinsic
def new_list(typer: Any, *values: Any) -> Any:
    """What `[*values]` becomes."""
    dtype = _plain(values[0]) if values else types.undefined

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        element = context.get_value_type(signature.return_type.dtype)
        return make_list(builder, element, cgutils.unpack_tuple(builder, args[0], len(values)))

    return StackList(dtype)(types.StarArgTuple.from_types([dtype] * len(values))), emit


@intrinsic
def list_at(typer: Any, items: Any, count: Any) -> Any:
    """Memory of any length as a list, which must not grow."""
    kind = StackList(items.dtype)
    return kind(items, types.int64), lambda _, builder, __, args: list_over(builder, *args)


@intrinsic
def words_of(typer: Any, values: Any) -> Any:
    """A pointer to the integers of a list, whose items may be tuples of them."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.bitcast(builder.extract_value(args[0], 0), _WORD.as_pointer())

    return Pointer(types.int64)(values), emit


def _plain(kind: Any) -> Any:
    if isinstance(kind, types.Tuple):
        return types.Tuple(list(map(_plain, kind)))
    return types.unliteral(kind)


def _define(function: Any, signature_for: Any, *more: Any) -> Any:
    @infer_global(function)
    class Typing(AbstractTemplate):
        key = function

        def generic(self, args: Any, kws: Any) -> Any:
            return signature_for(args[0]) if args and type(args[0]) is StackList else None

    return lower_builtin(function, StackList, *more)


@_define(len, lambda kind: types.int64(kind))
def _len(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    return builder.load(builder.extract_value(args[0], 1))


def _place(builder: Any, values: Any, index: Any) -> Any:
    items, count = cgutils.unpack_tuple(builder, values, 2)
    from_end = builder.add(index, builder.load(count))
    return builder.gep(items, [builder.select(cgutils.is_neg_int(builder, index), from_end, index)])


@_define(operator.getitem, lambda kind: kind.dtype(kind, types.int64), types.Integer)
def _get(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    return builder.load(_place(builder, *args))


@_define(
    operator.setitem,
    lambda kind: types.void(kind, types.int64, kind.dtype),
    types.Integer,
    types.Any,
)
def _set(context: Any, builder: Any, signature: Any, args: Any) -> None:
    builder.store(args[2], _place(builder, *args[:2]))


@infer_getattr
class _Methods(AttributeTemplate):
    key = StackList

    @bound_function("numbakit.append")
    def resolve_append(self, values: StackList, args: Any, kws: Any) -> Any:
        dtype = values.dtype if values.is_precise() else _plain(args[0])
        return signature_of(types.none, dtype, recvr=StackList(dtype))

    @bound_function("numbakit.pop")
    def resolve_pop(self, values: StackList, args: Any, kws: Any) -> Any:
        return signature_of(values.dtype)


def _add_to(builder: Any, count: Any, change: int) -> Any:
    """Returns what the count was."""
    before = builder.load(count)
    builder.store(builder.add(before, _WORD(change)), count)
    return before


@lower_builtin("numbakit.append", StackList, types.Any)
def _append(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    items, count = cgutils.unpack_tuple(builder, args[0], 2)
    builder.store(args[1], builder.gep(items, [_add_to(builder, count, 1)]))
    return context.get_dummy_value()


@lower_builtin("numbakit.pop", StackList)
def _pop(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    last = builder.load(_place(builder, args[0], _WORD(-1)))
    _add_to(builder, builder.extract_value(args[0], 1), -1)
    return last


@lower_builtin("getiter", StackList)
def _iterate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    """An iterator is the end of the items, and a negative index that rises to 0."""
    items, count = builder.extract_value(args[0], 0), _len(context, builder, signature, args)
    return list_over(builder, builder.gep(items, [count]), builder.neg(count))


@lower_builtin("iternext", _Iterator)
@iternext_impl(RefType.UNTRACKED)
def _next(context: Any, builder: Any, signature: Any, args: Any, result: Any) -> None:
    end, index = cgutils.unpack_tuple(builder, args[0], 2)
    is_valid = cgutils.is_neg_int(builder, builder.load(index))
    result.set_valid(is_valid)
    with builder.if_then(is_valid):
        result.yield_(builder.load(builder.gep(end, [_add_to(builder, index, 1)])))


class _Kept(types.Opaque):
    """A count and that many integers on the heap, which become a tuple once."""


register_model(_Kept)(models.OpaqueModel)


@intrinsic
def kept_for_error(typer: Any, values: Any) -> Any:
    """`tuple(values)` as an argument of an exception, which is made once the stack is gone."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        items, count = builder.extract_value(args[0], 0), _len(context, builder, signature, args)
        kept = context.nrt.allocate(builder, builder.shl(builder.add(count, _WORD(1)), _WORD(3)))
        words = builder.bitcast(kept, _WORD.as_pointer())
        builder.store(count, words)
        cgutils.raw_memcpy(builder, builder.gep(words, [_WORD(1)]), items, count, 8)
        return kept

    return _Kept("KeptInts")(INTS), emit


@box(_Kept)
def _box_kept(kind: _Kept, kept: Any, boxer: Any) -> Any:
    builder, python = boxer.builder, boxer.pyapi
    words = builder.bitcast(kept, _WORD.as_pointer())
    count = builder.load(words)
    values = python.list_new(count)
    with cgutils.for_range(builder, count) as loop:
        value = builder.load(builder.gep(words, [builder.add(loop.index, _WORD(1))]))
        python.list_setitem(values, loop.index, python.long_from_longlong(value))
    boxer.context.nrt.free(builder, kept)
    result = python.sequence_tuple(values)
    python.decref(values)
    return result
