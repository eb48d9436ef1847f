"""A quantised layer is close to the float one: matrices that would spoil that stay float32."""

import copy
import pickle

import numpy as np
import pytest

import numbakit as nk
from tests.arrays import assert_same

LIMITS = {"int8": 0.05, "float16": 0.01}
weight_dtypes = pytest.mark.parametrize("weight_dtype", LIMITS)

INPUTS, UNITS = 64, 128
FIRST = np.arange(INPUTS) == 0
# The spread and the mean of each feature.
FEATURES = {
    "one is small": (np.where(FIRST, 0.01, 1), 0),
    "one is large": (np.where(FIRST, 1000, 1), 0),
    "half are huge": (np.repeat([1e7, 1], INPUTS // 2), 0),
    "all are huge": (1e6, 0),
    "all scales": (np.logspace(-1, 1, INPUTS), 0),
    "mean 100": (1, 100),
    "one has a mean": (1, 300 * FIRST),
    "each has a mean": (0.01, np.cos(np.arange(INPUTS))),
}


def assert_close(layer, x, weight_dtype):
    """Returns the keys of the matrices that stayed float32."""
    small, exact = layer.quantize(weight_dtype), layer(x)[0].astype("f8")
    assert np.linalg.norm(small(x)[0] - exact) < LIMITS[weight_dtype] * np.linalg.norm(exact)
    before, after = layer.state_dict(), small.state_dict()
    for key in small.kept_in_float32:
        assert_same(after[key], before[key])
    return set(small.kept_in_float32)


def made_for(layer, spread, mean):
    """So that it does to such features what it did to standard ones."""
    weights = layer.state_dict()
    for key in [key for key in weights if key.startswith("weight_ih_l0")]:
        weights[key] = weights[key] / spread
        weights[key.replace("weight", "bias")] -= (weights[key] * mean).sum(axis=1)
    layer.load_state_dict(weights)
    return layer


def changed(layer, **weights):
    layer.load_state_dict(layer.state_dict() | weights)
    return layer


def lstm():
    return nk.LSTM(INPUTS, UNITS, rng=0)


@weight_dtypes
@pytest.mark.parametrize("name", FEATURES)
def test_features_that_the_weights_make_up_for(name, weight_dtype, rng):
    (spread, mean), x = FEATURES[name], rng.standard_normal((30, 4, INPUTS))
    kept = assert_close(made_for(lstm(), spread, mean), x * spread + mean, weight_dtype)
    assert kept <= {"weight_ih_l0"}


@weight_dtypes
def test_only_the_first_layer_of_a_stack_stays(weight_dtype, rng):
    gru = made_for(nk.GRU(INPUTS, 32, 2, bidirectional=True, batch_first=True, rng=0), 1, 100)
    kept = assert_close(gru, rng.normal(100, 1, (4, 30, INPUTS)), weight_dtype)
    assert kept == {"weight_ih_l0", "weight_ih_l0_reverse"}


@weight_dtypes
def test_weights_that_add_up_to_zero(weight_dtype, rng):
    matrix = lstm().state_dict()["weight_ih_l0"]
    layer = changed(lstm(), weight_ih_l0=matrix - matrix.mean(axis=1, keepdims=True))
    assert_close(layer, rng.normal(100, 1, (30, 4, INPUTS)), weight_dtype)


def test_correlated_features(rng):
    turn = np.linalg.qr(rng.standard_normal((INPUTS, INPUTS)))[0]
    mixing = turn * np.logspace(0, 2, INPUTS) @ turn.T
    matrix = lstm().state_dict()["weight_ih_l0"] @ np.linalg.inv(mixing)
    x = rng.standard_normal((30, 4, INPUTS)) @ mixing
    assert assert_close(changed(lstm(), weight_ih_l0=matrix), x, "int8") == {"weight_ih_l0"}


@pytest.mark.parametrize(
    ("weight_dtype", "activation", "diagonal", "noise", "loudness"),
    [
        ("int8", "relu", 0.98, 0.002, 1),
        ("int8", "relu", 1, 0, 1),  # its weights lose nothing, but its operand does
        ("int8", "tanh", 1, 1e-4, 0.03),
        ("float16", "relu", 0.99, 0, 1),
    ],
)
def test_recurrences_near_the_identity(weight_dtype, activation, diagonal, noise, loudness, rng):
    matrix = diagonal * np.eye(UNITS) + noise * rng.standard_normal((UNITS, UNITS))
    rnn = nk.RNN(16, UNITS, activation=activation, bias=loudness == 1, rng=0)
    x = loudness * rng.standard_normal((500, 2, 16))
    assert assert_close(changed(rnn, weight_hh_l0=matrix), x, weight_dtype) == {"weight_hh_l0"}


def test_forget_gates_that_stay_open(rng):
    layer = changed(lstm(), bias_hh_l0=np.repeat([0, 5, 0, 0], UNITS))
    assert_close(layer, rng.standard_normal((600, 2, INPUTS)), "int8")


def joined(x, state, w):
    h = np.tanh(np.concatenate([state[0], x], axis=1) @ w["m"] + w["b"])
    return h, (h,)


def two_deep(x, state, w):
    return np.tanh((x @ w["first"] + w["shift"]) @ w["m"] + w["b"]) * w["gain"], ()


def dense(x, state, w):
    return x @ w["m"] * w["gain"], ()


def centred(x, state, w):
    return x @ w["m"] - 100 * w["m"].sum(axis=0), ()


@weight_dtypes
def test_step_functions(weight_dtype, rng):
    x, m = rng.standard_normal((20, 4, INPUTS)), rng.standard_normal((UNITS, UNITS)) / 16
    wide, square = m[:INPUTS], m[:, :INPUTS]
    weights = {"m": square, "b": -100 * square[INPUTS:].sum(axis=0)}
    assert_close(nk.Recurrent(joined, weights, INPUTS, (INPUTS,)), x + 100, weight_dtype)
    weights = {"first": wide, "shift": np.full(UNITS, 100), "m": m, "b": -100 * m.sum(axis=0)}
    assert_close(nk.Recurrent(two_deep, weights | {"gain": 1}, INPUTS), x, weight_dtype)
    assert not assert_close(nk.Recurrent(centred, {"m": wide}, INPUTS), x + 100, weight_dtype)
    for gain in (np.repeat([1e7, 1], UNITS // 2), np.full(UNITS, 1e6), np.full(UNITS, 1e30)):
        layer = nk.Recurrent(dense, {"m": wide / gain, "gain": gain}, INPUTS)
        assert_close(layer, x, weight_dtype)


@weight_dtypes
def test_ordinary_layers_are_rounded_whole(weight_dtype, rng):
    assert lstm().kept_in_float32 == ()
    for layer in (lstm(), changed(lstm(), weight_hh_l0=np.zeros((4 * UNITS, UNITS)))):
        assert not assert_close(layer, rng.standard_normal((30, 4, INPUTS)), weight_dtype)


@weight_dtypes
def test_copies_keep_the_choice(weight_dtype, rng, tmp_path):
    layer, x = made_for(lstm(), 1, 100), rng.normal(100, 1, (5, 2, INPUTS))
    (small := layer.quantize(weight_dtype)).save(path := tmp_path / "small.safetensors")
    twins = [nk.load(path), pickle.loads(pickle.dumps(small)), copy.deepcopy(small)]
    for source in (layer, small):
        twins.append(changed(lstm().quantize(weight_dtype), **source.state_dict()))
    for twin in (*twins, small.quantize(weight_dtype)):
        assert twin.kept_in_float32 == ("weight_ih_l0",)
        assert_same(twin(x)[0], small(x)[0])
