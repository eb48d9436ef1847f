"""An ONNX model as a `Recurrent`: with its state carried, in streams, and with gradients."""

import pickle

import numba
import numpy as np
import pytest

import numbakit as nk
from tests.models.onnx_checks import assert_near, normal, session, written

FILTER = """g (float[1, 16, T] frame, float[1, 16, 2] past, float[1, 1, 24] h, int64 mode)
    => (float[1, 1, 24] y, float[1, 16, 2] later, float[1, 1, 24] next) {
    line = Concat<axis = 2>(past, frame)
    later = Slice(line, back, end, last)
    heard = Conv(line, kernel)
    by_time = Transpose<perm = [2, 0, 1]>(heard)
    all, next = GRU<hidden_size = 24, linear_before_reset = 1>(by_time, W, R, "", "", h)
    is_plain = Cast<to = 9>(mode)
    y = If<then_branch = a () => (float[1, 1, 24] v) {v = Neg(next)},
           else_branch = b () => (float[1, 1, 24] v) {v = Sin(next)}>(is_plain)
}"""
STATE = {"past": "later", "h": "next"}


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    rng, sizes = (
        np.random.default_rng(0),
        {"kernel": (200, 16, 3), "W": (1, 72, 200), "R": (1, 72, 24)},
    )
    stored = {name: normal(rng, *shape, scale=0.1) for name, shape in sizes.items()}
    stored |= {"back": np.array([-2]), "end": np.array([999]), "last": np.array([2])}
    return written(tmp_path_factory.mktemp("filter"), FILTER, **stored)


def layer_of(path, frames):
    return nk.load_model(path).recurrent(
        STATE, like={"frame": np.zeros((1, 16, frames)), "mode": 0}
    )


def expected(path, x):
    """For (T, B, ...), one caller and one frame at a time."""
    run, y = session(path).run, np.empty((*x.shape[:2], 1, 1, 24), np.float32)
    for row in range(x.shape[1]):
        past, h = np.zeros((1, 16, 2), "f4"), np.zeros((1, 1, 24), "f4")
        for t, frame in enumerate(x[:, row]):
            y[t, row], past, h = run(
                None, {"frame": frame, "past": past, "h": h, "mode": np.array(0)}
            )
    return y


@pytest.mark.parametrize("frames", [1, 5])
def test_each_caller_has_the_model_to_itself(frames, path, rng):
    layer, x = layer_of(path, frames), normal(rng, 4, 7, 1, 16, frames)
    y, state = layer(x)
    assert_near(y, [expected(path, x)])
    assert {name: each.shape for name, each in state.items()} == {
        "past": (7, 1, 16, 2),
        "h": (7, 1, 1, 24),
    }
    stream = layer.stream(7)
    np.testing.assert_array_equal([stream.step(each) for each in x], y)
    np.testing.assert_array_equal(layer(x[:, 2])[0], y[:, 2])
    np.testing.assert_array_equal(layer(x, lengths=[2, 4, 0, 1, 4, 3, 2])[0][:3, 5], y[:3, 5])
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(layer))(x)[0], y)


@pytest.mark.parametrize("frames", [1, 5])
def test_its_step_runs_in_numpy(frames, path, rng):
    layer, x = layer_of(path, frames), normal(rng, 1, 3, 1, 16, frames)
    state = {name: np.zeros((3, *shape), "f4") for name, shape in layer.state_sizes.items()}
    assert_near(layer.step(x[0], state, layer.state_dict())[0], expected(path, x))


@pytest.mark.slow
def test_it_streams_in_njit(path, rng):
    @numba.njit
    def last_of(stream, x):
        for frame in x[:-1]:
            stream.step(frame)
        return stream.step(x[-1])

    x = normal(rng, 4, 2, 1, 16, 5)
    assert_near(last_of(layer_of(path, 5).stream(2), x), expected(path, x)[-1:])


@pytest.mark.slow
def test_its_gradients_match_finite_differences(path, rng):
    layer, x, dy = layer_of(path, 1), normal(rng, 3, 2, 1, 16, 1), normal(rng, 3, 2, 1, 1, 24)
    dx, _, grads = layer.vjp(x)[1](dy)
    weights = layer.state_dict()

    def loss(x, weights):
        state, total = {k: np.zeros((2, *shape)) for k, shape in layer.state_sizes.items()}, 0
        for frame, own in zip(x, dy, strict=True):
            y, state = layer.step(frame, state, weights)
            total += (y * own).sum()
        return total

    for key, gradient in {"x": dx, **grads}.items():
        nudge, given = 1e-6 * rng.normal(size=gradient.shape), {"x": x, **weights}
        sides = [
            {
                k: v + sign * nudge * (k == key) if k == key else v.astype(float)
                for k, v in given.items()
            }
            for sign in (1, -1)
        ]
        more, less = (loss(side.pop("x"), side) for side in sides)
        assert (more - less) / 2 == pytest.approx((gradient * nudge).sum(), rel=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(("small", "tolerance"), [("float16", 2e-3), ("int8", 0.05)])
def test_it_quantises_kernels_too(small, tolerance, path, rng):
    layer, x = layer_of(path, 5), normal(rng, 4, 2, 1, 16, 5)
    rounded = layer.quantize(small)
    for key in ("kernel", "W"):
        assert not np.array_equal(rounded.state_dict()[key], layer.state_dict()[key])
    assert_near(rounded(x)[0], [expected(path, x)], tolerance)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(rounded))(x)[0], rounded(x)[0])


def test_a_loop_inside_has_no_gradient(path):
    with pytest.raises(TypeError, match="loop inside has no gradient"):
        layer_of(path, 5).vjp(np.zeros((1, 1, 16, 5)))


@pytest.mark.parametrize(
    ("state", "like", "error", "message"),
    [
        (None, {}, TypeError, "state must be a dict"),
        ({"c": "next"}, {}, ValueError, "state names 'c', but the inputs are"),
        ({"h": "hn"}, {}, ValueError, "state names 'hn', but the outputs are"),
        (STATE, {}, ValueError, "frame has the open shape .* `like` must give"),
        (STATE, {"frame": np.zeros((1, 16, 1))}, ValueError, "mode decides a shape or a branch"),
        ({"h": "later"}, {"frame": np.zeros((1, 16, 1)), "mode": 0}, ValueError, "state of shapes"),
    ],
)
def test_bad_arguments_are_named(state, like, error, message, path):
    with pytest.raises(error, match=message):
        nk.load_model(path).recurrent(state, like)
