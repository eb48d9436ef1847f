"""`load_model` on what the installed Keras 2 and 3 write, against them."""

import pickle
import re

import numpy as np
import pytest

import numbakit as nk
from numbakit.models.keras import LAYERS
from tests.arrays import assert_near, assert_same
from tests.conftest import peer
from tests.formats.checks import TOLERANCE, assert_all_near, assert_refused
from tests.formats.keras import models
from tests.formats.keras.conftest import MARKS, only
from tests.formats.keras.models import SEQUENCES, STEPS, flat, normal, randomized

pytestmark = [*MARKS, pytest.mark.filterwarnings("ignore:Layer .* was passed an input with a mask")]
each_keras = only("keras.keras", "tf_keras.h5")


def loaded(model, path):
    randomized(model).save(path)
    return nk.load_model(path)


def assert_like_keras(ours, model, inputs):
    """A mean over no steps is NaN in both."""
    expected = flat(model(inputs))
    for y, theirs in zip(flat(ours(*flat(inputs))), map(np.asarray, expected), strict=True):
        assert y.dtype == theirs.dtype
        assert_same(np.isnan(y), np.isnan(theirs))
        assert_near(np.nan_to_num(y), np.nan_to_num(theirs), TOLERANCE)


def refusal(model, path):
    with pytest.raises(ValueError, match="cannot load") as caught:
        loaded(model, path)
    return str(caught.value)


@only("keras.keras", "tf_keras.keras")
@pytest.mark.parametrize("build", models.BUILDERS)
def test_against_keras(build, keras, path):
    model, inputs = build(keras)
    ours = loaded(model, path)
    assert_like_keras(ours, model, inputs if len(inputs) > 1 else inputs[0])
    assert [y.shape for y in ours.outputs.values()] == [tuple(y.shape) for y in model.outputs]
    assert [x.shape for x in ours.inputs.values()] == [tuple(x.shape) for x in model.inputs]
    model.save(other := path.with_suffix(".h5"))
    copy = pickle.loads(pickle.dumps(nk.load_model(other)))
    for y, same in zip(flat(ours(*flat(inputs))), flat(copy(*flat(inputs))), strict=True):
        np.testing.assert_array_equal(y, same)


@only("keras.keras")
def test_the_models_have_every_layer(keras):
    """`test_cudnn_layers` has the other two."""
    built = (build(keras)[0] for build in models.BUILDERS)
    kinds = {type(layer).__name__ for model in built for layer in model._flatten_layers()}
    assert set(LAYERS) - kinds == {"CuDNNLSTM", "CuDNNGRU"}


@only("tf_keras.h5")
def test_cudnn_layers(keras, path):
    """They run only on a GPU, but Keras converts their weights for plain layers."""
    lstm = peer("tf_keras.src.layers.rnn.cudnn_lstm").CuDNNLSTM
    gru = peer("tf_keras.src.layers.rnn.cudnn_gru").CuDNNGRU
    theirs, plain = (
        keras.Sequential([keras.Input((STEPS, 3)), first(2, **SEQUENCES), second(4)])
        for first, second in [(lstm, gru), (keras.layers.LSTM, keras.layers.GRU)]
    )
    ours = loaded(theirs, path)
    plain.load_weights(path)
    assert_like_keras(ours, plain, normal(STEPS, 3))


@each_keras
def test_a_trained_model_that_was_built_by_its_data(keras, path):
    made, ids = keras.layers, models.tokens()
    layers = [made.Embedding(9, 3, mask_zero=True), made.LSTM(4, dropout=0.1), made.Dense(1)]
    model = keras.Sequential(layers)
    model.compile("adam", "mse", metrics=["mae"], run_eagerly=True)
    model.fit(ids, np.ones(len(ids)), verbose=0)
    assert_like_keras(ours := loaded(model, path), model, ids)
    with pytest.raises(IndexError, match="index 9 is out of bounds"):
        ours(np.full_like(ids, 9))


@only("tf_keras.keras")
def test_features_that_only_the_weights_fix(keras, path):
    (scaled := keras.layers.Normalization()).adapt(x := normal(STEPS, 3))
    model = keras.Sequential([scaled, keras.layers.Dense(2)])
    assert_like_keras(ours := loaded(model, path), model, x)
    assert [y.shape for y in ours.outputs.values()] == [(None, None, 2)]


@only("tf_keras.h5")
def test_convolutions_from_theano(keras, path):
    keras.Sequential([keras.Input((4, 3)), keras.layers.Conv1D(2, 2)]).save(path)
    with peer("h5py").File(path, "r+") as file:
        file["model_weights"].attrs["backend"] = "theano"
    with pytest.raises(ValueError, match=r"'conv1d' \(Conv1D\): Theano flips its kernel"):
        nk.load_model(path)


@only("keras.keras")
@pytest.mark.parametrize("dtype", ["float64", "mixed_float16"])
def test_dtypes(dtype, keras, path):
    """Half precision runs in float32, and only the output is rounded."""
    wide = "float64" if dtype == "float64" else "float32"
    model, exact = (
        keras.Sequential([keras.Input((STEPS, 3), dtype=wide), keras.layers.GRU(2, dtype=each)])
        for each in (dtype, wide)
    )
    y = loaded(model, path)(x := normal(STEPS, 3))
    exact.set_weights(model.get_weights())
    assert y.dtype == np.asarray(model(x)).dtype
    assert_near(y, np.asarray(exact(x)), 1e-12 if dtype == "float64" else np.finfo("f2").eps)


@each_keras
def test_a_model_whose_rows_mix(keras, path, rng):
    """It compiles for each batch size."""
    made, x = keras.layers, keras.Input((None, 3))
    start = peer("tensorflow").constant(rng.standard_normal((models.ROWS, 2), "f4"))
    stored = keras.Model(x, made.GRU(2, name="gru", **SEQUENCES)(x, initial_state=start))
    assert_like_keras(ours := loaded(stored, path), stored, normal(STEPS, 3))
    assert_refused(path, "initial_state is stored.*nk.load_model")
    with pytest.raises(ValueError, match="layer 'gru' works across the batch"):
        ours.recurrent()
    across = [made.Softmax(axis=0)]
    if not models.is_3(keras):
        across.append(made.Bidirectional(made.GRU(2, time_major=True, **SEQUENCES)))
    model = keras.Model(x, [layer(x) for layer in across])
    assert_like_keras(ours := loaded(model, path), model, normal(STEPS, 3))
    assert {y.shape[:2] for y in ours.outputs.values()} == {(None, None)}


@only("keras.keras", "keras.h5", "tf_keras.keras", "tf_keras.h5")
def test_one_error_lists_every_layer(keras, path):
    made, x = keras.layers, keras.Input((4, 3))

    class Attention(made.Layer):
        def call(self, x):
            return x

    causes = {
        made.Lambda(lambda x: x): "no code from a file runs",
        Attention(): "no code from a file runs|lacks 'use_scale'",
        made.GroupNormalization(1): "it is not supported",
        made.RNN([made.GRUCell(2), made.GRUCell(2)]): "StackedRNNCells",
        made.Dense(2, activation=lambda x: x): "activation = .* is not supported",
        made.BatchNormalization(renorm=True): "renorm = True is not supported",
    }
    noisy, inner = made.Dropout(0.5), made.UnitNormalization()
    ys = [layer(x) for layer in causes]
    ys += [keras.Sequential([noisy])(x, training=True), made.TimeDistributed(inner)(x)]
    causes |= {noisy: "training=True", inner: "it is not supported"}
    message = refusal(keras.Model(x, [made.Dense(1)(y) for y in ys]), path)
    assert len(message.splitlines()) == 1 + len(causes)
    for layer, cause in causes.items():
        assert re.search(f"'{layer.name}' .*({cause})", message)


@each_keras
def test_files_that_hold_no_whole_model(keras, path):
    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(2)])
    model.save_weights(weights := path.with_name("model.weights.h5"))
    with pytest.raises(ValueError, match=r"weights alone; save .* with model\.save"):
        nk.load_model(weights)

    class Subclassed(keras.Model):
        def call(self, x):
            return x

    (model := Subclassed())(normal(3))
    assert "a subclassed model" in refusal(model, path.with_suffix(".keras"))


@only("keras.keras")
def test_quantised_weights(keras, path):
    (model := keras.Sequential([keras.Input((3,)), keras.layers.Dense(2)])).quantize("int8")
    model.save(path)
    with pytest.raises(ValueError, match=r"'dense' \(Dense\): dtype = .*int8.*unquantised"):
        nk.load_model(path)


@only("tf_keras.h5")
def test_the_advice_for_weights_that_name_no_layer(keras, path):
    inner = keras.Sequential([keras.Input((3,)), layer := keras.layers.Dense(2)])
    layer._name = "renamed"
    model = keras.Sequential([keras.Input((3,)), inner])
    assert "none of its layers; save the model as .keras" in refusal(model, path)
    assert_like_keras(loaded(model, path.with_suffix(".keras")), model, normal(3))


@each_keras
def test_load_names_load_model(keras, write):
    made = keras.layers
    assert_refused(write(made.Dense(2)), "no LSTM or GRU.*nk.load_model")
    layers = [
        made.GRU(2, activation="elu"),
        made.Bidirectional(made.GRU(2), "sum"),
        made.Bidirectional(made.GRU(2), backward_layer=made.GRU(2, "relu", go_backwards=True)),
    ]
    path = write(*layers)
    for layer in layers:
        assert_refused(path, "nk.load_model runs a whole model", layer.name)
    assert len(nk.load_model(path).outputs) == len(layers)


@each_keras
def test_steps_give_the_whole_result(keras, path):
    model, (ids, x, who) = models.causal(keras)
    layer = loaded(model, path).recurrent()
    assert layer.input_size == {"ids": (), "x": (3,)}
    assert {"who": (2,), "lstm.c": (2,), "conv#2.past": (4, 3)}.items() <= layer.state_sizes.items()
    zeros = {name: np.zeros((len(x), *shape)) for name, shape in layer.state_sizes.items()}
    early, state = layer({"ids": ids[:, :3], "x": x[:, :3]}, zeros | {"who": who})
    late, _ = pickle.loads(pickle.dumps(layer))({"ids": ids[:, 3:], "x": x[:, 3:]}, state)
    each = np.concatenate([early["each"], late["each"]], 1)
    assert_all_near([each, late["last"][:, -1]], model([ids, x, who]))
    assert_all_near([early["last"][:, -1]], [model([ids[:, :3], x[:, :3], who])[1]])


@only("keras.keras")
def test_a_layer_streams_trains_and_quantises(keras, path, rng):
    made, tf = keras.layers, peer("tensorflow")
    layers = [made.Conv1D(32, 3, padding="causal"), made.Masking(), made.LSTM(32, **SEQUENCES)]
    model = keras.Sequential([keras.Input((STEPS, 3)), *layers, made.Dense(2)])
    layer, x = loaded(model, path).recurrent(), normal(STEPS, 3)
    with tf.GradientTape() as tape:
        tape.watch(watched := tf.constant(x))
        y = model(watched)
    stream = layer.stream(batch_size=len(x))
    assert_all_near([np.stack([stream.step(x[:, t]) for t in range(STEPS)], 1)], [y])
    dy = rng.standard_normal(y.shape, "f4")
    dx, _, gradients = layer.vjp(x)[1](dy)
    assert list(gradients) == list(nk.load_arrays(path))
    expected = tape.gradient(y, [watched, *model.weights], tf.constant(dy))
    assert_all_near([dx, *gradients.values()], expected)
    assert_near(layer.quantize("int8")(x)[0], np.asarray(y), 0.05)


@only("tf_keras.h5")
def test_a_stateful_model_streams_and_is_not_called(keras, path):
    layers = [keras.Input((STEPS, 3), models.ROWS), keras.layers.GRU(2, stateful=True, name="gru")]
    ours, x = loaded(model := keras.Sequential(layers), path), normal(STEPS, 3)
    with pytest.raises(ValueError, match=r"'gru' has stateful = True.*recurrent\(\)\.stream"):
        ours(x)
    stream = ours.recurrent().stream(batch_size=len(x))
    for _ in range(2):
        assert_all_near([[stream.step(x[:, t]) for t in range(STEPS)][-1]], [model(x)])


@only("keras.keras")
def test_layers_that_look_ahead(keras, path):
    made, x, named = keras.layers, keras.Input((4, 4)), {"name": "ahead"}
    summary = made.GRU(4)(x)
    for y in [
        made.Bidirectional(made.GRU(2), **named)(x),
        made.GRU(2, go_backwards=True, **named)(x),
        made.GRU(4, **named)(x, initial_state=summary),
        made.Conv1D(2, 3, padding="same", **named)(x),
        made.Conv1D(2, 2, 2, "causal", **named)(x),
        made.MaxPooling1D(**named)(x),
        made.GlobalAveragePooling1D(**named)(x),
        made.Attention(**named)([x, x]),
        made.Flatten(**named)(x),
        made.Reshape((2, 8), **named)(x),
        made.Permute((2, 1), **named)(x),
        made.RepeatVector(4, **named)(summary),
        made.Add(**named)([x, summary]),
        made.Concatenate(1, **named)([x, x]),
        made.LayerNormalization(axis=1, **named)(x),
        made.Softmax(1, **named)(x),
        made.PReLU(**named)(x),
        made.Rescaling(np.ones((4, 1)).tolist(), **named)(x),
    ]:
        with pytest.raises(ValueError, match="layer 'ahead': it looks ahead"):
            loaded(keras.Model(x, y), path).recurrent()
