"""Calls inside `@njit`, each beside the loop that a user would write in its place.

`python -m asv_bench.benchmarks.compiled [word]` prints them as a table.
"""

import sys
import time
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import numba
import numpy as np

import numbakit as nk

from .features import skip_unless
from .workloads import exists

Array = np.ndarray
_RUNS, _RUN_SECONDS = 100, 0.002


class Case(NamedTuple):
    ours: Callable[..., Any]
    loop: Callable[..., Any] | None
    data: Callable[[], tuple[Any, ...]]


def _floats(*shape: int) -> Array:
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def _pixels(*shape: int) -> Array:
    return np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)


def _indices(size: int, count: int) -> Array:
    return np.random.default_rng(1).integers(size, size=count)


def _gather_rows(table: Array, indices: Array) -> Array:
    rows = np.empty((len(indices), table.shape[1]), table.dtype)
    for n, index in enumerate(indices):
        for k in range(table.shape[1]):
            rows[n, k] = table[index, k]
    return rows


def _scatter_rows(table: Array, indices: Array, rows: Array) -> Array:
    for n, index in enumerate(indices):
        for k in range(table.shape[1]):
            table[index, k] += rows[n, k]
    return table


def _scatter_items(table: Array, indices: Array, items: Array) -> Array:
    for n, index in enumerate(indices):
        table[index] += items[n]
    return table


def _every_other(x: Array) -> Array:
    out = np.empty((len(x), (x.shape[1] + 1) // 2), x.dtype)
    for i in range(out.shape[0]):
        for j in range(out.shape[1]):
            out[i, j] = x[i, 2 * j]
    return out


def _swap_channels(x: Array) -> Array:
    out = np.empty_like(x)
    for i in range(x.shape[0]):
        for j in range(x.shape[1]):
            for channel in range(3):
                out[i, j, channel] = x[i, j, 2 - channel]
    return out


def _transpose(x: Array) -> Array:
    out = np.empty(x.shape[::-1], x.dtype)
    for i in range(out.shape[0]):
        for j in range(out.shape[1]):
            out[i, j] = x[j, i]
    return out


def _tile(x: Array, down: int, across: int) -> Array:
    rows, columns = x.shape
    out = np.empty((down * rows, across * columns), x.dtype)
    for i in range(down * rows):
        for copy in range(across):
            for j in range(columns):
                out[i, copy * columns + j] = x[i % rows, j]
    return out


def _sum_rows(x: Array) -> Array:
    out = np.zeros((1, x.shape[1]), x.dtype)
    for i in range(x.shape[0]):
        for j in range(x.shape[1]):
            out[0, j] += x[i, j]
    return out


def _join(a: Array, b: Array) -> Array:
    out = np.empty((len(a), a.shape[1] + b.shape[1]), a.dtype)
    for i in range(len(a)):
        for j in range(a.shape[1]):
            out[i, j] = a[i, j]
        for j in range(b.shape[1]):
            out[i, a.shape[1] + j] = b[i, j]
    return out


def _halve(x: Array) -> tuple[Array, Array]:
    half = x.shape[1] // 2
    a, b = np.empty((len(x), half), x.dtype), np.empty((len(x), half), x.dtype)
    for i in range(len(x)):
        for j in range(half):
            a[i, j], b[i, j] = x[i, j], x[i, half + j]
    return a, b


def _sized(
    name: str, ours: Any, loop: Any, data: Callable[..., tuple[Any, ...]], *sizes: tuple[int, ...]
) -> dict[str, Case]:
    return {
        f"{name} {'x'.join(map(str, size))}": Case(ours, loop, lambda size=size: data(*size))
        for size in sizes
    }


def _stream(cell: Any) -> Callable[[int, int], tuple[Any, ...]]:
    return lambda inputs, hidden: (cell(inputs, hidden, rng=0).stream(), _floats(inputs))


def _step(stream: Any, x: Array) -> Array:
    return stream.step(x)


def _matrix(*shape: int) -> tuple[Array]:
    return (_floats(*shape),)


CASES = {
    **_sized("LSTM step", _step, None, _stream(nk.LSTM), (16, 32), (64, 128)),
    **_sized("GRU step", _step, None, _stream(nk.GRU), (16, 32)),
    **_sized(
        "gather rows",
        lambda table, indices: nk.gather(table, indices),
        _gather_rows,
        lambda size, width, count: (_floats(size, width), _indices(size, count)),
        *((1000, 64, 8), (1000, 3, 20_000), (1000, 64, 2000), (500_000, 16, 20_000)),
    ),
    **_sized(
        "gather items",
        lambda table, indices: nk.gather(table, indices),
        lambda table, indices: table[indices],
        lambda size, count: (_floats(size), _indices(size, count)),
        *((1000, 100_000), (4_000_000, 100_000)),
    ),
    **_sized(
        "scatter_add rows",
        lambda table, indices, rows: nk.scatter_add(table, indices, rows),
        _scatter_rows,
        lambda size, width, n: (_floats(size, width), _indices(size, n), _floats(n, width)),
        *((1000, 64, 8), (1000, 3, 20_000), (1000, 64, 2000), (500_000, 16, 20_000)),
    ),
    **_sized(
        "scatter_add items",
        lambda table, indices, items: nk.scatter_add(table, indices, items),
        _scatter_items,
        lambda size, count: (_floats(size), _indices(size, count), _floats(count)),
        *((1000, 100_000), (4_000_000, 100_000)),
    ),
    **_sized(
        "every other column",
        lambda x: nk.strided_slice(x, np.s_[:, ::2]),
        _every_other,
        _matrix,
        *((4, 16), (500, 501)),
    ),
    **_sized(
        "channel swap",
        lambda x: nk.strided_slice(x, np.s_[..., ::-1]),
        _swap_channels,
        lambda *shape: (_pixels(*shape),),
        (480, 640, 3),
    ),
    **_sized(
        "image flip",
        lambda x: nk.strided_slice(x, np.s_[:, ::-1]),
        None,
        lambda *shape: (_pixels(*shape),),
        (1080, 1920, 3),
    ),
    **_sized("transpose", lambda x: nk.strided_slice(x.T, ...), _transpose, _matrix, (700, 900)),
    **_sized(
        "tile",
        lambda x, down, across: nk.tile(x, (down, across)),
        _tile,
        lambda rows, columns, down, across: (_floats(rows, columns), down, across),
        *((2, 4, 2, 2), (20_000, 1, 1, 8), (50, 100, 8, 4)),
    ),
    **_sized(
        "tile_grad",
        lambda x: nk.tile_grad(x, (len(x), 1), (1, x.shape[1])),
        _sum_rows,
        _matrix,
        *((8, 16), (50_000, 3), (1000, 256)),
    ),
    **_sized(
        "concat",
        lambda a, b: nk.concat((a, b), 1),
        _join,
        lambda *shape: _matrix(*shape) + _matrix(*shape),
        *((1, 16), (100_000, 1), (20_000, 5), (1000, 100)),
    ),
    **_sized(
        "split", lambda x: nk.split(x, 2, 1), _halve, _matrix, (1, 32), (100_000, 2), (1000, 200)
    ),
    **_sized(
        "gemm",
        lambda a, b: nk.gemm(a, b),
        lambda a, b: a @ b,
        lambda m, k, n: (_floats(m, k), _floats(k, n)),
        *((4, 8, 8), (64, 64, 64)),
    ),
}


def _repeater(function: Callable[..., Any]) -> Callable[..., None]:
    compiled = numba.njit(function)

    @numba.njit
    def repeat(count: int, args: tuple[Any, ...]) -> None:
        for _ in range(count):
            compiled(*args)

    return repeat


def nanoseconds(functions: list[Callable[..., Any]], args: tuple[Any, ...]) -> list[float]:
    """Of one call of each from compiled code, then of the first from Python.

    Each is the best of several runs, which take turns.
    """

    def seconds(repeat: Callable[..., None], count: int) -> float:
        start = time.perf_counter()
        repeat(count, args)
        return (time.perf_counter() - start) / count

    def from_python(count: int, args: tuple[Any, ...]) -> None:
        for _ in range(count):
            functions[0](*args)

    repeaters = [*map(_repeater, functions), from_python]
    for repeat in repeaters:
        repeat(1, args)
    count = int(_RUN_SECONDS / seconds(repeaters[0], 20)) + 1
    runs = [[seconds(repeat, count) for repeat in repeaters] for _ in range(_RUNS)]
    return list(1e9 * np.min(runs, axis=0))


class Compiled:
    params: ClassVar = [list(CASES)]
    param_names: ClassVar = ["case"]
    unit, timeout = "ns", 600

    def setup(self, name: str) -> None:
        skip_unless(exists("overloads") or exists("njit"))

    def track_call(self, name: str) -> float:
        return nanoseconds([CASES[name].ours], CASES[name].data())[0]


def main(word: str = "") -> None:
    numba.set_num_threads(1)  # as in compiled code
    print(
        "| Case | In `@njit`, ns | From Python, ns | Loop, ns | Speed-up |\n|---" + "|--:" * 4 + "|"
    )
    for name, (ours, loop, data) in CASES.items():
        if word in name:
            mine, *other, python = nanoseconds([ours, loop] if loop else [ours], data())
            against = f"{other[0]:,.0f} | {other[0] / mine:.2f}" if other else " | "
            print(f"| {name} | {mine:,.0f} | {python:,.0f} | {against} |", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
