"""TensorFlow's GRU cell op and its gradient."""

from typing import Any, NamedTuple

from numbakit.backend import Array, backend_of
from numbakit.rnn import gates
from numbakit.rnn.blocks import Block, as_tape
from numbakit.rnn.engine import StageWeights, State
from numbakit.rnn.stepwise import BlasEngine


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


def _stage_arrays(block: Block, w_c: Any, b_ru: Any, b_c: Any) -> list[tuple[Array, Array]]:
    """Each stage's matrix and bias."""
    return [
        (block.w, block.bias(b_ru, "b_ru", 2)),
        (block.matrix(w_c, "w_c", 1), block.bias(b_c, "b_c", 1)),
    ]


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
    (w_ru, b_ru), (w_c, b_c) = _stage_arrays(block, w_c, b_ru, b_c)
    first, second = block.backend.empty((2, 6, block.batch, block.hidden), block.dtype)
    if first.size:
        first[4:] = block.h_prev
        block.one_step(gates.RESET, w_ru, b_ru, first[4], first)
        second[4:] = first[4:]
        block.one_step(gates.UPDATE, w_c, b_c, first[3], second)
    return block.results(GRUCellOutputs, first[0], first[1], second[0], second[3])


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
    stages = zip((gates.RESET, gates.UPDATE), _stage_arrays(block, w_c, b_ru, b_c), strict=True)
    weights = [StageWeights(stage, *block.halves(w), b) for stage, (w, b) in stages]
    engine, shape = BlasEngine(backend, weights), block.h_prev.shape
    r, u, c, d_h = map(block.per_row, (r, u, c, d_h), ("r", "u", "c", "d_h"))
    if not d_h.size:
        shapes = block.x.shape, shape, shape, (block.batch, 2 * block.hidden)
        return block.results(GRUCellGradients, *(block.zeros(*each) for each in shapes))
    planes = backend.aligned_empty((7, *shape), block.dtype)
    for n, plane in enumerate((r, u, block.h_prev, c, u, block.h_prev, d_h)):
        planes[n] = plane
    d_state = State(block.zeros(*shape), block.zeros(2, *shape))
    saved = [as_tape(planes[:3]), as_tape(planes[3:6])]
    (d_ru,), (d_c,) = engine.backward(planes[6:], None, d_state, saved, backend.aligned_empty)
    d_x = engine.input_gradient(0, d_ru) + engine.input_gradient(1, d_c)
    return block.results(GRUCellGradients, d_x, d_state.hidden + d_state.memory[0], d_c, d_ru)
