"""Narrow steps, parameters of a row and delay lines: their results, programs and memory."""

import numba
import numpy as np
import pytest

import numbakit as nk
from numbakit.backends.cpu.rnn import packed
from numbakit.cells.compiling import program_of
from numbakit.cells.lines import with_rings
from numbakit.cells.passes import inference_of, training_of
from numbakit.cells.program import Across, Form
from numbakit.cells.recurrence import BEFORE, END, START
from numbakit.compiler import loading
from tests.arrays import assert_near, assert_same, peak_bytes
from tests.cells import trained
from tests.reference_rnn import slope

PACKED = Form(interleaves=True, is_packed=True)


def volatility(r, s, w):
    var = s["omega"] + s["alpha"] * r**2 + s["beta"] * s["var"]
    return np.log(s["var"]) + r**2 / s["var"], s | {"var": var}


def volatility_layer(step=volatility, dtype="f8", **more):
    return nk.Recurrent(
        step, {}, (), dict.fromkeys(["omega", "var", "alpha", "beta", *more], ()), dtype=dtype
    )


def volatility_start(batch):
    return {
        key: np.full(batch, v)
        for key, v in {"omega": 0.1, "var": 1, "alpha": 0.1, "beta": 0.8}.items()
    }


def step_of(layer):
    return layer._stack.directions[0].step


def items_in_each_step(recurrence):
    kernels = [k for stages in program_of(recurrence, PACKED).phases[BEFORE:END] for _, k in stages]
    nests = [each for kernel in filter(None, kernels) for each in kernel.work]
    return sum(access.at.size for nest in nests for access in nest.accesses())


def echo(x, state, w):
    y = x + w["gain"] * state[0][:, 0] + 0.1 * state[0][:, state[0].shape[1] // 2]
    return y, (np.concatenate([state[0][:, 1:], y[:, None]], axis=1),)


def newest_first(x, state, w):
    line = np.roll(state[0], 2, axis=1)
    line[:, :2] = np.tanh(w["gain"] * x[:, None] + state[0][:, -2:])
    return line[:, 1] + line[:, -1], (line,)


def along_the_last_axis(x, state, w):
    new = np.tanh(x[:, None] * w["gain"] + state[0][:, ::-1, 0])
    return state[0][:, :, 1].sum(1), (np.concatenate([state[0][..., 1:], new[..., None]], -1),)


LINES = [(echo, ()), (newest_first, ()), (along_the_last_axis, (3,))]


@pytest.mark.parametrize(("step", "outer"), LINES)
def test_a_delay_line_costs_the_same_whatever_its_length(step, outer):
    costs = []
    for length in (100, 3000):
        own = step_of(nk.Recurrent(step, {"gain": np.array(0.5)}, (), [(*outer, length)]))
        passes = inference_of(own), *training_of(own)[:2]
        costs.append([*map(items_in_each_step, passes), training_of(own).tape_width])
    assert costs[0] == costs[1]
    assert max(costs[1]) < 100


@pytest.mark.parametrize(("step", "outer"), LINES)
def test_a_delay_line_is_right_beyond_its_window(step, outer, rng):
    """The window has room for fewer steps than these."""
    weights, shape, batch = {"gain": np.array(0.5)}, (*outer, 70), 19
    layer = nk.Recurrent(step, weights, (), [shape], dtype="f8")
    x, dy = rng.standard_normal((2, 1000 if outer else 301, batch))
    state, d_state = ((rng.standard_normal((batch, *shape)),) for _ in range(2))

    def reference():
        now, ys = state, []
        for row in x:
            y, now = step(row, (now[0].copy(),), weights)
            ys.append(y)
        return np.array(ys), *now

    y, last, *gradients = trained(layer, x, state, dy, d_state)
    for ours, theirs in zip((y, last), reference(), strict=True):
        assert_near(ours, theirs, 1e-12)
    for ours, array in zip(gradients, (x, *state, weights["gain"]), strict=True):
        direction = rng.standard_normal(array.shape)
        measured = slope(
            lambda: sum(map(np.vdot, reference(), (dy, *d_state))), array, direction, 1e-7
        )
        assert np.vdot(ours, direction) == pytest.approx(measured, rel=1e-5)
    stream = layer.stream(1, (state[0][:1],))
    assert_same(
        np.concatenate([stream(x[at : at + 64, :1]) for at in range(0, len(x), 64)]), y[:, :1]
    )
    assert_same(stream.state[0], last[:1])


def two_lines(x, state, w):
    """With products, a lookup and a short state, and a line that is read after it has moved."""
    short, first, second = state
    h = np.tanh(first[:, 0] @ w["mix"] + first[:, -2:].sum(1) + short + w["table"][x.astype(int)])
    second = np.concatenate([h[:, None, :3], second], axis=1)[:, :-1]
    y = second[:, -1].sum(1) + second[:, 0, 1]
    return y, (h / 2, np.concatenate([first[:, 1:], h[:, None]], axis=1), second)


def filtered(x, state, w):
    line = np.concatenate([state[0][:, 1:], x[:, None]], axis=1)
    return line.mean(1) * w["gain"], (line,)


def ring_layer(step, sizes, rng):
    weights = {"gain": np.array(0.5), "mix": np.eye(20)[::-1] / 2, "table": rng.random((5, 20))}
    return nk.Recurrent(step, weights, (), sizes)


RINGS = [
    (echo, [300], 1),
    pytest.param(newest_first, [300], 1, marks=pytest.mark.slow),
    pytest.param(along_the_last_axis, [(3, 100)], 1, marks=pytest.mark.slow),
    pytest.param(two_lines, [20, (40, 20), (90, 3)], 2, marks=pytest.mark.slow),
    pytest.param(filtered, [300], 0, marks=pytest.mark.slow),
]


def feed(stream, x, lengths):
    return stream(x, lengths=lengths)


def one_step(stream, x):
    return stream.step(x)


def restart(stream, row):
    stream.reset(np.array([row]))
    return stream.state


@pytest.mark.parametrize("compiles", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("batch", [1, 19])
@pytest.mark.parametrize(("step", "sizes", "rings"), RINGS)
def test_a_stream_keeps_its_lines_through_any_calls(step, sizes, rings, batch, compiles, rng):
    layer = ring_layer(step, sizes, rng)
    state = tuple(rng.standard_normal((batch, *np.atleast_1d(n)), "f4") for n in sizes)
    stream, ways = layer.stream(batch, state), [(feed, one_step, restart)]
    ways += [tuple(map(numba.njit, ways[0]))] * compiles
    assert len(with_rings(inference_of(step_of(layer)), 2)[1]) == rings
    for _ in range(150):
        chunk, single, reset = ways[rng.integers(len(ways))]
        steps, kind = rng.choice([1, 7, 64, 64, 64, 64, 700]), rng.integers(20)
        x = rng.uniform(0, 5, (steps, batch)).astype("f4")
        lengths = rng.integers(steps + 1, size=batch) if kind == 0 and steps > 1 else None
        if step is two_lines and kind == 1:
            with pytest.raises(IndexError):
                chunk(stream, np.concatenate([x[1:], x[:1] + 5]), None)
        y, state = layer(x, state, lengths=lengths)
        assert_same(chunk(stream, x, lengths) if steps > 1 else single(stream, x[0])[None], y)
        if kind == 2:
            for part in state:
                part[-1] = 0
            for ours, theirs in zip(reset(stream, -1), state, strict=True):
                assert_same(ours, theirs)


def test_a_streams_call_leaves_its_line_where_it_is(rng):
    stream, x = ring_layer(echo, [300], rng).stream(19), np.ones((64, 19), "f4")
    for _ in range(3):
        stream(x)
    stream._states.items[...] = np.nan
    assert np.isfinite([*stream(x), stream.step(x[0])]).all()
    assert np.isnan(stream._states.items[..., :300]).all()
    stream.reset([3])
    assert np.isnan(stream._states.items[:, 4:, :300]).all()
    assert stream.state[0].any(axis=1).tolist() == [row != 3 for row in range(19)]


def attending(x, state, w):
    h, memory = state
    scores = np.einsum("bsd,bd->bs", np.tanh(memory @ w["keys"]), h + x)
    h = np.einsum("bs,bsd->bd", scores, memory) / 40
    return h, (h, memory)


def test_what_needs_only_a_rows_parameters_is_computed_once(rng):
    weights = {"keys": rng.standard_normal((24, 24)) / 5}
    layer = nk.Recurrent(attending, weights, 24, [24, (9, 24)], dtype="f8")
    phases = program_of(inference_of(step_of(layer)), PACKED).phases
    assert [sum(len(stage.products) for stage in own) for own in phases] == [1, 0, 0, 0, 0]
    assert phases[START][-1].kernel
    x, state = rng.standard_normal((5, 3, 24)), (np.zeros((3, 24)), rng.standard_normal((3, 9, 24)))
    now, (y, last) = state, layer(x, state)
    for row, ours in zip(x, y, strict=True):
        expected, now = attending(row, now, weights)
        assert_near(ours, expected, 1e-12)
    assert_same(last[1], state[1])


def test_the_tape_has_only_the_inputs_and_the_states_that_change():
    def with_loss(r, s, w):
        loss, after = volatility(r, s, w)
        return None, after | {"loss": s["loss"] + loss}

    layer, x, start = (
        volatility_layer(with_loss, loss=()),
        np.ones((500, 400)),
        volatility_start(400),
    )
    assert training_of(step_of(layer)).tape_width == 2
    layer._spares = type(layer._spares)(maxlen=0)  # or the tape would be allocated only once
    peak = peak_bytes(lambda: layer.vjp(x, start)[1](None, {"loss": np.ones(400)}))
    assert 3 * x.nbytes < peak < 3.5 * x.nbytes  # the tape, and dx


def test_no_batch_size_compiles_anew(monkeypatch):
    layer, taken = volatility_layer(), set()
    layer.vjp(np.ones((50, 1)), volatility_start(1))[1](None)
    monkeypatch.setattr(loading, "_load", None)
    launch = packed.Bound.launch

    def noting(bound, *others):
        taken.add(bound.planner.program.kernels[0].lanes)
        launch(bound, *others)

    monkeypatch.setattr(packed.Bound, "launch", noting)
    for batch in (1, 7, 300):
        layer.vjp(np.ones((50, batch)), volatility_start(batch))[1](None)
    assert taken == {Across.UNITS, Across.ROWS}


def test_long_sums_of_gradients_do_not_stall():
    """In one float32, twenty million ones would add up to 2**24."""
    layer = nk.Recurrent(lambda x, s, w: (x + w["b"] + s[0], s), {"b": np.array(0.0)}, (), [()])
    x = np.broadcast_to(np.float32(1), 20_000_000)
    _, (d_state,), grads = layer.vjp(x)[1](x)
    assert d_state == grads["b"] == 20_000_000


@pytest.mark.parametrize("steps", [2, 64])
def test_idle_rows_keep_their_state_and_give_zeros(steps, rng):
    layer, active = nk.GRU(3, 64, rng=0), [700, 5, 2047]
    x, state = rng.standard_normal((steps, 2048, 3), "f4"), rng.standard_normal((1, 2048, 64), "f4")
    lengths, stream = np.zeros(2048, int), layer.stream(2048, state)
    lengths[active] = steps, 1, steps
    with pytest.raises(ValueError, match="out has shape"):
        stream(x, lengths=lengths, out=x)
    assert_same(stream.state, state)
    expected, y = np.zeros((steps, 2048, 64), "f4"), stream(x, lengths=lengths)
    expected[:, active], state[:, active] = layer(
        x[:, active], state[:, active], lengths=lengths[active]
    )
    assert_same(y, expected)
    assert_same(stream.state, state)


@pytest.mark.parametrize("batch_first", [False, True])
def test_idle_rows_of_out_get_zeros(batch_first, rng):
    layer, x = nk.GRU(3, 4, batch_first=batch_first), rng.standard_normal((5, 5, 3))
    out, lengths = np.ones((5, 5, 4), "f4"), [0, 5, 0, 2, 0]
    assert layer.stream(5)(x, lengths=lengths, out=out) is out
    assert_same(out, layer(x, lengths=lengths)[0])


def test_idle_rows_are_not_copied():
    layer, lengths = nk.LSTM(2, 256, proj_size=1), np.arange(2048) < 4
    stream, x = layer.stream(2048), np.ones((1, 2048, 2), "f4")
    assert peak_bytes(lambda: stream(x, lengths=lengths.astype(int))) < 2048 * 256
