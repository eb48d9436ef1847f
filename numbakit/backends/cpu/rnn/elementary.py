"""The elementary functions as vector code. docs/steps.md states their accuracy."""

import functools
import math
from collections.abc import Callable, Sequence
from fractions import Fraction

import numpy as np
from numpy.polynomial import Chebyshev, Polynomial

from numbakit.compiler.emitting import loop
from numbakit.compiler.operands import Lanes

_LN2 = math.log(2)
# ln 2 in two parts. The first is short, so that its product with an exponent is exact.
_LN2_HIGH, _LN2_LOW = 0.693359375, -2.1219444005469058277e-4
_LOG2_HIGH, _LOG2_LOW = 0.30078125, 2.4874566398119521374e-4  # the same to the base 10
_HALF_PI = Fraction("1.570796326794896619231321691639751442098584699687552910487472")
_TANH_IS_ONE = 20.0

# Each series: its nth term's coefficient, the range of its variable, and how many terms float32
# and float64 need.
Series = tuple[Callable[[int], float], tuple[float, float], tuple[int, int]]
_EXP: Series = lambda n: 1 / math.factorial(n + 2), (-_LN2 / 2, _LN2 / 2), (5, 11)
_EXP2: Series = lambda n: _LN2 ** (n + 1) / math.factorial(n + 1), (-0.5, 0.5), (6, 12)
_LOG2: Series = lambda n: -((-1) ** n) / ((n + 2) * _LN2), (-0.293, 0.415), (9, 20)
_ROUGH_LOG2: Series = *_LOG2[:2], (4, 6)
_ATANH: Series = lambda n: 2 / (2 * n + 3), (0, 0.03), (3, 7)
_ATAN: Series = lambda n: -((-1) ** n) / (2 * n + 3), (0, 0.172), (5, 12)
_SIN: Series = lambda n: -((-1) ** n) / math.factorial(2 * n + 3), (0, 0.62), (3, 6)
_COS: Series = lambda n: -((-1) ** n) / math.factorial(2 * n + 2), (0, 0.62), (4, 7)
_ERF: Series = (
    lambda n: 2 * (-1) ** n / (math.pi**0.5 * math.factorial(n) * (2 * n + 1)),
    (0, 1),
    (7, 13),
)


@functools.cache
def _coefficients(series: Series, dtype: np.dtype) -> Sequence[float]:
    """Nearly minimax, from the highest power down."""
    coefficient, domain, terms = series
    count = terms[dtype == np.float64]
    taylor = Polynomial(list(map(coefficient, range(max(18, 3 * count - 16)))))
    best = taylor.convert(kind=Chebyshev, domain=domain).truncate(count)
    return tuple(map(float, best.convert(kind=Polynomial).coef[::-1]))


def _sum_of(series: Series, x: Lanes) -> Lanes:
    return _horner(_coefficients(series, x.dtype), x)


def _horner(coefficients: Sequence[float], x: Lanes) -> Lanes:
    highest, *lower = coefficients
    total = x.filled(highest)
    for coefficient in lower:
        total = total.times_plus(x, coefficient)
    return total


def _quick_sum_of(series: Series, x: Lanes) -> Lanes:
    """By Estrin's scheme, in pairs of pairs: a few more products, but far fewer to wait for."""
    terms = [x.filled(each) for each in _coefficients(series, x.dtype)[::-1]]
    while len(terms) > 1:
        pairs = zip(terms[::2], terms[1::2], strict=False)
        terms = [high.times_plus(x, low) for low, high in pairs] + terms[len(terms) // 2 * 2 :]
        x = x * x
    return terms[0]


def _within(x: Lanes, low: float, high: float) -> Lanes:
    """NaN is kept."""
    return _at_most((x < low).select(low, x), high)


def _at_most(x: Lanes, high: float) -> Lanes:
    return (x > high).select(high, x)


def _rounder(x: Lanes) -> float:
    """Adding this rounds to an integer, and leaves that in the low bits."""
    return 1.5 * 2.0 ** np.finfo(x.dtype).nmant


def _split_exp(x: Lanes, halvings: Lanes | int = 0) -> tuple[Lanes, Lanes]:
    """A power of two and a small number, with exp(x) = power * (1 + small) * 2**halvings.

    The power may be one step too small or too large for the dtype, and is then 0 or infinite.
    """
    info = np.finfo(x.dtype)
    rounder = _rounder(x) + (info.maxexp - 1) - halvings
    biased = x.times_plus(1 / _LN2, rounder)
    exponent = biased - rounder
    r = exponent.times_plus(-_LN2_LOW, exponent.times_plus(-_LN2_HIGH, x))
    return (biased.bits() << info.nmant).from_bits(), (r * r).times_plus(_sum_of(_EXP, r), r)


def _exp_minus(x: Lanes, offset: int) -> Lanes:
    """A large result is doubled last, since its power of two alone might overflow."""
    info, is_large = np.finfo(x.dtype), x > 1
    x = _within(x, (info.minexp - 1) * _LN2, (info.maxexp + 0.25) * _LN2)
    power, small = _split_exp(x, is_large.select(1, 0))
    if not offset:  # without FMA, `power * small` could be flushed to zero
        return power * (small + 1) * is_large.select(2, 1)
    start = power - is_large.select(offset / 2, offset)
    return power.times_plus(small, start) * is_large.select(2, 1)


def exp(x: Lanes) -> Lanes:
    return _exp_minus(x, 0)


def expm1(x: Lanes) -> Lanes:
    return _exp_minus(x, 1).intrinsic("copysign", x)


def sigmoid(x: Lanes) -> Lanes:
    info = np.finfo(x.dtype)
    power, small = _split_exp(_within(x, -info.maxexp * _LN2, -info.minexp * _LN2) * -1)
    return 1 / power.times_plus(small + 1, 1)


def tanh(x: Lanes) -> Lanes:
    power, small = _split_exp(_at_most(abs(x + x), 2 * _TANH_IS_ONE))
    less_one = power.times_plus(small, power - 1)  # keeps its relative accuracy near 0
    return (less_one / (less_one + 2)).intrinsic("copysign", x)


def sinh(x: Lanes) -> Lanes:
    """From the root of exp(x), which itself overflows sooner than the result."""
    small = expm1(_at_most(abs(x) * 0.5, 0.75 * np.finfo(x.dtype).maxexp * _LN2))
    gap = small + small / (small + 1)
    return (gap * (small + 1 - gap * 0.5)).intrinsic("copysign", x)


def cosh(x: Lanes) -> Lanes:
    root = exp(abs(x) * 0.5)
    half = root * 0.5 * root
    return half + 0.25 / half


def _split_log(x: Lanes) -> tuple[Lanes, Lanes]:
    """A whole n and a small f, with x = 2**n * (1 + f), if x is positive and finite."""
    info = np.finfo(x.dtype)
    is_subnormal, root_half = x < float(info.tiny), x.filled(math.sqrt(0.5)).bits()
    shifted = is_subnormal.select(x * 2.0**info.nmant, x).bits() - root_half
    n = (shifted >> info.nmant).as_floats() - is_subnormal.select(info.nmant, 0)
    return n, ((shifted & (1 << info.nmant) - 1) + root_half).from_bits() - 1


def _logarithm(x: Lanes, combine: Callable[[Lanes, Lanes], Lanes]) -> Lanes:
    """From n and log(1 + f) = 2 * atanh(f / (2 + f))."""
    n, f = _split_log(x)
    s = f / (f + 2)
    finite = combine(n, s.times_plus((s * s).times_plus(_sum_of(_ATANH, s * s), f * -1), f))
    return (x > 0).select((x < math.inf).select(finite, x), x.equals(0).select(-math.inf, math.nan))


def log(x: Lanes) -> Lanes:
    return _logarithm(x, lambda n, rest: n.times_plus(_LN2_HIGH, n.times_plus(_LN2_LOW, rest)))


def log2(x: Lanes) -> Lanes:
    return _logarithm(x, lambda n, rest: rest.times_plus(1 / _LN2, n))


def log10(x: Lanes) -> Lanes:
    def combine(n: Lanes, rest: Lanes) -> Lanes:
        return n.times_plus(_LOG2_HIGH, n.times_plus(_LOG2_LOW, rest * math.log10(math.e)))

    return _logarithm(x, combine)


def log1p(x: Lanes) -> Lanes:
    rounded = x + 1
    correction = (x - (rounded - 1)) / rounded
    return (log(rounded) + correction.is_nan().select(0, correction)).intrinsic("copysign", x)


def arcsinh(x: Lanes) -> Lanes:
    size, is_large = abs(x), abs(x) > 2.0**60  # so that its square might overflow
    rest = is_large.select(0, x * x / (sqrt(x.times_plus(x, 1)) + 1))
    return (log1p(size + rest) + is_large.select(_LN2, 0)).intrinsic("copysign", x)


def arccosh(x: Lanes) -> Lanes:
    return arcsinh(sqrt(x - 1) * sqrt(x + 1))


def arctanh(x: Lanes) -> Lanes:
    return (log1p(abs(x + x) / (1 - abs(x))) * 0.5).intrinsic("copysign", x)


def power(x: Lanes, exponent: Lanes) -> Lanes:
    """As 2**t. A single row's next step waits for it, so C's special cases are worked out aside."""
    info, size = np.finfo(x.dtype), abs(x)
    y = _within(exponent, -(2.0**100), 2.0**100)  # as good as infinite, but 0 times it is 0
    is_odd = floor(y).equals(y) & (floor(y * 0.5) < y * 0.5)
    sign = is_odd.select(x.filled(1).intrinsic("copysign", x), 1)
    sign = ((x < 0) & (x > -math.inf) & (floor(y) < y)).select(math.nan, sign)

    n, f = _split_log(size)
    n = (size < math.inf).select(size.equals(0).select(-math.inf, n), size)
    # A rough t chooses the power of two, while the rest is still being worked out.
    square = f * f
    rough = square.times_plus(_quick_sum_of(_ROUGH_LOG2, f), f.times_plus(1 / _LN2, n))
    t, rounder = y * rough, _rounder(x) + (info.maxexp - 1)
    biased, is_large = y.times_plus(rough, rounder), t > 1  # a large result is doubled last
    rest = square.times_plus(_quick_sum_of(_LOG2, f), f * (1 / _LN2 - 1)) + f
    r = y.times_plus(rest, y.times_plus(n, rounder - biased))

    first = is_large.select(sign * 2, sign)
    scale = (biased.bits() << info.nmant) - is_large.select(float(info.tiny), 0).bits()
    plain = (r * first).times_plus(_quick_sum_of(_EXP2, r), first)
    extreme = (y.equals(0) | x.equals(1)).select(1, sign * (t < 0).select(0, t * math.inf))
    is_plain = (t > info.minexp - 1) & (t < info.maxexp + 0.25)
    return is_plain.select(plain * scale.from_bits(), extreme)


def sqrt(x: Lanes) -> Lanes:
    return x.intrinsic("sqrt")


def floor(x: Lanes) -> Lanes:
    return x.intrinsic("floor")


def rint(x: Lanes) -> Lanes:
    return x.intrinsic("rint")


@functools.cache
def _erfc_coefficients(dtype: np.dtype) -> Sequence[float]:
    """Of erfc(x) * exp(x**2), in a variable that runs from 1 to -1 as x goes from 1 to 6."""

    def scaled(u: float) -> float:
        x = 12 / (5 * u + 7)
        return math.erfc(x) * math.exp(x * x)

    points = np.cos(np.linspace(0, np.pi, 400))  # many, so that their rounding averages out
    best = Chebyshev.fit(points, list(map(scaled, points)), 22 if dtype == np.float64 else 8)
    return tuple(map(float, best.convert(kind=Polynomial).coef[::-1]))


def erf(x: Lanes) -> Lanes:
    large = _within(abs(x), 1, 6)  # from there on it is 1
    rest = _horner(_erfc_coefficients(x.dtype), 2.4 / large - 1.4) * exp(large * large * -1)
    return (abs(x) < 1).select(x * _sum_of(_ERF, x * x), (1 - rest).intrinsic("copysign", x))


def _half_pi_in_parts(bits: int) -> list[float]:
    """The first three have so few bits that their products with a count of turns are exact."""
    parts, rest = [], _HALF_PI
    for _ in range(3):
        scale = Fraction(2) ** (bits - math.frexp(rest)[1])
        parts.append(round(rest * scale) / scale)
        rest -= parts[-1]
    return [*map(float, parts), float(rest)]


def _wave(x: Lanes, name: str, quarter_turns: int) -> Lanes:
    info = np.finfo(x.dtype)
    half_bits = (info.nmant + 1) // 2
    biased = x.times_plus(2 / math.pi, _rounder(x))
    turns, quadrant, r = biased - _rounder(x), biased.bits() + quarter_turns, x
    for part in _half_pi_in_parts(half_bits):
        r = turns.times_plus(-part, r)
    square = r * r
    sine = (r * square).times_plus(_sum_of(_SIN, square), r)
    cosine = square.times_plus(_sum_of(_COS, square), 1)
    is_even = (quadrant & 1).as_floats().equals(0)
    sign = (quadrant >> 1) << info.bits - 1
    result = [(is_even.select(sine, cosine).bits() ^ sign).from_bits()]
    is_far = abs(x) > 2.0**half_bits
    for _ in loop(0, is_far.any().select(1, 0), carried=result):  # C's own, a lane at a time
        result[0] = is_far.select(x.intrinsic(name), result[0])
    return result[0]


def sin(x: Lanes) -> Lanes:
    return x.equals(0).select(x, _wave(x, "sin", 0))


def cos(x: Lanes) -> Lanes:
    return _wave(x, "cos", 1)


def tan(x: Lanes) -> Lanes:
    return sin(x) / cos(x)


def _longer_and_ratio(y: Lanes, x: Lanes) -> tuple[Lanes, Lanes]:
    """Of a right triangle's legs. The ratio is in [0, 1], for two zeros or infinities too."""
    is_steep = abs(y) > abs(x)
    short, long = abs(is_steep.select(x, y)), abs(is_steep.select(y, x))
    return long, short.equals(long).select((long > 0).select(1, 0), short / long)


def hypot(y: Lanes, x: Lanes) -> Lanes:
    long, ratio = _longer_and_ratio(y, x)
    is_infinite = abs(y).equals(math.inf) | abs(x).equals(math.inf)  # even beside a NaN
    return is_infinite.select(math.inf, long * sqrt(ratio.times_plus(ratio, 1)))


def arctan2(y: Lanes, x: Lanes) -> Lanes:
    _, ratio = _longer_and_ratio(y, x)
    is_high = ratio > math.tan(math.pi / 8)
    t = is_high.select((ratio - 1) / (ratio + 1), ratio)
    angle = (t * t * t).times_plus(_sum_of(_ATAN, t * t), t) + is_high.select(math.pi / 4, 0)
    angle = (abs(y) > abs(x)).select(math.pi / 2 - angle, angle)
    is_left = x.filled(1).intrinsic("copysign", x) < 0
    return is_left.select(math.pi - angle, angle).intrinsic("copysign", y)


def arctan(x: Lanes) -> Lanes:
    return arctan2(x, x.filled(1))


def arcsin(x: Lanes) -> Lanes:
    return arctan2(x, sqrt((1 - x) * (1 + x)))


def arccos(x: Lanes) -> Lanes:
    return arctan2(sqrt((1 - x) * (1 + x)), x)
