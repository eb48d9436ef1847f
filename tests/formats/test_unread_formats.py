"""Formats that are named and refused, and the way that each message gives."""

import json

import numpy as np
import pytest

import numbakit as nk
from tests.conftest import peer
from tests.formats.checks import assert_all_near, assert_computes, assert_refused


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("a.tflite", "\x1c\0\0\0TFL3", "TensorFlow Lite.*converted from"),
        ("A.TFLITE", "", "TensorFlow Lite"),
        ("saved_model.pb", "", "SavedModel.*load_model"),
        ("a.nam", "{}", "NeuralAmpModeler.*from_block"),
        ("a.json", '{"architecture": "LSTM", "config": {}, "weights": []}', "NeuralAmpModeler"),
        ("a.json", '{"in_shape": [null, 1], "layers": []}', "RTNeural.*set_weights"),
        ("a.json", '{"model_data": {}, "state_dict": {}}', "state dict in JSON.*np.savez"),
        ("a.json", '{"class_name": "Sequential", "config": {}}', "Keras.*model_from_json"),
        ("a.json", '{"weight_map": {"/gru": "a_00000.weights.h5"}}', "Keras's sharded"),
        ("a.weights.json", '{"weight_map": {"/gru": ["a_00000.weights.h5"]}}', "Keras's sharded"),
    ],
)
@pytest.mark.parametrize("read", [nk.load, nk.load_all, nk.load_arrays])
def test_the_message_names_the_format(read, name, text, cause, tmp_path):
    (path := tmp_path / name).write_text(text)
    with pytest.raises(ValueError, match=f"{name}: it is .*{cause}"):
        read(path)


@pytest.mark.parametrize("name", ["1", "model.v2", "model.keras"])
def test_a_saved_model_under_any_name(name, tmp_path):
    (folder := tmp_path / name).mkdir()
    (folder / "saved_model.pb").touch()
    assert_refused(folder, "SavedModel")


def test_the_way_for_a_state_dict_in_json(torch, tmp_path):
    lstm, path = torch.nn.LSTM(1, 4), tmp_path / "amp.json"
    path.write_text(json.dumps({k: w.tolist() for k, w in lstm.state_dict(prefix="rec.").items()}))
    assert_refused(path, "state dict in JSON")
    np.savez(tmp_path / "model.npz", **json.loads(path.read_text()))
    assert_computes(nk.load(tmp_path / "model.npz"), lstm, torch)


def test_the_way_for_neural_amp_modeler(torch):
    lstm = torch.nn.LSTM(1, 4).requires_grad_(False)
    w, b = torch.cat([lstm.weight_ih_l0, lstm.weight_hh_l0], 1), lstm.bias_ih_l0 + lstm.bias_hh_l0
    assert_computes(nk.LSTM.from_block(w.T, b, gate_order="ifco", forget_bias=0), lstm, torch)


def model_of(library):
    peer("tensorflow")
    keras = peer(library)
    return keras.Sequential([keras.Input((None, 3)), keras.layers.GRU(8, return_sequences=True)])


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:__array__ implementation")
def test_the_way_for_keras_shards(rng, tmp_path):
    model, again, x = model_of("keras"), model_of("keras"), rng.random((2, 4, 3), "f4")
    model.save_weights(index := tmp_path / "a.weights.json", max_shard_size=1100 / 2**30)
    first, _ = sorted(tmp_path.glob("*.h5"))  # it has the layer's matrices, but not its bias
    for path in (index, first):
        assert_refused(path, "Keras's sharded weights")
    again.load_weights(index)
    again.save(whole := tmp_path / "model.keras")
    assert_all_near([nk.load(whole)(x)[0]], [model(x)])


@pytest.mark.slow
def test_the_way_for_a_saved_model(rng, tmp_path):
    model, x = model_of("tf_keras"), rng.random((2, 4, 3), "f4")
    model.save(folder := tmp_path / "model")
    assert_refused(folder, "SavedModel")
    peer("tf_keras").models.load_model(folder).save(whole := tmp_path / "model.keras")
    assert_all_near([nk.load(whole)(x)[0]], [model(x)])
