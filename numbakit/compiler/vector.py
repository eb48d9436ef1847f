"""A vector type for Numba's kernels.

A vector may have any number of lanes: LLVM spreads it over as many registers as the target needs.
A *kind* is a Numba type: a `Vector`, or a tuple of them, whose members lie a stride apart in
memory.
"""

import itertools
import operator
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from numbakit.compiler.operands import lane_numbers
from numbakit.compiler.primitives import WORD, Site, extending, primitive, represented_by


@represented_by(lambda manager, v: ir.VectorType(manager.lookup(v.dtype).get_value_type(), v.lanes))
class Vector(types.Type):
    def __init__(self, dtype: Any, lanes: int) -> None:
        self.dtype, self.lanes = dtype, lanes
        super().__init__(f"Vector({dtype}, {lanes})")

    def times(self, count: int) -> Any:
        """The kind of a tuple of `count` such vectors."""
        return types.UniTuple(self, count) if count else types.Tuple(())


def _like_first(*kinds: Any) -> Any:
    return kinds[0](*kinds)


def _of_given_kind(*kinds: Any) -> Any:
    return kinds[0].instance_type(*kinds)


def _suffix(vector: Any) -> str:
    return f"v{vector.count}{vector.element.intrinsic_name}"


def _broadcast(builder: Any, scalar: Any, lanes: int) -> Any:
    blank = ir.VectorType(scalar.type, lanes)(None)
    first = builder.insert_element(blank, scalar, cgutils.int32_t(0))
    return builder.shuffle_vector(first, blank, ir.VectorType(cgutils.int32_t, lanes)(None))


def _add(site: Site, a: Any, b: Any) -> Any:
    if isinstance(a.type.element, ir.IntType):
        return site.builder.add(a, b)
    return site.builder.fadd(a, b)


@extending(operator.add, lambda a, b: a(a, b) if a == b else None, Vector, Vector)
def _plus(site: Site, a: Any, b: Any) -> Any:
    return _add(site, a, b)


@primitive(lambda a, b, _: a(a, b, types.boolean))
def extreme(site: Site, a: Any, b: Any, is_greatest: Any) -> Any:
    """`np.maximum` or `np.minimum`, which both give NaN if they meet one."""
    builder, element = site.builder, site.result.dtype
    if isinstance(element, types.Float):
        compare, is_nan = builder.fcmp_ordered, builder.fcmp_unordered("uno", b, b)
    else:
        compare, is_nan = builder.icmp_signed if element.signed else builder.icmp_unsigned, None
    # This is one instruction on x86. Joined with the test for NaN, a single lane would branch.
    best = builder.select(builder.select(is_greatest, compare(">", b, a), compare("<", b, a)), b, a)
    return builder.select(is_nan, b, best) if is_nan else best


@primitive(_like_first)
def scaled(site: Site, value: Any, pointer: Any) -> Any:
    """Times the one number at `pointer`."""
    factor = _broadcast(
        site.builder, _load(site, value.type.element, pointer, None), value.type.count
    )
    is_integer = isinstance(value.type.element, ir.IntType)
    return (site.builder.mul if is_integer else site.builder.fmul)(value, factor)


@primitive(_of_given_kind)
def zeros(site: Site, kind: Any) -> Any:
    return site.llvm_type(site.result)(None)


@primitive(lambda kind, _: _of_given_kind(kind, kind.instance_type.dtype))
def filled(site: Site, kind: Any, number: Any) -> Any:
    return _broadcast(site.builder, number, site.result.lanes)


@primitive(_of_given_kind)
def resized(site: Site, kind: Any, value: Any) -> Any:
    """The first lanes of a vector, and zeros after its last."""
    order = lane_numbers(min(lane, value.type.count) for lane in range(site.result.lanes))
    return site.builder.shuffle_vector(value, value.type(None), order)


@primitive(_like_first)
def add_each(site: Site, these: Any, those: Any) -> Any:
    """The sums of two tuples of vectors, member by member."""
    pairs = zip(*(cgutils.unpack_tuple(site.builder, each) for each in (these, those)), strict=True)
    return cgutils.pack_array(site.builder, [_add(site, a, b) for a, b in pairs])


@primitive(_like_first)
def transpose(site: Site, vectors: Any) -> Any:
    """Transpose a square of n vectors of n lanes, by swapping ever smaller off-diagonal blocks."""
    rows, shuffle = cgutils.unpack_tuple(site.builder, vectors), site.builder.shuffle_vector
    n = block = len(rows)
    while block := block // 2:
        upper = lane_numbers([n + lane - block if lane & block else lane for lane in range(n)])
        lower = lane_numbers([n + lane if lane & block else lane + block for lane in range(n)])
        rows = [
            shuffle(rows[r & ~block], rows[r | block], lower if r & block else upper)
            for r in range(n)
        ]
    return cgutils.pack_array(site.builder, rows)


@primitive(lambda instruction, *vectors: vectors[0](instruction, *vectors), literal=True)
def pick_bytes(site: Site, instruction: Any, data: Any, order: Any, others: Any) -> Any:
    """`data[order[n]]` in each lane n, or `others[n]` where `order[n]` has its top bit set."""
    picked = site.call(site.kinds[0].literal_value, data.type, data, order)
    return site.builder.select(_top_bits(site, order), others, picked)


@primitive(lambda *kinds: types.void(*kinds))
def store_flagged(site: Site, pointer: Any, value: Any, flags: Any) -> None:
    """Write only the lanes whose flag has its top bit set."""
    store(site, pointer, value, _top_bits(site, flags))


@primitive(_of_given_kind)
def convert(site: Site, kind: Any, value: Any) -> Any:
    """A vector with wider or narrower floats, or as it is."""
    if site.result == site.kinds[1]:
        return value
    widens = site.result.dtype.bitwidth > site.kinds[1].dtype.bitwidth
    resize = site.builder.fpext if widens else site.builder.fptrunc
    return resize(value, site.llvm_type(site.result))


@primitive(lambda bits: Vector(types.float32, bits.lanes)(bits))
def widen_halves(site: Site, bits: Any) -> Any:
    """From the bits of float16s. This and the next need `target.converts_halves`."""
    halves = site.builder.bitcast(bits, ir.VectorType(ir.HalfType(), bits.type.count))
    return site.builder.fpext(halves, site.llvm_type(site.result))


@primitive(lambda singles: Vector(types.uint16, singles.lanes)(singles))
def round_to_halves(site: Site, singles: Any) -> Any:
    halves = site.builder.fptrunc(singles, ir.VectorType(ir.HalfType(), singles.type.count))
    return site.builder.bitcast(halves, site.llvm_type(site.result))


@primitive(lambda vectors: vectors.dtype(vectors))
def sum_each(site: Site, vectors: Any) -> Any:
    """One vector of the sums of n vectors of n lanes, each summed as a balanced tree."""
    rows, shuffle = cgutils.unpack_tuple(site.builder, vectors), site.builder.shuffle_vector
    evens, odds = (lane_numbers(range(first, 2 * len(rows), 2)) for first in (0, 1))
    while len(rows) > 1:
        pairs = zip(rows[::2], rows[1::2], strict=True)
        rows = [_add(site, shuffle(a, b, evens), shuffle(a, b, odds)) for a, b in pairs]
    return rows[0]


@primitive(_of_given_kind)
def load(site: Site, kind: Any, pointer: Any) -> Any:
    """Read a vector or a number, at any alignment and through a pointer to anything."""
    return _load(site, site.llvm_type(site.result), pointer, None)


@primitive(lambda *kinds: types.void(*kinds))
def store(site: Site, pointer: Any, value: Any, mask: Any = None) -> None:
    at = site.builder.bitcast(pointer, value.type.as_pointer())
    if mask is None:
        site.builder.store(value, at, align=1)
    else:
        name = f"llvm.masked.store.{_suffix(value.type)}.p0"
        site.call(name, ir.VoidType(), value, at, cgutils.int32_t(1), mask)


@primitive(lambda kind, pointer, *_: _of_given_kind(kind, pointer, types.int64, types.int64))
def load_each(site: Site, kind: Any, pointer: Any, stride: Any, count: Any) -> Any:
    """Read a tuple of vectors: the first `count` lanes of each, and zeros in the others."""
    if not len(site.result):
        return site.context.get_constant_undef(site.result)
    builder, vector = site.builder, site.llvm_type(site.result.dtype)
    slots = [cgutils.alloca_once(builder, vector) for _ in site.result]
    for mask in _branches_on_count(builder, count, vector.count):
        for n, slot in enumerate(slots):
            builder.store(_load(site, vector, _member(builder, pointer, stride, n), mask), slot)
    return cgutils.pack_array(builder, [builder.load(slot) for slot in slots])


@primitive(_of_given_kind)
def load_interleaved(site: Site, kind: Any, pointer: Any, offsets: Any) -> Any:
    """A vector that takes its lanes in turn from those at each of a tuple of offsets."""
    builder, count, whole = site.builder, len(site.kinds[2]), site.llvm_type(site.result)
    part = ir.VectorType(whole.element, whole.count // count)
    places = [builder.gep(pointer, [at]) for at in cgutils.unpack_tuple(builder, offsets)]
    parts = [_load(site, part, place, None) for place in places]
    while len(parts) > 1:  # LLVM knows this pattern: all end to end, and then one shuffle
        both, blank = lane_numbers(range(2 * parts[0].type.count)), parts[0].type(ir.Undefined)
        pairs = itertools.zip_longest(parts[::2], parts[1::2], fillvalue=blank)
        parts = [builder.shuffle_vector(a, b, both) for a, b in pairs]
    order = lane_numbers(n % count * part.count + n // count for n in range(whole.count))
    return builder.shuffle_vector(parts[0], parts[0].type(ir.Undefined), order)


@primitive(lambda pointer, _, vectors, __: types.void(pointer, types.int64, vectors, types.int64))
def store_each(site: Site, pointer: Any, stride: Any, vectors: Any, count: Any) -> None:
    """Write the first `count` lanes of each of a tuple of vectors."""
    if len(site.kinds[2]):
        for mask in _branches_on_count(site.builder, count, site.kinds[2].dtype.lanes):
            for n, vector in enumerate(cgutils.unpack_tuple(site.builder, vectors)):
                store(site, _member(site.builder, pointer, stride, n), vector, mask)


def _top_bits(site: Site, vector: Any) -> Any:
    return site.builder.icmp_signed("<", vector, vector.type(None))


def _member(builder: Any, pointer: Any, stride: Any, number: int) -> Any:
    return builder.gep(pointer, [builder.mul(stride, WORD(number))])


def _branches_on_count(builder: Any, count: Any, lanes: int) -> Any:
    """Yield no mask in the branch for whole vectors, then a mask in the slower one for the rest."""
    is_whole = builder.icmp_signed(">=", count, WORD(lanes))
    with builder.if_else(is_whole, likely=True) as (whole, partial):
        with whole:
            yield None
        with partial:
            limit = _broadcast(builder, builder.trunc(count, cgutils.int32_t), lanes)
            yield builder.icmp_signed("<", lane_numbers(range(lanes)), limit)


def _load(site: Site, kind: Any, pointer: Any, mask: Any) -> Any:
    at = site.builder.bitcast(pointer, kind.as_pointer())
    if mask is None:
        return site.builder.load(at, align=1)
    name = f"llvm.masked.load.{_suffix(kind)}.p0"
    return site.call(name, kind, at, cgutils.int32_t(1), mask, kind(None))
