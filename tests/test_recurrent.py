"""`nk.Recurrent`: published kinds of cell against JAX, and all that it has of a layer."""

import copy
import pickle

import numpy as np
import pytest

import numbakit as nk
from tests.arrays import assert_fresh, assert_near, assert_same, peak_bytes
from tests.cells import cells, drawn, flat, looped, trained
from tests.conftest import peer, slow

pytestmark = [pytest.mark.usefixtures("device"), pytest.mark.not_on_sycl]

names = pytest.mark.parametrize("name", list(cells(1, 1)))
engines = pytest.mark.parametrize("engine", ["auto", "blas"])
# (T, B, I, H): matrices too small for products; and packed products, shared by units and by rows.
SIZES = [(5, 2, 3, 4), (7, 3, 21, 150), (9, 70, 30, 67)]
INLINE = 5, 2, 3, 9  # its products are part of one function for the whole loop


def problem(name, sizes, **options):
    (steps, batch, inputs, hidden), rng = sizes, np.random.default_rng(sizes)
    step, shapes, widths = cells(inputs, hidden)[name]
    weights, x = drawn(shapes, rng), rng.standard_normal((steps, batch, inputs))
    state, d_state = (tuple(rng.standard_normal((batch, n)) for n in widths) for _ in range(2))
    dy = rng.standard_normal(looped(step, weights, x, state)[0].shape)
    return nk.Recurrent(step, weights, inputs, widths, **options), weights, (x, state, dy, d_state)


def by_jax(name, sizes, weights, x, state, dy, d_state):
    jax = peer("jax")
    step = cells(*sizes[2:], jax.numpy, jax.nn.sigmoid)[name].step

    def run(x, state, w):
        return jax.lax.scan(lambda state, x_t: step(x_t, state, w)[::-1], state, x)[::-1]

    with jax.enable_x64():
        (y, last), pullback = jax.vjp(run, x, state, weights)
        dx, d_first, grads = pullback((dy, d_state))
        results = [y, *last, dx, *d_first, *map(flat(grads).get, flat(weights))]
        return [np.asarray(each) for each in results]


@names
@pytest.mark.parametrize("sizes", [INLINE, *slow(SIZES[1:])], ids=str)
def test_outputs_and_gradients_match_jax(name, sizes):
    _, weights, arguments = problem(name, sizes)
    expected = by_jax(name, sizes, weights, *arguments)
    for dtype, engine, tolerance in (
        ("f8", "auto", 1e-12),
        ("f8", "blas", 1e-12),
        ("f4", "auto", 1e-5),
    ):
        results = trained(problem(name, sizes, dtype=dtype, engine=engine)[0], *arguments)
        for ours, theirs in zip(results, expected, strict=True):
            assert ours.dtype == dtype
            assert_near(ours, theirs, tolerance)


@names
@pytest.mark.parametrize("sizes", [*slow(SIZES[1:2]), *SIZES[2:], (40, 1, 100, 300)], ids=str)
@pytest.mark.host_only
def test_bits_do_not_depend_on_threads_or_streaming(name, sizes, on_each_thread_count):
    layer, _, (x, state, *seeds) = problem(name, sizes)
    for one, many in zip(
        *on_each_thread_count(lambda: trained(layer, x, state, *seeds)), strict=True
    ):
        assert_same(one, many)
    stream, (y, last) = layer.stream(sizes[1], state), layer(x, state)
    assert_same(np.array([*map(stream.step, x[:2]), *stream(x[2:-1]), stream.step(x[-1])]), y)
    assert_same(np.array(stream.state), np.array(last))
    assert_same(layer(x[:, 0], tuple(part[0] for part in state))[0], y[:, 0])


@engines
@pytest.mark.parametrize("name", ["amp", "dense"])
def test_layouts_and_lengths(name, engine):
    options = {"batch_first": True, "reverse": True, "dtype": "f8", "engine": engine}
    layer, weights, (x, state, *_) = problem(name, SIZES[0], **options)
    y, last = layer(x.swapaxes(0, 1), state, lengths=[2, 4])
    expected = looped(cells(3, 4)[name].step, weights, x, state, [2, 4], reverse=True)
    assert type(last) is tuple
    for ours, theirs in zip((y.swapaxes(0, 1), *last), expected, strict=True):
        assert_near(ours, theirs, 1e-12)
    assert layer(x.swapaxes(0, 1)[:, :0])[0].shape == (2, 0, y.shape[2])


def amp(x, state, w):
    h, state = INNER.step(x, state, w["lstm"])
    return h @ w["head"] + x, state


INNER = nk.LSTM(1, 6, 2, proj_size=3, peepholes=True, cell_clip=0.3, dtype="f8", rng=0)


@pytest.mark.parametrize("kind", [nk.RNN, nk.GRU, nk.LSTM])
def test_a_layer_offers_its_step(kind, rng):
    layer, x = kind(3, 4, 2, dtype="f8", rng=0), rng.standard_normal((5, 2, 3))
    y, last = layer(x)
    last = np.array(last).reshape(-1, 2, 2, 4).swapaxes(0, 1).reshape(-1, 2, 4)
    assert layer.state_sizes == (4,) * len(last)
    zeros, weights = tuple(0 * last), layer.state_dict()
    model = nk.Recurrent(layer.step, weights, 3, layer.state_sizes, dtype="f8")
    outer = nk.Recurrent(model.step, model.state_dict(), 3, model.state_sizes, dtype="f8")
    for ours, *state in (looped(layer.step, weights, x, zeros), (outer(x)[0], *outer(x)[1])):
        assert_near(ours, y, 1e-12)
        assert_near(np.array(state), last, 1e-12)


@pytest.mark.host_only
def test_a_step_that_cannot_be_offered():
    for option in ("bidirectional", "reverse"):
        with pytest.raises(ValueError, match=f"{option}=True cannot take one step"):
            nk.GRU(3, 4, **{option: True}).step(None, (), {})
    with pytest.raises(TypeError, match=r"sizes \(3, 6, 3, 6\)"):
        INNER.step(np.ones((1, 1)), (), {})
    with pytest.raises(ValueError, match=r"weights lacks \['weight_ih_l0'"):
        INNER.step(np.ones((1, 1)), [None] * 4, {})


@pytest.mark.host_only
def test_weights_pickles_and_saving(rng, tmp_path):
    weights, x = (
        {"lstm": INNER.state_dict(), "head": np.ones((3, 1))},
        rng.standard_normal((4, 2, 1)),
    )
    layer = nk.Recurrent(amp, weights, 1, INNER.state_sizes, dtype="f8")
    assert repr(layer) == "Recurrent(amp, ..., 1, state_sizes=(3, 6, 3, 6), dtype='float64')"
    assert list(layer.state_dict()) == list(flat(weights))
    expected = INNER(x)[0].sum(axis=2, keepdims=True) + x
    weights["head"] *= 0
    for twin in (layer, layer.to("cpu"), copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        assert_near(twin(x)[0], expected, 1e-12)
    for given in (weights, flat(weights)):
        (twin := copy.copy(layer)).load_state_dict(given)
        assert_same(twin(x)[0], x)
    with pytest.raises(ValueError, match=r"head must have shape \(3, 1\), not \(1, 3\)"):
        layer.load_state_dict(weights | {"head": np.ones((1, 3))})
    with pytest.raises(TypeError, match=r"keep its state_dict\(\) beside the code"):
        layer.save(tmp_path / "model.safetensors")
    assert not list(tmp_path.iterdir())


def test_constants_are_fixed_and_unused_weights_get_zeros():
    scale, calls = np.array([1.0, 2.0]), []

    def step(x, state, w):
        calls.append((x.shape[1], x.ndim, x.dtype, w["a"].shape))
        return x * scale + w["a"] + w["b"], ()

    weights, x = dict.fromkeys(["a", "b", "unused"], np.zeros(2)), np.ones((3, 2))
    first = nk.Recurrent(step, weights, 2)
    scale *= 3
    second = nk.Recurrent(step, weights, 2)
    assert set(calls) == {(2, 2, np.dtype("f4"), (2,))}
    calls.clear()
    first.load_state_dict(weights)
    assert [layer(x)[0][0].tolist() for layer in (first, second)] == [[1, 2], [3, 6]]
    a, b, unused = first.vjp(x)[1](x)[2].values()
    assert [a.tolist(), b.tolist(), unused.tolist()] == [[3, 3], [3, 3], [0, 0]]
    assert_fresh(a, b, unused)
    assert copy.deepcopy(first)(x)[0][0].tolist() == [1, 2]
    assert not calls


def test_a_gradient_of_zeros_is_the_callers_to_change():
    weights, x = {"a": np.ones(2), "unused": np.ones(2)}, np.ones((3, 2))
    layer = nk.Recurrent(lambda x, state, w: (x * np.maximum(w["a"], 0), ()), weights, 2)
    for _ in range(2):
        grads = layer.vjp(x)[1](x)[2]
        assert [grad.tolist() for grad in grads.values()] == [[3, 3], [0, 0]]
        grads["unused"] += 5


def test_corners_have_pytorchs_gradients(torch):
    def step(x, xp):
        kinks = xp.maximum(x, 0 * x + 1), xp.minimum(x, -x), xp.clip(x, 0, 1), abs(x)
        return sum(kink * 10**n for n, kink in enumerate(kinks)) + xp.amax(x, axis=1, keepdims=True)

    x = np.array([[0.0, 1, 1, -2]])
    pullback = nk.Recurrent(lambda x, state, w: (step(x, np), ()), {}, 4, dtype="f8").vjp(x)[1]
    tensor = torch.tensor(x, requires_grad=True)
    step(tensor, torch).sum().backward()
    assert_same(pullback(np.ones_like(x))[0], tensor.grad.numpy())


@engines
@pytest.mark.parametrize("name", ["denoiser", "min_gru", "dense"])
@pytest.mark.host_only
def test_inference_memory_does_not_grow_with_steps(name, engine):
    layer, _, (_, _, dy, _) = problem(name, SIZES[2], engine=engine)

    def beyond_output(steps):
        x = np.ones((steps, 16, 30), "f4")
        return peak_bytes(lambda: layer(x)) - steps * 16 * dy.shape[2] * 4

    assert beyond_output(3000) < beyond_output(600) + 4096


def test_a_stream_writes_to_out():
    layer, _, (x, state, *_) = problem("amp", SIZES[0])
    stream, expected = layer.stream(2, state), layer(x, state)[0]
    y = x.astype("f4")
    assert stream(y[:4], out=(first := y[:4])) is first
    with pytest.raises(
        ValueError, match=r"out has shape \(3,\), but the result has shape \(2, 3\)"
    ):
        stream.step(y[4], out=y[4, 0])
    with pytest.raises(TypeError, match="out has dtype float64"):
        stream(y[4:], out=x[4:])
    stream.step(y[4], out=y[4])
    assert_near(y, expected, 1e-6)


@pytest.mark.parametrize(
    ("state", "error", "message"),
    [
        (np.ones((2, 4)), TypeError, "state must be a tuple of 2 or None, not \\w*[aA]rray"),
        ((None, np.ones((1, 2, 4))), ValueError, r"state\[1\] must have shape \(2, 4\)"),
    ],
)
def test_bad_states(state, error, message):
    layer, _, (x, *_) = problem("amp", SIZES[0])
    with pytest.raises(error, match=message):
        layer(x, state)
