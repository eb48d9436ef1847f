"""What the block ops share: their checks, and the single step of a cell op."""

from typing import Any

import numpy as np

from numbakit.backends.engine import ForwardStage, StageWeights
from numbakit.backends.interface import Backend
from numbakit.cells.equations import Stage
from numbakit.core.host import Array
from numbakit.plans.matrices import check_real
from numbakit.rnn.inputs import as_reals


class Block:
    """A block op's input, previous output and first matrix, which fix its sizes and its dtype."""

    def __init__(
        self, backend: Backend, x: Any, rank: int, h_prev: Any, w: Any, w_name: str, gates: int
    ) -> None:
        self.backend, self.kernels = backend, backend.steps()
        x, h_prev = as_reals(backend, x, "x"), as_reals(backend, h_prev, "h_prev")
        w = as_reals(backend, w, w_name)
        check_real(w.dtype, w_name)
        if x.ndim != rank:
            raise ValueError(
                f"x must have shape {'(T, B, I)' if rank == 3 else '(B, I)'}, not {x.shape}"
            )
        self.batch, self.inputs = x.shape[-2:]
        if h_prev.ndim != 2 or len(h_prev) != self.batch:
            raise ValueError(f"h_prev must have shape ({self.batch}, H), not {h_prev.shape}")
        self.hidden, self.dtype = h_prev.shape[1], np.dtype(w.dtype.type)
        self.x, self.h_prev = x.astype(self.dtype, "C", copy=False), h_prev
        self.w = self.matrix(w, w_name, gates)

    def matrix(self, value: Any, name: str, gates: int) -> Array:
        shape = self.inputs + self.hidden, gates * self.hidden
        return as_reals(self.backend, value, name, shape).astype(self.dtype, "K", copy=False)

    def halves(self, matrix: Array) -> tuple[Array, Array]:
        """Its `weight_ih` and `weight_hh`."""
        return matrix[: self.inputs].T, matrix[self.inputs :].T

    def bias(self, value: Any, name: str, gates: int) -> Array:
        bias = as_reals(self.backend, value, name, (gates * self.hidden,))
        return bias.astype(self.dtype, "C", copy=False).reshape(gates, self.hidden)

    def one_step(
        self, stage: Stage, w: Array, constants: Array, operand: Array, planes: Array
    ) -> None:
        """Run a stage on `[x, operand] @ w`. `planes` holds what it saves, output, and memory."""
        backend, batch, saved = self.backend, self.batch, stage.saved
        products = backend.zeros((2 * batch, w.shape[1]), self.dtype)  # the input's half stays zero
        backend.gemm(np.concatenate((self.x, operand), 1), w, 1.0, 0.0, products[:batch])
        weights, tape = StageWeights(stage, None, w, constants), planes[:saved].swapaxes(0, 1)
        out, memory = planes[saved], planes[saved + 1 :]
        apply = self.kernels.bind_forward(ForwardStage(weights, memory, out, tape, products, None))
        apply(0, 0, batch, batch)

    def per_step(self, value: Any, name: str) -> Array:
        """An array with a value for each unit, laid out like `x`."""
        return as_reals(self.backend, value, name, (*self.x.shape[:-1], self.hidden))

    def per_row(self, value: Any, name: str) -> Array:
        return as_reals(self.backend, value, name, (self.batch, self.hidden))

    def zeros(self, *shape: int) -> Array:
        return self.backend.zeros(shape, self.dtype)

    def results(self, kind: Any, *arrays: Array) -> Any:
        """A named tuple of arrays for the user."""
        return kind._make(map(self.backend.result, arrays))


def as_tape(planes: Array) -> Array:
    """The (N, saved, H) view that engines take of a (saved, ..., H) array."""
    return planes.reshape(len(planes), -1, planes.shape[-1]).swapaxes(0, 1)
