"""Tile and its gradient."""

import math
from typing import Any

import numpy as np

from numbakit.backends import shortcuts
from numbakit.backends.choice import backend_of
from numbakit.backends.copying import apart_from, copy_rarely, for_rereading
from numbakit.backends.interface import Backend
from numbakit.compiler.overloads import overloaded_in
from numbakit.core.dtypes import check_summable, needs_numpy
from numbakit.core.host import Array, Kernel, mark_written
from numbakit.core.marks import planner, procedure
from numbakit.core.scalars import Shape, as_ints, as_shape
from numbakit.ops import traced
from numbakit.ops.arguments import as_result
from numbakit.plans.strided import plan_copy
from numbakit.plans.tiling import check_gradient, in_stages, plan_tile_sum, tile_axes, tiled_shape


@overloaded_in("operations")
def tile(x: Any, multiples: Any, *, out: Any = None) -> Array:
    """Repeat the whole of `x` along each axis.

    >>> import numbakit as nk
    >>> nk.tile([1, 2], (2, 3))
    array([[1, 2, 1, 2, 1, 2],
           [1, 2, 1, 2, 1, 2]])

    Parameters
    ----------
    x : array_like
        Of any dtype and layout.
    multiples : int or sequence of int
        How many copies go along each axis. As in `numpy.tile`, the shorter of this and the shape
        of `x` is padded with leading 1s.
    out : array, optional
        Receives the result, whose shape and dtype it must have.

    Returns
    -------
    array
    """
    backend = backend_of(x, out)
    if traced.is_tracing(backend):
        return traced.tile(x, multiples, out)
    source, counts = backend.as_array(x, "x"), as_ints(multiples, "multiples")
    if out is None:
        tiled = shortcuts.tiled(source, counts)
        if tiled is not None:
            return tiled
    shape = tiled_shape(source.shape, counts, source.itemsize)
    result = as_result(backend, out, shape, source.dtype)
    if out is not None:
        source = apart_from(backend, result, source)
        mark_written(out)
    if not needs_numpy(source.dtype):
        source = for_rereading(backend, source, math.prod(shape))
        inner, counts = in_stages(source.shape, counts, source.itemsize)
        if len(inner):
            staged = backend.empty(tiled_shape(source.shape, inner, source.itemsize), source.dtype)
            source = _tile_into(backend, staged, source, inner)
        _tile_into(backend, result, source, counts)
    elif result.size:
        result[...] = np.tile(source, counts)
    return backend.result(result) if out is None else out


@overloaded_in("operations")
def tile_grad(grad: Any, multiples: Any, shape: Any, *, out: Any = None) -> Array:
    """The gradient of `tile`: the sum of all the tiles of `grad`.

    >>> import numbakit as nk
    >>> nk.tile_grad([0, 1, 2, 3, 4, 5], 3, shape=(2,))
    array([6, 9])

    Parameters
    ----------
    grad : array_like
        Integer, floating or complex, with the shape of the result of `tile`. The error of a float
        sum does not grow with the number of tiles; integers wrap around.
    multiples : int or sequence of int
    shape : tuple of int
        The shape of `x`.
    out : array, optional
        Is overwritten with the result, whose shape and dtype it must have.

    Returns
    -------
    array
        Of shape `shape` and the dtype of `grad`, with the same bits for any number of threads.
    """
    backend = backend_of(grad, out)
    terms, counts = backend.as_array(grad, "grad"), as_ints(multiples, "multiples")
    dtype, shape = terms.dtype, as_shape(shape)
    check_summable(dtype, "grad")
    check_gradient(terms.shape, counts, shape, dtype.itemsize)
    result = as_result(backend, out, shape, dtype)
    if out is not None:
        terms = apart_from(backend, result, terms)
        mark_written(out)
    if math.prod(terms.shape):
        terms = for_rereading(backend, terms, 2 * math.prod(terms.shape))  # a copy reads faster
        add = _summer(backend, terms.shape, terms.strides, counts, shape, result.strides, dtype)
        add((result, terms))
    else:
        copy_rarely(backend, result, backend.zeros((1,), dtype))
    return backend.result(result) if out is None else out


@procedure
def _tile_into(backend: Backend, result: Array, source: Array, multiples: Shape) -> Array:
    copy = _tiler(backend, source.shape, source.strides, multiples, result.strides, source.itemsize)
    copy((result, source))
    return result


@planner
def _tiler(
    backend: Backend, shape: Shape, strides: Shape, multiples: Shape, tiled: Shape, itemsize: int
) -> Kernel:
    return backend.strided_copy([plan_copy(tile_axes(shape, strides, multiples, tiled), itemsize)])


@planner
def _summer(
    backend: Backend,
    tiled: Shape,
    tiled_strides: Shape,
    multiples: Shape,
    shape: Shape,
    strides: Shape,
    dtype: np.dtype,
) -> Kernel:
    plan = plan_tile_sum(tiled, tiled_strides, multiples, shape, strides)
    return backend.strided_sum(plan, dtype)
