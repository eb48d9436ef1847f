"""Workloads for slice, tile, split, concat and gemm."""

import math
from typing import Any

import numpy as np

from .workloads import Shape, Workload, random_floats


def tiles_of(grad: np.ndarray, multiples: Shape, shape: Shape) -> tuple[np.ndarray, Shape]:
    """For the peers: a view of a tiled array, and the axes of it that count the tiles."""
    sizes = np.ravel([multiples, shape], "F").tolist()
    return grad.reshape(sizes), tuple(range(0, len(sizes), 2))


def ranges_of(key: Any, shape: Shape) -> list[range]:
    """For the peers: the positions that a key selects on each axis."""
    entries = list(np.index_exp[key])
    at = entries.index(...) if ... in entries else len(entries)
    entries[at : at + 1] = [slice(None)] * (len(shape) - len(entries) + (... in entries))
    as_slices = (slice(e, e + 1) if isinstance(e, int) else e for e in entries)
    return [range(size)[entry] for size, entry in zip(shape, as_slices, strict=True)]


def spelled(key: Any) -> str:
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

    name = f"slice {dtype} {shape}" + (f".transpose{order}" if order else spelled(key))
    size = 2 * math.prod(_selected(shape, key)) * np.dtype(dtype).itemsize
    return Workload(name, "strided_slice", data, bytes=size)


def slice_grad(shape: Shape, key: Any) -> Workload:
    part = _selected(shape, key)
    name, size = f"slice_grad {shape}{spelled(key)}", 4 * (math.prod(shape) + math.prod(part))
    return Workload(name, "slice_grad", lambda: (random_floats(*part), key, shape), bytes=size)


def slice_assign(shape: Shape, key: Any) -> Workload:
    part = _selected(shape, key)
    name, size = f"slice_assign {shape}{spelled(key)}", 8 * math.prod(part)
    return Workload(
        name, "slice_assign", lambda: (random_floats(*shape), key, random_floats(*part)), size
    )


def tile_and_grad(shape: Shape, multiples: Shape) -> list[Workload]:
    tiled = tuple(size * multiple for size, multiple in zip(shape, multiples, strict=True))
    name, size = f"{shape} by {multiples}", 4 * (math.prod(shape) + math.prod(tiled))
    return [
        Workload(f"tile {name}", "tile", lambda: (random_floats(*shape), multiples), size),
        Workload(
            f"tile_grad {name}",
            "tile_grad",
            lambda: (random_floats(*tiled), multiples, shape),
            size,
        ),
    ]


def split_and_concat(shape: Shape, num: int, axis: int = 1) -> list[Workload]:
    def parts() -> tuple[Any, ...]:
        return [part.copy() for part in np.split(random_floats(*shape), num, axis)], axis

    size = 8 * math.prod(shape)
    return [
        Workload(
            f"split {shape} in {num}, axis {axis}",
            "split",
            lambda: (random_floats(*shape), num, axis),
            size,
        ),
        Workload(f"concat {num} into {shape}, axis {axis}", "concat", parts, size),
    ]


def gemm(size: int) -> Workload:
    def data() -> tuple[Any, ...]:
        return random_floats(size, size), random_floats(size, size + 1)[:, 1:].copy()

    return Workload(f"gemm {size} x {size}", "gemm", data, flops=2 * size**3)
