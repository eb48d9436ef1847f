import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import numbakit as nk
from numbakit.backends.cpu import blas
from tests.arrays import (
    LAYOUTS,
    Guarded,
    assert_fresh,
    assert_same,
    laid_out,
    peak_bytes,
    random_array,
)

pytestmark = pytest.mark.usefixtures("device")

sizes, layouts = st.sampled_from([2, 7, 1, 33, 0]), st.sampled_from(LAYOUTS)


@given(
    st.tuples(sizes, sizes, sizes),
    st.tuples(layouts, layouts, layouts),
    st.tuples(st.booleans(), st.booleans()),
    st.sampled_from(["f4", "f8"]),
    st.sampled_from([1, -2.5, 0]),
    st.sampled_from([0, 1, 0.5]),
)
def test_matches_numpy(mnk, layouts, transposes, dtype, alpha, beta):
    (m, n, k), rng = mnk, np.random.default_rng(mnk)
    a, b, c = (random_array(rng, shape, dtype) for shape in ((m, k), (k, n), (m, n)))
    product = (alpha * (a.astype(int) @ b.astype(int))).astype(dtype)
    trans_a, trans_b = transposes
    a, b = laid_out(a.T if trans_a else a, layouts[0]), laid_out(b.T if trans_b else b, layouts[1])
    options = {"trans_a": trans_a, "trans_b": trans_b, "alpha": alpha}

    result = nk.gemm(a, b, **options)
    assert_same(result, product)
    assert_fresh(result, a, b)
    out = Guarded(c if beta else c * np.nan, layouts[2])
    assert nk.gemm(a, b, **options, beta=beta, out=out.array) is out.array
    assert_same(out.array, product + beta * c)
    out.assert_intact()


@pytest.mark.parametrize("orders", list(itertools.product("CF", repeat=3)), ids="".join)
@pytest.mark.host_only
def test_contiguous_operands_are_not_copied(orders):
    a, b, out = (np.ones((200, 200), order=order) for order in orders)
    assert peak_bytes(lambda: nk.gemm(a, b, trans_b=True, out=out)) < a.nbytes / 10


def test_overlap_swapped_bytes_and_broadcast_rows(rng):
    a = random_array(rng, (40, 40), "f8")
    assert_same(
        nk.gemm(a.astype(">f8"), np.broadcast_to(a[0], a.shape)), a @ np.tile(a[0], (40, 1))
    )
    expected = a @ a + a
    assert_same(nk.gemm(a, a, beta=1, out=a), expected)


@pytest.mark.parametrize("size", [2, 200])
def test_alpha_zero_reads_neither_matrix(size):
    assert not nk.gemm(np.full((size, size), np.nan), np.eye(size), alpha=np.array(0.0)).any()


@pytest.mark.host_only
def test_sizes_past_the_integers_of_blas(rng, monkeypatch):
    monkeypatch.setattr(blas, "BLAS_INT_MAX", 5)
    a, b, c = (random_array(rng, shape, "f4") for shape in ((13, 17), (17, 11), (13, 11)))
    assert_same(nk.gemm(a, b, alpha=2, beta=3, out=c.copy()), 2 * a @ b + 3 * c)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"a": np.ones((2, 3), int)}, TypeError, "a must be float32 or float64, not int64"),
        ({"a": np.ones((2, 3), "f4")}, TypeError, "one dtype, not float32 and float64"),
        ({"b": np.ones(3)}, ValueError, r"b must be a matrix, but has shape \(3,\)"),
        ({"trans_a": True}, ValueError, r"op\(a\) of shape \(3, 2\).*\(3, 4\)"),
        ({"trans_b": "N"}, TypeError, "trans_b must be True or False, not 'N'"),
        ({"alpha": 1j}, TypeError, "alpha must be a real number, not 1j"),
        ({"beta": 1}, ValueError, "beta = 1.0 scales out, but no out"),
        ({"out": np.ones((4, 2))}, ValueError, r"out has shape \(4, 2\)"),
    ],
)
def test_refuses(changes, error, message):
    with pytest.raises(error, match=message):
        nk.gemm(**{"a": np.ones((2, 3)), "b": np.ones((3, 4)), **changes})
