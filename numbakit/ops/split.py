"""Split and concat. Each is the other's gradient."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from numbakit.backends import shortcuts
from numbakit.backends.choice import backend_of
from numbakit.backends.copying import copy_of, copy_rarely
from numbakit.backends.cpu.strided.joining import end_to_end
from numbakit.backends.interface import Backend
from numbakit.compiler.overloads import overloaded_in
from numbakit.core.dtypes import casts_surely, needs_numpy
from numbakit.core.host import Array, Kernel, cut, is_c_contiguous, mark_written
from numbakit.core.marks import bulky_planner, by_type, in_python, python_only
from numbakit.core.scalars import Shape, as_flag, as_int, as_ints
from numbakit.ops import traced
from numbakit.ops.arguments import as_result
from numbakit.plans.parts import (
    Cuts,
    Joining,
    joining_copies,
    plan_cuts,
    plan_equal_cuts,
    plan_joining,
    split_copies,
)


@overloaded_in("operations")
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
    backend, axis = backend_of(x), as_int(axis, "axis")
    _check_choice(num, sizes)
    if traced.is_tracing(backend):
        return traced.split(x, num, axis, sizes, copy)
    whole = backend.as_array(x, "x")
    if sizes is None:
        cuts = plan_equal_cuts(whole.shape, axis, as_int(num, "num"))
    else:
        cuts = plan_cuts(whole.shape, axis, as_ints(sizes, "sizes"))
    copies_all = copy is not None and as_flag(copy, "copy")
    if copies_all and not needs_numpy(whole.dtype):
        copies = shortcuts.parts(whole, cuts)
        if copies is not None:
            return copies
        parts = [backend.empty(shape, whole.dtype) for shape in cuts.shapes]
        _splitter(backend, cuts, whole.strides, whole.itemsize)([whole] + parts)
        return _for_user(backend, parts)
    parts, start = [], 0
    for shape in cuts.shapes:
        view = cut(whole, cuts.axis, start, shape[cuts.axis])
        is_copied = copies_all or (copy is None and not is_c_contiguous(view))
        parts.append(copy_of(backend, view) if is_copied else view)
        start += shape[cuts.axis]
    return _for_user(backend, parts)


@python_only
def _check_choice(num: Any, sizes: Any) -> None:
    if (num is None) == (sizes is None):
        raise TypeError(f"give either num or sizes, not num = {num!r} and sizes = {sizes!r}")
    if type(num) is not int and np.iterable(num):
        raise TypeError(f"num must be an integer, not {num!r}; for unequal parts, pass sizes=")


@bulky_planner
def _splitter(backend: Backend, cuts: Cuts, strides: Shape, itemsize: int) -> Kernel:
    return backend.strided_copy(split_copies(cuts, strides, itemsize))


@by_type
def _for_user(backend: Backend, value: list[Array]) -> tuple[Array, ...]:
    return tuple(map(backend.result, value))


@overloaded_in("operations")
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
    given = _as_sequence(arrays)
    if out is None:
        unplanned = end_to_end(given, axis)
        if unplanned is not None:
            return unplanned
    by_numpy = shortcuts.joins(given, axis)
    if by_numpy and out is None and (whole := shortcuts.joined(given, axis)) is not None:
        return whole
    backend = _backend_among(given, out)
    if traced.is_tracing(backend):
        return traced.concat(given, axis, out)
    parts = _as_parts(backend, given)
    layouts = tuple([(part.shape, part.strides, part.dtype) for part in parts])
    joining = plan_joining(layouts, as_int(axis, "axis"))
    joined = result = as_result(backend, out, joining.shape, joining.dtype)
    is_staged = out is not None and (_overlaps_any(backend, result, parts) or _may_fail(joining))
    if is_staged:
        joined = backend.empty(joining.shape, joining.dtype)
    mark_written(out)
    if in_python(joining.converts or (by_numpy and type(joined) is np.ndarray)):
        np.concatenate(parts, joining.axis, joined)
    else:
        _joiner(backend, joining, joined.strides)([joined] + parts)
    if is_staged:
        copy_rarely(backend, result, joined)
    return backend.result(result) if out is None else out


@by_type
def _as_sequence(value: Any) -> Sequence[Any]:
    if type(value) in (list, tuple):
        return value
    if isinstance(value, str | set | dict) or not np.iterable(value):
        raise TypeError(f"arrays must be a sequence of arrays, not {type(value).__name__}")
    return list(value)


@python_only
def _backend_among(arrays: Sequence[Any], out: Any) -> Backend:
    return backend_of(*arrays, out)


@by_type
def _as_parts(backend: Backend, value: Sequence[Any]) -> list[Array]:
    ready = backend.array_type  # spelling each part's name would take longer than copying it
    return [
        part if type(part) is ready else backend.as_array(part, f"arrays[{n}]")
        for n, part in enumerate(value)
    ]


def _overlaps_any(backend: Backend, array: Array, parts: list[Array]) -> bool:
    for part in parts:
        if backend.may_overlap(part, array):
            return True
    return False


@python_only
def _may_fail(joining: Joining) -> bool:
    """Whether NumPy could stop halfway through converting the parts."""
    return joining.converts and not all(casts_surely(d, joining.dtype) for *_, d in joining.parts)


@bulky_planner
def _joiner(backend: Backend, joining: Joining, strides: Shape) -> Kernel:
    return backend.strided_copy(joining_copies(joining, strides))
