"""What the activations need of vectors: `tanh` and `sigmoid` are within 4 ulp, and keep NaN."""

import math
from typing import Any

import numpy as np
from numba.extending import overload
from numpy.polynomial import Chebyshev, Polynomial

from numbakit.cells.activations import exp, if_greater, tanh
from numbakit.compiler.jit import HELPER_OPTIONS
from numbakit.compiler.vector import Vector, bits_shifted_left, select_greater

_LN2 = math.log(2)
# ln 2 in two parts. The first is short, so that its product with an exponent is exact.
_LN2_HIGH, _LN2_LOW = 0.693359375, -2.1219444005469058277e-4
_TANH_IS_ONE = 20.0


def _split_exp(x: Any) -> tuple[Any, Any]:
    """A power of two and a small number, with exp(x) = power * (1 + small).

    The power's exponent must fit the dtype, or be one too large, which gives infinity.
    """
    raise NotImplementedError("for compiled code only")


def _float_info(x: Vector) -> np.finfo:
    return np.finfo(x.dtype.name)


def _series(terms: int) -> tuple[float, ...]:
    """(exp(r) - 1 - r) / r**2 on |r| <= ln(2) / 2, nearly minimax, from the highest power down."""
    taylor = Polynomial([1 / math.factorial(n + 2) for n in range(18)])
    best = taylor.convert(kind=Chebyshev, domain=[-_LN2 / 2, _LN2 / 2]).truncate(terms)
    return tuple(map(float, best.convert(kind=Polynomial).coef[::-1]))


@overload(_split_exp, jit_options=HELPER_OPTIONS)
def _split_exp_vector(x: Any) -> Any:
    info = _float_info(x)
    mantissa_bits = int(info.nmant)
    # Adding this rounds to an integer, and leaves it in the low bits with the exponent's bias.
    rounder = 1.5 * 2.0**mantissa_bits + (info.maxexp - 1)
    series = _series(5 if info.bits == 32 else 11)
    highest, second, lower = series[0], series[1], series[2:]

    def split(x: Any) -> tuple[Any, Any]:
        biased = x * (1 / _LN2) + rounder
        exponent = biased - rounder
        r = (x - exponent * _LN2_HIGH) - exponent * _LN2_LOW
        total = r * highest + second
        for coefficient in lower:
            total = total * r + coefficient
        return bits_shifted_left(biased, mantissa_bits), (r * r) * total + r

    return split


@overload(tanh, jit_options=HELPER_OPTIONS)
def _tanh_vector(x: Any) -> Any:
    def from_expm1(x: Any) -> Any:
        power, small = _split_exp(min(math.copysign(x + x, 1.0), 2 * _TANH_IS_ONE))
        expm1 = power * small + (power - 1.0)  # keeps its relative accuracy near 0
        return math.copysign(expm1 / (expm1 + 2.0), x)

    return from_expm1


@overload(exp, jit_options=HELPER_OPTIONS)
def _exp_vector(x: Any) -> Any:
    info = _float_info(x)
    lowest, highest = (info.minexp + 1) * _LN2, info.maxexp * _LN2

    def from_parts(x: Any) -> Any:
        power, small = _split_exp(min(max(x, lowest), highest))
        return power * (small + 1.0)

    return from_parts


@overload(if_greater, jit_options=HELPER_OPTIONS)
def _if_greater_vector(a: Any, b: Any, then: Any, otherwise: Any) -> Any:
    def by_lane(a: Any, b: Any, then: Any, otherwise: Any) -> Any:
        return select_greater(a, b, then, otherwise)

    return by_lane
