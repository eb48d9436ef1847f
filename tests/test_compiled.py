"""The operations inside `@njit`: what is particular to it."""

import shutil

import numba
import numpy as np
import pytest
from numba.core.runtime import _nrt_python, rtsys

import numbakit as nk
from tests.compiled import agreed, assert_refused, assert_same_bits, jit
from tests.processes import ROOT, run_python

X, ROWS = np.arange(12.0).reshape(4, 3), np.array([3, 0, -1])
CONSTANT_KEY = nk.slice_key([3, 1], [0, 0], [-2, 1], shrink_axis_mask=2)


def test_gather_and_its_errors():
    def take(x, rows):
        return nk.gather(x, rows)

    assert_same_bits(agreed(take, X, ROWS), X[ROWS])
    assert_refused(IndexError, r"^indices\[1\] = -5 is not in \[-4, 4\)$", take, X, ROWS - 5)


@pytest.mark.slow
def test_keys_are_written_passed_or_global():
    assert_same_bits(agreed(lambda x, n: nk.strided_slice(x, np.s_[n:, ::-2]), X, 1), X[1:, ::-2])
    assert_same_bits(agreed(lambda x: nk.strided_slice(x, CONSTANT_KEY), X), X[3:0:-2, 1])
    key = np.s_[None, ..., -1]
    assert_same_bits(agreed(lambda x, key: nk.strided_slice(x, key), X, key), X[key])


@pytest.mark.parametrize(
    ("kind", "message", "function"),
    [
        (TypeError, "indices must be integers", lambda x, i: nk.gather(x, x)),
        (TypeError, "axis must be an integer", lambda x, i: nk.gather(x, i, 1.0)),
        (TypeError, "positional", lambda x, i: nk.gather(x, i, 0, 0)),
        (ValueError, "mode = 'edge' is not one of", lambda x, i: nk.gather(x, i, mode="edge")),
        (TypeError, "out has dtype int64, but", lambda x, i: nk.gather(x, 0, out=i)),
        (
            ValueError,
            "out is read-only",
            lambda x, i: nk.tile(x, 1, out=np.broadcast_to(x, (4, 3))),
        ),
        (TypeError, "target is written in place", lambda x, i: nk.scatter_add([0.0], i, 1)),
        (TypeError, "updates of dtype float64 cannot", lambda x, i: nk.scatter_add(i, i, 0.5)),
        (TypeError, "grad must hold integers", lambda x, i: nk.tile_grad(True, 1, 1)),
        (TypeError, "for arrays of indices, use gather", lambda x, i: nk.strided_slice(x, i)),
        (IndexError, "too many indices", lambda x, i: nk.strided_slice(i, (0, 0))),
        (IndexError, "single ellipsis", lambda x, i: nk.strided_slice(x, (..., ...))),
        (TypeError, "pass sizes=", lambda x, i: nk.split(x, (1, 3))),
        (TypeError, "give either num or sizes", lambda x, i: nk.split(x)),
        (ValueError, r"arrays\[1\] has", lambda x, i: nk.concat((x, i))),
        (TypeError, "b must be float32 or float64", lambda x, i: nk.gemm(x, i)),
        (TypeError, "trans_a must be True or False", lambda x, i: nk.gemm(x, x, trans_a="T")),
    ],
)
def test_what_types_decide_is_refused_as_in_python(kind, message, function):
    assert_refused(kind, message, function, X.copy(), ROWS.copy())


def test_what_sets_a_rank_must_be_known_when_compiling():
    with pytest.raises(TypeError, match="batch_dims sets the rank"):
        jit(lambda x, i, n: nk.gather(x, i, batch_dims=n))(X, ROWS, 0)
    with pytest.raises(TypeError, match="multiples must be an integer or a tuple"):
        jit(lambda x, i: nk.tile(x, i))(X, ROWS)
    with pytest.raises(ValueError, match="multiples has 65 axes"):
        jit(lambda x, multiples: nk.tile(x, multiples))(X, (1,) * 65)


@pytest.mark.slow
def test_array_likes_and_python_numbers():
    assert_same_bits(agreed(lambda x: nk.gather(x, [[2], [0]], 1), X), X[:, [[2], [0]]])
    assert_same_bits(agreed(lambda: nk.gather((1.5, 2.5), 1)), np.array(2.5))
    assert_same_bits(agreed(lambda: nk.concat(([1], (2.5, 3.0)))), np.array([1, 2.5, 3]))
    assert_same_bits(agreed(lambda: nk.split([1, 2], 2)), (np.array([1]), np.array([2])))

    def fill(x, value):
        return nk.strided_slice_assign(x, ..., value)

    small = np.zeros(2, np.uint8)
    assert jit(fill)(small, 255).tolist() == [255, 255]
    assert_refused(ValueError, "^value = 256 does not fit uint8$", fill, small, 256)
    assert_refused(TypeError, "int32 cannot be cast to uint8", fill, small, np.int32(1))


@pytest.mark.slow
def test_arguments_that_are_sometimes_none():
    def take(x, rows, is_default):
        return nk.gather(x, rows, None if is_default else 1)

    assert_same_bits(agreed(take, X, ROWS[1:], True), X[ROWS[1:]])
    assert_same_bits(agreed(take, X, ROWS[1:], False), X[:, ROWS[1:]])

    def forward(x, rows, axis=None, mode="raise", out=None):
        return nk.gather(x, rows, axis, mode=mode, out=out)

    assert_same_bits(numba.njit(forward)(X, ROWS), X[ROWS])


@pytest.mark.slow
def test_the_greatest_rank():
    x, multiples = np.arange(4.0).reshape((2,) + (1,) * 62 + (2,)), (2,) + (1,) * 62 + (3,)
    tiled = agreed(lambda x, multiples: nk.tile(x, multiples), x, multiples)
    assert tiled.reshape(4, 6).tolist() == np.tile(x.reshape(2, 2), (2, 3)).tolist()
    summed = agreed(lambda g, m, shape: nk.tile_grad(g, m, shape), tiled, multiples, x.shape)
    assert_same_bits(summed, 6 * x)


@pytest.mark.slow
def test_nothing_leaks():
    @numba.njit
    def everything(x, rows, stream):
        nk.scatter_add(x, rows, x[:3].astype(np.float32))
        nk.gather(x, [1, 0, 2, 3], out=x)
        stream.step(x[0])
        parts = nk.split(nk.concat([x, x]), 2) + nk.split(nk.concat((x, x > 0)), 2, copy=None)[:0]
        return parts, nk.split(x, sizes=rows[:2] + 1, copy=False), stream

    @numba.njit
    def failing(value):
        return nk.gather(X, value)

    def held():
        counts = rtsys.get_allocation_stats()
        return counts.mi_alloc - counts.mi_free, counts.alloc - counts.free

    arguments = X.copy(), np.array([2, 0, 1]), nk.GRU(3, 2).stream()
    assert everything(*arguments)[-1] is arguments[-1]
    failing(0)
    _nrt_python.memsys_enable_stats()
    try:
        before = held()
        everything(*arguments)
        assert held() == before
        with pytest.raises(IndexError, match="indices = 9 is not in"):
            failing(9)
        assert held()[0] == before[0]
    finally:
        _nrt_python.memsys_disable_stats()


@pytest.mark.slow
def test_errors_can_be_caught_in_compiled_code():
    @numba.njit
    def first_column_or_nan(x, rows):
        try:
            return nk.gather(x, rows)[0, 0]
        except Exception:
            return np.nan

    assert first_column_or_nan(X, ROWS) == 9
    assert np.isnan(first_column_or_nan(X, ROWS + 9))

    @numba.njit
    def attempt(x, value):
        try:
            nk.strided_slice_assign(x, ..., value)
        except Exception:
            return False
        return True

    x = np.ones(2, np.uint8)
    assert not attempt(x, 256)
    assert x.tolist() == [1, 1]


def _in_parallel(x, rows, out):
    for n in numba.prange(len(x)):
        picked = nk.gather(x[n], rows[n], 1, batch_dims=1, mode="wrap")
        halves = nk.split(nk.tile(picked, (2, 1)), 2)
        joined = nk.concat((halves[0], nk.strided_slice(halves[1], np.s_[:, ::-1])), 1)
        product = nk.gemm(joined, joined, trans_b=True)
        nk.strided_slice_assign(out, n, nk.tile_grad(product, (4, 1), (1, 4)))
        nk.scatter_add(out[n], rows[n, 0], 1.0, mode="clip")
    return out


@pytest.mark.slow
def test_within_prange(rng):
    x, rows = rng.integers(9, size=(200, 4, 6)).astype(float), rng.integers(-9, 9, (200, 4, 5))
    result = numba.njit(parallel=True)(_in_parallel)(x, rows, np.empty((200, 4)))
    assert_same_bits(result, _in_parallel(x, rows, np.empty((200, 4))))


USER_MODULE = """
import numba, numpy as np, numbakit as nk

@numba.njit(cache=True)
def refused(x):
    return nk.gemm(x, x)

@numba.njit(cache=True)
def outer(x):
    return refused(x)

@numba.njit(cache=True, parallel=True)
def squares(x):
    total = 0.0
    for n in numba.prange(len(x)):
        total += nk.gemm(x[n : n + 1], x[n : n + 1], trans_b=True)[0, 0]
    return total

@numba.njit(cache=True, parallel=True)
def in_a_worker(x):
    for n in numba.prange(len(x)):
        if n == len(x) - 1:
            refused(x)

def show(function):
    try:
        result = function(np.array([[1.0], [2.0], [3.0]]))
    except ValueError as error:
        result = str(error).split()[-1]
    print(result, "loaded" if function.stats.cache_hits else "compiled")
"""


@pytest.mark.slow
def test_users_cached_functions_in_new_processes(tmp_path):
    (tmp_path / "user.py").write_text(USER_MODULE)
    package, cache = shutil.copytree(ROOT / "numbakit", tmp_path / "numbakit"), tmp_path / "cache"

    def shown(*names):
        code = "from user import *" + "".join(f"; show({name})" for name in names)
        return run_python(code, cwd=tmp_path, NUMBA_CACHE_DIR=cache).splitlines()

    assert shown("squares", "refused") == ["14.0 compiled", "rows compiled"]
    # These are compiled around a function that was itself loaded.
    assert shown("in_a_worker") == ["rows compiled"]
    assert shown("squares", "outer") == ["14.0 loaded", "rows compiled"]
    shutil.rmtree(cache / "numbakit")
    assert shown("outer", "in_a_worker") == ["rows loaded"] * 2

    source = package / "plans" / "matrices.py"
    source.write_text(source.read_text().replace("has rows", "has lines"))
    assert shown("outer") == ["lines compiled"]


@pytest.mark.slow
def test_a_users_fastmath_does_not_reach_the_kernels(tmp_path):
    code = """
        import numba, numpy as np, numbakit as nk
        from numbakit.backends.cpu.strided.summing import folder

        @numba.extending.overload(np.seterr)
        def while_compiling():
            print("fast" in folder(np.dtype("f8")).compiled.inspect_llvm().split())
            return lambda: None

        numba.njit(lambda: np.seterr(), fastmath=True)()
    """
    assert run_python(code, NUMBA_CACHE_DIR=tmp_path) == "False"


def test_import_leaves_the_overloads_until_they_are_needed():
    code = """
        import sys
        from numbakit import *
        print([name for name in sys.modules if "numbakit.njit." in name])
    """
    assert run_python(code) == "[]"
