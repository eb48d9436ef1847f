"""float32 sums of millions of terms."""

import functools

import ml_dtypes
import numpy as np
import pytest

import numbakit as nk
from numbakit.backends.cpu.lookup import long_sums
from tests.arrays import LAYOUTS, Guarded, assert_same, laid_out
from tests.compiled import agreed, agreed_in_place
from tests.conftest import slow

MANY = 20_000_000
ROUNDING = 2**-23


def repeated(value, dtype, *shape):
    return np.broadcast_to(np.array(value, dtype), shape)


@pytest.mark.parametrize("rows", [3, 600_000])
@pytest.mark.parametrize("term", [1, 0.1])
@pytest.mark.parametrize("dtype", ["f4", *slow(["c8", ">f4"])])
def test_a_row_with_all_the_terms(rows, term, dtype):
    at, terms = repeated(1, "i4", MANY), repeated(term, dtype, MANY)
    expected = np.zeros(rows)
    expected[1] = MANY * float(np.float32(term))
    for found in (
        nk.scatter_add(np.zeros(rows, dtype), at, term),
        nk.gather_grad(terms, at, rows),
        nk.gather_reduce_grad(terms[:1], np.zeros(rows, dtype), at[None]),
    ):
        assert found.dtype == dtype
        np.testing.assert_allclose(found, expected, rtol=ROUNDING)


def test_a_bag_with_all_the_terms():
    table, at = np.float32([0, 0.1]), repeated(1, "i4", MANY)
    for found, expected in (
        (nk.gather_reduce(table, at, [0, 1, MANY]), [0.1, 0.1 * (MANY - 1)]),
        (nk.gather_reduce(table, at, reduce="mean"), 0.1),
        (nk.gather_reduce(repeated(0.1, "f4", MANY), None, [0, MANY]), [0.1 * MANY]),
        (nk.tile_grad(repeated(0.1, "f4", MANY), MANY, 1), [0.1 * MANY]),
    ):
        np.testing.assert_allclose(found, expected, rtol=2 * ROUNDING)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_short_floats(dtype):
    found = nk.scatter_add(np.zeros(600_000, dtype), repeated(0, "i4", 1 << 25), dtype(2**-10))
    assert found[0] == 2**15


@pytest.fixture
def all_are_long(monkeypatch):
    monkeypatch.setattr(long_sums, "MOST_TERMS", 0)


def fractions(rng, shape, dtype):
    """Their sums are exact in float64, but not in float32."""
    real, imaginary = rng.integers(-(2**23), 2**23, (2, *shape)) / 2**10
    return (real + 1j * imaginary if dtype == "c8" else real).astype(dtype)


SHAPES = [((7,), 0), ((9000,), 0), ((50, 3), 0), ((5, 43), 0), ((4, 50), 1), ((3, 9, 2), 1)]


@pytest.mark.parametrize("dtype", ["f4", *slow(["c8"])])
@pytest.mark.parametrize(("shape", "axis"), [*SHAPES, ((3, 700), 0)], ids=str)
def test_scatters_round_once(all_are_long, on_each_thread_count, rng, shape, axis, dtype):
    at = rng.integers(shape[axis], size=1000 if shape[-1] == 700 else 70_000 // len(shape) ** 2)
    table = fractions(rng, shape, dtype)
    rows, key = fractions(rng, table.take(at, axis).shape, dtype), (slice(None),) * axis + (at,)
    sums = np.zeros(shape, np.result_type(dtype, "f8"))
    np.add.at(sums, key, rows)
    for found in on_each_thread_count(lambda: nk.gather_grad(rows, at, shape, axis)):
        assert_same(found, sums.astype(dtype))
    for layout in LAYOUTS:
        target, terms = Guarded(table, layout), laid_out(rows, layout)
        assert_same(nk.scatter_add(target.array, at, terms, axis), (table + sums).astype(dtype))
        assert_same(nk.gather_grad(terms, at, shape, axis, out=target.array), sums.astype(dtype))
        target.assert_intact()


def test_coordinates_batches_and_bad_indices(all_are_long, rng):
    table, rows = fractions(rng, (2, 4, 5), "f4"), fractions(rng, (2, 900), "f4")
    at, expected = tuple(rng.integers(-1, 4, (2, 2, 900))), table.astype("f8")
    kept = (at[0] >= 0) & (at[1] >= 0)
    np.add.at(expected, (np.nonzero(kept)[0], at[0][kept], at[1][kept]), rows[kept])
    before = table.copy()
    with pytest.raises(IndexError):
        nk.scatter_add(table, at, rows, (1, 2), batch_dims=1, mode="strict")
    assert_same(table, before)
    nk.scatter_add(table, at, rows, (1, 2), batch_dims=1, mode="fill")
    assert_same(table, expected.astype("f4"))


@pytest.mark.parametrize("dtype", ["f4", *slow(["c8"])])
@pytest.mark.parametrize("row", [(), (11,), (2, 3), (600,)], ids=str)
def test_bags_round_once(all_are_long, on_each_thread_count, rng, row, dtype):
    count = 3000 if row == (600,) else 40_000
    offsets, at = [0, 5, 5, count - 9, count], rng.integers(-1, 30, count)
    table, grad = fractions(rng, (30, *row), dtype), fractions(rng, (4, *row), dtype)
    weights, matrix = rng.choice([0.5, -1, 2], count), np.zeros((4, 30))
    np.add.at(matrix, (np.repeat(range(4), np.diff(offsets)), at), weights * (at >= 0))
    options = {"weights": weights, "mode": "fill"}
    for given in (table, laid_out(table, "fortran")):
        reduce = functools.partial(nk.gather_reduce, given, at, offsets, **options)
        for found in on_each_thread_count(reduce):
            assert_same(found, np.tensordot(matrix, table, 1).astype(dtype))
    spread = functools.partial(nk.gather_reduce_grad, grad, table, at, offsets, **options)
    for found in on_each_thread_count(spread):
        assert_same(found, np.tensordot(matrix.T, grad, 1).astype(dtype))


@pytest.mark.slow
def test_inside_njit():
    count = long_sums.MOST_TERMS + 1
    table, at, expected = np.float32([0, 0.1]), np.ones(count, np.int64), 0.1 * count
    added = agreed_in_place(lambda x, at: nk.scatter_add(x, at, 0.1), 0 * table, "stepped", at)
    reduced = agreed(lambda x, at: nk.gather_reduce(x, at), table, at[None])
    spread = agreed(lambda x, at: nk.gather_reduce_grad(x[1:], x, at), table, at[None])
    np.testing.assert_allclose([added[1], reduced[0], spread[1]], expected, rtol=ROUNDING)
