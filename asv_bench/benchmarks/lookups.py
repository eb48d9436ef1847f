"""Workloads for the lookups."""

import functools
import math
from typing import Any

import numpy as np

from .workloads import Shape, Workload, random_floats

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


def bags(reduce: str, count: int, length: int, shape: Shape, weighted: bool = False) -> Workload:
    """Their lengths are Poisson's."""

    def data() -> tuple[Any, ...]:
        rng = np.random.default_rng(4)
        offsets = np.cumsum([0, *rng.poisson(length, count)])
        draws = _draws(shape[0], offsets[-1], offsets[-1] * max(4 * shape[1], 64))
        weights = rng.random(offsets[-1], np.float32) if weighted else None
        return _table()[: math.prod(shape)].reshape(shape), list(draws), offsets, reduce, weights

    name = f"{'weighted ' * weighted}{reduce} of {count} bags of {length} from {shape}"
    return Workload(name, "gather_reduce", data, bytes=count * (length + 1) * 4 * shape[1])


def scatter_max(count: int, width: int, rows: int) -> Workload:
    def data() -> tuple[Any, ...]:
        indices = np.random.default_rng(5).integers(rows, size=count)
        return np.zeros((rows, width), np.float32), indices, random_floats(count, width)

    name = f"scatter max {count} x {width} into {rows}"
    return Workload(name, "scatter_max", data, bytes=count * (4 * width + 8))


def _points(count: int, shape: Shape) -> tuple[np.ndarray, ...]:
    return tuple(
        np.random.default_rng(size + n).integers(size, size=count)
        for n, size in enumerate(shape[:2])
    )


def gather_points(count: int, shape: Shape) -> Workload:
    name, size = f"gather {count} points of {shape}", count * (8 * math.prod(shape[2:]) + 16)
    return Workload(
        name, "gather_points", lambda: (random_floats(*shape), _points(count, shape)), size
    )


def add_points(count: int, shape: Shape) -> Workload:
    def data() -> tuple[Any, ...]:
        return np.zeros(shape, np.float32), _points(count, shape), random_floats(count)

    return Workload(f"add {count} points to {shape}", "add_points", data, bytes=20 * count)
