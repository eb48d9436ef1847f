"""Layouts: each value of a model keeps its axes in the order in which they were computed.

A file may have channels first, while a convolution gives them last. So transposes sink through
pointwise work, joins and folds, and most of them then cancel.
"""

import itertools
import math
import operator
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from numbakit.cells.graph import (
    Kind,
    Node,
    folded,
    is_reshape,
    joined,
    product,
    reshaped,
    viewed,
    with_rows,
)
from numbakit.cells.maps import IndexMap, Shape, whole


class _Laid(NamedTuple):
    """A value, as a view that is yet to be made."""

    base: Node
    at: IndexMap

    @property
    def node(self) -> Node:
        return viewed(*self)

    def in_order(self, order: Sequence[int]) -> Node:
        """The axes that it leaves out have one item."""
        return viewed(self.base, self.at.permuted(order))

    @property
    def votes(self) -> int:
        """Weights can be laid out in any way, and what is computed wins a tie."""
        items = math.prod(size for size, stride in self.at.axes if stride)
        return 0 if self.base.op in ("lift", "number") else 2 * items - (not self.base.args)


def laid_out(roots: Sequence[Node]) -> list[Node]:
    found: dict[Node, _Laid] = {}

    def of(node: Node) -> _Laid:
        return found.get(node) or _Laid(node, whole(node.shape))

    for node in with_rows(roots):
        args = list(map(of, node.args))
        if node.op == "view":
            found[node] = _view(node, *args)
        elif node.op == "product":
            operand = node.args[0]
            found[node] = _product(node, of(operand.args[0] if is_reshape(operand) else operand))
        elif node.kind in (Kind.POINTWISE, Kind.FOLD) or node.op == "concatenate":
            found[node] = _in_their_order(node, args)
        else:
            found[node] = _Laid(node.on([arg.node for arg in args]), whole(node.shape))
    return [of(root).node for root in roots]


def _order_of(shape: Shape, strides: Sequence[int]) -> list[int]:
    """From the outermost axis in. One that is broadcast keeps its place."""
    long = [axis for axis, size in enumerate(shape) if size > 1]
    moving = iter(sorted((n for n in long if strides[n]), key=lambda n: -abs(strides[n])))
    return [next(moving) if strides[axis] else axis for axis in long]


def _restored(base: Node, order: Sequence[int], shape: Shape) -> _Laid:
    """From a value whose axes are in this order."""
    strides = dict(zip(order, whole(tuple(shape[axis] for axis in order)).strides, strict=True))
    return _Laid(base, IndexMap(shape, tuple(strides.get(n, 0) for n in range(len(shape)))))


def _in_their_order(node: Node, args: list[_Laid]) -> _Laid:
    votes: Counter[tuple[int, ...]] = Counter()
    for arg in args:
        votes[tuple(_order_of(arg.at.shape, arg.at.strides))] += arg.votes
    order = list(max(votes, key=votes.__getitem__))
    if node.op == "concatenate" and node.settings[0] not in order:
        order.insert(0, node.settings[0])
    parts = [arg.in_order(order) for arg in args]
    if node.op == "concatenate":
        base = joined(parts, order.index(node.settings[0]))
    elif node.kind is Kind.FOLD:
        base = folded(node.op, parts[0], map(order.index, node.settings[0]))
    else:
        base = Node(node.op, parts, parts[0].shape)
    return _restored(base, order, node.shape)


def _product(node: Node, source: _Laid) -> _Laid:
    """Of a reshape of the source. A product can read a window that no one map describes."""
    shape, matrix = node.args[0].shape, node.args[1]
    if not (at := whole(shape).through(source.at)):
        return _Laid(product(reshaped(source.node, shape), matrix), whole(node.shape))
    order = [*_order_of(shape[:-1], at.strides), len(shape) - 1]
    return _restored(product(_Laid(source.base, at).in_order(order), matrix), order, node.shape)


def _view(node: Node, source: _Laid) -> _Laid:
    if at := node.settings[0].through(source.at):
        return _Laid(source.base, at)
    groups = _refined(node.shape, source.at.shape) if is_reshape(node) else []
    if not (groups and (at := whole(sum(groups, ())).through(source.at))):
        return _Laid(viewed(source.node, node.settings[0]), whole(node.shape))
    # A reshape that must copy. Each new axis goes where its innermost part was.
    ends = list(itertools.accumulate(map(len, groups)))
    order = _order_of(node.shape, [at.strides[end - 1] for end in ends])
    axes = [axis for n in order for axis in range(ends[n] - len(groups[n]), ends[n])]
    return _restored(_Laid(source.base, at).in_order(axes), order, node.shape)


def _refined(shape: Shape, old: Shape) -> list[Shape]:
    """Each axis, split where one of the old shape ends. Nothing, if those do not divide it."""
    own = list(itertools.accumulate(shape, operator.mul, initial=1))
    cuts = sorted({*own, *itertools.accumulate(old, operator.mul)})
    if any(high % low for low, high in itertools.pairwise(cuts)):
        return []
    sizes = {high: high // low for low, high in itertools.pairwise(cuts)}
    return [
        tuple(size for cut, size in sizes.items() if low < cut <= high)
        for low, high in itertools.pairwise(own)
    ]
