"""The layers in a Keras config, as a tree, and what its models call them with."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from numbakit.core.lazy import lazy

Entry = dict[str, Any]  # a layer in the config: its "class_name", its "config", maybe its "module"
Call = dict[str, Any]  # its "args" and "kwargs"

KINDS = {"LSTM": "LSTM", "GRU": "GRU", "SimpleRNN": "RNN", "CuDNNLSTM": "LSTM", "CuDNNGRU": "GRU"}


def class_of(entry: Entry) -> str:
    """A user's class keeps its module, so that it is never taken for one of Keras's."""
    module, name = str(entry.get("module", "keras")), str(entry["class_name"])
    return name if module.partition(".")[0] in ("keras", "tf_keras") else f"{module}.{name}"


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
        return [node if "args" in node else _as_call(node) for node in nodes]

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
