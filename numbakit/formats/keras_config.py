"""The layers in a Keras config, as a tree, and what its models call them with."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from numbakit.core.lazy import lazy

Entry = dict[str, Any]  # a layer in the config: its "class_name", its "config", maybe its "module"
Call = dict[str, Any]  # its "args" and "kwargs"

KINDS = {"LSTM": "LSTM", "GRU": "GRU", "SimpleRNN": "RNN", "CuDNNLSTM": "LSTM", "CuDNNGRU": "GRU"}
INERT_OPTION = re.compile(
    # Those that say how a layer is built or run,
    r"name|dtype|autocast|unroll|use_cudnn|implementation|input_(shape|dim|length)"
    r"|batch_input_shape|use_one_hot_matmul|robust_masking"
    # and those that act only in training.
    r"|trainable|seed|unit_forget_bias|\w+_(initializer|regularizer|constraint)|l1|l2"
    r"|(recurrent_)?dropout|rate|noise_shape|stddev|(renorm_)?momentum|synchronized"
)
_FROM_TENSORFLOW = {"Concat": "Concatenate", "Getitem": "GetItem"}


@dataclass(frozen=True)
class Link:
    """A tensor in a model: which output, of which call, of which layer."""

    layer: str
    call: int
    output: int


def class_of(entry: Entry) -> str:
    """A user's class keeps its module, so that it is never taken for one of Keras's."""
    module, name = str(entry.get("module", "keras")), str(entry["class_name"])
    return name if module.partition(".")[0] in ("keras", "tf_keras") else f"{module}.{name}"


def function_of(entry: Entry) -> str | None:
    """Keras 2 wraps TensorFlow's functions in layers. They get the names of Keras 3's."""
    if class_of(entry) not in ("TFOpLambda", "SlicingOpLambda"):
        return None
    name = entry["config"]["function"].rpartition(".")[2].removeprefix("reduce_")
    name = name.title().replace("_", "")
    return str(_FROM_TENSORFLOW.get(name, name))


def decoded(value: Any) -> Any:
    """Arguments or options, with links, arrays and slices in place of their JSON."""
    match value:
        case {"class_name": "__keras_tensor__", "config": {"keras_history": history}}:
            return Link(*history)
        case ["_CONSTANT_VALUE", -1, constant, *_]:  # this and the next are Keras 2's
            return decoded(constant)
        case [str(name), int(call), int(output), *_]:
            return Link(name, call, output)
        case {"class_name": "__tensor__" | "__numpy__", "config": {"value": numbers}}:
            return np.asarray(numbers)
        case {"class_name": "__tuple__", "config": {"value": items}} | [*items]:
            return list(map(decoded, items))
        case {"class_name": "__tuple__", "items": items}:
            return decoded(items)
        case {"class_name": "__slice__", "config": ends} | ({"start": _, "stop": _} as ends):
            return slice(*(decoded(ends[end]) for end in ("start", "stop", "step")))
        case {"class_name": "__ellipsis__"}:
            return ...
        case dict() if "class_name" not in value:
            return {key: decoded(item) for key, item in value.items()}
    return value


def flattened(value: Any) -> list[Any]:
    """The leaves of a decoded value, in Keras's order."""
    if isinstance(value, dict) and "class_name" not in value:
        value = [value[key] for key in sorted(value)]
    if isinstance(value, list):
        return [leaf for item in value for leaf in flattened(item)]
    return [value.start, value.stop, value.step] if isinstance(value, slice) else [value]


def kind_of(entry: Entry) -> str | None:
    """Which of our layers it is named as, inside any wrappers."""
    if entry["class_name"] in ("Bidirectional", "RNN"):
        inner = entry["config"].get("layer") or entry["config"].get("cell")
        return kind_of(inner) if isinstance(inner, dict) and "class_name" in inner else None
    return KINDS.get(entry["class_name"].removesuffix("Cell"))


def snake_case(name: str) -> str:
    return re.sub(r"(?<=.)(?=[A-Z][a-z])|(?<=[a-z])(?=[A-Z])", "_", re.sub(r"\W", "", name)).lower()


@dataclass(eq=False)
class Place:
    """A layer in one model. A shared layer has several places."""

    entry: Entry
    path: str = ""  # from the outer layer's weights to its own, which Keras names by class
    outer: "Place | None" = None

    def __post_init__(self) -> None:
        if isinstance(layers := self.entry["config"], list):  # a Sequential before Keras 2.2.3
            self.entry = self.entry | {"config": {"name": self.entry.get("name"), "layers": layers}}

    @property
    def group(self) -> str:
        return f"{self.outer.group}/{self.path}".lstrip("/") if self.outer else ""

    @property
    def name(self) -> str:
        return str(self.entry["config"].get("name"))

    @lazy
    def calls(self) -> list[Call]:
        nodes = self.entry.get("inbound_nodes", [])
        return [decoded(node if "args" in node else _as_call(node)) for node in nodes]

    def ends(self, side: str) -> Any:
        """The links to a Functional model's "input" or "output"."""
        return decoded(self.entry["config"][f"{side}_layers"])

    @lazy
    def inner(self) -> list["Place"]:
        config, seen, places = self.entry["config"], Counter[str](), []
        if self.entry["class_name"] == "TimeDistributed":
            return [Place(config["layer"], "layer", self)]
        layers = config.get("layers") if isinstance(config, dict) else None
        for layer in layers if isinstance(layers, list) else ():
            if isinstance(layer, dict) and "class_name" in layer:
                name = snake_case(layer["class_name"].rpartition(">")[2])
                number = f"_{seen[name]}" if seen[name] else ""
                seen[name] += 1
                places.append(Place(layer, f"layers/{name}{number}", self))
        return places

    @property
    def unwrapped(self) -> "Place":
        return self.inner[0].unwrapped if self.entry["class_name"] == "TimeDistributed" else self

    def walk(self) -> Iterator["Place"]:
        yield self
        for place in self.inner:
            yield from place.walk()

    def leaves(self) -> Iterator["Place"]:
        """The layers that are not models, with their wrappers."""
        for place in self.unwrapped.inner:
            yield from place.leaves() if place.unwrapped.inner else [place]


def _as_call(node: Any) -> Call:
    """In Keras 2, a call is its input tensors, and each of them ends with the keywords."""
    first = _first_tensor(node)
    keywords = dict(first[3]) if len(first) > 3 else {}
    second_operand = [keywords.pop("y")] if "y" in keywords else []  # of a TensorFlow function
    return {"args": [node, *second_operand], "kwargs": keywords}


def _first_tensor(node: Any) -> list[Any]:
    match node:
        case [str(), *_]:
            return list(node)
        case [first, *_]:
            return _first_tensor(first)
        case dict():
            return _first_tensor(next(iter(node.values())))
    raise ValueError(f"a layer is called with {node!r} in place of a tensor")
