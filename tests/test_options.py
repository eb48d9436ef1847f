"""The built-in cells with seeded combinations of every option, on both engines."""

from typing import NamedTuple

import numpy as np
import pytest

import numbakit as nk
from tests import reference_rnn
from tests.arrays import assert_fresh, assert_near, assert_same, peak_bytes
from tests.conftest import slow

pytestmark = [pytest.mark.usefixtures("device"), pytest.mark.not_on_sycl]

engines = pytest.mark.parametrize("engine", ["auto", "blas"])
# (T, B, I, H). The larger ones are shared out by rows, by units, and in several groups of rows.
SIZES = [
    (5, 3, 4, 6),
    (7, 5, 3, 37),
    (23, 11, 20, 70),
    (12, 3, 9, 270),
    (6, 150, 5, 20),
    (1, 2, 1, 2),
]
WITH_ACTIVATIONS = 100  # and later seeds, among them the RNN's
FORMS = [
    (nk.LSTM, {}),
    (nk.LSTM, {"proj_size": 3, "peepholes": True, "cell_clip": 0.5}),
    (nk.GRU, {}),
    (nk.GRU, {"reset_after": False}),
]
forms = pytest.mark.parametrize(("kind", "form"), FORMS, ids=["lstm", "full lstm", "gru", "before"])


class Problem(NamedTuple):
    """Arrays are time-major, and states are tuples."""

    kind: type
    options: dict
    weights: dict
    x: np.ndarray
    state: tuple
    lengths: np.ndarray | None
    dy: np.ndarray
    d_state: tuple

    def layer(self, **changes):
        return self.kind.from_state_dict(self.weights, **self.options | changes)

    def turned(self, array):
        return array.swapaxes(0, 1) if self.options["batch_first"] else array

    def train(self, rng=None, **changes):
        """y, the last state, then the gradients of x, the first state and the weights."""
        layer, x = self.layer(**changes), self.turned(self.x)
        (y, last), pullback = layer.vjp(x, given(self.state), lengths=self.lengths, rng=rng)
        dx, d_first, grads = pullback(self.turned(self.dy), given(self.d_state))
        assert list(grads) == list(self.weights)
        for result in (y, dx, *parts(last), *parts(d_first), *grads.values()):
            assert_fresh(result, x, self.dy, *self.state, *self.d_state)
            assert result.dtype == layer.dtype
        return [self.turned(y), *parts(last), self.turned(dx), *parts(d_first), *grads.values()]

    def inputs(self):
        return [self.x, *self.state, *self.weights.values()]

    def loss(self, outputs):
        return sum(map(np.vdot, outputs, (self.dy, *self.d_state)))


def given(state):
    return state if len(state) == 2 else state[0]


def parts(state):
    return state if isinstance(state, tuple) else (state,)


def draw(seed, like_torch=False):
    rng = np.random.default_rng(seed)
    steps, batch, inputs, hidden = SIZES[seed // 2 % len(SIZES)]
    kind, flags = (nk.LSTM, nk.GRU)[seed % 2], iter(rng.random(9) < 0.5)
    options = {name: next(flags) for name in ("bias", "batch_first", "bidirectional")}
    options["num_layers"] = int(rng.choice([1, 1, 2, 3]))
    if kind is nk.LSTM:
        options["proj_size"] = int(next(flags) * rng.integers(1, hidden))
    if not like_torch:
        options["reverse"] = next(flags) and not options["bidirectional"]
        lstm_only = {"peepholes": next(flags), "cell_clip": 0.4 if next(flags) else None}
        options |= lstm_only if kind is nk.LSTM else {"reset_after": next(flags)}
    if seed >= WITH_ACTIVATIONS:
        names = list(reference_rnn.ACTIVATIONS)
        options |= {"activation": names[seed % 7], "gate_activation": names[(seed + 3) % 7]}
        if like_torch or seed % 3 == 2:
            kind, shared = nk.RNN, ("bias", "batch_first", "bidirectional", "num_layers", "reverse")
            options = {name: options[name] for name in options if name in shared}
            options["activation"] = ("tanh", "relu")[seed % 2] if like_torch else names[seed % 7]
        steps, batch = min(steps, 3), min(batch, 5)  # unbounded gates would soon overflow
    lengths = rng.integers(int(like_torch), steps + 1, batch) if next(flags) else None
    layer = kind(inputs, hidden, **options, dtype="f8", rng=rng)
    x = rng.standard_normal((steps, batch, inputs))
    y, last = layer(x.swapaxes(0, 1) if options["batch_first"] else x)
    state, d_state = (tuple(rng.standard_normal(p.shape) for p in parts(last)) for _ in range(2))
    dy = rng.standard_normal((steps, batch, y.shape[2]))
    return Problem(kind, options, layer.state_dict(), x, state, lengths, dy, d_state)


@pytest.mark.parametrize(
    "seed", [*range(6), *range(100, 103), *slow(range(6, 72)), *slow(range(103, 121))]
)
def test_against_numpy_and_finite_differences(seed):
    problem, rng = draw(seed), np.random.default_rng(seed)

    def reference():
        return reference_rnn.run(
            problem.weights, problem.x, problem.state, problem.lengths, **problem.options
        )

    expected, results = reference(), problem.train()
    for engine in ("auto", "blas"):
        x, state = problem.turned(problem.x), given(problem.state)
        y, last = problem.layer(engine=engine)(x, state, lengths=problem.lengths)
        for ours, theirs in zip((problem.turned(y), *parts(last)), expected, strict=True):
            assert_near(ours, theirs, 1e-12)
    for ours, theirs in zip(results, expected, strict=False):
        assert_near(ours, theirs, 1e-12)
    for ours, theirs in zip(results, problem.train(engine="blas"), strict=True):
        assert_near(ours, theirs, 1e-12)
    for ours, array in zip(results[len(expected) :], problem.inputs(), strict=True):
        direction = rng.standard_normal(array.shape)
        direction /= np.linalg.norm(direction)
        # A short step, so that it crosses no corner of the clip.
        measured = reference_rnn.slope(lambda: problem.loss(reference()), array, direction, 1e-6)
        assert np.vdot(ours, direction) == pytest.approx(measured, rel=1e-6, abs=1e-7)


@pytest.mark.parametrize("seed", [*range(7), 100, 101, *slow(range(7, 48)), *slow(range(102, 108))])
def test_against_pytorch(torch, seed):
    problem = draw(seed, like_torch=True)
    options = {
        name: value.item() if isinstance(value, np.generic) else value
        for name, value in problem.options.items()
    }
    if "activation" in options:
        options["nonlinearity"] = options.pop("activation")
    module = getattr(torch.nn, problem.kind.__name__)
    module = module(
        problem.x.shape[2], problem.state[-1].shape[2], **options | {"batch_first": False}
    )
    assert list(module.state_dict()) == list(problem.weights)
    module.double().load_state_dict({key: torch.tensor(w) for key, w in problem.weights.items()})
    x, *state = inputs = [torch.tensor(a, requires_grad=True) for a in (problem.x, *problem.state)]
    if problem.lengths is None:
        y, last = module(x, given(tuple(state)))
    else:
        packed = torch.nn.utils.rnn.pack_padded_sequence(x, problem.lengths, enforce_sorted=False)
        y, last = module(packed, given(tuple(state)))
        y = torch.nn.utils.rnn.pad_packed_sequence(y, total_length=len(x))[0]
    outputs, seeds = [y, *parts(last)], [torch.tensor(a) for a in (problem.dy, *problem.d_state)]
    expected = [*outputs, *torch.autograd.grad(outputs, [*inputs, *module.parameters()], seeds)]
    for dtype, tolerance in (("f8", 1e-12), ("f4", 1e-5)):
        for engine in ("auto", "blas"):
            for ours, theirs in zip(
                problem.train(dtype=dtype, engine=engine), expected, strict=True
            ):
                assert_near(ours, theirs.detach().numpy(), tolerance)


@pytest.mark.parametrize("seed", [*range(12), *slow(range(12, 36))])
@pytest.mark.host_only
def test_bits_do_not_depend_on_threads(seed, on_each_thread_count):
    problem = draw(seed)
    for one, many in zip(*on_each_thread_count(lambda: problem.train(dtype="f4")), strict=True):
        assert one.tobytes() == many.tobytes()


@engines
@pytest.mark.parametrize("seed", range(4))
def test_padding_is_never_read(engine, seed):
    problem = draw(seed)
    lengths = np.resize([3, 1, 0], problem.x.shape[1])
    problem = problem._replace(lengths=lengths)
    expected = problem.train(engine=engine)
    is_padding = np.arange(len(problem.x))[:, None] >= lengths
    problem.x[is_padding] = problem.dy[is_padding] = np.nan
    results = problem.train(engine=engine)
    for ours, theirs in zip(results, expected, strict=True):
        assert_same(ours, theirs)
        assert np.isfinite(ours).all()
    assert not results[0][is_padding].any()
    assert_same(results[1][:, 2], problem.state[0][:, 2])


@forms
def test_every_row_of_length_zero(kind, form):
    (y, last), pullback = kind(3, 4, **form).vjp(np.full((2, 2, 3), np.nan), lengths=[0, 0])
    dx, _, grads = pullback(y + 1)
    assert not any(array.any() for array in (y, dx, *parts(last), *grads.values()))


@forms
@engines
@pytest.mark.parametrize("batch_first", [False, True])
def test_unbatched_input(rng, kind, form, engine, batch_first):
    layer = kind(3, 4, 2, **form, bidirectional=True, batch_first=batch_first, engine=engine)
    x, axis = rng.random((5, 3)), int(not batch_first)
    state = layer(x)[1]
    (y, last), pullback = layer.vjp(x, state, lengths=[4])
    batched = given(tuple(part[:, None] for part in parts(state)))
    (y_3d, last_3d), pullback_3d = layer.vjp(np.expand_dims(x, axis), batched, lengths=[4])
    (dx, d_state, _), (dx_3d, d_state_3d, _) = pullback(y, last), pullback_3d(y_3d, last_3d)
    assert_same(y, y_3d.squeeze(axis))
    assert_same(dx, dx_3d.squeeze(axis))
    for ours, theirs in zip(
        parts(last) + parts(d_state), parts(last_3d) + parts(d_state_3d), strict=True
    ):
        assert_same(ours, theirs[:, 0])
    (y, _), pullback = layer.vjp(x)
    assert_same(
        pullback(y)[0],
        layer.vjp(np.expand_dims(x, axis))[1](np.expand_dims(y, axis))[0].squeeze(axis),
    )


@pytest.mark.parametrize("seed", [0, 1, 2, 3])
def test_dropout_has_exact_gradients(seed):
    problem = next(p for p in map(draw, range(seed, 999, 12)) if p.options["num_layers"] > 1)
    problem.options["dropout"] = 0.4
    results, count = problem.train(rng=5), 1 + len(problem.state)
    assert (results[0] != problem.train(rng=6)[0]).any()
    for ours, array in zip(results[count:], problem.inputs(), strict=True):
        direction = np.random.default_rng(0).standard_normal(array.shape)
        measured = reference_rnn.slope(
            lambda: problem.loss(problem.train(rng=5)), array, direction, 1e-7
        )
        assert np.vdot(ours, direction) == pytest.approx(measured, rel=1e-5, abs=1e-6)


@pytest.mark.large
def test_dropout_acts_between_layers_in_training_only():
    weights = {
        key: np.zeros_like(w) for key, w in nk.GRU(50, 50, 2, dtype="f8").state_dict().items()
    }
    for layer in (0, 1):  # each layer gives tanh of its input
        weights[f"weight_ih_l{layer}"][100:], weights[f"bias_ih_l{layer}"][50:100] = np.eye(50), -99
    layer, x = nk.GRU.from_state_dict(weights, dropout=0.25), np.ones((20, 10, 50))
    np.testing.assert_allclose(layer(x)[0], np.tanh(np.tanh(x)))
    y = layer.vjp(x, rng=0)[0][0]
    assert (y < 1e-9).mean() == pytest.approx(0.25, abs=0.02)
    np.testing.assert_allclose(y[y > 1e-9], np.tanh(np.tanh(1) / 0.75))
    assert not nk.GRU.from_state_dict(weights, dropout=1).vjp(x)[0][0].any()


@pytest.mark.host_only
@pytest.mark.parametrize("seed", [lambda: 0, lambda: np.random.default_rng(3)])
def test_the_constructors_seed_covers_dropout(seed):
    def outputs(layer):
        return [layer.vjp(np.ones((5, 3, 4)))[0][0].tobytes() for _ in range(3)]

    first, second, moved = (nk.GRU(4, 8, 2, dropout=0.5, rng=seed()) for _ in range(3))
    second.vjp(np.ones((1, 4)), rng=1)
    second.load_state_dict(first.state_dict())
    expected = outputs(first)
    assert len(set(expected)) == 3
    assert outputs(second) == outputs(moved.to("cpu")) == expected


@pytest.mark.host_only
def test_dropout_takes_nothing_from_a_shared_generator():
    generators = np.random.default_rng(0), np.random.default_rng(0)
    for dropout, generator in zip((0, 0.5), generators, strict=True):
        nk.GRU(4, 8, 2, dropout=dropout, rng=generator).vjp(np.ones((1, 4)))
    assert generators[0].random() == generators[1].random()


@pytest.mark.parametrize(("reset_after", "expected"), [(True, 0.2310586), (False, 0.3807971)])
@engines
def test_the_two_gru_forms(reset_after, expected, engine):
    weights = {key: 0 * w for key, w in nk.GRU(1, 1).state_dict().items()}
    weights["bias_hh_l0"][2] = 1
    layer = nk.GRU.from_state_dict(weights, reset_after=reset_after, engine=engine)
    assert layer([[0]])[1].item() == pytest.approx(expected, abs=1e-7)


def test_a_clipped_cell_passes_no_gradient():
    weights = {key: 0 * w for key, w in nk.LSTM(1, 2).state_dict().items()}
    (_, (_, c)), pullback = nk.LSTM.from_state_dict(weights, cell_clip=3).vjp(
        [[0]], (None, [[10, 2]])
    )
    assert c.tolist() == [[3, 1]]
    assert pullback(None, (None, [[1, 1]]))[1][1].tolist() == [[0, 0.5]]


@forms
@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.large
def test_long_ragged_input_goes_in_pieces(rng, kind, form, dtype):
    layer = kind(100, 8, **form, bidirectional=True)
    x, lengths = rng.standard_normal((2200, 5, 100), dtype), [2100, 0, 1024, 218, 1025]
    y, last = layer(x, lengths=lengths)
    (expected, expected_last) = layer.vjp(x, lengths=lengths)[0]
    for ours, theirs in zip((y, *parts(last)), (expected, *parts(expected_last)), strict=True):
        assert_same(ours, theirs)


@forms
@pytest.mark.parametrize("is_ragged", [False, True])
@pytest.mark.host_only
def test_a_stack_holds_only_one_inner_output(kind, form, is_ragged):
    layer = kind(32, 16, 3, **form, bidirectional=True, batch_first=True)

    def beyond_two_outputs(steps):
        x = np.ones((16, steps, 32), np.float32)
        lengths = steps - np.arange(16) if is_ragged else None
        return peak_bytes(lambda: layer(x, lengths=lengths)) - 2 * layer(x)[0].nbytes

    assert beyond_two_outputs(6000) < beyond_two_outputs(2500) + 20_000


@forms
@engines
@pytest.mark.host_only
def test_decaying_gradients_skip_the_subnormals(kind, form, engine):
    """They would slow every later step, since 0.6 times the least of them rounds back to it."""
    weights = {
        key: 0 * w + 0.5 * ("bias_ih" in key) for key, w in kind(2, 4, **form).state_dict().items()
    }
    layer = kind.from_state_dict(
        weights, **form | ({"cell_clip": 9} if "cell_clip" in form else {}), engine=engine
    )
    (_, last), pullback = layer.vjp(np.zeros((400, 1, 2)))
    d_first = pullback(None, given(tuple(1 + 0 * part for part in parts(last))))[1]
    assert not parts(d_first)[-1].any()
    assert np.float32(1e-38) * np.float32(0.01) > 0  # the caller's own mode is untouched
