"""What a step function may do with its stand-ins, and the errors for all else."""

import math
import traceback
import tracemalloc

import numpy as np
import pytest
import scipy.special

import numbakit as nk
from numbakit.cells.compiling import program_of
from numbakit.cells.program import Form
from tests.arrays import assert_near
from tests.cells import cells, drawn, looped
from tests.reference_rnn import gradient

SHAPES = {"m": (4, 4), "v": (4,), "s": (), "rows": (3, 4), "cube": (2, 4, 4), "none": (0, 4)}
WEIGHTS = drawn(SHAPES, np.random.default_rng(0))


def layer_of(function):
    return nk.Recurrent(lambda x, state, w: (function(x, w), ()), WEIGHTS, 4, dtype="f8")


def in_place(x, w):
    y = z = x @ w["m"]
    first, second = np.split(y, 2, axis=1)
    second += 1
    y *= x
    first[:, :1].__isub__(second[:, 1:])
    return np.concatenate([z, first, second], axis=1)


def in_place_on_what_weights_make(x, w):
    a, b = np.exp(w["m"]), np.zeros_like(w["m"])
    a /= a.sum(axis=1, keepdims=True)
    b[0, 1], b[1:] = w["s"], w["v"]
    b.T[2] += a[0]
    return x @ a @ b


def assigned(x, w):
    y = np.zeros_like(x[:, :, None] * x[:, None])
    y[:, 0] = x
    y[:, 1:, ::-1] += w["v"]
    y[..., 0] *= x
    y.reshape(-1, 16)[:, 4:8] -= 1
    y[:, 1:] = y[:, :-1]
    return y.reshape(-1, 16)


def unpacked(x, w):
    first, second, third = w["rows"]
    return x * first + second * len(w["rows"]) + third[-1]


@pytest.mark.parametrize(
    "function",
    [
        in_place,
        in_place_on_what_weights_make,
        assigned,
        unpacked,
        lambda x, w: x,
        lambda x, w: np.dot(x, w["m"]) + x.dot(w["m"].T) + np.matmul(+x, np.eye(4)),
        lambda x, w: x @ w["cube"][1] + x @ w["cube"].reshape(4, -1)[:, 2:6] * w["v"][None, :],
        lambda x, w: x @ w["v"][:, None] + w["v"] @ w["m"] + w["m"] @ w["v"] + w["v"] @ w["v"],
        lambda x, w: (
            x @ (w["m"] / np.sqrt((w["m"] ** 2).sum(axis=0, keepdims=True))) * w["m"].mean()
        ),
        lambda x, w: x @ np.concatenate([w["m"], w["rows"].T], axis=1) * np.exp(w["s"]),
        lambda x, w: x[:, :0] @ w["none"] + x @ np.split(w["m"], [1], axis=1)[0],
        lambda x, w: np.concatenate([x[..., -1:], np.ones((x.shape[0], 1)), x[:, 3:1], x[:]], -1),
        lambda x, w: np.concatenate(np.split(x, [1, 1, 3, 9], axis=-1)[::-1], axis=-1),
        lambda x, w: (
            2 / (1 + x**2) - np.float32(3) * x**-2 + np.arange(4) * x + [1, 2, 3, 4] - x**0
        ),
        lambda x, w: ((x > 0) + (x >= w["v"])) * x + (x < 1) * (x != 0) + (w["v"] > 0) * x,
        lambda x, w: (x > 0).sum(axis=1, keepdims=True) * np.where(w["v"] < 0, x, w["s"]),
        lambda x, w: x.clip(max=0.3) + np.clip(x, w["v"], None) + np.clip(x, w["s"], w["v"]),
        lambda x, w: x.var(axis=-1, keepdims=True, ddof=1) + np.amax(x, 1, keepdims=True) * x,
        lambda x, w: np.zeros((x.shape[0], 2)) + w["s"],
    ],
)
def test_numpy_gives_the_same(function, rng):
    x, weights = rng.standard_normal((2, 3, 4)), {key: np.array(w) for key, w in WEIGHTS.items()}
    (y, _), pullback = layer_of(function).vjp(x)

    def reference():
        return looped(lambda x, state, w: (function(x, w), ()), weights, x, ())[0]

    assert_near(y, reference(), 1e-13)
    dx, _, grads = pullback(dy := rng.standard_normal(y.shape))
    for ours, array in zip((dx, *grads.values()), (x, *weights.values()), strict=True):
        expected = gradient(lambda: np.vdot(reference(), dy), array)
        np.testing.assert_allclose(ours, expected, rtol=1e-5, atol=1e-7)


def changes_a_weight(x, w):
    w["v"] += 1


def changes_a_part_of_a_weight(x, w):
    w["m"].T[0] = 1


def adds_to_an_array(x, w):
    total = np.zeros(4)
    total += x


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x, w: np.sort(x), "numpy.sort"),
        (lambda x, w: np.linalg.norm(x), "norm"),
        (lambda x, w: np.add.reduce(x), "sum over axis=0"),
        (lambda x, w: x.argsort(axis=1), "argsort"),
        (lambda x, w: x.cumsum(), "cumsum over axis=None"),
        (lambda x, w: x.prod(), "prod over axis=None"),
        (lambda x, w: np.diff(x, axis=0), "diff over axis=0"),
        (lambda x, w: np.diff(x, prepend=0), "diff with prepend="),
        (lambda x, w: np.tril(x), "tril over axis="),
        (lambda x, w: x % 2, "remainder"),
        (lambda x, w: x // 2, "floor_divide"),
        (lambda x, w: x if x.max(axis=1, keepdims=True) > 0 else -x, "an if; choose with np.where"),
        (lambda x, w: max(x, 0), "np.where"),
        (lambda x, w: x.sum(axis=0, keepdims=True), "sum over axis=0"),
        (lambda x, w: np.mean(x), "mean over axis=None"),
        (
            lambda x, w: x.sum(axis=1, keepdims=True, dtype="f4"),
            "sum with dtype=; cast with astype",
        ),
        (lambda x, w: np.concatenate([x, x]), "concatenate over axis=0"),
        (lambda x, w: np.split(x, 2), "split over axis=0"),
        (lambda x, w: x[:1], "the batch's axis"),
        (lambda x, w: x[x > 0], "indexing by"),
        (lambda x, w: x.T, "transpose"),
        (lambda x, w: x.reshape(-1, 2), "reshape"),
        (lambda x, w: w["m"] @ x, "matmul"),
        (lambda x, w: x / len(x), "batch size"),
        (lambda x, w: x / x.shape[0], "batch size"),
        (lambda x, w: sum(x), "rows of the batch"),
        (lambda x, w: math.tanh(x), "Python number"),
        (lambda x, w: np.asarray(x), "np.asarray"),
        (lambda x, w: x * 1j, "real numbers"),
        (changes_a_weight, "in place"),
        (changes_a_part_of_a_weight, "in place"),
        (adds_to_an_array, r"add with out=; write a = a \+ b"),
        (lambda x, w: np.outer(x, x), r"outer .* write a\[\.\.\., :, None\]"),
        (lambda x, w: np.trace(x), "batch's axis.*in numpy.trace"),
        (lambda x, w: np.expand_dims(x, 0), "in numpy.expand_dims"),
        (lambda x, w: np.einsum("bi,ci->bc", x, x), "einsum of the shapes"),
        (lambda x, w: x[np.arange(x.shape[0]), x.argmax(1)], "nk.gather.*batch_dims=1"),
        (lambda x, w: x[:, x.argmax(1)], "nk.gather.*batch_dims=1"),
        (lambda x, w: nk.gather(x, x.argmax(1)), "nk.gather.*batch_dims=1"),
        (lambda x, w: np.eye(4)[x.argmax(1)], r"nk.gather\(array, index\)"),
        (lambda x, w: x.argmax(1) << 1, "a shift"),
        (lambda x, w: nk.tile(x, (1, 2), out=x), "nk.tile with out="),
        (lambda x, w: np.pad(x, [(0, 0), (1, 1)], constant_values=w["s"]), "np.concatenate"),
    ],
)
def test_refusals_name_the_operation_and_show_the_line(function, message):
    with pytest.raises(TypeError, match=f"a step function cannot use .*{message}") as caught:
        layer_of(function)
    assert function.__name__ in [frame.name for frame in traceback.extract_tb(caught.tb)]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x, w: x @ w["rows"], r"\(B, 4\) and \(3, 4\) cannot be multiplied"),
        (lambda x, w: x + x[:, :3], r"\(B, 4\) and \(B, 3\) do not broadcast"),
        (lambda x, w: x + w["m"], r"\(B, 4\) and \(4, 4\) do not broadcast"),
        (lambda x, w: np.split(x, 3, axis=1), r"\(B, 4\) does not split into 3"),
        (lambda x, w: np.concatenate([x, w["v"]], 1), r"\(B, 4\) and \(4,\) cannot be concat"),
        (lambda x, w: w["v"], r"output of shape \(B, \.\.\.\), not \(4,\)"),
        (lambda x, w: x[:, :0], r"output of shape \(B, \.\.\.\), not \(B, 0\)"),
    ],
)
def test_wrong_shapes_are_given(function, message):
    with pytest.raises(ValueError, match=message):
        layer_of(function)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"step": None}, TypeError, "step must be a function"),
        ({"step": lambda x, state, w: x}, TypeError, r"must return a pair"),
        ({"step": lambda x, state, w: (x, x)}, TypeError, "its state as a tuple"),
        ({"step": lambda x, state, w: ((x, x), state)}, TypeError, "one array as its output"),
        ({"step": lambda x, state, w: (x, (x,))}, ValueError, r"\(B, 2\).*calls for \(\(B, 3\),\)"),
        ({"step": lambda x, state, w: (x, ())}, ValueError, r"calls for \(\(B, 3\),\)"),
        ({"weights": [np.ones(2)]}, TypeError, "weights must map names to arrays"),
        ({"weights": {"a": {"b": "text"}}}, TypeError, r"a\.b must hold real numbers"),
        ({"weights": {"a": {"b": 1}, "a.b": 2}}, ValueError, "two arrays whose flat key is 'a.b'"),
        ({"state_sizes": 3}, TypeError, "state_sizes must be a tuple or a dict of sizes, not 3"),
        ({"state_sizes": (0,)}, ValueError, r"state_sizes\[0\] must be at least 1, not 0"),
        ({"input_size": 0}, ValueError, "input_size must be at least 1"),
        ({"reverse": "no"}, TypeError, "reverse must be True or False"),
    ],
)
def test_bad_arguments(changes, error, message):
    good = {"step": lambda x, state, w: (x, state), "weights": {}, "input_size": 2}
    with pytest.raises(error, match=message):
        nk.Recurrent(**good | {"state_sizes": (3,)} | changes)


@pytest.mark.parametrize("name", ["softmax", "log_softmax", "logsumexp"])
def test_the_advice_for_scipy_works(name, rng):
    function, x = getattr(scipy.special, name), 300 * rng.standard_normal((5, 4))
    with pytest.raises(TypeError, match=f"cannot use scipy.special.{name}; write ") as caught:
        layer_of(lambda x, w: function(x, axis=-1))
    advice = str(caught.value).partition("; write ")[2]
    y, _ = layer_of(lambda x, w: eval(advice, {"np": np, "v": x}))(x)
    np.testing.assert_allclose(y, function(x, axis=-1), 1e-12, 1e-12)


OPERATIONS, ITEMS, SHARED = "20,000", "16,777,216", "268,435,456"


@pytest.mark.parametrize(
    ("function", "count", "limit"),
    [
        (lambda x, w: np.split(x, 10**8, axis=1), "100,000,001", OPERATIONS),
        (lambda x, w: np.split(x, range(10**8), axis=1), "100,000,001", OPERATIONS),
        (lambda x, w: nk.split(x, 10**8, axis=1), "100,000,001", OPERATIONS),
        (lambda x, w: np.unstack(np.tile(x, 10**6), axis=1), "4,000,002", OPERATIONS),
        (lambda x, w: sum(np.tile(w["v"], 10**6)), "4,000,002", OPERATIONS),
        (lambda x, w: np.tile(x, 10**9), "4,000,000,000", ITEMS),
        (lambda x, w: np.repeat(x, [10**8] * 4, axis=1), "400,000,000", ITEMS),
        (lambda x, w: np.pad(x, [(0, 0), (0, 10**8)], "edge"), "100,000,004", ITEMS),
        (lambda x, w: np.tile(w["v"], 10**8), "400,000,000", SHARED),
        (lambda x, w: np.diag(np.tile(w["v"], 10**4)), "1,600,000,000", SHARED),
        (lambda x, w: x.take(np.broadcast_to(0, 10**9), 1), "1,000,000,000", SHARED),
        ({"input_size": (10**5, 10**5)}, "10,000,000,000", ITEMS),
        ({"state_sizes": {"h": 2**24 + 1}}, "16,777,217", ITEMS),
        ({"input_size": dict.fromkeys(range(200), 1)}, "200", "128"),
        ({"weights": {"table": np.broadcast_to(0.0, (2**24 + 1, 64))}}, "16,777,217", ITEMS),
    ],
)
def test_a_limit_is_met_before_any_large_array(function, count, limit):
    def step(x, state, w):
        return w["table"][x] if w else None, state

    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=f" {count} .*the limit is {limit}$"):  # noqa: PT012
            if callable(function):
                layer_of(function)
            nk.Recurrent(step, **{"weights": {}, "input_size": ()} | function)
        assert tracemalloc.get_traced_memory()[1] < 5e6
    finally:
        tracemalloc.stop()


def test_a_value_from_another_step_is_refused():
    kept = []
    nk.Recurrent(lambda x, state, w: (kept.append(x) or x, ()), {}, 100)
    with pytest.raises(TypeError, match="left over from another step"):
        layer_of(lambda x, w: kept[0])


def test_the_size_of_a_graph():
    def chain(count, link):
        def step(x, state, w):
            for _ in range(count):
                x = link(x)
            return x, ()

        return nk.Recurrent(step, {}, 300)

    def smoothed(x):
        return x + np.concatenate([x[:, 1:], x[:, :1]], axis=1)

    x = np.ones((1, 300))
    (y, _), pullback = chain(1000, lambda x: x + 1).vjp(x)
    assert (y == 1001).all()
    assert (pullback(x)[0] == 1).all()
    with pytest.raises(ValueError, match="20,001 operations or more, and the limit is 20,000"):
        chain(10**9, np.tanh)
    assert_near(chain(20, smoothed)(x)[0], 2.0**20 * x, 0)


@pytest.mark.parametrize(
    ("name", "expected"),
    [("amp", [1, 1, 1]), ("min_gru", [1, 0, 0]), ("dense", [2, 0, 0]), ("denoiser", [3, 5, 1])],
)
def test_only_what_feeds_back_is_in_the_loop(name, expected, rng):
    step, shapes, sizes = cells(30, 40)[name]
    (direction,) = nk.Recurrent(step, drawn(shapes, rng), 30, sizes)._stack.directions
    phases = program_of(direction.inference, Form()).phases[1:4]
    assert [sum(len(stage.products) for stage in stages) for stages in phases] == expected
