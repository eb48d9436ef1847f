"""A traced step in plain NumPy, which compiles nothing."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from numbakit.cells.graph import fixed_value, ordered
from numbakit.cells.primitives import PRIMITIVES
from numbakit.cells.recurrence import Step


def evaluated(
    step: Step,
    rows: Sequence[np.ndarray],
    weights: Sequence[np.ndarray],
    rounded: Callable[[Any], np.ndarray],
) -> list[np.ndarray]:
    """The output and the next state, from `rows`: x and the state.

    Each operand and each result goes through `rounded`, which so decides the dtype. It does so at
    every use, since one node may stand for two values that NumPy rounds differently.
    """
    values = dict(zip([step.x, *step.state, *step.weights], [*rows, *weights], strict=True))
    results, batch = [step.y, *step.next_state], len(rows[0])
    for node in ordered(results):
        if node.op == "broadcast":
            value = values[node.args[0]]
        elif node.args:
            args = [rounded(values[arg]) for arg in node.args]
            value = PRIMITIVES[node.op].on_arrays(*args, *node.settings)
        else:
            value = values[node] if node in values else fixed_value(node)
        values[node] = np.broadcast_to(value, [batch if n is None else n for n in node.shape])
    return [rounded(values[node]) for node in results]


def numbers_in(step: Step) -> set[float]:
    """Its scalar constants."""
    nodes = ordered([step.y, *step.next_state])
    return {node.settings[0] for node in nodes if node.op == "number"}
