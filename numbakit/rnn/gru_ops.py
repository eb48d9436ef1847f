"""TensorFlow's GRU cell op and its gradient."""

from typing import Any, NamedTuple

import numpy as np

from numbakit.backends.choice import backend_of
from numbakit.cells.equations import gru_update, sigmoid
from numbakit.core.host import Array
from numbakit.rnn.blocks import Block


class GRUCellOutputs(NamedTuple):
    r: Array
    u: Array
    c: Array
    h: Array


class GRUCellGradients(NamedTuple):
    d_x: Array
    d_h_prev: Array
    d_c_bar: Array
    d_r_bar_u_bar: Array


def _gates(_: None, product: Any, bias: Any, h: Any) -> list[Any]:
    r, u = map(sigmoid, np.split(product + bias, 2, axis=-1))
    return [r, u, r * h]


def _update(_: None, product: Any, bias: Any, u: Any, h: Any) -> list[Any]:
    c = np.tanh(product + bias)
    return [c, gru_update(c, u, h)]


def _update_gradients(_: None, c: Any, u: Any, h: Any, d_h: Any) -> list[Any]:
    """Those of the candidate's product, of `u` and of `h`."""
    return [d_h * (1 - u) * (1 - c * c), d_h * (h - c), d_h * u]


def _gate_gradients(_: None, r: Any, u: Any, h: Any, d_u: Any, d_reset: Any) -> list[Any]:
    """Those of the gates' product, and of `h`."""
    return [np.hstack([d_reset * h * (r * (1 - r)), d_u * (u * (1 - u))]), d_reset * r]


def _others(block: Block, w_c: Any, b_ru: Any, b_c: Any) -> tuple[Array, Array, Array]:
    b_ru = block.vector(b_ru, "b_ru", 2)
    return block.matrix(w_c, "w_c", 1), b_ru, block.vector(b_c, "b_c")


def gru_block_cell(x: Any, h_prev: Any, w_ru: Any, w_c: Any, b_ru: Any, b_c: Any) -> GRUCellOutputs:
    """One step of a GRU whose reset gate acts before the recurrent product: ``GRUBlockCell``.

    >>> import numpy as np
    >>> from numbakit.rnn import gru_block_cell
    >>> gru_block_cell([[1.0]], [[2.0]], np.zeros((2, 2)), np.zeros((2, 1)), [0, 0], [0]).h
    array([[1.]])

    Parameters
    ----------
    x, h_prev : array_like
        (B, I) and (B, H).
    w_ru, w_c : array_like
        (I + H, 2 * H) and (I + H, H), with the input's rows first.
    b_ru, b_c : array_like
        (2 * H,) and (H,).

    Returns
    -------
    r, u, c, h : array, (B, H)
        The reset and update gates, the candidate, and ``u * h_prev + (1 - u) * c``.
    """
    block = Block(backend_of(x, h_prev, w_ru, w_c, b_ru, b_c), x, 2, h_prev, w_ru, "w_ru", 2)
    (w_c, b_ru, b_c), h_prev = _others(block, w_c, b_ru, b_c), block.h_prev
    if not h_prev.size:
        return block.results(GRUCellOutputs, *block.zeros(4, *h_prev.shape))
    product = block.product(block.after_x(h_prev), block.w)
    r, u, reset = block.pointwise(_gates, None, product, b_ru, h_prev)
    c, h = block.pointwise(_update, None, block.product(block.after_x(reset), w_c), b_c, u, h_prev)
    return block.results(GRUCellOutputs, r, u, c, h)


def gru_block_cell_grad(
    x: Any, h_prev: Any, w_ru: Any, w_c: Any, b_ru: Any, b_c: Any, r: Any, u: Any, c: Any, d_h: Any
) -> GRUCellGradients:
    """The gradient of `gru_block_cell`: ``GRUBlockCellGrad``.

    >>> import numpy as np
    >>> from numbakit.rnn import gru_block_cell, gru_block_cell_grad
    >>> inputs = [[1.0]], [[2.0]], np.zeros((2, 2)), np.zeros((2, 1)), [0, 0], [0]
    >>> r, u, c, h = gru_block_cell(*inputs)
    >>> gru_block_cell_grad(*inputs, r, u, c, d_h=[[1.0]]).d_h_prev
    array([[0.5]])

    Takes that op's arguments, its outputs `r`, `u` and `c`, and the gradient of `h`.

    Returns
    -------
    d_x, d_h_prev : array
    d_c_bar, d_r_bar_u_bar : array, (B, H) and (B, 2 * H)
        The gradients before the activations. Those of the weights are
        ``[x, r * h_prev].T @ d_c_bar`` and ``[x, h_prev].T @ d_r_bar_u_bar``.
    """
    backend = backend_of(x, h_prev, w_ru, w_c, b_ru, b_c, r, u, c, d_h)
    block = Block(backend, x, 2, h_prev, w_ru, "w_ru", 2)
    (w_c, _, _), h_prev, shape = _others(block, w_c, b_ru, b_c), block.h_prev, block.h_prev.shape
    r, u, c, d_h = map(block.per_row, (r, u, c, d_h), ("r", "u", "c", "d_h"))
    if not d_h.size:
        shapes = block.x.shape, shape, shape, (block.batch, 2 * block.hidden)
        return block.results(GRUCellGradients, *(block.zeros(*each) for each in shapes))
    of_x, of_h = np.s_[:, : block.inputs], np.s_[:, block.inputs :]
    d_c, d_u, kept = block.pointwise(_update_gradients, None, c, u, h_prev, d_h)
    through_c = block.product(d_c, w_c.T)
    d_ru, reset = block.pointwise(_gate_gradients, None, r, u, h_prev, d_u, through_c[of_h])
    through_ru = block.product(d_ru, block.w.T)
    d_x, d_h_prev = through_c[of_x] + through_ru[of_x], kept + reset + through_ru[of_h]
    return block.results(GRUCellGradients, d_x, d_h_prev, d_c, d_ru)
