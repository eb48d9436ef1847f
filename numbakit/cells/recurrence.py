"""A graph as engines run it: what each step reads from *places*, and what it writes to them.

A place has a row for each row of the batch, in which values lie side by side.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

from numbakit.cells.graph import Node
from numbakit.core.lazy import lazy
from numbakit.indexmath import ceil_div

STATE, NEXT_STATE = 0, 1
# An engine's own: working memory for one step, and for a chunk of them; and the weights' vectors.
STEP, CHUNK, VECTORS = 2, 3, 4
SEQUENCES = 5  # the first of a run's arrays with a row for every step
# Backwards, X has dy and Y gets dx, and TERMS gets what the weights' gradients are sums of.
X, Y, TAPE, TERMS = range(SEQUENCES, SEQUENCES + 4)

LINE = 16  # items: at least a cache line


class Write(NamedTuple):
    place: int
    offset: int
    node: Node


Recurrence = tuple[Write, ...]


def offsets_of(widths: Iterable[int]) -> list[int]:
    """Where each value begins, then the row's width. None straddles more lines than it must."""
    offsets, end, coarsest = [], 0, 1
    for width in widths:
        alignment = min(1 << (width - 1).bit_length(), LINE)
        offsets.append(ceil_div(end, alignment) * alignment)
        end, coarsest = offsets[-1] + width, max(coarsest, alignment)
    return [*offsets, ceil_div(end, coarsest) * coarsest]


def reads(place: int, widths: Sequence[int]) -> list[Node]:
    pairs = zip(widths, offsets_of(widths), strict=False)
    return [Node("given", (), (None, width), place, offset) for width, offset in pairs]


def writes(place: int, nodes: Sequence[Node]) -> Recurrence:
    pairs = zip(nodes, offsets_of(node.width for node in nodes), strict=False)
    return tuple(Write(place, offset, node) for node, offset in pairs)


def is_state(node: Node) -> bool:
    return node.op == "given" and node.settings[0] == STATE


def needing_state(nodes: Iterable[Node]) -> set[Node]:
    """Among nodes that each come after their arguments."""
    found: set[Node] = set()
    for node in nodes:
        if is_state(node) or not found.isdisjoint(node.args):
            found.add(node)
    return found


@dataclass(frozen=True)
class Step:
    """A traced step function."""

    x: Node
    state: tuple[Node, ...]
    weights: tuple[Node, ...]
    y: Node
    next_state: tuple[Node, ...]
    recurrence: Recurrence  # from X to Y
    keeps_zeros: bool  # whether a gradient of zero stays zero beside an infinity or a NaN
    constants: tuple[Any, ...] = field(compare=False)  # the arrays, which its nodes only name

    @lazy
    def without_constants(self) -> Self:
        """For a cache to keep."""
        return replace(self, constants=())
