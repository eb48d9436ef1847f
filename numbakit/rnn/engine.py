"""What runs one direction of one layer.

Shapes: T steps, B batch, I inputs, H hidden, G gates, S states.
"""

from typing import NamedTuple, Protocol

import numpy as np

from numbakit.cpu.memory import Allocate
from numbakit.rnn.gates import Cell


class Weights(NamedTuple):
    """Contiguous arrays in PyTorch's layout, which nobody changes once an engine has them."""

    weight_ih: np.ndarray  # (G * H, I)
    weight_hh: np.ndarray  # (G * H, H)
    bias_ih: np.ndarray  # (G * H,)
    bias_hh: np.ndarray  # (G * H,)


class Engine(Protocol):
    """Arrays have the weights' dtype, are not empty, and are contiguous unless noted.

    `allocate` gives working memory that lasts until the backward pass ends.
    """

    cell: Cell
    weights: Weights

    def forward(
        self, x: np.ndarray, state: np.ndarray, y: np.ndarray, saved: np.ndarray | None
    ) -> None:
        """Advance `state` (S, B, H) in place over `x` (T, B, I), which needs only contiguous rows.

        Fills `y` (T, B, H), and `saved` (T, B, `saved_width`) if given.
        """

    def backward(
        self, saved: np.ndarray, dy: np.ndarray, d_state: np.ndarray, allocate: Allocate
    ) -> tuple[np.ndarray, np.ndarray]:
        """Take `d_state` back in place; return the gradients (T * B, G * H) of both products."""

    def input_gradient(self, d_gates: np.ndarray) -> np.ndarray:
        """`d_gates @ weight_ih`, for the first result of `backward`."""

    def weight_gradient(
        self, d_gates: np.ndarray, inputs: np.ndarray, allocate: Allocate
    ) -> tuple[np.ndarray, np.ndarray]:
        """`d_gates.T @ inputs` and `d_gates.sum(0)`, for either result of `backward`."""
