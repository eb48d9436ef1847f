"""What `warmup --gpu` calls. Each call only compiles, so the arrays' values do not matter."""

import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

import numbakit as nk
from numbakit.backends.choice import backend_named

# A kernel is compiled for each rank, and for the bytes in one load, which divide those of a row.
_SHAPES = (64,), (64, 3), (64, 6), (64, 64), (64, 6, 3), (64, 6, 64)
# The batch decides a loop's tiles. Beyond 64 rows they change seldom.
_BATCHES = *range(1, 64), *np.geomspace(64, 4096, 73).round().astype(int).tolist()


def _zeros(shape: tuple[int, ...], dtype: Any) -> Any:
    return backend_named("cuda").aligned_zeros(shape, np.dtype(dtype))


def _tables() -> Iterator[Any]:
    return itertools.starmap(_zeros, itertools.product(_SHAPES, (np.float32, np.float64)))


def _lookups() -> Iterator[tuple[Any, Any]]:
    return ((table, _zeros((100,), kind)) for table in _tables() for kind in (np.int32, np.int64))


def gathers() -> None:
    for table, indices in _lookups():
        for axis in range(table.ndim):
            nk.gather(table, indices, axis, out=nk.gather(table, indices, axis))


def scatters() -> None:
    for table, indices in _lookups():
        rows = _zeros((len(indices), *table.shape[1:]), table.dtype)
        nk.gather_grad(rows, indices, table.shape)
        for reduce in ("set", "max"):
            nk.scatter(table, indices, rows, reduce=reduce)


def bags() -> None:
    for (table, indices), reduce in itertools.product(_lookups(), ("mean", "max")):
        rows = nk.gather_reduce(table, indices, [0, len(indices)], reduce=reduce)
        nk.gather_reduce_grad(rows, table, indices, [0, len(indices)], reduce=reduce)


def copies() -> None:
    for x in _tables():
        for key in (..., np.s_[::2], np.s_[..., 1:], np.s_[..., ::-1]):
            nk.strided_slice_grad(nk.strided_slice(x, key), key, x.shape)
        nk.strided_slice(x.T, ...)
        nk.tile(x, (2,) * x.ndim)


def joins() -> None:
    for x in _tables():
        for axis, size in enumerate(x.shape):
            nk.concat(nk.split(x, sizes=[size // 2, size - size // 2], axis=axis), axis)


def sums() -> None:
    for x, count in itertools.product(_tables(), (2, 2000)):
        for multiples in ((count, 1, 1)[: x.ndim], (1, 1, count)[-x.ndim :], (2,) * x.ndim):
            grad = _zeros(tuple(np.multiply(x.shape, multiples).tolist()), x.dtype)
            nk.tile_grad(grad, multiples, x.shape)


def _input(layer: Any, steps: int, batch: int) -> Any:
    sizes = (batch, steps) if layer.batch_first else (steps, batch)
    return _zeros((*sizes, layer.input_size), layer.dtype)


def inference(layer: Any) -> None:
    layer = layer.to("cuda")
    for batch in _BATCHES:
        for steps in (1, 2, 3):  # one step has its own program, and an odd number ends in a copy
            x = _input(layer, steps, batch)
            layer(x, layer(x)[1])
        layer(x, lengths=np.arange(batch) % 3 + 1)
        if not (layer.reverse or layer.bidirectional):
            stream = layer.stream(batch)
            stream.step(_zeros((batch, layer.input_size), layer.dtype))
            stream(x)


def training(kind: type) -> None:
    """Layers of one kind share their kernels, where they have the same tiles."""
    for size in (32, 128, 256, 512):
        layer = kind(size, size).to("cuda")
        for batch, steps in itertools.product((1, 8, 16, 32, 64, 128), (64, 65)):
            layer(x := _input(layer, steps, batch))
            (y, _), pullback = layer.vjp(x)
            pullback(y)


BY_NAME: dict[str, list[Callable[[], object]]] = {
    "gather": [gathers],
    **{name: [scatters] for name in ("gather_grad", "scatter", "scatter_add")},
    **{name: [bags] for name in ("gather_reduce", "gather_reduce_grad")},
    **{f"strided_slice{ending}": [copies] for ending in ("", "_grad", "_assign")},
    "tile": [copies],
    **{name: [joins] for name in ("split", "concat")},
    "tile_grad": [sums],
    "gemm": [],  # cuBLAS is compiled already
    "layers": [partial(training, kind) for kind in (nk.LSTM, nk.GRU)],
}
