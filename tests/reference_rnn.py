"""Recurrent layers in plain float64 NumPy, and their gradients by finite differences."""

import numpy as np
from scipy.special import expit


def lstm(weights, x, h, c):
    """Returns y and the last h and c."""
    w_ih, w_hh, b_ih, b_hh = (np.asarray(w, np.float64) for w in weights)
    y = np.empty((*x.shape[:2], w_hh.shape[1]))
    for t, x_t in enumerate(x):
        i, f, g, o = np.split(x_t @ w_ih.T + b_ih + h @ w_hh.T + b_hh, 4, axis=-1)
        c = expit(f) * c + expit(i) * np.tanh(g)
        y[t] = h = expit(o) * np.tanh(c)
    return y, h, c


def slope(function, array, direction, step=1e-5):
    """The derivative of `function()` as `array` moves along `direction`."""
    start, values = array.copy(), []
    for sign in (1, -1):
        array[...] = start + sign * step * direction
        values.append(function())
    array[...] = start
    return (values[0] - values[1]) / (2 * step)


def gradient(function, array):
    directions = np.eye(array.size).reshape(array.size, *array.shape)
    return np.reshape([slope(function, array, direction) for direction in directions], array.shape)
