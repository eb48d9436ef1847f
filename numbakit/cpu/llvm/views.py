"""Numba's arrays as `View`s, whose rank and dtype are data, and the memory for new ones."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.imputils import for_iter
from numba.extending import intrinsic
from numba.np.arrayobj import populate_array

from numbakit.cpu.llvm.lists import make_list
from numbakit.cpu.llvm.pointer import Ints

_WORD = ir.IntType(64)
_ALIGNMENT = 64


class View(NamedTuple):
    """It does not keep its memory alive."""

    data: int
    shape: list[int]
    strides: list[int]
    itemsize: int


class Out(NamedTuple):
    """Where a result goes. Unless that is given, the view's lists are there to be filled in."""

    array: View
    is_given: bool
    owner: Ints  # gets the memory of a new result


class Scratch(NamedTuple):
    """Temporary memory, which a procedure's caller frees however the call ends."""

    last_block: Ints  # each block begins with the address of the one before


class Views(NamedTuple):
    """Any number of arrays of one rank and dtype."""

    rows: Ints  # for each, its address, its shape and its strides
    length: int
    rank: int
    itemsize: int


def _struct(builder: Any, *members: Any) -> Any:
    return cgutils.make_anonymous_struct(builder, members)


def _view(builder: Any, data: Any, shape: Any, strides: Any, itemsize: int) -> Any:
    lists = (make_list(builder, _WORD, values, room=1) for values in (shape, strides))
    return _struct(builder, data, *lists, _WORD(itemsize))


def _itemsize(context: Any, dtype: Any) -> int:
    return int(context.get_abi_sizeof(context.get_data_type(dtype)))


def _layout(context: Any, builder: Any, kind: Any, value: Any) -> tuple[Any, Any, Any]:
    array = context.make_array(kind)(context, builder, value)
    shape, strides = (cgutils.unpack_tuple(builder, each) for each in (array.shape, array.strides))
    return builder.ptrtoint(array.data, _WORD), shape, strides


def view_of(context: Any, builder: Any, kind: Any, value: Any) -> Any:
    """The view of an array, a number, or a tuple of numbers of one type."""
    if isinstance(kind, types.Array):
        layout = _layout(context, builder, kind, value)
        return _view(builder, *layout, _itemsize(context, kind.dtype))
    place = cgutils.alloca_once_value(builder, context.get_value_as_data(builder, kind, value))
    data, is_tuple = builder.ptrtoint(place, _WORD), isinstance(kind, types.UniTuple)
    size = _itemsize(context, kind.dtype if is_tuple else kind)
    return _view(
        builder, data, [_WORD(len(kind))] if is_tuple else [], [_WORD(size)] * is_tuple, size
    )


def views_of(context: Any, builder: Any, kind: Any, value: Any, scratch: Any) -> Any:
    """The views of a tuple or a list of arrays."""
    is_tuple = isinstance(kind, types.BaseTuple)
    first = kind[0] if is_tuple else kind.iterator_type.yield_type
    words, counter = 1 + 2 * first.ndim, context.typing_context.resolve_value_type(len)
    counting = counter.get_call_type(context.typing_context, (kind,), {})
    length = context.get_function(counter, counting)(builder, [value])

    def row(member: Any, array: Any) -> Any:
        data, shape, strides = _layout(context, builder, member, array)
        return cgutils.pack_array(builder, [data, *shape, *strides])

    if is_tuple:
        every = map(row, kind, cgutils.unpack_tuple(builder, value, len(kind)))
        rows = cgutils.alloca_once_value(builder, cgutils.pack_array(builder, list(every)))
    else:
        room = _borrow(context, builder, scratch, builder.mul(length, _WORD(8 * words)))
        rows = builder.inttoptr(room, ir.ArrayType(_WORD, words).as_pointer())
        cursor = cgutils.alloca_once_value(builder, rows)
        with for_iter(context, builder, kind, value) as loop:
            builder.store(row(first, loop.value), builder.load(cursor))
            builder.store(builder.gep(builder.load(cursor), [_WORD(1)]), cursor)
            context.nrt.decref(builder, first, loop.value)
    sizes = _WORD(first.ndim), _WORD(_itemsize(context, first.dtype))
    return _struct(builder, builder.bitcast(rows, _WORD.as_pointer()), length, *sizes)


def out_for(context: Any, builder: Any, kind: Any, given: Any) -> Any:
    """`given` is an array of the type `kind`, or None to have one made."""
    if given is None:
        blank = [_WORD(0)] * kind.ndim
        view = _view(builder, _WORD(0), blank, blank, _itemsize(context, kind.dtype))
    else:
        view = view_of(context, builder, kind, given)
    owner = cgutils.alloca_once_value(builder, _WORD(0))
    return _struct(builder, view, cgutils.bool_t(given is not None), owner)


def array_from(context: Any, builder: Any, kind: Any, out: Any) -> Any:
    """The array that was made for `out`. If none was, it may be released but not read."""
    _, shape, strides, itemsize = cgutils.unpack_tuple(builder, builder.extract_value(out, 0), 4)
    owner = builder.inttoptr(builder.load(builder.extract_value(out, 2)), cgutils.voidptr_t)
    data = cgutils.alloca_once_value(builder, cgutils.voidptr_t(None))
    with builder.if_then(cgutils.is_not_null(builder, owner), likely=True):
        builder.store(context.nrt.meminfo_data(builder, owner), data)

    def numbers(values: Any) -> list[Any]:
        items = builder.extract_value(values, 0)
        return [builder.load(builder.gep(items, [_WORD(n)])) for n in range(kind.ndim)]

    array = context.make_array(kind)(context, builder)
    first = builder.bitcast(builder.load(data), array.data.type)
    populate_array(array, first, numbers(shape), numbers(strides), itemsize, owner)
    return array._getvalue()


@intrinsic
def cut(typer: Any, whole: Any, axis: Any, start: Any, size: Any) -> Any:
    """The view of `size` positions from `start` on one axis, which need not be a constant."""
    kind = whole.copy(layout="A")

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        context.nrt.incref(builder, kind, args[0])
        data, shape, strides = _layout(context, builder, kind, args[0])
        for n in range(kind.ndim):
            is_cut = builder.icmp_signed("==", args[1], _WORD(n))
            shape[n] = builder.select(is_cut, args[3], shape[n])
            data = builder.add(
                data, builder.select(is_cut, builder.mul(args[2], strides[n]), _WORD(0))
            )
        part = context.make_array(kind)(context, builder, args[0])
        first = builder.inttoptr(data, part.data.type)
        populate_array(part, first, shape, strides, part.itemsize, part.meminfo, part.parent)
        return part._getvalue()

    return kind(kind, types.int64, types.int64, types.int64), emit


@intrinsic
def allocate_result(typer: Any, owner: Any, size: Any) -> Any:
    """The address of `size` bytes that Numba counts references to."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        memory = context.nrt.meminfo_alloc_aligned(builder, args[1], _ALIGNMENT)
        builder.store(builder.ptrtoint(memory, _WORD), args[0])
        return builder.ptrtoint(context.nrt.meminfo_data(builder, memory), _WORD)

    return types.int64(owner, types.int64), emit


def _borrow(context: Any, builder: Any, scratch: Any, size: Any) -> Any:
    last_block = builder.extract_value(scratch, 0)
    block = context.nrt.allocate(builder, builder.add(size, _WORD(_ALIGNMENT + 8)))
    builder.store(builder.load(last_block), builder.bitcast(block, last_block.type))
    start = builder.ptrtoint(block, _WORD)
    builder.store(start, last_block)
    return builder.and_(builder.add(start, _WORD(_ALIGNMENT + 7)), _WORD(-_ALIGNMENT))


@intrinsic
def borrow(typer: Any, scratch: Any, size: Any) -> Any:
    """The address of `size` bytes of scratch."""
    signature = types.int64(scratch, types.int64)
    return signature, lambda context, builder, _, args: _borrow(context, builder, *args)


@contextmanager
def lending_scratch(context: Any, builder: Any) -> Iterator[Any]:
    last_block = cgutils.alloca_once_value(builder, _WORD(0))
    yield cgutils.pack_array(builder, [last_block])
    test, free, done = (builder.append_basic_block(name) for name in ("test", "free", "done"))
    builder.branch(test)
    builder.position_at_end(test)
    block = builder.inttoptr(builder.load(last_block), last_block.type)
    builder.cbranch(cgutils.is_null(builder, block), done, free)
    builder.position_at_end(free)
    builder.store(builder.load(block), last_block)
    context.nrt.free(builder, builder.bitcast(block, cgutils.voidptr_t))
    builder.branch(test)
    builder.position_at_end(done)
