"""TensorFlow's LSTM block ops and their gradients."""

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
    i, cs, f, o, ci, co, h : ndarray, (B, H)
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

    Takes that op's arguments, its outputs but `h`, and the gradients of `cs` and `h`. TensorFlow
    ignores the clip, as this does by default; with the forward `cell_clip` the gradient is exact.

    Returns
    -------
    cs_prev_grad : ndarray, (B, H)
    dicfo : ndarray, (B, 4 * H)
        The gradient before the activations. That of ``[x, h_prev]`` is ``dicfo @ w.T``, and that of
        `w` is ``[x, h_prev].T @ dicfo``.
    wci_grad, wcf_grad, wco_grad : ndarray, (H,)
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

    Its outputs are (T, B, H), and zero from step `seq_len_max` on.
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


def block_lstm_grad(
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
    """The gradient of `block_lstm`: ``BlockLSTMGrad``.

    Takes that op's arguments, its outputs, and the gradients of `cs` and `h` at every step.
    TensorFlow ignores the clip, as this does by default; with the forward `cell_clip` the gradient
    is exact.

    Returns
    -------
    x_grad, cs_prev_grad, h_prev_grad, w_grad, wci_grad, wcf_grad, wco_grad, b_grad : ndarray
    """
    inputs = x, cs_prev, h_prev, w, wci, wcf, wco, b, i, cs, f, o, ci, co, h, cs_grad, h_grad
    return LSTMBlock("icfo", seq_len_max, inputs, use_peephole, cell_clip).gradients()


def block_lstm_grad_v2(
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
    """As `block_lstm_grad`, for `block_lstm_v2`: ``BlockLSTMGradV2``."""
    inputs = x, cs_prev, h_prev, w, wci, wcf, wco, b, i, cs, f, o, ci, co, h, cs_grad, h_grad
    return LSTMBlock("ifco", seq_len_max, inputs, use_peephole, cell_clip).gradients()
