"""Cutting long work into pieces, between which Python answers Ctrl-C."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from numbakit.backends.engine import Counts, State
from numbakit.backends.interface import Backend
from numbakit.core.host import Array

PIECE_NS = 40_000_000  # of a thread's work, by estimates that can be several times too low
_PIECE_PRODUCTS = 1 << 32  # multiplications, which BLAS takes about as long for


class Piece(NamedTuple):
    """Some whole steps of a sequence, or some rows of one step."""

    steps: slice
    rows: slice
    packed: slice  # among the N rows of all steps
    counts: Counts

    def of(self, sequence: Array) -> Array:
        return sequence[self.packed] if sequence.ndim == 2 else sequence[self.steps, self.rows]

    def of_state(self, state: State) -> State:
        return State(state.hidden[self.rows], state.memory[:, self.rows])


def pieces(steps: int, batch: int, counts: Counts, most_rows: int) -> Iterator[Piece]:
    """In the order of the steps, and with no more than `most_rows` rows each."""
    step = first = 0
    while step < steps:
        rows = batch if counts is None else int(counts[step])
        times = slice(step, min(step + max(most_rows // rows, 1), steps))
        if rows <= most_rows:
            own = None if counts is None else counts[times]
            total = rows * (times.stop - step) if own is None else int(own.sum())
            yield Piece(times, slice(0, rows), slice(first, first + total), own)
        else:
            total = rows
            for start in range(0, rows, most_rows):
                stop = min(start + most_rows, rows)
                own = None if counts is None else np.array([stop - start], np.int64)
                yield Piece(times, slice(start, stop), slice(first + start, first + stop), own)
        step, first = times.stop, first + total


def multiply_in_pieces(backend: Backend, a: Array, b: Array, out: Array, beta: float = 0.0) -> None:
    """`out = a @ b + beta * out`, where the rows or the columns of `a` are those of all steps."""
    rows, depth = a.shape
    if rows * depth * b.shape[1] <= _PIECE_PRODUCTS or max(rows, depth) == 1:
        backend.gemm(a, b, 1.0, beta, out)
    elif rows > depth:
        multiply_in_pieces(backend, a[: rows // 2], b, out[: rows // 2], beta)
        multiply_in_pieces(backend, a[rows // 2 :], b, out[rows // 2 :], beta)
    else:
        multiply_in_pieces(backend, a[:, : depth // 2], b[: depth // 2], out, beta)
        multiply_in_pieces(backend, a[:, depth // 2 :], b[depth // 2 :], out, 1.0)
