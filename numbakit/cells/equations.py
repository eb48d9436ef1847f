"""Each cell's equations, written once, for numbers or vectors.

A step of a cell is one or two *stages*. A stage multiplies the last stage's output by a matrix, and
usually the step's input by another. What follows is pointwise, and is all that tells one cell from
another. The last stage's output is the hidden state.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from numbakit.cells.activations import clip, sigmoid, tanh, unless_clipped

Values = tuple[Any, ...]

_FINITE = 3e38  # unused peepholes are 0, which times an infinite cell would be NaN


@dataclass(frozen=True, eq=False)
class Stage:
    """What the engines need to know to run a stage. The numbers count values for each unit.

    `forward(gates, memory, extras)` gives the output, the next memory and the values to save.
    `backward(saved, d_output, d_memory, extras)` gives the gradients of the gates and the memory.
    """

    name: str
    forward: Callable[[Values, Values, Values], tuple[Any, Values, Values]]
    backward: Callable[[Values, Any, Values, Values], tuple[Values, Values]]
    gates: int
    memory: int  # carried from stage to stage with no product
    saved: int
    extras: int = 0  # weights that act pointwise
    d_extras: int = 0  # their gradients, which add up after those of the memory
    takes_input: bool = True
    sums_products: bool = True  # if not, `gates` has the input's product and then the other

    @property
    def products(self) -> int:
        """How many the equations see, each with a bias and a gradient of its own."""
        return 1 if self.sums_products else 2

    def __str__(self) -> str:
        return self.name


@dataclass(frozen=True, eq=False)
class Cell:
    stages: tuple[Stage, ...]
    states: tuple[str, ...]  # what the user sees; the memory begins with the last of them


def lstm_forward(gates: Values, memory: Values, extras: Values) -> tuple[Any, Values, Values]:
    i, f, g, o = sigmoid(gates[0]), sigmoid(gates[1]), tanh(gates[2]), sigmoid(gates[3])
    c_prev = memory[0]
    c = f * c_prev + i * g
    return o * tanh(c), (c,), (i, f, g, o, c_prev)


def lstm_gate_gradients(dc: Any, i: Any, f: Any, g: Any, c_prev: Any) -> Values:
    return dc * g * i * (1 - i), dc * c_prev * f * (1 - f), dc * i * (1 - g * g)


def lstm_backward(
    saved: Values, dh: Any, d_memory: Values, extras: Values
) -> tuple[Values, Values]:
    i, f, g, o, c_prev = saved
    squashed = tanh(f * c_prev + i * g)  # cheaper to compute again than to store
    dc = d_memory[0] + dh * o * (1 - squashed * squashed)
    di, df, dg = lstm_gate_gradients(dc, i, f, g, c_prev)
    return (di, df, dg, dh * squashed * o * (1 - o)), (dc * f,)


def peephole_forward(gates: Values, memory: Values, extras: Values) -> tuple[Any, Values, Values]:
    """An LSTM whose gates see the cell, which is clipped."""
    c_prev = memory[0]
    peep_i, peep_f, peep_o, limit = extras
    seen = clip(c_prev, _FINITE)
    i, f = sigmoid(gates[0] + peep_i * seen), sigmoid(gates[1] + peep_f * seen)
    g = tanh(gates[2])
    c = clip(f * c_prev + i * g, limit)
    o, squashed = sigmoid(gates[3] + peep_o * clip(c, _FINITE)), tanh(c)
    return o * squashed, (c,), (i, c, f, o, g, squashed, c_prev)


def peephole_backward(
    saved: Values, dh: Any, d_memory: Values, extras: Values
) -> tuple[Values, Values]:
    i, c, f, o, g, squashed, c_prev = saved
    peep_i, peep_f, peep_o, limit = extras
    dc, d_peep_i, d_peep_f, d_peep_o = d_memory
    do = dh * squashed * o * (1 - o)
    dc = dc + dh * o * (1 - squashed * squashed) + do * peep_o
    dc = unless_clipped(dc, f * c_prev + i * g, limit)
    di, df, dg = lstm_gate_gradients(dc, i, f, g, c_prev)
    dc_prev = dc * f + di * peep_i + df * peep_f
    d_peepholes = d_peep_i + di * c_prev, d_peep_f + df * c_prev, d_peep_o + do * c
    return (di, df, dg, do), (dc_prev, *d_peepholes)


def projection_forward(gates: Values, memory: Values, extras: Values) -> tuple[Any, Values, Values]:
    return gates[0], (), ()


def projection_backward(
    saved: Values, dh: Any, d_memory: Values, extras: Values
) -> tuple[Values, Values]:
    return (dh,), ()


def gru_forward(gates: Values, memory: Values, extras: Values) -> tuple[Any, Values, Values]:
    """The reset gate acts after the recurrent product."""
    input_r, input_z, input_n, hidden_r, hidden_z, hidden_n = gates
    r, z = sigmoid(input_r + hidden_r), sigmoid(input_z + hidden_z)
    n = tanh(input_n + r * hidden_n)
    change = memory[0] - n
    h = n + z * change
    return h, (h,), (r, z, n, hidden_n, change)


def gru_backward(saved: Values, dh: Any, d_memory: Values, extras: Values) -> tuple[Values, Values]:
    r, z, n, hidden_n, change = saved
    dh = dh + d_memory[0]
    dn = dh * (1 - z) * (1 - n * n)
    dr, dz = dn * hidden_n * r * (1 - r), dh * change * z * (1 - z)
    return (dr, dz, dn, dr, dz, dn * r), (dh * z,)


def reset_forward(gates: Values, memory: Values, extras: Values) -> tuple[Any, Values, Values]:
    """The first half of a GRU whose reset gate acts before the recurrent product."""
    r, z, h_prev = sigmoid(gates[0]), sigmoid(gates[1]), memory[0]
    return r * h_prev, (h_prev, z), (r, z, h_prev)


def reset_backward(
    saved: Values, d_reset: Any, d_memory: Values, extras: Values
) -> tuple[Values, Values]:
    r, z, h_prev = saved
    dh_prev, dz = d_memory
    return (d_reset * h_prev * r * (1 - r), dz * z * (1 - z)), (dh_prev + d_reset * r, dz)


def update_forward(gates: Values, memory: Values, extras: Values) -> tuple[Any, Values, Values]:
    """Its second half."""
    h_prev, z = memory
    n = tanh(gates[0])
    h = n + z * (h_prev - n)
    return h, (h, z), (n, z, h_prev)


def update_backward(
    saved: Values, dh: Any, d_memory: Values, extras: Values
) -> tuple[Values, Values]:
    n, z, h_prev = saved
    dh = dh + d_memory[0]
    return (dh * (1 - z) * (1 - n * n),), (dh * z, dh * (h_prev - n))


def swap_middle(gates: Values) -> Values:
    """Between our order, i f g o, and the i g f o of TensorFlow's first block ops."""
    return gates[0], gates[2], gates[1], gates[3]


def block_forward(gates: Values, memory: Values, extras: Values) -> tuple[Any, Values, Values]:
    """TensorFlow's ops return what is saved, without the previous cell."""
    h, after, saved = peephole_forward(gates, memory, extras)
    return h, after, saved[:6]


def icfo_forward(gates: Values, memory: Values, extras: Values) -> tuple[Any, Values, Values]:
    return block_forward(swap_middle(gates), memory, extras)


def block_backward(
    saved: Values, dh: Any, d_memory: Values, extras: Values
) -> tuple[Values, Values]:
    """TensorFlow's ops take a gradient for the cell at every step, which comes last in `saved`."""
    return peephole_backward(saved[:7], dh, (d_memory[0] + saved[7], *d_memory[1:]), extras)


def icfo_backward(
    saved: Values, dh: Any, d_memory: Values, extras: Values
) -> tuple[Values, Values]:
    d_gates, d_before = block_backward(saved, dh, d_memory, extras)
    return swap_middle(d_gates), d_before


LSTM = Stage("lstm", lstm_forward, lstm_backward, gates=4, memory=1, saved=5)
PEEPHOLE = Stage(
    "peephole",
    peephole_forward,
    peephole_backward,
    gates=4,
    memory=1,
    saved=7,
    extras=4,
    d_extras=3,
)
PROJECTION = Stage(
    "projection",
    projection_forward,
    projection_backward,
    gates=1,
    memory=0,
    saved=0,
    takes_input=False,
)
GRU = Stage("gru", gru_forward, gru_backward, gates=3, memory=1, saved=5, sums_products=False)
RESET = Stage("reset", reset_forward, reset_backward, gates=2, memory=2, saved=3)
UPDATE = Stage("update", update_forward, update_backward, gates=1, memory=2, saved=3)
# The forward and the gradient op's, for each order of the gates.
BLOCK_STAGES = {
    order: (
        replace(PEEPHOLE, name=order, forward=forward, saved=6),
        replace(PEEPHOLE, name=f"{order}_grad", backward=backward, saved=8),
    )
    for order, forward, backward in (
        ("ifco", block_forward, block_backward),
        ("icfo", icfo_forward, icfo_backward),
    )
}

# What the equations call, which a backend must compile as well.
SHARED = (
    sigmoid,
    clip,
    unless_clipped,
    lstm_gate_gradients,
    peephole_forward,
    peephole_backward,
    block_forward,
    block_backward,
    swap_middle,
)
