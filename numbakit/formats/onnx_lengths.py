"""Recognising a `sequence_lens` that changes nothing, as exporters make from the shape of X."""

import contextlib
import copy
from collections.abc import Hashable, Iterator
from typing import Any

import numpy as np

from numbakit.formats.onnx_graph import OPERATORS
from numbakit.formats.onnx_origins import Origins
from numbakit.formats.reading import decoding

_KEEPING_ORDER = {"Cast", "CastLike", "Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze"}
_NEUTRAL = {"Add": 0, "Mul": 1}


def is_full_length(lengths: str, x: str, time_axis: int, origins: Origins) -> bool:
    with contextlib.suppress(ValueError), decoding():  # what cannot be followed is not shown
        sizes = _Sizes(origins)
        return set(sizes.held_by(lengths)) == {sizes.shape_of(x)[time_axis]}
    return False


class _Sizes:
    """A size is a number, or else a label that only equal sizes share."""

    def __init__(self, origins: Origins) -> None:
        self._origins, self._graph = origins, origins.graph
        model = copy.deepcopy(origins.model)
        del model.graph.value_info[:]  # exporters give one size many labels
        for value in model.graph.input:
            for axis, size in enumerate(value.type.tensor_type.shape.dim):
                if size.dim_value <= 0 and size.dim_param in ("", "?"):
                    size.dim_param = f"{value.name}[{axis}]"
        for value in model.graph.output:
            value.type.tensor_type.ClearField("shape")
        inferred = self._graph.onnx.shape_inference.infer_shapes(model, data_prop=True)
        self._shapes = dict(_declared_shapes(inferred.graph))

    def shape_of(self, name: str) -> list[Hashable]:
        """Without a known rank it is taken for X's, 3: another tensor's labels match no size."""
        sizes = self._shapes.get(name) or [None] * 3
        return [size or f"{name}[{axis}]" for axis, size in enumerate(sizes)]

    def held_by(self, name: str) -> list[Hashable]:
        """The elements of `name`, in order. One stands for any copies. Fails if unknown."""
        if (origin := self._origins.of(name)).is_known and not origin.is_fed:
            return [origin.fixed.item()]
        node = self._graph.source(name)
        operator, (first, *rest) = node.op_type, node.input
        attributes = self._graph.attributes(node)
        if operator == "Shape":
            return self.shape_of(first)[attributes.get("start") : attributes.get("end")]
        if operator in _KEEPING_ORDER:
            return self.held_by(first)
        if operator in ("Slice", "Gather"):
            return self._selected(self.held_by(first), operator, rest, attributes)
        # PyTorch sorts the lengths that it packs.
        if operator in ("Expand", "Tile") or (operator == "TopK" and name == node.output[0]):
            return _uniform([self.held_by(first)])
        held = [self.held_by(each) for each in node.input]
        if operator != "Concat":
            held.remove([_NEUTRAL[operator]])
        return _uniform(held)

    def _selected(
        self, sizes: list[Hashable], operator: str, inputs: list[str], attributes: dict[str, Any]
    ) -> list[Hashable]:
        if len(sizes) == 1:
            return sizes
        where = [self._graph.constant(each, each) if each else None for each in inputs]
        select: Any = OPERATORS["Slice"] if operator == "Slice" else np.take
        return list(np.ravel(select(np.array(sizes, object), *where, **attributes)))


def _uniform(parts: list[list[Hashable]]) -> list[Hashable]:
    (size,) = {size for part in parts for size in part}
    return [size]


def _declared_shapes(graph: Any) -> Iterator[tuple[str, list[Hashable]]]:
    for value in (*graph.input, *graph.value_info, *graph.output):
        yield value.name, [s.dim_value or s.dim_param for s in value.type.tensor_type.shape.dim]
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from _declared_shapes(attribute.g)
