"""ONNX's recurrent nodes, and its stored tensors."""

import contextlib
import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from numbakit.core.extras import require
from numbakit.formats import reading
from numbakit.formats.onnx_activations import activations_of
from numbakit.formats.onnx_graph import Graph, dequantized
from numbakit.formats.onnx_lengths import is_full_length
from numbakit.formats.onnx_origins import Origins
from numbakit.formats.origins import FED
from numbakit.formats.reading import OUR_GATES, Arrays, Contents, Found, Loaded, Options, decoding


class _Operator(NamedTuple):
    kind: str
    inputs: tuple[str, ...]
    domains: tuple[str, ...] = ("", "ai.onnx")


_INPUTS = "X", "W", "R", "B", "sequence_lens", "initial_h"
_LSTM_INPUTS = *_INPUTS, "initial_c", "P"
_SCALES = "W_scale", "W_zero_point", "R_scale", "R_zero_point"
_OPERATORS = {
    "RNN": _Operator("RNN", _INPUTS),
    "GRU": _Operator("GRU", _INPUTS),
    "LSTM": _Operator("LSTM", _LSTM_INPUTS),
    "DynamicQuantizeLSTM": _Operator("LSTM", (*_LSTM_INPUTS, *_SCALES), ("com.microsoft",)),
}
_GATES = {"LSTM": "iofc", "GRU": "zrn", "RNN": "h"}
_CHOICES: dict[str, tuple[Any, ...]] = {  # the first is the default
    "direction": ("forward", "reverse", "bidirectional"),
    "layout": (0, 1),
    "input_forget": (0,),
    "clip": (None,),
}
_OWN_ATTRIBUTES = {"LSTM": "input_forget", "GRU": "linear_before_reset"}
_ATTRIBUTES = {"direction", "layout", "clip", "hidden_size"}
_ATTRIBUTES |= {"activations", "activation_alpha", "activation_beta"}
_ATTRIBUTES |= {"output_sequence"}  # the first operator set could leave out Y


@contextlib.contextmanager
def opened(path: Path) -> Iterator[Contents]:
    onnx, model = parsed(path)
    graph = Graph(onnx, model.graph, path)
    yield Contents(lambda: _layers(graph, model), lambda: _arrays(graph))


def parsed(path: Path) -> tuple[Any, Any]:
    """The `onnx` package, and the model with its functions written out."""
    onnx, inliner = require("onnx", extra="onnx"), require("onnx.inliner", extra="onnx")
    with decoding():
        model = onnx.load(path, format="protobuf", load_external_data=False)
        if model.functions:
            _spell_out_defaults(model)
            model = inliner.inline_local_functions(model)
    if not model.opset_import:  # it follows the graph, and a file cut before it still parses
        raise ValueError("the file is truncated or in another format: it names no operator set")
    return onnx, model


def _layers(main: Graph, model: Any) -> list[Found]:
    found = [
        Found(_name(node), functools.partial(_build, node, graph, model), node.op_type == "RNN")
        for node, graph in main.nodes()
        if node.op_type in _OPERATORS
    ]
    if not found:
        operators = sorted({str(node.op_type) for node, _ in main.nodes()})
        raise reading.no_layer(
            f"LSTM or GRU node, nor an RNN one, only {operators}. If an exporter spelled one out "
            "in those, run it whole with nk.load_model, or load the file that it was exported from"
        )
    return found


def _arrays(main: Graph) -> Arrays:
    """The initializers. Some exporters write none, and keep every weight in a Constant node."""
    stored = [
        (graph, tensor.name)
        for graph in main.walk()
        for tensor in (
            *graph.proto.initializer,
            *(s.values for s in graph.proto.sparse_initializer),
        )
    ] or [
        (graph, name)
        for node, graph in main.nodes()
        if node.op_type == "Constant"
        for name in node.output
    ]
    unique = reading.numbered(name for _, name in stored)
    return {
        key: functools.partial(graph.constant, name, repr(name))
        for key, (graph, name) in zip(unique, stored, strict=True)
    }


def _spell_out_defaults(model: Any) -> None:
    """The inliner drops a function's default attributes, so every call is given them."""
    defaults = {(f.domain, f.name, f.overload): f.attribute_proto for f in model.functions}
    pending = [model.graph, *model.functions]
    while pending:
        for node in pending.pop().node:
            pending += [attribute.g for attribute in node.attribute if attribute.HasField("g")]
            given = {attribute.name for attribute in node.attribute}
            own = defaults.get((node.domain, node.op_type, node.overload), ())
            node.attribute.extend(default for default in own if default.name not in given)


def _name(node: Any) -> str:
    return str(next(filter(None, [node.name, *node.output]), node.op_type))


def _build(node: Any, graph: Graph, model: Any, stated: Options) -> Loaded:
    try:
        return _layer(node, graph, model, stated)
    except ValueError as error:
        advice = "nk.load_model, which runs a whole model, honours more of what a file can say"
        raise ValueError(f"{error}. {advice}") from error.__cause__


def _layer(node: Any, graph: Graph, model: Any, stated: Options) -> Loaded:
    kind, roles, domains = _OPERATORS[node.op_type]
    if node.domain not in domains:
        raise reading.unsupported("operator", f"{node.domain}.{node.op_type}", "ONNX's own")
    attributes = _checked_attributes(kind, graph.attributes(node))
    if surplus := list(filter(None, node.input[len(roles) :])):
        raise ValueError(f"it has the inputs {surplus} beyond those of {node.op_type}, {roles}")
    inputs = {role: name for role, name in zip(roles, node.input, strict=False) if name}
    origins = Origins(model, graph, node)
    _check_states(inputs, origins)
    _check_lengths(inputs, origins, time_axis=attributes["layout"])
    tensors = {role: graph.constant(inputs[role], role) for role in "WRBP" if role in inputs}
    for role in "WR":
        if role not in tensors or tensors[role].ndim != 3:
            raise ValueError(f"{role} must be given, with 3 axes")
        if f"{role}_scale" in roles:
            tensors[role] = _widened(tensors[role], role, inputs, graph)
    ends = ["_l0", "_l0_reverse"] if attributes["direction"] == "bidirectional" else ["_l0"]
    recorded = {
        "batch_first": attributes["layout"] == 1,
        "reverse": attributes["direction"] == "reverse",
        "reset_after": bool(attributes.get("linear_before_reset")),
        "cell_clip": None,
        **activations_of(kind, attributes, directions=len(ends)),
    }
    weights = _keyed_weights(kind, tensors, attributes.get("hidden_size"), ends)
    return reading.layer_of(kind, weights, stated | recorded)


def _widened(matrix: np.ndarray, role: str, inputs: dict[str, str], graph: Graph) -> np.ndarray:
    """onnxruntime stores it transposed, with a scale for each direction or for each unit."""
    parts = f"{role}_scale", f"{role}_zero_point"
    factors = [graph.constant(inputs.get(part, part), part) for part in parts]
    with decoding(" or ".join(parts)):
        scale, zero_point = (each.reshape(len(matrix), 1, -1) for each in factors)
        return dequantized(matrix, scale, zero_point).swapaxes(1, 2)


def _check_states(inputs: dict[str, str], origins: Origins) -> None:
    for role in ("initial_h", "initial_c"):
        if role in inputs and not origins.of(inputs[role]).is_fed_or_zero:
            raise ValueError(
                f"{role} is stored in the file and is not zero, as far as numbakit can show, but a "
                "layer has no initial state of its own; export the model with the state as an input"
            )


def _check_lengths(inputs: dict[str, str], origins: Origins, time_axis: int) -> None:
    if (lengths := inputs.get("sequence_lens")) is None or origins.of(lengths) == FED:
        return
    if not is_full_length(lengths, inputs.get("X", ""), time_axis, origins):
        raise ValueError(
            "sequence_lens is stored in the file and is not shown to be the length of X, but a "
            "layer has no lengths of its own; export the model with the lengths as an input"
        )


def _checked_attributes(kind: str, attributes: dict[str, Any]) -> dict[str, Any]:
    if unknown := sorted(attributes.keys() - {*_ATTRIBUTES, _OWN_ATTRIBUTES.get(kind)}):
        raise ValueError(f"it has the attributes {unknown}, which numbakit does not know")
    for name, choices in _CHOICES.items():
        if attributes.setdefault(name, choices[0]) not in choices:
            raise reading.unsupported(name, attributes[name], " or ".join(map(repr, choices)))
    return attributes


def _keyed_weights(
    kind: str, tensors: dict[str, np.ndarray], hidden: Any, ends: list[str]
) -> dict[str, np.ndarray]:
    hidden, inputs = tensors["R"].shape[2] if hidden is None else hidden, tensors["W"].shape[2]
    if not isinstance(hidden, int) or hidden != tensors["R"].shape[2]:
        raise ValueError(f"hidden_size = {hidden!r}, but R has shape {tensors['R'].shape}")
    rows = len(_GATES[kind]) * hidden
    shapes = {"W": (rows, inputs), "R": (rows, hidden), "B": (2 * rows,), "P": (3 * hidden,)}
    for role, tensor in tensors.items():
        reading.as_weight(tensor, role, (len(ends), *shapes[role]))

    weights = {}
    for side, end in enumerate(ends):
        named = {"weight_ih": tensors["W"][side], "weight_hh": tensors["R"][side]}
        if "B" in tensors:
            named["bias_ih"], named["bias_hh"] = np.split(tensors["B"][side], 2)
        for name, array in named.items():
            weights[name + end] = reading.reordered(array, _GATES[kind], OUR_GATES[kind])
        if "P" in tensors:
            peepholes = reading.reordered(tensors["P"][side], "iof", "ifo")
            weights[f"weight_ch{end}"] = peepholes.reshape(3, -1)
    return weights
