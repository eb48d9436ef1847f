"""The sums over all rows and steps in which the weights' gradients end."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from numbakit.backends.engine import Engine
from numbakit.backends.interface import Backend
from numbakit.cells.graph import Node
from numbakit.cells.passes import Total, training_of
from numbakit.cells.recurrence import Step, columns_of
from numbakit.core.host import Allocate, Array
from numbakit.core.lazy import kept_on_first
from numbakit.ops.gather import gather_grad

_INDEX = np.dtype(np.int64)


class _Pass(NamedTuple):
    """One over a term, for the totals that cut it into so many `lines` of the same width."""

    term: slice
    lines: int
    plain: list[Node]
    outers: list[Node]
    operands: list[slice]


class Totals:
    """Those of a step, sorted out once."""

    def __init__(self, totals: Sequence[Total]) -> None:
        self._tallies: list[tuple[Node, slice, slice]] = []
        passes: dict[tuple[Node, int], _Pass] = {}
        for node, term, operand in totals:
            if node.op == "tally" and operand:
                self._tallies.append((node, columns_of(term), columns_of(operand)))
                continue
            count = term.size // term.shape[-1] if operand else 1
            own = passes.setdefault((term, count), _Pass(columns_of(term), count, [], [], []))
            (own.outers if operand else own.plain).append(node)
            own.operands.extend([columns_of(operand)] if operand else [])
        self._passes = list(passes.values())

    def summed(
        self, backend: Backend, engine: Engine, terms: Array, tape: Array, allocate: Allocate
    ) -> dict[Node, Array]:
        found: dict[Node, Array] = {}
        for node, term, index in self._tallies:
            found[node] = _tally(backend, node, terms[:, term], tape[:, index])
        for term, count, plain, outers, columns in self._passes:
            lines, operands = terms[:, term], [tape[:, each] for each in columns]
            if count > 1:
                width = lines.shape[1] // count
                row = backend.steps().padded_row(width, tape.dtype)
                room = allocate((len(lines), count, row), tape.dtype)
                room[..., :width] = lines.reshape(len(lines), count, width)
                lines = room.reshape(-1, row)[:, :width]
                operands = [each.reshape(len(lines), -1) for each in operands]
            total, *results = engine.sums(lines, operands, allocate)
            found.update(zip(outers, results, strict=True))
            for node in plain:
                found[node] = total.reshape(node.shape)
        return found


@kept_on_first
def totals_of(step: Step) -> Totals:
    return Totals(training_of(step).totals)


def _tally(backend: Backend, node: Node, lines: Array, index: Array) -> Array:
    """A lookup's gradient, which has the same bits on any threads."""
    with np.errstate(invalid="ignore"):
        indices = index.astype(_INDEX)
    grad, table = lines.reshape(*index.shape, node.shape[1]), backend.empty(node.shape, lines.dtype)
    return gather_grad(grad, indices, node.shape, mode="fill", out=table)
