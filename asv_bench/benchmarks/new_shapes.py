"""Workloads whose every call has a shape or a key that no cache holds, as in a data loader."""

from collections.abc import Callable
from typing import Any

import numpy as np

from .workloads import CASES_AT_ONCE, Workload, random_floats

_CASES = 4000  # more than any cache keeps
_Arguments = tuple[Any, ...]


def _workload(name: str, operation: str, draw: Callable[..., Any]) -> Workload:
    def data() -> tuple[Any, ...]:
        rng, pool = np.random.default_rng(5), random_floats(50000, 64)
        return operation, [draw(rng, pool) for _ in range(_CASES)]

    return Workload(f"{CASES_AT_ONCE} new shapes: {name}", "new_shapes", data)


def _crop(rng: np.random.Generator, pool: np.ndarray, step: int = 1) -> _Arguments:
    image = pool.view(np.uint8).ravel()[: 500 * 500 * 3].reshape(500, 500, 3)
    top, left = rng.integers(1, 200, 2).tolist()
    height, width = rng.integers(100, 301, 2).tolist()
    start, stop = (left, left + width)[::step]
    return image, np.s_[top : top + height, start:stop:step]


def _tokens(rng: np.random.Generator, pool: np.ndarray) -> _Arguments:
    return pool, rng.integers(len(pool), size=rng.integers(4, 71, 2))


def _ragged_parts(rng: np.random.Generator, pool: np.ndarray) -> _Arguments:
    return ([pool[200 * n :][:size] for n, size in enumerate(rng.integers(1, 201, 32))],)


def _short_vectors(rng: np.random.Generator, pool: np.ndarray) -> _Arguments:
    return ([pool[n, :size] for n, size in enumerate(rng.integers(1, 65, 256))],)


def _ragged_sizes(rng: np.random.Generator, pool: np.ndarray) -> _Arguments:
    sizes = rng.integers(1, 201, 16).tolist()
    return pool[: sum(sizes)], sizes


def _tiling(rng: np.random.Generator, pool: np.ndarray) -> _Arguments:
    rows, columns = rng.integers(1, [201, 65])
    x = pool.ravel()[: rows * columns].reshape(rows, columns)
    return x, tuple(rng.integers(1, 6, 2).tolist())


NEW_SHAPES = [
    _workload("crop of (500, 500, 3) u1", "strided_slice", _crop),
    _workload("the crop, flipped", "strided_slice", lambda rng, pool: _crop(rng, pool, -1)),
    _workload("gather up to 70 x 70 rows", "gather", _tokens),
    _workload("concat 32 ragged parts", "concat", _ragged_parts),
    _workload("concat 256 short vectors", "concat", _short_vectors),
    _workload("split in 16 ragged parts", "split", _ragged_sizes),
    _workload("tile up to (200, 64) by (5, 5)", "tile", _tiling),
]
