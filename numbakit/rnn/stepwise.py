"""The BLAS engine: a Python loop of one GEMM and one gate kernel per step."""

import numpy as np

from numbakit.cpu import gemm
from numbakit.cpu.memory import Allocate
from numbakit.cpu.rnn.pointwise import run_step
from numbakit.rnn.engine import Weights
from numbakit.rnn.gates import Cell

_CHUNK_ROWS = 512  # rows of x per input GEMM, which bounds the workspace


class BlasEngine:
    """An `Engine` that uses the weights as they are."""

    def __init__(self, cell: Cell, weights: Weights) -> None:
        self.cell, self.weights = cell, weights

    def forward(
        self, x: np.ndarray, state: np.ndarray, y: np.ndarray, saved: np.ndarray | None
    ) -> None:
        weight_ih, weight_hh, bias_ih, bias_hh = self.weights
        steps, batch, inputs = x.shape
        chunk, columns = min(max(_CHUNK_ROWS // batch, 1), steps), len(weight_ih)
        from_input = np.empty((chunk, batch, columns), y.dtype)
        from_hidden = np.empty((batch, columns), y.dtype)
        for t in range(steps):
            if t % chunk == 0:
                rows = x[t : t + chunk].reshape(-1, inputs)
                _linear(rows, weight_ih, bias_ih, from_input.reshape(-1, columns)[: len(rows)])
            _linear(state[0], weight_hh, bias_hh, from_hidden)
            keep = None if saved is None else saved[t]
            run_step(
                self.cell, from_input[t % chunk], from_hidden, state, y[t], keep, is_forward=True
            )

    def backward(
        self, saved: np.ndarray, dy: np.ndarray, d_state: np.ndarray, allocate: Allocate
    ) -> tuple[np.ndarray, np.ndarray]:
        weight = self.weights.weight_hh
        shape = 1 if self.cell.sums_products else 2, *dy.shape[:2], len(weight)
        d_gates = allocate(shape, dy.dtype)
        d_from_input, d_from_hidden = d_gates[0], d_gates[-1]
        for t in reversed(range(len(dy))):
            d_products = d_from_input[t], d_from_hidden[t]
            run_step(self.cell, *d_products, d_state, dy[t], saved[t], is_forward=False)
            gemm(d_from_hidden[t], weight, 1.0, 1.0, d_state[0])
        return d_from_input.reshape(-1, len(weight)), d_from_hidden.reshape(-1, len(weight))

    def input_gradient(self, d_gates: np.ndarray) -> np.ndarray:
        return _product(d_gates, self.weights.weight_ih)

    def weight_gradient(
        self, d_gates: np.ndarray, inputs: np.ndarray, allocate: Allocate
    ) -> tuple[np.ndarray, np.ndarray]:
        return _product(d_gates.T, inputs), d_gates.sum(0, np.float64).astype(d_gates.dtype)


def _linear(inputs: np.ndarray, weight: np.ndarray, bias: np.ndarray, out: np.ndarray) -> None:
    out[...] = bias
    gemm(inputs, weight.T, 1.0, 1.0, out)


def _product(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    out = np.empty((len(a), b.shape[1]), a.dtype)
    gemm(a, b, 1.0, 0.0, out)
    return out
