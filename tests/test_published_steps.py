"""Sixteen published recurrences, at their own sizes: against JAX, and bit for bit."""

import functools

import numpy as np
import pytest

import numbakit as nk
from asv_bench.benchmarks import narrow_steps as narrow
from asv_bench.benchmarks import tensor_steps as tensor
from asv_bench.benchmarks.recurrences import mapped
from tests.arrays import assert_near, assert_same
from tests.conftest import peer, slow
from tests.structured import by_row, looped, noise_like, pairs, sliced, streamed, trained, zipped

QUICK = [narrow.holt_winters, narrow.hmm, tensor.deltanet, tensor.sampler]
OTHERS = [
    *(narrow.garch, narrow.hbv, narrow.compressor, narrow.allpole, narrow.rk4, narrow.kalman),
    *(tensor.mamba, tensor.ltc, tensor.tcn, tensor.attention, tensor.lif, tensor.cfc),
]
published = pytest.mark.parametrize("make", [*QUICK, *slow(OTHERS)])

STEPS, LENGTHS, CHUNKS = 15, np.array([9, 15, 0, 1, 14]), [None, None, 5, 7, None]


def problem(recurrence, steps, batch):
    """The weights, and what `trained` takes. Float32 holds all their numbers exactly."""
    rng, (x, state, weights) = np.random.default_rng(1), recurrence.arrays(steps, batch, "f8")
    state = mapped(lambda part: part if part.any() else rng.random(part.shape), state)
    first_row = looped(recurrence.step, weights, sliced(x, np.s_[:1]), state)[0]
    dy = mapped(lambda y: rng.standard_normal((steps, *y.shape[1:])), first_row)
    arrays = weights, (x, state, (dy, noise_like(state, rng)))
    return mapped(lambda array: array.astype("f4").astype("f8"), arrays)


def by_jax(recurrence, weights, x, state, seeds):
    """A function from lengths and `reverse` to the results of `trained`, compiled only once."""
    jax, library = peer("jax"), peer("asv_bench.peers.with_jax").LIBRARY

    def run(exists, order, x, state, weights):
        def step(state, now):
            def kept(new, old=0):
                return jax.numpy.where(by_row(now[1], new), new, old)

            y, after = recurrence.step(now[0], state, weights, library)
            return zipped(kept, after, state), mapped(kept, y)

        state, y = jax.lax.scan(step, state, sliced((x, exists), order))
        return sliced(y, order), state

    @jax.jit
    def with_gradients(exists, order, *arrays):
        results, pullback = jax.vjp(functools.partial(run, exists, order), *arrays[:3])
        return results, pullback(arrays[3])

    def results(lengths, reverse):
        times = np.arange(STEPS)
        exists, order = times[:, None] < lengths, times[:: -1 if reverse else 1]
        with jax.enable_x64():
            return with_gradients(exists, order, x, state, weights, seeds)

    return results


@published
def test_outputs_and_gradients_match_jax(make):
    recurrence, batch = make(), len(LENGTHS)
    weights, (x, state, seeds) = problem(recurrence, STEPS, batch)
    expected = by_jax(recurrence, weights, x, state, seeds)
    for dtype, engine, tolerance in (
        ("f8", "auto", 1e-11),
        ("f8", "blas", 1e-11),
        ("f4", "auto", 1e-4),
    ):
        for lengths, reverse in ((None, False), (LENGTHS, False), (LENGTHS, True)):
            layer = recurrence.layer(weights, dtype=dtype, engine=engine, reverse=reverse)
            right = expected(np.full(batch, STEPS) if lengths is None else lengths, reverse)
            found = [*pairs(trained(layer, x, state, seeds, lengths), right)]
            found += pairs(layer(x, state, lengths=lengths), right[0])
            if lengths is None:
                found += pairs(streamed(layer, x, state, CHUNKS), right[0])
            for ours, theirs in found:
                assert ours.dtype == dtype
                assert_near(ours, theirs, tolerance)


def assert_same_bits(ours, theirs):
    for pair in pairs(ours, theirs):
        assert_same(*pair)


@published
def test_a_rows_bits_depend_on_neither_threads_nor_batch_nor_streaming(make, on_each_thread_count):
    recurrence = make()
    weights, (x, state, (dy, d_state)) = problem(recurrence, STEPS, 300)
    layer = recurrence.layer(weights, dtype="f4")

    def of_rows(rows, sequence, state):
        return sliced(sequence, np.s_[:, rows]), sliced(state, rows)

    whole, on_all_threads = on_each_thread_count(lambda: trained(layer, x, state, (dy, d_state)))
    assert_same_bits(on_all_threads, whole)
    for rows in (np.s_[299:], np.s_[17:20], np.s_[100:137], np.s_[:]):
        given, expected = of_rows(rows, x, state), of_rows(rows, *whole[0])
        results, gradients = trained(layer, *given, of_rows(rows, dy, d_state))
        assert_same_bits(gradients[:2], of_rows(rows, *whole[1][:2]))
        for found in (results, layer(*given), streamed(layer, *given, CHUNKS)):
            assert_same_bits(found, expected)


@pytest.mark.parametrize("width", [1, 24])
def test_a_lookups_gradient_has_the_same_bits_on_any_threads(width, on_each_thread_count, rng):
    def step(tokens, state, w):
        return w["table"][tokens.astype(int)], ()

    tokens, dy = rng.integers(7, size=(40, 300, 3)), rng.standard_normal((40, 300, 3, width), "f4")
    layer = nk.Recurrent(step, {"table": np.ones((9, width))}, 3)
    one, many = on_each_thread_count(lambda: layer.vjp(tokens)[1](dy)[2]["table"])
    assert_same(many, one)
    np.add.at(expected := np.zeros((9, width)), tokens, dy)
    assert_near(one, expected, 1e-5)
