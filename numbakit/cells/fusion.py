"""Fusion: which values lie in memory, and how each of their items follows from other such items.

Working back from the results, each node learns the index maps by which it is read. A view passes a
map on to its source, and a concatenation to one of its parts. A pointwise node is computed inside
its readers unless that would repeat work. Whatever cannot pass a map on is stored.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from numbakit.cells.gates import units_of
from numbakit.cells.graph import Kind, Node, beneath, number, viewed, with_rows, with_starts
from numbakit.cells.loops import Turns, inside_loops
from numbakit.cells.maps import IndexMap, combined, whole
from numbakit.cells.program import Access, Lookup, Loop, Matrix, Product, Store, load
from numbakit.cells.recurrence import Write

_MOST_READS = 8  # of one node, each of which is a copy of its code

Read = tuple[Node, IndexMap]


class _Fill(NamedTuple):
    """A store whose value is yet to be written out."""

    source: Read
    target: Access
    fold: str = ""
    adds: bool = False


def fused(writes: Sequence[Write]) -> list[Store | Product | Loop]:
    """Each comes after those whose results it reads."""
    fuser = _Fuser(writes)
    values: dict[Read, Node] = {}
    work: list[Store | Product | Loop] = []
    inside, bodies = inside_loops(fuser.nodes), defaultdict[Turns, list[Any]](list)

    def stores(fills: list[_Fill]) -> Iterator[Store]:
        return (Store(values[fill.source], *fill[1:]) for fill in fills)

    for node in filter(fuser.is_needed, fuser.nodes):
        for at in fuser.reads[node]:
            values[node, at] = _value(node, at, fuser.sources.get((node, at)), values)
        own: list[Any] = bodies[inside[node]] if node in inside else work
        if node.kind is Kind.SCATTER:
            zeros = whole((node.size,)).squeezed()
            own.append(Store(number(0, zeros.shape, True), Access(node, zeros)))
        if node.op == "loop":
            turns = node.settings[0]
            own.append(Loop(turns.total, (*bodies[turns], *stores(fuser.fills[node]))))
        elif node.op == "product":
            own.append(_product(node))
        else:
            own += stores(fuser.fills[node])
    for write, fills in zip(writes, fuser.results, strict=True):
        for value, target, *_ in stores(fills):
            if not write.adds:
                work.append(Store(value, target, phase=write.phase))
            elif value != number(0, value.shape, True):
                work.append(Store(load(target) + value, target, phase=write.phase))
    return work


class _Fuser:
    def __init__(self, writes: Sequence[Write]) -> None:
        self.nodes = with_rows(write.node for write in writes)
        self.reads: dict[Node, dict[IndexMap, None]] = defaultdict(dict)
        self.sources: dict[Read, list[Read]] = {}  # of the reads that do not load their node
        self.fills: dict[Node, list[_Fill]] = defaultdict(list)
        self._units, self._forced = units_of(self.nodes), set[Node]()
        self._users: dict[Node, int] = defaultdict(int)
        for node in self.nodes:
            for arg in node.args:
                self._users[arg] += 1
        self.results = [
            self._filling(write.node, write.target, write.at or whole(write.node.shape))
            for write in writes
        ]
        for fills in self.results:
            self._note(fills)
        for node in reversed(self.nodes):
            if self.is_needed(node):
                self._decide(node)

    def is_needed(self, node: Node) -> bool:
        return bool(self.reads[node]) or node in self._forced

    def _note(self, fills: list[_Fill]) -> None:
        for node, at in (fill.source for fill in fills):
            self.reads[node][at] = None

    def _decide(self, node: Node) -> None:
        """All that read it have been decided."""
        if node.kind is Kind.LEAF or node.op == "lift":
            return
        if node.kind in (Kind.POINTWISE, Kind.MOVE) or node.op == "turn":
            self._inline(node)
        else:
            self.fills[node] = self._own_fills(node)
            self._note(self.fills[node])
        in_memory = {"take": node.args, "put": node.args[1:]}.get(node.op, ())
        self._forced.update(_in_order(arg)[0] for arg in in_memory)
        if node.op in ("product", "turn"):
            base = beneath(node.args[0])[0] if node.op == "product" else node
            self._forced.add(_array_of(base)[0] if base.op == "turn" else base)
        if node.op in ("loop", "looped"):
            self._forced.update(node.args[:: 2 if node.op == "loop" else 1])

    def _inline(self, node: Node) -> None:
        reads = self.reads[node]
        sources = {at: sources_of(node, at) for at in reads}
        repeats_work = node.kind is Kind.POINTWISE and (
            len(reads) > _MOST_READS or sum(at.size for at in reads) > node.size
        )
        if repeats_work or node in self._forced or None in sources.values():
            is_read_whole = whole(node.shape).squeezed() in reads
            self.fills[node] = self._filling(node, node, whole(node.shape), not is_read_whole)
            self._note(self.fills[node])
            sources = {} if node.kind is Kind.POINTWISE else sources
            own = (
                at for source, at in (fill.source for fill in self.fills[node]) if source == node
            )
            sources |= {at: sources_of(node, at) for at in own}
        for at, found in sources.items():
            if found is not None:
                self.sources[node, at] = found
                for source, own_map in found:
                    self.reads[source][own_map] = None

    def _filling(self, node: Node, home: Node, at: IndexMap, cuts: bool = True) -> list[_Fill]:
        """What puts a node's items at these of `home`. The parts of a join go straight there."""
        fills, waiting = [], [(node, at)]
        while waiting:
            each, at = waiting.pop()
            is_only_ours = each is node or self._users[each] == 1
            if each.op == "view" and (inner := _of_source(each, at)):
                waiting.append((each.args[0], inner))
            elif each.op == "concatenate" and is_only_ours:
                axis = each.settings[0]
                parts = with_starts(each)[::-1]
                waiting += [(p, at.sliced(axis, n, n + p.shape[axis])) for n, p in parts]
            else:
                boxes = [(whole(each.shape).squeezed(), at.squeezed())]
                if cuts and (units := self._units.get(each)):
                    starts = range(0, each.size, units)
                    boxes = [tuple(b.sliced(0, n, n + units) for b in boxes[0]) for n in starts]  # type: ignore[misc]
                fills += [_Fill((each, source), Access(home, target)) for source, target in boxes]
        return fills

    def _own_fills(self, node: Node) -> list[_Fill]:
        if node.kind is Kind.LOOP:
            return self._loop_fills(node)
        source = node.args[0]
        if node.kind is Kind.COPY:
            return self._filling(source, node, whole(node.shape))
        if node.op == "product":
            return []
        everything = source, whole(source.shape).squeezed()
        if node.op == "spread":
            return [_Fill(everything, Access(node, node.settings[0].squeezed()), adds=True)]
        if node.op == "put":
            target = _looked_up(node, node.args[1], source.shape, everything[1])
            return [_Fill(everything, target, adds=True)]
        own = whole(node.shape)
        at = IndexMap(source.shape, tuple(stride * (size > 1) for size, stride in own.axes))
        return [_Fill(everything, Access(node, at.squeezed()), node.op)]

    def _loop_fills(self, node: Node) -> list[_Fill]:
        """A history gets its start, and the loop fills the other slots."""
        if node.op == "looped":
            return []
        _, count, reverse = node.settings[0]
        if node.op == "history":
            start = count * reverse * (node.size // node.shape[0])
            return [
                f for n in node.args for f in self._filling(n, node, whole(n.shape).moved(start))
            ]
        fills = []
        for history, value in zip(node.args[::2], node.args[1::2], strict=True):
            first, turn = ((count - 1) * value.size, -value.size) if reverse else (value.size,) * 2
            own = self._filling(value, history, whole(value.shape).moved(first))
            fills += [fill._replace(target=fill.target._replace(turn=turn)) for fill in own]
        return fills


def _of_source(view: Node, at: IndexMap) -> IndexMap | None:
    """If a view only rearranges its source: where that lies, once the view lies at `at`."""
    own, source = view.settings[0], view.args[0]
    order = sorted(range(len(own.shape)), key=lambda axis: -own.strides[axis])
    is_all = own.size == source.size and own.permuted(order).is_contiguous
    return whole(source.shape).through(at.permuted(order)) if is_all else None


def _array_of(turn: Node) -> tuple[Node, IndexMap]:
    """What holds its items, and a map whose first axis is the turns'."""
    array = turn.args[0]
    base, at = beneath(array)
    inner = whole(array.shape).through(at)
    return (base, inner) if inner else (array, whole(array.shape))


def _at_each_turn(turn: Node, at: IndexMap) -> Access | None:
    (base, array), (_, count, reverse) = _array_of(turn), turn.settings[0]
    stride, item = array.strides[0], array.with_axes(array.axes[1:])
    inner = at.through(item.moved(stride * (count - 1) * reverse))
    return inner and Access(_holder(base), inner, turn=-stride if reverse else stride)


def _holder(node: Node) -> Node:
    """What has the memory of a node that is stored."""
    return node.args[0] if node.op in ("lift", "looped") else node


def sources_of(node: Node, at: IndexMap) -> list[Read] | None:
    """What these items of a node are computed from, or None if no maps can say that."""
    if node.kind is Kind.POINTWISE:
        return [(arg, at) for arg in node.args]
    if node.op == "view":
        inner = at.through(node.settings[0])
        return inner and [(node.args[0], inner)]
    if node.op == "take":
        return None if at.coordinates(node.shape) is None else []
    if node.op == "turn":
        return _at_each_turn(node, at) and []
    axis = node.settings[0]
    item = math.prod(node.shape[axis + 1 :])
    width = node.shape[axis] * item
    if found := at.coordinates((node.size // width, width)):
        low, high = found[1].bounds
        for start, part in with_starts(node):
            if start * item <= low and high < (start + part.shape[axis]) * item:
                inner = combined(at.shape, found, (part.shape[axis] * item, 1))
                return [(part, inner.moved(-start * item))]
    return None


def _value(node: Node, at: IndexMap, sources: list[Read] | None, values: dict[Read, Node]) -> Node:
    if node.op == "number":
        return number(node.settings[0], at.shape, True)
    if node.op == "lift" and [*filter(None, at.strides)][-1:] in ([], [1]):
        return load(Access(node.args[0], at))
    if node.op == "lift":  # laid out as it is read
        distinct = at._replace(shape=tuple(size if stride else 1 for size, stride in at.axes))
        strides = (
            own * bool(s) for own, s in zip(whole(distinct.shape).strides, at.strides, strict=True)
        )
        vector = viewed(node.args[0], distinct.squeezed())
        return load(Access(vector, IndexMap(at.shape, tuple(strides))))
    if sources is None:
        return load(Access(_holder(node), at))
    if node.op == "turn":
        return load(_at_each_turn(node, at))  # type: ignore[arg-type]
    if node.op == "take":
        return load(_looked_up(node.args[0], node.args[1], node.shape, at))
    args = [values[source] for source in sources]
    return Node(node.op, args, at.shape) if node.kind is Kind.POINTWISE else args[0]


def _in_order(node: Node) -> tuple[Node, int]:
    """Where its items lie in order, and from which on, once that is stored."""
    offset = 0
    while node.has_rows and node.op == "view" and node.settings[0].is_contiguous:
        node, offset = node.args[0], offset + node.settings[0].offset
    return node, offset


def _looked_up(table: Node, index: Node, shape: tuple[int, ...], at: IndexMap) -> Access:
    """In the table, for these items of an array with a line for each index."""
    (lines, width), (line, column) = table.shape, at.coordinates(shape) or []
    (table, first_item), (index, first_line) = _in_order(table), _in_order(index)
    lookup = Lookup(Access(_holder(index), line.moved(first_line)), width, lines)
    return Access(_holder(table), column.moved(first_item), lookup)


def _product(node: Node) -> Product:
    base, at = beneath(node.args[0])
    depth, width = node.args[1].shape
    is_inline = node.settings[1]
    lines = at.size // depth
    operand = _at_each_turn(base, at) if base.op == "turn" else Access(_holder(base), at)
    assert operand
    if not is_inline:
        stride = (operand.at.cut(depth)[0].strides or (depth,))[0]
        operand = operand._replace(at=IndexMap((lines, depth), (stride, 1), operand.at.offset))
    result = Access(node, IndexMap((lines, width), (node.shape[-1], 1)))
    return Product(operand, result, Matrix(node.args[1], 1, is_inline), is_inline)
