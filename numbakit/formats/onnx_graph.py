"""The values in an ONNX graph that do not depend on its inputs.

Exporters often store a weight in their framework's layout, and leave the slices and joins that
reorder its gates in the graph. Those few operators are evaluated here, and no others.
"""

import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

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


# Each takes the inputs by position and the attributes by name, so it serves every operator set.
_MOVES: dict[str, Callable[..., Any]] = {
    "Cast": lambda x, to, **_: x.astype(to),
    "Concat": lambda *parts, axis: np.concatenate(parts, axis),
    "Expand": lambda x, shape: np.broadcast_to(x, np.broadcast_shapes(x.shape, tuple(shape))),
    "Identity": lambda x: x,
    "Reshape": _reshape,
    "Slice": _slice,
    "Squeeze": lambda x, axes=None: np.squeeze(x, None if axes is None else tuple(axes)),
    "Transpose": lambda x, perm=None: x.transpose(perm),
    "Unsqueeze": lambda x, axes: np.expand_dims(x, tuple(np.ravel(axes))),
}
_OPERATORS: dict[str, Callable[..., Any]] = _MOVES | {
    "Constant": lambda **value: next(iter(value.values())),
    "ConstantOfShape": lambda shape, value=_ZERO: np.broadcast_to(value, shape),
    "Mul": np.multiply,
    "Shape": lambda x, start=0, end=None: np.array(x.shape[start:end], np.int64),
}
# These only repeat or select the elements of their first input, or for Concat, of all.
_KEEPS_ELEMENTS = {*_MOVES, "Gather", "Split", "Tile"}


class Graph:
    """A graph or a subgraph, which also sees the names of the graphs around it."""

    def __init__(self, onnx: Any, graph: Any, folder: Path, outer: "Graph | None" = None) -> None:
        self._onnx, self._graph, self._folder = onnx, graph, folder
        self._sources: dict[str, Any] = dict(outer._sources) if outer else {}
        for value in graph.input:
            self._sources.pop(value.name, None)
        self._sources |= {tensor.name: tensor for tensor in graph.initializer}
        self._sources |= {name: node for node in graph.node for name in node.output}
        self._values: dict[str, np.ndarray] = {}
        self._largest = 1

    def nodes(self) -> Iterator[tuple[Any, "Graph"]]:
        """Each node and its graph, in branches and loops too."""
        for node in self._graph.node:
            yield node, self
            for attribute in node.attribute:
                if attribute.HasField("g"):
                    yield from Graph(self._onnx, attribute.g, self._folder, self).nodes()

    def attributes(self, node: Any) -> dict[str, Any]:
        with decoding(f"an attribute of {node.op_type}"):
            get = self._onnx.helper.get_attribute_value
            return {attribute.name: self._plain(get(attribute)) for attribute in node.attribute}

    def constant(self, name: str, role: str) -> np.ndarray:
        """The value of `name`, which messages call `role`."""
        try:
            return self._value(name)
        except (RecursionError, ValueError) as error:
            raise ValueError(f"{role} cannot be read: {error}") from error.__cause__

    def has_stored_nonzeros(self, name: str) -> bool:
        """Whether `name` draws on stored elements other than zero. Its shape may be dynamic."""
        names, seen = [name], set()
        while names:
            source = self._sources.get(name := names.pop())
            if source is None or name in seen:
                continue
            seen.add(name)
            operator = getattr(source, "op_type", None)
            if operator in _KEEPS_ELEMENTS:
                names += source.input if operator == "Concat" else source.input[:1]
            elif operator == "ConstantOfShape":
                if np.any(self.attributes(source).get("value", 0)):
                    return True
            elif self._is_static(name) and self.constant(name, name).any():
                return True
        return False

    def _is_static(self, name: str) -> bool:
        """Whether `name` comes from stored tensors alone."""
        names, seen = [name], {name}
        while names:
            if (source := self._sources.get(names.pop())) is None:
                return False
            inputs = set(filter(None, getattr(source, "input", ()))) - seen
            names += inputs
            seen |= inputs
        return True

    def _plain(self, value: Any) -> Any:
        if isinstance(value, self._onnx.TensorProto):
            array = self._onnx.numpy_helper.to_array(value, str(self._folder))
            self._largest = max(self._largest, array.size)
            return array
        if isinstance(value, list):
            return [self._plain(item) for item in value]
        return value.decode() if isinstance(value, bytes) else value

    def _value(self, name: str) -> np.ndarray:
        if name not in self._values:
            if (source := self._sources.get(name)) is None:
                raise ValueError(f"it needs {name!r}, which is not stored in the file")
            if isinstance(source, self._onnx.TensorProto):
                with decoding(f"the data of {name!r}"):
                    self._values[name] = self._plain(source)
            else:
                self._values[name] = self._evaluate(source)
        return self._values[name]

    def _evaluate(self, node: Any) -> np.ndarray:
        operator = node.op_type
        if operator not in _OPERATORS or node.domain not in ("", "ai.onnx"):
            raise ValueError(f"it is computed by {operator}, which numbakit does not evaluate")
        inputs: list[Any] = [self._value(name) if name else None for name in node.input]
        attributes, what = self.attributes(node), f"a {operator} node"
        with decoding(what):
            size = _allocation(operator, inputs)
        self._check_growth(size, what)
        with decoding(what):
            if operator == "Cast":
                attributes["to"] = self._onnx.helper.tensor_dtype_to_np_dtype(attributes["to"])
            value = np.asarray(_OPERATORS[operator](*inputs, **attributes))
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
