"""Narrow steps: those whose values are too small to fill a vector, or to need a product."""

from collections.abc import Iterable

from numbakit.cells.graph import Node, with_rows

_WIDEST, _MOST_ITEMS, _MOST_NODES = 16, 256, 4000


def is_narrow(roots: Iterable[Node]) -> bool:
    """A state of any size may be sliced and joined, as a delay line is."""
    nodes = with_rows(roots)
    return len(nodes) <= _MOST_NODES and not any(map(_is_wide, nodes))


def _is_wide(node: Node) -> bool:
    if node.op in ("given", "window", "view", "concatenate", "number"):
        return False
    return (
        node.op in ("product", "put", "loop")
        or node.size > _MOST_ITEMS
        or max(node.shape, default=1) > _WIDEST
    )
