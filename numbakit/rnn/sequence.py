"""One engine's passes over a checked sequence: inference, and training with its tape."""

from dataclasses import dataclass

import numpy as np

from numbakit.cpu.memory import Arena, aligned_empty
from numbakit.cpu.rnn.pointwise import saved_width
from numbakit.indexmath import ceil_div
from numbakit.rnn.engine import Engine, Weights

_CONVERTED_ITEMS = 1 << 18  # of x at a time, so that a cast needs no memory that grows with T


def infer(engine: Engine, x: np.ndarray, state: np.ndarray) -> np.ndarray:
    """Advance `state` (S, B, H) in place over `x` (T, B, I), and return the outputs."""
    y = aligned_empty((*x.shape[:2], state.shape[2]), state.dtype)
    if not y.size:
        return y
    if x.dtype == y.dtype and x.strides[2] == y.itemsize and x.flags.aligned:
        engine.forward(x, state, y, None)
        return y
    chunk = ceil_div(_CONVERTED_ITEMS, x[0].size)
    for t in range(0, len(x), chunk):
        engine.forward(x[t : t + chunk].astype(y.dtype, order="C"), state, y[t : t + chunk], None)
    return y


@dataclass(frozen=True)
class Tape:
    """All that the backward pass reads, in memory that the caller never sees."""

    engine: Engine
    x: np.ndarray  # (T, B, I)
    hidden: np.ndarray  # (T + 1, B, H), from the initial state on
    saved: np.ndarray
    arena: Arena  # keeps the arrays above


def record(
    engine: Engine, x: np.ndarray, state: np.ndarray, arena: Arena
) -> tuple[np.ndarray, Tape]:
    """As `infer`, and keep a tape."""
    (steps, batch, _), hidden_size, dtype = x.shape, state.shape[2], state.dtype
    hidden = arena.allocate((steps + 1, batch, hidden_size), dtype)
    saved = arena.allocate((steps, batch, saved_width(engine.cell, dtype, hidden_size)), dtype)
    tape = Tape(engine, arena.allocate(x.shape, dtype), hidden, saved, arena)
    tape.x[...], hidden[0] = x, state[0]
    if saved.size:
        engine.forward(tape.x, state, hidden[1:], saved)
    return hidden[1:].copy(), tape


def pull_back(tape: Tape, dy: np.ndarray, d_state: np.ndarray) -> tuple[np.ndarray, Weights]:
    """Take `d_state` back to the start in place, and return the gradients of x and the weights."""
    engine, x, hidden = tape.engine, tape.x, tape.hidden
    if not dy.size:
        return np.zeros_like(x), Weights(*map(np.zeros_like, engine.weights))
    allocate = Arena(tape.arena.spares).allocate
    d_from_input, d_from_hidden = engine.backward(tape.saved, dy, d_state, allocate)
    rows = len(d_from_input)
    d_weight_ih, d_bias_ih = engine.weight_gradient(d_from_input, x.reshape(rows, -1), allocate)
    d_weight_hh, d_bias_hh = engine.weight_gradient(
        d_from_hidden, hidden[:-1].reshape(rows, -1), allocate
    )
    dx = engine.input_gradient(d_from_input).reshape(x.shape)
    return dx, Weights(d_weight_ih, d_weight_hh, d_bias_ih, d_bias_hh)
