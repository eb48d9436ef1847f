"""Every operation, from Python and inside `@njit`, against NumPy."""

import numpy as np
import pytest

import numbakit as nk
from tests.compiled import assert_refused, assert_same_bits, jit
from tests.processes import run_python

X, AT = np.arange(24.0).reshape(6, 4), np.array([5, 0, -1, 2, 2, 1])
ZEROS = np.zeros_like(X)


def added(target, at, updates):
    np.add.at(total := target.copy(), at, updates)
    return total


def assigned(target, key, value):
    (changed := target.copy())[key] = value
    return changed


# By operation: a call with a number n, NumPy's result for n = 2, and the error for n = 7.
CALLS = {
    "gather": (
        lambda x, n: nk.gather(x, AT + (n - 2), out=x),
        X[AT],
        IndexError(r"indices\[0\] = 10 is not in \[-6, 6\)"),
    ),
    "gather_grad": (
        lambda x, n: nk.gather_grad(x, AT, (8 - n, 4)),
        added(ZEROS, AT, X),
        IndexError(r"indices\[0\] = 5 is not in \[-1, 1\)"),
    ),
    "scatter_add": (
        lambda x, n: nk.scatter_add(x, AT, x[1:n]),
        added(X, AT, X[1:2]),
        ValueError(r"updates of shape \(5, 4\) does not broadcast to \(6, 4\)"),
    ),
    "scatter": (
        lambda x, n: nk.scatter(x, (AT[:2], n), 30.5, (0, 1), reduce="max"),
        assigned(X, (AT[:2], 2), 30.5),
        IndexError(r"indices\[1\] = 7 is not in \[-4, 4\)"),
    ),
    "gather_reduce": (
        lambda x, n: nk.gather_reduce(x, AT, (0, n, 6), reduce="mean"),
        np.array([X[AT[:2]].mean(0), X[AT[2:]].mean(0)]),
        ValueError(r"offsets\[1\] = 7 is not in \[0, 6\]"),
    ),
    "gather_reduce_grad": (
        lambda x, n: nk.gather_reduce_grad(x[:n], x, AT, (0, 2, 6)),
        added(ZEROS, AT, X[[0, 0, 1, 1, 1, 1]]),
        ValueError(r"grad has shape \(6, 4\), but these bags .* give \(2, 4\)"),
    ),
    "strided_slice": (
        lambda x, n: nk.strided_slice(x, np.s_[::-2, None, n]),
        X[::-2, None, 2],
        IndexError("index 7 is out of bounds for axis 1 with size 4"),
    ),
    "strided_slice_grad": (
        lambda x, n: nk.strided_slice_grad(x[:3], np.s_[::n], (6, 4)),
        assigned(ZEROS, np.s_[::2], X[:3]),
        ValueError(r"grad has shape \(3, 4\), but key selects \(1, 4\) from shape \(6, 4\)"),
    ),
    "strided_slice_assign": (
        lambda x, n: nk.strided_slice_assign(x, np.s_[::n], x[:3]),
        assigned(X, np.s_[::2], X[:3]),
        ValueError(r"value of shape \(3, 4\) does not broadcast to \(1, 4\)"),
    ),
    "tile": (
        lambda x, n: nk.tile(x, (2, 1, 5 - n)),
        np.tile(X, (2, 1, 3)),
        ValueError(r"multiples = \(2, 1, -2\) has a negative number"),
    ),
    "tile_grad": (
        lambda x, n: nk.tile_grad(x, (3, n), (2, 2)),
        X.reshape(3, 2, 2, 2).sum((0, 2)),
        ValueError(r"multiples = \(3, 7\) tile shape \(2, 2\) to \(6, 14\)"),
    ),
    "split": (
        lambda x, n: nk.split(x, n, 1),
        np.split(X, 2, 1),
        ValueError("num = 7 must be a positive divisor of the axis's size, 4"),
    ),
    "concat": (
        lambda x, n: nk.concat((x[:2], x[:n]), 1),
        np.concatenate((X[:2], X[:2]), 1),
        ValueError(r"arrays\[1\] has shape \(6, 4\) and arrays\[0\] \(2, 4\)"),
    ),
    "gemm": (
        lambda x, n: nk.gemm(x[:2], x[:n], trans_a=True, alpha=3),
        3 * X[:2].T @ X[:2],
        ValueError(r"op\(a\) of shape \(4, 2\) needs as many columns"),
    ),
}


def test_the_table_has_every_operation():
    others = {"load", "load_all", "load_arrays", "load_model", "slice_key", "stop_gradient"}
    functions = {name for name in nk.__all__ if name.islower()} - others
    assert CALLS.keys() == functions


@pytest.mark.parametrize(("call", "expected", "error"), CALLS.values(), ids=CALLS)
def test_result_and_error(call, expected, error):
    for form in (call, jit(call)):
        assert_same_bits(form(X.copy(), 2), expected)
    assert_refused(type(error), str(error), call, X.copy(), 7)


def test_a_stream_step():
    def step(stream, x):
        return stream.step(x)

    gru = nk.GRU(4, 3, rng=0)
    for form in (step, jit(step)):
        stream = gru.stream()
        np.testing.assert_allclose([form(stream, x) for x in X], gru(X)[0], atol=1e-6)
    assert_refused(ValueError, r"\(1, 4\) or \(4,\), not \(3,\)", step, stream, X[0, :3])


@pytest.mark.slow
def test_large_copies_take_the_same_routes():
    code = """
        import numba, numpy as np, numbakit as nk
        from numbakit.compiler import jit

        build = jit.compile_routine
        jit.compile_routine = lambda name, *rest: print(name) or build(name, *rest)

        def flip(image):
            return nk.strided_slice(image, np.s_[:, ::-1])

        call = FORM(flip)
        images = np.zeros((480, 640, 3), np.uint8), np.zeros((3, 640, 480), np.uint8).T
        for image in (*images, np.zeros((200, 300, 200), np.uint8).T):
            call(image)
    """
    python, compiled = (run_python(code.replace("FORM", form)) for form in ("", "numba.njit"))
    assert "square_mover" in python
    assert sorted(python.split()) == sorted(compiled.split())
