import itertools

import numpy as np
from scipy.special import expit

from asv_bench.benchmarks.workloads import Call

VERSION = np.__version__


def gather(table: np.ndarray, draws: list[np.ndarray], axis: int) -> Call:
    fresh = itertools.cycle(draws)
    return lambda: table.take(next(fresh), axis)


def gather_grad(grad: np.ndarray, indices: np.ndarray, shape: tuple[int, int]) -> Call:
    def call() -> np.ndarray:
        total = np.zeros(shape, grad.dtype)
        if shape[1] == 1:  # ufunc.at has a fast loop for vectors only
            np.add.at(total[:, 0], indices, grad[:, 0])
        else:
            np.add.at(total, indices, grad)
        return total

    return call


def lstm(weights: dict[str, np.ndarray], x: np.ndarray) -> Call:
    w_ih, w_hh, b_ih, b_hh = (np.ascontiguousarray(w.T) for w in weights.values())

    def call() -> np.ndarray:
        from_input = (x.reshape(-1, x.shape[2]) @ w_ih + (b_ih + b_hh)).reshape(*x.shape[:2], -1)
        y = np.empty((*x.shape[:2], len(w_hh)), x.dtype)
        h = c = np.zeros_like(y[0])
        for t, z in enumerate(from_input):
            i, f, g, o = np.split(z + h @ w_hh, 4, axis=1)
            c = expit(f) * c + expit(i) * np.tanh(g)
            y[t] = h = expit(o) * np.tanh(c)
        return y

    return call
