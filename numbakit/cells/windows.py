"""States that are updated in place, so that a delay line costs only what is read and written.

Such a state is copied to a *window* in working memory before some steps, and back after them. If a
step shifts the state, the window slides instead, and only the new items are written. A narrow
step keeps all its states so, since its kernels lay them out in their own way.
"""

from collections.abc import Sequence

from numbakit.cells.fusion import sources_of
from numbakit.cells.graph import Node, copied, replaced, with_starts
from numbakit.cells.maps import IndexMap, whole
from numbakit.cells.recurrence import (
    END,
    HELD,
    LAST,
    LOOP,
    NEXT_STATE,
    START,
    STATE,
    Write,
    given,
    place_of,
)

_FEWEST_KEPT, _FEWEST_IF_NARROW = 64, 8  # items that a shift must spare copying
_MOST_PIECES = 1000

Piece = tuple[Node, IndexMap]  # of a state's next value, and where in that it lies


def with_windows(writes: Sequence[Write], is_narrow: bool) -> list[Write]:
    windows, around, within = {}, list[Write](), list[Write]()
    for write in writes:
        target, node = write.target, write.node
        if place_of(target) not in (NEXT_STATE, HELD):
            within.append(write)
            continue
        state, held = (given(place, target.settings[1], target.shape) for place in (STATE, HELD))
        fewest = _FEWEST_IF_NARROW if is_narrow else _FEWEST_KEPT
        slide, pieces = (0, []) if write.adds else _shift_of(state, node, fewest)
        if not (slide or is_narrow):
            within.append(write)
            continue
        window = windows[state] = Node("window", (), node.shape, slide, target, has_rows=True)
        around += Write(window, held, START), Write(held if write.adds else state, window, END)
        if write.adds:
            within.append(write._replace(target=window))
        for piece, at in pieces:
            low, high = (at := at.moved(slide)).bounds
            is_fresh = high < 0 or low >= node.size  # or it must wait until all have read the old
            own = (piece, LOOP) if is_fresh else (copied(piece), LAST)
            within.append(Write(window, *own, at))
    nodes = replaced([write.node for write in within], windows)
    return around + [write._replace(node=node) for write, node in zip(within, nodes, strict=True)]


def _shift_of(state: Node, node: Node, fewest: int) -> tuple[int, list[Piece]]:
    """By how many items most of the state moves down to become `node`, and the rest of that."""
    everything = node, whole(node.shape)
    pieces, waiting = list[tuple[Node, IndexMap, int]](), [everything]
    while waiting and len(pieces) < _MOST_PIECES:
        each, at = waiting.pop()
        if each.op == "concatenate":
            axis = each.settings[0]
            waiting += [(p, at.sliced(axis, n, n + p.shape[axis])) for n, p in with_starts(each)]
        else:
            pieces.append((each, at, _distance(state, each, at)))
    slide = max(pieces, key=lambda piece: piece[0].size * bool(piece[2]))[2]
    rest = [(each, at) for each, at, distance in pieces if distance != slide]
    kept = node.size - sum(each.size for each, _ in rest)
    is_worthwhile = slide and not waiting and kept >= max(fewest, node.size // 2)
    return (slide, rest) if is_worthwhile else (0, [everything])


def source_of(node: Node) -> Piece:
    """Where its items come from, through all the views and joins that one map can follow."""
    at = whole(node.shape).squeezed()
    while node.op in ("view", "concatenate") and (found := sources_of(node, at)):
        ((node, at),) = found
    return node, at


def _distance(state: Node, piece: Node, target: IndexMap) -> int:
    """0 unless the piece is items of the state that all move alike."""
    source, at = source_of(piece)
    is_moved = source == state and at.strides == target.squeezed().strides
    return at.offset - target.offset if is_moved else 0
