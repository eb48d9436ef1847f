"""Workloads for step functions. Sizes are (T, B, I, H).

A cell is written in three parts, so that a peer can hoist the first and the last out of its loop.
numbakit gets them as one step, and has to find that out.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from scipy.special import expit

from .workloads import Shape, Workload, random_floats


class Cell(NamedTuple):
    shapes: dict[str, Shape]
    states: int
    before: Callable[[Any, Any], Any]  # from x and the weights
    within: Callable[[Any, Any, Any], tuple[Any, ...]]  # the next state, from that and the state
    after: Callable[[Any, Any, Any], Any] = lambda h, x, w: h

    def step(self, x: Any, state: Any, w: Any) -> tuple[Any, tuple[Any, ...]]:
        state = self.within(self.before(x, w), state, w)
        return self.after(state[0], x, w), state


def cells(inputs: int, hidden: int, xp: Any = np, sigmoid: Any = expit) -> dict[str, Cell]:
    def gated(gates: int) -> dict[str, Shape]:
        width = gates * hidden
        return {"ih": (inputs, width), "hh": (hidden, width), "b": (width,)}

    def linear(x: Any, w: Any) -> Any:
        return x @ w["ih"] + w["b"]

    def normed(v: Any) -> Any:
        return (v - v.mean(axis=-1, keepdims=True)) / xp.sqrt(v.var(axis=-1, keepdims=True) + 1e-5)

    def gates_to_state(sums: Any, c: Any, norm: Any = lambda c: c) -> tuple[Any, Any]:
        i, f, g, o = xp.split(sums, 4, axis=-1)
        c = sigmoid(f) * c + sigmoid(i) * xp.tanh(g)
        return sigmoid(o) * xp.tanh(norm(c)), c

    def rnn(from_x: Any, state: Any, w: Any) -> tuple[Any]:
        return (xp.tanh(from_x + state[0] @ w["hh"]),)

    def lstm(from_x: Any, state: Any, w: Any) -> tuple[Any, Any]:
        return gates_to_state(from_x + state[0] @ w["hh"], state[1])

    def normed_lstm(from_x: Any, state: Any, w: Any) -> tuple[Any, Any]:
        return gates_to_state(from_x + normed(state[0] @ w["hh"]) * w["gain"], state[1], normed)

    def min_gates(x: Any, w: Any) -> tuple[Any, Any]:
        z, candidate = xp.split(linear(x, w), 2, axis=-1)
        return 1 - sigmoid(z), sigmoid(z) * candidate

    def hard_gru(from_x: Any, state: Any, w: Any) -> tuple[Any]:
        (h,), split = state, 2 * hidden
        gates = xp.clip(0.2 * (from_x[:, :split] + h @ w["gates"]) + 0.5, 0, 1)
        z, r = xp.split(gates, 2, axis=-1)
        return (z * h + (1 - z) * xp.tanh(from_x[:, split:] + (r * h) @ w["hh"]),)

    return {
        "tanh RNN": Cell(gated(1), 1, linear, rnn),
        "LSTM step": Cell(gated(4), 2, linear, lstm),
        "layer-norm LSTM": Cell(
            gated(4) | {"gain": (4 * hidden,)},
            2,
            lambda x, w: normed(x @ w["ih"]) + w["b"],
            normed_lstm,
        ),
        "minGRU": Cell(
            {"ih": (inputs, 2 * hidden), "b": (2 * hidden,)},
            1,
            min_gates,
            lambda from_x, state, w: (from_x[0] * state[0] + from_x[1],),
        ),
        "hard GRU": Cell(
            gated(3) | {"gates": (hidden, 2 * hidden), "hh": (hidden, hidden)}, 1, linear, hard_gru
        ),
        "amp": Cell(
            gated(4) | {"head": (hidden, inputs)},
            2,
            linear,
            lstm,
            lambda h, x, w: h @ w["head"] + x,
        ),
    }


def _data(name: str, sizes: Shape) -> tuple[Any, ...]:
    """The cell, its name and sizes for a peer to make its own, the weights and x."""
    cell, rng, bound = cells(*sizes[2:])[name], np.random.default_rng(0), sizes[3] ** -0.5
    weights = {key: rng.uniform(-bound, bound, s).astype("f4") for key, s in cell.shapes.items()}
    return cell, name, sizes, weights, random_floats(*sizes[:3])


def _flops(name: str, sizes: Shape) -> int:
    matrices = [shape for shape in cells(*sizes[2:])[name].shapes.values() if len(shape) == 2]
    return 2 * sizes[0] * sizes[1] * sum(rows * columns for rows, columns in matrices)


def cell_inference(name: str, sizes: Shape) -> Workload:
    return Workload(
        f"{name} {sizes}", "cell", lambda: _data(name, sizes), flops=_flops(name, sizes)
    )


def cell_training(name: str, sizes: Shape) -> Workload:
    def data() -> tuple[Any, ...]:
        dy = random_floats(*sizes[:2], sizes[2 if name == "amp" else 3])[::-1].copy()
        return *_data(name, sizes), dy

    flops = 3 * _flops(name, sizes)
    return Workload(f"{name} training {sizes}", "cell_training", data, flops=flops)
