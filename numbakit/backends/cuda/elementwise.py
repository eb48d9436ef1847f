"""Casts, sums and products of whole arrays, and dropout masks."""

import functools
from collections.abc import Callable

import numpy as np
from numba import cuda

from numbakit.backends.cuda.access import Access, access_to, loader, storer, zeros
from numbakit.backends.cuda.gpu import Gpu
from numbakit.backends.cuda.kernels import BLOCK, helper, kernel
from numbakit.backends.cuda.walks import Walk, walker
from numbakit.backends.device_array import DeviceArray
from numbakit.core.scalars import Shape
from numbakit.indexmath import ceil_div
from numbakit.plans.axes import merge_axes
from numbakit.plans.strided import copy_axes

_LOW_BITS = 0xFFFFFFFF


@kernel
def pointwise(action: str, written: Access, read: Access, walk: Walk) -> Callable[..., None]:
    (open_axes, find), load, load_own = walker(walk), loader(read), loader(written)
    store = storer(written)
    change = helper(
        {
            "set": lambda at, value: value,
            "add": lambda at, value: load_own(at)[0] + value,
            "multiply": lambda at, value: load_own(at)[0] * value,
        }[action]
    )

    def run(table: int, rank: int, count: int, target: int, source: int) -> None:
        axes, position = open_axes(table), cuda.grid(1)
        while position < count:
            to, of, _ = find(axes, rank, position)
            store(target + to, (change(target + to, load(source + of)[0]),))
            position += cuda.gridsize(1)

    return run


@functools.lru_cache(maxsize=256)
def _layout(
    backend: Gpu, shape: Shape, target: Shape, source: Shape
) -> tuple[Walk, DeviceArray, int]:
    axes = merge_axes(sorted(copy_axes(shape, target, source), key=lambda axis: -abs(axis[1])))
    walk = Walk.over([axes])
    return walk, backend.table(walk.table(axes)), len(axes)


def _halves(array: DeviceArray) -> list[DeviceArray]:
    """The real and imaginary parts."""
    real = np.dtype(f"{array.dtype.byteorder}f{array.itemsize // 2}")
    return [array.at(offset, array.shape, array.strides, real) for offset in (0, real.itemsize)]


def combine(backend: Gpu, action: str, target: DeviceArray, source: DeviceArray) -> None:
    if target.dtype.kind == "c":  # only ever set
        parts = _halves(source) if source.dtype.kind == "c" else [source, 0]
        for half, part in zip(_halves(target), parts, strict=True):
            backend.assign(half, part)
        return
    walk, table, rank = _layout(backend, target.shape, target.strides, source.strides)
    run = pointwise(action, access_to(target), access_to(source), walk)
    backend.launch(run, ceil_div(target.size, BLOCK), table, rank, target.size, target, source)


@helper
def _scrambled(bits: int) -> int:
    """A permutation of the 32-bit integers, in which each bit sways all the others."""
    bits = (bits ^ bits >> 16) * 0x21F0AAAD & _LOW_BITS
    bits = (bits ^ bits >> 15) * 0x735A2D97 & _LOW_BITS
    return bits ^ bits >> 15


@kernel
def draw_mask(real: Access) -> Callable[..., None]:
    load, store, nothing, size = loader(real), storer(real), zeros(real), real.size

    def run(mask: int, count: int, seed: int, threshold: int, scale: int) -> None:
        position = cuda.grid(1)
        while position < count:
            bits = _scrambled(_scrambled(position + seed & _LOW_BITS) ^ (position ^ seed) >> 32)
            store(mask + position * size, load(scale) if bits >= threshold else nothing())
            position += cuda.gridsize(1)

    return run


def dropout_mask(
    backend: Gpu, rng: np.random.Generator, dropout: float, scale: float, x: DeviceArray
) -> DeviceArray:
    mask, seed = backend.aligned_empty(x.shape, x.dtype), int(rng.integers(2**62))
    arguments = mask, x.size, seed, round(dropout * 2**32), backend.upload(np.array(scale, x.dtype))
    backend.launch(draw_mask(Access.of(x.dtype)), ceil_div(x.size, BLOCK), *arguments)
    return mask
