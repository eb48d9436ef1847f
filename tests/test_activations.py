"""The elementary functions as vector code, against wider arithmetic."""

import itertools
from fractions import Fraction

import numpy as np
import pytest
from scipy.special import erf, expit, log_expit

import numbakit as nk
from numbakit.compiler.target import is_arm

pytestmark = pytest.mark.parametrize("dtype", [np.dtype("f4"), np.dtype("f8")], ids=str)

# With the error in units of the last place that docs/steps.md states.
FUNCTIONS = {
    np.sqrt: 0.5,
    np.exp: 2,
    np.log: 2,
    np.log1p: 2,
    np.expm1: 4,
    np.tanh: 4,
    expit: 4,
    np.sin: 4,
    np.cos: 4,
    np.log2: 2,
    np.log10: 3,
    log_expit: 4,
    **dict.fromkeys([np.arcsin, np.arccos, np.arctan, np.arcsinh, np.arccosh, np.arctanh], 4),
    **dict.fromkeys([np.tan, np.sinh, np.cosh], 8),
    np.floor: 0,
    np.rint: 0,
}
functions = pytest.mark.parametrize("function", FUNCTIONS, ids=lambda function: function.__name__)
WIDTH = 37  # whole vectors, and a part of one


def compiled(function, x):
    rows = np.resize(x, (-(-len(x) // WIDTH), WIDTH))
    layer = nk.Recurrent(lambda x, state, w: (function(x), ()), {}, WIDTH, dtype=x.dtype)
    return layer(rows)[0].ravel()[: len(x)]


def samples(dtype, rng):
    info = np.finfo(dtype)
    if np.finfo(np.longdouble).eps > info.eps / 100:
        pytest.skip("this platform has no wider float to compare with")
    magnitudes = np.exp(rng.uniform(np.log(info.smallest_subnormal), np.log(info.max), 50_000))
    spans = [rng.uniform(-limit, limit, 50_000) for limit in (1, 2, 20, info.maxexp, 5000)]
    quarter_turns = np.arange(1, 6000) * np.pi / 2
    edge = np.log(info.max) - rng.uniform(-0.01, 1, 1000)
    edge = np.concatenate([edge, edge + np.log(2), 1 + np.geomspace(info.eps, 1, 500)])
    edge = np.concatenate([edge, 1 - np.geomspace(info.eps / 2, 1, 500)])
    return np.concatenate([magnitudes, -magnitudes, *spans, quarter_turns, edge]).astype(dtype)


def errors_in_ulp(function, x):
    """Where the exact result is a normal number. Elsewhere it is checked here."""
    info, ours = np.finfo(x.dtype), compiled(function, x)
    if is_arm():  # where a subnormal argument counts as zero
        x = np.where(np.abs(x) < info.tiny, np.copysign(0, x), x)
    with np.errstate(all="ignore"):
        exact = function(x.astype(np.longdouble))
        rounded, error = exact.astype(x.dtype), np.abs(ours - exact)
        is_small, is_finite = np.abs(exact) < 4 * info.tiny, np.isfinite(rounded)
        np.testing.assert_array_equal(ours[~is_finite], rounded[~is_finite])
        assert error[is_small].max(initial=0) <= 4 * info.tiny
        return np.where(is_finite & ~is_small, error / np.spacing(np.abs(rounded)), 0)


@functions
def test_accuracy(function, dtype, rng):
    assert errors_in_ulp(function, samples(dtype, rng)).max() <= FUNCTIONS[function] + 1e-3


@pytest.mark.parametrize("exponent", [1.7, -0.5, 1 / 3])
def test_accuracy_of_powers(exponent, dtype, rng):
    x, exponent = np.exp(rng.uniform(-30, 30, 50_000)).astype(dtype), float(dtype.type(exponent))
    allowed = 2 + 3 * np.abs(exponent * np.log(x))
    assert (errors_in_ulp(lambda x: x**exponent, x) <= allowed).all()


def test_accuracy_of_erf(dtype, rng):
    """SciPy's has no wider form, so in float64 its own error counts too."""
    x = samples(dtype, rng)
    x = x[abs(x) > 4 * np.finfo(dtype).tiny]
    exact = erf(x.astype(float))
    assert (abs(compiled(erf, x) - exact) / np.spacing(abs(exact).astype(dtype))).max() <= 4


def test_logarithms_of_whole_powers_are_whole(dtype):
    for base, function, most in ((2, np.log2, 120), (10, np.log10, 30)):
        exponents = np.arange(-most, most)
        x = np.array([float(Fraction(base) ** int(n)) for n in exponents], dtype)
        np.testing.assert_array_equal(compiled(function, x), exponents)


def test_whole_powers_of_two_are_exact(dtype):
    info = np.finfo(dtype)
    exponents = np.arange(info.minexp, info.maxexp)
    ours = compiled(lambda x: 2.0**x, exponents.astype(dtype))
    np.testing.assert_array_equal(ours, np.ldexp(dtype.type(1), exponents))


def test_powers_by_a_value(dtype, rng):
    layer = nk.Recurrent(lambda x, state, w: (x[:, 0] ** x[:, 1], ()), {}, (2, WIDTH), dtype=dtype)
    special = [0, 0.5, 1, 2, 2.5, 3, 2.0**70, np.inf, np.nan]
    pairs = list(itertools.product([*special, *np.negative(special)], repeat=2))
    exponents = rng.integers(-16, 16, 20_000) / 2
    pairs = np.concatenate([pairs, np.stack([rng.normal(0, 9, 20_000), exponents], 1)])
    info = np.finfo(dtype)
    least = info.tiny if is_arm() else info.smallest_subnormal
    for low, high in (np.log2(least), -1), (-0.5, 0.5), (1, info.maxexp - 1):
        logs = rng.uniform(low, high, 20_000)  # with results of any size, and at both ends
        sizes = rng.choice([info.minexp, info.maxexp], 20_000) * rng.uniform(0, 1.02, 20_000) ** 0.2
        pairs = np.concatenate([pairs, np.stack([2**logs, sizes / logs], 1)])
    x = np.resize(pairs, (len(pairs) // WIDTH, WIDTH, 2)).swapaxes(1, 2).astype(dtype)
    with np.errstate(all="ignore"):
        ours, exact = layer(x)[0], x[:, 0].astype(np.longdouble) ** x[:, 1]
        rounded = exact.astype(dtype)
        allowed = (2 + 3 * abs(np.log(abs(exact)))) * np.spacing(abs(rounded))
        is_plain = np.isfinite(rounded) & (abs(rounded) > 4 * np.finfo(dtype).tiny)
        assert (abs(ours - exact) <= allowed)[is_plain].all()
    np.testing.assert_allclose(ours[~is_plain], rounded[~is_plain], 0, 4 * np.finfo(dtype).tiny)
    is_number = ~np.isnan(rounded)
    np.testing.assert_array_equal(np.signbit(ours[is_number]), np.signbit(rounded[is_number]))


@pytest.mark.parametrize("function", [np.arctan2, np.hypot])
def test_functions_of_two_legs(function, dtype, rng):
    special = [0, 1, 3, np.finfo(dtype).max, np.inf, np.nan]
    pairs = list(itertools.product([*special, *np.negative(special)], repeat=2))
    sizes = np.exp(rng.uniform(-80, 80, (50_000, 1)) + rng.normal(0, 1, (50_000, 2)))
    pairs = np.concatenate([pairs, sizes * rng.choice([-1, 1], sizes.shape)])
    x = np.resize(pairs, (len(pairs) // WIDTH, WIDTH, 2)).swapaxes(1, 2).astype(dtype)
    layer = nk.Recurrent(
        lambda x, state, w: (function(x[:, 0], x[:, 1]), ()), {}, (2, WIDTH), dtype=dtype
    )
    with np.errstate(all="ignore"):
        ours, exact = layer(x)[0], function(x[:, 0].astype(np.longdouble), x[:, 1])
        rounded, tiny = exact.astype(dtype), np.finfo(dtype).tiny
        is_plain = np.isfinite(rounded) & (abs(rounded) > 4 * tiny)
        assert (abs(ours - exact) <= 4 * np.spacing(abs(rounded)))[is_plain].all()
    np.testing.assert_allclose(ours[~is_plain], rounded[~is_plain], 0, 4 * tiny)
    is_number = ~np.isnan(exact)
    np.testing.assert_array_equal(np.signbit(ours[is_number]), np.signbit(exact[is_number]))


def test_gradients_at_zero(dtype):
    odd = np.tan, np.arcsin, np.arctan, np.sinh, np.arcsinh, np.arctanh
    flat = np.cosh, lambda v: np.hypot(v, v), lambda v: np.arctan2(v, 2 * v)

    def step(x, state, w):
        return np.stack([f(x[:, n]) for n, f in enumerate(odd + flat)], axis=1), ()

    (y, _), pullback = nk.Recurrent(step, {}, 9, dtype=dtype).vjp(np.zeros((1, 9)))
    assert pullback(np.ones_like(y))[0].tolist() == [[1] * len(odd) + [0] * len(flat)]


def test_accuracy_of_softplus(dtype, rng):
    assert errors_in_ulp(lambda x: np.logaddexp(x, 0), samples(dtype, rng)).max() <= 4


@pytest.mark.parametrize(
    "function",
    [
        *FUNCTIONS,
        erf,
        *(lambda x, n=n: x**n for n in (0, 1, 3, -2, 1.5, -0.25)),
        *(lambda x, f=f: f(x, x) for f in (np.logaddexp, np.maximum, np.not_equal)),
        *(lambda x, f=f: f(0.5, x) for f in (np.logaddexp, np.maximum, np.minimum, np.less_equal)),
        lambda x: np.clip(x, -1, 1),
        lambda x: np.where(x, 1, 2),
    ],
)
def test_extremes(function, dtype):
    largest = np.finfo(dtype).max
    x = np.array([np.inf, largest, -np.inf, -largest, np.nan, -np.nan, 0, -1, 1], dtype)
    with np.errstate(all="ignore"):
        expected = function(x).astype(dtype)
    rounding = 200 * np.finfo(dtype).eps * np.log(largest) / 88  # a power's, at the largest number
    np.testing.assert_allclose(compiled(function, x), expected, rtol=rounding)


def test_the_signs_of_zeros(dtype):
    """`arctan2` and a division show them."""
    unary = np.tanh, np.sinh, np.arcsin, np.arctan, np.arcsinh, np.arctanh, np.negative, np.sign
    unary += np.trunc, np.ceil, np.floor, np.rint, lambda v: v.astype(int)
    unary += np.sin, np.tan, np.expm1, np.log1p, np.sqrt

    def step(x, state, w):
        return np.stack([function(x) for function in unary], axis=1), ()

    x = np.array([-0.0, 0.0, -0.25, 0.25], dtype)
    with np.errstate(invalid="ignore"):
        ours, expected = nk.Recurrent(step, {}, (), dtype=dtype)(x)[0], step(x, (), {})[0]
    is_zero = expected == 0
    np.testing.assert_array_equal(np.signbit(ours) & is_zero, np.signbit(expected) & is_zero)
