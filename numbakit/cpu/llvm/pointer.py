"""Typed pointers: `p + n`, `p[n]` and `p[n] = x`, counted in elements, at any alignment."""

import operator
from typing import Annotated, Any, TypeAlias

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import intrinsic, lower_builtin, models, register_model

CACHE_LINE = 64

# Annotations for arguments that are arrays in Python and pointers in compiled code.
Bytes: TypeAlias = Annotated[Any, types.uint8]
Ints: TypeAlias = Annotated[Any, types.int64]
Items: TypeAlias = Annotated[Any, "of the dtype that the routine is specialised for"]


class Pointer(types.Type):
    def __init__(self, dtype: Any) -> None:
        self.dtype = dtype
        super().__init__(f"Pointer({dtype})")


@register_model(Pointer)
class _PointerModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Pointer) -> None:
        super().__init__(manager, kind, manager.lookup(kind.dtype).get_value_type().as_pointer())


def call_llvm(builder: Any, name: str, result: Any, *args: Any) -> Any:
    """Call an LLVM intrinsic or a C function by name."""
    signature = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), args)


def _define(function: Any, signature_for: Any, emit: Any, *more: Any) -> None:
    """Give the operator `function` a meaning for a pointer and an element count."""

    @infer_global(function)
    class Typing(AbstractTemplate):
        key = function

        def generic(self, args: Any, kws: Any) -> Any:
            if isinstance(args[0], Pointer) and isinstance(args[1], types.Integer):
                return signature_for(args[0])

    @lower_builtin(function, Pointer, types.Integer, *more)
    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return emit(builder, builder.gep(args[0], [args[1]]), *args[2:])


def _assign(builder: Any, at: Any, value: Any) -> None:
    builder.store(value, at, align=1)


_define(operator.add, lambda p: p(p, types.int64), lambda _, at: at)
_define(operator.iadd, lambda p: p(p, types.int64), lambda _, at: at)
_define(operator.getitem, lambda p: p.dtype(p, types.int64), lambda b, at: b.load(at, align=1))
_define(operator.setitem, lambda p: types.void(p, types.int64, p.dtype), _assign, types.Any)


@intrinsic(prefer_literal=True)
def stack(typer: Any, dtype: Any, count: Any) -> Any:
    """Room for a constant number of elements, until the calling function returns."""
    kind = Pointer(dtype.instance_type)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        element = context.get_value_type(kind.dtype)
        room = cgutils.alloca_once(builder, element, size=count.literal_value)
        room.align = CACHE_LINE
        return room

    return kind(dtype, count), emit


@intrinsic
def pointer_to(typer: Any, dtype: Any, place: Any) -> Any:
    """An address, or another pointer, as a pointer to `dtype`."""
    kind = Pointer(dtype.instance_type)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        convert = builder.inttoptr if isinstance(place, types.Integer) else builder.bitcast
        return convert(args[1], context.get_value_type(kind))

    return kind(dtype, place), emit


@intrinsic
def address_of(typer: Any, pointer: Any) -> Any:
    return types.int64(pointer), lambda _, builder, __, args: builder.ptrtoint(
        *args, ir.IntType(64)
    )


@intrinsic(prefer_literal=True)
def row_starts(typer: Any, pointer: Any, stride: Any, count: Any) -> Any:
    """A constant number of pointers, `stride` apart, that each keep a register of their own.

    If LLVM can see how they are related, it derives one from another inside the loop.
    """

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        first, step, _ = args
        rows = [
            builder.gep(first, [builder.mul(step, step.type(n))])
            for n in range(count.literal_value)
        ]
        identity = ir.FunctionType(first.type, [first.type])
        hidden = [builder.asm(identity, "", "=r,0", [row], side_effect=False) for row in rows]
        return cgutils.pack_array(builder, hidden)

    return types.UniTuple(pointer, count.literal_value)(pointer, types.int64, count), emit


@intrinsic
def keep_rolled(typer: Any) -> Any:
    """Stop LLVM unrolling the enclosing loop, which costs a short one more than it saves."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.asm(ir.FunctionType(ir.VoidType(), []), "", "", [], side_effect=True)

    return types.void(), emit


def _prefetcher(locality: int) -> Any:
    @intrinsic
    def fetch(typer: Any, pointer: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
            read, level, data = (cgutils.int32_t(flag) for flag in (0, locality, 1))
            at = builder.bitcast(args[0], cgutils.voidptr_t)
            call_llvm(builder, "llvm.prefetch.p0", ir.VoidType(), at, read, level, data)

        return types.void(pointer), emit

    return fetch


# Each starts fetching a cache line, and is harmless at any address. `prefetch_far` stops short of
# L1, whose few miss buffers would limit how many lines are on their way from memory.
prefetch, prefetch_far = _prefetcher(3), _prefetcher(1)


@intrinsic
def copy_items(typer: Any, target: Any, source: Any, count: Any) -> Any:
    """C's memcpy, counted in elements."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        cgutils.raw_memcpy(builder, *args, target.dtype.bitwidth // 8)

    return types.void(target, source, types.int64), emit


@intrinsic
def zero_items(typer: Any, target: Any, count: Any) -> Any:
    """C's memset to zero, counted in elements."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        size = builder.mul(args[1], args[1].type(target.dtype.bitwidth // 8))
        cgutils.memset(builder, args[0], size, 0)

    return types.void(target, types.int64), emit


@intrinsic
def swap_bytes(typer: Any, value: Any) -> Any:
    return value(value), lambda _, builder, __, args: builder.bswap(*args)
