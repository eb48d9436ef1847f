"""The values in an ONNX graph that do not depend on its inputs.

Exporters often store a weight in their framework's layout, and leave the slices and joins that
reorder its gates in the graph. Those few operators are evaluated here, and no others.
"""

import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from numbakit.formats.onnx_tensors import array_of
from numbakit.formats.reading import decoding

# A computed value may be this many times the largest stored tensor: a bias can serve as both
# halves in both directions, and in a layer of one unit every tensor is small.
_GROWTH = 64
_ZERO = np.zeros(1, np.float32)


def _slice(x: np.ndarray, starts: Any, ends: Any, axes: Any = None, steps: Any = None) -> Any:
    key = [slice(None)] * x.ndim
    for n, axis in enumerate(range(len(starts)) if axes is None else axes):
        key[axis] = slice(starts[n], ends[n], None if steps is None else steps[n])
    return x[tuple(key)]


def _reshape(x: np.ndarray, shape: Any, allowzero: int = 0) -> Any:
    return x.reshape([size if size or allowzero else x.shape[n] for n, size in enumerate(shape)])


def dequantized(x: np.ndarray, scale: np.ndarray, zero_point: np.ndarray) -> np.ndarray:
    """`scale` and `zero_point` must broadcast to `x`, which so bounds the result's size."""
    scale, zero_point = (np.broadcast_to(each, x.shape) for each in (scale, zero_point))
    return np.asarray((x.astype(np.float32) - zero_point.astype(np.float32)) * scale, scale.dtype)


def _dequantize(x: Any, scale: Any, zero_point: Any = None, axis: int = 1, **unused: int) -> Any:
    if any(unused.values()):  # blocks, or another type of result
        raise ValueError(f"numbakit does not evaluate its attributes {unused}")
    shape = [-1 if n == axis % x.ndim else 1 for n in range(x.ndim)]
    zero_point = _ZERO if zero_point is None else zero_point
    return dequantized(x, scale.reshape(shape), zero_point.reshape(shape))


# Each takes the inputs by position and the attributes by name, so it serves every operator set.
OPERATORS: dict[str, Callable[..., Any]] = {
    "Cast": lambda x, to, **_: x.astype(to),
    "Concat": lambda *parts, axis: np.concatenate(parts, axis),
    "DequantizeLinear": _dequantize,
    "Expand": lambda x, shape: np.broadcast_to(x, np.broadcast_shapes(x.shape, tuple(shape))),
    "Identity": lambda x: x,
    "Reshape": _reshape,
    "Slice": _slice,
    "Squeeze": lambda x, axes=None: np.squeeze(x, None if axes is None else tuple(axes)),
    "Transpose": lambda x, perm=None: x.transpose(perm),
    "Unsqueeze": lambda x, axes: np.expand_dims(x, tuple(np.ravel(axes))),
    "Constant": lambda **value: next(iter(value.values())),
    "ConstantOfShape": lambda shape, value=_ZERO: np.broadcast_to(value, shape),
    "Mul": np.multiply,
    "Shape": lambda x, start=0, end=None: np.array(x.shape[start:end], np.int64),
}


class Graph:
    """A graph or a subgraph, which also sees the names of the graphs around it."""

    def __init__(
        self, onnx: Any, proto: Any, path: Path, outer: "Graph | None" = None, owner: Any = None
    ) -> None:
        """A subgraph is an attribute of `owner`, a node in the `outer` graph."""
        self.onnx, self.proto, self._path = onnx, proto, path
        self.outer, self.owner = outer, owner
        self._own: dict[str, Any] = dict.fromkeys(value.name for value in proto.input)
        self._own |= {tensor.name: tensor for tensor in proto.initializer}
        self._own |= {sparse.values.name: sparse for sparse in proto.sparse_initializer}
        self._own |= {name: node for node in proto.node for name in node.output}
        self._values: dict[str, np.ndarray] = {}
        self._largest = 1
        self.subgraphs = [
            Graph(onnx, attribute.g, path, self, node)
            for node in proto.node
            for attribute in node.attribute
            if attribute.HasField("g")
        ]

    def nodes(self) -> Iterator[tuple[Any, "Graph"]]:
        """Each node and its graph, in branches and loops too."""
        for node in self.proto.node:
            yield node, self
            for subgraph in self.subgraphs_of(node):
                yield from subgraph.nodes()

    def walk(self) -> Iterator["Graph"]:
        yield self
        for subgraph in self.subgraphs:
            yield from subgraph.walk()

    def subgraphs_of(self, node: Any) -> list["Graph"]:
        return [graph for graph in self.subgraphs if graph.owner.output == node.output]

    def home_of(self, name: str) -> "Graph":
        return self.outer.home_of(name) if self.outer and name not in self._own else self

    def source(self, name: str) -> Any:
        """The node or tensor that gives `name`, or None for an input without a default."""
        return self.home_of(name)._own.get(name)

    def attributes(self, node: Any) -> dict[str, Any]:
        with decoding(f"an attribute of {node.op_type}"):
            get = self.onnx.helper.get_attribute_value
            return {attribute.name: self.plain(get(attribute)) for attribute in node.attribute}

    def constant(self, name: str, role: str) -> np.ndarray:
        """The value of `name`, which messages call `role`."""
        try:
            return self._value(name)
        except (RecursionError, ValueError) as error:
            raise ValueError(f"{role} cannot be read: {error}") from error.__cause__

    def plain(self, value: Any) -> Any:
        """Tensors as arrays, and text as strings."""
        if isinstance(value, self.onnx.TensorProto):
            array = array_of(self.onnx, value, self._path)
            self._largest = max(self._largest, array.size)
            return array
        if isinstance(value, list):
            return [self.plain(item) for item in value]
        return value.decode() if isinstance(value, bytes) else value

    def _value(self, name: str) -> np.ndarray:
        if name not in self._values:
            if (source := self.source(name)) is None:
                raise ValueError(f"it needs {name!r}, which is not stored in the file")
            if isinstance(source, self.onnx.SparseTensorProto):
                raise ValueError(f"it needs {name!r}, which is stored as a sparse tensor")
            if isinstance(source, self.onnx.TensorProto):
                self._values[name] = self.plain(source)
            else:
                self._values[name] = self._evaluate(source)
        return self._values[name]

    def _evaluate(self, node: Any) -> np.ndarray:
        operator = node.op_type
        if operator not in OPERATORS or node.domain not in ("", "ai.onnx"):
            raise ValueError(f"it is computed by {operator}, which numbakit does not evaluate")
        inputs: list[Any] = [self._value(name) if name else None for name in node.input]
        attributes, what = self.attributes(node), f"a {operator} node"
        with decoding(what):
            size = _allocation(operator, inputs)
        self._check_growth(size, what)
        with decoding(what):
            if operator == "Cast":
                attributes["to"] = self.onnx.helper.tensor_dtype_to_np_dtype(attributes["to"])
            value = np.asarray(OPERATORS[operator](*inputs, **attributes))
        self._check_growth(value.size, what)
        return value

    def _check_growth(self, size: int, what: str) -> None:
        if size > _GROWTH * self._largest:
            raise ValueError(f"{what} claims {size} elements, far more than the file stores")


def _allocation(operator: str, inputs: list[np.ndarray]) -> int:
    """How many elements the operator allocates, if that can be more than an input has."""
    if operator == "Mul":
        return math.prod(np.broadcast_shapes(*(x.shape for x in inputs)))
    return sum(x.size for x in inputs) if operator == "Concat" else 0
