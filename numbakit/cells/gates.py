"""Finding the gates: vectors that a step cuts, or joins, in a few equal parts.

A loop over such a vector is split there. All of a cell's loops then run over its units, and merge.
"""

import math
from collections import defaultdict

from numbakit.cells.graph import Kind, Node, with_starts

_MOST_GATES, _FEWEST_UNITS = 8, 4


def units_of(nodes: list[Node]) -> dict[Node, int]:
    """For each vector that has gates, the size of one. Nodes come after their arguments."""
    cuts: dict[Node, int] = defaultdict(int)  # a divisor of all the places where its readers cut it
    for node in reversed(nodes):
        own = math.gcd(cuts[node], node.size)
        for start, arg in _aligned_args(node):
            if own < arg.size:
                cuts[arg] = math.gcd(cuts[arg], own, start)
    units: dict[Node, int] = {}
    for node in nodes:
        size = math.gcd(node.size, cuts[node]) if node.op == "product" else node.size
        for start, arg in _aligned_args(node):
            if arg in units or node.op == "concatenate":
                size = math.gcd(size, start, units.get(arg, arg.size))
        if _is_vector(node) and _FEWEST_UNITS <= size < node.size <= size * _MOST_GATES:
            units[node] = size
    return units


def _is_vector(node: Node) -> bool:
    return node.size in node.shape


def _aligned_args(node: Node) -> list[tuple[int, Node]]:
    """The vectors whose items it follows one for one, each with their distance."""
    if not (_is_vector(node) and all(map(_is_vector, node.args))):
        return []
    if node.op == "concatenate":
        return with_starts(node)
    if node.op == "view" and node.settings[0].is_contiguous:
        return [(node.settings[0].offset, node.args[0])]
    return [(0, arg) for arg in node.args if node.kind is Kind.POINTWISE]
