"""The layer object: weights in and out, pullbacks, pickling and bad arguments."""

import copy
import pickle

import numpy as np
import pytest

import numbakit as nk
from tests.arrays import assert_near, assert_same

pytestmark = [pytest.mark.usefixtures("device"), pytest.mark.not_on_sycl]

X = np.linspace(-1, 1, 30).reshape(5, 2, 3)


@pytest.fixture
def layer():
    return nk.LSTM(3, 4, rng=0)


@pytest.mark.large
def test_initial_weights_are_seeded_and_uniform():
    weights = nk.LSTM(30, 100, rng=1).state_dict()
    assert {key: w.shape for key, w in weights.items()} == {
        "weight_ih_l0": (400, 30),
        "weight_hh_l0": (400, 100),
        "bias_ih_l0": (400,),
        "bias_hh_l0": (400,),
    }
    for key, again in nk.LSTM(30, 100, rng=np.random.default_rng(1)).state_dict().items():
        assert_same(again, weights[key])
        assert -0.1 <= again.min() < -0.09
        assert 0.09 < again.max() <= 0.1


def test_weights_are_copied_both_ways(layer):
    weights, before = layer.state_dict(), layer(X)[0]
    weights["bias_hh_l0"] += 1
    assert_same(layer(X)[0], before)
    layer.load_state_dict(weights)
    after = nk.LSTM.from_state_dict(weights)(X)[0]
    weights["weight_hh_l0"][...] = np.nan
    assert_same(layer(X)[0], after)
    assert (after != before).all()


def test_from_a_larger_model_and_from_a_cell(layer):
    weights = layer.state_dict()
    model = {f"rnn.{key}": w for key, w in weights.items()} | {"head.weight": np.ones(3)}
    cell = {key.removesuffix("_l0"): w for key, w in weights.items()}
    assert_same(nk.LSTM.from_state_dict(model, prefix="rnn.")(X)[0], layer(X)[0])
    assert_same(nk.LSTM.from_state_dict(cell)(X)[0], layer(X)[0])
    with pytest.raises(ValueError, match=r"prefixes that have one are \['rnn.'\]"):
        nk.LSTM.from_state_dict(model)


@pytest.mark.host_only
def test_from_a_torch_module(torch):
    module = torch.nn.LSTM(3, 4).double()
    expected = module(torch.tensor(X))[0].detach().numpy()
    assert_near(nk.LSTM.from_state_dict(module.state_dict())(torch.tensor(X))[0], expected, 1e-12)


@pytest.mark.parametrize("engine", ["auto", "blas"])
@pytest.mark.large
def test_a_pullback_outlives_every_change(rng, engine):
    layer = nk.LSTM(40, 40, engine=engine, rng=0)
    x, dy = rng.standard_normal((2, 50, 30, 40), np.float32)  # large enough to recycle memory
    state = tuple(rng.standard_normal((2, 1, 30, 40), np.float32))
    (y, last), pullback = layer.vjp(x, state)
    dx, d_state, grads = pullback(dy)
    for array in (x, y, *state, *last):
        array[...] = np.nan
    layer.load_state_dict(nk.LSTM(40, 40).state_dict())
    layer.vjp(x)[1](y)
    again = pullback(dy, (None, None))
    assert_same(again[0], dx)
    assert_same(np.array(again[1]), np.array(d_state))
    for key, grad in grads.items():
        assert_same(again[2][key], grad)
    assert not np.shares_memory(grads["bias_ih_l0"], grads["bias_hh_l0"])


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda layer: pickle.loads(pickle.dumps(layer))])
@pytest.mark.host_only
def test_pickle_and_repr(clone):
    layer = nk.LSTM(3, 4, 2, dtype=np.float64, engine="blas", cell_clip=0.1)
    assert_same(clone(layer)(X)[0], layer(X)[0])
    assert (
        repr(clone(layer))
        == "LSTM(3, 4, num_layers=2, dtype='float64', engine='blas', cell_clip=0.1)"
    )


def test_options_are_read_only(layer):
    assert (layer.input_size, layer.hidden_size, layer.dtype, layer.engine) == (3, 4, "f4", "auto")
    with pytest.raises(AttributeError):
        layer.hidden_size = 5


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"hidden_size": 0}, ValueError, "hidden_size must be at least 1, not 0"),
        ({"input_size": 2.0}, TypeError, "input_size must be an integer, not 2.0"),
        ({"dtype": np.float16}, TypeError, "dtype must be float32 or float64.*float16"),
        ({"dtype": "real"}, TypeError, "dtype must be float32 or float64, not 'real'"),
        ({"engine": "fast"}, ValueError, "engine = 'fast' is not one of"),
        ({"activation": "gelu"}, ValueError, "activation = 'gelu' is not one of .*'softsign'"),
        ({"gate_activation": None}, ValueError, "gate_activation = None is not one of"),
        ({"num_layers": 0}, ValueError, "num_layers must be at least 1, not 0"),
        ({"num_layers": 10**9}, ValueError, "num_layers must be at most 10000, not 1000000000"),
        ({"hidden_size": 10**5, "num_layers": 9000}, MemoryError, "num_layers = 9000 need .* MB"),
        ({"hidden_size": 10**10}, ValueError, "hidden_size = 10000000000 and .* too much"),
        ({"dropout": 1.5}, ValueError, r"dropout = 1.5 is not in \[0, 1\]"),
        ({"proj_size": 4}, ValueError, "proj_size = 4 must be less than hidden_size = 4"),
        ({"cell_clip": 0}, ValueError, "cell_clip must be positive, or None"),
        ({"bias": "no"}, TypeError, "bias must be True or False, not 'no'"),
        ({"reverse": True, "bidirectional": True}, ValueError, "reverse = True is for one"),
        ({"rng": "seed"}, TypeError, "rng = 'seed'"),
    ],
)
@pytest.mark.host_only
def test_bad_options(changes, error, message):
    with pytest.raises(error, match=message):
        nk.LSTM(**{"input_size": 3, "hidden_size": 4, **changes})


@pytest.mark.parametrize(
    ("x", "state", "error", "message"),
    [
        (X[..., :2], None, ValueError, r"x must have shape \(T, B, 3\).*not \(5, 2, 2\)"),
        (X * 1j, None, TypeError, "x must hold real numbers, not complex128"),
        (X, np.zeros((1, 2, 4)), TypeError, r"state must be a tuple \(h, c\)"),
        (X, (None, np.zeros((2, 4))), ValueError, r"c must have shape \(1, 2, 4\), not \(2, 4\)"),
    ],
)
def test_bad_inputs(layer, x, state, error, message):
    for call in (layer, layer.vjp):
        with pytest.raises(error, match=message):
            call(x, state)


@pytest.mark.parametrize(
    ("lengths", "error", "message"),
    [
        ([5, 6], ValueError, r"lengths\[1\] = 6 is not in \[0, 5\]"),
        ([-1, 0], ValueError, r"lengths\[0\] = -1 is not in \[0, 5\]"),
        ([5], ValueError, r"lengths must have shape \(2,\), not \(1,\)"),
        ([5.0, 2.0], TypeError, "lengths must be integers, not float64"),
    ],
)
def test_bad_lengths(layer, lengths, error, message):
    with pytest.raises(error, match=message):
        layer(X, lengths=lengths)


def test_weights_of_the_other_cell_are_refused(layer):
    with pytest.raises(ValueError, match=r"weight_ih_l0 has shape \(16, 3\).*3 gates"):
        nk.GRU.from_state_dict(layer.state_dict())
    with pytest.raises(ValueError, match=r"weight_hh_l0 must have shape \(12, 3\), not \(12, 4\)"):
        nk.LSTM.from_state_dict(nk.GRU(3, 4).state_dict())
    with pytest.raises(TypeError, match="LSTM has no option 'reset_after'"):
        nk.LSTM.from_state_dict(layer.state_dict(), reset_after=True)


def test_bad_gradients(layer):
    (y, _), pullback = layer.vjp(X)
    with pytest.raises(ValueError, match=r"dy must have shape \(5, 2, 4\), not \(4, 2, 4\)"):
        pullback(y[1:])
    with pytest.raises(ValueError, match=r"dstate's h must have shape \(1, 2, 4\)"):
        pullback(y, (y, None))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"bias_hh_l0": np.ones(15)}, r"bias_hh_l0 must have shape \(16,\), not \(15,\)"),
        ({"bias_hh_l0": None}, r"lacks \['bias_hh_l0'\]"),
        ({"weight_ih_l1": np.ones((16, 4))}, r"has surplus \['weight_ih_l1'\]"),
    ],
)
def test_a_failed_load_changes_nothing(layer, changes, message):
    before, weights = layer(X)[0], nk.LSTM(3, 4).state_dict() | changes
    with pytest.raises(ValueError, match=message):
        layer.load_state_dict({key: w for key, w in weights.items() if w is not None})
    assert_same(layer(X)[0], before)


@pytest.mark.parametrize("kind", ["RNN", "RNNCell"])
def test_a_plain_rnn_needs_its_activation(kind, torch):
    module, x = getattr(torch.nn, kind)(3, 4, nonlinearity="relu"), torch.randn(1, 3)
    with pytest.raises(TypeError, match=r"tanh or relu.*activation='tanh'"):
        nk.RNN.from_state_dict(module.state_dict())
    layer = nk.RNN.from_state_dict(module.state_dict(), activation="relu")
    assert_near(layer(x.numpy())[0][0], module(x)[0].detach().numpy().ravel(), 1e-6)
