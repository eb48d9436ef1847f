"""What the block ops share: their checks, and the running of their step functions."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from numbakit.backends.interface import Backend
from numbakit.cells.compiling import program_of
from numbakit.cells.passes import inference_of
from numbakit.cells.program import Form, Program
from numbakit.cells.recurrence import SEQUENCES, Step
from numbakit.cells.standins import Trace
from numbakit.cells.structure import Structure
from numbakit.cells.tracing import trace_step
from numbakit.core.host import Array
from numbakit.core.scalars import Shape
from numbakit.plans.matrices import check_real
from numbakit.rnn.direction import with_contiguous_rows
from numbakit.rnn.inputs import as_reals

Pointwise = Callable[..., Sequence[Any]]


@functools.lru_cache(maxsize=128)
def traced(
    function: Any, settings: Any, widths: Shape, dtype: np.dtype, state: Shape = (), w: Shape = ()
) -> Step:
    """For `function(settings, inputs, state, w)`, which has several inputs and outputs."""

    def step(inputs: Any, before: Any, weights: Any) -> Any:
        outputs, after = function(settings, inputs, before, weights["w"])
        return dict(enumerate(outputs)), after

    inputs, before = map(Structure.of_several, (widths, state))
    return trace_step(step, {"w": w}, inputs, before, Trace(dtype))[0]


def _without_state(settings: tuple[Pointwise, Any], inputs: Any, state: Any, w: Any) -> Any:
    return settings[0](settings[1], *inputs), state


@functools.lru_cache(maxsize=64)
def _program_of(function: Pointwise, settings: Any, *sizes: Any) -> tuple[Program, list[int]]:
    step = traced(_without_state, (function, settings), *sizes)
    program = program_of(inference_of(step), Form(is_one_step=True))
    assert not any(program.widths.values()), "it needs working memory"
    return program, [each.size for each in step.outputs]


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

    def vector(self, value: Any, name: str, gates: int = 1) -> Array:
        return as_reals(self.backend, value, name, (gates * self.hidden,))

    def after_x(self, h: Array) -> Array:
        """`[x, h]`, for a cell op."""
        both = self.backend.empty((self.batch, self.inputs + self.hidden), self.dtype)
        both[:, : self.inputs], both[:, self.inputs :] = self.x, h
        return both

    def product(self, a: Array, b: Array) -> Array:
        out = self.backend.empty((len(a), b.shape[1]), self.dtype)
        self.backend.gemm(a, b, 1.0, 0.0, out)
        return out

    def pointwise(self, function: Pointwise, settings: Any, *given: Array) -> list[Array]:
        """The (B, n) results of `function(settings, *given)`, whose arrays are (B, n) or (n,)."""
        arrays = [with_contiguous_rows(array, self.dtype) for array in given]
        sizes = tuple([array.shape[-1] for array in arrays])
        program, widths = _program_of(function, settings, sizes, self.dtype)
        results = [self.backend.empty((self.batch, width), self.dtype) for width in widths]
        places = [*[results[0]] * SEQUENCES, *arrays, *results]  # it uses none of the first
        self.kernels.bind_kernel(program, program.kernels[0], places, self.batch)(0, 1)
        return results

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
