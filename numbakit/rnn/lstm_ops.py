"""TensorFlow's LSTM block ops and their gradients."""

import functools
from collections import namedtuple
from collections.abc import Callable
from inspect import Parameter, Signature
from typing import Any, TypeVar

from numbakit.rnn.lstm_blocks import LSTMBlock, LSTMCellGradients, LSTMGradients, LSTMOutputs

Outputs = TypeVar("Outputs")


def _arrays(*names: str) -> list[Parameter]:
    return [Parameter(name, Parameter.POSITIONAL_OR_KEYWORD, annotation=Any) for name in names]


def _option(name: str, kind: type, default: Any = Parameter.empty) -> Parameter:
    return Parameter(name, Parameter.POSITIONAL_OR_KEYWORD, default=default, annotation=kind)


_STEPS = _option("seq_len_max", int)
_INPUTS = _arrays("x", "cs_prev", "h_prev", "w", "wci", "wcf", "wco", "b")
_PEEPHOLES_OFF, _CLIP_OFF = _option("use_peephole", bool, False), _option("cell_clip", float, 0.0)
_OPTIONS = _option("forget_bias", float, 1.0), _option("cell_clip", float, 3.0), _PEEPHOLES_OFF
_OUTPUTS = _arrays(*LSTMOutputs._fields)
_GRADIENTS = (
    *_arrays("cs_grad", "h_grad"),
    _option("use_peephole", bool),
    _CLIP_OFF.replace(kind=Parameter.KEYWORD_ONLY),
)


def _takes(*parameters: Parameter) -> Callable[[Callable[[Any], Outputs]], Callable[..., Outputs]]:
    """Give an op these parameters, which its body gets as one named tuple."""
    names = [each.name for each in parameters]
    defaults = [each.default for each in parameters if each.default is not each.empty]

    def define(body: Callable[[Any], Outputs]) -> Callable[..., Outputs]:
        signature = Signature(parameters, return_annotation=body.__annotations__["return"])
        given = namedtuple(body.__name__, names, defaults=defaults)  # type: ignore[misc]
        given.__new__.__qualname__ = body.__name__  # for its errors

        @functools.wraps(body)
        def op(*args: Any, **kwargs: Any) -> Outputs:
            if len(args) == len(names) and parameters[-1].kind == Parameter.KEYWORD_ONLY:
                raise TypeError(f"{body.__name__}() takes {names[-1]} only as a keyword")
            return body(given(*args, **kwargs))

        vars(op)["__signature__"] = signature
        return op

    return define


@_takes(*_INPUTS, *_OPTIONS)
def lstm_block_cell(given: Any) -> LSTMOutputs:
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
    return LSTMBlock("icfo", given).cell_forward()


@_takes(*_INPUTS, *_OUTPUTS[:-1], *_GRADIENTS)
def lstm_block_cell_grad(given: Any) -> LSTMCellGradients:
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
    return LSTMBlock("icfo", given).cell_gradients()


@_takes(_STEPS, *_INPUTS, *_OPTIONS)
def block_lstm(given: Any) -> LSTMOutputs:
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
    return LSTMBlock("icfo", given).forward()


@_takes(_STEPS, *_INPUTS, _CLIP_OFF, _PEEPHOLES_OFF)
def block_lstm_v2(given: Any) -> LSTMOutputs:
    """`block_lstm` with the gates in the order i, f, c, o and no forget bias: ``BlockLSTMV2``."""
    return LSTMBlock("ifco", given).forward()


@_takes(_STEPS, *_INPUTS, *_OUTPUTS, *_GRADIENTS)
def block_lstm_grad(given: Any) -> LSTMGradients:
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
    """
    return LSTMBlock("icfo", given).gradients()


@_takes(_STEPS, *_INPUTS, *_OUTPUTS, *_GRADIENTS)
def block_lstm_grad_v2(given: Any) -> LSTMGradients:
    """As `block_lstm_grad`, for `block_lstm_v2`: ``BlockLSTMGradV2``."""
    return LSTMBlock("ifco", given).gradients()
