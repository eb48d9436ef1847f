"""Recurrent layers in plain float64 NumPy, and their gradients by finite differences."""

import numpy as np
from scipy.special import expit

ACTIVATIONS = {
    "tanh": np.tanh,
    "sigmoid": expit,
    "relu": lambda v: np.maximum(v, 0),
    "linear": lambda v: v,
    "softsign": lambda v: v / (np.abs(v) + 1),
    "hard_sigmoid": lambda v: np.minimum(np.maximum(v + 3, 0), 6) / 6,
    "legacy_hard_sigmoid": lambda v: np.minimum(np.maximum(v + 2.5, 0), 5) / 5,
}


def _sums(w, x, h):
    return x @ w["weight_ih"].T + h @ w["weight_hh"].T + w.get("bias_ih", 0) + w.get("bias_hh", 0)


def rnn_step(w, x, h, activation="tanh", **_):
    return (ACTIVATIONS[activation](_sums(w, x, h)),)


def lstm_step(w, x, h, c, cell_clip=None, activation="tanh", gate_activation="sigmoid", **_):
    squash, gate = ACTIVATIONS[activation], ACTIVATIONS[gate_activation]
    peep_i, peep_f, peep_o = w.get("weight_ch", (0, 0, 0))
    i, f, g, o = np.split(_sums(w, x, h), 4, axis=-1)
    c = gate(f + peep_f * c) * c + gate(i + peep_i * c) * squash(g)
    c = c.clip(-cell_clip, cell_clip) if cell_clip else c
    h = gate(o + peep_o * c) * squash(c)
    return h @ w["weight_hr"].T if "weight_hr" in w else h, c


def gru_step(w, x, h, reset_after=True, activation="tanh", gate_activation="sigmoid", **_):
    def hidden_gates(h):
        return np.split(h @ w["weight_hh"].T + w.get("bias_hh", 0), 3, axis=-1)

    squash, gate = ACTIVATIONS[activation], ACTIVATIONS[gate_activation]
    from_x = np.split(x @ w["weight_ih"].T + w.get("bias_ih", 0), 3, axis=-1)
    from_h = hidden_gates(h)
    r, z = gate(from_x[0] + from_h[0]), gate(from_x[1] + from_h[1])
    n = squash(from_x[2] + (r * from_h[2] if reset_after else hidden_gates(r * h)[2]))
    return (z * h + (1 - z) * n,)


def run(weights, x, state, lengths=None, **options):
    """y and each array of the last state, for time-major `x` and a tuple `state`."""
    gates, last = len(weights["weight_ih_l0"]) // state[-1].shape[-1], []
    step = {1: rnn_step, 3: gru_step, 4: lstm_step}[gates]
    lengths = np.full(x.shape[1], len(x)) if lengths is None else np.asarray(lengths)
    sides = ["", "_reverse"] if options.get("bidirectional") else [""]
    for layer in range(options.get("num_layers", 1)):
        halves = []
        for side in sides:
            end = f"_l{layer}{side}"
            named = {
                k.removesuffix(end): w.astype(float) for k, w in weights.items() if k.endswith(end)
            }
            now = [part[len(last)].astype(float) for part in state]
            y = np.zeros((*x.shape[:2], now[0].shape[1]))
            for t in range(len(x))[:: -1 if side or options.get("reverse") else 1]:
                rows = t < lengths
                after = step(named, x[t, rows], *(part[rows] for part in now), **options)
                for part, new in zip(now, after, strict=True):
                    part[rows] = new
                y[t, rows] = after[0]
            halves.append(y)
            last.append(now)
        x = np.concatenate(halves, axis=2)
    return x, *map(np.array, zip(*last, strict=True))


def slope(function, array, direction, step=1e-5):
    """The derivative of `function()` as `array` moves along `direction`."""
    start, values = array.copy(), []
    for sign in (1, -1):
        array[...] = start + sign * step * direction
        values.append(function())
    array[...] = start
    return (values[0] - values[1]) / (2 * step)


def gradient(function, array):
    directions = np.eye(array.size).reshape(array.size, *array.shape)
    return np.reshape([slope(function, array, direction) for direction in directions], array.shape)
