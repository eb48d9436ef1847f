"""Linear algebra on small matrices, unrolled. It is all NumPy, which is traced in its turn.

As in JAX, a singular matrix gives infinities or NaN, where NumPy would raise.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from numbakit.cells.standins import (
    Trace,
    Value,
    refuse_across_rows,
    shapes_of,
    spells,
    stop_gradient,
)

MOST_ROWS = 8


class _Triangle(NamedTuple):
    """A matrix and its right-hand sides after Gaussian elimination."""

    lines: list[Any]  # each from its pivot on
    sign: Any  # of the permutation
    pivots: list[Any]  # none of which is 0


class SlogdetResult(NamedTuple):
    sign: Any
    logabsdet: Any


def _as_square(trace: Trace, name: str, a: Any) -> Any:
    matrix = trace.value_of(a).astype(trace.dtype)
    if matrix.has_rows and matrix.ndim == 2:
        refuse_across_rows(f"{name} of the shape {matrix.shape}")
    if matrix.ndim < 2 or matrix.shape[-2] != matrix.shape[-1]:
        raise ValueError(f"{name} takes square matrices, not the shape {matrix.shape}")
    if not 0 < (size := matrix.shape[-1]) <= MOST_ROWS:
        raise ValueError(f"{name} in a step takes from 1 to {MOST_ROWS} rows, not {size}")
    return matrix


def _eliminated(rest: Any) -> _Triangle:
    """With partial pivoting: each line in turn changes places with the first if it is larger.

    Below a pivot of 0 all is 0, so any other will do. With a tiny one, `det` gets its gradient.
    """
    sign: Any = 1.0
    lines, pivots, others = [], [], list(np.unstack(rest, axis=-2))
    tiny = np.finfo(rest.dtype).eps ** 2
    while others:
        first, *others = others
        for n, other in enumerate(others):
            swaps = abs(other[..., :1]) > abs(first[..., :1])
            first, others[n] = np.where(swaps, other, first), np.where(swaps, first, other)
            sign = np.where(swaps[..., 0], -sign, sign)
        pivot = first[..., :1] + (first[..., :1] == 0) * tiny
        others = [other[..., 1:] - other[..., :1] / pivot * first[..., 1:] for other in others]
        lines.append(first)
        pivots.append(pivot[..., 0])
    return _Triangle(lines, sign, pivots)


@spells(np.linalg.solve)
def _solve(trace: Trace, a: Any, b: Any) -> Any:
    a, given = _as_square(trace, "solve", a), trace.value_of(b)
    b, size = given[:, None] if given.ndim == 1 else given, a.shape[-1]
    if b.has_rows and b.ndim == 2:
        raise ValueError(f"solve takes {given.shape} for a matrix; for vectors, pass b[..., None]")
    if b.ndim < 2 or b.shape[-2] != size:
        raise ValueError(f"the shapes {shapes_of([a, given])} do not fit solve")
    stacks = np.where(True, a[..., :1], b[..., :1]).shape[:-1]
    both = np.concatenate([np.broadcast_to(v, (*stacks, v.shape[-1])) for v in (a, b)], axis=-1)
    found: list[Any] = []
    for line in reversed(_eliminated(both).lines):
        rest = line[..., 1 + len(found) :]
        for n, known in enumerate(found, 1):
            rest = rest - line[..., n : n + 1] * known
        found.insert(0, rest / line[..., :1])
    return np.stack(found, axis=-2)[..., 0] if given.ndim == 1 else np.stack(found, axis=-2)


@spells(np.linalg.inv)
def _inv(trace: Trace, a: Value) -> Any:
    return _solve(trace, a, np.eye(_as_square(trace, "inv", a).shape[-1]))


@spells(np.linalg.det)
def _det(trace: Trace, a: Value) -> Any:
    lines, sign, pivots = _eliminated(_as_square(trace, "det", a))
    result, is_singular = sign * math.prod(pivots), sum(line[..., 0] == 0 for line in lines)
    return result - np.where(is_singular, stop_gradient(result), 0)


@spells(np.linalg.slogdet)
def _slogdet(trace: Trace, a: Value) -> SlogdetResult:
    lines, sign, _ = _eliminated(_as_square(trace, "slogdet", a))
    for line in lines:
        sign = sign * np.sign(line[..., 0])
    return SlogdetResult(sign, sum(np.log(abs(line[..., 0])) for line in lines))


@spells(np.linalg.cholesky)
def _cholesky(trace: Trace, a: Value, *, upper: bool = False) -> Any:
    """As NumPy's, it reads only one triangle."""
    rest, columns = _as_square(trace, "cholesky", a), []
    rest = rest.mT if upper else rest
    for n in range(rest.shape[-1]):
        column = rest[..., 0] / np.sqrt(rest[..., :1, 0])
        columns.append(np.pad(column, [(0, 0)] * (column.ndim - 1) + [(n, 0)]))
        rest = rest[..., 1:, 1:] - column[..., 1:, None] * column[..., None, 1:]
    return np.stack(columns, axis=-2 if upper else -1)
