"""Split and concat. Each is the other's gradient."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from numbakit import cpu
from numbakit.backend import Array, Backend, backend_of
from numbakit.cpu.arrays import mark_written
from numbakit.ops.arguments import as_flag, as_int, as_ints, as_out, casts_surely
from numbakit.ops.axes import c_strides, check_addressable, normalize_axis
from numbakit.ops.copying import Shape, copy_into, copy_of, moves_as_bytes, write_whole
from numbakit.ops.parts import check_any, check_part, common_dtype, equal_size, size_left
from numbakit.ops.strided import MOST_ARRAYS, CopyKernel, copy_axes, plan_copy
from numbakit.overloads import compilable

Layout = tuple[Shape, Shape, np.dtype]  # an array's shape, strides and dtype


@compilable
def split(
    x: Any, num: int | None = None, axis: int = 0, *, sizes: Any = None, copy: bool | None = True
) -> tuple[Array, ...]:
    """Cut `x` along one axis, into `num` equal parts or into parts of the given `sizes`.

    >>> import numbakit as nk
    >>> nk.split([0, 1, 2, 3, 4, 5], 2)
    (array([0, 1, 2]), array([3, 4, 5]))
    >>> nk.split([0, 1, 2, 3, 4, 5], sizes=[1, -1, 2])
    (array([0]), array([1, 2, 3]), array([4, 5]))

    Parameters
    ----------
    x : array_like
        Of any dtype and layout.
    num : int, optional
        Must divide the size of the axis.
    axis : int
    sizes : sequence of int, optional
        In place of `num`. They must add up to the size of the axis; one may be -1, for the rest.
    copy : bool or None
        True gives new, contiguous arrays and False gives views. None gives views of the parts that
        are contiguous already, and copies of the others.

    Returns
    -------
    tuple of arrays
    """
    backend = backend_of(x)
    whole, axis = backend.as_array(x, "x"), as_int(axis, "axis")
    if (num is None) == (sizes is None):
        raise TypeError(f"give either num or sizes, not num = {num!r} and sizes = {sizes!r}")
    if type(num) is not int and np.iterable(num):
        raise TypeError(f"num must be an integer, not {num!r}; for unequal parts, pass sizes=")
    cuts = as_int(num, "num") if sizes is None else as_ints(sizes, "sizes")
    axis, shapes = _part_shapes(whole.shape, axis, cuts)
    dtype = whole.dtype
    if copy is not True:
        copy = None if copy is None else as_flag(copy, "copy")
    if copy and moves_as_bytes(dtype):
        parts = tuple([backend.empty(shape, dtype) for shape in shapes])
        layout = whole.shape, whole.strides, dtype
        _run(_split_kernels(backend, layout, axis, cuts), whole, parts)
    else:
        parts = tuple(
            view
            if copy is False or (copy is None and view.flags.c_contiguous)
            else copy_of(backend, view)
            for view in _views(whole, axis, shapes)
        )
    return parts if backend is cpu else tuple(map(backend.result, parts))


@compilable
def concat(arrays: Any, axis: int = 0, *, out: Any = None) -> Array:
    """Join `arrays` along one axis.

    >>> import numbakit as nk
    >>> nk.concat([[[1], [2]], [[3, 4], [5, 6]]], axis=1)
    array([[1, 3, 4],
           [2, 5, 6]])

    Parameters
    ----------
    arrays : sequence of array_like
        At least one, with the same sizes on every other axis. Their dtypes are promoted as in
        `numpy.concatenate`.
    axis : int
    out : array, optional
        Receives the result, whose shape and dtype it must have.

    Returns
    -------
    array
    """
    if type(arrays) not in (list, tuple):
        if isinstance(arrays, str | set | dict) or not np.iterable(arrays):
            raise TypeError(f"arrays must be a sequence of arrays, not {type(arrays).__name__}")
        arrays = list(arrays)
    backend, axis = backend_of(*arrays, out), as_int(axis, "axis")
    parts = tuple(
        [
            part
            if type(part) is np.ndarray and backend is cpu
            else backend.as_array(part, f"arrays[{n}]")
            for n, part in enumerate(arrays)
        ]
    )
    layouts = tuple([(part.shape, part.strides, part.dtype) for part in parts])
    shape, dtype, kernels = _joining(backend, layouts, axis)
    result = None if out is None else as_out(backend, out, shape, dtype)
    is_direct = result is not None and not any(backend.may_overlap(p, result) for p in parts)
    if kernels is None:
        is_direct = is_direct and all(casts_surely(part.dtype, dtype) for part in parts)
    elif result is not None and is_direct:
        kernels = _joining(backend, layouts, axis, result.strides)[2]
    joined = result if is_direct else backend.empty(shape, dtype)
    mark_written(out)
    if kernels is None:
        np.concatenate(parts, axis, joined)
    else:
        _run(kernels, joined, parts)
    if result is None:
        return backend.result(joined)
    if not is_direct:
        copy_into(backend, result, joined)
    return out


@functools.lru_cache(maxsize=256)
def _part_shapes(shape: Shape, axis: int, cuts: int | Shape) -> tuple[int, list[Shape]]:
    axis = normalize_axis(axis, len(shape))
    size, before, after = shape[axis], shape[:axis], shape[axis + 1 :]
    if isinstance(cuts, int):
        return axis, [(*before, equal_size(size, cuts), *after)] * cuts
    rest = size_left(size, cuts)
    return axis, [(*before, rest if each == -1 else each, *after) for each in cuts]


def _views(whole: Array, axis: int, shapes: list[Shape]) -> list[Array]:
    bounds = itertools.accumulate((shape[axis] for shape in shapes), initial=0)
    before = (slice(None),) * axis
    return [whole[(*before, slice(*ends))] for ends in itertools.pairwise(bounds)]


@functools.lru_cache(maxsize=256)
def _split_kernels(
    backend: Backend, whole: Layout, axis: int, cuts: int | Shape
) -> list[CopyKernel]:
    shape, strides, dtype = whole
    shapes = _part_shapes(shape, axis, cuts)[1]
    parts = [(part, tuple(c_strides(part, dtype.itemsize)), dtype) for part in shapes]
    return _kernels(backend, strides, parts, axis, joins=False)


@functools.lru_cache(maxsize=256)
def _joining(
    backend: Backend, parts: tuple[Layout, ...], axis: int, strides: Shape | None = None
) -> tuple[Shape, np.dtype, list[CopyKernel] | None]:
    """The result's shape and dtype, and its kernels unless NumPy has to convert the parts."""
    check_any(len(parts))
    first = parts[0][0]
    axis = normalize_axis(axis, len(first))
    before, after = first[:axis], first[axis + 1 :]
    for n, (shape, _, _) in enumerate(parts):
        check_part(n, shape, first, axis)
    dtypes = list(dict.fromkeys(dtype for _, _, dtype in parts))
    dtype = common_dtype(dtypes)
    shape = (*before, sum(shape[axis] for shape, _, _ in parts), *after)
    check_addressable(shape, dtype.itemsize)
    if dtypes != [dtype] or not moves_as_bytes(dtype):
        return shape, dtype, None
    strides = strides or tuple(c_strides(shape, dtype.itemsize))
    return shape, dtype, _kernels(backend, strides, parts, axis, joins=True)


def _kernels(
    backend: Backend, whole: Shape, parts: Sequence[Layout], axis: int, joins: bool
) -> list[CopyKernel]:
    """Each takes the whole, which has these strides, and then the next `MOST_ARRAYS` parts."""
    plans, offset = [], 0
    for n, (shape, strides, dtype) in enumerate(parts):
        part = n % MOST_ARRAYS + 1
        if joins:
            plans.append(
                plan_copy(copy_axes(shape, whole, strides), dtype.itemsize, 0, offset, part)
            )
        else:
            axes = copy_axes(shape, strides, whole)
            plans.append(plan_copy(axes, dtype.itemsize, part, 0, 0, offset))
        offset += shape[axis] * whole[axis]
    starts = range(0, len(plans), MOST_ARRAYS)
    return [backend.strided_copy(plans[start : start + MOST_ARRAYS]) for start in starts]


def _run(kernels: Any, whole: Array, parts: tuple[Array, ...]) -> None:
    if len(kernels) == 1:
        kernels[0]((whole, *parts))
        return
    groups = [(whole, *parts[at : at + MOST_ARRAYS]) for at in range(0, len(parts), MOST_ARRAYS)]
    write_whole(*map(functools.partial, kernels, groups))
