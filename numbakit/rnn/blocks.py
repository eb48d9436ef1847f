"""The checks that the block ops share."""

from typing import Any

import numpy as np

from numbakit.rnn.arguments import as_reals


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
        self.x, self.h_prev = np.require(x, self.dtype, ["C", "A"]), h_prev
        self.w = self.matrix(w, w_name, gates)

    def matrix(self, value: Any, name: str, gates: int) -> np.ndarray:
        shape = self.inputs + self.hidden, gates * self.hidden
        return np.asarray(as_reals(value, name, shape), self.dtype)

    def halves(self, matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Its `weight_ih` and `weight_hh`."""
        return matrix[: self.inputs].T, matrix[self.inputs :].T

    def bias(self, value: Any, name: str, gates: int) -> np.ndarray:
        return as_reals(value, name, (gates * self.hidden,)).reshape(gates, self.hidden)

    def per_step(self, value: Any, name: str) -> np.ndarray:
        """An array with a value for each unit, laid out like `x`."""
        return as_reals(value, name, (*self.x.shape[:-1], self.hidden))

    def per_row(self, value: Any, name: str) -> np.ndarray:
        return as_reals(value, name, (self.batch, self.hidden))


def as_tape(planes: np.ndarray) -> np.ndarray:
    """The (N, saved, H) view that engines take of a (saved, ..., H) array."""
    return planes.reshape(len(planes), -1, planes.shape[-1]).swapaxes(0, 1)
