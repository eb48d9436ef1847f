"""The graph of a step. Its nodes never change, and are equal if they compute the same.

A node with None for its first size has *rows*: it is (B, n), and differs from step to step. Any
other depends on weights and constants alone, and may have any shape.
"""

import hashlib
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

Shape = tuple[Any, ...]


class Primitive(NamedTuple):
    """Each function takes a node's arguments and then its settings."""

    shape: Callable[..., Shape]  # from the arguments' shapes
    on_arrays: Callable[..., Any]
    gradient: Callable[..., Sequence[Any]]  # first takes the result's gradient, and the result
    code: Any = None  # if pointwise; first takes a backend's exp, log, ...


PRIMITIVES: dict[str, Primitive] = {}  # filled by `primitives`
# By digest. A node only names its array, since caches keep nodes long after their layer is gone.
_CONSTANTS: weakref.WeakValueDictionary[str, np.ndarray] = weakref.WeakValueDictionary()


def _operator(op: str, is_reflected: bool = False) -> Callable[["Node", Any], "Node"]:
    return lambda a, b: pointwise(op, b, a) if is_reflected else pointwise(op, a, b)


class Node:
    __slots__ = "args", "digest", "op", "settings", "shape"

    def __init__(self, op: str, args: Sequence["Node"], shape: Shape, *settings: Any) -> None:
        self.op, self.args, self.shape, self.settings = op, tuple(args), shape, settings
        identity = hashlib.sha256(repr((op, self.args, shape)).encode())
        for each in settings:
            identity.update(f"{each!r},".encode())
        self.digest = identity.hexdigest()

    @property
    def has_rows(self) -> bool:
        return self.shape[:1] == (None,)

    @property
    def width(self) -> int:
        return self.shape[-1]

    @property
    def is_pointwise(self) -> bool:
        return bool(self.args and PRIMITIVES[self.op].code)

    def on(self, args: Sequence["Node"]) -> "Node":
        """The same operation on other arguments."""
        return self if tuple(args) == self.args else apply(self.op, args, *self.settings)

    def __eq__(self, other: object) -> bool:
        return type(other) is Node and self.digest == other.digest

    def __hash__(self) -> int:
        return hash(self.digest)

    def __repr__(self) -> str:
        return f"<{self.op} {self.digest}>"

    def __neg__(self) -> "Node":
        return self * -1

    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply", True)
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", True)
    __lt__, __gt__ = _operator("less"), _operator("less", True)


def shown(shape: Shape) -> str:
    return str(shape).replace("None", "B")


def apply(op: str, args: Sequence[Node], *settings: Any) -> Node:
    return Node(op, args, PRIMITIVES[op].shape(*(arg.shape for arg in args), *settings), *settings)


def number(value: float, shape: Shape = ()) -> Node:
    return Node("number", (), shape, float(value))


def constant(array: np.ndarray) -> tuple[Node, np.ndarray]:
    """A node for a contiguous array, and what the caller must keep while it uses that node."""
    digest = hashlib.sha256(array.ravel().data).hexdigest()
    node = Node("constant", (), array.shape, array.dtype.name, digest)
    return node, _CONSTANTS.setdefault(node.digest, array)


def fixed_value(leaf: Node) -> Any:
    """That of a number or a constant."""
    return leaf.settings[0] if leaf.op == "number" else _CONSTANTS[leaf.digest]


def pointwise(op: str, *operands: Any) -> Node:
    """Numbers will do as operands. Each is first broadcast to the result's shape."""
    args = [each if type(each) is Node else number(each) for each in operands]
    shape = PRIMITIVES[op].shape(*(arg.shape for arg in args))
    return Node(op, [broadcast(arg, shape) for arg in args], shape)


def broadcast(node: Node, shape: Shape) -> Node:
    """To rows, it goes from a vector of their width or from rows of one item."""
    if node.shape == shape:
        return node
    if node.op == "number":
        return number(node.settings[0], shape)
    if shape[0] is None and not node.has_rows:
        node = broadcast(reshaped(node, node.shape[-1:]), shape[1:])
    return apply("broadcast", [node], shape)


def reshaped(node: Node, shape: Shape) -> Node:
    return node if node.shape == shape else apply("reshape", [node], shape)


def transposed(node: Node) -> Node:
    return node.args[0] if node.op == "transpose" else apply("transpose", [node])


def sliced(node: Node, start: int, stop: int, axis: int = 1) -> Node:
    if stop - start == node.shape[axis]:
        return node
    if node.op == "slice" and node.settings[2] == axis:
        node, start, stop = node.args[0], start + node.settings[0], stop + node.settings[0]
    return apply("slice", [node], start, stop, axis)


def joined(parts: Sequence[Node], axis: int = 1) -> Node:
    return parts[0] if len(parts) == 1 else apply("concatenate", parts, axis)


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


def replaced(roots: Sequence[Node], replacements: Mapping[Node, Node]) -> list[Node]:
    new = dict(replacements)
    for node in ordered(roots, new.__contains__):
        if node not in new:
            new[node] = node.on([new[arg] for arg in node.args])
    return [new[root] for root in roots]
