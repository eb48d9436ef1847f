"""The layers in a Keras config, and the states and masks that its models call them with."""

import functools
import re
from collections import Counter
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from numbakit.core.lazy import lazy
from numbakit.formats import origins
from numbakit.formats.origins import FED, STORED, ZERO, Origin, Step, among, given
from numbakit.formats.reading import decoding

Entry = dict[str, Any]  # a layer in config.json: its "module", "class_name" and "config"

# These take their elements from one argument, which may be a list.
_SELECTING = {
    *("Identity", "Copy", "Cast", "StopGradient", "Dropout", "Concatenate", "Stack", "Split"),
    *("Reshape", "Flatten", "Squeeze", "ExpandDims", "Transpose", "Permute", "GetItem", "Slice"),
    *("BroadcastTo", "Tile", "Repeat", "RepeatVector", "Take", "TakeAlongAxis"),
}
_ELEMENTWISE = {"Add": np.add, "Subtract": np.subtract, "Multiply": np.multiply, "Tanh": np.tanh}
_ELEMENTWISE |= {"Negative": np.negative, "Divide": np.divide, "TrueDivide": np.divide}
_KEEPING_ZERO = {"Sum", "Mean", "Max", "Min", "Relu", "relu", "tanh", "linear"}
_FILLS = {"ZerosLike": ZERO, "OnesLike": origins.of_array(1), "Shape": STORED, "Size": STORED}


def class_of(entry: Entry) -> str:
    """A user's class keeps its module, so that it is never taken for one of Keras's."""
    module, name = str(entry["module"]), str(entry["class_name"])
    return name if module.partition(".")[0] == "keras" else f"{module}.{name}"


@dataclass(eq=False)
class Place:
    """A layer in one model. A shared layer has several places."""

    entry: Entry
    group: str  # the path of its weights, which Keras names by class, not by `name`
    outer: "Place | None" = None

    @property
    def name(self) -> str:
        return str(self.entry["config"].get("name"))

    @property
    def calls(self) -> list[dict[str, Any]]:
        return self.entry.get("inbound_nodes", [])

    @lazy
    def inner(self) -> list["Place"]:
        config, seen, places = self.entry["config"], Counter[str](), []
        if self.entry["class_name"] == "TimeDistributed":
            return [Place(config["layer"], f"{self.group}/layer", self)]
        layers = config.get("layers") if isinstance(config, dict) else None
        for layer in layers if isinstance(layers, list) else ():
            if isinstance(layer, dict) and "class_name" in layer:
                name = re.sub(r"(?<=.)(?=[A-Z][a-z])|(?<=[a-z])(?=[A-Z])", "_", layer["class_name"])
                name, count = name.lower(), seen[name.lower()]
                seen[name] += 1
                path = f"{self.group}/layers/{name}" + (f"_{count}" if count else "")
                places.append(Place(layer, path.lstrip("/"), self))
        return places

    def walk(self) -> Iterator["Place"]:
        yield self
        for place in self.inner:
            yield from place.walk()


class _Call(NamedTuple):
    place: Place
    number: int


def check_calls(place: Place, weighted: set[str], has_dropout: bool) -> None:
    """`weighted` has the groups of the layers that have weights directly in them."""
    step_to = functools.partial(_step_to, weighted)
    with decoding("config.json"):
        states = [origins.trace(each, step_to) for each in _passed(place, "initial_state", 1)]
        masks = [origins.trace(each, step_to) for each in _passed(place, "mask", 2)]
        is_training = any(each != ZERO for each in _passed(place, "training", 3))
    if not all(state.is_fed_or_zero for state in states):
        raise ValueError(
            "initial_state is stored in the file and is not zero, as far as numbakit can show, but "
            "a layer has no initial state of its own; save the model with the state as an input"
        )
    if any(mask.fixed not in (None, True) for mask in masks):
        raise ValueError(
            "mask is stored in the file and hides some steps, but a layer has no mask of its own; "
            "save the model without it, and pass lengths"
        )
    if is_training and has_dropout:
        raise ValueError(
            "it is called with training=True, so its dropout always acts; save the model without it"
        )


def _passed(place: Place, keyword: str, position: int) -> Iterator[Hashable]:
    """An argument of every call. What is around the layer hands its keywords on."""
    for call in place.calls:
        yield from _operands(call["args"][position : position + 1], place)
    around: Place | None = place
    while around:
        for call in around.calls:
            yield from _operands(call["kwargs"].get(keyword), around)
        around = around.outer


def _operands(argument: Any, place: Place) -> list[Hashable]:
    """For each tensor in an argument, the layer that gives it, or else its origin."""
    match argument:
        case {"class_name": "__keras_tensor__", "config": {"keras_history": [name, *_]}}:
            return [_named(name, place.outer)]
        case {"class_name": "__tensor__" | "__numpy__", "config": {"value": value}}:
            return [origins.of_array(value)]
        case {"class_name": "__tuple__", "config": {"value": items}} | [*items]:
            return [each for item in items for each in _operands(item, place)]
        case {"class_name": _}:
            return [STORED]
        case dict():
            return _operands([argument[key] for key in sorted(argument)], place)
    return [] if argument is None else [origins.of_array(argument)]


def _named(name: str, model: Any) -> Place:
    return next(place for place in model.inner if place.entry.get("name") == name)


def _ends(names: Any, model: Place) -> list[Place]:
    """The layers in a model's "input_layers" or "output_layers", in the order of `_operands`."""
    match names:
        case [str(name), int(), int()]:
            return [_named(name, model)]
        case {"class_name": "__tuple__", "config": {"value": items}}:
            return _ends(items, model)
        case dict():
            return _ends([names[key] for key in sorted(names)], model)
    return [place for item in names for place in _ends(item, model)]


def _step_to(weighted: set[str], value: Any) -> Step:
    if isinstance(value, _Call):
        return _step_through(value, weighted)
    if value.entry["class_name"] != "InputLayer":
        return among, [_Call(value, n) for n in range(len(value.calls))]
    if not (model := value.outer).calls:
        return given(FED)
    position = _ends(model.entry["config"]["input_layers"], model).index(value)
    return among, [_operands(call["args"][0], model)[position] for call in model.calls]


def _step_through(call: _Call, weighted: set[str]) -> Step:
    place, kind = call.place, class_of(call.place.entry)
    arguments = place.calls[call.number]
    positional = _operands(arguments["args"], place)
    operands = positional + _operands(arguments["kwargs"], place)
    if kind in _FILLS:
        return given(_FILLS[kind])
    if kind == "FullLike":
        return among, operands[1:2] or [STORED]
    if kind == "Functional":
        return among, _ends(place.entry["config"]["output_layers"], place)
    if kind in _SELECTING:
        return among, _operands(arguments["args"][:1], place) or operands
    if kind == "Where":
        return among, operands[1:]
    if kind in _ELEMENTWISE:
        return functools.partial(_elementwise, kind), positional or operands
    if (place.entry["config"]["activation"] if kind == "Activation" else kind) in _KEEPING_ZERO:
        return origins.linear, operands
    if "." in kind and place.group in weighted:  # its code may return a learned state as it is
        return among, [*operands, STORED]
    return origins.product if kind == "Matmul" else origins.blended, operands


def _elementwise(kind: str, operands: list[Origin]) -> Origin:
    if kind == "Multiply" and ZERO in operands:
        return ZERO
    function: Any = _ELEMENTWISE[kind]
    many = function if function.nin == 1 else lambda *arrays: functools.reduce(function, arrays)
    return origins.elementwise(many, operands)
