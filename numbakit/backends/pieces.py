"""Cutting long work into pieces, between which Python answers Ctrl-C."""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

from numbakit.backends.engine import Ring, Run, Scattered
from numbakit.backends.interface import Backend
from numbakit.core.host import Array

PIECE_NS = 40_000_000  # of a thread's work, by estimates that can be several times too low
_PIECE_PRODUCTS = 1 << 32  # multiplications, which BLAS takes about as long for


class _Stretch(NamedTuple):
    """Some consecutive steps that have the same rows."""

    step: int
    steps: int
    rows: int
    first: int  # among the N rows of all steps


def _stretches(run: Run) -> Iterator[_Stretch]:
    if run.counts is None:
        yield _Stretch(0, run.steps, len(run.state), 0)
        return
    step = first = 0
    for rows, alike in itertools.groupby(run.counts.tolist()):
        yield _Stretch(step, steps := len(list(alike)), rows, first)
        step, first = step + steps, first + steps * rows


def _part_of(sequence: Any, stretch: _Stretch, times: slice, rows: slice) -> Any:
    if type(sequence) is Scattered:
        return Scattered(sequence.batch[stretch.step :][times], sequence.starts[rows])
    if type(sequence) is Ring:
        return Ring(sequence.slots[:, rows], sequence.clock, sequence.first + times.start)
    if sequence.ndim == 3:
        return sequence[times, rows]
    packed = sequence[stretch.first : stretch.first + stretch.steps * stretch.rows]
    return packed.reshape(stretch.steps, stretch.rows, packed.shape[1])[times, rows]


def pieces(run: Run, most_rows: int, splits_steps: bool = True) -> Iterator[Run]:
    """Runs that do the same in turn. Each goes forwards, and has the same rows at every step."""
    order = -1 if run.backwards else 1
    for stretch in list(_stretches(run))[::order]:
        most_steps = max(most_rows // stretch.rows, 1)
        at_once = min(most_rows, stretch.rows) if splits_steps else stretch.rows
        for start in range(0, stretch.steps, most_steps):
            steps = range(stretch.steps)[::order][start : start + most_steps]
            for row in range(0, stretch.rows, at_once):
                times, rows = as_slice(steps), slice(row, min(row + at_once, stretch.rows))
                sequences = [_part_of(each, stretch, times, rows) for each in run.sequences]
                yield Run(sequences, run.state[rows], len(steps))


def as_slice(steps: range) -> slice:
    return slice(steps.start, steps.stop if steps.stop >= 0 else None, steps.step)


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
