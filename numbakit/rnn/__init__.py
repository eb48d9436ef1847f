"""TensorFlow's fused block ops, with the arguments, defaults and outputs of ``tf.raw_ops``.

They compute in the dtype of their weight matrix, float32 or float64; other arrays are cast to it.
Shapes: T steps, B batch, I inputs, H hidden.
"""

from numbakit.rnn.gru_ops import gru_block_cell, gru_block_cell_grad
from numbakit.rnn.lstm_ops import (
    block_lstm,
    block_lstm_grad,
    block_lstm_grad_v2,
    block_lstm_v2,
    lstm_block_cell,
    lstm_block_cell_grad,
)
from numbakit.rnn.streams import Stream

__all__ = [
    "Stream",
    "block_lstm",
    "block_lstm_grad",
    "block_lstm_grad_v2",
    "block_lstm_v2",
    "gru_block_cell",
    "gru_block_cell_grad",
    "lstm_block_cell",
    "lstm_block_cell_grad",
]
