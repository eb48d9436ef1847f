"""Each cell's equations, written once, for numbers or vectors.

A step multiplies the input by `weight_ih` and the last hidden state by `weight_hh`, and adds the
biases. What follows is pointwise, and is all that tells one cell from another.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from numbakit.activations import sigmoid, tanh

Values = tuple[Any, ...]


@dataclass(frozen=True, eq=False)
class Cell:
    """What the engines need to know to run a cell.

    `forward(from_input, from_hidden, state)` takes a value per gate from each product, and gives
    the next state and the values to save. `backward(saved, dy, d_state)` gives the gradients of
    both products' gates and that of the previous state, leaving out what flows through `weight_hh`.
    """

    name: str
    gates: int
    states: tuple[str, ...]  # the hidden state, which is also the output, comes first
    saved: int
    forward: Callable[[Values, Values, Values], tuple[Values, Values]]
    backward: Callable[[Values, Any, Values], tuple[Values, Values, Values]]
    sums_products: bool  # the gates see only the products' sum, so both have one gradient

    def __str__(self) -> str:
        return self.name


def lstm_forward(from_input: Values, from_hidden: Values, state: Values) -> tuple[Values, Values]:
    c_prev = state[1]
    i = sigmoid(from_input[0] + from_hidden[0])
    f = sigmoid(from_input[1] + from_hidden[1])
    g = tanh(from_input[2] + from_hidden[2])
    o = sigmoid(from_input[3] + from_hidden[3])
    c = f * c_prev + i * g
    return (o * tanh(c), c), (i, f, g, o, c_prev)


def lstm_backward(saved: Values, dy: Any, d_state: Values) -> tuple[Values, Values, Values]:
    i, f, g, o, c_prev = saved
    squashed = tanh(f * c_prev + i * g)  # cheaper to compute again than to store
    dh = dy + d_state[0]
    dc = d_state[1] + dh * o * (1 - squashed * squashed)
    d_gates = (
        dc * g * i * (1 - i),
        dc * c_prev * f * (1 - f),
        dc * i * (1 - g * g),
        dh * squashed * o * (1 - o),
    )
    no_direct_path = o - o  # zero, as a number or a vector
    return d_gates, d_gates, (no_direct_path, dc * f)


LSTM_CELL = Cell("lstm", 4, ("h", "c"), 5, lstm_forward, lstm_backward, sums_products=True)
