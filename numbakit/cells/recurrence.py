"""A graph as engines run it: what each step reads from *places*, and what it writes to them.

A place has a row for each row of the batch, in which values lie side by side.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from numbakit.cells.faults import Fault
from numbakit.cells.graph import Node
from numbakit.cells.maps import IndexMap, Shape, whole
from numbakit.indexmath import ceil_div

STATE, NEXT_STATE = 0, 1  # they change places at each step
HELD = 2  # the caller's state, for the parts of it that do not
# An engine's own: memory for all of a call, for one step and for a chunk; and values of weights.
CALL, STEP, CHUNK, VECTORS = 3, 4, 5, 6
SEQUENCES = 7  # the first of a run's arrays with a row for every step: those read, then the rest
MOST_SEQUENCES = 256

LINE = 16  # items: at least a cache line


# The phases of a program.
START, BEFORE, LOOP, AFTER, END = range(5)
LAST = -1  # in the loop, after all else


class Write(NamedTuple):
    target: Node  # a "given" or a "window"
    node: Node
    phase: int | None = None  # by default, as soon as it can be
    at: IndexMap | None = None  # by default, all of the target
    adds: bool = False  # to what the target holds

    @property
    def is_of_state(self) -> bool:
        return self.target.op == "window" or place_of(self.target) in (NEXT_STATE, HELD)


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
    """That of the place in which these "given" nodes lie."""
    return offsets_of(node.size for node in sorted(nodes, key=lambda node: node.settings[1]))[-1]


def place_of(node: Node) -> int | None:
    return node.settings[0] if node.op == "given" else None


def _needing(nodes: Iterable[Node], is_source: Callable[[int], bool]) -> set[Node]:
    """Among nodes that each come after their arguments."""
    found: set[Node] = set()
    for node in nodes:
        is_own = node.op == "window" or (node.op == "given" and is_source(node.settings[0]))
        if is_own or not found.isdisjoint(node.args):
            found.add(node)
    return found


def needing_state(nodes: Iterable[Node]) -> set[Node]:
    """That changes."""
    return _needing(nodes, STATE.__eq__)


def varying(nodes: Iterable[Node]) -> set[Node]:
    """From step to step."""
    return _needing(nodes, HELD.__ne__)


@dataclass(frozen=True)
class Step:
    """A traced step function."""

    inputs: tuple[Node, ...]
    state: tuple[Node, ...]  # in HELD if the step returns it as it is: a parameter of each row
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

    @property
    def changing_width(self) -> int:
        """Of the part of the state that comes before what is held."""
        return min(
            (n.settings[1] for n in self.state if place_of(n) == HELD), default=self.state_width
        )
