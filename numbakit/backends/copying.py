"""Copying one array to another, which most strided operations come down to."""

from collections.abc import Sequence

import numpy as np

from numbakit.backends.interface import Backend
from numbakit.core.dtypes import needs_numpy
from numbakit.core.host import Array, Kernel
from numbakit.core.marks import deferred, planner, procedure, uninterrupted
from numbakit.core.scalars import Shape
from numbakit.plans.axes import broadcast_strides
from numbakit.plans.strided import copy_axes, plan_copy


def as_broadcast(values: Array, name: str, shape: Shape) -> Array:
    if values.shape == shape:
        return values
    broadcast_strides(values.shape, values.strides, shape, name)
    return np.broadcast_to(values[(0,) * (values.ndim - len(shape)) + (...,)], shape)


def copier(backend: Backend, target: Array, source: Array) -> Kernel:
    """What broadcasts `source` over `target`, of the same dtype and in other memory."""
    if needs_numpy(target.dtype):
        return _numpy_copier(as_broadcast(source, "value", target.shape))
    return _copy_kernel(
        backend, target.shape, target.strides, source.shape, source.strides, target.itemsize
    )


def _numpy_copier(values: np.ndarray) -> Kernel:
    return lambda arrays: np.copyto(arrays[0], values)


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


def copy_of(backend: Backend, array: Array) -> Array:
    return copy_into(backend, backend.empty(array.shape, array.dtype), array)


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
