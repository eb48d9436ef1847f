"""Random steps of any shape, against themselves on real arrays and finite differences."""

import numpy as np
import pytest

import numbakit as nk
from asv_bench.benchmarks.recurrences import mapped
from tests.arrays import assert_same
from tests.conftest import slow
from tests.random_tensor_step import RandomTensorStep
from tests.reference_rnn import slope
from tests.structured import looped, noise_like, pairs, streamed, trained

pytestmark = [pytest.mark.usefixtures("device"), pytest.mark.not_on_sycl]


def drawn(sizes, outer, rng):
    """Numbers that float32 holds exactly, for a shape or a dict of them."""
    if isinstance(sizes, dict):
        return {key: drawn(shape, outer, rng) for key, shape in sizes.items()}
    return rng.standard_normal(outer + sizes, "f4").astype("f8")


def assert_all_near(ours, theirs, tolerance):
    """An array may be tiny because its terms cancel, and those are near 1."""
    for own, right in pairs(ours, theirs):
        bound = tolerance * np.abs(right).max(initial=1)
        assert own.shape == right.shape
        np.testing.assert_allclose(own, right, rtol=0, atol=bound, equal_nan=False)


def check(step, steps, batch, others):
    """In float64 on the default engine, and then with each of the `others` as options."""
    rng, weights, sizes = np.random.default_rng(step.seed), step.weights, step.state_sizes
    x, rows = drawn(step.input_size, (steps, batch), rng), (batch,)
    is_dict = isinstance(sizes, dict)
    state = drawn(sizes, rows, rng) if is_dict else tuple(drawn(n, rows, rng) for n in sizes)
    lengths = rng.integers(steps + 1, size=batch) if rng.random() < 0.3 else None
    reverse = bool(rng.random() < 0.25)

    def reference():
        return looped(step, weights, x, state, lengths, reverse)

    def made(**options):
        return nk.Recurrent(step, weights, step.input_size, sizes, **{"dtype": "f8"} | options)

    def objective():
        return sum(np.vdot(*pair) for pair in pairs(reference(), seeds))

    seeds, layer = noise_like(expected := reference(), rng), made(reverse=reverse)
    assert_all_near(layer(x, state, lengths=lengths), expected, 1e-11)
    results, gradients = trained(layer, x, state, seeds, lengths)
    assert_all_near(results, expected, 1e-11)
    for ours, array in pairs(gradients, (x, state, weights)):
        direction = rng.standard_normal(array.shape) / np.sqrt(array.size)
        measured = slope(objective, array, direction, 1e-7)
        assert np.vdot(ours, direction) == pytest.approx(measured, rel=1e-5, abs=1e-5)
    for options in others:
        tolerance, other = 1e-4 if "dtype" in options else 1e-11, made(reverse=reverse, **options)
        found = trained(other, x, state, seeds, lengths)
        assert_all_near(found, (expected, gradients), tolerance)
        found = streamed(made(**options), x, state, [None] * steps)
        assert_all_near(found, looped(step, weights, x, state), tolerance)
    return other, x, state, mapped(np.float32, seeds), lengths


BLAS, FLOAT32 = {"engine": "blas"}, {"dtype": "f4"}


def small(seed, others):
    check(RandomTensorStep(seed, [1, 2, 3, 5, 9], 48), 4, 3, others)


def narrow(seed, others):
    """The batches fill no vector."""
    check(RandomTensorStep(seed, [1, 1, 2, 3], 4), 7, [1, 5, 19, 37][seed % 4], others)


def large(seed, others):
    return check(RandomTensorStep(seed, [1, 3, 8, 17, 40], 2000), 6, [1, 3, 12][seed % 3], others)


@pytest.mark.parametrize("seed", [*range(4), *slow(range(4, 8))])
def test_small_steps(seed):
    small(seed, [[FLOAT32], [BLAS]][seed % 2])


@pytest.mark.parametrize("seed", [*range(1000, 1003), *slow(range(1003, 1006))])
def test_narrow_steps(seed):
    narrow(seed, [[FLOAT32], [BLAS]][seed % 3 == 2])


@pytest.mark.host_only
@pytest.mark.parametrize("seed", [*range(2000, 2002), *slow(range(2002, 2007))])
def test_large_steps_on_any_threads(seed, on_each_thread_count):
    layer, *arguments = large(seed, [BLAS, FLOAT32][seed % 2 :])
    one, many = on_each_thread_count(lambda: trained(layer, *arguments), may_be_shared=False)
    for pair in pairs(one, many):
        assert_same(*pair)
