"""How arguments reach a kernel: a Python tuple becomes a *frame* of 64-bit words.

An array gives its data pointer, a number its value, and a nested tuple its own words. Compiled
code reads the words back by name, as the fields of a NamedTuple. No array is typed or checked on
the way, so a call costs a fraction of a microsecond, and one launcher serves every kernel.
"""

import zlib
from typing import Any

import numpy as np
from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.core.typing.templates import AttributeTemplate, infer_getattr
from numba.extending import (
    NativeValue,
    intrinsic,
    lower_getattr_generic,
    models,
    register_model,
    unbox,
)

from numbakit.cpu.llvm.pointer import Pointer, call_llvm

MAX_WORDS = 4096
_WORD = ir.IntType(64)
# A Python object's header ends with its type, and an array's data pointer comes next.
_TYPE_OFFSET, _DATA_OFFSET = object.__basicsize__ - 8, object.__basicsize__
_TUPLE_SUBCLASS_FLAG = 1 << 26

binding.add_symbol("numbakit.ndarray", id(np.ndarray))


class Frame(types.Type):
    """A pointer to words, with a name and a type for each. A field may be a frame itself."""

    def __init__(self, name: str, fields: dict[str, Any]) -> None:
        self.fields: dict[str, tuple[int, Any]] = {}
        self.words = 0
        for field, kind in fields.items():
            self.fields[field] = self.words, kind
            self.words += kind.words if isinstance(kind, Frame) else 1
        # Numba tells types apart by name, and names symbols after them.
        super().__init__(f"{name}{zlib.crc32(repr(fields).encode()):x}")


ANY_FRAME = Frame("any", {})


@register_model(Frame)
class _FrameModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Frame) -> None:
        super().__init__(manager, kind, _WORD.as_pointer())


@infer_getattr
class _Fields(AttributeTemplate):
    key = Frame

    def generic_resolve(self, frame: Frame, field: str) -> Any:
        return frame.fields[field][1] if field in frame.fields else None


@lower_getattr_generic(Frame)
def _read_field(context: Any, builder: Any, frame: Frame, words: Any, field: str) -> Any:
    offset, kind = frame.fields[field]
    at = builder.gep(words, [_WORD(offset)])
    if isinstance(kind, Frame):
        return at
    value = builder.load(builder.bitcast(at, context.get_value_type(kind).as_pointer()))
    # Frames never change, so a field may stay in a register across stores.
    value.set_metadata("invariant.load", builder.module.add_metadata([]))
    return value


@unbox(Frame)
def _flatten(frame: Frame, outer: Any, unboxer: Any) -> Any:
    builder, python = unboxer.builder, unboxer.pyapi
    words = cgutils.alloca_once(builder, _WORD, size=MAX_WORDS)
    cursor = cgutils.alloca_once_value(builder, words)

    def word_at(item: Any, offset: int) -> Any:
        return builder.load(cgutils.pointer_add(builder, item, offset, _WORD.as_pointer()))

    def has_type(item: Any, symbol: str) -> Any:
        wanted = builder.ptrtoint(python.get_c_object(symbol), _WORD)
        return builder.icmp_unsigned("==", word_at(item, _TYPE_OFFSET), wanted)

    def is_tuple(item: Any) -> Any:
        kind = builder.inttoptr(word_at(item, _TYPE_OFFSET), python.pyobj)
        flags = call_llvm(builder, "PyType_GetFlags", python.ulong, kind)
        return cgutils.is_true(builder, builder.and_(flags, flags.type(_TUPLE_SUBCLASS_FLAG)))

    def push(word: Any) -> None:
        at = builder.load(cursor)
        builder.store(word, at)
        builder.store(builder.gep(at, [_WORD(1)]), cursor)

    def push_number(item: Any) -> None:
        with builder.if_else(has_type(item, "PyFloat_Type")) as (real, integer):
            with real:
                push(builder.bitcast(python.float_as_double(item), _WORD))
            with integer:
                push(python.long_as_longlong(item))

    def push_members(members: Any, nested: bool) -> None:
        with cgutils.for_range(builder, python.tuple_size(members)) as loop:
            item = call_llvm(builder, "PyTuple_GetItem", python.pyobj, members, loop.index)
            with builder.if_else(has_type(item, "numbakit.ndarray")) as (array, other):
                with array:
                    push(word_at(item, _DATA_OFFSET))
                with other:
                    push_number(item) if nested else push_number_or_members(item)

    def push_number_or_members(item: Any) -> None:
        with builder.if_else(is_tuple(item)) as (members, number):
            with members:
                push_members(item, nested=True)
            with number:
                push_number(item)

    push_members(outer, nested=False)
    return NativeValue(words, is_error=python.c_api_error())


def flattened(values: tuple[Any, ...]) -> np.ndarray:
    """The words of a frame of arrays and integers, to keep. They do not keep the arrays alive."""
    members = (
        each for value in values for each in (value if isinstance(value, tuple) else [value])
    )
    return np.array([m.ctypes.data if type(m) is np.ndarray else m for m in members], np.int64)


@intrinsic
def frame_at(typer: Any, kind: Any, address: Any) -> Any:
    """Read the words at `address` as a frame."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.inttoptr(args[1], _WORD.as_pointer())

    return kind.instance_type(kind, types.int64), emit


@intrinsic
def frame_of(typer: Any, values: Any) -> Any:
    """The address of a tuple's words, on the stack. Its members are numbers, pointers or tuples."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        def words(kind: Any, value: Any) -> list[Any]:
            if isinstance(kind, types.BaseTuple):
                members = zip(kind, cgutils.unpack_tuple(builder, value, len(kind)), strict=True)
                return [word for member in members for word in words(*member)]
            if isinstance(kind, Pointer):
                return [builder.ptrtoint(value, _WORD)]
            if kind == types.float64:
                return [builder.bitcast(value, _WORD)]
            return [context.cast(builder, value, kind, types.int64)]

        frame = cgutils.pack_array(builder, words(values, args[0]))
        return builder.ptrtoint(cgutils.alloca_once_value(builder, frame), _WORD)

    return types.int64(values), emit


def _call(context: Any, builder: Any, function: Any, kinds: Any, packed: Any) -> Any:
    signature = ir.FunctionType(_WORD, [context.get_value_type(kind) for kind in kinds])
    callee = builder.inttoptr(function, signature.as_pointer())
    return builder.call(callee, cgutils.unpack_tuple(builder, packed))


def _widened(args: Any) -> Any:
    """Every integer is passed as a whole word."""
    kinds = [kind if isinstance(kind, Pointer | Frame) else types.int64 for kind in args]
    return types.StarArgTuple.from_types(kinds)


@intrinsic
def call(typer: Any, address: Any, *args: Any) -> Any:
    """Call the C function at `address` with integers, pointers and frames."""
    kinds = _widened(args)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _call(context, builder, args[0], kinds, args[1])

    return types.int64(types.int64, kinds), emit


def address_table(symbols: list[str]) -> Any:
    """A function for compiled code from n to the address of `symbols[n]`, safe to cache."""

    @intrinsic
    def lookup(typer: Any, number: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            opaque = ir.FunctionType(ir.VoidType(), [])
            entries = [cgutils.get_or_insert_function(builder.module, opaque, s) for s in symbols]
            table = cgutils.global_constant(builder, "table", ir.Constant.literal_array(entries))
            return builder.ptrtoint(builder.load(builder.gep(table, [_WORD(0), args[0]])), _WORD)

        return types.int64(types.int64), emit

    return lookup
