"""A vector type with operators, so that a kernel reads like its equations.

A vector may have any number of lanes: LLVM spreads it over as many registers as the target needs.
A *kind* is a Numba type: a `Vector`, or a tuple of them, whose members lie a stride apart in
memory.
"""

import math
import operator
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from numbakit.cpu.llvm.pointer import call_llvm

_FUSE = ("contract",)  # the one fast-math flag that keeps NaN, infinity and the order of sums


class Vector(types.Type):
    def __init__(self, dtype: Any, lanes: int) -> None:
        self.dtype, self.lanes = dtype, lanes
        super().__init__(f"Vector({dtype}, {lanes})")

    def times(self, count: int) -> Any:
        """The kind of a tuple of `count` such vectors."""
        return types.UniTuple(self, count) if count else types.Tuple(())


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Vector) -> None:
        element = manager.lookup(kind.dtype).get_value_type()
        super().__init__(manager, kind, ir.VectorType(element, kind.lanes))


def _suffix(vector: Any) -> str:
    return f"v{vector.count}{vector.element.intrinsic_name}"


def _call(builder: Any, name: str, *args: Any) -> Any:
    return call_llvm(builder, f"llvm.{name}.{_suffix(args[0].type)}", args[0].type, *args)


def _broadcast(builder: Any, scalar: Any, lanes: int) -> Any:
    blank = ir.VectorType(scalar.type, lanes)(None)
    first = builder.insert_element(blank, scalar, cgutils.int32_t(0))
    return builder.shuffle_vector(first, blank, ir.VectorType(cgutils.int32_t, lanes)(None))


def _lanewise(function: Any, emit_float: Any, emit_integer: Any = None) -> None:
    """Extend a function of two numbers to vectors. A scalar operand takes the vector's dtype."""

    @type_callable(function)
    def typing(context: Any) -> Any:
        return lambda a, b: next((kind for kind in (a, b) if isinstance(kind, Vector)), None)

    @lower_builtin(function, Vector, Vector)
    @lower_builtin(function, Vector, types.Number)
    @lower_builtin(function, types.Number, Vector)
    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        result = signature.return_type
        operands = [
            arg
            if kind == result
            else _broadcast(builder, context.cast(builder, arg, kind, result.dtype), result.lanes)
            for arg, kind in zip(args, signature.args, strict=True)
        ]
        emit = emit_float if isinstance(result.dtype, types.Float) else emit_integer
        return emit(builder, *operands)


_lanewise(operator.add, lambda ll, a, b: ll.fadd(a, b, flags=_FUSE), lambda ll, a, b: ll.add(a, b))
_lanewise(operator.sub, lambda ll, a, b: ll.fsub(a, b, flags=_FUSE))
_lanewise(operator.mul, lambda ll, a, b: ll.fmul(a, b, flags=_FUSE))
_lanewise(operator.truediv, lambda ll, a, b: ll.fdiv(a, b))
_lanewise(math.copysign, lambda ll, a, b: _call(ll, "copysign", a, b))
# As in Python, min and max keep a NaN in their first argument.
_lanewise(min, lambda ll, a, b: ll.select(ll.fcmp_ordered("<", b, a), b, a))
_lanewise(max, lambda ll, a, b: ll.select(ll.fcmp_ordered(">", b, a), b, a))


@intrinsic
def zero_where_greater(typer: Any, value: Any, a: Any, b: Any) -> Any:
    """`0 if a > b else value`, lane by lane."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.select(builder.fcmp_ordered(">", *args[1:]), args[0].type(None), args[0])

    return value(value, a, b), emit


@intrinsic
def bits_shifted_left(typer: Any, value: Any, places: Any) -> Any:
    """The floats whose bit patterns are those of `value`, shifted."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        word = ir.IntType(value.dtype.bitwidth)
        bits = builder.bitcast(args[0], ir.VectorType(word, value.lanes))
        by = _broadcast(builder, builder.trunc(args[1], word), value.lanes)
        return builder.bitcast(builder.shl(bits, by), args[0].type)

    return value(value, types.int64), emit


@intrinsic
def zeros(typer: Any, kind: Any) -> Any:
    result = kind.instance_type
    return result(kind), lambda context, *_: context.get_value_type(result)(None)


@intrinsic
def add_each(typer: Any, these: Any, those: Any) -> Any:
    """The sums of two tuples of vectors, member by member."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        members = (cgutils.unpack_tuple(builder, arg) for arg in args)
        return cgutils.pack_array(builder, list(map(_adder(builder, these), *members)))

    return these(these, those), emit


@intrinsic
def add_outer(typer: Any, totals: Any, factors: Any, k: Any, row: Any) -> Any:
    """`totals[r] + factors[r][k] * row` for each r: fused if the target can, and always alike."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        sums = []
        for r, total in enumerate(cgutils.unpack_tuple(builder, args[0])):
            scalar = builder.load(builder.gep(builder.extract_value(args[1], r), [args[2]]))
            factor = _broadcast(builder, scalar, row.lanes)
            sums.append(_call(builder, "fmuladd", factor, args[3], total))
        return cgutils.pack_array(builder, sums)

    return totals(totals, factors, types.int64, row), emit


@intrinsic
def join(typer: Any, vectors: Any) -> Any:
    """One long vector from a tuple of 1, 2, 4, ... vectors."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        parts = cgutils.unpack_tuple(builder, args[0])
        while len(parts) > 1:
            both = _lane_numbers(2 * parts[0].type.count)
            pairs = zip(parts[::2], parts[1::2], strict=True)
            parts = [builder.shuffle_vector(low, high, both) for low, high in pairs]
        return parts[0]

    return Vector(vectors.dtype.dtype, vectors.dtype.lanes * len(vectors))(vectors), emit


@intrinsic
def transpose(typer: Any, vectors: Any) -> Any:
    """Transpose a square of n vectors of n lanes, by swapping ever smaller off-diagonal blocks."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        rows = cgutils.unpack_tuple(builder, args[0])
        n = block = len(rows)
        order = ir.VectorType(cgutils.int32_t, n)
        while block := block // 2:
            upper = order([n + lane - block if lane & block else lane for lane in range(n)])
            lower = order([n + lane if lane & block else lane + block for lane in range(n)])
            rows = [
                builder.shuffle_vector(
                    rows[r & ~block], rows[r | block], lower if r & block else upper
                )
                for r in range(n)
            ]
        return cgutils.pack_array(builder, rows)

    return vectors(vectors), emit


@intrinsic(prefer_literal=True)
def pick_bytes(typer: Any, instruction: Any, data: Any, order: Any, others: Any) -> Any:
    """`data[order[n]]` in each lane n, or `others[n]` where `order[n]` has its top bit set."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        picked = call_llvm(builder, instruction.literal_value, args[1].type, args[1], args[2])
        return builder.select(_top_bits(builder, args[2]), args[3], picked)

    return data(instruction, data, order, others), emit


@intrinsic
def store_flagged(typer: Any, pointer: Any, value: Any, flags: Any) -> Any:
    """Write only the lanes whose flag has its top bit set."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        _store(builder, args[0], args[1], _top_bits(builder, args[2]))

    return types.void(pointer, value, flags), emit


@intrinsic
def convert(typer: Any, kind: Any, value: Any) -> Any:
    """A vector with wider or narrower floats, or as it is."""
    result = kind.instance_type

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        if result == value:
            return args[1]
        resize = builder.fpext if result.dtype.bitwidth > value.dtype.bitwidth else builder.fptrunc
        return resize(args[1], context.get_value_type(result))

    return result(kind, value), emit


@intrinsic
def sum_each(typer: Any, vectors: Any) -> Any:
    """One vector of the sums of n vectors of n lanes, each summed as a balanced tree."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        rows = cgutils.unpack_tuple(builder, args[0])
        n, order = len(rows), ir.VectorType(cgutils.int32_t, len(rows))
        add = _adder(builder, vectors)
        evens, odds = order(list(range(0, 2 * n, 2))), order(list(range(1, 2 * n, 2)))
        while len(rows) > 1:
            rows = [
                add(builder.shuffle_vector(a, b, evens), builder.shuffle_vector(a, b, odds))
                for a, b in zip(rows[::2], rows[1::2], strict=True)
            ]
        return rows[0]

    return vectors.dtype(vectors), emit


@intrinsic
def load(typer: Any, kind: Any, pointer: Any) -> Any:
    """Read a vector or a number, at any alignment and through a pointer to anything."""
    result = kind.instance_type

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _load(builder, context.get_value_type(result), args[1])

    return result(kind, pointer), emit


@intrinsic
def store(typer: Any, pointer: Any, value: Any) -> Any:
    return types.void(pointer, value), lambda _, builder, __, args: _store(builder, *args)


@intrinsic
def load_each(typer: Any, kind: Any, pointer: Any, stride: Any, count: Any) -> Any:
    """Read a tuple of vectors: the first `count` lanes of each, and zeros in the others."""
    result = kind.instance_type

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        if not len(result):
            return context.get_constant_undef(result)
        vector = context.get_value_type(result.dtype)
        slots = [cgutils.alloca_once(builder, vector) for _ in result]
        for mask in _branches_on_count(builder, args[3], vector.count):
            for n, slot in enumerate(slots):
                builder.store(
                    _load(builder, vector, _member(builder, args[1], args[2], n), mask), slot
                )
        return cgutils.pack_array(builder, [builder.load(slot) for slot in slots])

    return result(kind, pointer, types.int64, types.int64), emit


@intrinsic
def store_each(typer: Any, pointer: Any, stride: Any, vectors: Any, count: Any) -> Any:
    """Write the first `count` lanes of each of a tuple of vectors."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        if not len(vectors):
            return
        for mask in _branches_on_count(builder, args[3], vectors.dtype.lanes):
            for n, vector in enumerate(cgutils.unpack_tuple(builder, args[2])):
                _store(builder, _member(builder, args[0], args[1], n), vector, mask)

    return types.void(pointer, types.int64, vectors, types.int64), emit


def _adder(builder: Any, vectors: Any) -> Any:
    return builder.fadd if isinstance(vectors.dtype.dtype, types.Float) else builder.add


def _top_bits(builder: Any, vector: Any) -> Any:
    return builder.icmp_signed("<", vector, vector.type(None))


def _member(builder: Any, pointer: Any, stride: Any, number: int) -> Any:
    return builder.gep(pointer, [builder.mul(stride, stride.type(number))])


def _lane_numbers(lanes: int) -> Any:
    return ir.VectorType(cgutils.int32_t, lanes)(list(range(lanes)))


def _branches_on_count(builder: Any, count: Any, lanes: int) -> Any:
    """Yield no mask in the branch for whole vectors, then a mask in the slower one for the rest."""
    is_whole = builder.icmp_signed(">=", count, count.type(lanes))
    with builder.if_else(is_whole, likely=True) as (whole, partial):
        with whole:
            yield None
        with partial:
            limit = _broadcast(builder, builder.trunc(count, cgutils.int32_t), lanes)
            yield builder.icmp_signed("<", _lane_numbers(lanes), limit)


def _load(builder: Any, kind: Any, pointer: Any, mask: Any = None) -> Any:
    at = builder.bitcast(pointer, kind.as_pointer())
    if mask is None:
        return builder.load(at, align=1)
    name = f"llvm.masked.load.{_suffix(kind)}.p0"
    return call_llvm(builder, name, kind, at, cgutils.int32_t(1), mask, kind(None))


def _store(builder: Any, pointer: Any, value: Any, mask: Any = None) -> None:
    at = builder.bitcast(pointer, value.type.as_pointer())
    if mask is None:
        builder.store(value, at, align=1)
    else:
        name = f"llvm.masked.store.{_suffix(value.type)}.p0"
        call_llvm(builder, name, ir.VoidType(), value, at, cgutils.int32_t(1), mask)
