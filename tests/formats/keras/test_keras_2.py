"""What only Keras 2 writes."""

import functools
import io
import re

import numpy as np
import pytest

import numbakit as nk
from tests.conftest import peer
from tests.formats.checks import assert_all_near, assert_refused, assert_same_layer
from tests.formats.keras.conftest import EVERYTHING, MARKS, assert_computes, edit, only

pytestmark = MARKS
both = only("tf_keras.keras", "tf_keras.h5")


@both
def test_time_major(keras, write, x):
    layer = keras.layers.GRU(2, time_major=True, return_sequences=True)
    assert_all_near([nk.load(write(layer))(x)[0]], [layer(x)])


@both
def test_an_implied_second_direction_is_the_opposite_of_the_first(keras, write):
    layer = keras.layers.Bidirectional(keras.layers.GRU(3, go_backwards=True))
    flags = [side.go_backwards for side in (layer.forward_layer, layer.backward_layer)]
    assert_refused(write(layer), re.escape(f"go_backwards = {flags}"))


@both
@pytest.mark.parametrize("kind", ["LSTM", "GRU"])
def test_cudnn_layers(kind, keras, write, x, tmp_path):
    """They run only on a GPU, but Keras converts their weights for a plain layer."""
    cudnn = getattr(peer(f"tf_keras.src.layers.rnn.cudnn_{kind.lower()}"), f"CuDNN{kind}")
    for wrap in (lambda layer: layer, keras.layers.Bidirectional):
        theirs, plain = wrap(cudnn(5)), wrap(getattr(keras.layers, kind)(5, **EVERYTHING))
        ours, inputs = nk.load(write(theirs)), keras.Input((None, 3))
        keras.Model(inputs, theirs(inputs)).save_weights(weights := tmp_path / "weights.h5")
        keras.Model(inputs, plain(inputs)).load_weights(weights)
        assert_computes(ours, plain, x)
        assert_same_layer(nk.load(weights, activation="tanh", gate_activation="sigmoid"), ours)


@both
def test_initial_states_and_masks(keras, write, x, tf):
    made, ones, zeros = keras.layers, tf.ones((2, 3)), tf.zeros((2, 3))

    class Learned(made.Layer):
        def build(self, _):
            self.start = self.add_weight("start", (1, 3))

        def call(self, x):
            return tf.zeros_like(x[:, 0]) + self.start

    def nested(start):
        def call(layer, x):
            inputs = [keras.Input((None, 3)), keras.Input((3,))]
            model = keras.Model(inputs, layer(inputs[0], initial_state=inputs[1]))
            return model([x, start(x[:, 0])])

        return call

    harmless = {
        made.GRU(3): lambda layer, x: layer(x, initial_state=zeros),
        made.LSTM(3): lambda layer, x: layer(x, [zeros, zeros]),
        made.GRU(3): lambda layer, x: layer(x, tf.tanh(tf.zeros_like(x[:, 0])) * 2),
        made.GRU(3): lambda layer, x: layer(x, tf.zeros((tf.shape(x)[0], 3))),
        made.GRU(3): lambda layer, x: layer(x, tf.fill((tf.shape(x)[0], 3), 0.0)),
        made.GRU(3): lambda layer, x: layer(made.Masking()(x), training=True),
        made.GRU(3): nested(tf.zeros_like),
    }
    stored = {
        made.GRU(3): lambda layer, x: layer(x, initial_state=ones),
        made.LSTM(3): lambda layer, x: layer(x, initial_state=(zeros, ones)),
        made.Bidirectional(made.GRU(3)): lambda layer, x: layer(x, initial_state=[zeros, ones]),
        made.GRU(3): lambda layer, x: layer(x, tf.zeros_like(x[:, 0]) + ones),
        made.GRU(3): lambda layer, x: layer(x, ones - tf.zeros_like(x[:, 0])),
        made.GRU(3): lambda layer, x: layer(x, tf.fill((tf.shape(x)[0], 3), 0.5)),
        made.GRU(3): lambda layer, x: layer(x, tf.tile(ones[:1], (tf.shape(x)[0], 1))),
        made.GRU(3): lambda layer, x: layer(x, made.Dense(3)(tf.ones_like(x[:, 0]))),
        made.GRU(3): lambda layer, x: layer(x, Learned()(x)),
        made.GRU(3): nested(tf.ones_like),
    }
    masked, noisy = made.GRU(3), made.GRU(3, dropout=0.5)
    decoder, encoder = made.LSTM(3), made.GRU(3)
    others = {
        masked: lambda layer, x: layer(x, mask=tf.constant(np.tri(2, 4, dtype=bool))),
        noisy: lambda layer, x: layer(x, training=True),
        decoder: lambda layer, x: layer(x, [h := encoder(x), made.Dense(3)(h)]),
    }
    calls = harmless | stored | others
    path = write(*(functools.partial(call, layer) for layer, call in calls.items()))
    for layer in harmless:
        assert_all_near([nk.load(path, layer.name)(x)[0][:, -1]], [layer(x)])
    assert type(nk.load(path, decoder.name)) is nk.LSTM
    for layer in stored:
        assert_refused(path, "initial_state is stored", layer.name)
    assert_refused(path, "mask is stored", masked.name)
    assert_refused(path, "training=True", noisy.name)


@only("tf_keras.keras")
def test_an_archive_from_windows(keras, write, x):
    h5py = peer("h5py")

    def with_backslashes(data):
        with h5py.File(io.BytesIO(data)) as old, h5py.File(memory := io.BytesIO(), "w") as new:
            old.visit((paths := []).append)
            for path in paths:
                if path.endswith("/vars"):
                    old.copy(path, new, path.removesuffix("/vars").replace("/", "\\") + "/vars")
        return memory.getvalue()

    layers = [keras.layers.Bidirectional(keras.layers.GRU(2, **EVERYTHING)) for _ in range(2)]
    path = write(*layers)
    edited = edit(path, "model.weights.h5", with_backslashes)
    for layer in layers:
        assert_computes(nk.load(edited, layer.name), layer, x)
    assert nk.load_arrays(edited).keys() == nk.load_arrays(path).keys()


@only("tf_keras.h5")
def test_the_advice_for_weights_that_name_no_layer(keras, write, path, x):
    layer = keras.layers.GRU(2, return_sequences=True)
    inner = keras.Sequential([keras.Input((None, 3)), layer])
    layer._name = "renamed"
    assert_refused(
        write(inner), "none of .* is named after it; save the model as .keras", "renamed"
    )
    assert_all_near([nk.load(write(inner, path=path.with_suffix(".keras")))(x)[0]], [layer(x)])
