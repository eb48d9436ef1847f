"""A traced step in plain NumPy, which compiles nothing."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from numbakit.cells.graph import Kind, Node, ordered
from numbakit.cells.loops import inside_loops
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
    inside = inside_loops(nodes := ordered(results))

    def compute(node: Node, turn: int = 0) -> None:
        args = [values[arg] for arg in node.args]
        if node.kind is Kind.LEAF:
            value = given[node] if node in given else node.settings[0]
        elif node.kind is Kind.LOOP:
            value = args[0][:, turn] if node.op == "turn" else args[0]
        else:
            value = node.primitive.on_arrays(
                node, *(args if node.kind is Kind.MOVE else map(rounded, args))
            )
        values[node] = np.broadcast_to(value, rows[0].shape[: node.has_rows] + node.shape)

    def run(loop: Node) -> None:
        _, count, reverse = turns = loop.settings[0]
        body = [node for node in nodes if inside.get(node) == turns]
        for turn in range(count)[:: -1 if reverse else 1]:
            for node in body:
                compute(node, turn)
            for history, value in zip(loop.args[::2], loop.args[1::2], strict=True):
                values[history][:, turn + 1 - reverse] = values[value]
        values[loop] = np.zeros(())

    for node in nodes:
        if node.op == "history":  # views of it see what the loop writes
            values[node] = np.zeros(rows[0].shape[:1] + node.shape)
            for start in node.args:
                values[node][:, -node.settings[0].reverse] = values[start]
        elif node not in inside:
            run(node) if node.op == "loop" else compute(node)
    return [rounded(values[node]) for node in results]
