"""`warmup`: compile kernels now, so that no later call waits for them."""

import itertools
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numba
import numpy as np
from tqdm import tqdm

import numbakit as nk
from numbakit.backends import shortcuts
from numbakit.backends.cpu import threads
from numbakit.backends.cpu.lookup import walker
from numbakit.backends.cpu.lookup.binding import MANY_WIDE_ITEMS
from numbakit.backends.cpu.strided import joining
from numbakit.cli import gpu_warmup
from numbakit.cli.examples import example_inputs
from numbakit.compiler import cache
from numbakit.models import READERS

_FLOATS, _INDICES = (np.float32, np.float64), (np.int32, np.int64)
# A kernel is compiled for each power of two up to a cache line, and for the widths between.
_ROW_BYTES = 1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128

Job = Callable[[], object]


def gathers() -> None:
    for index_dtype, width in itertools.product(_INDICES, {*_ROW_BYTES, *range(20, 64, 4)}):
        table, indices = np.zeros(2, f"V{width}"), np.zeros(MANY_WIDE_ITEMS, index_dtype)
        nk.gather(table, indices, out=table[indices])


def scatters() -> None:
    walker.owner_filter()  # the image may be built on one core, and run on many
    for index_dtype, dtype in itertools.product(_INDICES, (*_FLOATS, *_INDICES)):
        for width in (1, 2, 8, 16, 32):
            table, indices = np.zeros((2, width), dtype), np.zeros(MANY_WIDE_ITEMS, index_dtype)
            for updates in (1, table[indices]):
                nk.scatter_add(table, indices, updates)


def reductions() -> None:
    """A bag's kernel is compiled for its row's bytes modulo 256, so these are the round widths."""
    for index_dtype, dtype in itertools.product(_INDICES, _FLOATS):
        indices, offsets = np.zeros(1000, index_dtype), np.array([0, 1000], index_dtype)
        for width in (1, 64):
            table = np.zeros((2, width), dtype)
            nk.scatter(table, indices, table[indices], reduce="max")
            nk.scatter(table, (indices, indices), table[indices, 0], (0, 1))
            for reduce in ("mean", "max"):
                rows = nk.gather_reduce(table, indices, offsets, reduce=reduce)
                nk.gather_reduce_grad(rows, table, indices, offsets, reduce=reduce)


def copies() -> None:
    for width in _ROW_BYTES:
        rows = np.zeros((5000, 3, width), np.uint8)
        nk.strided_slice(rows, np.s_[:2, 0])
        nk.tile(rows[:50, :1], (1, 200, 1))
        for key in (np.s_[::-1], np.s_[::2], np.s_[:, 0], np.s_[:, ::-1]):
            nk.strided_slice_assign(rows, key, nk.strided_slice(rows, key))
    for dtype in _FLOATS:
        nk.strided_slice(np.zeros((128, 128), dtype).T, ...)


def joins() -> None:
    for dtype, parts in itertools.product(_FLOATS, (2, 3, 4, 8)):
        nk.concat(nk.split(np.zeros((5000, parts), dtype), parts, 1), 1)
    nk.concat([np.zeros(1)] * joining.MANY_PARTS)


def sums() -> None:
    for dtype in _FLOATS:
        matrix = np.zeros((1024, 1024), dtype)
        nk.tile_grad(matrix[:128], (1, 128), (128, 8))
        nk.tile_grad(matrix.T, (1024, 1), (1, 1024))
        nk.tile_grad(matrix.ravel(), matrix.size, 1)


def products() -> None:
    for dtype in _FLOATS:
        nk.gemm(*np.zeros((2, 100, 100), dtype))


def inference(layer: Any) -> None:
    x = np.zeros((2, 2, layer.input_size), layer.dtype)
    layer(x)
    layer(x, lengths=[1, 2])
    if not (layer.reverse or layer.bidirectional):
        layer.stream(2).step(x[0])


def layers(dtype: type) -> None:
    """The kernels that all layers share. Each one's own code takes a fraction of a second."""

    def step(x: Any, state: Any, w: Any) -> Any:
        looked_up = w["in"][x[:, 0].astype(int)]
        gate, update = np.split(looked_up + x @ w["in"] + state[0] @ w["back"], 2, axis=-1)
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
    nk.gather_reduce(x, at.reshape(-1, 1), out=out)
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


BY_NAME: dict[str, list[Job]] = {
    "gather": [gathers],
    "gather_grad": [scatters],
    "scatter": [scatters, reductions],
    "scatter_add": [scatters],
    "gather_reduce": [reductions],
    "gather_reduce_grad": [reductions],
    "strided_slice": [copies],
    "strided_slice_grad": [copies],
    "strided_slice_assign": [copies],
    "tile": [copies],
    "split": [copies],
    "concat": [copies, joins],
    "tile_grad": [sums],
    "gemm": [products],
    "layers": [partial(layers, dtype) for dtype in _FLOATS],
    "njit": [compiled_calls],
}


def _jobs_for(
    target: str,
    by_name: dict[str, list[Job]],
    for_layer: Callable[[Any], None],
    is_whole: bool = False,
) -> Iterator[Job]:
    if target in by_name:
        yield from by_name[target]
        return
    try:
        found = nk.load_all(target)
    except (OSError, ValueError, ImportError) as error:
        if is_whole:  # it need have no layer
            return
        sys.exit(f"error: {target} is not one of {', '.join(by_name)}, and as a file: {error}")
    yield from (partial(for_layer, layer) for layer in found.values())


def _is_compiled_whole(target: str, given: Mapping[str, str]) -> bool:
    """With `--input` it must be. Otherwise the file may be meant for `nk.load`."""
    if Path(target).suffix.lower() not in READERS:
        return False
    try:
        model = nk.load_model(target)
        model(**example_inputs(model, given))
    except (OSError, ValueError, ImportError, IndexError, OverflowError) as error:
        if given:
            sys.exit(f"error: {error}")
        print(f"{target} is not compiled as a whole model: {error}", file=sys.stderr)
        return False
    return True


def _fill(folder: Path, jobs: list[Job]) -> None:
    if trouble := cache.trouble(folder):
        sys.exit(f"error: {trouble}")
    for job in tqdm(dict.fromkeys(jobs), desc="Compiling", unit="group"):
        job()
    print(f"{len(list(folder.glob('*.bin')))} kernels are in {folder}")


def run(targets: Sequence[str], given: Mapping[str, str]) -> None:
    jobs: list[Job] = []
    for target in targets or BY_NAME:
        jobs += _jobs_for(target, BY_NAME, inference, _is_compiled_whole(target, given))
    before, shortcuts.forced = shortcuts.forced, False
    try:
        _fill(cache.directory(), [threads.parallel_form, *jobs])
    finally:
        shortcuts.forced = before


def run_for_gpu(gpu: str, targets: Sequence[str]) -> None:
    by_name, for_layer = gpu_warmup.BY_NAME, gpu_warmup.inference
    jobs = [job for target in targets or by_name for job in _jobs_for(target, by_name, for_layer)]
    try:
        from numbakit.backends.cuda import compiling_for

        with compiling_for(gpu) as queue:
            _fill(queue.folder, jobs)
    except (ImportError, RuntimeError, ValueError) as error:
        sys.exit(f"error: {error}")
