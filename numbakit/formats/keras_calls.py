"""The states and masks that a Keras model calls a layer with."""

import functools
import itertools
import re
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

import numpy as np

from numbakit.formats import origins
from numbakit.formats.keras_config import Entry, Link, Place, class_of, flattened, function_of
from numbakit.formats.origins import FED, STORED, ZERO, Origin, Step, among, given
from numbakit.formats.reading import decoding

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
_FILLS |= {"Zeros": ZERO, "Ones": origins.of_array(1)}
# An .h5 file does not say which classes are Keras's. These have weights.
_WEIGHTED_BUILT_IN = re.compile(
    r"(Einsum)?Dense|Embedding|PReLU|TimeDistributed|Bidirectional|(Simple)?RNN|(CuDNN)?(LSTM|GRU)"
    r"|\w*Conv(LSTM)?\dD\w*|(Batch|Layer|Group)?Normalization|(MultiHead|Additive)?Attention"
)


class _Call(NamedTuple):
    place: Place
    number: int


def check_calls(place: Place, weighted: set[str], has_dropout: bool) -> None:
    """`weighted` has the groups of the layers that have weights directly in them."""
    step_to = functools.partial(_step_to, weighted)
    with decoding("its config"):
        # Keras 2 lists the states after the input.
        listed = [each for call in place.calls for each in _operands(call["args"][:1], place)[1:]]
        starts = [*listed, *_passed(place, "initial_state", 1)]
        states = [origins.trace(each, step_to) for each in starts]
        masks = [origins.trace(each, step_to) for each in _passed(place, "mask", 2)]
        is_training = any(each != ZERO for each in _passed(place, "training", 3))
    if not all(state.is_fed_or_zero for state in states):
        raise ValueError(
            "initial_state is stored in the file and is not zero, as far as numbakit can show, but "
            "a layer has no initial state of its own; save the model with the state as an input, "
            "or run it whole with nk.load_model"
        )
    if any(mask.fixed not in (None, True) for mask in masks):
        raise ValueError(
            "mask is stored in the file and hides some steps, but a layer has no mask of its own; "
            "save the model without it, and pass lengths, or run it whole with nk.load_model"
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
    return [
        _named(leaf.layer, place.outer) if isinstance(leaf, Link) else origins.of_array(leaf)
        for leaf in flattened(argument)
        if leaf is not None
    ]


def _named(name: str, model: Any) -> Place:
    """Keras 2 repeats a shared layer's calls in every model that has it."""
    root = model
    while root.outer:
        root = root.outer
    places = itertools.chain(model.inner, root.walk())
    return next(place for place in places if place.entry.get("name") == name)


def _ends(model: Place, side: str) -> list[Place]:
    return [_named(link.layer, model) for link in flattened(model.ends(side))]


def _step_to(weighted: set[str], value: Any) -> Step:
    if isinstance(value, _Call):
        return _step_through(value, weighted)
    if value.entry["class_name"] != "InputLayer":
        return among, [_Call(value, n) for n in range(len(value.calls))]
    if not (model := value.outer).calls:
        return given(FED)
    position = _ends(model, "input").index(value)
    return among, [_operands(call["args"][0], model)[position] for call in model.calls]


def _step_through(call: _Call, weighted: set[str]) -> Step:
    place, kind = call.place, _operation_of(call.place.entry)
    arguments = place.calls[call.number]
    positional = _operands(arguments["args"], place)
    operands = positional + _operands(arguments["kwargs"], place)
    if kind in _FILLS:
        return given(_FILLS[kind])
    if kind == "FullLike":
        return among, operands[1:2] or [STORED]
    if kind == "Fill":
        return among, _operands(arguments["kwargs"].get("value"), place) or [STORED]
    if kind in ("Functional", "Model"):
        return among, _ends(place, "output")
    if kind in _SELECTING:
        return among, _operands(arguments["args"][:1], place) or operands
    if kind == "Where":
        return among, operands[1:]
    if kind in _ELEMENTWISE:
        return functools.partial(_elementwise, kind), positional or operands
    if (place.entry["config"]["activation"] if kind == "Activation" else kind) in _KEEPING_ZERO:
        return origins.linear, operands
    is_custom = "." in kind if "module" in place.entry else not _WEIGHTED_BUILT_IN.fullmatch(kind)
    if is_custom and place.group in weighted:  # its code may return a learned state as it is
        return among, [*operands, STORED]
    return origins.product if kind == "Matmul" else origins.blended, operands


def _operation_of(entry: Entry) -> str:
    kind, config = class_of(entry), entry["config"]
    if kind == "TensorFlowOpLayer" and config["node_def"]["op"] in _FILLS:
        return str(config["node_def"]["op"])
    return function_of(entry) or kind


def _elementwise(kind: str, operands: list[Origin]) -> Origin:
    if kind == "Multiply" and ZERO in operands:
        return ZERO
    function: Any = _ELEMENTWISE[kind]
    many = function if function.nin == 1 else lambda *arrays: functools.reduce(function, arrays)
    return origins.elementwise(many, operands)
