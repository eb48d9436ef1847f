"""The table of workloads, which feeds both asv and the race.

A workload makes its data, and `ours` gives the call to time. A peer supports a workload by having
a function named after its `job` that takes the same data.
"""

import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

import numbakit as nk

Call = Callable[[], Any]

TABLE_BYTES = 512 << 20


class Workload(NamedTuple):
    name: str
    job: str
    data: Callable[[], tuple[Any, ...]]
    bytes: int = 0  # read plus written
    flops: int = 0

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
    def lstm(weights: dict[str, np.ndarray], x: np.ndarray) -> Call:
        layer = nk.LSTM.from_state_dict(weights)
        return lambda: layer(x)[0]

    @staticmethod
    def lstm_training(weights: dict[str, np.ndarray], x: np.ndarray, dy: np.ndarray) -> Call:
        layer = nk.LSTM.from_state_dict(weights)

        def step() -> Any:
            layer.load_state_dict(weights)  # as after an optimiser's update: packing is timed too
            _, pullback = layer.vjp(x)
            return pullback(dy)[0]

        return step


def _random(*shape: int) -> np.ndarray:
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


@functools.cache
def _table() -> np.ndarray:
    return np.random.default_rng(0).random(TABLE_BYTES // 4, np.float32)


def _draws(size: int, count: int, bytes_per_draw: int) -> np.ndarray:
    """Enough sets of indices that a row has left the cache before it comes round again."""
    sets = min(max(TABLE_BYTES // 2 // bytes_per_draw, 2), 2000)
    return np.random.default_rng(1).integers(size, size=(sets, count))


def gather_rows(count: int, width: int, ordered: bool = False, rows: int = 0) -> Workload:
    def data() -> tuple[Any, ...]:
        size = rows or len(_table()) // width
        draws = _draws(size, count, count * max(4 * width, 64))
        return (
            _table()[: size * width].reshape(size, width),
            list(np.sort(draws) if ordered else draws),
            0,
        )

    name = f"gather {count} x {width}" + " sorted" * ordered + f" of {rows}" * bool(rows)
    return Workload(name, "gather", data, bytes=count * (8 * width + 8))


def gather_columns(count: int, rows: int, columns: int) -> Workload:
    def data() -> tuple[Any, ...]:
        return _random(rows, columns), list(_draws(columns, count, 4 * rows * count)), 1

    name = f"gather {count} columns of {rows}x{columns}"
    return Workload(name, "gather", data, bytes=4 * rows * (columns + count))


def gather_grad(count: int, width: int, rows: int) -> Workload:
    def data() -> tuple[Any, ...]:
        indices = (np.random.default_rng(2).zipf(1.2, count) - 1) % rows
        return _random(count, width), indices, (rows, width)

    name = f"gather_grad {count} x {width} into {rows}"
    return Workload(name, "gather_grad", data, bytes=4 * width * (count + rows) + 8 * count)


def lstm(steps: int, batch: int, inputs: int, hidden: int, training: bool = False) -> Workload:
    def data() -> tuple[Any, ...]:
        forward = nk.LSTM(inputs, hidden, rng=0).state_dict(), _random(steps, batch, inputs)
        return (*forward, _random(steps, batch, hidden)[::-1].copy()) if training else forward

    flops = 8 * steps * batch * hidden * (inputs + hidden) * (3 if training else 1)
    name = f"LSTM{' training' * training} {steps, batch, inputs, hidden}"
    return Workload(name, "lstm_training" if training else "lstm", data, flops=flops)


# (T, B, I, H)
_LAYERS = [
    (100, 1, 64, 64),
    (100, 1, 256, 256),
    (100, 1, 512, 512),
    (100, 8, 128, 128),
    (100, 32, 128, 128),
    (50, 64, 256, 256),
    (50, 64, 512, 512),
]
_ODD_LAYERS = [
    (137, 1, 40, 100),
    (61, 3, 300, 333),
    (83, 13, 57, 91),
    (29, 50, 200, 410),
    (20, 301, 24, 50),
]

SUITES: dict[str, list[Workload]] = {
    "gather": [
        gather_rows(2000, 1),
        gather_rows(2000, 10),
        gather_rows(2000, 10, ordered=True),
        *(gather_rows(2000, width) for width in (20, 63, 64, 65, 100)),
        gather_rows(2000, 128, ordered=True),
        gather_rows(200, 1000),
        gather_rows(20, 10000),
        gather_rows(20000, 10),
        gather_rows(1000000, 1),
        gather_rows(500000, 16),
        gather_rows(200000, 128),
        gather_columns(1024, 4096, 4096),
        gather_grad(200000, 64, 50000),
        gather_grad(4096, 128, 256),
        gather_grad(1000000, 1, 1000),
    ],
    "lstm": [lstm(*shape) for shape in _LAYERS],
    "lstm-training": [lstm(*shape, training=True) for shape in _LAYERS],
    # Sizes that are not round show whether the speed holds between the rows above.
    "gather-odd": [
        gather_rows(777, 3),
        gather_rows(5003, 37),
        gather_rows(1234, 300),
        gather_rows(70001, 7),
        gather_rows(3001, 50, rows=2503),
        gather_rows(9001, 96, rows=20011),
        gather_rows(100003, 1, rows=150001),
        gather_columns(3, 300001, 11),
        gather_columns(2500, 777, 1999),
        gather_grad(30011, 50, 9973),
        gather_grad(250007, 3, 100003),
    ],
    "lstm-odd": [lstm(*shape) for shape in _ODD_LAYERS],
    "lstm-training-odd": [lstm(*shape, training=True) for shape in _ODD_LAYERS],
}
