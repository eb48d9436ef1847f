"""How each ONNX operator passes on the origin of its inputs."""

import contextlib
import functools
from typing import Any, NamedTuple

import numpy as np

from numbakit.core.extras import require
from numbakit.formats import origins
from numbakit.formats.onnx_graph import Graph
from numbakit.formats.origins import FED, STORED, ZERO, Origin, Step, among, given
from numbakit.formats.reading import decoding

_FIRST, _ALL = slice(1), slice(None)
# These take their elements from some inputs. The others are shapes, indices or conditions.
_SELECTING = {
    **dict.fromkeys(
        ["Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose"], _FIRST
    ),
    **dict.fromkeys(["Expand", "Tile", "Resize", "Upsample", "Slice", "Split", "Compress"], _FIRST),
    **dict.fromkeys(["Gather", "GatherElements", "GatherND", "ReverseSequence", "Dropout"], _FIRST),
    **dict.fromkeys(["DepthToSpace", "SpaceToDepth", "ReduceMax", "ReduceMin"], _FIRST),
    **dict.fromkeys(["SplitToSequence", "SequenceAt", "SequenceErase"], _FIRST),
    **dict.fromkeys(["ConcatFromSequence", "Optional", "OptionalGetElement"], _FIRST),
    **dict.fromkeys(["Concat", "SequenceConstruct", "SequenceEmpty"], _ALL),
    **dict.fromkeys(["Scatter", "ScatterElements", "ScatterND"], slice(0, 3, 2)),
    "SequenceInsert": slice(2),
    "Where": slice(1, 3),
}
_ELEMENTWISE = {
    *("Add", "Sub", "Mul", "Div", "Pow", "Mod", "Sum", "Mean", "Min", "Max", "Clip", "Cast"),
    *("Abs", "Neg", "Sign", "Sqrt", "Reciprocal", "Exp", "Log", "Erf", "Ceil", "Floor", "Round"),
    *("Sin", "Cos", "Tan", "Asin", "Acos", "Atan", "Sinh", "Cosh", "Tanh", "Asinh", "Atanh"),
    *("Relu", "LeakyRelu", "PRelu", "ThresholdedRelu", "Elu", "Selu", "Celu", "Gelu", "Mish"),
    *("Sigmoid", "HardSigmoid", "Swish", "HardSwish", "Softplus", "Softsign", "Shrink"),
    *("Equal", "Less", "Greater", "LessOrEqual", "GreaterOrEqual", "Not", "And", "Or", "Xor"),
}
_PRODUCTS = {"MatMul", "Gemm", "Conv", "ConvTranspose"}
_KEEPING_ZERO = {
    *("ReduceSum", "ReduceMean", "ReduceProd", "ReduceL1", "ReduceL2", "ReduceSumSquare"),
    *("CumSum", "Trilu", "MaxPool", "AveragePool", "GlobalMaxPool", "GlobalAveragePool"),
}
_BLIND_TO_VALUES = {
    *("Shape", "Size", "SequenceLength", "OptionalHasElement"),
    *("EyeLike", "RandomNormalLike", "RandomUniformLike"),
}


class _Value(NamedTuple):
    graph: Graph
    name: str


class Origins:
    """Those of the values that one recurrent `node` sees."""

    def __init__(self, model: Any, graph: Graph, node: Any) -> None:
        self.model, self.graph = model, graph
        self._results = _values(graph, node.output)

    def of(self, name: str) -> Origin:
        with decoding("the graph"):
            return origins.trace(_Value(self.graph.home_of(name), name), self._step_to)

    def _step_to(self, value: _Value) -> Step:
        graph, name = value
        if value in self._results:  # a loop hands the layer its own state, as a caller would
            return given(FED)
        if (source := graph.source(name)) is None:
            return _step_to_input(graph, name)
        if not isinstance(source, graph.onnx.NodeProto):
            return given(_of_stored(graph, source))
        if graph.subgraphs_of(source):
            return _step_to_output(graph, source, name)
        rule, operands = self._step_through(graph, source)
        if source.op_type in ("Slice", "Mul"):
            rule = functools.partial(_evaluated_if_need_be, value, rule)
        return rule, operands

    def _step_through(self, graph: Graph, node: Any) -> Step:
        operator = node.op_type if node.domain in ("", "ai.onnx") else None
        inputs = _values(graph, node.input)
        if operator in _BLIND_TO_VALUES:
            return given(STORED)
        if operator in ("Constant", "ConstantOfShape"):
            stored = [graph.onnx.helper.get_attribute_value(each) for each in node.attribute]
            return given(_of_stored(graph, stored[0]) if stored else ZERO)
        if operator == "Gather" and _is_embedding(graph, node):
            return origins.product, inputs
        if operator in _SELECTING:
            return among, inputs[_SELECTING[operator]]
        if operator == "Pad":
            padding = origins.of_array(graph.attributes(node).get("value", 0))
            return among, [inputs[0], next(iter(_values(graph, node.input[2:3])), padding)]
        if operator == "CastLike":
            return _cast_like, inputs[:1]
        if operator == "Sub" and inputs[0] == inputs[1]:
            return given(ZERO)
        if operator in _ELEMENTWISE:
            return functools.partial(self._elementwise, node), inputs
        if operator in _KEEPING_ZERO:
            return origins.linear, inputs[:1]
        is_product = operator in _PRODUCTS or (operator == "Einsum" and len(inputs) == 2)
        return origins.product if is_product else origins.blended, inputs

    def _elementwise(self, node: Any, operands: list[Origin]) -> Origin:
        factors = {"Mul": operands, "And": operands, "Div": operands[:1]}.get(node.op_type, [])
        if ZERO in factors:
            return ZERO
        return origins.elementwise(functools.partial(self._run, node), operands)

    def _run(self, node: Any, *arrays: np.ndarray) -> Any:
        """ONNX's own arithmetic, on one element."""
        helper, names = self.graph.onnx.helper, list(filter(None, node.input))
        function = helper.make_function("", "", names, node.output, [node], self.model.opset_import)
        evaluator = require("onnx.reference", extra="onnx").ReferenceEvaluator
        # The types can differ from the model's, since a zero of any type is `ZERO`.
        common = np.result_type(*arrays)
        feeds = {name: array.astype(common) for name, array in zip(names, arrays, strict=True)}
        with contextlib.suppress(ValueError), decoding():
            return evaluator(function).run(None, feeds, attributes={})[0]
        return STORED.fixed


def _values(graph: Graph, names: Any) -> list[_Value]:
    return [_Value(graph.home_of(name), name) for name in names if name]


def _of_stored(graph: Graph, stored: Any) -> Origin:
    if isinstance(stored, graph.onnx.SparseTensorProto):
        return among([ZERO, _of_stored(graph, stored.values)])
    with contextlib.suppress(ValueError), decoding():  # the rest of the model may be unreadable
        return origins.of_array(graph.plain(stored))
    return STORED


def _evaluated_if_need_be(value: _Value, rule: origins.Rule, operands: list[Origin]) -> Origin:
    """Part of a stored tensor can be zero where the whole is not."""
    if (origin := rule(operands)) == STORED:
        with contextlib.suppress(ValueError):
            return origins.of_array(value.graph.constant(value.name, value.name))
    return origin


def _cast_like(operands: list[Origin]) -> Origin:
    """Every type holds 0 and 1."""
    return origins.elementwise(lambda x: x if x in (0, 1) else STORED.fixed, operands)


def _is_embedding(graph: Graph, node: Any) -> bool:
    """Other gathers only reorder: PyTorch sorts a learned state by the inputs' lengths."""
    shape = list(getattr(graph.source(node.input[0]), "dims", ()))
    return len(shape) == 2 and shape[0] > 1 and not graph.attributes(node).get("axis")


def _step_to_input(graph: Graph, name: str) -> Step:
    if graph.outer is None:
        return given(FED)
    node, outputs = graph.owner, [value.name for value in graph.proto.output]
    position = [value.name for value in graph.proto.input].index(name)
    if node.op_type == "Loop":
        if position < 2:  # the count of passes, and the condition
            return given(STORED)
        carried = outputs[position - 1 : position]
    else:
        scanned = graph.outer.attributes(node).get("num_scan_inputs", len(graph.proto.input))
        carried = outputs[: len(graph.proto.input) - scanned][position : position + 1]
    start = node.input[position - len(graph.proto.input)]  # an old Scan has one more, in front
    return among, _values(graph.outer, [start]) + _values(graph, carried)


def _step_to_output(graph: Graph, node: Any, name: str) -> Step:
    position = list(node.output).index(name) - len(node.output)  # a Loop's body has one more
    bodies = graph.subgraphs_of(node)
    results = [
        each for body in bodies for each in _values(body, [body.proto.output[position].name])
    ]
    if node.op_type == "Loop":  # which may make no pass
        results += _values(graph, node.input[2:][len(node.output) + position :][:1])
    return among, results
