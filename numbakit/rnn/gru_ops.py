"""TensorFlow's GRU cell op and its gradient."""

from typing import Any, NamedTuple

from numbakit.backends.choice import backend_of
from numbakit.backends.engine import Retreat, StageWeights, State
from numbakit.cells import equations
from numbakit.core.host import Array
from numbakit.rnn.blas_engine import BlasEngine
from numbakit.rnn.blocks import Block, as_tape

# A stage's planes are the three values that it saves, its output, and its memory: h and u.
_OUTPUT, _MEMORY, _PLANES = 3, 4, 6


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
    reset, update = block.backend.empty((2, _PLANES, block.batch, block.hidden), block.dtype)
    if reset.size:
        reset[_MEMORY:] = block.h_prev
        block.one_step(equations.RESET, w_ru, b_ru, reset[_MEMORY], reset)
        update[_MEMORY:] = reset[_MEMORY:]
        block.one_step(equations.UPDATE, w_c, b_c, reset[_OUTPUT], update)
    r, u, c, h = reset[0], reset[1], update[0], update[_OUTPUT]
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
    stages = zip(
        (equations.RESET, equations.UPDATE), _stage_arrays(block, w_c, b_ru, b_c), strict=True
    )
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
    run = Retreat(planes[6:], None, d_state, saved)
    (d_ru,), (d_c,) = engine.backward(run, backend.aligned_empty)
    d_x = engine.input_gradient(0, d_ru) + engine.input_gradient(1, d_c)
    return block.results(GRUCellGradients, d_x, d_state.hidden + d_state.memory[0], d_c, d_ru)
