"""The sums over all rows and steps in which the weights' gradients end."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from numbakit.backends.engine import Engine
from numbakit.backends.interface import Backend
from numbakit.cells.graph import Node
from numbakit.cells.passes import Total
from numbakit.cells.recurrence import columns_of
from numbakit.core.host import Allocate, Array
from numbakit.ops.gather import gather_grad

_INDEX = np.dtype(np.int64)


def summed(
    backend: Backend,
    engine: Engine,
    totals: Sequence[Total],
    terms: Array,
    tape: Array,
    allocate: Allocate,
) -> dict[Node, Array]:
    found: dict[Node, Array] = {}
    # The totals of one term are one pass over it, if they cut it into lines of the same width.
    alike: dict[tuple[Node, int], list[Total]] = defaultdict(list)
    for total in totals:
        node, term, operand = total
        if node.op == "tally" and operand:
            found[node] = _tally(
                backend, node, terms[:, columns_of(term)], tape[:, columns_of(operand)]
            )
        else:
            alike[term, term.shape[-1] if operand else term.size].append(total)
    for (term, width), own in alike.items():
        lines = terms[:, columns_of(term)]
        operands = [tape[:, columns_of(each.operand)] for each in own if each.operand]
        if (count := term.size // width) > 1:
            room = allocate(
                (len(lines), count, backend.steps().padded_row(width, tape.dtype)), tape.dtype
            )
            room[..., :width] = lines.reshape(len(lines), count, width)
            lines = room.reshape(-1, room.shape[2])[:, :width]
            operands = [each.reshape(len(lines), -1) for each in operands]
        total, *outers = engine.sums(lines, operands, allocate)
        results = iter(outers)
        found |= {n: next(results) if operand else total.reshape(n.shape) for n, _, operand in own}
    return found


def _tally(backend: Backend, node: Node, lines: Array, index: Array) -> Array:
    """A lookup's gradient, which has the same bits on any threads."""
    with np.errstate(invalid="ignore"):
        indices = index.astype(_INDEX)
    grad, table = lines.reshape(*index.shape, node.shape[1]), backend.empty(node.shape, lines.dtype)
    return gather_grad(grad, indices, node.shape, mode="fill", out=table)
