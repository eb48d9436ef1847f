"""The table of workloads, which feeds both asv and the race.

A workload makes its data, and `ours` gives the call to time. A peer supports a workload by having
a function named after its `job` that takes the same data.
"""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

import numbakit as nk
from numbakit import rnn

Call = Callable[[], Any]
Shape = tuple[int, ...]
Weights = dict[str, np.ndarray]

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
    def layer(cell: str, weights: Weights, x: np.ndarray) -> Call:
        layer = getattr(nk, cell).from_state_dict(weights)
        return lambda: layer(x)[0]

    @staticmethod
    def layer_with_options(cell: str, weights: Weights, x: np.ndarray, lengths: Any) -> Call:
        layer = getattr(nk, cell).from_state_dict(weights)
        return lambda: layer(x, lengths=lengths)[0]

    @staticmethod
    def training(cell: str, weights: Weights, x: np.ndarray, dy: np.ndarray) -> Call:
        layer = getattr(nk, cell).from_state_dict(weights)

        def step() -> Any:
            layer.load_state_dict(weights)  # as after an optimiser's update: packing is timed too
            _, pullback = layer.vjp(x)
            return pullback(dy)[0]

        return step

    @staticmethod
    def one_step(cell: str, weights: Weights, x: np.ndarray) -> Call:
        return functools.partial(getattr(nk, cell).from_state_dict(weights).stream().step, x)

    @staticmethod
    def block_op(op: str, arguments: dict[str, Any]) -> Call:
        functions = {"BlockLSTM": rnn.block_lstm, "LSTMBlockCell": rnn.lstm_block_cell}
        function = functions.get(op, rnn.gru_block_cell)
        return lambda: function(**arguments).h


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


def tiles_of(grad: np.ndarray, multiples: Shape, shape: Shape) -> tuple[np.ndarray, Shape]:
    """For the peers: a view of a tiled array, and the axes of it that count the tiles."""
    return grad.reshape(np.ravel([multiples, shape], "F")), tuple(range(0, 2 * len(shape), 2))


def ranges_of(key: Any, shape: Shape) -> list[range]:
    """For the peers: the positions that a key selects on each axis."""
    entries = list(np.index_exp[key])
    at = entries.index(...) if ... in entries else len(entries)
    entries[at : at + 1] = [slice(None)] * (len(shape) - len(entries) + (... in entries))
    as_slices = (slice(e, e + 1) if isinstance(e, int) else e for e in entries)
    return [range(size)[entry] for size, entry in zip(shape, as_slices, strict=True)]


def _spelled(key: Any) -> str:
    def spell(entry: Any) -> str:
        if not isinstance(entry, slice):
            return "..." if entry is ... else str(entry)
        bounds = ("" if n is None else str(n) for n in (entry.start, entry.stop, entry.step))
        return ":".join(bounds).removesuffix(":")

    return f"[{', '.join(map(spell, np.index_exp[key]))}]"


def _selected(shape: Shape, key: Any) -> Shape:
    return np.broadcast_to(0, shape)[key].shape


def strided_slice(dtype: str, shape: Shape, key: Any = ..., order: Shape = ()) -> Workload:
    def data() -> tuple[Any, ...]:
        x = np.random.default_rng(3).integers(256, size=shape, dtype=np.uint8).astype(dtype)
        return x, key, order or tuple(range(len(shape)))

    name = f"slice {dtype} {shape}" + (f".transpose{order}" if order else _spelled(key))
    size = 2 * math.prod(_selected(shape, key)) * np.dtype(dtype).itemsize
    return Workload(name, "strided_slice", data, bytes=size)


def slice_grad(shape: Shape, key: Any) -> Workload:
    part = _selected(shape, key)
    name, size = f"slice_grad {shape}{_spelled(key)}", 4 * (math.prod(shape) + math.prod(part))
    return Workload(name, "slice_grad", lambda: (_random(*part), key, shape), bytes=size)


def slice_assign(shape: Shape, key: Any) -> Workload:
    part = _selected(shape, key)
    name, size = f"slice_assign {shape}{_spelled(key)}", 8 * math.prod(part)
    return Workload(name, "slice_assign", lambda: (_random(*shape), key, _random(*part)), size)


def tile_and_grad(shape: Shape, multiples: Shape) -> list[Workload]:
    tiled = tuple(size * multiple for size, multiple in zip(shape, multiples, strict=True))
    name, size = f"{shape} by {multiples}", 4 * (math.prod(shape) + math.prod(tiled))
    return [
        Workload(f"tile {name}", "tile", lambda: (_random(*shape), multiples), size),
        Workload(
            f"tile_grad {name}", "tile_grad", lambda: (_random(*tiled), multiples, shape), size
        ),
    ]


def split_and_concat(shape: Shape, num: int, axis: int = 1) -> list[Workload]:
    def parts() -> tuple[Any, ...]:
        return [part.copy() for part in np.split(_random(*shape), num, axis)], axis

    size = 8 * math.prod(shape)
    return [
        Workload(
            f"split {shape} in {num}, axis {axis}",
            "split",
            lambda: (_random(*shape), num, axis),
            size,
        ),
        Workload(f"concat {num} into {shape}, axis {axis}", "concat", parts, size),
    ]


def _layer_data(cell: str, sizes: Shape, **options: Any) -> tuple[str, Weights, np.ndarray]:
    weights = getattr(nk, cell)(*sizes[2:], **options, rng=0).state_dict()
    return cell, weights, _random(*sizes[:3])


def _flops(cell: str, sizes: Shape) -> int:
    steps, batch, inputs, hidden = sizes
    return (8 if "LSTM" in cell else 6) * steps * batch * hidden * (inputs + hidden)


def inference(cell: str, sizes: Shape) -> Workload:
    data = functools.partial(_layer_data, cell, sizes)
    return Workload(f"{cell} {sizes}", "layer", data, flops=_flops(cell, sizes))


def training(cell: str, sizes: Shape) -> Workload:
    def data() -> tuple[Any, ...]:
        return *_layer_data(cell, sizes), _random(*sizes[:2], sizes[3])[::-1].copy()

    return Workload(f"{cell} training {sizes}", "training", data, flops=3 * _flops(cell, sizes))


def one_step(cell: str, inputs: int, hidden: int) -> Workload:
    def data() -> tuple[Any, ...]:
        return *_layer_data(cell, sizes)[:2], _random(1, inputs)

    sizes = 1, 1, inputs, hidden
    return Workload(
        f"{cell} one step {inputs} -> {hidden}", "one_step", data, flops=_flops(cell, sizes)
    )


def stack(cell: str, sizes: Shape) -> Workload:
    def data() -> tuple[Any, ...]:
        return *_layer_data(cell, sizes, num_layers=3, bidirectional=True), None

    flops = 2 * _flops(cell, sizes) + 4 * _flops(cell, (*sizes[:2], 2 * sizes[3], sizes[3]))
    return Workload(
        f"{cell} 3 layers, bidirectional {sizes}", "layer_with_options", data, flops=flops
    )


def ragged(cell: str, sizes: Shape) -> Workload:
    """Lengths spread evenly from 1 to T, so that half of the batch is padding."""

    def data() -> tuple[Any, ...]:
        lengths = np.linspace(1, sizes[0], sizes[1]).round().astype(int)
        return *_layer_data(cell, sizes), np.random.default_rng(4).permutation(lengths)

    name, flops = f"{cell} half padding {sizes}", _flops(cell, sizes) // 2
    return Workload(name, "layer_with_options", data, flops=flops)


def block_op(op: str, sizes: Shape) -> Workload:
    steps, batch, inputs, hidden = sizes

    def data() -> tuple[Any, ...]:
        def matrix(gates: int) -> np.ndarray:
            return _random(inputs + hidden, gates * hidden) / np.float32(hidden**0.5)

        given: dict[str, Any] = {"x": _random(batch, inputs), "h_prev": _random(batch, hidden)}
        if op == "GRUBlockCell":
            biases = {"b_ru": _random(2 * hidden), "b_c": _random(hidden)}
            return op, given | {"w_ru": matrix(2), "w_c": matrix(1)} | biases
        if op == "BlockLSTM":
            given |= {"seq_len_max": np.int64(steps), "x": _random(steps, batch, inputs)}
        given |= dict.fromkeys(["wci", "wcf", "wco"], _random(hidden))
        return op, given | {"cs_prev": given["h_prev"], "w": matrix(4), "b": _random(4 * hidden)}

    return Workload(f"{op} {sizes}", "block_op", data, flops=_flops(op, sizes))


_CELLS = "LSTM", "GRU"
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
    "copies": [
        strided_slice("f4", (256, 256, 256), np.s_[::2, ::2, ::2]),
        strided_slice("f4", (2048, 2048), np.s_[::-1, ::-1]),
        strided_slice("u1", (2160, 3840, 3), np.s_[..., ::-1]),
        strided_slice("u1", (2160, 3840, 3), np.s_[::2, ::2]),
        strided_slice("f4", (4000000, 3), np.s_[:, 1]),
        strided_slice("f4", (16, 128, 128, 32), np.s_[:, 1:-1, 1:-1]),
        slice_grad((256, 256, 256), np.s_[::2, ::2, ::2]),
        slice_assign((256, 256, 256), np.s_[::2, ::2, ::2]),
        strided_slice("f4", (2048, 2048), order=(1, 0)),
        *tile_and_grad((256, 256), (8, 8)),
        *tile_and_grad((500000, 1), (1, 8)),
        *tile_and_grad((1000, 3), (4, 300)),
        *tile_and_grad((3, 4, 3, 4, 3, 4, 3), (2,) * 7),
        *split_and_concat((2048, 2048), 4),
        *split_and_concat((1000000, 4), 4),
        *split_and_concat((4096, 1024), 256),
    ],
    "lstm": [inference("LSTM", sizes) for sizes in _LAYERS],
    "lstm-training": [training("LSTM", sizes) for sizes in _LAYERS],
    "gru": [inference("GRU", sizes) for sizes in _LAYERS],
    "gru-training": [training("GRU", sizes) for sizes in _LAYERS],
    "streaming": [
        one_step(cell, *sizes) for cell in _CELLS for sizes in ((16, 32), (128, 128), (256, 256))
    ],
    "options": [
        stack("LSTM", (100, 1, 128, 128)),
        stack("LSTM", (100, 16, 128, 128)),
        ragged("LSTM", (100, 32, 128, 128)),
        ragged("LSTM", (50, 64, 256, 256)),
    ],
    "block-ops": [
        *(block_op("BlockLSTM", sizes) for sizes in _LAYERS[:6]),
        *(
            block_op(op, (1, *sizes))
            for op in ("LSTMBlockCell", "GRUBlockCell")
            for sizes in ((1, 64, 64), (32, 128, 128), (64, 512, 512))
        ),
    ],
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
    "copies-odd": [
        strided_slice("u1", (1081, 1923, 4), np.s_[:, ::-1, 2::-1]),
        strided_slice("i2", (3000001, 2), np.s_[::3, 0]),
        strided_slice("f8", (1203, 1501), np.s_[5:-7:3, ::-5]),
        strided_slice("f4", (300007, 11), np.s_[:, 2:9]),
        strided_slice("f4", (1777, 1301), order=(1, 0)),
        strided_slice("u1", (1081, 1923, 3), order=(2, 0, 1)),
        strided_slice("u1", (1081, 1923, 3), order=(1, 0, 2)),
        strided_slice("f4", (9, 37, 61, 67), order=(0, 2, 3, 1)),
        slice_grad((13, 101, 103, 19), np.s_[:, 1:-1, 2:-2]),
        slice_grad((1203, 1501), np.s_[:, 1::3]),
        slice_assign((701, 903, 3), np.s_[..., 1]),
        *tile_and_grad((301, 77), (5, 13)),
        *tile_and_grad((200003, 2), (1, 5)),
        *tile_and_grad((1, 1001), (2003, 1)),
        *tile_and_grad((10007, 1), (1, 211)),
        *split_and_concat((500009, 6), 3),
        *split_and_concat((3001, 999), 37),
        *split_and_concat((3000, 999), 100, axis=0),
    ],
    "layers-odd": [inference(cell, sizes) for cell in _CELLS for sizes in _ODD_LAYERS],
    "training-odd": [training(cell, sizes) for cell in _CELLS for sizes in _ODD_LAYERS],
    "streaming-odd": [
        one_step(cell, *sizes) for cell in _CELLS for sizes in ((13, 50), (80, 200), (333, 411))
    ],
}
