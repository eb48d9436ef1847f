"""Regrouping a step's products, so that each way of writing a cell runs alike."""

import functools
import itertools
import operator
from collections import defaultdict
from collections.abc import Callable, Sequence

from numbakit.cells.graph import Node, apply, joined, sliced
from numbakit.cells.recurrence import needing_state
from numbakit.cells.strands import with_rows, with_starts


def regrouped(y: Node, next_state: Sequence[Node]) -> list[Node]:
    return _siblings_merged(_inputs_apart([y, *next_state]))


def _rewritten(roots: list[Node], product: Callable[[Node, dict[Node, Node]], Node]) -> list[Node]:
    """`product` takes an old product and the new nodes so far."""
    new: dict[Node, Node] = {}
    for node in with_rows(roots):
        args = [new.get(arg, arg) for arg in node.args]
        new[node] = product(node, new) if node.op == "product" else node.on(args)
    return [new[root] for root in roots]


def _inputs_apart(roots: list[Node]) -> list[Node]:
    """`[x, h] @ w` becomes two products, of which the input's can leave the loop over time."""
    stateful = needing_state(with_rows(roots))

    def product(node: Node, new: dict[Node, Node]) -> Node:
        (operand, matrix), terms = node.args, []
        parts = with_starts(operand.args if operand.op == "concatenate" else [operand])
        for _, alike in itertools.groupby(parts, lambda pair: pair[1] in stateful):
            starts, own = zip(*alike, strict=True)
            if (part := joined([new[each] for each in own])).width:
                rows = sliced(matrix, starts[0], starts[0] + part.width, axis=0)
                terms.append(apply("product", [part, rows]))
        return functools.reduce(operator.add, terms)

    return _rewritten(roots, product)


def _siblings_merged(roots: list[Node]) -> list[Node]:
    """With a matrix for each gate, their products with one operand become one."""
    fed_back = set(with_rows(roots[1:]))
    families: dict[tuple[Node, int, bool], list[Node]] = defaultdict(list)

    def family_of(node: Node) -> list[Node]:
        return families[node.args[0], node.width, node in fed_back]

    for node in with_rows(roots):
        if node.op == "product":
            family_of(node).append(node.args[1])

    def product(node: Node, new: dict[Node, Node]) -> Node:
        (operand, matrix), matrices = node.args, family_of(node)
        start = matrices.index(matrix) * node.width
        return sliced(apply("product", [new[operand], joined(matrices)]), start, start + node.width)

    return _rewritten(roots, product)
