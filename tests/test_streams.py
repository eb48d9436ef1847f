import copy
import pickle

import numpy as np
import pytest

import numbakit as nk
from tests.arrays import assert_fresh, assert_near, assert_same, peak_bytes
from tests.test_options import engines, forms, given, parts

pytestmark = [pytest.mark.usefixtures("device"), pytest.mark.not_on_sycl]


@pytest.fixture
def rounding(device):
    """The packed engine's bits do not depend on how the steps are batched, but a BLAS's do."""
    return 0 if device == "cpu" else 1e-6


def assert_same_state(actual, expected):
    for ours, theirs in zip(parts(actual), parts(expected), strict=True):
        assert_near(ours, theirs, 1e-6)


@forms
@engines
@pytest.mark.parametrize(("batch", "hidden"), [(1, 5), (3, 37), (1, 400), (70, 40)])
def test_steps_and_chunks_equal_one_call(rng, kind, form, engine, batch, hidden, rounding):
    layer = kind(6, hidden, 2, **form, engine=engine, rng=0)
    x = rng.standard_normal((12, batch, 6))
    first = layer(x)[1]
    (expected, last), stream = layer(x, first), layer.stream(batch, first)
    y = [*map(stream.step, x[:3]), *stream(x[3:8]), *stream(x[:0]), *map(stream.step, x[8:])]
    assert_fresh(y[0], *y[1:])
    assert_near(np.array(y), expected, 1e-6 if engine == "blas" else rounding)
    assert_same_state(stream.state, last)


@engines
@pytest.mark.parametrize(("batch", "hidden"), [(1, 5), (3, 37), (1, 400)])
@pytest.mark.parametrize("batch_first", [False, True])
def test_chunks_of_one_shape(rng, engine, batch, hidden, batch_first, rounding):
    layer = nk.LSTM(6, hidden, 2, batch_first=batch_first, engine=engine, rng=0)
    axis, stream = int(batch_first), layer.stream(batch)
    x = rng.standard_normal((30, batch, 6)).swapaxes(0, axis)
    chunks = np.split(x, np.cumsum([3, 3, 3, 3, 1, 1, 1, 3, 4, 4]), axis)
    y = [stream(chunk) for chunk in chunks]
    assert_fresh(y[3], *y[:3])
    assert_near(np.concatenate(y, axis), layer(x)[0], 1e-6 if engine == "blas" else rounding)
    stream.state = (np.zeros((2, 2, hidden)),) * 2
    with pytest.raises(ValueError, match="not the stream's 2"):
        stream(chunks[-1])


@engines
@pytest.mark.host_only
def test_long_chunks_of_one_shape(rng, engine):
    layer, x = nk.GRU(3, 4, engine=engine, rng=0), rng.standard_normal((4, 401, 3, 3))
    y = np.concatenate(list(map(layer.stream(3), x)))
    assert_near(y, layer(x.reshape(-1, 3, 3))[0], 1e-6)


def test_unbatched_chunks_of_one_shape(rng, rounding):
    layer, x = nk.GRU(3, 4), rng.standard_normal((4, 2, 3))
    stream, out = layer.stream(), np.empty((4, 2, 4), np.float32)
    y = [stream(chunk, out=row).copy() for chunk, row in zip(x, out, strict=True)]
    assert_near(np.concatenate(y), layer(x.reshape(8, 3))[0], rounding)


def test_layouts_of_steps_and_chunks(rng, rounding):
    layer, x = nk.GRU(3, 4, batch_first=True), rng.integers(3, size=(7, 3))
    stream = layer.stream()
    y = [
        stream.step(x[0]),
        stream.step(x[1:2].tolist())[0],
        *stream(x[2:4]),
        *stream(x[None, 4:])[0],
    ]
    assert_near(np.array(y), layer(x)[0], rounding)
    assert_near(layer.stream(state=layer(x)[1]).state, stream.state, rounding)


@forms
def test_callers_join_and_leave(rng, kind, form, rounding):
    layer, x = kind(3, 4, 2, **form), rng.standard_normal((6, 3, 3))
    stream = layer.stream(3)
    stream(x[:3], lengths=[3, 0, 2])
    stream.reset([0])
    y = stream(x[3:])
    for row, seen in enumerate((x[3:, 0], x[3:, 1], x[[0, 1, 3, 4, 5], 2])):
        assert_near(y[:, row], layer(seen)[0][-3:], rounding)
    stream.reset(np.array([False, True, False]))
    assert [part.any(axis=(0, 2)).tolist() for part in parts(stream.state)[-1:]] == [
        [True, False, True]
    ]
    stream.reset()
    assert_near(stream.step(x[0]), layer(x[:1])[0][0], rounding)


@forms
@pytest.mark.parametrize(
    ("rows", "count"),
    [([2, 0], 2), (-1, 1), ([0, 3], 1), ([1, 3, 1], 3), (None, 4), (None, 1), ([], 0), ([], 1)]
    + [(np.array([True, False, False, True]), 2)],
)
def test_reset_gives_some_rows_a_state(rng, kind, form, rows, count, rounding):
    layer, x = kind(3, 4, 2, **form), rng.standard_normal((2, 4, 3))
    stream, brought = layer.stream(4), layer(rng.standard_normal((1, count, 3)))[1]
    stream.step(x[0])
    expected = tuple(part.copy() for part in parts(stream.state))
    for part, new in zip(expected, parts(brought), strict=True):
        part[:, np.s_[:] if rows is None else np.atleast_1d(rows).tolist()] = new
    stream.reset(rows, brought)
    for ours, theirs in zip(parts(stream.state), expected, strict=True):
        assert_same(ours, theirs)
    assert_near(stream.step(x[1]), layer(x[1:], given(expected))[0][0], rounding)


def test_reset_takes_the_state_of_one_sequence_and_none_for_zeros():
    stream, h = nk.LSTM(3, 4, 2).stream(3, (np.ones((2, 3, 4)),) * 2), np.arange(8).reshape(2, 4)
    stream.reset([0, 2], (h, None))
    expected = np.ones((2, 2, 3, 4), np.float32)
    expected[0, :, ::2], expected[1, :, ::2] = h[:, None], 0
    assert_same(np.array(stream.state), expected)


@forms
@pytest.mark.host_only
def test_the_state_is_read_only(kind, form):
    stream = kind(3, 4, 2, **form).stream(2)
    for part in parts(stream.state):
        with pytest.raises(ValueError, match="read-only"):
            part[:, 0] = 1
    stream.state = stream.state
    assert stream.step(np.ones((2, 3))).any()


@forms
@pytest.mark.parametrize("beams", [[1, 1], [1, 0, 0, 1], [0], []])
def test_beam_search_reorders_the_state(rng, kind, form, beams, rounding):
    layer, x = kind(3, 4, 2, **form), rng.standard_normal((3, 2, 3))
    stream = layer.stream(2)
    stream(x[:2])
    stream.state = given(tuple(part[:, beams] for part in parts(stream.state)))
    assert stream.batch_size == len(beams)
    assert_near(stream.step(x[2, beams]), layer(x[:, beams])[0][2], rounding)


def test_a_stream_keeps_its_own_weights_and_state(rounding):
    layer, x = nk.LSTM(3, 4), np.ones((2, 1, 3))
    expected, state = layer(x)[0][1], layer(x[:1])[1]
    stream = layer.stream(1, state)
    layer.load_state_dict(nk.LSTM(3, 4).state_dict())
    for part in state:
        part[...] = np.nan
    assert_near(stream.step(x[1]), expected, rounding)


@pytest.mark.parametrize(
    "clone", [copy.copy, copy.deepcopy, lambda s: pickle.loads(pickle.dumps(s))]
)
def test_a_copy_goes_on_by_itself(clone):
    stream, x = nk.LSTM(3, 4, 2).stream(), np.ones(3)
    stream.step(x)
    other = clone(stream)
    expected = stream.step(x)
    del stream
    assert_same(other.step(x), expected)


@forms
@engines
@pytest.mark.host_only
def test_a_step_allocates_only_its_result(kind, form, engine):
    stream, x = kind(200, 200, 2, **form, engine=engine).stream(32), np.ones((32, 200), np.float32)
    assert peak_bytes(lambda: stream.step(x)) < stream.step(x).nbytes + 4096


@pytest.mark.parametrize("option", ["bidirectional", "reverse"])
def test_a_layer_that_needs_the_future_refuses(option):
    with pytest.raises(ValueError, match=f"{option}=True cannot stream.*future"):
        nk.GRU(3, 4, **{option: True}).stream()


@pytest.mark.parametrize(
    ("misuse", "error", "message"),
    [
        (lambda s: s.step(np.ones(3)), ValueError, r"x_t must have shape \(2, 3\), not \(3,\)"),
        (lambda s: s.step(np.ones((2, 3), complex)), TypeError, "x_t must hold real numbers"),
        (lambda s: s(np.ones((5, 1, 3))), ValueError, "batch of 1, not the stream's 2"),
        (lambda s: s(np.ones((5, 2, 3)), lengths=[1, 6]), ValueError, r"lengths\[1\] = 6"),
        (lambda s: s.reset([0, 2]), IndexError, r"rows holds 2, which is not in \[-2, 2\)"),
        (lambda s: s.reset([0.0]), TypeError, "rows must be integers or a mask"),
        (lambda s: s.reset([True]), ValueError, r"rows must have shape \(2,\), not \(1,\)"),
        (lambda s: s.reset([2], (np.ones((1, 4)),) * 2), IndexError, "rows holds 2"),
        (lambda s: s.reset([0], np.ones((1, 1, 4))), TypeError, r"state must be a tuple \(h, c\)"),
        (
            lambda s: s.reset([0], (np.ones((1, 1, 4)), np.ones((1, 2, 4)))),
            ValueError,
            r"state's c must have shape \(1, 1, 4\), not \(1, 2, 4\)",
        ),
        (
            lambda s: s.reset([0], (np.ones((1, 2, 4)),) * 2),
            ValueError,
            r"state's h must have shape \(1, 1, 4\), not \(1, 2, 4\)",
        ),
        (
            lambda s: setattr(s, "state", (np.ones((1, 5, 4)), np.ones((1, 2, 4)))),
            ValueError,
            r"state's c must have shape \(1, 5, 4\), not \(1, 2, 4\)",
        ),
    ],
)
def test_a_refused_call_changes_nothing(misuse, error, message):
    stream = nk.LSTM(3, 4).stream(2)
    stream.step(np.ones((2, 3)))
    before = stream.state
    with pytest.raises(error, match=message):
        misuse(stream)
    assert_same(np.array(stream.state), np.array(before))
