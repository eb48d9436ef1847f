"""Its array operations serve CuPy and dpnp too, which copy its interface."""

import itertools
import sys
from typing import Any

import numpy as np
from scipy.special import expit

from asv_bench.benchmarks.copies import tiles_of
from asv_bench.benchmarks.workloads import Call, Points, Shape, Weights, in_turn
from asv_bench.peers import advance

VERSION = np.__version__


def _library(array: Any) -> Any:
    return sys.modules[type(array).__module__.partition(".")[0]]


def gather(table: np.ndarray, draws: list[np.ndarray], axis: int) -> Call:
    fresh = itertools.cycle(draws)
    return lambda: table.take(next(fresh), axis=axis)


def gather_grad(grad: np.ndarray, indices: np.ndarray, shape: tuple[int, int]) -> Call:
    xp = _library(grad)

    def call() -> np.ndarray:
        total = xp.zeros(shape, grad.dtype)
        if shape[1] == 1:  # ufunc.at has a fast loop for vectors only
            xp.add.at(total[:, 0], indices, grad[:, 0])
        else:
            xp.add.at(total, indices, grad)
        return total

    return call


def scatter_max(target: np.ndarray, indices: np.ndarray, updates: np.ndarray) -> Call:
    own = target.copy()
    into, values = (own[:, 0], updates[:, 0]) if own.shape[1] == 1 else (own, updates)
    return lambda: np.maximum.at(into, indices, values) or own


def gather_points(grid: np.ndarray, points: Points) -> Call:
    return lambda: grid[points]


def add_points(grid: np.ndarray, points: Points, updates: np.ndarray) -> Call:
    own, (rows, columns) = grid.copy(), points
    return lambda: np.add.at(own.ravel(), rows * own.shape[1] + columns, updates) or own


def strided_slice(x: np.ndarray, key: Any, order: Shape) -> Call:
    view = x.transpose(order)
    return lambda: view[key].copy("C")


def slice_grad(grad: np.ndarray, key: Any, shape: Shape) -> Call:
    def call() -> np.ndarray:
        result = _library(grad).zeros(shape, dtype=grad.dtype)
        result[key] = grad
        return result

    return call


def slice_assign(x: np.ndarray, key: Any, value: np.ndarray) -> Call:
    target = x.copy()
    return lambda: target.__setitem__(key, value) or target


def tile(x: np.ndarray, multiples: Shape) -> Call:
    return lambda: _library(x).tile(x, multiples)


def tile_grad(grad: np.ndarray, multiples: Shape, shape: Shape) -> Call:
    view, axes = tiles_of(grad, multiples, shape)
    return lambda: view.sum(axes)


def split(x: np.ndarray, num: int, axis: int) -> Call:
    return lambda: [part.copy("C") for part in _library(x).split(x, num, axis)]


def concat(parts: list[np.ndarray], axis: int) -> Call:
    return lambda: _library(parts[0]).concatenate(parts, axis=axis)


def new_shapes(operation: str, cases: list[tuple[Any, ...]]) -> Call:
    ways = {
        "strided_slice": lambda x, key: x[key].copy(),
        "gather": lambda table, indices: table.take(indices, 0),
        "concat": np.concatenate,
        "split": lambda x, sizes: [part.copy() for part in np.split(x, np.cumsum(sizes[:-1]))],
        "tile": np.tile,
    }
    return in_turn(ways[operation], cases)


def gemm(a: np.ndarray, b: np.ndarray) -> Call:
    return lambda: a @ b


def layer(cell: str, weights: Weights, x: np.ndarray) -> Call:
    w_ih, w_hh, b_ih, b_hh = (np.ascontiguousarray(w.T) for w in weights.values())

    def call() -> np.ndarray:
        from_input = (x.reshape(-1, x.shape[2]) @ w_ih + b_ih).reshape(*x.shape[:2], -1)
        y = np.empty((*x.shape[:2], len(w_hh)), x.dtype)
        state = (np.zeros_like(y[0]),) * 2
        for t, gates in enumerate(from_input):
            y[t], _ = state = advance(cell, np, expit, gates, state[0] @ w_hh + b_hh, *state)
        return y

    return call
