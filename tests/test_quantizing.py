"""`layer.quantize`, against float64 layers with the rounded weights."""

import copy
import gc
import pickle
import tracemalloc

import numba
import numpy as np
import pytest

import numbakit as nk
from tests.arrays import assert_near, assert_same
from tests.cells import cells, drawn
from tests.test_options import parts

weight_dtypes = pytest.mark.parametrize("weight_dtype", ["int8", "float16"])


def model(name, inputs=40, hidden=100, **options):
    step, shapes, sizes = cells(inputs, hidden)[name]
    return nk.Recurrent(step, drawn(shapes, np.random.default_rng(0)), inputs, sizes, **options)


LAYERS = {
    "lstm": lambda: nk.LSTM(40, 70, 2, proj_size=37, peepholes=True, cell_clip=1, rng=0),
    "gru": lambda: nk.GRU(40, 301, reset_after=False, batch_first=True, engine="blas", rng=0),
    "rnn": lambda: nk.RNN(40, 130, 2, bidirectional=True, dtype="f8", rng=0),
    "small": lambda: nk.GRU(40, 8, rng=0),
    "amp": lambda: model("amp"),
    "denoiser": lambda: model("denoiser", dtype="f8"),
}
layers = pytest.mark.parametrize("name", LAYERS)


def dense(matrix):
    return nk.Recurrent(lambda x, state, w: (x @ w["m"], ()), {"m": matrix}, len(matrix))


def with_weights_of(small, layer):
    layer = copy.copy(layer)
    layer.load_state_dict(small.state_dict())
    return layer


@layers
@weight_dtypes
def test_results_are_those_of_the_rounded_weights(name, weight_dtype, rng, on_each_thread_count):
    layer, x, lengths = LAYERS[name](), rng.standard_normal((9, 9, 40)), rng.integers(10, size=9)
    small = layer.quantize(weight_dtype)
    assert (small.weight_dtype, small.dtype, type(small)) == (weight_dtype, "f4", type(layer))
    (y, last), (again, _) = on_each_thread_count(lambda: small(x, lengths=lengths))
    expected, expected_last = with_weights_of(small, layer)(x, lengths=lengths)
    assert_same(y, again)
    for ours, theirs in zip((y, *parts(last)), (expected, *parts(expected_last)), strict=True):
        assert ours.dtype == "f4"
        assert_near(ours, theirs, 0.02 if weight_dtype == "int8" else 1e-5)


@layers
def test_the_rounded_weights(name):
    layer = LAYERS[name]()
    halves, rounded = (layer.quantize(each).state_dict() for each in ("float16", "int8"))
    for key, weight in layer.state_dict().items():
        weight = weight.astype("f4")
        is_matrix = weight.ndim == 2 and "weight_ch" not in key
        assert_same(halves[key], weight.astype("f2").astype("f4") if is_matrix else weight)
        if not is_matrix:
            assert_same(rounded[key], weight)
            continue
        axis = 1 if "weight" in key or key == "both" else 0
        steps = np.abs(weight).max(axis, keepdims=True) / 127
        assert np.abs((rounded[key] - weight) / steps).max() < 0.51
        assert np.abs(rounded[key] / steps - np.rint(rounded[key] / steps)).max() < 0.01


@pytest.mark.parametrize(("depth", "columns"), [(16, 500), (67, 131), (1030, 33), (5000, 64)])
def test_integer_sums_are_exact(depth, columns, rng):
    """test_targets.py runs this on each form of the dot product."""
    matrix, x = rng.integers(-127, 128, (depth, columns)), rng.integers(-63, 64, (7, depth))
    matrix[:, :2], x[:2] = [127, -127], [[63], [-63]]  # the largest pairs of products
    matrix[0], x[:, :2] = 127, [126, 0]  # so that all steps are 1
    small = dense(matrix).quantize("int8")
    for rows in range(1, 8):
        assert_same(small(x[:rows])[0], (x[:rows] @ matrix).astype("f4"))


def test_every_half_is_widened_exactly():
    halves = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    matrix = halves[np.isfinite(halves)].reshape(64, -1).astype("f4")
    assert (dense(matrix).quantize("float16")(np.eye(64))[0] == matrix).all()


def test_the_operand_is_rounded_row_by_row(rng):
    small, x = (
        dense(rng.standard_normal((200, 100))).quantize("int8"),
        rng.standard_normal((5, 200)),
    )
    x *= [[1e-20], [1e-3], [1], [1e3], [1e20]]
    steps = np.abs(x).reshape(5, -1, 2).sum(axis=2).max(axis=1, keepdims=True) / 126
    expected = np.rint(x / steps) @ small.state_dict()["m"]
    assert_near(small(x)[0] / steps, expected, 1e-6)


@weight_dtypes
@pytest.mark.parametrize("name", ["lstm", "amp"])
def test_streams_and_rows_give_the_same_bits(name, weight_dtype, rng):
    small, x = LAYERS[name]().quantize(weight_dtype), rng.standard_normal((6, 70, 40), np.float32)
    x[2, 3], x[:, 4], x[1, 5, 0] = np.nan, 0, 1e6
    y, stream = small(x)[0], small.stream(70)
    assert_same(np.array([*map(stream.step, x[:2]), *stream(x[2:])]), y)
    assert_same(small(x[:, 4:6])[0], y[:, 4:6])
    assert np.isnan(y[2:, 3]).all()
    assert np.isfinite(np.delete(y, 3, axis=1)).all()


@pytest.mark.slow
@weight_dtypes
def test_a_stream_inside_njit(weight_dtype, rng):
    small, x = LAYERS["lstm"]().quantize(weight_dtype), rng.standard_normal((4, 40), np.float32)
    chunk, last = numba.njit(lambda stream, x: (stream(x[:3]), stream.step(x[3])))(
        small.stream(), x
    )
    assert_same(np.array([*chunk, last]), small(x)[0])


@pytest.mark.parametrize("case", ["compensated", "ignored", "plain", "zeros"])
def test_features_of_very_different_scales(case, rng):
    matrix, x = rng.standard_normal((64, 1200)), rng.standard_normal((9, 64))
    scales = 10 ** rng.uniform(-3, 3, 64)
    if case == "compensated":
        matrix, x = matrix / scales[:, None], x * scales
    elif case == "ignored":  # as a timestamp might be
        matrix[0], x[::2, 0] = 0, 1e9
    elif case == "plain":
        x *= scales
    else:
        matrix[:, 5], matrix[7], x[3] = 0, 0, 0
    for ours, exact in zip(dense(matrix).quantize("int8")(x)[0], x @ matrix, strict=True):
        assert np.linalg.norm(ours - exact) <= 0.025 * np.linalg.norm(exact)


@weight_dtypes
def test_matrices_that_are_made_or_shared(weight_dtype, rng):
    def step(x, state, w):
        stacked = np.concatenate([x, x], axis=1) @ np.concatenate([w["a"], 5 * w["b"]])
        return np.tanh(stacked + x @ np.concatenate([w["a"][:40], w["b"][40:]])) @ w["a"].T, ()

    weights, x = drawn({"a": (90, 100), "b": (90, 100)}, rng), rng.standard_normal((5, 90))
    layer = nk.Recurrent(step, weights, 90)
    small = layer.quantize(weight_dtype)
    assert_near(small(x)[0], with_weights_of(small, layer)(x)[0], 0.02)


@pytest.mark.parametrize(("weight_dtype", "share"), [("int8", 0.27), ("float16", 0.52)])
@pytest.mark.slow
def test_no_float32_copy_is_kept(weight_dtype, share):
    def held(make):
        make().stream().step(np.ones(256))  # all that is cached for good
        tracemalloc.start()
        layer = make()
        layer(np.ones((2, 256)))
        layer.stream().step(np.ones(256))
        gc.collect()
        size = tracemalloc.get_traced_memory()[0]
        tracemalloc.stop()
        return size

    small = held(lambda: nk.LSTM(256, 512).quantize(weight_dtype))
    assert small < share * held(lambda: nk.LSTM(256, 512))


def head(x, state, w):
    return x @ w["inner"]["m"], ()


@weight_dtypes
def test_copies_keep_the_bits(weight_dtype, rng):
    x, own = rng.standard_normal((3, 90)), {"inner": {"m": rng.standard_normal((90, 100))}}
    for layer in (nk.GRU(90, 70, rng=0), nk.Recurrent(head, own, 90)):
        small = layer.quantize(weight_dtype)
        assert repr(small) == f"{layer!r}.quantize('{weight_dtype}')"
        assert len(pickle.dumps(small)) < 0.55 * len(pickle.dumps(layer))
        (loaded := copy.copy(small)).load_state_dict(layer.state_dict())
        twins = pickle.loads(pickle.dumps(small)), small.quantize(weight_dtype), small.to("cpu")
        for twin in (loaded, *twins):
            assert twin.weight_dtype == weight_dtype
            assert_same(twin(x)[0], small(x)[0])
        assert layer.weight_dtype == "float32"


@pytest.mark.parametrize(
    ("weight_dtype", "key", "value", "message"),
    [
        ("int8", "weight_hh_l1", np.nan, "weight_hh_l1 holds nan"),
        ("float16", "bias_ih_l0", -np.inf, "bias_ih_l0 holds -inf"),
        ("int8", "weight_ih_l0", 1e300, "weight_ih_l0 holds inf"),
        ("float16", "weight_ih_l1", 7e4, "weight_ih_l1 holds 70000, which is too large"),
        ("int4", "bias_ih_l0", 0, "weight_dtype must be 'int8' or 'float16', not 'int4'"),
        (None, "bias_ih_l0", 0, "weight_dtype must be"),
    ],
)
def test_refusals(weight_dtype, key, value, message):
    weights = nk.GRU(3, 4, 2, dtype="f8").state_dict()
    weights[key].flat[1] = value
    with pytest.raises(ValueError, match=message):
        nk.GRU.from_state_dict(weights).quantize(weight_dtype)


def test_no_gradients():
    with pytest.raises(TypeError, match="int8 weights has no vjp"):
        nk.GRU(3, 4).quantize("int8").vjp(np.ones((2, 3)))
