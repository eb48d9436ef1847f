"""Copying one array to another, which most strided operations come down to."""

import functools
from collections.abc import Callable

import numpy as np

from numbakit.backend import Array, Backend
from numbakit.ops.arguments import as_broadcast
from numbakit.ops.axes import broadcast_strides
from numbakit.ops.strided import CopyKernel, copy_axes, plan_copy

Shape = tuple[int, ...]
Write = Callable[[], object]


def moves_as_bytes(dtype: np.dtype) -> bool:
    """False for objects and variable-width strings, which only NumPy can copy."""
    return dtype.itemsize > 0 and not dtype.hasobject


def copy_into(backend: Backend, target: Array, source: Array) -> Array:
    """Broadcast `source` over `target`, of the same dtype and in other memory, and return that."""
    dtype = target.dtype
    if moves_as_bytes(dtype):
        layouts = target.shape, target.strides, source.shape, source.strides
        _copy_kernel(backend, *layouts, dtype.itemsize)((target, source))
    else:
        target[...] = as_broadcast(source, "value", target.shape)
    return target


def copier(backend: Backend, target: Array, source: Array) -> Write:
    """`copy_into`, checked, planned and compiled, but not yet run."""
    if not moves_as_bytes(target.dtype):
        return functools.partial(np.copyto, target, as_broadcast(source, "value", target.shape))
    layouts = target.shape, target.strides, source.shape, source.strides
    return functools.partial(_copy_kernel(backend, *layouts, target.itemsize), (target, source))


def write_whole(*writes: Write) -> None:
    """Run writes that cannot fail, and end the same if repeated. Ctrl-C leaves none of them out."""
    try:
        for write in writes:
            write()
    except BaseException:
        for write in writes:
            write()
        raise


@functools.lru_cache(maxsize=1024)
def _copy_kernel(
    backend: Backend,
    shape: Shape,
    strides: Shape,
    source_shape: Shape,
    source_strides: Shape,
    itemsize: int,
) -> CopyKernel:
    repeating = broadcast_strides(source_shape, source_strides, shape, "value")
    return backend.strided_copy([plan_copy(copy_axes(shape, strides, repeating), itemsize)])


def copy_of(backend: Backend, array: Array) -> Array:
    return copy_into(backend, backend.empty(array.shape, array.dtype), array)


def apart_from(backend: Backend, target: Array, source: Array) -> Array:
    """`source`, or a copy if writing to `target` could change it."""
    return copy_of(backend, source) if backend.may_overlap(target, source) else source
