"""A traced step in plain NumPy, which compiles nothing."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from numbakit.cells.graph import Kind, Node, ordered
from numbakit.cells.recurrence import Step


def evaluated(
    step: Step,
    rows: Sequence[np.ndarray],
    weights: Sequence[np.ndarray],
    rounded: Callable[[Any], np.ndarray],
    results: Sequence[Node],
) -> list[np.ndarray]:
    """The values of some of its nodes, from `rows`: the inputs and the state.

    Each operand and each result goes through `rounded`, which so decides the dtype. It does so at
    every use, since one node may stand for two values that NumPy rounds differently.
    """
    given = dict(zip([*step.inputs, *step.state, *step.weights], [*rows, *weights], strict=True))
    given |= dict.fromkeys(step.fault_state, np.zeros(()))
    values: dict[Node, np.ndarray] = {}
    for node in ordered(results):
        args = [values[arg] for arg in node.args]
        if node.kind is Kind.LEAF:
            value = given[node] if node in given else node.settings[0]
        else:
            value = node.primitive.on_arrays(
                node, *(args if node.kind is Kind.MOVE else map(rounded, args))
            )
        values[node] = np.broadcast_to(value, rows[0].shape[: node.has_rows] + node.shape)
    return [rounded(values[node]) for node in results]
