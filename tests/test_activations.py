"""The vector `tanh` and `sigmoid`, against wider arithmetic."""

import functools

import numba
import numpy as np
import pytest

import numbakit.backends.cpu.exponentials  # noqa: F401
from numbakit.cells.activations import sigmoid, tanh
from numbakit.compiler.pointer import pointer_to
from numbakit.compiler.target import lanes
from numbakit.compiler.vector import Vector, load, store

EXACT = {tanh: np.tanh, sigmoid: lambda x: np.exp(-np.logaddexp(0, -x))}
pytestmark = [
    pytest.mark.parametrize("function", [tanh, sigmoid]),
    pytest.mark.parametrize("dtype", [np.dtype("f4"), np.dtype("f8")], ids=str),
]


@functools.cache
def vectorised(function, dtype):
    element, width = numba.from_dtype(dtype), lanes(dtype)
    vector = Vector(element, width)

    @numba.njit
    def in_place(x):
        at = pointer_to(element, x.ctypes.data)
        for n in range(0, len(x), width):
            store(at + n, function(load(vector, at + n)))

    def apply(x):
        padded = np.append(x, np.zeros(-len(x) % width)).astype(dtype)
        in_place(padded)
        return padded[: len(x)]

    return apply


def test_within_four_ulp(function, dtype, rng):
    info = np.finfo(dtype)
    if np.finfo(np.longdouble).eps > info.eps / 100:
        pytest.skip("this platform has no wider float to compare with")
    magnitudes = np.exp(rng.uniform(np.log(info.tiny), 7, 100_000))
    spans = [rng.uniform(-limit, limit, 100_000) for limit in (1, 20, info.maxexp)]
    x = np.concatenate([magnitudes, -magnitudes, *spans]).astype(dtype)
    exact = EXACT[function](x.astype(np.longdouble))
    error = np.abs(vectorised(function, dtype)(x) - exact)
    is_normal = np.abs(exact) >= info.tiny
    assert (error / np.spacing(np.abs(exact).astype(dtype)))[is_normal].max() <= 4
    assert error[~is_normal].max(initial=0) <= info.tiny


def test_extremes(function, dtype):
    largest, lowest = np.finfo(dtype).max, -1 if function is tanh else 0
    y = vectorised(function, dtype)([np.inf, largest, -np.inf, -largest, np.nan, -np.nan, -0.0])
    np.testing.assert_array_equal(y, [1, 1, lowest, lowest, np.nan, np.nan, function(0.0)])
    assert np.signbit(y[-1]) == (function is tanh)
