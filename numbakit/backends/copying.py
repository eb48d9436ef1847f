"""Copying one array to another, which most strided operations come down to."""

import math
from collections.abc import Sequence

import numpy as np

from numbakit.backends import shortcuts
from numbakit.backends.interface import Backend
from numbakit.core.dtypes import needs_numpy
from numbakit.core.host import Array, Kernel, is_c_contiguous
from numbakit.core.marks import deferred, planner, procedure, uninterrupted
from numbakit.core.scalars import Shape
from numbakit.plans.axes import broadcast_strides
from numbakit.plans.strided import STAGED_BYTES, copy_axes, plan_copy


def as_broadcast(values: Array, name: str, shape: Shape) -> Array:
    if values.shape == shape:
        return values
    broadcast_strides(values.shape, values.strides, shape, name)
    return np.broadcast_to(values[(0,) * (values.ndim - len(shape)) + (...,)], shape)


def copier(backend: Backend, target: Array, source: Array) -> Kernel:
    """What broadcasts `source` over `target`, of the same dtype and in other memory."""
    if needs_numpy(target.dtype) or shortcuts.copies(target, source):
        return _numpy_copier(target, source)
    return _planned_copier(backend, target, source)


def _numpy_copier(target: np.ndarray, source: np.ndarray) -> Kernel:
    if source.shape != target.shape:
        broadcast_strides(source.shape, source.strides, target.shape, "value")
    return _assign


def _assign(arrays: Sequence[np.ndarray]) -> None:
    arrays[0][...] = arrays[1]


def _planned_copier(backend: Backend, target: Array, source: Array) -> Kernel:
    return _copy_kernel(
        backend, target.shape, target.strides, source.shape, source.strides, target.itemsize
    )


@planner
def _copy_kernel(
    backend: Backend,
    shape: Shape,
    strides: Shape,
    source_shape: Shape,
    source_strides: Shape,
    itemsize: int,
) -> Kernel:
    repeating = broadcast_strides(source_shape, source_strides, shape, "value")
    return backend.strided_copy([plan_copy(copy_axes(shape, strides, repeating), itemsize)])


@procedure
def copy_into(backend: Backend, target: Array, source: Array) -> Array:
    copier(backend, target, source)((target, source))
    return target


@deferred
def copy_rarely(backend: Backend, target: Array, source: Array) -> Array:
    """`copy_into` on a path that few calls take, so that the others need not wait to compile it."""
    return copy_into(backend, target, source)


@procedure
def copy_of(backend: Backend, array: Array) -> Array:
    if needs_numpy(array.dtype) or shortcuts.copies(array):
        return array.copy()
    copy = backend.empty(array.shape, array.dtype)
    _planned_copier(backend, copy, array)((copy, array))
    return copy


@procedure
def for_rereading(backend: Backend, array: Array, items_read: int) -> Array:
    """`array`, or a contiguous copy if it is small, and is to be read over and over."""
    items = 0 if is_c_contiguous(array) else math.prod(array.shape)
    if not items or 2 * items > items_read or items * array.itemsize > STAGED_BYTES:
        return array
    return copy_rarely(backend, backend.empty(array.shape, array.dtype), array)


@procedure
def apart_from(backend: Backend, target: Array, source: Array) -> Array:
    """`source`, or a copy if writing to `target` could change it."""
    if backend.may_overlap(target, source):
        return copy_rarely(backend, backend.empty(source.shape, source.dtype), source)
    return source


@uninterrupted
def run_both(first: Kernel, arrays: Sequence[Array], then: Kernel, others: Sequence[Array]) -> None:
    first(arrays)
    then(others)
