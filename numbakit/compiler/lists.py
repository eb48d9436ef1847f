"""Lists in a call's arena, which cost next to nothing. Numba's own cost two allocations each.

They take `len`, `if`, `for`, an index, a slice without a step, `+`, `+=`, `append`, `extend` and
`pop`, and if they hold integers or tuples of them, `!=`. No index is checked.
"""

import operator
import sys
from collections.abc import Sequence
from typing import Any

from numba import types
from numba.core import cgutils
from numba.core.errors import TypingError
from numba.core.imputils import RefType, iternext_impl
from numba.core.typeconv import Conversion
from numba.core.typing import signature as signature_of
from numba.core.typing.templates import AttributeTemplate, bound_function, infer_getattr
from numba.cpython.slicing import fix_slice, get_slice_length
from numba.extending import box, lower_builtin, lower_cast, models, register_model

from numbakit.compiler.arena import reserve
from numbakit.compiler.pointer import Pointer
from numbakit.compiler.primitives import WORD, Site, extending, lowering, primitive, represented_by

_ITEMS, _COUNT, _ROOM, _HEADER_WORDS = range(4)  # the room is in bytes
_FIRST_ROOM = 128
LIST_METHODS = "append", "extend", "pop"


@represented_by(lambda *_: WORD.as_pointer())
class List(types.IterableType):
    """An empty display has no dtype, until it meets a list that has or is appended to."""

    def __init__(self, dtype: Any) -> None:
        self.dtype = dtype
        super().__init__(f"ArenaList({dtype})")

    @property
    def iterator_type(self) -> Any:
        if self == EMPTY:
            raise TypingError("the items of this list have no type")
        return _Iterator(self)

    def unify(self, typer: Any, other: Any) -> Any:
        return other if self == EMPTY and isinstance(other, List) else None

    def can_convert_to(self, typer: Any, other: Any) -> Any:
        return Conversion.safe if self.unify(typer, other) else None


EMPTY, INTS = List(None), List(types.int64)
lower_cast(List, List)(lambda context, builder, source, target, header: header)


class _Iterator(types.SimpleIteratorType):
    def __init__(self, container: List) -> None:
        super().__init__(f"iter({container})", container.dtype)


@register_model(_Iterator)
class _IteratorModel(models.StructModel):
    """The end of the items, and a negative index that rises to 0."""

    def __init__(self, manager: Any, kind: Any) -> None:
        members = [("end", Pointer(kind.yield_type)), ("index", Pointer(types.int64))]
        super().__init__(manager, kind, members)


def without_literals(kind: Any) -> Any:
    if not isinstance(kind, types.BaseTuple):
        return types.unliteral(kind)
    members = list(map(without_literals, kind))
    return types.BaseTuple.from_types(members, getattr(kind, "instance_class", None))


def length(site: Site, header: Any) -> Any:
    return site.builder.load(site.at(header, _COUNT))


def items(site: Site, kind: List, header: Any) -> Any:
    address = site.builder.load(site.at(header, _ITEMS))
    return site.builder.inttoptr(address, site.llvm_type(kind.dtype).as_pointer())


def _item_bytes(site: Site, kind: List) -> int:
    return 0 if kind == EMPTY else site.context.get_abi_sizeof(site.llvm_type(kind.dtype))


def make_list(site: Site, kind: List, values: Sequence[Any] = ()) -> Any:
    builder, room = site.builder, max(_FIRST_ROOM, len(values) * _item_bytes(site, kind) + 7 & -8)
    address = reserve(site, WORD(8 * _HEADER_WORDS + room))
    header = builder.inttoptr(address, WORD.as_pointer())
    builder.store(builder.add(address, WORD(8 * _HEADER_WORDS)), site.at(header, _ITEMS))
    builder.store(WORD(len(values)), site.at(header, _COUNT))
    builder.store(WORD(room), site.at(header, _ROOM))
    for n, value in enumerate(values):
        builder.store(value, site.at(items(site, kind, header), n))
    return header


def _display(*kinds: Any) -> Any:
    kind = List(without_literals(kinds[0])) if kinds else EMPTY
    return kind(*[kind.dtype] * len(kinds))


@primitive(_display)
def new_list(site: Site, *values: Any) -> Any:
    """What a list display becomes."""
    return make_list(site, site.result, values)


@primitive(
    lambda values: (
        None if values == EMPTY else (values if isinstance(values, List) else INTS)(values)
    )
)
def as_list(site: Site, values: Any) -> Any:
    """A list as it is, or one of an integer or a tuple of them."""
    if isinstance(site.kinds[0], List):
        return values
    return make_list(site, INTS, [as_int64(site, *m) for m in site.members(site.kinds[0], values)])


@primitive(lambda number: types.int64(number))
def saturated(site: Site, number: Any) -> Any:
    return as_int64(site, site.kinds[0], number)


def as_int64(site: Site, kind: Any, value: Any) -> Any:
    word = site.context.cast(site.builder, value, kind, types.int64)
    if kind != types.uint64:
        return word
    # Left to wrap around, a huge number would count from the end.
    return site.builder.select(cgutils.is_neg_int(site.builder, word), WORD(sys.maxsize), word)


def lengthen(site: Site, kind: List, header: Any, more: Any) -> Any:
    """Gives a pointer to the `more` new items."""
    builder, count, size = site.builder, length(site, header), _item_bytes(site, kind)
    needed = builder.mul(builder.add(count, more), WORD(size))
    is_full = builder.icmp_signed(">", needed, builder.load(site.at(header, _ROOM)))
    with cgutils.if_unlikely(builder, is_full):
        old, room = items(site, kind, header), builder.and_(builder.shl(needed, WORD(1)), WORD(-8))
        builder.store(reserve(site, room), site.at(header, _ITEMS))
        builder.store(room, site.at(header, _ROOM))
        cgutils.raw_memcpy(builder, items(site, kind, header), old, count, size)
    builder.store(builder.add(count, more), site.at(header, _COUNT))
    return builder.gep(items(site, kind, header), [count])


def _add_items(site: Site, kind: List, header: Any, first: Any, count: Any) -> Any:
    place = lengthen(site, kind, header, count)
    cgutils.raw_memcpy(site.builder, place, first, count, _item_bytes(site, kind))
    return header


def _place(site: Site, header: Any, index: Any) -> Any:
    builder, from_end = site.builder, site.builder.add(index, length(site, header))
    position = builder.select(cgutils.is_neg_int(builder, index), from_end, index)
    return builder.gep(items(site, site.kinds[0], header), [position])


def _joined(these: List, those: List) -> Any:
    kind = those if these == EMPTY else these
    return None if kind == EMPTY else kind(kind, kind)


extending(len, lambda values: types.int64(values), List)(length)


@extending(bool, lambda values: types.boolean(values), List)
@extending(operator.truth, lambda values: types.boolean(values), List)
def _has_items(site: Site, header: Any) -> Any:
    return cgutils.is_true(site.builder, length(site, header))


@extending(
    operator.getitem,
    lambda v, _: v.dtype(v, types.int64) if v != EMPTY else None,
    List,
    types.Integer,
)
def _get(site: Site, header: Any, index: Any) -> Any:
    return site.builder.load(_place(site, header, index))


@extending(
    operator.setitem,
    lambda values, *_: types.void(values, types.int64, values.dtype) if values != EMPTY else None,
    *(List, types.Integer, types.Type),
)
def _set(site: Site, header: Any, index: Any, value: Any) -> None:
    site.builder.store(value, _place(site, header, index))


@extending(operator.getitem, lambda v, _: v(v, types.slice2_type), List, types.SliceType)
def _cut(site: Site, header: Any, bounds: Any) -> Any:
    builder, chosen = site.builder, site.context.make_helper(site.builder, site.kinds[1], bounds)
    fix_slice(builder, chosen, length(site, header))
    first, count = _place(site, header, chosen.start), get_slice_length(builder, chosen)
    return _add_items(site, site.result, make_list(site, site.result), first, count)


@extending(operator.iadd, _joined, List, List)
@lowering("numbakit.extend", List, List)
def _extend(site: Site, header: Any, more: Any) -> Any:
    kind = site.kinds[0]
    return _add_items(site, kind, header, items(site, kind, more), length(site, more))


@extending(operator.add, _joined, List, List)
def _concatenate(site: Site, these: Any, those: Any) -> Any:
    return _extend(site, _extend(site, make_list(site, site.result), these), those)


@extending(operator.ne, lambda values, _: types.boolean(values, values), List, List)
def _differ(site: Site, these: Any, those: Any) -> Any:
    builder, kind, count = site.builder, site.kinds[0], length(site, these)
    is_other_length = builder.icmp_signed("!=", count, length(site, those))
    size = builder.mul(count, WORD(_item_bytes(site, kind)))
    size = builder.select(is_other_length, WORD(0), size)
    starts = [
        builder.bitcast(items(site, kind, each), cgutils.voidptr_t) for each in (these, those)
    ]
    order = site.call("memcmp", cgutils.int32_t, *starts, size)
    return builder.or_(is_other_length, cgutils.is_true(builder, order))


@infer_getattr
class _Methods(AttributeTemplate):
    key = List

    @bound_function("numbakit.append")
    def resolve_append(self, values: List, args: Any, kws: Any) -> Any:
        kind = List(without_literals(args[0])) if values == EMPTY else values
        return signature_of(types.none, kind.dtype, recvr=kind)

    @bound_function("numbakit.extend")
    def resolve_extend(self, values: List, args: Any, kws: Any) -> Any:
        kind = args[0] if values == EMPTY else values
        return signature_of(kind, kind, recvr=kind)

    @bound_function("numbakit.pop")
    def resolve_pop(self, values: List, args: Any, kws: Any) -> Any:
        return None if values == EMPTY else signature_of(values.dtype)


@lowering("numbakit.append", List, types.Any)
def append(site: Site, header: Any, value: Any) -> None:
    site.builder.store(value, lengthen(site, site.kinds[0], header, WORD(1)))


@lowering("numbakit.pop", List)
def _pop(site: Site, header: Any) -> Any:
    last = _get(site, header, WORD(-1))
    site.builder.store(site.builder.sub(length(site, header), WORD(1)), site.at(header, _COUNT))
    return last


@lowering("getiter", List)
def _iterate(site: Site, header: Any) -> Any:
    builder, count = site.builder, length(site, header)
    end = builder.gep(items(site, site.kinds[0], header), [count])
    index = cgutils.alloca_once_value(builder, builder.neg(count))
    return cgutils.make_anonymous_struct(builder, [end, index])


@lower_builtin("iternext", _Iterator)
@iternext_impl(RefType.UNTRACKED)
def _next(context: Any, builder: Any, signature: Any, args: Any, result: Any) -> None:
    end, cursor = cgutils.unpack_tuple(builder, args[0], 2)
    index = builder.load(cursor)
    result.set_valid(cgutils.is_neg_int(builder, index))
    with builder.if_then(cgutils.is_neg_int(builder, index)):
        result.yield_(builder.load(builder.gep(end, [index])))
        builder.store(builder.add(index, WORD(1)), cursor)


@represented_by(lambda *_: WORD.as_pointer())
class _Saved(types.Type):
    """A count and that many integers on the heap, which become a tuple once."""


@primitive(lambda values: _Saved("SavedInts")(INTS))
def saved_for_error(site: Site, header: Any) -> Any:
    """`tuple(values)` as an argument of an exception, which is made once the arena is gone."""
    builder, count = site.builder, length(site, header)
    memory = site.context.nrt.allocate(builder, builder.shl(builder.add(count, WORD(1)), WORD(3)))
    words = builder.bitcast(memory, WORD.as_pointer())
    builder.store(count, words)
    cgutils.raw_memcpy(builder, site.at(words, 1), items(site, INTS, header), count, 8)
    return words


@box(_Saved)
def _box_saved(kind: _Saved, words: Any, boxer: Any) -> Any:
    builder, python = boxer.builder, boxer.pyapi
    count = builder.load(words)
    values = python.list_new(count)
    with cgutils.for_range(builder, count) as loop:
        value = builder.load(builder.gep(words, [builder.add(loop.index, WORD(1))]))
        python.list_setitem(values, loop.index, python.long_from_longlong(value))
    boxer.context.nrt.free(builder, builder.bitcast(words, cgutils.voidptr_t))
    result = python.sequence_tuple(values)
    python.decref(values)
    return result
