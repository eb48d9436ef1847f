"""An ONNX file as plain data, once all its operators and attributes are known to be supported."""

import contextlib
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np

from numbakit.formats.onnx import parsed
from numbakit.formats.onnx_tensors import array_of
from numbakit.formats.reading import decoding
from numbakit.models.onnx_running import OPERATORS, Graph, Operation, parameters_of
from numbakit.models.onnx_source import OnnxSource
from numbakit.models.source import Tensor

OPSETS = range(9, 30)  # whose operators have been compared with the table
_FEW_ITEMS = 8  # a float tensor with no more may be a shape, unless one of these reads it:
_LEARNING = "Add", "Conv", "Gemm", "GRU", "LSTM", "MatMul", "Normalization", "PRelu", "RNN"


def read(path: Path) -> OnnxSource:
    onnx, model = parsed(path)
    reader, main = _Reader(onnx, model, path), model.graph
    graph = reader.graph(main, is_main=True)
    fed = [value for value in main.input if value.name in graph.inputs]
    inputs, outputs = ({v.name: reader.tensor(v) for v in each} for each in (fed, main.output))
    if reader.refused:
        raise ValueError(f"numbakit does not support {'; '.join(sorted(reader.refused))}")
    if not outputs:
        raise ValueError("it has no output")
    graph = graph._replace(outputs=tuple(outputs))
    holders: tuple[Any, ...] = *inputs.values(), *outputs.values(), *reader.weights.values()
    dtype = np.dtype(np.float64 if any(each.dtype == np.float64 for each in holders) else "f4")
    weights = {key: np.require(w, dtype, ["C", "ALIGNED"]) for key, w in reader.weights.items()}
    return OnnxSource(graph, inputs, outputs, weights, dtype)


class _Reader:
    def __init__(self, onnx: Any, model: Any, path: Path) -> None:
        self._onnx, self._path = onnx, path
        own = (each.version for each in model.opset_import if each.domain in ("", "ai.onnx"))
        self._opset = max(own, default=OPSETS[0])
        self.weights: dict[str, np.ndarray] = {}
        self.refused: set[str] = set()
        newest = onnx.defs.onnx_opset_version()
        if self._opset > newest:
            raise ValueError(
                f"it has the operator set {self._opset}, but the installed onnx knows only those "
                f"up to {newest}; upgrade it"
            )

    def tensor(self, value: Any) -> Tensor:
        if (kind := value.type.WhichOneof("value")) != "tensor_type":
            self.refused.add(f"{value.name!r}, which is a {kind} and no tensor")
            return Tensor(None, np.dtype(bool))
        own = value.type.tensor_type
        sizes = tuple(each.dim_value if each.dim_value > 0 else None for each in own.shape.dim)
        return Tensor(
            sizes if own.HasField("shape") else None, self._dtype(own.elem_type, value.name)
        )

    def _dtype(self, number: int, holder: str) -> np.dtype:
        with decoding(f"the type of {holder!r}"):
            dtype = self._onnx.helper.tensor_dtype_to_np_dtype(number)
        if dtype.type.__module__ != "numpy" or dtype.kind not in "fiub":
            self.refused.add(
                f"the dtype {self._onnx.TensorProto.DataType.Name(number)}, in {holder}"
            )
        return dtype

    def graph(self, proto: Any, is_main: bool = False) -> Graph:
        if proto.sparse_initializer:
            self.refused.add("sparse initializers")
        stored = {each.name: self._plain(each, each.name) for each in proto.initializer}
        operations, readers = [], defaultdict(list)
        for operation in filter(None, map(self._operation, proto.node)):
            for name in operation.inputs:
                readers[name].append(operation.operator)
            if operation.operator == "Constant" and "value" in operation.attributes:
                stored |= dict.fromkeys(operation.outputs, operation.attributes["value"])
            else:
                operations.append(operation)
        for name, array in stored.items():
            is_learnt = array.ndim and any(w in op for op in readers[name] for w in _LEARNING)
            if array.dtype.kind == "f" and array.size and (array.size > _FEW_ITEMS or is_learnt):
                key = f"{name}#{len(self.weights)}" if name in self.weights else name
                self.weights[key], stored[name] = array, key
        inputs = (each.name for each in proto.input if not (is_main and each.name in stored))
        return Graph(tuple(inputs), tuple(y.name for y in proto.output), stored, tuple(operations))

    def _operation(self, node: Any) -> Operation | None:
        name, schema = node.op_type, self._schema(node)
        attributes = {each.name: self._attribute(each, name) for each in node.attribute}
        if not schema:
            domain = f"{node.domain}." * bool(node.domain)
            self.refused.add(
                domain + name + f" in operator set {self._opset}" * (name in OPERATORS)
            )
            return None
        understood = schema.attributes.keys() & parameters_of(name).keys()
        self.refused |= {
            f"{name} with the attribute {each}" for each in attributes.keys() - understood
        }
        for formal, given in zip(
            schema.inputs, [*node.input, *[""] * schema.min_input], strict=False
        ):
            if not given and formal.option == formal.option.Single:
                self.refused.add(f"{name} without its input {formal.name}")
        if len(node.input) > schema.max_input:
            self.refused.add(f"{name} with {len(node.input)} inputs")
        ends = tuple(node.input), tuple(node.output)
        return Operation(name, schema.since_version, node.name, *ends, attributes)

    def _schema(self, node: Any) -> Any:
        """None unless the operator means what it does in one of our sets."""
        with contextlib.suppress(self._onnx.defs.SchemaError):
            if node.domain in ("", "ai.onnx") and node.op_type in OPERATORS:
                sets = self._opset, min(max(self._opset, OPSETS[0]), OPSETS[-1])
                own, ours = (self._onnx.defs.get_schema(node.op_type, each) for each in sets)
                return own if own.since_version == ours.since_version else None

    def _attribute(self, attribute: Any, operator: str) -> Any:
        with decoding(f"the attribute {attribute.name} of {operator}"):
            value = self._onnx.helper.get_attribute_value(attribute)
        if attribute.name in ("to", "dtype") and isinstance(value, int):
            return self._dtype(value, operator)
        return self._plain(value, operator)

    def _plain(self, value: Any, holder: str) -> Any:
        if isinstance(value, self._onnx.TensorProto):
            self._dtype(value.data_type, holder)
            return array_of(self._onnx, value, self._path)
        if isinstance(value, self._onnx.GraphProto):
            return self.graph(value)
        if isinstance(value, list):
            return [self._plain(each, holder) for each in value]
        return value.decode() if isinstance(value, bytes) else value
