"""The keywords of `nk.load`, for what a file does not record."""

import numpy as np
import pytest

import numbakit as nk
from tests.formats import onnx_models as models
from tests.formats.checks import assert_refused, assert_same_layer


@pytest.fixture
def state_dict(tmp_path):
    def write(layer):
        np.savez(path := tmp_path / "model.npz", **layer.state_dict())
        return path

    return write


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (nk.LSTM, {"batch_first": True, "cell_clip": 2, "gate_activation": "hard_sigmoid"}),
        (nk.GRU, {"reset_after": False, "reverse": True, "activation": "relu", "engine": "blas"}),
        (nk.RNN, {"activation": "softsign", "dropout": 0.5, "num_layers": 2, "hidden_size": 4}),
    ],
)
def test_what_a_state_dict_leaves_open(kind, options, state_dict):
    layer = kind(**{"input_size": 3, "hidden_size": 4} | options)
    assert_same_layer(nk.load(state_dict(layer), **options), layer)


def test_the_arithmetic_s_dtype(state_dict):
    assert nk.load(state_dict(nk.GRU(3, 4)), dtype="f8").dtype == np.float64


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"hidden_size": 10**9}, "hidden_size = 1000000000 contradicts the file, which has 4"),
        ({"bidirectional": True}, "bidirectional = True contradicts the file, which has False"),
        ({"bias": False}, "bias = False contradicts"),
        ({"cell_clip": 1}, r"cell_clip = 1.0 is no option of GRU\(3, 4\)"),
    ],
)
def test_what_the_tensors_contradict(options, cause, state_dict):
    assert_refused(state_dict(nk.GRU(3, 4)), cause, **options)


def test_our_own_file_records_every_option(tmp_path):
    layer = nk.GRU(3, 4, batch_first=True)
    layer.save(path := tmp_path / "gru.safetensors")
    assert_same_layer(nk.load(path, batch_first=True, dtype=np.float32), layer)
    for name, value in {"batch_first": False, "activation": "relu", "dtype": "f8"}.items():
        assert_refused(path, f"{name} = .* contradicts the file", **{name: value})


def test_an_onnx_node_records_what_it_computes(rng, tmp_path):
    stored = models.random_tensors(rng, "LSTM")
    path = models.write(tmp_path / "a.onnx", [models.recurrent_node("LSTM", stored)], stored)
    assert nk.load(path, activation="tanh", engine="blas").engine == "blas"
    others = {"batch_first": True, "reverse": True, "activation": "relu", "cell_clip": 3}
    for name, value in others.items():
        assert_refused(path, f"{name} = .* contradicts the file", **{name: value})


def test_bad_options_are_not_blamed_on_the_file():
    with pytest.raises(TypeError, match=r"no layer has the option 'nonlinearity'.*'activation'"):
        nk.load("absent.npz", nonlinearity="relu")
    with pytest.raises(ValueError, match=r"^activation = 'gelu' is not one of"):
        nk.load("absent.npz", activation="gelu")
    with pytest.raises(TypeError, match="batch_first must be"):
        nk.load("absent.npz", batch_first="yes")
