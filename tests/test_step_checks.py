"""A layer computes what its step does, when it is made and when it is unpickled, or is refused."""

import copy
import itertools
import pickle
import random
import secrets
import tracemalloc
import warnings

import numpy as np
import pytest
from scipy.special import expit

import numbakit as nk
from tests.arrays import assert_near, assert_same
from tests.cells import cells, drawn, looped

RNG, COUNT = np.random.default_rng(0), itertools.count()
WEIGHTS = {"m": RNG.standard_normal((4, 4)), "v": RNG.standard_normal(4), "zero": np.zeros(4)}
dtypes = pytest.mark.parametrize("dtype", ["f4", "f8"])


def layer_of(function, dtype="f4", weights=WEIGHTS):
    return nk.Recurrent(lambda x, state, w: (function(x, w), ()), weights, 4, dtype=dtype)


@dtypes
@pytest.mark.parametrize(
    "function",
    [
        lambda x, w: x * (RNG.random(x.shape) > 0.5),
        lambda x, w: x * (RNG.random(x.shape) > 0.02),
        lambda x, w: x + np.random.randn(4),  # noqa: NPY002
        lambda x, w: x + random.gauss(0, 1),
        lambda x, w: x * secrets.randbits(20),
        lambda x, w: x + np.random.default_rng().normal(size=(x.shape[0], 1)),
        lambda x, w: x if RNG.random() < 0.5 else 0 * x,
        lambda x, w: np.tanh(x @ w["m"] + w["v"] + 1e-9 * RNG.standard_normal(4)),
        lambda x, w: x + w["zero"] * RNG.standard_normal(x.shape),
        lambda x, w: x @ (w["m"] * (RNG.random((4, 4)) > 0.5)),
        lambda x, w: np.where(x == -999, RNG.random(), x),
        lambda x, w: np.log(-1 - x * x) + RNG.random(),
        lambda x, w: x + np.sin(next(COUNT)),
        lambda x, w: x * (next(COUNT) % 2),
        lambda x, w: w["m"][x.astype(int)] * (RNG.random(4) > 0.5),
        lambda x, w: w["m"][x.argmax(1) - RNG.integers(4)],
        lambda x, w: w["m"][x] + RNG.random(),  # NumPy takes no such index
        lambda x, w: w["m"][x.astype(int) + 100] + RNG.random(),
        lambda x, w: np.linalg.cholesky(x.reshape(-1, 2, 2) - 1e9) * RNG.random(),
        lambda x, w: np.tile(x, 10**6 * 2) + RNG.random(),
    ],
)
def test_noise_and_counters_are_refused(function, dtype):
    with pytest.raises(TypeError, match=r"the step '<lambda>' gives other results.*as an input"):
        layer_of(function, dtype)


def test_a_cast_to_float32_is_not_taken_for_the_batch_size():
    def step(x, state, w):
        picked = np.take_along_axis(x, state[0].argmax(1)[:, None], 1)
        return abs((picked + x).astype("f4")) ** state[0], state

    assert nk.Recurrent(step, {}, (3, 3), ((3, 3),), dtype="f8").dtype == "f8"


def test_the_batch_size_is_found_beside_a_lookup():
    with pytest.raises(TypeError, match="depends on the batch size"):
        layer_of(lambda x, w: w["m"][x[:, 0].astype(int)] / len(range(x.shape[0])))


def delayed(x, state, w):
    return state[0][:, 0], (np.concatenate([state[0][:, 1:], np.tanh(x)[:, None]], axis=1),)


@pytest.mark.parametrize("size", [10**5, 10**6, 2**24])
def test_a_large_state_is_checked_in_little_memory(size):
    tracemalloc.start()
    try:
        layer = pickle.loads(pickle.dumps(nk.Recurrent(delayed, {}, (), (size,))))
        assert tracemalloc.get_traced_memory()[1] < 200e6
    finally:
        tracemalloc.stop()
    assert layer.state_sizes == (size,)


def test_noise_in_the_state_alone_is_refused():
    with pytest.raises(TypeError, match="gives other results"):
        nk.Recurrent(lambda x, state, w: (x, (state[0] + RNG.random(),)), {}, 1, (1,))


def test_noise_as_an_input_and_a_counter_in_the_state(rng):
    def step(x, state, w):
        signal, noise = np.split(x, 2, axis=-1)
        return signal * (noise > 0.5) + state[0], (state[0] + 1,)

    signal, noise = rng.random((2, 5, 3, 4))
    y, _ = nk.Recurrent(step, {}, 8, (1,))(np.concatenate([signal, noise], axis=-1))
    assert_near(y, signal * (noise > 0.5) + np.arange(5)[:, None, None], 1e-6)


@dtypes
@pytest.mark.parametrize(
    "function",
    [
        lambda x, w: x if x.shape[0] == 64 else -x,
        lambda x, w: x if x.shape[0] != 1000 else -x,
        lambda x, w: x if x.shape == (32, 4) else -x,
        lambda x, w: x if x.shape[0] in {16, 32} else -x,
        lambda x, w: x if np.int64(8) == x.shape[0] else -x,
        lambda x, w: x * (x.shape[0] % 2),
        lambda x, w: x + len(range(x.shape[0])),
        lambda x, w: x + sum(1e-4 for _ in range(x.shape[0])),
        lambda x, w: x + np.linspace(0, 1, x.shape[0])[:, None],
        lambda x, w: x / np.linspace(0, 1, x.shape[0])[:, None],
        lambda x, w: x + w["zero"] * np.linspace(0, 1, x.shape[0])[:, None],
        lambda x, w: x / np.ones(x.shape[0]).sum(),
        lambda x, w: x * np.eye(x.shape[0])[:, :1],
        lambda x, w: x + np.ones(x.shape[0]),
        lambda x, w: x[:, : x.shape[0]],
        lambda x, w: x[:, x.shape[0] :].sum(axis=-1, keepdims=True),
        lambda x, w: x * w["v"][: x.shape[0]].sum(),
        lambda x, w: x + np.random.default_rng(0).random(x.shape),
    ],
)
def test_the_batch_size_as_a_number_is_refused(function, dtype):
    with pytest.raises(TypeError, match=r"batch size.*as an input"):
        layer_of(function, dtype)


def test_a_step_that_tells_stand_ins_from_arrays_is_refused():
    with pytest.raises(TypeError, match="other numbers on real arrays"):
        layer_of(lambda x, w: x + isinstance(x, np.ndarray))


def softmax(v):
    e = np.exp(v - v.max(axis=-1, keepdims=True))
    return e / e.sum(axis=-1, keepdims=True)


def logistic_map(x, w):
    x = expit(x)
    for _ in range(100):
        x = 4 * x - 4 * x**2
    return x


def picky(x, w):
    if isinstance(x, np.ndarray) and (x < 0).any():
        raise IndexError("outside the table")
    return x


def in_place(x, w):
    x *= w["v"]
    return x


FLOAT32_MATRIX = WEIGHTS["m"].astype("f4")


@dtypes
@pytest.mark.parametrize(
    "function",
    [
        *(logistic_map, picky, in_place),
        lambda x, w: x + np.ones((x.shape[0], 4)) + np.zeros(x.shape),
        lambda x, w: np.ones((1, 3)),
        lambda x, w: x if x.shape == (2 * x).shape and x.shape[0] else -x,
        lambda x, w: x @ np.random.default_rng(1).standard_normal((4, 4)),
        lambda x, w: x + 0.0 * RNG.standard_normal(x.shape) + (RNG.random(4) >= 0),
        lambda x, w: np.log(x) + np.sqrt(x - 3) * np.log(w["v"]),
        lambda x, w: np.log(-1 - x * x),
        lambda x, w: x / w["zero"] + np.exp(x * 100) * x**-12,
        lambda x, w: np.exp(x @ WEIGHTS["m"] * 50) / (1 + np.exp(x @ WEIGHTS["m"] * 50)),
        lambda x, w: np.log(x * x * np.float64(1e-60)),
        lambda x, w: np.sin(1e6 * x**3) + 1 / (x**3 - x * x * x + 1e-30),
        lambda x, w: np.log(1 - np.tanh(x @ WEIGHTS["m"]) ** 2 + 1e-30),
        lambda x, w: (x + 1e4).var(axis=-1, keepdims=True) + (x + np.full(4, 1e7) - 1e7),
        lambda x, w: np.where(x**3 >= x * x * x, 1.0, -1.0),
        lambda x, w: np.where(x**-2 == 1 / (x * x), 1.0, -1.0),
        lambda x, w: 1.0 * (softmax(x @ WEIGHTS["m"]).sum(axis=-1, keepdims=True) == 1),
        lambda x, w: 1.0 * (x > np.float64(0.1)) + (x == np.full(4, 0.3)),
        lambda x, w: np.concatenate([x, x], axis=-1) @ np.concatenate([w["m"], -w["m"]]) > 0,
        lambda x, w: np.clip((1 / x).astype(int), -5, 5) + np.exp(x).astype(np.int32),
        lambda x, w: w["v"][np.clip(np.log(x).astype(int), 0, 3)],
        lambda x, w: w["m"][(x * x * 1e4).astype(int) ** 2 % 4],
        lambda x, w: (x.astype(np.uint8) + 7) ^ 3,
        lambda x, w: w["m"][softmax(x @ WEIGHTS["m"] * 1e-3).argmax(-1)],
        lambda x, w: (
            np.floor(x / 0.1) + np.rint(np.log10(x)) + np.sign(x * 3 / 3 - x) + x ** x[:, :1]
        ),
        lambda x, w: (
            np.linalg.inv(x.reshape(-1, 2, 2))
            + np.linalg.solve(x.reshape(-1, 2, 2), w["v"][:2])[:, None]
        ),
        lambda x, w: np.stack(np.linalg.slogdet(x[:, :, None] * x[:, None] + 1e-6 * np.eye(4)), 1),
        lambda x, w: np.linalg.det(x[:, :, None] * x[:, None] + w["m"]),
        lambda x, w: np.linalg.cholesky(x[:, :, None] * x[:, None] + np.eye(4)),
        lambda x, w: (
            np.logaddexp.reduce(np.log(x * x), -1) + x.std(1) + np.linalg.norm(x**5, axis=1)
        ),
        lambda x, w: np.exp(x > 0) * x + np.tanh((x > 0) @ FLOAT32_MATRIX),
    ],
)
def test_correct_steps_are_accepted_quietly(function, dtype):
    weights, draws = copy.deepcopy(WEIGHTS), np.random.get_state()[1:3]  # noqa: NPY002
    with warnings.catch_warnings(record=True) as caught, np.errstate(all="raise"):
        warnings.simplefilter("always")
        assert layer_of(function, dtype, weights).dtype == dtype
    assert not caught
    np.testing.assert_equal((weights, draws), (WEIGHTS, np.random.get_state()[1:3]))  # noqa: NPY002


class Model:
    """Its constants are the class's, so a pickle holds none of them, as with a module's."""

    reservoir = RNG.standard_normal((6, 6)) / 3
    leak, eps, limit, missing, threshold, hidden_gain, squash = 0.3, 1e-5, 500, -1, 0.5, 1, np.tanh

    def step(self, x, state, w):
        (h,) = state
        x = np.where(x == self.missing, 0, np.clip(x, -self.limit, self.limit))
        spike = x[:, :1] > self.threshold
        drive = x / np.sqrt(x.var(axis=-1, keepdims=True) + self.eps) @ w["in"]
        h = (1 - self.leak) * h + self.leak * self.squash(drive + state[0] @ self.reservoir)
        return x + spike + self.hidden_gain * w["zero"], (h,)


def model(dtype):
    weights = drawn({"in": (3, 6)}, np.random.default_rng(0)) | {"zero": np.zeros(3)}
    return nk.Recurrent(Model().step, weights, 3, (6,), dtype=dtype)


@pytest.mark.parametrize(
    "make", [lambda: model("f4"), lambda: model("f8"), lambda: model("f8").quantize("int8")]
)
@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("reservoir", Model.reservoir.T),
        ("reservoir", Model.reservoir + np.diag([0, 0, 0, 0, 0, 1e-3])),
        ("leak", 0.3001),
        ("eps", 1e-6),
        ("limit", 600),
        ("missing", -999),
        ("threshold", 0.502),
        ("threshold", 0.498),
        ("hidden_gain", 2),
        ("squash", np.sin),
    ],
)
def test_a_pickle_refuses_a_step_that_has_changed(make, name, value, monkeypatch):
    layer = make()
    early = pickle.dumps(layer)
    assert repr(pickle.loads(early)) == repr(layer)
    monkeypatch.setattr(Model, name, value)
    for pickled in (early, pickle.dumps(layer)):  # the layer still has the old constants
        with pytest.raises(ValueError, match="the step 'step' no longer computes") as caught:
            pickle.loads(pickled)
        np.testing.assert_equal(caught.value.weights, layer.state_dict())


@dtypes
def test_a_pickle_allows_constants_that_are_rounded_differently(dtype, monkeypatch, rng):
    layer, x = model(dtype), rng.standard_normal((5, 2, 3))
    pickled = pickle.dumps(layer)
    for name in ("reservoir", "leak", "eps", "threshold"):
        value = np.asarray(getattr(Model, name), dtype)
        monkeypatch.setattr(Model, name, np.nextafter(value, value - 1))
    assert_near(pickle.loads(pickled)(x)[1][0], layer(x)[1][0], 1e-5)


def gated(x, state, w):
    h = expit(x @ w["in"]) * np.clip(state[0], -2.5, 2.5) / 3
    return h, (h,)


def rewritten(x, state, w):
    h = np.minimum(np.maximum(state[0], -2.5), 2.5) * (1 / 3) / (1 + np.exp(-x @ w["in"]))
    return h, (h,)


@dtypes
def test_a_pickle_allows_another_graph_of_the_same_function(dtype, monkeypatch, rng):
    layer = nk.Recurrent(gated, drawn({"in": (3, 6)}, rng), 3, (6,), dtype=dtype)
    pickled, x, h = pickle.dumps(layer), rng.standard_normal((2, 2, 3)), np.ones((2, 6))
    monkeypatch.setitem(globals(), "gated", rewritten)
    expected = looped(rewritten, layer.state_dict(), x, (h,))[0]
    assert_near(pickle.loads(pickled)(x, (h,))[0], expected, 1e-6)


def dense(x, state, w):
    return cells(3, 4)["dense"].step(x, state, w)


def test_a_pickle_with_weights_that_are_not_finite(rng):
    weights = drawn(cells(3, 4)["dense"].shapes, rng)
    weights["b"][:2] = np.nan, np.inf
    twin = pickle.loads(pickle.dumps(nk.Recurrent(dense, weights, 3, dtype="f8")))
    assert_same(twin.state_dict()["b"], weights["b"])


def bounded(x, state, w):
    return np.clip(x @ w["m"] + state[0], -2.5, 2.5), (np.tanh(x[:, :2]),)


# What a pickle of that step holds. A change to these would refuse the pickles that users have.
WRITTEN = (
    """
    2.31760431e-06 2.84310832e-06 -0.230320548 0 2.55041294 -2.0118192 3.47072473 2.46008099
    0.00330704557 -0.0911581824 -2.37312332 2.84580007 4.76187599 2.00129694 0.278169988
    -0.81653527 -5.37656719 -2.87680592 -5.19563951 0.145051534 -4.10663343 -1.61750112
    0.782334916 -0.183545315 0.00221009098 0.0021242211 2.37727384 -1.35037444 2.85829923
    -2.62093105 3.54393975 2.50975354 -4.03280902 -0.146639291 -2.60158961 1.49543368 3.16365144
    2.30208079 0.143324452 -2.42390145 -1.19157768e-06 1.48985608e-05 -0.584829616 -2.84580007
    -2.92314781 -0.995456654
    """,
    """
    3.50546647 0.961731828 2.25621546 1.26908373 2.57149208 0.943420033 2.67766783 1.5056268
    1.80716432 1.49045424
    """,
)


def test_the_made_up_rows_are_those_that_pickles_were_written_with(monkeypatch):
    layer = nk.Recurrent(bounded, {"m": np.ones((200, 2))}, 200, (2,))
    spread, plain = (np.array(text.split(), float).reshape(-1, 2) for text in WRITTEN)
    first = layer.__getstate__()["answers"]["summaries"][0]
    answers = {"numbers": [-2.5, 2.5], "rows": 23, "summaries": [first, spread, plain]}
    state = layer.__getstate__() | {"answers": answers}
    monkeypatch.setattr(nk.Recurrent, "__getstate__", lambda _: state)
    assert repr(pickle.loads(pickle.dumps(layer))) == repr(layer)
    spread[-1] *= 1.001
    with pytest.raises(ValueError, match="no longer computes"):
        pickle.loads(pickle.dumps(layer))
