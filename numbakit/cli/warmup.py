"""`warmup`: compile the usual kernels now, so that no later call waits for them."""

import itertools
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import numba
import numpy as np
from tqdm import tqdm

import numbakit as nk
from numbakit.backends.cpu import threads
from numbakit.compiler import cache

_FLOATS = np.float32, np.float64
# A kernel is compiled for each power of two up to a cache line, and for the widths between.
_ROW_BYTES = 1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128


def lookups() -> None:
    for index_dtype in (np.int32, np.int64):
        indices = np.zeros(1000, index_dtype)
        for width in _ROW_BYTES:
            nk.gather(np.zeros(2, f"V{width}"), indices)
        for dtype, width in itertools.product((*_FLOATS, np.int32, np.int64), (1, 2)):
            nk.scatter_add(np.zeros((2, width), dtype), indices, 1)


def copies() -> None:
    for width in _ROW_BYTES:
        rows = np.zeros((5000, 3, width), np.uint8)
        nk.strided_slice(rows, np.s_[:2, 0])
        for key in (np.s_[::-1], np.s_[::2], np.s_[:, 0], np.s_[:, ::-1]):
            nk.strided_slice_assign(rows, key, nk.strided_slice(rows, key))
    for dtype in _FLOATS:
        matrix = np.zeros((128, 128), dtype)
        nk.tile_grad(nk.strided_slice(matrix.T, ...), (1, 128), (128, 1))
        nk.tile_grad(matrix.T, (128, 1), (1, 128))
        nk.tile_grad(np.zeros(1 << 17, dtype), 1 << 17, 1)
        for parts in (2, 3, 4, 8):
            nk.concat(nk.split(np.zeros((5000, parts), dtype), parts, 1), 1)


def layers(dtype: type) -> None:
    """The kernels that all layers share. Each one's own code takes a fraction of a second."""

    def step(x: Any, state: Any, w: Any) -> Any:
        gate, update = np.split(x @ w["in"] + state[0] @ w["back"], 2, axis=-1)
        return update, (gate,)

    weights = {"in": np.zeros((200, 400)), "back": np.zeros((200, 400))}
    for engine in ("auto", "blas"):
        own = nk.Recurrent(step, weights, 200, (200,), dtype=dtype, engine=engine)
        for layer in (own, nk.LSTM(200, 200, dtype=dtype, engine=engine)):
            (y, _), pullback = layer.vjp(np.zeros((2, 2, 200)))
            pullback(y)


def _every_operation(x: np.ndarray, at: np.ndarray, out: Any, stream: Any) -> None:
    nk.gather(x, at, out=out)
    nk.gather(x, at, 1, out=out)
    nk.gather_grad(x, at, x.shape, out=out)
    nk.scatter_add(x, at, 1.0)
    nk.strided_slice(x.T, ..., out=out)
    nk.strided_slice_grad(x, np.s_[:, ::-1], x.shape, out=out)
    nk.strided_slice_assign(x, ..., 1.0)
    nk.tile_grad(nk.tile(x, 1, out=out), 1, x.shape, out=out)
    nk.concat(nk.split(x, 2), out=out)
    nk.gemm(x, x, out=out)
    stream.step(x, out=out)
    stream(x.reshape(1, *x.shape))
    stream.state = stream.state


def compiled_calls() -> None:
    side, call = 256, numba.njit(_every_operation)  # enough for the routes of large arrays
    x, stream = np.zeros((side, side), np.float32), nk.GRU(side, side).stream(side)
    for out in (None, x):
        call(x, np.arange(side), out, stream)


def run() -> None:
    if trouble := cache.trouble():
        sys.exit(f"error: {trouble}")
    jobs: list[Callable[[], object]] = [threads.parallel_form, lookups, copies, compiled_calls]
    jobs += [partial(layers, dtype) for dtype in _FLOATS]
    for job in tqdm(jobs, desc="Compiling", unit="group"):
        job()
    folder = cache.directory()
    print(f"{len(list(folder.glob('*.bin')))} kernels are in {folder}")
