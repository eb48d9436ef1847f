"""Comparisons that the formats' tests share."""

import numpy as np
import pytest

import numbakit as nk
from tests.arrays import assert_near, assert_same

TOLERANCE = 1e-5  # what the layers promise in float32


def flat(results):
    """y, then the state's parts."""
    y, state = results
    return [y, *(state if isinstance(state, tuple) else [state])]


def assert_all_near(actual, expected):
    for ours, theirs in zip(actual, expected, strict=True):
        assert_near(np.asarray(ours), np.asarray(theirs), TOLERANCE)


def assert_computes(layer, module, torch):
    x = torch.randn(5, 2, module.input_size)
    with torch.no_grad():
        assert_all_near(flat(layer(x)), flat(module(x)))


def assert_same_layer(actual, expected):
    assert type(actual) is type(expected)
    assert repr(actual) == repr(expected)
    weights = actual.state_dict()
    assert list(weights) == list(expected.state_dict())
    for key, array in expected.state_dict().items():
        assert_same(weights[key], array)


def assert_refused(path, cause, name=None, **options):
    with pytest.raises(ValueError, match=cause) as caught:
        nk.load(path, name, **options)
    assert str(path) in str(caught.value)


def assert_every_cut_is_refused(path):
    whole = path.read_bytes()
    nk.load_all(path)
    for size in [*range(0, len(whole), len(whole) // 20), *range(-8, 0)]:
        path.write_bytes(whole[:size])
        assert_refused(path, "truncated|damaged")


def assert_damage_is_noticed(path, layer, spared=b""):
    """A flipped bit is an error, unless nothing of the layer depends on it."""
    whole = path.read_bytes()
    for place in range(len(whole)):
        if place - whole.find(spared) in range(len(spared)):
            continue
        damaged = bytearray(whole)
        damaged[place] ^= 1
        path.write_bytes(damaged)
        try:
            loaded = nk.load(path)
        except ValueError:
            continue
        assert_same_layer(loaded, layer)
