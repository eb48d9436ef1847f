"""Many lookups of rows of 20 to 64 bytes, or to 256 in bags, which have kernels of their own."""

import itertools

import numpy as np
import pytest

import numbakit as nk
from numbakit.backends.cpu.lookup.binding import MANY_WIDE_ITEMS
from numbakit.backends.cpu.lookup.long_sums import MOST_TERMS
from tests.arrays import Guarded, assert_same

pytestmark = pytest.mark.slow

COUNT = MANY_WIDE_ITEMS + 5
FOLDS = {"set": np.ndarray.__setitem__, "sum": np.add.at, "max": np.maximum.at}
rows = pytest.mark.parametrize(("dtype", "width"), [("f4", 5), ("f8", 7), ("i1", 44), ("f4", 16)])


def whole_numbers(rng, shape, dtype):
    """Their sums are exact in any order."""
    return rng.integers(-9, 9, shape).astype(dtype)


@rows
@pytest.mark.parametrize("sizes", [(3001,), (61, 47)], ids=str)
def test_gathers_and_scatters(rng, dtype, width, sizes):
    start, axes = whole_numbers(rng, (*sizes, width), dtype), tuple(range(len(sizes)))
    at = tuple(rng.integers(size, size=COUNT) for size in sizes)
    updates = whole_numbers(rng, (COUNT, width), dtype)
    for index in (sizes[0] - 1, -2):  # the second leaves the later rows to the general kernel
        at[0][9001] = index
        out = Guarded(updates, "c")
        assert_same(nk.gather(start, at, axes, out=out.array), start[at])
        out.assert_intact()
        for reduce, fold in FOLDS.items():
            fold(expected := start.copy(), at, updates)
            target = Guarded(start, "c")
            assert_same(nk.scatter(target.array, at, updates, axes, reduce=reduce), expected)
            target.assert_intact()
    at[0][9001] = sizes[0]
    with pytest.raises(IndexError, match=rf"\[9001\] = {sizes[0]} is not in"):
        nk.scatter_add(target := start.copy(), at, updates, axes)
    assert_same(target, start)


@rows
def test_columns(rng, dtype, width):
    table, at = whole_numbers(rng, (900, 30, width), dtype), rng.integers(30, size=21)
    assert_same(found := nk.gather(table, at, 1), table[:, at])
    np.add.at(expected := np.zeros_like(table), (slice(None), at), found)
    assert_same(nk.gather_grad(found, at, table.shape, 1), expected)


@pytest.mark.parametrize(("dtype", "width"), [("f4", 5), ("f8", 7), ("f4", 37), ("f4", 64)])
def test_bags(rng, dtype, width):
    table, at = whole_numbers(rng, (300, width), dtype), rng.integers(300, size=COUNT)
    starts, weights = np.unique([0, *rng.integers(COUNT, size=4000)]), (at % 5).astype(dtype)
    offsets = np.append(starts, COUNT)
    sums = np.add.reduceat(table[at] * weights[:, None], starts)
    assert_same(nk.gather_reduce(table, at, offsets, weights=weights), sums)
    largest = np.maximum.reduceat(table[at], starts)
    assert_same(nk.gather_reduce(table, at, offsets, reduce="max"), largest)


@pytest.mark.parametrize("width", [3, 37])
def test_long_bags_have_the_same_bits_by_every_route(rng, width, on_each_thread_count):
    table, at = rng.random((300, width), np.float32), rng.integers(300, size=4 * COUNT)
    offsets = np.array([5, 40, 40, 30_000, 30_001, 60_000, len(at) - 3])
    exact = [table[at[a:b]].sum(0, float) for a, b in itertools.pairwise(offsets)]
    one, shared = on_each_thread_count(lambda: nk.gather_reduce(table, at, offsets))
    np.testing.assert_allclose(one, exact, 1e-5)
    assert_same(shared, one)
    assert_same(nk.gather_reduce(table, at.repeat(2)[::2], offsets), one)  # by the general kernel
    at[::7001] -= 300  # from each of these on
    assert_same(nk.gather_reduce(table, at, offsets), one)


def test_long_sums(rng):
    at, row = rng.integers(2, size=MOST_TERMS + 3), np.arange(1, 6, dtype="f4") / 10
    expected = np.bincount(at)[:, None] * row.astype(float)
    np.testing.assert_allclose(nk.scatter_add(np.zeros((2, 5), "f4"), at, row), expected, 1e-7)
