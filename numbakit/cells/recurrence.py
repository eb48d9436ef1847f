"""A graph as engines run it: what each step reads from *places*, and what it writes to them.

A place has a row for each row of the batch, in which values lie side by side.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from numbakit.cells.faults import Fault
from numbakit.cells.graph import Node
from numbakit.cells.maps import Shape, whole
from numbakit.indexmath import ceil_div

STATE, NEXT_STATE = 0, 1
# An engine's own: working memory for one step, and for a chunk of them; and values of weights.
STEP, CHUNK, VECTORS = 2, 3, 4
SEQUENCES = (
    5  # the first of a run's arrays with a row for every step: those read, then those written
)
MOST_SEQUENCES = 256

LINE = 16  # items: at least a cache line


class Write(NamedTuple):
    target: Node  # a "given"
    node: Node


@dataclass(frozen=True, eq=False)
class Recurrence:
    """It owns its programs and their code, which are so freed with it."""

    writes: Sequence[Write]


def alignment(size: int) -> int:
    """So that a value straddles no more lines than it must."""
    return min(1 << (size - 1).bit_length(), LINE)


def offsets_of(sizes: Iterable[int]) -> list[int]:
    """Where each value begins, then the row's width."""
    offsets, end, coarsest = [], 0, 1
    for size in sizes:
        offsets.append(ceil_div(end, alignment(size)) * alignment(size))
        end, coarsest = offsets[-1] + size, max(coarsest, alignment(size))
    return [*offsets, ceil_div(end, coarsest) * coarsest]


def given(place: int, offset: int, shape: Shape) -> Node:
    return Node("given", (), shape, place, offset, has_rows=True)


def side_by_side(place: int, shapes: Sequence[Shape]) -> list[Node]:
    offsets = offsets_of(whole(shape).size for shape in shapes)
    return [given(place, offset, shape) for offset, shape in zip(offsets, shapes, strict=False)]


def sequences(first: int, shapes: Iterable[Shape]) -> list[Node]:
    """Each in an array of its own."""
    return [given(SEQUENCES + n, 0, shape) for n, shape in enumerate(shapes, first)]


def next_of(state: Node) -> Node:
    return given(NEXT_STATE, state.settings[1], state.shape)


def columns_of(node: Node) -> slice:
    """Of a "given", in its place."""
    return slice(node.settings[1], node.settings[1] + node.size)


def width_of(nodes: Iterable[Node]) -> int:
    """That of the place in which these lie side by side."""
    return offsets_of(node.size for node in nodes)[-1]


def place_of(node: Node) -> int | None:
    return node.settings[0] if node.op == "given" else None


def needing_state(nodes: Iterable[Node]) -> set[Node]:
    """Among nodes that each come after their arguments."""
    found: set[Node] = set()
    for node in nodes:
        if place_of(node) == STATE or not found.isdisjoint(node.args):
            found.add(node)
    return found


@dataclass(frozen=True)
class Step:
    """A traced step function."""

    inputs: tuple[Node, ...]
    state: tuple[Node, ...]
    weights: tuple[Node, ...]
    outputs: tuple[Node, ...]
    next_state: tuple[Node, ...]
    keeps_zeros: bool  # whether a gradient of zero stays zero beside an infinity or a NaN
    # If it has checks: what each raises, and two more states, with their next values.
    faults: tuple[Fault, ...]
    fault_state: tuple[Node, ...]
    next_fault_state: tuple[Node, ...]

    @property
    def state_width(self) -> int:
        return width_of(self.state + self.fault_state)
