"""`warmup`: compile the usual kernels now, so that no later call waits for them."""

import functools
import sys
from collections.abc import Callable

import numpy as np
from tqdm import tqdm

import numbakit as nk
from numbakit.cpu import cache, threads

_FLOATS = np.float32, np.float64
# A kernel is compiled for each power of two up to a cache line, and for the widths between.
_ROW_BYTES = 1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128


def lookups() -> None:
    for index_dtype in (np.int32, np.int64):
        for width in _ROW_BYTES:
            nk.gather(np.zeros((2, width), np.uint8), np.zeros(2, index_dtype))
    for dtype in (*_FLOATS, np.int32, np.int64):
        for width in (1, 2):
            nk.gather_grad(np.zeros((2, width), dtype), [0, 1], (2, width))


def layers(dtype: type) -> None:
    for engine in ("auto", "blas"):
        (y, _), pullback = nk.LSTM(2, 2, dtype=dtype, engine=engine).vjp(np.zeros((2, 2, 2)))
        pullback(y)


def run() -> None:
    jobs: list[Callable[[], object]] = [threads.parallel_form, lookups]
    jobs += [functools.partial(layers, dtype) for dtype in _FLOATS]
    for job in tqdm(jobs, desc="Compiling", unit="group"):
        job()
    folder = cache.directory()
    if not (count := len(list(folder.glob("*.bin")))):
        sys.exit(f"error: cannot write to {folder}; set NUMBA_CACHE_DIR to a writable folder")
    print(f"{count} kernels are in {folder}")
