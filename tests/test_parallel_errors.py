"""An error on one of Numba's worker threads reaches the caller."""

import numba
import numpy as np
import pytest
from numba.core.runtime import _nrt_python, rtsys

import numbakit as nk

TABLE, COUNT = np.arange(15.0).reshape(5, 3), 16
BAD_INDEX = r"= 50 is not in \[-5, 5\)"


def tokens_with(*bad):
    tokens = np.ones((COUNT, 2), np.int64)
    tokens[list(bad), 1] = 50
    return tokens


@numba.njit(parallel=True)
def embed(table, tokens, out):
    for n in numba.prange(len(tokens)):
        nk.gather(table, tokens[n], out=out[n])


@pytest.mark.parametrize("bad", [[0], [COUNT - 1], range(COUNT)], ids=["first", "last", "all"])
def test_a_bad_index_in_any_iteration(bad):
    out = np.zeros((COUNT, 2, 3))
    with pytest.raises(IndexError, match=BAD_INDEX):
        embed(TABLE, tokens_with(*bad), out)
    assert not out[list(bad)].any()
    embed(TABLE, tokens_with(), out)
    assert (out == TABLE[1]).all()


@pytest.mark.slow
def test_errors_that_lose_the_race_are_freed():
    def leaked(*bad):
        before = rtsys.get_allocation_stats()
        with pytest.raises(IndexError):
            embed(TABLE, tokens_with(*bad), np.zeros((COUNT, 2, 3)))
        after = rtsys.get_allocation_stats()
        return (after.alloc - before.alloc) - (after.free - before.free)

    _nrt_python.memsys_enable_stats()
    try:
        leaked(0)
        assert leaked(*range(COUNT)) == leaked(0)
    finally:
        _nrt_python.memsys_disable_stats()


@numba.njit
def first_item(token):
    return nk.gather(TABLE, token)[0]


@pytest.mark.slow
def test_through_other_functions_a_reduction_and_a_try():
    @numba.njit(parallel=True, nogil=True)
    def total(tokens):
        result = 0.0
        for n in numba.prange(len(tokens)):
            result += first_item(tokens[n, 1])
        return result

    @numba.njit
    def total_or_nan(tokens):
        try:
            return total(tokens)
        except Exception:
            return np.nan

    with pytest.raises(IndexError, match=BAD_INDEX):
        total(tokens_with(COUNT - 1))
    assert np.isnan(total_or_nan(tokens_with(COUNT - 1)))
    assert total_or_nan(tokens_with()) == 3 * COUNT


@pytest.mark.slow
def test_other_operations_and_streams():
    @numba.njit(parallel=True)
    def last_fails(streams, x, which):
        for n in numba.prange(len(streams)):
            own = x[: 3 - (n == len(streams) - 1)]
            if which == 0:
                streams[np.int64(n)].step(own)
            elif which == 1:
                nk.split(own, 3)
            else:
                nk.scatter_add(own, np.int64(2), 1)

    layer, x = nk.GRU(3, 2), np.zeros(3, np.float32)
    streams = numba.typed.List([layer.stream() for _ in range(COUNT)])
    for which, kind in enumerate([ValueError, ValueError, IndexError]):
        with pytest.raises(kind, match="2"):
            last_fails(streams, x, which)


@pytest.mark.slow
def test_parallel_ufuncs():
    @numba.guvectorize(["i8[:], f8[:]"], "(n)->()", target="parallel")
    def by_rows(tokens, out):
        out[0] = first_item(tokens[1])

    by_items = numba.vectorize(["f8(i8)"], target="parallel")(lambda token: first_item(token))
    for ufunc in (by_rows, by_items):
        with pytest.raises(IndexError, match=BAD_INDEX):
            ufunc(tokens_with(COUNT - 1))
        assert (ufunc(tokens_with()) == 3).all()
