"""Workloads for gather and its gradient."""

import functools
from typing import Any

import numpy as np

from .workloads import Workload, random_floats

TABLE_BYTES = 512 << 20


@functools.cache
def _table() -> np.ndarray:
    return np.random.default_rng(0).random(TABLE_BYTES // 4, np.float32)


def _draws(size: int, count: int, bytes_per_draw: int) -> np.ndarray:
    """Enough sets of indices that a row has left the cache before it comes round again."""
    sets = min(max(TABLE_BYTES // 2 // bytes_per_draw, 2), 2000)
    return np.random.default_rng(1).integers(size, size=(sets, count))


def gather_rows(count: int, width: int, ordered: bool = False, rows: int = 0) -> Workload:
    def data() -> tuple[Any, ...]:
        size = rows or len(_table()) // width
        draws = _draws(size, count, count * max(4 * width, 64))
        return (
            _table()[: size * width].reshape(size, width),
            list(np.sort(draws) if ordered else draws),
            0,
        )

    name = f"gather {count} x {width}" + " sorted" * ordered + f" of {rows}" * bool(rows)
    return Workload(name, "gather", data, bytes=count * (8 * width + 8))


def gather_columns(count: int, rows: int, columns: int) -> Workload:
    def data() -> tuple[Any, ...]:
        return random_floats(rows, columns), list(_draws(columns, count, 4 * rows * count)), 1

    name = f"gather {count} columns of {rows}x{columns}"
    return Workload(name, "gather", data, bytes=4 * rows * (columns + count))


def gather_grad(count: int, width: int, rows: int) -> Workload:
    def data() -> tuple[Any, ...]:
        indices = (np.random.default_rng(2).zipf(1.2, count) - 1) % rows
        return random_floats(count, width), indices, (rows, width)

    name = f"gather_grad {count} x {width} into {rows}"
    return Workload(name, "gather_grad", data, bytes=4 * width * (count + rows) + 8 * count)
