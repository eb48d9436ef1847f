"""What a published recurrence is, and its workloads. `narrow_steps` and `tensor_steps` have them.

A step is written once, for any array library `xp`, so that a peer runs the very same code.
"""

from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
from scipy.special import expit

import numbakit as nk

from .workloads import Shape, Weights, Workload, first

Rng = np.random.Generator
Ranges = Mapping[str, tuple[float, float]]


class Library(NamedTuple):
    """A module with NumPy's interface, and two functions that NumPy lacks."""

    module: ModuleType
    sigmoid: Callable[[Any], Any]
    stop_gradient: Callable[[Any], Any]

    def __getattr__(self, name: str) -> Any:
        return getattr(self.module, name)

    def logsumexp(self, v: Any, axis: int) -> Any:
        top = v.max(axis=axis, keepdims=True)
        return self.log(self.exp(v - top).sum(axis=axis)) + self.squeeze(top, axis)


NUMPY = Library(np, expit, lambda v: nk.stop_gradient(v))  # an old commit lacks the name


def mapped(function: Callable[[Any], Any], tree: Any) -> Any:
    """`function` of each array in nested dicts and tuples."""
    if isinstance(tree, dict):
        return {key: mapped(function, each) for key, each in tree.items()}
    if isinstance(tree, tuple):
        return tuple(mapped(function, each) for each in tree)
    return function(tree)


def uniform(rng: Rng, arrays: dict[str, np.ndarray], ranges: Ranges) -> None:
    for key, (low, high) in ranges.items():
        arrays[key] = rng.uniform(low, high, arrays[key].shape)


class Recurrence(NamedTuple):
    step: Callable[..., Any]
    input_size: Any  # a shape, or a dict of them
    state_sizes: Any  # a tuple or a dict of shapes
    weight_shapes: dict[str, Shape]
    adjust: Callable[[Rng, Any, Any, Weights], None] | None = None  # x, state, weights; in place
    dtype: str = "float32"
    has_gradient: bool = True

    @property
    def name(self) -> str:
        return self.step.__name__

    def arrays(self, steps: int, batch: int, dtype: Any = None) -> tuple[Any, Any, Weights]:
        """Plausible values of x, the first state and the weights."""
        rng = np.random.default_rng(0)
        weights = {
            key: rng.normal(0, (shape[-2] if len(shape) > 1 else 4) ** -0.5, shape)
            for key, shape in self.weight_shapes.items()
        }
        inputs, sizes = self.input_size, self.state_sizes
        if isinstance(inputs, dict):
            x: Any = {key: rng.standard_normal((steps, batch, *row)) for key, row in inputs.items()}
        else:
            x = rng.standard_normal((steps, batch, *inputs))
        if isinstance(sizes, dict):
            state: Any = {key: np.zeros((batch, *row)) for key, row in sizes.items()}
        else:
            state = tuple(np.zeros((batch, *row)) for row in sizes)
        if self.adjust:
            self.adjust(rng, x, state, weights)
        return mapped(lambda array: np.asarray(array, dtype or self.dtype), (x, state, weights))

    def layer(self, weights: Weights, **options: Any) -> Any:
        options = {"dtype": self.dtype} | options
        return nk.Recurrent(self.step, weights, self.input_size, self.state_sizes, **options)

    def output_gradient(self, x: Any, state: Any, weights: Weights) -> Any:
        rng, steps = np.random.default_rng(1), len(first(x))
        row = self.step(mapped(lambda array: array[0], x), state, weights)[0]
        return mapped(lambda y: rng.standard_normal((steps, *y.shape)).astype(y.dtype), row)

    def _title(self, job: str, steps: int, batch: int) -> str:
        sizes = self.state_sizes
        shapes = sizes.values() if isinstance(sizes, dict) else sizes
        items = sum(int(np.prod(shape)) for shape in shapes)
        return f"{self.name}{job} ({steps}, {batch}), state {items}"

    def inference(self, steps: int, batch: int) -> Workload:
        title = self._title("", steps, batch)
        return Workload(title, "recurrence", lambda: (self, *self.arrays(steps, batch)))

    def training(self, steps: int, batch: int) -> Workload:
        def data() -> tuple[Any, ...]:
            arrays = self.arrays(steps, batch)
            return self, *arrays, self.output_gradient(*arrays)

        return Workload(self._title(" training", steps, batch), "recurrence_training", data)


Row = tuple[Recurrence, int, int]  # with T and B


def inference_rows(rows: list[Row]) -> list[Workload]:
    return [each.inference(*sizes) for each, *sizes in rows]


def training_rows(rows: list[Row]) -> list[Workload]:
    return [each.training(*sizes) for each, *sizes in rows if each.has_gradient]
