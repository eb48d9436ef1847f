"""Getting rid of slices and concatenations, by cutting each value into *strands*.

A strand is pointwise all the way down to its *taps*: columns of a *source*, which is something that
lies in memory. So an LSTM's four gates become four taps on each product, and one loop over the
units computes the whole step.
"""

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence

from numbakit.cells.graph import Node, apply, broadcast, joined, ordered, pointwise, sliced
from numbakit.cells.recurrence import Recurrence, Write

MOST_STRANDS = 20_000
_MOST_GATES = 8
FOLDS = {"sum": "add", "max": "maximum"}  # each reduction, and its pointwise operation


def is_spread(node: Node) -> bool:
    """Whether it repeats one item of each row."""
    return node.op == "broadcast" and node.args[0].has_rows


def source_of(tap: Node) -> tuple[Node, int]:
    """And the tap's first column there."""
    return (tap.args[0], tap.settings[0]) if tap.op == "slice" else (tap, 0)


def with_rows(roots: Sequence[Node]) -> list[Node]:
    return [node for node in ordered(roots, lambda node: not node.has_rows) if node.has_rows]


def in_strands(recurrence: Recurrence) -> Recurrence:
    """The same writes. Concatenations remain only as the operands of products."""
    nodes = with_rows([write.node for write in recurrence])
    cutter = _Cutter(_gates_of_products(nodes))
    for node in nodes:
        cutter.cut(node)
    return tuple(
        Write(place, offset + start, strand)
        for place, offset, node in recurrence
        for start, strand in with_starts(cutter.strands[node])
    )


def with_starts(parts: Sequence[Node]) -> Iterator[tuple[int, Node]]:
    starts = itertools.accumulate((part.width for part in parts), initial=0)
    return zip(starts, parts, strict=False)


def _gates_of_products(nodes: list[Node]) -> dict[Node, int]:
    """Into how many equal parts the step slices each, if they are few."""
    cuts: dict[Node, set[int]] = defaultdict(set)
    for node in reversed(nodes):
        if node.op == "slice":
            cuts[node.args[0]] |= {node.settings[0] + cut for cut in (0, node.width, *cuts[node])}
        elif node.op == "concatenate":
            for start, part in with_starts(node.args):
                cuts[part] |= {cut - start for cut in cuts[node] if 0 < cut - start < part.width}
        elif node.is_pointwise:
            for arg in node.args:
                cuts[arg] |= cuts[node]
    products = (node for node in nodes if node.op == "product" and node.width)
    gates = {node: node.width // math.gcd(node.width, *cuts[node]) for node in products}
    return {node: count for node, count in gates.items() if count <= _MOST_GATES}


class _Cutter:
    def __init__(self, gates: dict[Node, int]) -> None:
        self.strands: dict[Node, list[Node]] = {}
        self._gates, self._count = gates, 0
        self._narrowed: dict[tuple[int, int], dict[Node, Node]] = defaultdict(dict)

    def cut(self, node: Node) -> None:
        """Its arguments must have been cut."""
        self.strands[node] = self._strands_of(node) if node.width else []
        self._count_more(len(self.strands[node]))

    def _count_more(self, count: int) -> None:
        self._count += count
        if self._count > MOST_STRANDS:
            raise ValueError(
                f"step is too large: its slices cut it into over {MOST_STRANDS:,} operations"
            )

    def _strands_of(self, node: Node) -> list[Node]:
        args = [self.strands[arg] for arg in node.args if arg.has_rows]
        if not args:
            return [node]
        if node.op == "concatenate":
            return list(itertools.chain(*args))
        if node.op == "slice":
            return self._between(args[0], *node.settings[:2])
        if node.op == "broadcast":
            return [broadcast(args[0][0], node.shape)]
        if node.op in FOLDS:
            return [_folded(node.op, args[0])]
        if node.op == "product":
            product = node.on([joined(args[0]), node.args[1]])
            units = node.width // self._gates.get(node, 1)
            return [sliced(product, at, at + units) for at in range(0, node.width, units)]
        cuts = sorted({node.width, *(start for arg in args for start, _ in with_starts(arg))})
        return [
            node.on([self._between(arg, start, stop)[0] for arg in args])
            for start, stop in itertools.pairwise(cuts)
        ]

    def _between(self, strands: list[Node], start: int, stop: int) -> list[Node]:
        return [
            self._narrow(strand, max(start - at, 0), min(stop - at, strand.width))
            for at, strand in with_starts(strands)
            if start - strand.width < at < stop
        ]

    def _narrow(self, strand: Node, start: int, stop: int) -> Node:
        if stop - start == strand.width:
            return strand
        known, shape = self._narrowed[start, stop], (None, stop - start)
        for node in ordered([strand], lambda node: node in known or not node.is_pointwise):
            if node in known:
                continue
            self._count_more(1)
            if node.is_pointwise:
                known[node] = node.on([known[arg] for arg in node.args])
            elif is_spread(node) or node.op == "number":
                known[node] = broadcast(node.args[0] if node.args else node, shape)
            else:
                known[node] = sliced(node, start, stop)
        return known[strand]


def _folded(op: str, strands: list[Node]) -> Node:
    """Strands of one width are combined first, and so share a loop."""
    combine = functools.partial(pointwise, FOLDS[op])
    by_width = defaultdict(list)
    for strand in strands:
        by_width[strand.width].append(strand)
    wholes = [functools.reduce(combine, alike) for alike in by_width.values()]
    return functools.reduce(combine, [apply(op, [w], 1) if w.width > 1 else w for w in wholes])
