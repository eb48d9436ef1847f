"""An ONNX model as a `Source`, and as a step."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from numbakit.cells.standins import Trace, Value
from numbakit.models import onnx_arithmetic, onnx_control, onnx_layers, onnx_moves  # noqa: F401
from numbakit.models.arguments import as_input
from numbakit.models.onnx_running import Graph, Runner
from numbakit.models.source import Arrays, Stepping, Tensor, Weights
from numbakit.models.tracing import traced


@dataclass
class OnnxSource:
    """Pickles name this class, and those of its fields."""

    graph: Graph
    inputs: dict[str, Tensor]
    outputs: dict[str, Tensor]
    weights: dict[str, np.ndarray]
    dtype: np.dtype
    is_batched: bool = False

    def __call__(self, inputs: Arrays, weights: Weights) -> Arrays:
        owners = (each.owner for each in (*inputs, *weights.values()) if isinstance(each, Value))
        with np.errstate(all="ignore"):
            return Runner(next(owners, None) or Trace(self.dtype), weights).run(
                self.graph, inputs, {}
            )

    def stepping(self, state: Any, like: Any) -> Stepping:
        names, like = list(self.inputs), {} if like is None else like
        _check_names("state", state, names)
        _check_names("like", like, names)
        if unknown := [name for name in state.values() if name not in self.outputs]:
            raise ValueError(
                f"state names {unknown[0]!r}, but the outputs are {list(self.outputs)}"
            )
        arrays = [_example(wanted, like) for wanted in self.inputs.items()]
        known = {names[n]: arrays[n].copy() for n in traced(self, arrays).known}
        if lacking := [name for name in known if name not in like or name in state]:
            raise ValueError(
                f"{lacking[0]} decides a shape or a branch, so `like` must give its one value"
            )
        tensors = {name: Tensor(a.shape, a.dtype) for name, a in zip(names, arrays, strict=True)}
        inputs = {name: tensors[name] for name in names if not (name in state or name in known)}
        if not inputs:
            raise ValueError(f"state = {state!r} leaves the model no input for each step")
        outputs = [name for name in self.outputs if name not in state.values()]
        step = OnnxStep(
            replace(self, weights={}), known, [*inputs, *state], outputs, [*state.values()]
        )
        return Stepping(step, inputs, {name: tensors[name] for name in state}, outputs, False)


@dataclass
class OnnxStep:
    source: OnnxSource
    known: dict[str, np.ndarray]
    inputs: list[str]  # and then the state
    outputs: list[str]
    next_state: list[str]

    def __call__(self, x: Arrays, state: Arrays, weights: Weights) -> tuple[Arrays, Arrays]:
        given = self.known | dict(zip(self.inputs, [*x, *state], strict=True))
        results = self.source([given[name] for name in self.source.inputs], weights)
        found = dict(zip(self.source.outputs, results, strict=True))
        return [found[name] for name in self.outputs], [found[name] for name in self.next_state]


def _check_names(argument: str, value: Any, names: list[str]) -> None:
    if not isinstance(value, Mapping):
        raise TypeError(
            f"{argument} must be a dict by the model's inputs {names}, not {value!r:.80}"
        )
    if unknown := [name for name in value if name not in names]:
        raise ValueError(f"{argument} names {unknown[0]!r}, but the inputs are {names}")


def _example(wanted: tuple[str, Tensor], like: Mapping[str, Any]) -> np.ndarray:
    name, (shape, dtype) = wanted
    if name in like:
        return as_input(like[name], name, shape, dtype).astype(dtype)
    if shape is None or None in shape:
        raise ValueError(f"{name} has the open shape {shape}, so `like` must give an example of it")
    return np.broadcast_to(np.zeros((), dtype), shape)  # type: ignore[arg-type]
