"""The lookups inside `@njit`, against NumPy and against the bits of Python's call."""

import numpy as np
import pytest

import numbakit as nk
from numbakit.indexmath import MODES
from tests.arrays import LAYOUTS, assert_fresh, assert_near, random_array
from tests.compiled import (
    DTYPES,
    SUMMED,
    agreed,
    agreed_in_place,
    anyhow,
    assert_refused,
    assert_same_bits,
    random_shape,
    reals,
)

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("dtype", DTYPES)
def test_gather(rng, dtype):
    for width in [*range(1, 20), 31, 32, 33, 63, 64, 65, 127, 128, 129, 300]:
        table, axis = anyhow(rng, random_array(rng, (5, width), dtype)), int(rng.random() < 0.2)
        indices = rng.integers(-table.shape[axis], table.shape[axis], random_shape(rng, 2))
        rows = agreed(lambda x, i, axis: nk.gather(x, i, axis), table, anyhow(rng, indices), axis)
        assert_same_bits(rows, np.take(table, indices, axis))
        assert_fresh(rows, table)


@pytest.mark.parametrize("index_dtype", ["i1", "u4", "u8"])
def test_modes_and_batches(rng, index_dtype):
    def take(out, table, indices, axis, batch_dims, mode):
        return nk.gather(table, indices, axis, batch_dims=batch_dims, mode=mode, out=out)

    for _ in range(60):
        table, mode = rng.random((2, 3, 4)), MODES[rng.integers(5)]
        axis, wild = int(rng.choice([1, -1])), mode not in ("raise", "strict")
        indices = rng.integers(-9 * wild, 3 + 9 * wild, (2, 5)).astype(index_dtype)
        expected = nk.gather(table, indices, axis, batch_dims=1, mode=mode)
        agreed_in_place(take, expected * 0, "stepped", table, indices, axis, -1, mode)
    indices = np.array([[2], [0]], index_dtype)
    rows = agreed(lambda x, i: nk.gather(x, i, batch_dims=-1), table, indices)
    assert_same_bits(rows, np.take_along_axis(table, indices[..., None].astype(int), 1))


@pytest.mark.parametrize("dtype", SUMMED)
def test_gather_grad_and_scatter_add(rng, dtype):
    def gradient(out, grad, indices, axis):
        return nk.gather_grad(grad, indices, out.shape, axis, out=out)

    def add(target, indices, updates, axis):
        return nk.scatter_add(target, indices, updates, axis)

    # The last three are summed in several copies of the table.
    for shape, axis, count in [
        *(((4, width), 0, 9) for width in (0, 1, 2, 3, 17, 70)),
        *(((3, 5), 1, 0), ((30, 5), 1, 2000), ((7, 1), 0, 70_001), ((5, 33), 0, 40_000)),
        ((3, 5), 1, 70_000),
    ]:
        indices, key = rng.integers(shape[axis], size=count), (slice(None),) * axis
        rows = anyhow(rng, reals(rng, np.take(np.zeros(shape), indices, axis).shape, dtype))
        target, layout = reals(rng, shape, dtype), rng.choice(LAYOUTS)
        sums = np.zeros(shape, np.result_type(dtype, "f8") if rows.dtype.kind in "fc" else dtype)
        np.add.at(sums, (*key, indices), rows)
        grad = agreed(
            lambda g, i, s, axis: nk.gather_grad(g, i, s, axis), rows, indices, shape, axis
        )
        assert_near(grad, sums, 1e-4 * (rows.dtype.kind in "fc"))
        assert_same_bits(agreed_in_place(gradient, target, layout, rows, indices, axis), grad)
        added = agreed_in_place(add, target, layout, indices, rows, axis)
        assert_near(added, target + sums, 1e-4 * (rows.dtype.kind in "fc"))


@pytest.mark.parametrize("mode", ["raise", "fill", "wrap"])
@pytest.mark.parametrize("count", [37, 70_003])
def test_single_items_with_an_odd_index_anywhere(rng, mode, count):
    def add(target, indices, updates, mode):
        return nk.scatter_add(target, indices, updates, mode=mode)

    table, updates = reals(rng, (9,), "f4"), reals(rng, (count,), "f4")
    for position in (0, 5, 8, count // 2 + 3, count - 1):
        indices = rng.integers(9, size=count)
        indices[position] = -2
        is_kept = (indices >= 0) | (mode != "fill")
        items = agreed(lambda x, i, mode: nk.gather(x, i, mode=mode), table, indices, mode)
        assert_same_bits(items, np.where(is_kept, table[indices], np.float32(0)))
        added = agreed_in_place(add, table, "c", indices, updates, mode)
        assert_near(added, table + np.bincount(indices % 9, updates * is_kept, 9), 1e-4)
        indices[position] = 9
        message = rf"^indices\[{position}\] = 9 is not"
        assert_refused(IndexError, message, add, table, indices, updates, "raise")
        assert_refused(IndexError, message, lambda x, i: nk.gather(x, i), table, indices)
        assert_refused(IndexError, message, lambda g, i: nk.gather_grad(g, i, 9), updates, indices)


def test_untouched_rows_keep_a_negative_zero():
    def add(target, indices):
        return nk.scatter_add(target, indices, 1)

    added = agreed_in_place(add, np.full(3, -0.0, "f4"), "c", np.zeros(70_000, int))
    assert_same_bits(added, np.float32([70_000, -0.0, -0.0]))
