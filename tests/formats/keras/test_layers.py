"""Files that Keras 2 and 3 wrote, in both formats, against Keras."""

import functools
import io

import numpy as np
import pytest

import numbakit as nk
from tests.arrays import assert_same
from tests.conftest import peer
from tests.formats.checks import assert_all_near, assert_every_cut_is_refused, assert_refused, flat
from tests.formats.keras.conftest import EVERYTHING, MARKS, assert_computes, edit, only
from tests.processes import run_python

pytestmark = MARKS


def test_against_keras(keras, write, x):
    made = keras.layers
    layers = [
        # Twelve of a class, whose paths sort in another order, and whose names look like paths.
        *(made.LSTM(2, name=f"lstm_{16 - n}", **EVERYTHING) for n in range(12)),
        made.LSTM(5, use_bias=False, dropout=0.5, **EVERYTHING),
        made.LSTM(5, go_backwards=True, name="backwards", **EVERYTHING),
        made.GRU(5, **EVERYTHING),
        made.GRU(5, reset_after=False, **EVERYTHING),
        made.GRU(5, use_bias=False, **EVERYTHING),
        made.GRU(5, use_bias=False, reset_after=False, **EVERYTHING),
        made.RNN(made.GRUCell(4), **EVERYTHING),
        made.SimpleRNN(12, **EVERYTHING),
        made.RNN(made.SimpleRNNCell(3, use_bias=False), **EVERYTHING),
        made.Bidirectional(made.SimpleRNN(3, **EVERYTHING)),
        made.Bidirectional(made.LSTM(5, **EVERYTHING)),
        made.Bidirectional(made.GRU(5, reset_after=False, **EVERYTHING)),
        made.Bidirectional(made.RNN(made.LSTMCell(4), **EVERYTHING)),
    ]
    loaded = nk.load_all(write(made.Dense(2), *layers))
    assert sorted(loaded) == sorted(layer.name for layer in layers)
    for layer in layers:
        assert_computes(loaded[layer.name], layer, x)


def test_activations(keras, write, x):
    """Each version has its own `hard_sigmoid`."""
    made = keras.layers
    layers = [
        made.LSTM(3, recurrent_activation="hard_sigmoid", **EVERYTHING),
        made.LSTM(3, activation="relu", **EVERYTHING),
        made.GRU(3, activation="softsign", recurrent_activation="hard_sigmoid", **EVERYTHING),
        made.SimpleRNN(3, activation=None, **EVERYTHING),
        made.SimpleRNN(3, activation="sigmoid", **EVERYTHING),
        made.SimpleRNN(3, activation=keras.activations.relu, **EVERYTHING),
        made.SimpleRNN(3, activation=peer("tensorflow").nn.relu, **EVERYTHING),
    ]
    path = write(*layers)
    for layer in layers:
        assert_computes(nk.load(path, layer.name), layer, x)
    contradiction = "activation = 'tanh' contradicts the file, which has 'relu'"
    assert_refused(path, contradiction, layers[1].name, activation="tanh")
    assert_refused(path, "batch_first = False contradicts", layers[1].name, batch_first=False)


def test_the_only_gated_layer_needs_no_name(keras, write):
    made = keras.layers
    path = write(made.SimpleRNN(2), made.SimpleRNN(2, "elu"), made.GRU(2))
    assert type(nk.load(path)) is nk.GRU
    with pytest.warns(UserWarning, match="left out of .*activation = 'elu'"):
        assert [type(layer) for layer in nk.load_all(path).values()] == [nk.RNN, nk.GRU]


def test_every_array(keras, write):
    made = keras.layers
    frozen, gru = made.Dense(3, trainable=False), made.GRU(3, return_sequences=True, dropout=0.5)
    inner = [frozen, made.BatchNormalization(), made.Dropout(0.5), gru, made.Conv1D(2, 1)]
    layers = [
        *(made.Dense(2, name=f"head_{12 - n}") for n in range(12)),
        made.Bidirectional(made.LSTM(2)),
        made.TimeDistributed(made.Dense(2, use_bias=False)),
        made.LayerNormalization(),
    ]
    attention = made.MultiHeadAttention(2, 2)
    path = write(keras.Sequential(inner), *layers, lambda x: attention(x, x))
    arrays = nk.load_arrays(path)
    for layer in (*inner, *layers, attention):
        for n, weight in enumerate(layer.get_weights()):
            assert_same(arrays.pop(f"{layer.name}.{n}"), weight)
    assert not arrays


def test_a_trained_sequential_model(keras, path, rng):
    """With an optimiser's state and metrics, and from its arrays to its outputs."""
    made, tokens = keras.layers, rng.integers(0, 9, (2, 5))
    layers = [made.Embedding(9, 3, name="table"), made.LSTM(4), made.Dense(2, name="head")]
    model = keras.Sequential(layers)
    model.compile("adam", "mse", metrics=["mae"])
    model.fit(tokens, np.ones((2, 2)), verbose=0)
    model.save(path)
    arrays = nk.load_arrays(path)
    assert len(arrays) == len(model.get_weights())
    y, _ = nk.load(path)(arrays["table.0"][tokens])
    assert_all_near([y[:, -1] @ arrays["head.0"] + arrays["head.1"]], [model(tokens)])


def test_nested_and_shared_layers(keras, write, x):
    made = keras.layers
    shared, inner, twin, timed = (made.GRU(3, name=n, return_sequences=True) for n in "siit")
    outer = keras.Sequential([shared, keras.Sequential([inner])])
    spread = [made.Reshape((1, -1, 3)), made.TimeDistributed(timed), made.Reshape((-1, 3))]
    loaded = nk.load_all(write(outer, keras.Sequential([*spread, shared, twin])))
    assert list(loaded) == ["s", "i", "t", "i#2"]
    for ours, layer in zip(loaded.values(), (shared, inner, timed, twin), strict=True):
        assert_all_near([ours(x)[0]], [layer(x)])


def test_like_layers_in_a_nested_model_with_some_frozen(keras, write, x):
    names = {"gru_1": False, "gru": True, "gru_1_1": False, "gru_2": True}
    layers = [
        keras.layers.GRU(3, name=n, trainable=t, return_sequences=True) for n, t in names.items()
    ]
    loaded = nk.load_all(write(keras.Sequential(layers)))
    for layer in layers:
        assert_all_near([loaded[layer.name](x)[0]], [layer(x)])


@only("keras.keras")
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float64"])
def test_dtypes(dtype, keras, write):
    layer = keras.layers.LSTM(4, dtype=dtype, recurrent_initializer="zeros")
    ours = nk.load(write(layer)).state_dict()["weight_hh_l0"]
    assert_same(ours, layer.get_weights()[1].T.astype("f8" if dtype == "float64" else "f4"))


def test_what_we_do_not_compute(keras, write):
    made = keras.layers
    own = type("Mine", (made.LSTM,), {"__module__": "mine"})
    causes = {
        made.LSTM(2, recurrent_activation="elu"): "recurrent_activation = 'elu'",
        made.RNN(made.GRUCell(2, activation="selu")): "activation = 'selu' is not supported",
        made.RNN([made.LSTMCell(2), made.LSTMCell(2)]): "StackedRNNCells",
        made.Bidirectional(made.GRU(2), merge_mode="sum"): "merge_mode = 'sum'",
        made.Bidirectional(
            made.GRU(2, go_backwards=True), backward_layer=made.GRU(2)
        ): r"go_backwards = \[True, False\]",
        made.Bidirectional(
            made.GRU(2), backward_layer=made.GRU(2, reset_after=False, go_backwards=True)
        ): "directions differ.*reset_after.: False",
        own(2): "class = '.*Mine'",
    }
    path = write(*causes, made.GRU(2, name="good"))
    for layer, cause in causes.items():
        assert_refused(path, f"layer '{layer.name}': .*{cause}", layer.name)
    assert repr(nk.load(path, "good")) == "GRU(3, 2, batch_first=True)"


@only("keras.keras", "tf_keras.keras")
def test_a_class_of_the_user_s_with_the_name_of_keras_s(keras, write):
    own = type("LSTM", (keras.layers.LSTM,), {"__module__": "mine"})
    assert_refused(write(own(2)), "class = 'mine.LSTM'")


def test_the_advice_for_what_we_do_not_compute(keras, write, x):
    made = keras.layers
    summed = made.Bidirectional(made.GRU(2, return_sequences=True), merge_mode="sum")
    elu = made.SimpleRNN(2, "elu", return_sequences=True, name="elu")
    path = write(summed, elu)
    assert_refused(path, "nk.load_arrays .* a step function of your own", "elu")
    assert_refused(path, "save it with 'concat', and merge the two halves", summed.name)

    def step(x, state, w):
        v = x @ w["elu.0"] + state[0] @ w["elu.1"] + w["elu.2"]
        h = np.where(v > 0, v, np.expm1(v))
        return h, (h,)

    layer = nk.Recurrent(step, nk.load_arrays(path), 3, (2,), batch_first=True)
    assert_all_near([layer(x)[0]], [elu(x)])
    summed.merge_mode = "concat"
    y, _ = nk.load(write(summed))(x)
    summed.merge_mode = "sum"
    assert_all_near([y[..., :2] + y[..., 2:]], [summed(x)])


@only("keras.keras", "tf_keras.keras")
def test_a_layer_in_a_subclassed_model(keras, path, x):
    class Subclassed(keras.Model):
        def __init__(self):
            super().__init__()
            self.rnn = keras.layers.LSTM(2, activation="relu", name="rnn", **EVERYTHING)

        def call(self, x):
            return self.rnn(x)

    (model := Subclassed())(x)
    model.save(path)
    assert_refused(path, "does not record its activations.*subclassed.*gate_activation='sigmoid'")
    assert_computes(nk.load(path, activation="relu", gate_activation="sigmoid"), model.rnn, x)


@only("keras.h5", "tf_keras.h5")
@pytest.mark.parametrize("name", ["model.weights.h5", "weights.hdf5"])
def test_weights_alone(name, keras, rng, tmp_path, x):
    if name == "weights.hdf5" and keras.__name__ == "keras":
        name = "other.weights.h5"  # Keras 3 has one format
    made, path = keras.layers, tmp_path / name
    usual = {"activation": "tanh", "gate_activation": "sigmoid"}
    for layer, stated in [
        (made.Bidirectional(made.LSTM(2, **EVERYTHING)), usual),
        (made.GRU(2, **EVERYTHING), usual),
        (
            made.GRU(2, reset_after=False, go_backwards=True, **EVERYTHING),
            usual | {"reverse": True},
        ),
        (made.GRU(2, use_bias=False, **EVERYTHING), usual | {"reset_after": True}),
        (made.SimpleRNN(2, "relu", **EVERYTHING), {"activation": "relu"}),
    ]:
        model = keras.Model(inputs := keras.Input((None, 3)), layer(inputs))
        model.set_weights([rng.uniform(-1, 1, weight.shape) for weight in model.get_weights()])
        model.save_weights(path)
        assert_refused(
            path, "weights alone.*state them.*" + ".*".join(stated).removesuffix("reverse")
        )
        assert_computes(nk.load(path, **stated), layer, x)
        for ours, theirs in zip(nk.load_arrays(path).values(), layer.get_weights(), strict=True):
            assert_same(ours, theirs)


def test_a_file_without_a_layer(keras, write):
    assert_refused(path := write(keras.layers.Dense(2)), "no LSTM or GRU layer.*nk.load_arrays")
    assert len(nk.load_arrays(path)) == 2


@only("keras.keras", "keras.h5")
def test_initial_states_and_masks(keras, write, x):
    made, ops = keras.layers, keras.ops
    ones, zeros, mask = ops.ones((2, 3)), ops.zeros((2, 3)), np.tri(2, 4, dtype=bool)

    class Learned(made.Layer):
        def build(self, _):
            self.start = self.add_weight((1, 3))

        def call(self, x):
            return ops.zeros_like(x[:, 0]) + self.start

    def nested(start):
        def call(layer, x):
            inputs = [keras.Input((None, 3)), keras.Input((3,))]
            return keras.Model(inputs, layer(inputs[0], initial_state=inputs[1]))([x, start])

        return call

    def twice(layer, x):
        inner = keras.Input((None, 3))
        return layer(x) + keras.Model(inner, layer(inner, initial_state=ones))(x)

    harmless = {
        made.GRU(3): lambda layer, x: layer(x, initial_state=zeros),
        made.LSTM(3): lambda layer, x: layer(x, [zeros, zeros]),
        made.GRU(3): lambda layer, x: layer(x, ops.tanh(ops.zeros_like(x[:, 0])) * 2),
        made.GRU(3): lambda layer, x: layer(x, made.Activation("tanh")(0 * x[:, 0])),
        made.GRU(3): lambda layer, x: layer(x, mask=np.ones_like(mask)),
        made.GRU(3): lambda layer, x: layer(made.Masking()(x), training=True),
        made.GRU(3): nested(zeros),
    }
    stored_states = {
        made.GRU(3): lambda layer, x: layer(x, initial_state=ones),
        made.GRU(3): lambda layer, x: layer(x, ones),
        made.LSTM(3): lambda layer, x: layer(x, initial_state=(zeros, ones)),
        made.Bidirectional(made.GRU(3)): lambda layer, x: layer(x, initial_state=[zeros, ones]),
        made.GRU(3): lambda layer, x: layer(x, ops.zeros_like(x[:, 0]) + ones),
        made.GRU(3): lambda layer, x: layer(x, made.Dense(3)(ops.ones_like(x[:, 0]))),
        made.GRU(3): lambda layer, x: layer(x, Learned()(x)),
        made.GRU(3): nested(ones),
        made.GRU(3): twice,
    }
    stored_masks = {
        made.GRU(3): lambda layer, x: layer(x, mask=mask),
        made.GRU(3): lambda layer, x: keras.Sequential([layer])(x, mask=mask),
    }
    noisy = {made.GRU(3, dropout=0.5): lambda layer, x: layer(x, training=True)}
    decoder, encoder = made.GRU(3), made.GRU(3)
    fed = {decoder: lambda layer, x: layer(x, made.Dense(3)(encoder(x)))}
    calls = harmless | stored_states | stored_masks | noisy | fed
    path = write(*(functools.partial(call, layer) for layer, call in calls.items()))
    for layer, call in harmless.items():
        assert_all_near([nk.load(path, layer.name)(x)[0][:, -1]], [call(layer, ops.array(x))])
    assert_all_near(nk.load(path, decoder.name)(x, x[None, :, 0])[1], [decoder(x, x[:, 0])])
    for cause, layers in [
        ("initial_state is stored", stored_states),
        ("mask is stored", stored_masks),
        ("training=True", noisy),
    ]:
        for layer in layers:
            assert_refused(path, cause, layer.name)


@only("keras.keras", "keras.h5", "tf_keras.h5")
def test_shared_cells(keras, write, x):
    made = keras.layers
    cell, whole = made.GRUCell(4, name="shared"), made.LSTM(4)
    backward = made.GRU(4, go_backwards=True)
    layers = [made.RNN(cell), made.RNN(cell, go_backwards=True), whole, made.RNN(whole.cell)]
    layers += [backward, made.Bidirectional(made.GRU(4), backward_layer=backward)]
    loaded = nk.load_all(write(*layers))
    assert sorted(loaded) == sorted(layer.name for layer in layers)
    for layer in layers:
        h = flat(loaded[layer.name](x))[1]
        assert_all_near([np.concatenate(h, axis=1)], [layer(x)])


@only("keras.keras", "tf_keras.keras")
def test_shared_cells_of_one_name(keras, write, path):
    made, cell = keras.layers, keras.layers.GRUCell(4, name="shared")
    layers = [made.RNN(cell), made.RNN(cell)]
    namesake = made.RNN(made.GRUCell(4, name="shared"))
    with pytest.raises(ValueError, match="the file has 2 named 'shared' that it could share"):
        nk.load_all(write(namesake, *layers))
    loaded = nk.load_all(write(namesake, *layers, path=path.with_suffix(".h5")))
    x = np.ones((1, 2, 3), "f4")
    assert_all_near(loaded[layers[1].name](x)[1], [layers[1](x)])


@only("keras.keras")
def test_damaged_files(keras, write):
    path = write(gru := keras.layers.GRU(2))
    for member, old, new, cause in [
        ("config.json", b'"units": 2', b'"units": 2000000000', "units = 2000000000, but .* 2"),
        ("config.json", b'"use_bias": true', b'"use_bias": false', "use_bias = False calls for"),
        ("config.json", b'"reset_after": true', b'"reset_after": false', r"bias has shape \(2, 6"),
        ("config.json", b'"reset_after"', b'"other"', "does not record 'reset_after'"),
        ("config.json", b'"unroll"', b'"zoneout": 0.5, "unroll"', "zoneout = 0.5, which"),
        ("config.json", b'"unroll"', b'"time_major": true, "unroll"', "time_major = True"),
        ("config.json", b"{", b"[", "damaged"),
        ("config.json", b'"args"', b'"argz"', "damaged.* in place of a tensor"),
        ("metadata.json", b'"3.', b'"4.', "from Keras 4"),
        ("model.weights.h5", b"HDF", b"PDF", "damaged"),
    ]:
        assert_refused(edit(path, member, lambda data, o=old, n=new: data.replace(o, n)), cause)

    def claim_too_much(data):
        with peer("h5py").File(memory := io.BytesIO(data), "r+") as file:
            del file["layers/gru/cell/vars/0"]
            file.create_dataset("layers/gru/cell/vars/0", (10**10, 6), "f4", chunks=True)
        return memory.getvalue()

    assert_refused(edit(path, "model.weights.h5", claim_too_much), "claims shape .* only 0 bytes")
    zeroed = path.with_stem("zeroed")
    zeroed.write_bytes(path.read_bytes().replace(gru.get_weights()[1].tobytes(), bytes(48)))
    assert_refused(zeroed, "damaged.*CRC")


def test_a_truncated_file(keras, write):
    assert_every_cut_is_refused(write(keras.layers.GRU(2)))


def test_neither_keras_nor_tensorflow_is_imported(keras, write):
    code = f"""
        import sys, numbakit
        print(numbakit.load({str(write(keras.layers.GRU(2)))!r}))
        assert not {{"keras", "tf_keras", "tensorflow"}} & {{*sys.modules}}
    """
    assert run_python(code) == "GRU(3, 2, batch_first=True)"
