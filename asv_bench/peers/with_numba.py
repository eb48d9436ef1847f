"""The loops that a user of Numba would write: on one thread, and with no check of an index."""

import functools
import itertools
from typing import Any

import numba
import numpy as np

from asv_bench.benchmarks.workloads import Call, Points

VERSION = numba.__version__


@numba.njit
def _reduce(table: Any, indices: Any, offsets: Any, reduce: str, weights: Any) -> np.ndarray:
    result = np.zeros((len(offsets) - 1, table.shape[1]), table.dtype)
    is_max, is_mean = reduce == "max", reduce == "mean"
    for bag, total in enumerate(result):
        first, last = offsets[bag], offsets[bag + 1]
        for n in range(first, last):
            row, weight = table[indices[n]], np.float32(1) if weights is None else weights[n]
            for k in range(len(row)):
                total[k] = (
                    max(total[k], row[k]) if is_max and n > first else total[k] + weight * row[k]
                )
        if is_mean and last > first:
            total /= np.float32(last - first)
    return result


def gather_reduce(table: Any, draws: list[Any], offsets: Any, reduce: str, weights: Any) -> Call:
    fresh = itertools.cycle(draws)
    return lambda: _reduce(table, next(fresh), offsets, reduce, weights)


@numba.njit
def _maximum_at(target: np.ndarray, indices: np.ndarray, updates: np.ndarray) -> np.ndarray:
    for n, row in enumerate(indices):
        for k in range(target.shape[1]):
            target[row, k] = max(target[row, k], updates[n, k])
    return target


def scatter_max(target: np.ndarray, indices: np.ndarray, updates: np.ndarray) -> Call:
    return functools.partial(_maximum_at, target.copy(), indices, updates)


@numba.njit
def _at_points(grid: np.ndarray, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    result = np.empty((len(rows), grid.shape[2]), grid.dtype)
    for n in range(len(rows)):
        for k in range(grid.shape[2]):
            result[n, k] = grid[rows[n], columns[n], k]
    return result


def gather_points(grid: np.ndarray, points: Points) -> Call:
    deep = grid.reshape(*grid.shape[:2], -1)
    return lambda: _at_points(deep, *points).reshape(-1, *grid.shape[2:])


@numba.njit
def _deposit(grid: np.ndarray, rows: Any, columns: Any, updates: np.ndarray) -> np.ndarray:
    for n, update in enumerate(updates):
        grid[rows[n], columns[n]] += update
    return grid


def add_points(grid: np.ndarray, points: Points, updates: np.ndarray) -> Call:
    return functools.partial(_deposit, grid.copy(), *points, updates)
