"""The gradient of a graph, which is another graph."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence

from numbakit.cells.adjoints import Part, assembled, covering
from numbakit.cells.graph import Kind, Node, number, ordered, where


def gradients(
    seeds: Iterable[tuple[Node, Node]], wanted: Sequence[Node], keeps_zeros: bool
) -> list[Node]:
    """Those of the `wanted` nodes, from pairs of a result and its gradient.

    If it `keeps_zeros`, a gradient of zero stays zero beside an infinity or a NaN.
    """
    parts: dict[Node, list[Part]] = defaultdict(list)
    for node, seed in seeds:
        parts[node].append(covering(seed))
    found = {}
    for node in reversed(ordered(list(parts))):
        if node not in parts or not node.size:
            continue
        g = found[node] = assembled(node.shape, parts[node])
        if node.kind is Kind.LEAF:
            continue
        own = node.primitive.gradient(g, node, *node.args, *node.settings)
        for arg, each in zip(node.args, own, strict=True):
            if each and keeps_zeros and _may_spoil_a_zero(node):
                each = where(g, each, 0)
            if each:
                parts[arg].append(each if type(each) is Part else covering(each))
    return [found.get(node, number(0, node.shape, node.has_rows)) for node in wanted]


def _may_spoil_a_zero(node: Node) -> bool:
    """Not if it multiplies by a plain number."""
    numbers = [arg.settings[0] for arg in node.args if arg.op == "number"]
    is_plain = node.op == "multiply" and any(map(math.isfinite, numbers))
    return node.primitive.scales_gradient and not is_plain
