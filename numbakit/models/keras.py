"""A whole Keras model: its calls, run in turn on stand-ins, with their masks."""

import itertools
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from numbakit.cells.graph import weight
from numbakit.cells.recurrence import sequences
from numbakit.cells.standins import Trace, Value
from numbakit.formats import keras, reading
from numbakit.formats.keras_config import Place, class_of, decoded, flattened
from numbakit.models.keras_graph import MODELS, Graph, honoured
from numbakit.models.keras_running import ROWS, Masked, Network, Run, Slot, Time
from numbakit.models.source import Arrays, Stepping, Tensor, Weights

LAYERS = sorted([*filter(str.isidentifier, ROWS), "RNN"])
OPERATIONS = sorted(kind.removeprefix("ops.") for kind in ROWS if kind.startswith("ops."))

# Free sizes are tried with these, until two fit. Pools and reshapes need certain factors.
_TRIED_SIZES = 96, 192, 60, 120, 1024, 2048, 1680, 3360, 8, 16
_READING_STEPS = "Embedding", "Reshape", "ops.ExpandDims", "ops.NotEqual"


@dataclass
class _Step:
    """An input without a time axis is a state that never changes."""

    network: Network
    inputs: dict[str, Time]
    length: int | None
    state: list[str]

    def __call__(self, x: Arrays, state: Arrays, weights: Weights) -> tuple[Arrays, Arrays]:
        before = {name: each[None] for name, each in zip(self.state, state, strict=True)}
        run, steps = Run(self.network.release, self.length, before), iter(x)
        inputs = [
            Masked(next(steps)[None, None] if time is Time.AXIS else before[name], None, time)
            for name, time in self.inputs.items()
        ]
        ys = self.network.results(run, inputs, weights)
        outputs = [y.value[0, 0] if y.time is Time.AXIS else y.value[0] for y in ys]
        return outputs, [run.state[name][0] for name in self.state]


class KerasSource:
    def __init__(self, path: Path) -> None:
        with keras.file_at(path) as file:
            model = _whole_model(file)
            with reading.decoding("its config"):
                configs = _input_configs(model)
                graph = Graph(file, len(configs))
                ends = graph.called(model, [list(map(Slot, range(len(configs))))], {})
                names = _end_names(model, "output", len(ends))
            if graph.refusals:
                raise ValueError("it has layers that cannot run:\n  " + "\n  ".join(graph.refusals))
            self.inputs = {name: _as_input(name, config) for name, config in configs.items()}
            self._network = Network(file.release, graph.nodes, ends)
        self.dtype = np.dtype(np.float64 if "float64" in graph.dtypes.values() else np.float32)
        self.weights = {key: w.astype(self.dtype, copy=False) for key, w in graph.weights.items()}
        self._mixers: list[str] = []
        trials = self._trials(1)
        self.is_batched = not self._mixers
        if self.is_batched:
            self.inputs = {name: _for_any_batch(x) for name, x in self.inputs.items()}
        else:
            trials = self._trials(None)
        self.outputs = {}
        for name, end, *ys in zip(names, ends, *trials, strict=True):
            sizes = zip(*(y.shape for y in ys), strict=True)
            dtype = np.dtype(
                graph.dtypes.get(end, self.dtype) if ys[0].dtype.kind == "f" else ys[0].dtype
            )
            y = Tensor(tuple(own[0] if len({*own}) == 1 else None for own in sizes), dtype)
            self.outputs[name] = _for_any_batch(y) if self.is_batched else y

    def __call__(self, inputs: Arrays, weights: Weights) -> Arrays:
        for node in self._network.nodes:
            if node.options.get("stateful"):
                raise ValueError(
                    f"layer {node.name!r} has stateful = True, but a call keeps no state for the "
                    "next; use model.recurrent().stream(), or save the model without it"
                )
        run = Run(self._network.release)
        return [y.value for y in self._network.results(run, list(map(Masked, inputs)), weights)]

    def _tried(self, run: Run, shapes: Any, times: Any) -> Arrays:
        """The outputs' stand-ins. This also holds the weights to the config."""
        trace = Trace(self.dtype)
        trace.hides_rows = True
        given = zip(sequences(0, shapes), self.inputs.values(), times, strict=True)
        inputs = [Masked(trace.result(node, x.dtype), None, time) for node, x, time in given]
        weights = {key: Value(trace, weight(key, w.shape)) for key, w in self.weights.items()}
        ys = self._network.results(run, inputs, weights)
        self._mixers += run.mixers
        return [y.value for y in ys]

    def _trials(self, batch: int | None) -> list[Arrays]:
        """Where a model's constants have rows, its batch may fit only by broadcasting."""
        tried = [*zip(itertools.cycle((2, 3)), _TRIED_SIZES, strict=False), (1, 96), (1, 192)]
        declared: list[Any] = [x.shape for x in self.inputs.values()]
        # Keras 2 leaves the features free before a Normalization, whose weights then fix them.
        widths = [None, *next((w.shape for w in self.weights.values()), ())]
        found, errors = [], []
        for shapes in dict.fromkeys(
            tuple(_filled(shape, batch or shape[0] or rows, size, width) for shape in declared)
            for width in widths
            for rows, size in tried
        ):
            try:
                found.append(self._tried(Run(self._network.release), shapes, [None] * len(shapes)))
            except ValueError as error:
                errors.append(error)
            if len(found) == 2:
                break
        if not found:
            raise errors[0]
        return found

    def stepping(self, state: Any, like: Any) -> Stepping:
        if state is not None or like is not None:
            raise TypeError("recurrent() takes no arguments for a Keras model")
        times = {name: self._time_of(Slot(n), x) for n, (name, x) in enumerate(self.inputs.items())}
        inputs, held, shapes, lengths = dict[str, Tensor](), dict[str, Tensor](), [], set()
        for name, x in self.inputs.items():
            _, *sizes = x.shape or ()
            if times[name] is Time.AXIS:
                lengths.add(sizes.pop(0))
            if None in sizes:
                raise ValueError(f"input {name!r} has a free size besides time, in {x.shape}")
            (inputs if times[name] is Time.AXIS else held)[name] = Tensor(tuple(sizes), x.dtype)
            shapes.append((1, *[1] * (name in inputs), *sizes))
        run = Run(self._network.release, next(iter(lengths)) if len(lengths) == 1 else None)
        self._tried(run, shapes, times.values())
        if run.mixers:
            raise ValueError(f"layer {run.mixers[0]!r} works across the batch, so it cannot step")
        if len(lengths) != 1:
            raise ValueError(f"the inputs {self.inputs} have no one time axis")
        held |= {name: Tensor(value.shape[1:], self.dtype) for name, value in run.state.items()}
        function = _Step(self._network, times, run.length, list(held))
        return Stepping(function, inputs, held, list(self.outputs), batch_first=True)

    def _time_of(self, slot: Slot, x: Any) -> Time:
        """Without features, an input has a time axis if it holds tokens or a mask."""
        if len(x.shape) != 2 or len(self.inputs) == 1:
            return Time.AXIS if len(x.shape) > 1 else Time.NONE
        is_read = (
            slot in flattened(node.arguments if node.kind in _READING_STEPS else node.options)
            for node in self._network.nodes
        )
        return Time.AXIS if x.shape[1] != 1 and any(is_read) else Time.NONE


def _whole_model(file: keras.File) -> Place:
    if not file.model or class_of(file.model.entry) not in MODELS:
        held = "a subclassed model, which is code" if file.model else "weights alone"
        raise ValueError(
            f"it holds {held}; save a Sequential or Functional model with model.save, or read a "
            "recurrent layer with nk.load"
        )
    for path in file.weights.datasets if file.weights.is_ordered else ():
        if (owner := path.partition("/")[0]) not in ("layers", "top_level_model_weights"):
            raise ValueError(
                f"a weight of {owner!r} is named after none of its layers; save the model as .keras"
            )
    return file.model


def _filled(shape: Any, rows: int, size: int, width: int | None) -> tuple[int, ...]:
    sizes = [size] * (len(shape) - 2) + [width or size]
    return rows, *(own or other for own, other in zip(shape[1:], sizes, strict=False))


def _for_any_batch(tensor: Any) -> Tensor:
    return Tensor((None, *tensor.shape[1:]), tensor.dtype)


def _end_names(model: Place, side: str, count: int = 0) -> list[str]:
    if class_of(model.entry) == "Sequential":
        return reading.numbered([model.inner[-1].name] * count)
    ends = model.ends(side)
    is_named = isinstance(ends, dict) and len(ends) == len(flattened(ends))
    return sorted(ends) if is_named else reading.numbered(x.layer for x in flattened(ends))


def _input_configs(model: Place) -> dict[str, Any]:
    if class_of(model.entry) != "Sequential":
        named = {each.entry["name"]: each.entry["config"] for each in model.inner}
        links = zip(_end_names(model, "input"), flattened(model.ends("input")), strict=True)
        return {name: named[link.layer] for name, link in links}
    if class_of((first := model.inner[0]).entry) == "InputLayer":
        return {first.name: first.entry["config"]}
    # Older files leave the input's shape with the first layer, or with the model.
    configs = [each.entry["config"] for each in first.walk()]
    shapes = [config.get("batch_input_shape") for config in configs]
    shapes += [model.entry["config"].get("build_input_shape")]
    shapes += [model.entry.get("build_config", {}).get("input_shape")]
    shape = next(filter(None, shapes), None)
    return {f"{first.name}_input": {"batch_shape": shape, "dtype": configs[0].get("dtype")}}


def _as_input(name: str, config: dict[str, Any]) -> Tensor:
    with reading.blaming(f"input {name!r}"):
        options = honoured(decoded(config), ("batch_shape", "batch_input_shape", "dtype"))
        shape = options.get("batch_shape") or options.get("batch_input_shape")
        if not shape or not all(n is None or (type(n) is int and n > 0) for n in shape):
            raise ValueError(f"its shape is {shape!r}; build the model before saving it")
        dtype = options.get("dtype")
        dtype = np.dtype(dtype if isinstance(dtype, str) and dtype != "bfloat16" else np.float32)
        if dtype.kind not in "fiub":
            raise ValueError(f"it holds {dtype}, not real numbers")
        return Tensor(tuple(shape), dtype)
