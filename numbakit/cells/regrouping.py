"""Regrouping a step's products, so that each way of writing a cell runs alike."""

import itertools
from collections import defaultdict
from collections.abc import Sequence

from numbakit.cells import graph
from numbakit.cells.graph import (
    Node,
    folded,
    joined,
    product,
    reshaped,
    rewritten,
    sliced,
    with_rows,
)
from numbakit.cells.recurrence import needing_state

# The items of a matrix that repays no product: if all are so small, or its operand has a few lines.
_TINY, _SMALL, _FEW_LINES = 64, 256, 16


def regrouped(outputs: Sequence[Node], next_state: Sequence[Node]) -> list[Node]:
    """The outputs, and then the state."""
    roots = inputs_apart(_small_ones_as_sums([*outputs, *next_state]))
    return _siblings_merged(roots, roots[len(outputs) :])


def lines_of(node: Node) -> int:
    """How many vectors of each row a product multiplies."""
    return node.size // node.shape[-1]


def as_sums(operand: Node, matrix: Node) -> Node:
    """A product as a sum over an axis, which loop nests compute."""
    (depth, width), lines = matrix.shape, lines_of(operand)
    if depth > width:
        terms = reshaped(operand, (lines, 1, depth)) * graph.transposed(matrix)
    else:
        terms = reshaped(operand, (lines, depth, 1)) * matrix
    return reshaped(folded("sum", terms, [1 + (depth > width)]), (*operand.shape[:-1], width))


def _products(roots: Sequence[Node]) -> list[Node]:
    return [node for node in with_rows(roots) if node.op == "product"]


def _small_ones_as_sums(roots: list[Node]) -> list[Node]:
    are_tiny = all(node.args[1].size <= _TINY for node in _products(roots))

    def is_small(node: Node) -> bool:
        return 1 < lines_of(node) <= _FEW_LINES and node.args[1].size <= _SMALL

    def rule(node: Node, args: list[Node]) -> Node | None:
        if node.op == "product" and (are_tiny or is_small(node)):
            return as_sums(*args)
        return None

    return rewritten(roots, rule)


def inputs_apart(roots: list[Node]) -> list[Node]:
    """`[x, h] @ w` becomes two products, of which the input's can leave the loop over time."""
    stateful = needing_state(with_rows(roots))

    def rule(node: Node, args: list[Node]) -> Node | None:
        if node.op != "product" or node.args[0].op != "concatenate":
            return None
        if node.args[0].settings[0] != len(node.shape) - 1:
            return None
        pairs, start, terms = zip(node.args[0].args, args[0].args, strict=True), 0, []
        for _, alike in itertools.groupby(pairs, lambda pair: pair[0] in stateful):
            part = joined([new for _, new in alike])
            terms.append(product(part, sliced(args[1], start, start + part.shape[-1], 0)))
            start += part.shape[-1]
        return graph.sum_of(terms)

    return rewritten(roots, rule)


def _siblings_merged(roots: list[Node], next_state: list[Node]) -> list[Node]:
    """With a matrix for each gate, their products with one operand become one."""
    fed_back = set(with_rows(next_state))
    families: dict[tuple[Node, int, bool], dict[Node, int]] = defaultdict(dict)

    def family_of(node: Node) -> dict[Node, int]:
        return families[node.args[0], node.shape[-1], node in fed_back]

    for node in _products(roots):
        family_of(node)[node.args[1]] = len(family_of(node))
    matrices = {id(family): joined(list(family)) for family in families.values()}

    def rule(node: Node, args: list[Node]) -> Node | None:
        if node.op != "product":
            return None
        family, width = family_of(node), node.shape[-1]
        start = family[args[1]] * width
        return sliced(product(args[0], matrices[id(family)]), start, start + width)

    return rewritten(roots, rule)
