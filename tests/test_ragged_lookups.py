"""Lookups whose number changes from call to call share their jobs."""

import numpy as np
import pytest

import numbakit as nk
from numbakit.backends.cpu.lookup import binding
from tests.conftest import forget_plans

SHAPES = [(count,) for count in range(257, 321)] + [(n, 300 // n) for n in range(2, 40)]


def gathers(table, indices):
    np.testing.assert_array_equal(nk.gather(table, indices), table[indices])


def scatters(table, indices):
    target, expected = table.copy(), table.copy()
    np.add.at(expected, indices, table[indices])
    nk.scatter_add(target, indices, table[indices])
    np.testing.assert_array_equal(target, expected)


def reduces(table, indices):
    sums = nk.gather_reduce(table, indices.ravel(), [0, 7, 7, indices.size])
    rows = table[indices.ravel()]
    np.testing.assert_array_equal(sums, [rows[:7].sum(0), 0 * rows[0], rows[7:].sum(0)])


@pytest.mark.parametrize("check", [gathers, scatters, reduces])
def test_one_job_serves_many_numbers_of_indices(check, rng, monkeypatch):
    table, routed = rng.integers(100, size=(77, 3)).astype("f4"), []
    route = binding._route
    monkeypatch.setattr(binding, "_route", lambda *given: routed.append(given) or route(*given))
    forget_plans()
    check(table, rng.integers(77, size=320))
    first = len(routed)
    for shape in SHAPES:
        check(table, rng.integers(-77, 77, size=shape))
    assert len(routed) == first > 0


@pytest.mark.parametrize("width", [1, 5, 40])
def test_what_follows_the_indices_and_the_result_is_left_alone(width, rng, on_each_thread_count):
    table = rng.random((77, width), np.float32)
    indices = np.append(rng.integers(77, size=(3, 683)), [77] * 600)

    def gathered():
        memory = np.full((len(indices), width), -1, np.float32)
        nk.gather(table, indices[:2049].reshape(3, -1), out=memory[:2049].reshape(3, -1, width))
        return memory

    for memory in on_each_thread_count(gathered):
        np.testing.assert_array_equal(memory[:2049], table[indices[:2049]])
        assert (memory[2049:] == -1).all()


@pytest.mark.parametrize("axis", [0, 1])
def test_a_bad_index_is_named_by_its_own_axes(axis):
    indices = np.zeros((3, 683), int)
    indices[2, 682] = 77
    with pytest.raises(IndexError, match=r"indices\[2, 682\] = 77 "):
        nk.gather(np.zeros((77, 77)), indices, axis)


@pytest.mark.parametrize("reduce", ["sum", "mean"])
@pytest.mark.parametrize("bags", [50, 3000])
def test_empty_bags_are_zeros_in_memory_that_was_not(reduce, bags, rng, device):
    table, lengths = rng.integers(9, size=(77, 37)).astype("f4"), rng.integers(3, size=bags) * 2
    indices, bounds = rng.integers(77, size=lengths.sum()), np.append(0, lengths.cumsum())
    expected = np.zeros((bags, 37), "f4")
    np.add.at(expected, np.repeat(np.arange(bags), lengths), table[indices])
    expected /= np.maximum(lengths, 1)[:, None] if reduce == "mean" else 1
    np.full(expected.shape, np.nan, "f4")  # whose memory the result is likely to get
    np.testing.assert_array_equal(nk.gather_reduce(table, indices, bounds, reduce=reduce), expected)
