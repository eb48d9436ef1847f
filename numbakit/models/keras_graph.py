"""A Keras config as one flat list of calls. Nested models and wrappers are written out."""

import itertools
from graphlib import TopologicalSorter
from typing import Any

import numpy as np

from numbakit.cells.standins import MOST_OPERATIONS
from numbakit.core.lazy import lazy
from numbakit.formats import keras_cells, reading
from numbakit.formats.keras import File, cell_group
from numbakit.formats.keras_config import (
    INERT_OPTION,
    KINDS,
    Entry,
    Link,
    Place,
    class_of,
    decoded,
    flattened,
    function_of,
)
from numbakit.formats.keras_weights import read
from numbakit.models import keras_merging, keras_recurrent  # noqa: F401
from numbakit.models.keras_layers import ACTIVATIONS
from numbakit.models.keras_running import ROWS, Node, Options, Slot, substituted

MODELS = "Functional", "Model", "Sequential"
_OFF = "sparse", "ragged", "optional", "renorm"  # these are understood only while they are false
_POLICIES = {name: name.removeprefix("mixed_") for name in ("float64", "float16", "mixed_float16")}
_POLICIES |= dict.fromkeys(["float32", "bfloat16", "mixed_bfloat16", "int32", "int64"], "float32")
_AS_ACTIVATIONS = "Activation", "ReLU", "LeakyReLU", "ELU"


def honoured(options: Options, known: Any) -> Options:
    """Those that are known. Each of the others must have no effect."""
    for name, value in options.items():
        is_off = value is None or (name in _OFF and not value)
        if not (name in known or is_off or INERT_OPTION.fullmatch(name)):
            raise ValueError(f"{name} = {value!r:.80} is not supported")
    return {name: value for name, value in options.items() if name in known and value is not None}


def _tensors(value: Any) -> list[Any]:
    """Of states or masks. Keras 2 writes a constant as a list of rows."""
    match value:
        case [[int() | float(), *_], *_]:
            return [np.asarray(value)]
        case [*items]:
            return [each for item in items for each in _tensors(item)]
    return [value]


class Graph:
    """It reads on past a layer that it refuses, so that one error can list them all."""

    def __init__(self, file: File, inputs: int) -> None:
        self.nodes: list[Node] = []
        self.weights: dict[str, np.ndarray] = {}
        self.refusals: dict[str, None] = {}
        self.dtypes: dict[Slot, str] = {}  # of the outputs of layers, if they are floats
        self._file, self._slots, self._calls = file, itertools.count(inputs), itertools.count()
        self._keys = {id(each): key for key, each in file.weights.by_key(file.model).items()}

    def called(self, place: Place, arguments: list[Any], keywords: Options) -> list[Any]:
        """Adds the nodes of a call, and gives its outputs."""
        if next(self._calls) > MOST_OPERATIONS:
            raise OverflowError(f"it calls over {MOST_OPERATIONS:,} layers")
        kind = class_of(place.entry)
        keywords = {key: value for key, value in keywords.items() if value is not None}
        try:
            if kind in MODELS:
                return self._model(place, arguments, keywords)
            dtype = _dtype_of(place.entry["config"])
            if kind == "TimeDistributed":
                outputs = self._distributed(place, arguments, keywords)
            else:
                add = self._recurrent if kind in ("RNN", "Bidirectional", *KINDS) else self._plain
                outputs = add(self._home(place), arguments, keywords)
            self.dtypes |= dict.fromkeys(outputs if dtype else (), dtype)
            return outputs
        except ValueError as error:
            self.refusals[f"{place.name!r} ({place.entry['class_name']}): {error}"] = None
            return [None]

    def _added(self, node: Node, outputs: int = 1) -> list[Any]:
        self.nodes.append(node)
        return [Slot(next(self._slots)) for _ in range(outputs)]

    def _masked(self, place: Place, arguments: list[Any], keywords: Options) -> list[Any]:
        """The inputs of a model or a wrapper, each with the mask that the call gives it."""
        inputs, masks = flattened(arguments[0]), _tensors(keywords.get("mask"))
        if len(arguments) > 1:
            raise ValueError(f"it is called with {len(arguments)} positional arguments")
        return [
            x
            if mask is None
            else self._added(Node(place.name, "Mask.given", [x], {"mask": [mask]}))[0]
            for x, mask in itertools.zip_longest(inputs, masks)
        ]

    def _model(self, place: Place, arguments: list[Any], keywords: Options) -> list[Any]:
        own = "layers", "input_layers", "output_layers", "build_input_shape", "mask", "training"
        honoured(place.entry["config"] | keywords, own)
        inputs = self._masked(place, arguments, keywords)
        inherited = {"training": True} if keywords.get("training") else {}
        layers = [each for each in place.inner if class_of(each.entry) != "InputLayer"]
        if class_of(place.entry) != "Sequential":
            return self._functional(place, layers, inputs, inherited)
        for layer in layers:
            inputs = self.called(layer, [inputs if len(inputs) > 1 else inputs[0]], inherited)
        return inputs

    def _functional(
        self, model: Place, layers: list[Place], inputs: list[Any], inherited: Options
    ) -> list[Any]:
        named = {each.entry["name"]: each for each in layers}
        calls = {(name, n): c for name, each in named.items() for n, c in enumerate(each.calls)}
        links = {at: [x for x in flattened(c) if isinstance(x, Link)] for at, c in calls.items()}
        starts, ends = (flattened(model.ends(side)) for side in ("input", "output"))

        def source(link: Link, among: list[Link]) -> tuple[str, int]:
            """A nested model's calls may count from 1, and in Keras 3 do so only as outputs."""
            kind = class_of(named[link.layer].entry) if link.layer in named else None
            if kind in MODELS and self._file.version == 2:
                every = itertools.chain(ends, *links.values())
                return link.layer, link.call - min(x.call for x in every if x.layer == link.layer)
            return link.layer, link.call - (kind == "Functional" and among is ends)

        def slot(link: Link, among: Any = None) -> Any:
            outputs = found[source(link, among)]
            return None if outputs == [None] else outputs[link.output]

        found = {(link.layer, 0): [x] for link, x in zip(starts, inputs, strict=True)}
        needs = {at: [source(link, own) for link in own] for at, own in links.items()}
        for at in filter(calls.__contains__, TopologicalSorter(needs).static_order()):
            call = substituted(calls[at], Link, slot)
            first, *others = call["args"]
            if self._file.version == 2 and isinstance(first, list) and len(first) == 1:
                (first,) = first
            found[at] = self.called(named[at[0]], [first, *others], call["kwargs"] | inherited)
        return [slot(link, ends) for link in ends]

    def _distributed(self, place: Place, arguments: list[Any], keywords: Options) -> list[Any]:
        honoured(place.entry["config"] | keywords, ("layer", "mask", "training"))
        xs, name = self._masked(place, arguments, keywords), place.name
        rows = [self._added(Node(name, "TimeDistributed", [x], {}))[0] for x in xs]
        inner = [rows if len(rows) > 1 else rows[0]], keywords | {"mask": None}
        ys = self.called(place.inner[0], *inner)
        return [self._added(Node(name, "TimeDistributed.end", [xs[0], y], {}))[0] for y in ys]

    def _recurrent(self, place: Place, arguments: list[Any], keywords: Options) -> list[Any]:
        keywords = dict(zip(("initial_state", "mask"), arguments[1:], strict=False)) | keywords
        x, *given = _tensors([arguments[0], keywords.pop("initial_state", [])])
        given = [each for each in given if each is not None]
        sides, results = keras_cells.sides_of(place.entry), []
        for n, (path, side) in enumerate(sides.items()):
            cell = keras_cells.cell_entry(side)
            config = side["config"] | keras_cells.cell_config(cell, self._file.version)
            config["cell"], kind = None, class_of(cell).removesuffix("Cell")
            if path:
                config["zero_output_for_mask"] = config["return_sequences"]
            options, stored = self._options(kind, config, keywords), self._file.weights
            group = cell_group(side, place.group + path, KINDS[kind], config["units"], stored)
            own = given[n * len(given) // len(sides) : (n + 1) * len(given) // len(sides)]
            count = 1 + bool(config.get("return_state")) * (1 + kind.endswith("LSTM"))
            node = Node(place.name, kind, [x, *own], options, self._weights(group))
            results.append(self._added(node, count))
        if len(results) == 1:
            return results[0]
        (a, *states), (b, *others) = results
        options = honoured(place.entry["config"], ("merge_mode", "layer", "backward_layer"))
        axis = int(not config.get("time_major")) if config["return_sequences"] else None
        options = {"merge_mode": options.get("merge_mode"), "time_axis": axis}
        node = Node(place.name, "Bidirectional", [a, b], options)
        return self._added(node, 1 if options["merge_mode"] else 2) + states + others

    def _plain(self, place: Place, arguments: list[Any], keywords: Options) -> list[Any]:
        kind, config = class_of(place.entry), place.entry["config"]
        if function := function_of(place.entry):
            kind, config = f"ops.{function}", {}
        elif "trainable" not in config and f"ops.{kind}" in ROWS:  # Add may be either
            kind = f"ops.{kind}"
        if kind not in ROWS:
            is_code = kind == "Lambda" or "." in class_of(place.entry)
            raise ValueError(
                "it is code of the model's own, and no code from a file runs"
                if is_code
                else f"{place.entry['config'].get('function', 'it')} is not supported"
            )
        if "kernel_size" in config and self._file.backend == "theano":
            raise ValueError("Theano flips its kernel; load and save it in Keras 2.2 on TensorFlow")
        options = self._options(kind, config, keywords)
        # A Normalization's third is the count of its samples.
        weights = self._weights(place.group, 2 if kind == "Normalization" else None)
        count = 1 + bool(options.get("return_attention_scores"))
        return self._added(Node(place.name, kind, arguments, options, weights), count)

    def _options(self, kind: str, config: Options, keywords: Options) -> Options:
        options = decoded(config) | keywords
        if options.pop("training", None) and _acts_in_training(kind, config):
            raise ValueError("it is called with training=True; save the model without that")
        for name in options.keys() & {"activation", "recurrent_activation"}:
            options[name] = self._activation(name, options[name])
        row = ROWS[kind]
        options = honoured(options, {*row.options, "mask"})
        if lost := [name for name in row.options if row.options[name] and name not in options]:
            raise ValueError(f"its config lacks {lost[0]!r}, so it is not Keras's own {kind}")
        return options | {"mask": _tensors(options["mask"])} if "mask" in options else options

    def _activation(self, option: str, value: Any) -> Any:
        name = keras_cells.activation_name(value, self._file.version)
        if isinstance(name, dict) and "class_name" in name and class_of(name) in _AS_ACTIVATIONS:
            return class_of(name), self._options(class_of(name), name["config"], {})
        if name not in list(ACTIVATIONS):
            raise ValueError(f"{option} = {name!r:.200} is not supported")
        return name

    @lazy
    def _saved(self) -> list[Place]:
        places = self._file.model.walk() if self._file.model else ()
        return [place for place in places if place.group in self._file.weights.groups]

    def _home(self, place: Place) -> Place:
        """Keras saves a layer that several models share only where it first meets it."""
        if place.group in self._file.weights.groups:
            return place
        twins = [each for each in self._saved if _identity(each.entry) == _identity(place.entry)]
        if len(twins) > 1 and any(self._under(each.group) for each in twins):
            raise ValueError(f"it shares the weights of one of {len(twins)} layers of its name")
        return twins[0] if twins else place

    def _under(self, group: str) -> list[Any]:
        datasets = self._file.weights.datasets
        return [each for path, each in datasets.items() if path.startswith(f"{group}/")]

    def _weights(self, group: str, most: int | None = None) -> list[str]:
        stored = self._file.weights
        # The names in a list may have any scopes.
        datasets = self._under(group) if stored.is_ordered else stored.by_group.get(group, [])
        keys = [self._keys[id(dataset)] for dataset in datasets[:most]]
        for key, dataset in zip(keys, datasets, strict=False):
            if key not in self.weights:
                self.weights[key] = reading.as_weight(read(dataset), key)
        return keys


def _dtype_of(config: Options) -> str:
    """A function on tensors has no policy."""
    if "trainable" not in config or "function" in config:
        return ""
    name = config.get("dtype") or "float32"
    name = name["config"].get("name", name["config"]) if isinstance(name, dict) else name
    if name not in list(_POLICIES):
        raise ValueError(f"dtype = {name!r:.80} is not supported; save the model unquantised")
    return _POLICIES[name]


def _identity(entry: Entry) -> tuple[str, str]:
    return entry["class_name"], entry["config"].get("name")


def _acts_in_training(kind: str, config: Options) -> bool:
    if kind == "BatchNormalization":
        return bool(config.get("trainable", True))
    return any(config.get(name) for name in ("rate", "stddev", "dropout", "recurrent_dropout"))
