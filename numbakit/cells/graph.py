"""The graph of a step. Its nodes never change, and are equal if they compute the same.

A node that has *rows* differs from row to row and from step to step. Its shape is that of one row,
so no primitive knows of B, and none can mix rows. Any other node depends on weights and constants
alone. All hold floats of the layer's dtype: a truth value is 1 or 0.
"""

import enum
import functools
import hashlib
import math
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from numbakit.cells.maps import IndexMap, Shape, resized, whole


class Kind(enum.Enum):
    LEAF = "has no arguments"
    POINTWISE = "has arguments of its own shape"
    MOVE = "only picks and places items"
    FOLD = "reduces some axes to one item"
    SCATTER = "adds items into zeros"
    PRODUCT = "multiplies by a matrix that has no rows"
    COPY = "is its argument, in memory of its own, to be read from some phase on"
    LOOP = "is a part of a loop inside the step"
    TOTAL = "sums over all rows and steps, and so ends a weight's gradient"


class Primitive(NamedTuple):
    kind: Kind
    on_arrays: Any = None  # takes the node and its arguments' arrays, with or without an axis for B
    gradient: Any = None  # takes the result's gradient, the result, the arguments and the settings
    code: Any = None  # if pointwise, takes a backend's exp, log, ... and the arguments
    cost: int = 1  # of an item, in additions
    scales_gradient: bool = False  # by a factor that may be infinite or NaN
    fold: tuple[str, float] = ("", 0)  # its pointwise operation, and what that starts from


_FEW_PARTS = 32  # of a concatenation, which slices and other concatenations see through
PRIMITIVES: dict[str, Primitive] = {}  # filled by `primitives`


def _operator(op: str, is_reflected: bool = False) -> Callable[["Node", Any], "Node"]:
    return lambda a, b: pointwise(op, b, a) if is_reflected else pointwise(op, a, b)


class Node:
    __slots__ = "__dict__", "args", "digest", "has_rows", "op", "settings", "shape"

    def __init__(
        self, op: str, args: Sequence["Node"], shape: Shape, *settings: Any, has_rows: Any = None
    ) -> None:
        self.op, self.args, self.shape, self.settings = op, tuple(args), shape, settings
        self.has_rows: bool = any(a.has_rows for a in args) if has_rows is None else has_rows
        identity = hashlib.sha256(f"{op}{shape}{self.has_rows}".encode())
        for arg in args:
            identity.update(arg.digest)
        for each in settings:
            identity.update(each.data if type(each) is np.ndarray else f"{each!r},".encode())
        self.digest: bytes = identity.digest()

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def primitive(self) -> Primitive:
        return PRIMITIVES[self.op]

    @property
    def kind(self) -> Kind:
        return PRIMITIVES[self.op].kind

    def on(self, args: Sequence["Node"]) -> "Node":
        """The same operation on other arguments of the same shapes."""
        if tuple(args) == self.args:
            return self
        return Node(self.op, args, self.shape, *self.settings, has_rows=self.has_rows)

    def __eq__(self, other: object) -> bool:
        return type(other) is Node and self.digest == other.digest

    def __hash__(self) -> int:
        return hash(self.digest)

    def __repr__(self) -> str:
        return f"<{self.op} {self.digest.hex()}>"

    def __neg__(self) -> "Node":
        return self * -1

    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply", True)
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", True)
    __lt__, __gt__ = _operator("less"), _operator("less", True)
    __le__, __ge__ = _operator("less_equal"), _operator("less_equal", True)


def number(value: float, shape: Shape = (), has_rows: bool = False) -> Node:
    return Node("number", (), shape, float(value), has_rows=has_rows)


def constant(array: np.ndarray) -> Node:
    """Of a contiguous array that nothing will change."""
    return Node("constant", (), array.shape, array) if array.size > 1 else _filled(array)


def _filled(array: np.ndarray) -> Node:
    return number(array.item() if array.size else 0, array.shape)


def weight(key: str, shape: Shape) -> Node:
    return Node("weight", (), shape, key)


def lifted(node: Node) -> Node:
    """With rows, all alike if it had none."""
    if node.has_rows:
        return node
    if node.op == "number" or not node.size:
        return number(node.settings[0] if node.size else 0, node.shape, True)
    return Node("lift", [node], node.shape, has_rows=True)


def alike(nodes: Sequence[Node]) -> Sequence[Node]:
    """All with rows, if any has."""
    return list(map(lifted, nodes)) if any(node.has_rows for node in nodes) else nodes


def broadcast_together(*operands: Any) -> list[Node]:
    """Numbers will do as operands."""
    args = alike([each if type(each) is Node else number(each) for each in operands])
    shapes = {arg.shape for arg in args} - {()}
    shape = np.broadcast_shapes(*shapes) if len(shapes) > 1 else next(iter(shapes), ())
    return [broadcast(arg, shape) for arg in args]


def pointwise(op: str, *operands: Any) -> Node:
    first, *_ = args = broadcast_together(*operands)
    return Node(op, args, first.shape) if first.size else number(0, first.shape, first.has_rows)


def where(condition: Any, then: Any, otherwise: Any) -> Node:
    return pointwise("where", condition, then, otherwise)


def viewed(node: Node, at: IndexMap) -> Node:
    if node.op == "number" or not at.size:
        return number(node.settings[0] if at.size else 0, at.shape, node.has_rows)
    if at.is_contiguous and at.size == node.size:
        node = node.args[0] if is_reshape(node) else node
        if at.shape == node.shape:
            return node
        at = whole(at.shape)
    elif parts := _parts_within(node, at):
        return joined(parts, node.settings[0])
    return Node("view", [node], at.shape, at.with_axes([(n, s * (n > 1)) for n, s in at.axes]))


def _parts_within(node: Node, at: IndexMap) -> list[Node]:
    """If the view only cuts a short concatenation along its axis: what it keeps of the parts."""
    if node.op != "concatenate" or len(node.args) > _FEW_PARTS or len(at.shape) != len(node.shape):
        return []
    (axis,), own = node.settings, whole(node.shape)
    low = at.offset // own.strides[axis]
    high, parts = low + at.shape[axis], []
    if (
        high > node.shape[axis]
        or own.sliced(axis, low, high).squeezed() != at.squeezed()
        or resized(node.shape, axis, high - low) != at.shape
    ):
        return []
    for start, part in with_starts(node):
        first, last = max(low - start, 0), min(high - start, part.shape[axis])
        if first < last:
            inner = whole(part.shape).sliced(axis, first, last)
            is_nested = part.op == "concatenate" and inner.size < part.size  # so it never recurses
            parts.append(
                Node("view", [part], inner.shape, inner) if is_nested else viewed(part, inner)
            )
    return parts


def is_reshape(node: Node) -> bool:
    return node.op == "view" and node.size == node.args[0].size and node.settings[0].is_contiguous


def beneath(node: Node) -> tuple[Node, IndexMap]:
    """What it is a view of, as far down as one map goes. That has its items, in any shape."""
    at = whole(node.shape)
    while node.op == "view":
        is_all = at.is_contiguous and at.size == node.size
        if not (inner := node.settings[0] if is_all else at.through(node.settings[0])):
            break
        node, at = node.args[0], inner
    return node, at


def reshaped(node: Node, shape: Shape) -> Node:
    return node if node.shape == shape else viewed(node, whole(shape))


def broadcast(node: Node, shape: Shape) -> Node:
    if node.shape == shape:
        return node
    own = whole((1,) * (len(shape) - len(node.shape)) + node.shape)
    return viewed(node, IndexMap(shape, tuple(stride * (n > 1) for n, stride in own.axes)))


def transposed(node: Node, order: Sequence[int] = (1, 0)) -> Node:
    return viewed(node, whole(node.shape).permuted(order))


def sliced(node: Node, start: int, stop: int, axis: int = -1) -> Node:
    return viewed(node, whole(node.shape).sliced(axis % len(node.shape), start, stop))


def joined(parts: Sequence[Node], axis: int = -1) -> Node:
    parts, axis = alike(parts), axis % len(parts[0].shape)
    shape = resized(parts[0].shape, axis, sum(part.shape[axis] for part in parts))
    parts = [part for part in parts if part.size] or [number(0, shape, parts[0].has_rows)]
    inner = [p.args if p.op == "concatenate" and p.settings == (axis,) else [p] for p in parts]
    if sum(map(len, inner)) <= _FEW_PARTS:
        parts = [part for each in inner for part in each]
    return parts[0] if len(parts) == 1 else Node("concatenate", parts, shape, axis)


def with_starts(node: Node) -> list[tuple[int, Node]]:
    """The parts of a concatenation, each with where it begins."""
    found, start = [], 0
    for part in node.args:
        found.append((start, part))
        start += part.shape[node.settings[0]]
    return found


def folded(op: str, node: Node, axes: Iterable[int]) -> Node:
    """The axes stay, with one item each."""
    axes = tuple(sorted(axis for axis in axes if node.shape[axis] != 1))
    shape = tuple(1 if axis in axes else size for axis, size in enumerate(node.shape))
    if not node.size:
        return number(PRIMITIVES[op].fold[1], shape, node.has_rows)
    return Node(op, [node], shape, axes) if axes else node


def product(operand: Node, matrix: Node) -> Node:
    """(..., K) times (K, N)."""
    shape = *operand.shape[:-1], matrix.shape[1]
    if not (operand.size and matrix.size):
        return number(0, shape, operand.has_rows)
    return Node("product", [operand, matrix], shape)


def taken(table: Node, index: Node) -> Node:
    """The lines of a (V, D) table that a (J,) index names. One that is not in [0, V) means 0."""
    shape, has_rows = (index.size, table.shape[1]), table.has_rows or index.has_rows
    if not (table.size and index.size):
        return number(0, shape, has_rows)
    return Node("take", [table, lifted(index) if has_rows else index], shape)


def copied(node: Node) -> Node:
    return node if node.op == "copy" else Node("copy", [node], node.shape, 0)


def sum_of(nodes: Iterable[Node]) -> Node:
    return functools.reduce(operator.add, nodes)


def ordered(roots: Iterable[Node], is_leaf: Callable[[Node], Any] = lambda _: False) -> list[Node]:
    """The nodes and all that they need, each after its arguments. It never recurses."""
    found: dict[Node, None] = {}
    waiting = [(root, False) for root in roots][::-1]
    while waiting:
        node, is_ready = waiting.pop()
        if node in found:
            continue
        if is_ready or is_leaf(node):
            found[node] = None
        else:
            waiting += [(node, True), *((arg, False) for arg in reversed(node.args))]
    return list(found)


def with_rows(roots: Iterable[Node]) -> list[Node]:
    return [node for node in ordered(roots, lambda node: not node.has_rows) if node.has_rows]


def replaced(roots: Sequence[Node], replacements: Mapping[Node, Node]) -> list[Node]:
    new = dict(replacements)
    for node in ordered(roots, new.__contains__):
        if node not in new:
            new[node] = node.on([new[arg] for arg in node.args])
    return [new[root] for root in roots]


def rewritten(roots: Sequence[Node], rule: Callable[[Node, list[Node]], Node | None]) -> list[Node]:
    """`rule` takes a node with rows and its new arguments, and may give another for it."""
    new: dict[Node, Node] = {}
    for node in with_rows(roots):
        args = [new.get(arg, arg) for arg in node.args]
        new[node] = rule(node, args) or node.on(args)
    return [new[root] for root in roots]
