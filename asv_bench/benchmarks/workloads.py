"""What a workload is, and our way to do each job. `suites` has the table of them.

A workload makes its data, and `ours` gives the call to time. A peer supports a workload by having
a function named after its `job` that takes the same data.
"""

import functools
import itertools
import math
import pkgutil
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import numbakit as nk

from . import modules

Call = Callable[[], Any]
Shape = tuple[int, ...]
Points = tuple[np.ndarray, ...]
Weights = dict[str, np.ndarray]

CASES_AT_ONCE = 40  # in one timed call, for workloads whose shapes never repeat
_MOST_DRAWN = (1 << 24) + 43  # a prime; larger arrays repeat their numbers, which saves minutes

# By job, a name in numbakit that came with it, where that is not the job's own.
_NEEDS = {
    "scatter_max": "scatter",
    "gather_points": "scatter",
    "add_points": "scatter",
    "slice_grad": "strided_slice_grad",
    "slice_assign": "strided_slice_assign",
    "new_shapes": "concat",
    "layer": "GRU",
    "layer_with_options": "GRU",
    "training": "GRU",
    "module_training": "torch.GRU",
    "one_step": "GRU.stream",
    "int8_layer": "GRU.quantize",
    "cell": "Recurrent",
    "cell_training": "Recurrent",
    "recurrence": "stop_gradient",
    "recurrence_training": "stop_gradient",
    "block_op": "rnn.block_lstm",
    "model": "load_model",
    "model_stream": "load_model",
    "keras_model": "load_model",
}


def exists(name: str) -> bool:
    """False on a commit before it, or without a library that it needs."""
    try:
        return bool(pkgutil.resolve_name(f"numbakit.{name}"))
    except (AttributeError, ImportError):
        return False


class Workload(NamedTuple):
    name: str
    job: str
    data: Callable[[], tuple[Any, ...]]
    bytes: int = 0  # read plus written
    flops: int = 0
    tolerance: float = 1e-4  # against our result: the peers' long float32 sums drift this far
    is_at_hand: Callable[[], bool] = lambda: True  # the files and libraries that `data` needs

    def can_run(self) -> bool:
        return exists(_NEEDS.get(self.job, self.job)) and self.is_at_hand()

    def ours(self, data: tuple[Any, ...]) -> Call:
        return getattr(Ours, self.job)(*data)


class Ours:
    @staticmethod
    def gather(table: np.ndarray, draws: list[np.ndarray], axis: int) -> Call:
        fresh = itertools.cycle(draws)
        return lambda: nk.gather(table, next(fresh), axis)

    @staticmethod
    def gather_grad(grad: np.ndarray, indices: np.ndarray, shape: tuple[int, int]) -> Call:
        return lambda: nk.gather_grad(grad, indices, shape)

    @staticmethod
    def gather_reduce(
        table: Any, draws: list[Any], offsets: Any, reduce: str, weights: Any
    ) -> Call:
        fresh = itertools.cycle(draws)
        return lambda: nk.gather_reduce(table, next(fresh), offsets, reduce=reduce, weights=weights)

    @staticmethod
    def scatter_max(target: np.ndarray, indices: np.ndarray, updates: np.ndarray) -> Call:
        return functools.partial(nk.scatter, target.copy(), indices, updates, reduce="max")

    @staticmethod
    def gather_points(grid: np.ndarray, points: Points) -> Call:
        return lambda: nk.gather(grid, points, (0, 1))

    @staticmethod
    def add_points(grid: np.ndarray, points: Points, updates: np.ndarray) -> Call:
        return functools.partial(nk.scatter_add, grid.copy(), points, updates, (0, 1))

    @staticmethod
    def strided_slice(x: np.ndarray, key: Any, order: tuple[int, ...]) -> Call:
        view = x.transpose(order)
        return lambda: nk.strided_slice(view, key)

    @staticmethod
    def slice_grad(grad: np.ndarray, key: Any, shape: Shape) -> Call:
        return lambda: nk.strided_slice_grad(grad, key, shape)

    @staticmethod
    def slice_assign(x: np.ndarray, key: Any, value: np.ndarray) -> Call:
        return lambda: nk.strided_slice_assign(x, key, value)

    @staticmethod
    def tile(x: np.ndarray, multiples: Shape) -> Call:
        return lambda: nk.tile(x, multiples)

    @staticmethod
    def tile_grad(grad: np.ndarray, multiples: Shape, shape: Shape) -> Call:
        return lambda: nk.tile_grad(grad, multiples, shape)

    @staticmethod
    def split(x: np.ndarray, num: int, axis: int) -> Call:
        return lambda: nk.split(x, num, axis)

    @staticmethod
    def concat(parts: list[np.ndarray], axis: int) -> Call:
        return lambda: nk.concat(parts, axis)

    @staticmethod
    def new_shapes(operation: str, cases: list[tuple[Any, ...]]) -> Call:
        if operation == "split":
            return in_turn(lambda x, sizes: nk.split(x, sizes=sizes), cases)
        return in_turn(getattr(nk, operation), cases)

    @staticmethod
    def gemm(a: np.ndarray, b: np.ndarray) -> Call:
        return lambda: nk.gemm(a, b)

    @staticmethod
    def layer(cell: str, weights: Weights, x: np.ndarray) -> Call:
        layer = getattr(nk, cell).from_state_dict(weights)
        return lambda: layer(x)[0]

    @staticmethod
    def int8_layer(cell: str, weights: Weights, x: np.ndarray) -> Call:
        layer = getattr(nk, cell).from_state_dict(weights).quantize("int8")
        return lambda: layer(x)[0]

    @staticmethod
    def layer_with_options(cell: str, weights: Weights, x: np.ndarray, lengths: Any) -> Call:
        layer = getattr(nk, cell).from_state_dict(weights)
        return lambda: layer(x, lengths=lengths)[0]

    @staticmethod
    def training(cell: str, weights: Weights, x: np.ndarray, dy: np.ndarray) -> Call:
        return _training_step(getattr(nk, cell).from_state_dict(weights), weights, x, dy)

    @staticmethod
    def cell(cell: Any, name: str, sizes: Shape, weights: Weights, x: np.ndarray) -> Call:
        layer = nk.Recurrent(cell.step, weights, sizes[2], sizes[3:] * cell.states)
        return lambda: layer(x)[0]

    @staticmethod
    def cell_training(cell: Any, name: str, sizes: Shape, weights: Weights, *data: Any) -> Call:
        layer = nk.Recurrent(cell.step, weights, sizes[2], sizes[3:] * cell.states)
        return _training_step(layer, weights, *data)

    @staticmethod
    def recurrence(recurrence: Any, x: Any, state: Any, weights: Weights) -> Call:
        layer = _beside(x, recurrence.layer(weights))
        return lambda: first(layer(x, state)[0])

    @staticmethod
    def recurrence_training(recurrence: Any, x: Any, state: Any, weights: Weights, dy: Any) -> Call:
        return _training_step(_beside(x, recurrence.layer(weights)), weights, x, dy, state)

    @staticmethod
    def module_training(cell: str, weights: Weights, x: np.ndarray, dy: np.ndarray) -> Call:
        import numbakit.torch  # it packs the weights at every training step, so that is timed too

        module = modules.with_weights(getattr(numbakit.torch, cell), weights)
        return modules.training_step(module, x, dy)

    @staticmethod
    def one_step(cell: str, weights: Weights, x: np.ndarray) -> Call:
        return functools.partial(getattr(nk, cell).from_state_dict(weights).stream().step, x)

    @staticmethod
    def block_op(op: str, arguments: dict[str, Any]) -> Call:
        functions = {"BlockLSTM": nk.rnn.block_lstm, "LSTMBlockCell": nk.rnn.lstm_block_cell}
        function = functions.get(op, nk.rnn.gru_block_cell)
        return lambda: function(**arguments).h

    @staticmethod
    def model(path: Path, inputs: dict[str, np.ndarray]) -> Call:
        model = nk.load_model(path)
        if len(model.outputs) == 1:
            return lambda: model(**inputs)
        return lambda: model(**inputs)[0]

    @staticmethod
    def model_stream(path: Path, state: dict[str, str], one: Any, batch: Any) -> Call:
        """`one` and `batch` are the model's inputs for one caller and for all, signal first."""
        frames = next(iter(batch.values()))[:, None]
        stream = nk.load_model(path).recurrent(state, like=one).stream(len(frames))
        return lambda: stream.step(frames)[:, 0]

    @staticmethod
    def keras_model(path: Path, x: np.ndarray) -> Call:
        return functools.partial(nk.load_model(path), x)


def in_turn(operation: Callable[..., Any], cases: list[tuple[Any, ...]]) -> Call:
    """Each call takes the next few cases, and gives the last array that they made."""
    fresh = itertools.cycle(cases)

    def call() -> Any:
        for case in itertools.islice(fresh, CASES_AT_ONCE):
            result = operation(*case)
        return result[-1] if isinstance(result, list | tuple) else result

    return call


def _beside(x: Any, layer: Any) -> Any:
    """A layer with no weights begins on the CPU."""
    return layer if isinstance(first(x), np.ndarray) else layer.to("cuda")


def _training_step(layer: Any, weights: Weights, x: Any, dy: Any, state: Any = None) -> Call:
    def step() -> Any:
        layer.load_state_dict(weights)  # as after an optimiser's update: packing is timed too
        _, pullback = layer.vjp(x, state)
        return first(pullback(dy)[0])

    return step


def first(arrays: Any) -> Any:
    """The array itself, or of a dict the one that the race compares."""
    return arrays[min(arrays)] if isinstance(arrays, dict) else arrays


def random_floats(*shape: int) -> np.ndarray:
    count = min(math.prod(shape), _MOST_DRAWN)
    return np.resize(np.random.default_rng(shape).standard_normal(count, np.float32), shape)
