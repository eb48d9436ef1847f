"""What the block ops share: their checks, and the single step of a cell op."""

from typing import Any

import numpy as np

from numbakit.cpu.blas import gemm
from numbakit.cpu.rnn.pointwise import bind_forward
from numbakit.rnn.arguments import as_reals
from numbakit.rnn.engine import StageWeights
from numbakit.rnn.gates import Stage


class Block:
    """A block op's input, previous output and first matrix, which fix its sizes and its dtype."""

    def __init__(self, x: Any, rank: int, h_prev: Any, w: Any, w_name: str, gates: int) -> None:
        x, h_prev, w = as_reals(x, "x"), as_reals(h_prev, "h_prev"), as_reals(w, w_name)
        if w.dtype.type not in (np.float32, np.float64):
            raise TypeError(f"{w_name} must be float32 or float64, not {w.dtype}")
        if x.ndim != rank:
            raise ValueError(
                f"x must have shape {'(T, B, I)' if rank == 3 else '(B, I)'}, not {x.shape}"
            )
        self.batch, self.inputs = x.shape[-2:]
        if h_prev.ndim != 2 or len(h_prev) != self.batch:
            raise ValueError(f"h_prev must have shape ({self.batch}, H), not {h_prev.shape}")
        self.hidden, self.dtype = h_prev.shape[1], np.dtype(w.dtype.type)
        self.x, self.h_prev = np.asarray(x, self.dtype, "C"), h_prev
        self.w = self.matrix(w, w_name, gates)

    def matrix(self, value: Any, name: str, gates: int) -> np.ndarray:
        shape = self.inputs + self.hidden, gates * self.hidden
        return np.asarray(as_reals(value, name, shape), self.dtype)

    def halves(self, matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Its `weight_ih` and `weight_hh`."""
        return matrix[: self.inputs].T, matrix[self.inputs :].T

    def bias(self, value: Any, name: str, gates: int) -> np.ndarray:
        bias = np.asarray(as_reals(value, name, (gates * self.hidden,)), self.dtype, "C")
        return bias.reshape(gates, self.hidden)

    def one_step(
        self,
        stage: Stage,
        w: np.ndarray,
        constants: np.ndarray,
        operand: np.ndarray,
        planes: np.ndarray,
    ) -> None:
        """Run a stage on `[x, operand] @ w`. `planes` holds what it saves, output, and memory."""
        batch, saved = self.batch, stage.saved
        products = np.zeros((2 * batch, w.shape[1]), self.dtype)  # the input's half stays zero
        gemm(np.concatenate((self.x, operand), 1), w, 1.0, 0.0, products[:batch])
        weights, tape = StageWeights(stage, None, w, constants), planes[:saved].swapaxes(0, 1)
        bind_forward(weights, planes[saved + 1 :], planes[saved], tape, products)(0, batch, batch)

    def per_step(self, value: Any, name: str) -> np.ndarray:
        """An array with a value for each unit, laid out like `x`."""
        return as_reals(value, name, (*self.x.shape[:-1], self.hidden))

    def per_row(self, value: Any, name: str) -> np.ndarray:
        return as_reals(value, name, (self.batch, self.hidden))


def as_tape(planes: np.ndarray) -> np.ndarray:
    """The (N, saved, H) view that engines take of a (saved, ..., H) array."""
    return planes.reshape(len(planes), -1, planes.shape[-1]).swapaxes(0, 1)
