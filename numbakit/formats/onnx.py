"""ONNX's LSTM and GRU nodes."""

import contextlib
import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from numbakit.core.extras import require
from numbakit.formats import reading
from numbakit.formats.onnx_graph import Graph
from numbakit.formats.onnx_lengths import is_full_length
from numbakit.formats.onnx_origins import Origins
from numbakit.formats.origins import FED
from numbakit.formats.reading import LAYERS, OUR_GATES, Found, Loaded, decoding

_INPUTS = {"GRU": ["X", "W", "R", "B", "sequence_lens", "initial_h"]}
_INPUTS["LSTM"] = [*_INPUTS["GRU"], "initial_c", "P"]
_GATES = {"LSTM": "iofc", "GRU": "zrn"}
_ACTIVATIONS = {"LSTM": ["sigmoid", "tanh", "tanh"], "GRU": ["sigmoid", "tanh"]}
_CHOICES: dict[str, tuple[Any, ...]] = {  # the first is the default
    "direction": ("forward", "reverse", "bidirectional"),
    "layout": (0, 1),
    "input_forget": (0,),
    "clip": (None,),
}
_OWN_ATTRIBUTES = {"LSTM": "input_forget", "GRU": "linear_before_reset"}
_ATTRIBUTES = {"direction", "layout", "clip", "hidden_size", "activations"}
# Sigmoid and tanh have no parameters, and the first operator set could leave out Y.
_ATTRIBUTES |= {"activation_alpha", "activation_beta", "output_sequence"}


@contextlib.contextmanager
def layers_in(path: Path) -> Iterator[Found]:
    onnx, inliner = require("onnx", extra="onnx"), require("onnx.inliner", extra="onnx")
    with decoding():
        model = onnx.load(path, format="protobuf", load_external_data=False)
        if model.functions:
            _spell_out_defaults(model)
            model = inliner.inline_local_functions(model)
    if not model.opset_import:  # it follows the graph, and a file cut before it still parses
        raise ValueError("the file is truncated or in another format: it names no operator set")
    nodes = list(Graph(onnx, model.graph, path.parent).nodes())
    found: Found = [
        (_name(node), functools.partial(_build, node, graph, model))
        for node, graph in nodes
        if node.op_type in (*LAYERS, "DynamicQuantizeLSTM")
    ]
    if not found:
        raise ValueError(
            "it has no LSTM or GRU node (an exporter may have spelled one out as a Loop or as "
            f"plain operators; it has {sorted({str(node.op_type) for node, _ in nodes})})"
        )
    yield found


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


def _build(node: Any, graph: Graph, model: Any) -> Loaded:
    kind = node.op_type
    if node.domain not in ("", "ai.onnx") or kind not in LAYERS:
        raise reading.unsupported("operator", f"{node.domain}.{kind}", "ONNX's own LSTM and GRU")
    attributes = _checked_attributes(kind, graph.attributes(node))
    roles = _INPUTS[kind]
    if surplus := list(filter(None, node.input[len(roles) :])):
        raise ValueError(f"it has the inputs {surplus} beyond those of ONNX's {kind}, {roles}")
    inputs = {role: name for role, name in zip(roles, node.input, strict=False) if name}
    origins = Origins(model, graph, node)
    _check_states(inputs, origins)
    _check_lengths(inputs, origins, time_axis=attributes["layout"])
    tensors = {role: graph.constant(inputs[role], role) for role in "WRBP" if role in inputs}
    weights = _keyed_weights(kind, tensors, attributes)
    options = {"batch_first": attributes["layout"] == 1}
    options["reverse"] = attributes["direction"] == "reverse"
    if kind == "GRU":
        options["reset_after"] = bool(attributes.get("linear_before_reset"))
    return LAYERS[kind].from_state_dict(weights, **options)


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
    if unknown := sorted(attributes.keys() - {*_ATTRIBUTES, _OWN_ATTRIBUTES[kind]}):
        raise ValueError(f"it has the attributes {unknown}, which numbakit does not know")
    for name, choices in _CHOICES.items():
        if attributes.setdefault(name, choices[0]) not in choices:
            raise reading.unsupported(name, attributes[name], " or ".join(map(repr, choices)))
    usual = _ACTIVATIONS[kind]
    activations = attributes.get("activations", usual)
    if [str(name).lower() for name in activations] not in (usual, usual * 2):
        raise reading.unsupported("activations", activations, usual)
    return attributes


def _keyed_weights(
    kind: str, tensors: dict[str, np.ndarray], attributes: dict[str, Any]
) -> dict[str, np.ndarray]:
    for role in "WR":
        if role not in tensors or tensors[role].ndim != 3:
            raise ValueError(f"{role} must be given, with 3 axes")
    ends = ["_l0", "_l0_reverse"] if attributes["direction"] == "bidirectional" else ["_l0"]
    hidden, inputs = attributes.get("hidden_size", tensors["R"].shape[2]), tensors["W"].shape[2]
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
