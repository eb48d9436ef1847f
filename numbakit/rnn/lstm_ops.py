"""TensorFlow's LSTM block ops and their gradients."""

from collections.abc import Callable
from typing import Any

from numbakit.rnn.lstm_blocks import (
    ONE_STEP,
    LSTMBlock,
    LSTMCellGradients,
    LSTMGradients,
    LSTMOutputs,
)


def lstm_block_cell(
    x: Any,
    cs_prev: Any,
    h_prev: Any,
    w: Any,
    wci: Any,
    wcf: Any,
    wco: Any,
    b: Any,
    forget_bias: float = 1.0,
    cell_clip: float = 3.0,
    use_peephole: bool = False,
) -> LSTMOutputs:
    """One step of an LSTM: ``LSTMBlockCell``.

    >>> import numpy as np
    >>> from numbakit.rnn import lstm_block_cell
    >>> w, b, unused = np.zeros((2, 4)), np.zeros(4), [0]
    >>> lstm_block_cell([[0]], [[10]], [[0]], w, unused, unused, unused, b).cs
    array([[3.]])

    Parameters
    ----------
    x, cs_prev, h_prev : array_like
        (B, I), (B, H) and (B, H).
    w, b : array_like
        (I + H, 4 * H) with the input's rows first, and (4 * H,). The gates' order is i, c, f, o.
    wci, wcf, wco : array_like, (H,)
        The peepholes, whose values count only with `use_peephole`.
    forget_bias : float
        Is added to the forget gate's bias.
    cell_clip : float
        Keeps `cs` within plus or minus this, unless it is 0 or less.
    use_peephole : bool

    Returns
    -------
    i, cs, f, o, ci, co, h : array, (B, H)
        The input gate, the cell, the forget and output gates, the candidate, ``tanh(cs)``, and the
        output.
    """
    inputs = x, cs_prev, h_prev, w, wci, wcf, wco, b
    return LSTMBlock("icfo", ONE_STEP, inputs, use_peephole, cell_clip, forget_bias).cell_forward()


def lstm_block_cell_grad(
    x: Any,
    cs_prev: Any,
    h_prev: Any,
    w: Any,
    wci: Any,
    wcf: Any,
    wco: Any,
    b: Any,
    i: Any,
    cs: Any,
    f: Any,
    o: Any,
    ci: Any,
    co: Any,
    cs_grad: Any,
    h_grad: Any,
    use_peephole: bool,
    *,
    cell_clip: float = 0.0,
) -> LSTMCellGradients:
    """The pointwise part of the gradient of `lstm_block_cell`: ``LSTMBlockCellGrad``.

    >>> import numpy as np
    >>> from numbakit.rnn import lstm_block_cell, lstm_block_cell_grad
    >>> inputs = [[0]], [[10]], [[0]], np.zeros((2, 4)), [0], [0], [0], np.zeros(4)
    >>> given = *inputs, *lstm_block_cell(*inputs)[:-1], [[1]], [[0]], False
    >>> lstm_block_cell_grad(*given).cs_prev_grad.round(2)
    array([[0.73]])
    >>> lstm_block_cell_grad(*given, cell_clip=3).cs_prev_grad
    array([[0.]])

    Takes that op's arguments, its outputs but `h`, and the gradients of `cs` and `h`. TensorFlow
    ignores the clip, as this does by default; with the forward `cell_clip` the gradient is exact.

    Returns
    -------
    cs_prev_grad : array, (B, H)
    dicfo : array, (B, 4 * H)
        The gradient before the activations. That of ``[x, h_prev]`` is ``dicfo @ w.T``, and that of
        `w` is ``[x, h_prev].T @ dicfo``.
    wci_grad, wcf_grad, wco_grad : array, (H,)
    """
    inputs = x, cs_prev, h_prev, w, wci, wcf, wco, b, i, cs, f, o, ci, co, cs_grad, h_grad
    return LSTMBlock("icfo", ONE_STEP, inputs, use_peephole, cell_clip).cell_gradients()


def block_lstm(
    seq_len_max: int,
    x: Any,
    cs_prev: Any,
    h_prev: Any,
    w: Any,
    wci: Any,
    wcf: Any,
    wco: Any,
    b: Any,
    forget_bias: float = 1.0,
    cell_clip: float = 3.0,
    use_peephole: bool = False,
) -> LSTMOutputs:
    """`lstm_block_cell` over the first `seq_len_max` steps of `x` (T, B, I): ``BlockLSTM``.

    >>> import numpy as np
    >>> from numbakit.rnn import block_lstm
    >>> x, state, w, unused = np.ones((3, 1, 1)), [[0]], np.ones((2, 4)), [0]
    >>> block_lstm(2, x, state, state, w, unused, unused, unused, np.zeros(4)).h.ravel().round(2)
    array([0.37, 0.67, 0.  ])

    Returns
    -------
    i, cs, f, o, ci, co, h : array, (T, B, H)
        Zero from step `seq_len_max` on.
    """
    inputs = x, cs_prev, h_prev, w, wci, wcf, wco, b
    return LSTMBlock("icfo", seq_len_max, inputs, use_peephole, cell_clip, forget_bias).forward()


def block_lstm_v2(
    seq_len_max: int,
    x: Any,
    cs_prev: Any,
    h_prev: Any,
    w: Any,
    wci: Any,
    wcf: Any,
    wco: Any,
    b: Any,
    cell_clip: float = 0.0,
    use_peephole: bool = False,
) -> LSTMOutputs:
    """`block_lstm` with the gates in the order i, f, c, o and no forget bias: ``BlockLSTMV2``."""
    inputs = x, cs_prev, h_prev, w, wci, wcf, wco, b
    return LSTMBlock("ifco", seq_len_max, inputs, use_peephole, cell_clip).forward()


def _gradient_op(name: str, order: str, doc: str) -> Callable[..., LSTMGradients]:
    def op(
        seq_len_max: int,
        x: Any,
        cs_prev: Any,
        h_prev: Any,
        w: Any,
        wci: Any,
        wcf: Any,
        wco: Any,
        b: Any,
        i: Any,
        cs: Any,
        f: Any,
        o: Any,
        ci: Any,
        co: Any,
        h: Any,
        cs_grad: Any,
        h_grad: Any,
        use_peephole: bool,
        *,
        cell_clip: float = 0.0,
    ) -> LSTMGradients:
        inputs = x, cs_prev, h_prev, w, wci, wcf, wco, b, i, cs, f, o, ci, co, h, cs_grad, h_grad
        return LSTMBlock(order, seq_len_max, inputs, use_peephole, cell_clip).gradients()

    op.__name__, op.__qualname__, op.__doc__ = name, name, doc
    return op


block_lstm_grad = _gradient_op(
    "block_lstm_grad",
    "icfo",
    """The gradient of `block_lstm`: ``BlockLSTMGrad``.

    >>> import numpy as np
    >>> from numbakit.rnn import block_lstm, block_lstm_grad
    >>> x, state, w, unused = np.ones((3, 1, 1)), [[0]], np.ones((2, 4)), [0]
    >>> inputs = 3, x, state, state, w, unused, unused, unused, np.zeros(4)
    >>> outputs = block_lstm(*inputs)
    >>> cs_grad, h_grad = np.zeros((3, 1, 1)), np.ones((3, 1, 1))
    >>> block_lstm_grad(*inputs, *outputs, cs_grad, h_grad, False, cell_clip=3).w_grad.shape
    (2, 4)

    Takes that op's arguments, its outputs, and the gradients of `cs` and `h` at every step.
    TensorFlow ignores the clip, as this does by default; with the forward `cell_clip` the gradient
    is exact.

    Returns
    -------
    x_grad, cs_prev_grad, h_prev_grad, w_grad, wci_grad, wcf_grad, wco_grad, b_grad : array
    """,
)
block_lstm_grad_v2 = _gradient_op(
    "block_lstm_grad_v2", "ifco", "As `block_lstm_grad`, for `block_lstm_v2`: ``BlockLSTMGradV2``."
)
