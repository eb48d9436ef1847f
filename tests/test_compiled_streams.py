"""Streams inside `@njit`."""

import copy
import gc
import weakref

import numba
import numpy as np
import pytest

import numbakit as nk
from tests.arrays import laid_out
from tests.cells import cells, drawn
from tests.compiled import assert_refused, assert_same_bits, jit
from tests.processes import ROOT, run_python
from tests.test_options import parts


def _steps(stream, x):
    return [stream.step(x_t) for x_t in x]


def _step(stream, x_t):
    return stream.step(x_t)


def _reset(stream, rows):
    stream.reset(rows)


def test_steps_go_on_from_python_and_back(rng):
    layer, x = nk.LSTM(3, 5, rng=0), rng.standard_normal((9, 3), np.float32)
    stream, (expected, state) = layer.stream(), layer(x)
    y = [stream.step(x[0]), *jit(_steps)(stream, x[1:6]), *stream(x[6:])]
    assert_same_bits(np.array(y), expected)
    assert_same_bits([part[:, 0] for part in stream.state], state)


def test_a_bad_step_changes_nothing():
    stream, x = nk.LSTM(3, 5, rng=0).stream(), np.ones((1, 4), np.float32)
    message = r"^x_t must have shape \(1, 3\) or \(3,\), not \(4,\)$"
    assert_refused(ValueError, message, _steps, stream, x)
    assert_refused(TypeError, "x_t must hold real numbers", _step, stream, x.astype(complex))
    assert not np.any(stream.state)


def test_a_global_is_refused():
    stream = nk.GRU(2, 2).stream()
    with pytest.raises(TypeError, match="not a global"):
        jit(lambda: stream.batch_size)()


def test_the_blas_engine_is_refused():
    with pytest.raises(TypeError, match='engine="auto"'):
        jit(_step)(nk.GRU(2, 2, engine="blas").stream(), np.zeros(2))


@pytest.mark.slow
@pytest.mark.parametrize("batch", [0, 1, 3, 70])
@pytest.mark.parametrize(
    "make",
    [
        lambda: nk.LSTM(7, 19, 2, proj_size=5, peepholes=True, cell_clip=0.4, rng=0),
        lambda: nk.LSTM(7, 600, rng=0),  # which Python's steps share between threads
        lambda: nk.GRU(7, 33, 3, dtype=np.float64, rng=0),
        lambda: nk.GRU(7, 8, reset_after=False, rng=0),
    ],
)
def test_every_form_gives_the_bits_of_python(rng, make, batch):
    layer, x = make(), laid_out(rng.standard_normal((4, batch, 7)), "stepped")
    ours, python = layer.stream(batch), layer.stream(batch)
    y = jit(_steps)(ours, x)
    assert_same_bits(y, _steps(python, x))
    assert_same_bits(ours.state, python.state)
    np.testing.assert_allclose(y, layer(x)[0], rtol=0, atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("cell", [nk.LSTM, nk.GRU])
def test_reset(rng, cell):
    stream, x = cell(2, 3, 2, rng=0).stream(4), rng.standard_normal((2, 4, 2))
    for rows in (None, -1, (0, 2), np.uint8([[3], [1]]), np.array([True, False, False, True])):
        stream(x)
        python = copy.copy(stream)
        jit(_reset)(stream, rows)
        python.reset(rows)
        assert_same_bits(stream.state, python.state)
        assert_same_bits(stream(x), python(x))
    before = stream.state
    assert_refused(IndexError, r"rows holds 4, which is not in \[-4, 4\)", _reset, stream, (0, 4))
    assert_refused(ValueError, r"rows must have shape \(4,\)", _reset, stream, np.ones(3, bool))
    assert_refused(TypeError, "rows must be integers or a mask", _reset, stream, 0.5)
    assert_same_bits(stream.state, before)


@pytest.mark.slow
def test_a_new_batch_size_is_followed(rng):
    stream, x = nk.GRU(2, 3, rng=0).stream(), rng.standard_normal((5, 2))
    jit(_step)(stream, x[0])
    stream.state = rng.standard_normal((1, 5, 3))
    assert jit(lambda stream: stream.batch_size)(stream) == 5
    expected = copy.copy(stream).step(x)
    assert_same_bits(jit(_step)(stream, x), expected)
    assert_refused(ValueError, r"^x_t must have shape \(5, 2\), not \(2,\)$", _step, stream, x[0])


@pytest.mark.slow
def test_a_typed_list_keeps_its_streams_and_serves_prange(rng):
    @numba.njit(parallel=True)
    def last_outputs(streams, x, y):
        for n in numba.prange(len(streams)):
            stream = streams[np.int64(n)]
            for t in range(len(x)):
                y[n] = stream.step(x[t, n])

    layer, x, y = nk.LSTM(2, 3, rng=0), rng.standard_normal((50, 6, 2)), np.empty((6, 3), "f4")
    streams = numba.typed.List([layer.stream() for _ in range(6)])
    first = weakref.ref(streams[0])
    gc.collect()
    last_outputs(streams, x, y)
    np.testing.assert_allclose(y, layer(x)[0][-1], rtol=0, atol=1e-6)
    del streams
    gc.collect()
    assert first() is None


@pytest.mark.slow
def test_a_cached_function_steps_in_a_new_process(tmp_path):
    module = "import numba\n@numba.njit(cache=True)\ndef step(stream, x): return stream.step(x)"
    (tmp_path / "user.py").write_text(module)
    code = """
        import numpy as np, numbakit as nk, user
        layer, x = nk.GRU(2, 3, rng=0), np.ones(2, np.float32)
        assert (user.step(layer.stream(), x) == layer.stream().step(x)).all()
        print(len(user.step.stats.cache_hits))
    """
    assert [run_python(code, cwd=tmp_path, PYTHONPATH=ROOT) for _ in range(2)] == ["0", "1"]


def _bring(stream, rows, state):
    stream.reset(rows, state)


@pytest.mark.slow
def test_reset_with_a_state(rng):
    stream, x = nk.LSTM(2, 3, 2, proj_size=2, rng=0).stream(4), rng.standard_normal((2, 4, 2))
    some, mask = np.array([3, -4, 3]), np.array([True, False, False, True])
    for rows, batch in (some, (3,)), (some, (1,)), (some[:0], (0,)), (mask, (2,)), (None, ()):
        state = tuple(rng.standard_normal((2, *batch, width)) for width in (2, 3))
        stream(x)
        python = copy.copy(stream)
        jit(_bring)(stream, rows, state)
        python.reset(rows, state)
        assert_same_bits(stream.state, python.state)
    with pytest.raises(ValueError, match=r"array 1 .* shape \(2, 3, 3\), not \(2, 4, 3\)"):
        jit(_bring)(stream, some, (np.ones((2, 3, 2)), np.ones((2, 4, 3))))
    assert_same_bits(stream.state, python.state)


def test_the_state_is_read_only():
    @numba.njit
    def clear_row(stream):
        stream.state[:, 0] = 0

    with pytest.raises(numba.TypingError, match="readonly"):
        clear_row(nk.GRU(2, 3).stream(2))


def _chunk(stream, x):
    return stream(x)


def _get(stream):
    return stream.state


def _set(stream, state):
    stream.state = state


def _model(name, **options):
    step, shapes, sizes = cells(3, 5)[name]
    return nk.Recurrent(step, drawn(shapes, np.random.default_rng(0)), 3, sizes, **options)


LAYERS = {
    "lstm": lambda: nk.LSTM(3, 70, 2, proj_size=4, batch_first=True, rng=0),
    "rnn": lambda: nk.RNN(3, 5, 2, dtype="f8", rng=0),
    "denoiser": lambda: _model("denoiser"),
    "dense": lambda: _model("dense"),
}


def test_a_state_is_handed_from_chunks_to_steps(rng):
    @numba.njit
    def hand_over(first, second, x, out):
        first(x[:4], out=out[:4])
        second.state = first.state
        for t in range(4, len(x)):
            second.step(x[t], out=out[t])

    layer, x, y = (
        _model("amp"),
        rng.standard_normal((7, 2, 3), np.float32),
        np.empty((7, 2, 3), "f4"),
    )
    hand_over(layer.stream(2), last := layer.stream(2), x, y)
    assert_same_bits([y, last.state], layer(x))


@pytest.mark.slow
@pytest.mark.parametrize("name", LAYERS)
def test_chunks_and_states_give_the_bits_of_python(rng, name):
    @numba.njit
    def into(stream, x, lengths, out):
        return stream(x, lengths=lengths, out=out)

    layer = LAYERS[name]()
    ours, python = layer.stream(4), layer.stream(4)
    x, lengths = laid_out(rng.standard_normal((4, 4, 3)), "stepped"), np.int32([2, 0, 4, 3])
    assert_same_bits(jit(_chunk)(ours, x), python(x))
    expected = python(x, lengths=lengths)
    out = laid_out(np.ones_like(expected), "stepped")
    assert into(ours, x, lengths, out) is out
    assert_same_bits(np.ascontiguousarray(out), expected)
    assert_same_bits(jit(_get)(ours), python.state)
    rows = [part[..., ::-1, :].astype("f8", copy=False) for part in parts(python.state)]
    python.state = state = tuple(rows) if name != "rnn" else rows[0]
    jit(_set)(ours, state)
    assert_same_bits(jit(_step)(ours, x[0]), python.step(x[0]))
    jit(_set)(ours, None)
    assert not any(part.any() for part in parts(ours.state))


@pytest.mark.slow
def test_one_sequence_of_any_length(rng):
    layer = nk.GRU(3, 200, rng=0)
    ours, python = layer.stream(), layer.stream()
    for steps in (0, 1, 301):
        x = rng.standard_normal((steps, 3), np.float32)
        assert_same_bits(jit(_chunk)(ours, x), python(x))
    jit(_set)(ours, np.ones((1, 200), "f4"))
    assert (ours.state == 1).all()


@pytest.mark.slow
def test_bad_chunks_and_states_change_nothing():
    def ragged(stream, x, lengths):
        return stream(x, lengths=lengths)

    def into(stream, x, out):
        return stream(x, out=out)

    stream, x = nk.LSTM(3, 5, rng=0).stream(2), np.ones((4, 2, 3), "f4")
    stream(x)
    before = h, c = stream.state
    for error, message, function, *arguments in [
        (ValueError, r"x must have shape \(T, B, 3\) or \(T, 3\)", _chunk, x[..., :2].copy()),
        (ValueError, "a batch of 1, not the stream's 2", _chunk, x[:, :1].copy()),
        (ValueError, r"lengths\[1\] = 5 is not in \[0, 4\]", ragged, x, (0, 5)),
        (ValueError, r"lengths must have shape \(2,\), not \(1,\)", ragged, x, (1,)),
        (TypeError, "lengths must be integers", ragged, x, (1.0, 2.0)),
        (ValueError, r"out has shape \(4, 2, 3\)", into, x, x),
        (TypeError, "out has dtype float64", into, x, np.ones((4, 2, 5))),
    ]:
        assert_refused(error, message, function, stream, *arguments)
    with pytest.raises(ValueError, match=r"array 1 of the state must have shape \(1, 2, 5\)"):
        jit(_set)(stream, (0 * h, c[:, :1].copy()))
    with pytest.raises(TypeError, match="state must be a tuple of 2 arrays"):
        jit(_set)(stream, h)
    assert_same_bits(stream.state, before)
