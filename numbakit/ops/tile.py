"""Tile and its gradient."""

import functools
from typing import Any

import numpy as np

from numbakit.backend import Array, Backend, backend_of
from numbakit.cpu.arrays import mark_written
from numbakit.ops import tiling
from numbakit.ops.arguments import as_ints, as_out, as_shape, check_summable
from numbakit.ops.axes import c_strides, check_addressable
from numbakit.ops.copying import Shape, apart_from, copy_into, moves_as_bytes
from numbakit.ops.strided import CopyKernel, SumKernel, plan_copy
from numbakit.overloads import compilable


@compilable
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
    source, multiples = backend.as_array(x, "x"), as_ints(multiples, "multiples")
    dtype = source.dtype
    shape = _tiled_shape(source.shape, multiples, dtype.itemsize)
    if out is None:
        result = backend.empty(shape, dtype)
    else:
        result = as_out(backend, out, shape, dtype)
        source = apart_from(backend, result, source)
        mark_written(out)
    if moves_as_bytes(dtype):
        layouts = source.shape, source.strides, multiples, result.strides
        _tile_kernel(backend, *layouts, dtype.itemsize)((result, source))
    elif result.size:
        result[...] = np.tile(source, multiples)
    return backend.result(result) if out is None else out


@compilable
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
    terms, multiples = backend.as_array(grad, "grad"), as_ints(multiples, "multiples")
    dtype, shape = terms.dtype, as_shape(shape, "shape")
    strides = None
    if out is not None:
        result = as_out(backend, out, shape, dtype)
        terms, strides = apart_from(backend, result, terms), result.strides
    add = _sum_kernel(backend, terms.shape, terms.strides, multiples, shape, strides, dtype)
    if out is None:
        result = backend.empty(shape, dtype)
    else:
        mark_written(out)
    if add is None:
        copy_into(backend, result, backend.zeros((), dtype))
    else:
        add(result, terms)
    return backend.result(result) if out is None else out


@functools.lru_cache(maxsize=1024)
def _tiled_shape(shape: Shape, multiples: Shape, itemsize: int) -> Shape:
    return tuple(tiling.tiled_shape(shape, multiples, itemsize))


@functools.lru_cache(maxsize=1024)
def _tile_kernel(
    backend: Backend, shape: Shape, strides: Shape, multiples: Shape, tiled: Shape, itemsize: int
) -> CopyKernel:
    axes = tiling.tile_axes(shape, strides, multiples, tiled)
    return backend.strided_copy([plan_copy(axes, itemsize)])


@functools.lru_cache(maxsize=1024)
def _sum_kernel(
    backend: Backend,
    tiled: Shape,
    tiled_strides: Shape,
    multiples: Shape,
    shape: Shape,
    strides: Shape | None,
    dtype: np.dtype,
) -> SumKernel | None:
    """None if there is nothing to add."""
    check_summable(dtype, "grad")
    check_addressable(shape, dtype.itemsize)
    if tiled != (expected := _tiled_shape(shape, multiples, dtype.itemsize)):
        tiling.grad_mismatch(tiled, multiples, shape, expected)
    if 0 in tiled:
        return None
    layout = shape, strides or c_strides(shape, dtype.itemsize)
    return backend.strided_sum(
        tiling.plan_tile_sum(tiled, tiled_strides, multiples, *layout), dtype
    )
