"""Step functions for NumPy and JAX alike, each with the sizes of its weights and state."""

from typing import NamedTuple

import numpy as np
from scipy.special import expit


class Cell(NamedTuple):
    step: object
    shapes: dict
    state_sizes: tuple


def cells(inputs, hidden, xp=np, sigmoid=expit):
    def matrices(gates, depth=inputs):
        return {
            "ih": (depth, gates * hidden),
            "hh": (hidden, gates * hidden),
            "b": (gates * hidden,),
        }

    def normed(v):
        return (v - v.mean(axis=-1, keepdims=True)) / xp.sqrt(v.var(axis=-1, keepdims=True) + 1e-5)

    def rnn(x, state, w):
        h = xp.tanh(x @ w["ih"] + state[0] @ w["hh"] + w["b"])
        return h, (h,)

    def normed_lstm(x, state, w):
        h, c = state
        sums = normed(x @ w["ih"]) + normed(h @ w["hh"]) * w["gain"] + w["b"]
        i, f, g, o = xp.split(sums, 4, axis=-1)
        c = sigmoid(f) * c + sigmoid(i) * xp.tanh(g)
        h = sigmoid(o) * xp.tanh(normed(c))
        return h @ w["head"], (h, c)

    def min_gru(x, state, w):
        z = sigmoid(x @ w["z"] + w["b"])
        h = (1 - z) * state[0] + z * (x @ w["h"])
        return h, (h,)

    def gru(x, h, w, gate):
        from_x = x @ w["ih"] + w["b"]
        gates = gate(from_x[:, : 2 * hidden] + h @ w["hh"][:, : 2 * hidden])
        z, r = xp.split(gates, 2, axis=-1)
        return z * h + (1 - z) * xp.tanh(
            from_x[:, 2 * hidden :] + (r * h) @ w["hh"][:, 2 * hidden :]
        )

    def hard_gru(x, state, w):
        h = gru(x, state[0], w, lambda z: xp.clip(0.2 * z + 0.5, 0, 1))
        return h, (h,)

    def amp(x, state, w):
        h, c = state
        i, f, g, o = xp.split(xp.concatenate([x, h], axis=-1) @ w["both"].T + w["b"], 4, axis=-1)
        c = sigmoid(f) * c + sigmoid(i) * xp.tanh(g)
        h = sigmoid(o) * xp.tanh(c)
        return h @ w["head"] + x, (h, c)

    def dense(x, state, w):
        logits = xp.maximum(x @ w["first"] + w["b"], 0) @ w["second"]
        shifted = logits - logits.max(axis=-1, keepdims=True)
        return shifted - xp.log(xp.exp(shifted).sum(axis=-1, keepdims=True)), ()

    def denoiser(x, state, w):
        features = xp.tanh(x @ w["in"])
        first = gru(features, state[0], w["first"], sigmoid)
        second = gru(xp.concatenate([features, first, x], axis=-1), state[1], w["second"], sigmoid)
        gains = sigmoid(xp.concatenate([first, second], axis=-1) @ w["out"])
        return gains * x, (first, second)

    one, two, head = (hidden,), (hidden, hidden), {"head": (hidden, inputs)}
    return {
        "rnn": Cell(rnn, matrices(1), one),
        "normed_lstm": Cell(normed_lstm, matrices(4) | head | {"gain": (4 * hidden,)}, two),
        "min_gru": Cell(min_gru, {"z": (inputs, hidden), "h": (inputs, hidden), "b": one}, one),
        "hard_gru": Cell(hard_gru, matrices(3), one),
        "amp": Cell(amp, {"both": (4 * hidden, inputs + hidden), "b": (4 * hidden,)} | head, two),
        "dense": Cell(dense, {"first": (inputs, hidden), "b": one, "second": (hidden, 5)}, ()),
        "denoiser": Cell(
            denoiser,
            {
                "in": (inputs, 6),
                "first": matrices(3, 6),
                "second": matrices(3, 6 + hidden + inputs),
                "out": (2 * hidden, inputs),
            },
            two,
        ),
    }


def drawn(shapes, rng):
    """Weights of these nested shapes."""
    return {
        key: drawn(shape, rng)
        if isinstance(shape, dict)
        else rng.standard_normal(shape) / np.sqrt(max(shape, default=1) or 1)
        for key, shape in shapes.items()
    }


def flat(weights, prefix=""):
    found = {}
    for key, value in weights.items():
        found |= (
            flat(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
        )
    return found


def looped(step, weights, x, state, lengths=None, reverse=False):
    """y and each array of the last state, from the step itself on real arrays."""
    lengths = np.full(x.shape[1], len(x)) if lengths is None else np.asarray(lengths)
    outputs = {}
    for t in range(len(x))[:: -1 if reverse else 1]:
        exists = (t < lengths)[:, None]
        y, after = step(x[t].copy(), tuple(part.copy() for part in state), weights)
        outputs[t] = np.where(exists, y, 0)
        state = [np.where(exists, new, old) for new, old in zip(after, state, strict=True)]
    return np.array([outputs[t] for t in range(len(x))]), *state


def trained(layer, x, state, dy, d_state, lengths=None):
    """Every output, then the gradients of x, the state and the weights."""
    (y, last), pullback = layer.vjp(x, state, lengths=lengths)
    dx, d_first, grads = pullback(dy, d_state)
    assert list(grads) == list(layer.state_dict())
    return [y, *last, dx, *d_first, *grads.values()]
