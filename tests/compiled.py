"""Running one function both as Python and compiled."""

import numba
import numpy as np
import pytest

from tests.arrays import LAYOUTS, Guarded, laid_out

DTYPES = ["?", "u1", "i2", "f4", "f8", "c16", "M8[s]", "S3", "U5", "u1,<f4,S2"]
SUMMED = ["i1", "u2", "i8", "f4", "f8", "c8"]

_dispatchers = {}


def jit(function):
    """Compiled once for arrays of all layouts, and once for a lambda that is made in a loop."""
    dispatcher = _dispatchers.setdefault(function.__code__, numba.njit(function))

    def call(*args):
        kinds = map(numba.typeof, args)
        general = tuple(
            k.copy(layout="A") if isinstance(k, numba.types.Array) else k for k in kinds
        )
        return dispatcher.compile(general)(*args)

    return call


def assert_same_bits(actual, expected):
    if isinstance(expected, tuple | list):
        for each, other in zip(actual, expected, strict=True):
            assert_same_bits(each, other)
    else:
        assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
        assert actual.tobytes() == expected.tobytes()


def agreed(function, *args):
    """The result of a function that changes no argument, which must be Python's, bit for bit."""
    result = jit(function)(*args)
    assert_same_bits(result, function(*args))
    return result


def agreed_in_place(function, target, layout, *args):
    """As `agreed`, for a function that writes to its first argument and returns it."""
    ours, python = Guarded(target, layout), Guarded(target, layout)
    assert jit(function)(ours.array, *args) is ours.array
    function(python.array, *args)
    assert_same_bits(ours.array, python.array)
    ours.assert_intact()
    return ours.array


def assert_refused(kind, message, function, *args):
    """Both forms raise `kind` with `message` in it, and change no argument."""
    arrays = [arg for arg in args if isinstance(arg, np.ndarray)]
    before = [array.copy() for array in arrays]
    for form in (function, jit(function)):
        with pytest.raises(kind, match=message):
            form(*args)
        assert_same_bits(arrays, before)


def random_shape(rng, rank):
    return tuple(int(size) for size in rng.choice([0, 1, 1, 2, 2, 3, 3, 4, 5, 7, 9, 33], rank))


def anyhow(rng, values):
    return laid_out(values, rng.choice(LAYOUTS))


def reals(rng, shape, dtype):
    """Numbers whose sum shows in what order they were added."""
    real, imaginary = rng.standard_normal((2, *shape)) * 50
    return (
        np.asarray(real + 1j * imaginary if np.dtype(dtype).kind == "c" else real)
        .astype(dtype if np.dtype(dtype).kind in "fc" else np.int64)
        .astype(dtype)
    )
