"""The LSTM's numbers: against NumPy, finite differences, PyTorch and the other engine."""

import numpy as np
import pytest

import numbakit as nk
from tests import reference_rnn
from tests.arrays import LAYOUTS, assert_fresh, assert_near, assert_same, laid_out, peak_bytes

pytestmark = [pytest.mark.usefixtures("device"), pytest.mark.not_on_sycl]

TOLERANCE = {"float32": 1e-5, "float64": 1e-12}
engines = pytest.mark.parametrize("engine", ["auto", "blas"])
dtypes = pytest.mark.parametrize("dtype", list(TOLERANCE))

# (T, B, I, H): every tile height, partial vectors and panels, deep products, and each way in
# which threads share the work.
SHAPES = [
    *((3, batch, 5, 2 * batch + 11) for batch in range(1, 8)),
    (1, 1, 1, 1),
    (70, 1, 33, 64),
    (40, 1, 300, 301),
    (9, 3, 17, 270),
    (30, 13, 57, 91),
    (5, 150, 24, 50),
    (4, 37, 530, 190),
]
shapes = pytest.mark.parametrize("shape", SHAPES, ids=str)


def problem(shape, dtype="float64"):
    """Weights, x, the state, dy and the final state's gradient."""
    (steps, batch, inputs, hidden), rng = shape, np.random.default_rng(shape)
    weights = nk.LSTM(inputs, hidden, dtype=dtype, rng=rng).state_dict()
    x, dy = (rng.standard_normal((steps, batch, n), dtype) for n in (inputs, hidden))
    h, c, dh, dc = rng.standard_normal((4, 1, batch, hidden), dtype)
    return weights, x, (h, c), dy, (dh, dc)


def train(weights, x, state, dy, d_state, **options):
    """Every output and gradient."""
    (y, last), pullback = nk.LSTM.from_state_dict(weights, **options).vjp(x, state)
    dx, d_first, grads = pullback(dy, d_state)
    assert list(grads) == list(weights)
    return [y, *last, dx, *d_first, *grads.values()]


@shapes
@dtypes
@engines
def test_outputs_match_numpy(shape, dtype, engine):
    weights, x, state, _, _ = problem(shape, dtype)
    y, last = nk.LSTM.from_state_dict(weights, engine=engine)(x, state)
    for ours, expected in zip((y, *last), reference_rnn.run(weights, x, state), strict=True):
        assert ours.dtype == dtype
        assert_near(ours, expected, TOLERANCE[dtype])
        assert_fresh(ours, x, *state)


@engines
def test_gradients_match_finite_differences(engine):
    weights, x, state, dy, d_state = arguments = problem((4, 2, 3, 5))

    def loss():
        outputs = reference_rnn.run(weights, x, state)
        return sum(map(np.vdot, outputs, (dy, *d_state)))

    gradients = train(*arguments, engine=engine)[3:]
    for ours, array in zip(gradients, (x, *state, *weights.values()), strict=True):
        assert_near(ours, reference_rnn.gradient(loss, array), 1e-8)


@shapes
@dtypes
def test_the_engines_agree(shape, dtype):
    arguments = problem(shape, dtype)
    expected = train(*arguments, engine="blas", dtype="float64")
    for engine in ("auto", "blas"):
        for ours, theirs in zip(train(*arguments, engine=engine), expected, strict=True):
            assert ours.dtype == dtype
            assert_near(ours, theirs, TOLERANCE[dtype])


@pytest.mark.parametrize("shape", [*SHAPES[-6:], (300, 64, 16, 32)], ids=str)
@dtypes
@pytest.mark.large
def test_matches_pytorch(torch, shape, dtype):
    weights, x, state, dy, d_state = arguments = problem(shape, dtype)
    layer = torch.nn.LSTM(*shape[2:]).double()
    layer.load_state_dict({key: torch.tensor(value) for key, value in weights.items()})
    inputs = [torch.tensor(a, dtype=torch.float64, requires_grad=True) for a in (x, *state)]
    y, last = layer(inputs[0], inputs[1:])
    seeds = [torch.tensor(a, dtype=torch.float64) for a in (dy, *d_state)]
    gradients = torch.autograd.grad([y, *last], [*inputs, *layer.parameters()], seeds)
    for ours, theirs in zip(train(*arguments), [y, *last, *gradients], strict=True):
        assert_near(ours, theirs.detach().numpy(), TOLERANCE[dtype])


@shapes
@pytest.mark.host_only
def test_bits_do_not_depend_on_threads(shape, on_each_thread_count):
    arguments = problem(shape, "float32")
    results = on_each_thread_count(lambda: train(*arguments), may_be_shared=max(shape) > 1)
    for one, many in zip(*results, strict=True):
        assert one.tobytes() == many.tobytes()


@engines
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", ["f4", ">f4", "f8"])
def test_any_layout_and_dtype_of_input(engine, layout, dtype):
    weights, x, state, dy, d_state = arguments = problem((9, 5, 7, 6), "float32")
    x, dy, *states = (laid_out(a.astype(dtype), layout) for a in (x, dy, *state, *d_state))
    expected = train(*arguments, engine=engine)
    given = train(weights, x, states[:2], dy, states[2:], engine=engine)
    for ours, theirs in zip(given, expected, strict=True):
        assert_same(ours, theirs)
    assert_same(nk.LSTM.from_state_dict(weights, engine=engine)(x, state)[0], expected[0])


def test_inputs_whose_rows_are_spread_out(rng):
    layer, wide = nk.LSTM(7, 40, rng=0), rng.standard_normal((50, 50, 9), np.float32)[..., :7]
    repeated = np.broadcast_to(wide[0, 0], wide.shape)
    for x in (wide, wide[::-1, :3], wide[:, ::-2], wide.swapaxes(0, 1)[:, :4], repeated):
        assert_same(layer(x)[0], layer(x.copy())[0])


@engines
@dtypes
def test_saturated_gates_do_not_overflow(engine, dtype):
    zeros = nk.LSTM(1, 3, dtype=dtype).state_dict()
    weights = {key: np.full_like(w, 100 * ("bias" in key)) for key, w in zeros.items()}
    y, h, c, *gradients = train(weights, np.zeros((200, 1, 1)), None, None, None, engine=engine)
    assert (c == 200).all()
    assert (h == 1).all()
    assert (y[-1] == 1).all()
    assert not any(gradient.any() for gradient in gradients)


@engines
def test_nan_stays_in_its_row(engine):
    weights, x, state, dy, d_state = problem((6, 9, 4, 21), "float32")
    clean = train(weights, x, state, dy, d_state, engine=engine)
    x[2, 3, 0] = np.nan
    results = train(weights, x, state, dy, d_state, engine=engine)
    assert np.isnan(results[0][2:, 3]).all()
    for ours, theirs in zip(results[:6], clean, strict=False):
        assert_same(np.delete(ours, 3, axis=1), np.delete(theirs, 3, axis=1))


@engines
@pytest.mark.parametrize("shape", [(0, 2, 3, 4), (2, 0, 3, 4)], ids=str)
def test_empty_input_keeps_the_state(engine, shape):
    _, x, state, dy, d_state = arguments = problem(shape)
    y, h, c, dx, dh, dc, *grads = train(*arguments, engine=engine)
    for ours, expected in zip((y, h, c, dx, dh, dc), (dy, *state, x, *d_state), strict=True):
        assert_same(ours, expected)
    assert not any(grad.any() for grad in grads)


@engines
@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.host_only
def test_inference_memory_does_not_grow_with_steps(engine, dtype):
    layer = nk.LSTM(64, 8, engine=engine)

    def beyond_output(steps):
        x = np.ones((steps, 16, 64), dtype)
        return peak_bytes(lambda: layer(x)) - steps * 16 * 8 * 4

    assert beyond_output(3000) < beyond_output(600) + 4096
