"""Vectors of narrow numbers: halves that widen to float32, and dot products of bytes."""

from collections.abc import Sequence

from llvmlite import ir

from numbakit.compiler import target
from numbakit.compiler.emitting import Function
from numbakit.compiler.operands import Lanes, Word

_X86_PAIRS = {
    256: ("llvm.x86.avx2.pmadd.ub.sw", "llvm.x86.avx2.pmadd.wd"),
    512: ("llvm.x86.avx512.pmaddubs.w.512", "llvm.x86.avx512.pmaddw.d.512"),
}


def load_halves(function: Function, addresses: Sequence[Word], widths: Sequence[int]) -> Lanes:
    """Finite float16s, as float32s."""
    if target.converts_halves():
        halves = function.load(addresses, widths, element=ir.HalfType())
        return halves.converted("fpext", ir.FloatType())
    bits = function.load(addresses, widths, element=ir.IntType(16)).converted(
        "sext", ir.IntType(32)
    )
    return (bits << 13 & -0x70002000).from_bits() * 2.0**112  # between the exponents' biases


def _in_lanes_of(bits: int, x: Lanes) -> Lanes:
    """The same bits, cut up anew."""
    kind = ir.VectorType(ir.IntType(bits), 8 * target.vector_unit().register_bytes // bits)
    return x.each(lambda part: x.builder.bitcast(part, kind))


def _by_vnni(total: Lanes, a: Lanes, b: Lanes) -> Lanes:
    bits = 8 * target.vector_unit().register_bytes
    return total.external(f"llvm.x86.avx512.vpdpbusd.{bits}", b, a)


def _by_sdot(total: Lanes, a: Lanes, b: Lanes) -> Lanes:
    operands = _in_lanes_of(8, a), _in_lanes_of(8, b)
    return total.external("llvm.aarch64.neon.sdot.v4i32.v16i8", *operands)


def _by_pairs(total: Lanes, a: Lanes, b: Lanes) -> Lanes:
    """No pair of products exceeds 255 * 128, so none saturates."""
    to_pairs, to_fours = _X86_PAIRS[8 * target.vector_unit().register_bytes]
    pairs = _in_lanes_of(8, b).external(to_pairs, _in_lanes_of(8, a), like=_in_lanes_of(16, a))
    return total + pairs.external(to_fours, 1, like=total)


def _signed_halves(bits: int, x: Lanes) -> tuple[Lanes, Lanes]:
    """The low and the high half of each lane of so many bits."""
    x = _in_lanes_of(bits, x)
    return x << bits // 2 >> bits // 2, x >> bits // 2


def _by_shifts(total: Lanes, a: Lanes, b: Lanes) -> Lanes:
    (a_even, a_odd), (b_even, b_odd) = _signed_halves(16, a), _signed_halves(16, b)
    low, high = _signed_halves(32, a_even * b_even + a_odd * b_odd)
    return total + low + high


_FORMS = {
    target.VNNI: _by_vnni,
    target.SDOT: _by_sdot,
    target.PAIRS: _by_pairs,
    target.SHIFTS: _by_shifts,
}


def add_dots(total: Lanes, a: Lanes, b: Lanes) -> Lanes:
    """`total + a * b` in whole registers, exactly, with four bytes to a lane of `a` and `b`.

    Those of `b` are within [-127, 127], plus `byte_dots().weight_offset`. The sizes of each two
    neighbours in `a` must add up to at most 128.
    """
    return _FORMS[target.byte_dots()](total, a, b)
