"""Files that Keras wrote, against Keras."""

import functools
import io
import zipfile

import numpy as np
import pytest

import numbakit as nk
from tests.arrays import assert_same
from tests.conftest import peer
from tests.formats.checks import assert_all_near, assert_every_cut_is_refused, assert_refused, flat
from tests.processes import run_python

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:__array__ implementation")]
EVERYTHING = {"return_sequences": True, "return_state": True}


@pytest.fixture(scope="module")
def keras():
    peer("tensorflow")
    return peer("keras")


@pytest.fixture
def write(keras, rng, tmp_path):
    """Saves layers side by side in a model, with random weights: Keras's biases start constant."""

    def write(*layers):
        x = keras.Input((None, 3))
        model = keras.Model(x, [keras.tree.flatten(layer(x))[0] for layer in layers])
        model.set_weights([rng.uniform(-1, 1, weight.shape) for weight in model.get_weights()])
        model.save(path := tmp_path / "model.keras")
        return path

    return write


@pytest.fixture
def x(rng):
    return rng.standard_normal((2, 4, 3), "f4")


def edit(path, member, change):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(edited := path.with_name("edited.KERAS"), "w") as archive:
        for name, data in members.items():
            archive.writestr(name, change(data) if name == member else data)
    return edited


def test_against_keras(keras, write, x):
    made = keras.layers
    layers = [
        # Twelve of a class, whose paths sort in another order, and whose names look like paths.
        *(made.LSTM(2, name=f"lstm_{12 - n}", **EVERYTHING) for n in range(12)),
        made.LSTM(5, use_bias=False, dropout=0.5, **EVERYTHING),
        made.LSTM(5, go_backwards=True, name="backwards", **EVERYTHING),
        made.GRU(5, **EVERYTHING),
        made.GRU(5, reset_after=False, **EVERYTHING),
        made.GRU(5, use_bias=False, **EVERYTHING),
        made.GRU(5, use_bias=False, reset_after=False, **EVERYTHING),
        made.RNN(made.GRUCell(4), **EVERYTHING),
        made.Bidirectional(made.LSTM(5, **EVERYTHING)),
        made.Bidirectional(made.GRU(5, reset_after=False, **EVERYTHING)),
        made.Bidirectional(made.RNN(made.LSTMCell(4), **EVERYTHING)),
    ]
    loaded = nk.load_all(write(made.Dense(2), made.SimpleRNN(12), *layers))
    assert sorted(loaded) == sorted(layer.name for layer in layers)
    for layer in layers:
        (y, *state), ours = layer(x), flat(loaded[layer.name](x))
        parts = len(ours) - 1  # Keras lists one direction's parts, then the other's
        y = y[:, ::-1] if layer.name == "backwards" else y
        assert_all_near(ours, [y, *(np.stack(state[n::parts]) for n in range(parts))])


def test_nested_and_shared_layers(keras, write, x):
    made = keras.layers
    shared, inner, twin, timed = (made.GRU(3, name=n, return_sequences=True) for n in "siit")
    outer = keras.Sequential([shared, keras.Sequential([inner])])
    spread = [made.Reshape((1, -1, 3)), made.TimeDistributed(timed), made.Reshape((-1, 3))]
    loaded = nk.load_all(write(outer, keras.Sequential([*spread, shared, twin])))
    assert list(loaded) == ["s", "i", "t", "i#2"]
    for ours, layer in zip(loaded.values(), (shared, inner, timed, twin), strict=True):
        assert_all_near([ours(x)[0]], [layer(x)])


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float64"])
def test_dtypes(dtype, keras, write):
    layer = keras.layers.LSTM(4, dtype=dtype, recurrent_initializer="zeros")
    ours = nk.load(write(layer)).state_dict()["weight_hh_l0"]
    assert_same(ours, layer.get_weights()[1].T.astype("f8" if dtype == "float64" else "f4"))


def test_what_we_do_not_compute(keras, write):
    made = keras.layers
    own = type("LSTM", (made.LSTM,), {"__module__": "mine"})
    causes = {
        made.LSTM(2, recurrent_activation="hard_sigmoid"): "recurrent_activation = 'hard_sigmoid'",
        made.GRU(2, activation="relu"): "activation = 'relu' is not supported",
        made.RNN(made.LSTMCell(2, activation=None)): "activation = 'linear'",
        made.RNN([made.LSTMCell(2), made.LSTMCell(2)]): "StackedRNNCells",
        made.Bidirectional(made.GRU(2), merge_mode="sum"): "merge_mode = 'sum'",
        made.Bidirectional(
            made.GRU(2, go_backwards=True), backward_layer=made.GRU(2)
        ): r"go_backwards = \[True, False\]",
        made.Bidirectional(
            made.GRU(2), backward_layer=made.GRU(2, reset_after=False, go_backwards=True)
        ): "directions differ.*reset_after=False",
        own(2): "class = 'mine.LSTM'",
    }
    path = write(*causes, made.GRU(2, name="good"))
    for layer, cause in causes.items():
        assert_refused(path, f"layer '{layer.name}': .*{cause}", layer.name)
    assert repr(nk.load(path, "good")) == "GRU(3, 2, batch_first=True)"


def test_files_that_do_not_record_enough(keras, write, x, tmp_path):
    class Subclassed(keras.Model):
        def __init__(self):
            super().__init__()
            self.rnn = keras.layers.LSTM(2, recurrent_activation="hard_sigmoid")

        def call(self, x):
            return self.rnn(x)

    (model := Subclassed())(x)
    model.save(path := tmp_path / "subclassed.keras")
    assert_refused(path, "does not record its activations.*subclassed")
    assert_refused(write(keras.layers.Dense(2)), "no LSTM or GRU layer")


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

    namesake = made.RNN(made.GRUCell(4, name="shared"))
    with pytest.raises(ValueError, match="the file has 2 named 'shared' that it could share"):
        nk.load_all(write(namesake, *layers[:2]))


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
        ("metadata.json", b'"3.', b'"2.', "from Keras 2"),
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
    assert_every_cut_is_refused(path)


def test_neither_keras_nor_tensorflow_is_imported(keras, write):
    code = f"""
        import sys, numbakit
        print(numbakit.load({str(write(keras.layers.GRU(2)))!r}))
        assert not {{"keras", "tensorflow"}} & {{*sys.modules}}
    """
    assert run_python(code) == "GRU(3, 2, batch_first=True)"
