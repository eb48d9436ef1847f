"""Dicts, shapes and tokens, in every way that a layer is used."""

import copy
import pickle

import numba
import numpy as np
import pytest

import numbakit as nk
from tests.reference_rnn import slope

RNG = np.random.default_rng(0)
WEIGHTS = {"table": RNG.normal(0, 0.3, (7, 32)), "back": RNG.normal(0, 0.1, (32, 32))}
INPUTS, STATE = {"token": (), "gain": (2, 2)}, {"h": 32, "m": (2, 2), "rate": ()}
BAD_INDICES = [7, -8, 1e30, -1e30, 2.0**32, np.inf, -np.inf, np.nan]


def step(x, s, w):
    h = np.tanh(w["table"][x["token"].astype(int)] + s["h"] @ w["back"])
    m = s["rate"][:, None, None] * s["m"] + x["gain"] @ h[:, :4].reshape(-1, 2, 2)
    return {"m": m, "mean": h.mean(-1)}, s | {"h": h, "m": m}


def silent(x, s, w):
    return None, step(x, s, w)[1]


def tokens_only(token, s, w):
    y, s = step({"token": token, "gain": np.eye(2)}, s, w)
    return y["m"], s


def layer_of(function=step, inputs=INPUTS, **options):
    return nk.Recurrent(function, WEIGHTS, inputs, STATE, **{"dtype": "f8"} | options)


def drawn(rng, steps=5, batch=3):
    x = {
        "token": rng.integers(-7, 7, (steps, batch)),
        "gain": rng.normal(size=(steps, batch, 2, 2)),
    }
    shapes = {"h": (32,), "m": (2, 2), "rate": ()}
    return x, {key: rng.normal(0, 0.5, (batch, *shape)) for key, shape in shapes.items()}


def each(function, arrays):
    return {key: function(array) for key, array in arrays.items()}


def at(arrays, key):
    return each(lambda array: array[key], arrays)


def looped(x, state, lengths=None, reverse=False, weights=WEIGHTS):
    steps, batch = x["token"].shape
    y, final = (
        {"m": np.zeros((steps, batch, 2, 2)), "mean": np.zeros((steps, batch))},
        each(np.copy, state),
    )
    for row, length in enumerate([steps] * batch if lengths is None else lengths):
        for t in range(length)[:: -1 if reverse else 1]:
            y_t, after = step(at(x, (t, [row])), at(final, [row]), weights)
            for key in y:
                y[key][t, row] = y_t[key][0]
            for key in final:
                final[key][row] = after[key][0]
    return y, final


def assert_alike(ours, theirs, error=1e-12):
    if isinstance(theirs, dict):
        assert list(ours) == list(theirs)
        ours, theirs = tuple(ours.values()), tuple(theirs.values())
    if isinstance(theirs, tuple):
        for pair in zip(ours, theirs, strict=True):
            assert_alike(*pair, error)
    else:
        assert np.shape(ours) == np.shape(theirs)
        np.testing.assert_allclose(ours, theirs, error, error)


@pytest.mark.parametrize("engine", ["auto", "blas"])
@pytest.mark.parametrize(("reverse", "batch_first"), [(False, False), (True, True)])
def test_calls_and_gradients(reverse, batch_first, engine, rng):
    (x, state), lengths, weights = drawn(rng), [2, 5, 0], each(np.copy, WEIGHTS)
    x["token"][2:, 0] = 10**9  # never read
    layer = layer_of(reverse=reverse, batch_first=batch_first, engine=engine)

    def turned(arrays):
        return each(lambda array: array.swapaxes(0, int(batch_first)), arrays)

    (y, final), pullback = layer.vjp(turned(x), state, lengths=lengths)
    assert_alike((turned(y), final), looped(x, state, lengths, reverse))
    assert_alike(layer(turned(x), state, lengths=lengths), (y, final))
    dy, dh = rng.normal(size=(5, 3, 2, 2)), rng.normal(size=(3, 32))
    dx, dstate, grads = pullback(turned({"m": dy}), {"h": dh, "m": None})

    def loss():
        y, final = looped(x, state, lengths, reverse, weights)
        return np.vdot(y["m"], dy) + np.vdot(final["h"], dh)

    assert_alike(turned(dx)["token"], np.zeros((5, 3)))
    for key, array in ({"gain": x["gain"]} | state | weights).items():
        way = rng.normal(size=array.shape)
        found = np.vdot((turned(dx) | dstate | grads)[key], way)
        assert found == pytest.approx(slope(loss, array, way), 1e-6)


def test_one_sequence_and_none(rng):
    layer, (x, state) = layer_of(), drawn(rng)
    y, final = looped(x, state)
    results, pullback = layer.vjp(at(x, np.s_[:, 1]), at(state, 1))
    assert_alike(results, (at(y, np.s_[:, 1]), at(final, 1)))
    dx, dstate, _ = layer.vjp(x, state)[1](y, final)
    assert_alike(pullback(*results)[:2], (at(dx, np.s_[:, 1]), at(dstate, 1)))
    for sizes in (0, 3), (5, 0), (0, 0):
        x, state = drawn(rng, *sizes)
        results, pullback = layer.vjp(x, state)
        assert_alike(
            (results, layer(x, state), layer.stream(sizes[1], state)(x)),
            (looped(x, state),) * 2 + (results[0],),
        )
        assert_alike(
            pullback(None, state), (each(np.zeros_like, x), state, each(np.zeros_like, WEIGHTS))
        )


def test_no_output(rng):
    layer, (x, state) = layer_of(silent), drawn(rng)
    ((y, final), pullback), stream = layer.vjp(x, state), layer.stream(3, state)
    assert (y, layer(x)[0], stream.step(at(x, 0)), stream(at(x, np.s_[1:]))) == (None,) * 4
    assert_alike((final, stream.state), (looped(x, state)[1],) * 2)
    assert_alike(pullback(None, final), layer_of().vjp(x, state)[1](None, final))
    assert_alike(layer.quantize("float16")(x, state)[1], final, 0.01)
    with pytest.raises(TypeError, match="dy must be None"):
        pullback(x)


def idle(x, state, w):
    return None, ()


def test_no_output_and_no_state():
    layer = pickle.loads(pickle.dumps(nk.Recurrent(idle, {}, ())))
    results, pullback = layer.vjp(np.ones((2, 3)))
    assert results == layer(np.ones(2)) == (layer.stream().step(1), ()) == (None, ())
    assert_alike(pullback(None), (np.zeros((2, 3)), (), {}))


def test_streams(rng):
    layer, (x, state) = layer_of(), drawn(rng, 8)
    (y, final), stream = looped(x, state), layer.stream(3, state)
    assert_alike(stream.step(at(x, 0)), at(y, 0))
    for t in 1, 3:
        assert_alike(stream(at(x, np.s_[t : t + 2])), at(y, np.s_[t : t + 2]))
    stream, out = pickle.loads(pickle.dumps(stream)), each(np.zeros_like, at(y, np.s_[5:]))
    stream.step(at(x, 5), out=at(out, 0))
    stream(at(x, np.s_[6:]), out=at(out, np.s_[1:]))
    assert_alike((out, stream.state), (at(y, np.s_[5:]), final))
    stream.reset([2, 0], {"rate": 0.5})
    assert stream.state["rate"].tolist() == [0.5, state["rate"][1], 0.5]
    assert stream.state["m"].any(axis=(1, 2)).tolist() == [False, True, False]
    stream.state = at(state, 1)
    assert_alike(
        stream.step({"token": int(x["token"][0, 1]), "gain": x["gain"][0, 1]}), at(y, (0, 1))
    )


@pytest.mark.parametrize(
    ("x", "state", "error", "message"),
    [
        (np.ones(3), None, TypeError, r"x must be a dict of \['token', 'gain'\], not ndarray"),
        ({"token": [1]}, None, ValueError, r"x must have the keys \['token', 'gain'\]"),
        ({"token": [1], "gain": np.ones((1, 4))}, None, ValueError, r"x\['gain'\] must have shape"),
        ({"token": [1], "gain": np.ones((2, 2, 2))}, None, ValueError, r"to go with x\['token'\]"),
        (None, {"c": 1}, ValueError, "state must have the keys"),
        (None, {"rate": [1]}, ValueError, r"state\['rate'\] must have shape \(\)"),
        (None, (1, 2, 3), TypeError, "state must be a dict"),
    ],
)
def test_a_wrong_structure_is_named(x, state, error, message):
    with pytest.raises(error, match=message):
        layer_of()({"token": [1], "gain": np.ones((1, 2, 2))} if x is None else x, state)


@numba.njit
def advance(stream, tokens):
    return stream.step(tokens[0]), stream(tokens[1:]), stream.state


@pytest.mark.slow
def test_a_stream_in_compiled_code(rng):
    layer, (x, state) = layer_of(tokens_only, ()), drawn(rng)
    y, final = layer(x["token"], state)
    assert_alike(
        advance(layer.stream(3, state), 1.0 * x["token"]), (y[0], y[1:], (*final.values(),))
    )
    with pytest.raises(Exception, match="one input and one output, not with 2 and 2"):
        advance(layer_of().stream(3), 1.0 * x["token"])


@pytest.mark.parametrize("index", BAD_INDICES)
def test_a_bad_index_is_an_error_that_changes_nothing(index, rng):
    layer, (x, state) = layer_of(tokens_only, ()), drawn(rng)
    tokens, stream = 1.0 * x["token"], layer.stream(3, state)
    tokens[0, 1] = index
    calls = layer, layer.vjp, stream, stream, stream, lambda x: stream.step(x[0])
    for call in (*calls, lambda x: advance(stream, x), lambda x: layer(x, lengths=[0, 1, 5])):
        with pytest.raises(IndexError, match=f"index {index:.15g} .* row 1 ".replace("+", r"\+")):
            call(tokens)
        assert_alike(stream.state, state, 0)
    y = layer(x["token"], state)[0]
    assert_alike(stream(x["token"][:1]), y[:1])
    tokens[0, 1], tokens[3, 2], after = 0, index, layer(np.zeros((1, 3)), state)[1]
    tokens[0], stream.state = 0, state
    with pytest.raises(IndexError, match="row 2 "):
        advance(stream, tokens)
    assert_alike(stream.state, after)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_no_index_leaves_a_table(dtype):
    def lookups(x, state, w):
        tables, i = (
            ((w["table"], 0), (np.broadcast_to(w["table"], (*x.shape, 7, 32)), 1)),
            x.astype(int),
        )
        modes = "clip", "wrap", "fill"
        found = [nk.gather(t, i, batch_dims=n, mode=mode) for t, n in tables for mode in modes]
        return np.stack(found, 1), ()

    layer = nk.Recurrent(lookups, WEIGHTS, (), dtype=dtype)
    (y, _), pullback = layer.vjp(BAD_INDICES)
    assert np.isin(y, np.append(WEIGHTS["table"], 0).astype(dtype)).all()
    assert not y[:, 2::3].any()
    assert pullback(np.ones_like(y))[2]["table"].sum() == np.count_nonzero(y)


def test_a_float_index_must_be_whole():
    layer = nk.Recurrent(lambda x, state, w: (w["table"][x], ()), WEIGHTS, (), dtype="f8")
    assert_alike(layer([3, -1])[0], WEIGHTS["table"][[3, -1]])
    with pytest.raises(IndexError, match=r"index 0\.5 is not an integer"):
        layer([0.5])


def test_inside_another_step(rng):
    inner, (x, state) = layer_of(), drawn(rng)
    outer = nk.Recurrent(
        lambda x, s, w: inner.step(x, s, w["inner"]),
        {"inner": WEIGHTS},
        inner.input_size,
        inner.state_sizes,
        dtype="f8",
    )
    assert_alike(outer(x, state), looped(x, state))
    inner.input_size.clear()
    assert inner.input_size == INPUTS


@pytest.mark.parametrize("weight_dtype", ["int8", "float16"])
def test_quantizing_and_copies(weight_dtype, rng):
    layer, (x, state) = layer_of(), drawn(rng)
    small = layer.quantize(weight_dtype)
    assert small.kept_in_float32 == ()
    assert_alike(small(x, state), looped(x, state), 0.03)
    for each_layer in layer, small:
        for twin in pickle.loads(pickle.dumps(each_layer)), copy.deepcopy(each_layer):
            assert_alike(twin(x, state), each_layer(x, state), 0)
    with pytest.raises(IndexError, match="index 9 "):
        small(x | {"token": x["token"] * 0 + 9})
    assert repr(layer) == f"Recurrent(step, ..., {INPUTS}, state_sizes={STATE}, dtype='float64')"


def test_as_a_pytorch_module(torch, rng):
    import numbakit.torch

    (x, state), lengths = drawn(rng), [2, 5, 1]
    results, pullback = layer_of().vjp(x, state, lengths=lengths)
    for function, dy in (step, {"mean": np.ones((5, 3))}), (silent, None):
        module = numbakit.torch.Recurrent(function, WEIGHTS, INPUTS, STATE)
        given = each(lambda a: torch.tensor(a, requires_grad=a.dtype.kind == "f"), x | state)
        y, final = module(
            *({key: given[key] for key in own} for own in (x, state)), lengths=lengths
        )
        assert_alike(each(lambda t: t.numpy(force=True), final), results[1])
        (final["m"].sum() + (y["mean"].sum() if dy else 0)).backward()
        dx, dstate, grads = pullback(dy, {"m": np.ones((3, 2, 2))})
        for key, expected in ({"gain": dx["gain"]} | dstate | grads).items():
            assert_alike((given | dict(module.named_parameters()))[key].grad.numpy(), expected)
