"""Steps at the edges: booleans, gradients beside overflow, quantised guards, and memory."""

import gc
import pickle
import tracemalloc
import weakref

import numpy as np
import pytest
from scipy.special import expit

import numbakit as nk
from tests.arrays import assert_near, assert_same
from tests.conftest import peer

LINKS = np.triu(np.ones((4, 4), bool))
MASKS = {"on": np.array([True, True, False, False]), "links": LINKS, "gain": np.full(4, 2.0)}


def layer_of(function, weights, size, dtype="f4"):
    return nk.Recurrent(lambda x, state, w: (function(x, w), ()), weights, size, dtype=dtype)


def side_by_side(*functions):
    """One step for many cases, which so compile together."""
    return lambda x, w: np.concatenate([1.0 * each(x, w) for each in functions], axis=-1)


on_booleans = side_by_side(
    lambda x, w: (x > 0) @ LINKS,
    lambda x, w: np.dot(x > 0, w["links"].T) + (x > 1),
    lambda x, w: (x > 0) @ (w["links"] @ w["links"] + LINKS),
    lambda x, w: (x > 0) + w["on"],
    lambda x, w: (x > 0) + np.concatenate([w["on"][2:], w["links"][1, :2]]),
    lambda x, w: (x > 0) + [True, False, True, False] + True,
    lambda x, w: abs(x > 0) + (x > 0),
    lambda x, w: np.clip(x > 0, w["on"], True) + (x > 0),
    lambda x, w: np.where(x > 1, w["on"], x > 0) + (x > 0) * w["on"],
    # These count, in NumPy too.
    lambda x, w: (x > 0).sum(axis=-1, keepdims=True) + w["on"].sum() + (x > 0) @ LINKS.astype(int),
    lambda x, w: x @ w["links"] * w["gain"] + (1 - w["on"]) + (x > 0),
)


def test_booleans_add_and_multiply_as_in_numpy(rng):
    x, layer = rng.standard_normal((16, 4)), layer_of(on_booleans, MASKS, 4, "f8")
    for each in (layer, layer.to("cpu"), layer_of(on_booleans, layer.state_dict(), 4, "f8")):
        assert_near(each(x)[0], on_booleans(x, MASKS), 1e-14)


def masked(x, state, w):
    return x * (w["on"] + w["on"]) * w["gain"], ()


@pytest.mark.not_on_sycl
def test_boolean_weights_stay_booleans(device):
    layer, x = pickle.loads(pickle.dumps(nk.Recurrent(masked, MASKS, 4))), np.ones((3, 4))
    assert repr(layer).startswith("Recurrent(masked, ..., 4)")
    assert_same(layer.state_dict()["links"], LINKS)
    (y, _), pullback = layer.vjp(x)
    grads = pullback(x)[2]
    assert [y[0].tolist(), grads["gain"].tolist()] == [[2, 2, 0, 0], [3, 3, 0, 0]]
    assert not grads["on"].any()
    with pytest.raises(ValueError, match=r"on was given as booleans, so it cannot hold 0\.5"):
        layer.load_state_dict(MASKS | {"on": [1, 0.5, 0, 0]})
    layer.load_state_dict(MASKS | {"on": [0.0, 0, 0, 1]})
    assert layer(x)[0][0].tolist() == [0, 0, 0, 2]


# A function, an argument at which something on the way is infinite or NaN, and the true slope.
BESIDE_OVERFLOW = [
    (lambda v: 1 / (1 + np.exp(-v)), -1000, 0),
    (lambda v: 1 - 2 / (np.exp(2 * v) + 1), 1000, 0),
    (lambda v: np.where(v > 0, v, np.expm1(v)), 1000, 1),
    (lambda v: np.where(v > 20, v, np.log1p(np.exp(v))), 1000, 1),
    (lambda v: np.where(v > 0, np.sqrt(v) + np.log(v) + v**1.5, 3 * v), -1, 3),
    (lambda v: np.where(v != 0, np.sin(v) / v, 1), 0, 0),
    (lambda v: np.where(v == v, np.tanh(v) * expit(v) * np.cos(v), 0), np.nan, 0),
    (lambda v: np.where(v == v, np.logaddexp(v, 0) ** 2, 0), np.nan, 0),
    (lambda v: np.minimum(np.exp(v), 5), 1000, 0),
    (lambda v: np.maximum(np.log(v), -100), 0, 0),
]


@pytest.mark.not_on_sycl
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_a_gradient_of_zero_stays_zero(dtype, device):
    functions, arguments, slopes = zip(*BESIDE_OVERFLOW, strict=True)

    def each_on_its_column(x, w):
        parts = np.split(x * w["gain"], len(functions), axis=-1)
        return np.concatenate([f(v) for f, v in zip(functions, parts, strict=True)], axis=-1)

    x, weights = np.array([arguments]), {"gain": np.ones(len(functions))}
    dx, _, grads = layer_of(each_on_its_column, weights, x.size, dtype).vjp(x)[1](np.ones_like(x))
    assert dx[0].tolist() == list(slopes)
    assert grads["gain"].tolist() == (np.nan_to_num(x[0]) * slopes).tolist()


def test_zeros_stay_among_weights_but_a_true_nan_is_kept():
    def step(x, w):
        return np.sqrt(x) * np.where(w["a"] > 0, np.log(w["a"]), 1)

    x = np.array([[4.0, -1]])
    layer = layer_of(step, {"a": np.zeros(2)}, 2)
    dx, _, grads = layer.vjp(x)[1](np.ones_like(x))
    np.testing.assert_equal([dx[0], grads["a"]], [[0.25, np.nan], [0, 0]])


@pytest.mark.parametrize(("dtype", "largest"), [("f4", 30), ("f8", 280)])
def test_negative_powers_have_gradients_wherever_those_fit(dtype, largest):
    powers = [-1, -2, -3, -7, -12, -2.5]
    x = np.array([np.logspace(-largest / (1 - n), largest, 200) for n in powers], dtype).T
    x[::2, :5] *= -1

    def step(x, w):
        return np.concatenate([x[:, at : at + 1] ** n for at, n in enumerate(powers)], axis=-1)

    dx = layer_of(step, {}, len(powers), dtype).vjp(x)[1](np.ones_like(x))[0]
    with np.errstate(under="ignore"):
        expected = powers * x.astype("f8") ** np.subtract(powers, 1)
    info = np.finfo(dtype)
    np.testing.assert_allclose(dx, expected, 10 * largest * info.eps, 100 * info.tiny)


def guarded(x, state, w):
    info, square = np.finfo(x.dtype), (x * x).sum(axis=-1, keepdims=True)
    p = np.clip(x, info.eps, 1 - info.eps)
    guards = side_by_side(
        lambda x, w: x / np.sqrt(square + info.tiny),
        lambda x, w: x / np.sqrt(square + 1e-300),
        lambda x, w: x / (square + np.full(2, 1e-200)),
        lambda x, w: x / (square + w["eps"]),
        lambda x, w: (x < 1) * np.log(1 - p) + (x < 1) * np.log1p(-np.minimum(x, 1 - 1e-12)),
        lambda x, w: 0 * np.exp(np.minimum(1000 * x, np.log(info.max) - 1)),
        lambda x, w: np.exp(x + (x > 0) * -1e300),
    )
    return GAIN * guards(x, w) @ w["m"], ()


GAIN = 1.0


@pytest.mark.parametrize("weight_dtype", ["float16", "int8"])
def test_quantising_float64_keeps_its_guards_and_its_constants(weight_dtype, monkeypatch):
    weights, x = {"m": np.eye(14), "eps": np.array(1e-100)}, np.array([[0, 0], [1, 0.5]])
    layer = nk.Recurrent(guarded, weights, 2, dtype="f8")
    with monkeypatch.context() as patch:
        patch.setitem(globals(), "GAIN", 2.0)
        small = layer.quantize(weight_dtype)
    for each in (small, small.quantize(weight_dtype), pickle.loads(pickle.dumps(small))):
        assert_near(each(x)[0], guarded(x, (), weights)[0], 0.02)


def test_quantising_a_step_that_insists_on_float64():
    def step(x, w):
        assert x.dtype == np.float64
        return x / (x + np.finfo(x.dtype).tiny)

    assert layer_of(step, {}, 2, "f8").quantize("int8")([[0, 3]])[0].tolist() == [[0, 1]]


def reservoir_layer(seed, dtype, engine):
    reservoir = np.random.default_rng(seed).standard_normal((300, 300)) / 20

    def step(x, state, w):
        h = np.tanh(x @ w["in"] + state[0] @ reservoir)
        return h, (h,)

    return nk.Recurrent(step, {"in": np.ones((3, 300))}, 3, (300,), dtype=dtype, engine=engine)


@pytest.mark.parametrize(("dtype", "engine"), [("f4", "auto"), ("f8", "blas")])
def test_constants_are_freed_with_their_layer(dtype, engine):
    def use(seed):
        layer, x = reservoir_layer(seed, dtype, engine), np.ones((2, 3))
        (y, _), pullback = layer.vjp(x)
        pullback(y), layer(x), layer.stream().step(x[0]), layer.quantize("float16")(x)

    use(0)
    tracemalloc.start()
    try:
        use(1)
        gc.collect()
        assert tracemalloc.get_traced_memory()[0] < 300 * 300 * 4 / 2
    finally:
        tracemalloc.stop()


def test_a_layer_outlives_another_with_the_same_constants():
    first, x = reservoir_layer(2, "f4", "auto"), np.ones((2, 3))
    expected, second = first(x)[0], reservoir_layer(2, "f4", "auto")
    del first
    gc.collect()
    assert_same(second(x)[0], expected)


def test_a_module_keeps_what_is_not_floats_as_buffers(torch):
    def step(x, state, w):
        return x @ (w["a"] * (w["fixed"]["mask"] + w["fixed"]["mask"])) * w["counts"], ()

    fixed = {"mask": torch.eye(3, dtype=torch.bool)}
    weights = {"a": torch.ones(3, 3), "fixed": fixed, "counts": np.array([1, 2, 3])}
    module, x = peer("numbakit.torch").Recurrent(step, weights, 3), torch.ones(4, 2, 3)
    assert [name for name, _ in module.named_parameters()] == ["a"]
    module(x)[0].sum().backward()
    torch.optim.AdamW(module.parameters()).step()
    assert module.a.grad.tolist() == np.diag([8, 16, 24]).tolist()
    saved = module.double().state_dict()
    assert_same(saved["fixed.mask"].numpy(), np.eye(3, dtype=bool))
    assert_same(saved["counts"].numpy(), np.array([1, 2, 3]))
    module.fixed.mask[0, 0] = False
    assert module(x)[0][0, 0].bool().tolist() == [False, True, True]


@pytest.mark.parametrize("lengths", [None, [4, 1]])
@pytest.mark.parametrize("sizes", [(), (3,)])
@pytest.mark.parametrize(
    "function", [lambda x, w: np.where(x > w["a"], x, 0), lambda x, w: 2 * x, lambda x, w: x > 0]
)
def test_a_module_whose_weights_get_no_gradient(function, sizes, lengths, torch):
    def step(x, state, w):
        return function(x, w), state

    module = peer("numbakit.torch").Recurrent(step, {"a": torch.zeros(3)}, 3, sizes)
    module(torch.ones(4, 2, 3), lengths=lengths)[0].sum().backward()
    assert module.a.grad.tolist() == [0, 0, 0]


def test_a_module_is_freed_though_its_step_refers_to_it(torch):
    class Owner(torch.nn.Module):
        def step(self, x, state, w):
            return 2 * x, ()

    owner = Owner()
    owner.inner = peer("numbakit.torch").Recurrent(owner.step, {}, 3)
    owner.inner(torch.ones(4, 2, 3))
    alive = weakref.ref(owner)
    del owner
    gc.collect()
    assert alive() is None


def test_the_gates_of_a_product_of_weights_alone_keep_their_order(rng):
    def step(x, state, w):
        gate, new = np.split(x @ w["in"] + w["start"] @ w["back"], 2, axis=1)
        return np.tanh(gate) * new, ()

    shapes = {"in": (9, 80), "start": (1, 5), "back": (5, 80)}
    w, x = {key: rng.normal(size=shape) for key, shape in shapes.items()}, rng.normal(size=(3, 9))
    y, _ = nk.Recurrent(step, w, 9, dtype=np.float64)(x)
    np.testing.assert_allclose(y, step(x, (), w)[0], atol=1e-12)


@pytest.mark.parametrize("engine", ["auto", "blas"])
def test_a_step_without_a_state_skips_idle_rows(engine, rng):
    layer = nk.Recurrent(lambda x, state, w: (2 * x, ()), {}, 20, engine=engine)
    x, lengths = rng.random((4, 5, 20), np.float32), np.array([0, 3, 0, 3, 0])
    exists = (np.arange(4)[:, None] < lengths)[..., None]
    (y, _), pullback = layer.vjp(x, lengths=lengths)
    streamed = layer.stream(5)(x, lengths=lengths)
    for found in (y, pullback(x)[0], layer(x, lengths=lengths)[0], streamed):
        assert_same(found, 2 * x * exists)
