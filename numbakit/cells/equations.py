"""The built-in cells, as step functions on the weights of one direction, by PyTorch's names."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from numbakit.cells.graph import pointwise
from numbakit.cells.primitives import PRIMITIVES
from numbakit.cells.standins import Value

Activation = Callable[[Any], Any]
State = tuple[Any, ...]


def sigmoid(v: Any) -> Any:
    """SciPy's `expit`, which tracing then need not import."""
    if isinstance(v, Value):
        return v.owner.result(pointwise("sigmoid", v.node))
    return PRIMITIVES["sigmoid"].on_arrays(None, v)


ACTIVATIONS: dict[str, Activation] = {
    "tanh": np.tanh,
    "sigmoid": sigmoid,
    "relu": lambda v: np.where(v <= 0, 0, v),  # unlike `maximum`, it has no slope at 0
    "linear": lambda v: v,
    "softsign": lambda v: v / (1 + abs(v)),
    "hard_sigmoid": lambda v: np.clip(v / 6 + 0.5, 0, 1),
    "legacy_hard_sigmoid": lambda v: np.clip(0.2 * v + 0.5, 0, 1),
}


def _summed_products(x: Any, h: Any, w: Any) -> Any:
    from_input = x @ w["weight_ih"].T
    if "bias_ih" in w:
        from_input = from_input + (w["bias_ih"] + w["bias_hh"])
    return from_input + h @ w["weight_hh"].T


def _linear(v: Any, w: Any, side: str, rows: slice = slice(None)) -> Any:
    product = v @ w[f"weight_{side}"][rows].T
    return product + w[f"bias_{side}"][rows] if f"bias_{side}" in w else product


def rnn(x: Any, state: State, w: Any, *, squash: Activation) -> tuple[Any, State]:
    h = squash(_summed_products(x, state[0], w))
    return h, (h,)


class LSTMValues(NamedTuple):
    """Under the names that TensorFlow's ops return them by."""

    i: Any
    cs: Any
    f: Any
    o: Any
    ci: Any
    co: Any
    h: Any


def lstm_values(
    gates: State,
    c: Any,
    peepholes: Any = None,
    limit: Any = None,
    squash: Activation = np.tanh,
    gate: Activation = sigmoid,
) -> LSTMValues:
    """All that follows the products, whose parts `gates` has in the order i, f, g, o."""
    i, f, g, o = gates
    if peepholes is not None:
        i, f = i + peepholes[0] * c, f + peepholes[1] * c
    i, f, g = gate(i), gate(f), squash(g)
    c = f * c + i * g
    if limit is not None:
        c = np.clip(c, -limit, limit)
    o = gate(o if peepholes is None else o + peepholes[2] * c)
    squashed = squash(c)
    return LSTMValues(i, c, f, o, g, squashed, o * squashed)


def lstm(
    x: Any, state: State, w: Any, *, squash: Activation, gate: Activation, limit: float | None
) -> tuple[Any, State]:
    h, c = state
    gates = tuple(np.split(_summed_products(x, h, w), 4, axis=-1))
    values = lstm_values(gates, c, w.get("weight_ch"), limit, squash, gate)
    h = values.h @ w["weight_hr"].T if "weight_hr" in w else values.h
    return h, (h, values.cs)


def gru_update(candidate: Any, z: Any, h: Any) -> Any:
    return candidate + z * (h - candidate)


def gru(
    x: Any, state: State, w: Any, *, squash: Activation, gate: Activation, resets_after: bool
) -> tuple[Any, State]:
    (h,) = state
    gated, candidate = slice(2 * h.shape[-1]), slice(2 * h.shape[-1], None)
    from_input = _linear(x, w, "ih")
    from_hidden = _linear(h, w, "hh", slice(None) if resets_after else gated)
    r, z = np.split(gate(from_input[..., gated] + from_hidden[..., gated]), 2, axis=-1)
    reset = r * from_hidden[..., candidate] if resets_after else _linear(r * h, w, "hh", candidate)
    h = gru_update(squash(from_input[..., candidate] + reset), z, h)
    return h, (h,)
