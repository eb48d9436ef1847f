"""A stream's delay lines as rings, so that a short call need not copy them in and out.

A ring has a *slot* for what each step adds to the line. A step reads a few slots of fixed *ages*,
and writes the slot of age 0. Each of those becomes a window that lies in a sequence of its own.
"""

from typing import NamedTuple

from numbakit.cells.graph import Node, joined, replaced, reshaped, rewritten, viewed, with_rows
from numbakit.cells.maps import IndexMap, combined, resized, whole
from numbakit.cells.recurrence import (
    LOOP,
    MOST_SEQUENCES,
    NEXT_STATE,
    SEQUENCES,
    STATE,
    Recurrence,
    Write,
    given,
    place_of,
)
from numbakit.cells.windows import source_of
from numbakit.core.lazy import kept_on_first

_FEWEST_ITEMS, _FEWEST_SLOTS = 256, 32  # a shorter line is as quick to copy
_MOST_AGES = 16


class Line(NamedTuple):
    state: Node
    axis: int  # along which it shifts
    slots: int
    is_newest_first: bool
    ages: list[int]  # of its sequences, in their order

    @property
    def slot_shape(self) -> tuple[int, ...]:
        return resized(self.state.shape, self.axis, self.state.shape[self.axis] // self.slots)


@kept_on_first
def with_rings(recurrence: Recurrence, sequences: int) -> tuple[Recurrence, list[Line]]:
    """The lines' sequences follow the `sequences` that it has."""
    writes, lines = list(recurrence.writes), list[Line]()
    for n in range(len(writes)):
        shift = sequences + _MOST_AGES < MOST_SEQUENCES and _shift_in(writes[n])
        if shift and (found := _through_ring(writes, n, *shift, SEQUENCES + sequences)):
            writes, sequences = found, sequences + len(shift[0].ages)
            lines.append(shift[0])
    return Recurrence(writes) if lines else recurrence, lines


def _shift_in(write: Write) -> tuple[Line, Node] | None:
    """If it shifts a long state: that line, and the new slot."""
    target, node = write.target, write.node
    if place_of(target) != NEXT_STATE or node.op != "concatenate" or node.size < _FEWEST_ITEMS:
        return None
    state, (axis,) = given(STATE, target.settings[1], target.shape), node.settings
    length, parts = node.shape[axis], node.args
    for kept, new, is_first in (parts[0], parts[1:], False), (parts[-1], parts[:-1], True):
        added = length - kept.shape[axis]
        start, (slots, rest) = added * (not is_first), divmod(length, added)
        moved = whole(node.shape).sliced(axis, start, start + length - added).squeezed()
        if slots >= _FEWEST_SLOTS and not rest and source_of(kept) == (state, moved):
            return Line(state, axis, slots, is_first, [0]), joined(new, axis)
    return None


def _through_ring(
    writes: list[Write], n: int, line: Line, new: Node, place: int
) -> list[Write] | None:
    """With the nth write made to the ring. None unless the step only reads a few fixed slots."""

    def slot(age: int) -> Node:
        if age not in line.ages:
            line.ages.append(age)
        home = given(place + line.ages.index(age), 0, line.slot_shape)
        return Node("window", (), line.slot_shape, 0, home, has_rows=True)

    def from_slots(at: IndexMap) -> Node | None:
        if (found := at.coordinates(line.state.shape)) is None:
            return None
        added = line.slot_shape[line.axis]
        first, last = (bound // added for bound in found[line.axis].bounds)
        if last - first >= min(_MOST_AGES, line.slots // 4):
            return None
        ages = (k + 1 if line.is_newest_first else line.slots - k for k in range(first, last + 1))
        both = joined(list(map(slot, ages)), line.axis)
        found[line.axis] = found[line.axis].moved(-first * added)
        return viewed(both, combined(at.shape, found, whole(both.shape).strides))

    writes = [*writes[:n], Write(slot(0), new, LOOP), *writes[n + 1 :]]
    roots = _reading_straight(line.state, [write.node for write in writes])
    views = (node for node in with_rows(roots) if node.op == "view" and node.args[0] == line.state)
    reads = {view: read for view in views if (read := from_slots(view.settings[0]))}
    roots = replaced(roots, reads)
    if len(line.ages) > _MOST_AGES or line.state in with_rows(roots):
        return None
    return [write._replace(node=node) for write, node in zip(writes, roots, strict=True)]


def _reading_straight(state: Node, roots: list[Node]) -> list[Node]:
    """The views of what is made by moving the state, such as its next value, go to their source."""
    moved = {state}

    def rule(node: Node, args: list[Node]) -> Node | None:
        if node.op not in ("view", "concatenate") or moved.isdisjoint(args):
            return None
        node = node.on(args)
        moved.add(node := reshaped(viewed(*source_of(node)), node.shape))
        return node

    return rewritten(roots, rule)
