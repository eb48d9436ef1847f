"""What the block ops share: their checks, and the tracing of their equations."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from numbakit.backends.interface import Backend
from numbakit.cells.gradients import gradients
from numbakit.cells.graph import replaced
from numbakit.cells.program import LOOP, Form, Kernel
from numbakit.cells.recurrence import SEQUENCES, Recurrence, Write, reads
from numbakit.cells.scheduling import program_of
from numbakit.cells.standins import Trace, Value
from numbakit.core.host import Array
from numbakit.plans.matrices import check_real
from numbakit.rnn.direction import with_contiguous_rows
from numbakit.rnn.inputs import as_reals

Pointwise = Callable[..., Sequence[Value]]


def sequences_of(trace: Trace, widths: Sequence[int]) -> list[Value]:
    """Stand-ins for the first arrays of a run."""
    return [Value(trace, reads(SEQUENCES + n, [width])[0]) for n, width in enumerate(widths)]


def written_after(count: int, results: Sequence[Value]) -> Recurrence:
    """Each result goes to an array of its own, after the `count` that are read."""
    return tuple(Write(SEQUENCES + n, 0, each.node) for n, each in enumerate(results, count))


def unknown_like(value: Value, gates: int) -> Value:
    """What went into some gates. A gradient op is not given it, and does not need it."""
    return Value(value.trace, reads(-1, [gates * value.node.width])[0])


def pulled_back(
    seeds: Iterable[tuple[Value, Value]],
    wanted: Sequence[Value],
    known: Iterable[tuple[Value, Value]],
) -> list[Value]:
    """Gradients, which use the values that the forward op returned for those in `known`."""
    found = gradients([(a.node, b.node) for a, b in seeds], [each.node for each in wanted])
    nodes = replaced(found, {value.node: given.node for value, given in known})
    return [Value(wanted[0].trace, node) for node in nodes]


@functools.lru_cache(maxsize=64)
def _kernel_of(
    function: Pointwise, settings: Any, widths: tuple[int, ...], dtype: np.dtype
) -> tuple[Kernel, list[int]]:
    results = function(settings, *sequences_of(Trace(dtype), widths))
    program = program_of(written_after(len(widths), results), Form(is_one_step=True))
    ((_, kernel),) = program.phases[LOOP]
    assert kernel
    return kernel, [each.node.width for each in results]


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
        kernel, widths = _kernel_of(function, settings, sizes, self.dtype)
        results = [self.backend.empty((self.batch, width), self.dtype) for width in widths]
        places = [*[results[0]] * SEQUENCES, *arrays, *results]  # it uses none of the first
        self.kernels.bind_kernel(kernel, places, self.batch)(0, 1)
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
