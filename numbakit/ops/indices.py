"""Reading what a lookup is told: its indices, their axes, `mode` and `reduce`."""

import functools
from typing import Any

import numpy as np

from numbakit.backends import cpu
from numbakit.backends.copying import as_broadcast
from numbakit.backends.interface import Backend
from numbakit.core.errors import BadValueError
from numbakit.core.host import Array, coordinate, device_kind
from numbakit.core.marks import by_type, deferred, python_only
from numbakit.core.scalars import Shape, as_int, as_ints
from numbakit.indexmath import MODES, RAISE
from numbakit.plans.lookups import (
    PLAIN,
    STACKED,
    TUPLE,
    Indexing,
    Pairing,
    fold_number,
    mode_number,
    plan_pairing,
)

_DEFAULT_AXIS = Indexing(PLAIN, (), ())
_fold_number = functools.cache(fold_number)


def ambiguous_tuple(count: int, is_for_bags: bool = False) -> TypeError:
    axes = f"axis={tuple(range(count))}"
    advice = f"call gather with {axes}" if is_for_bags else f"pass {axes}"
    return TypeError(
        "indices is a tuple of index arrays, but only one axis is indexed. To give each array an "
        f"axis of its own, as NumPy would, {advice}. To have them all index the one axis, pass "
        "np.stack(indices)"
    )


def check_not_coordinates(value: Any, is_for_bags: bool = False) -> None:
    """A tuple of numbers is a sequence like any other."""
    if isinstance(value, tuple) and any(np.iterable(n) for n in value if type(n) is not int):
        raise ambiguous_tuple(len(value), is_for_bags)


@python_only
def arrays_among(indices: Any) -> Any:
    """One that decides the device, if any is on one."""
    return next(filter(device_kind, indices), None) if type(indices) is tuple else indices


@by_type
def as_indices(backend: Backend, value: Any, axis: Any) -> list[Array]:
    """One array, unless they are a tuple with one for each of a tuple of axes."""
    if isinstance(value, tuple):
        if isinstance(axis, tuple | list):
            return [as_integers(backend, each, f"indices[{n}]") for n, each in enumerate(value)]
        check_not_coordinates(value)
    return [as_integers(backend, value, "indices")]


def as_integers(backend: Backend, value: Any, name: str) -> Array:
    if type(value) is backend.array_type and value.dtype.kind in "iu":
        return value
    owner = backend if device_kind(value) else cpu  # they may stay on the host
    array = owner.as_array(value, name)
    if array.dtype.kind not in "iu":
        if array.size or hasattr(value, "dtype"):  # NumPy takes [] for floats
            raise not_integers(array.dtype, name, value)
        array = array.astype(np.intp)
    return array if owner is backend else backend.from_host(array)


def not_integers(dtype: np.dtype, name: str, value: Any = None) -> TypeError:
    advice = ""
    if dtype.kind == "b":
        advice = "; for a boolean mask, pass np.flatnonzero(mask)"
    elif hasattr(value, "isna") and np.asarray(value.isna()).any():
        advice = f"; they have missing values (NA): pass {name}.fillna(-1), with mode='fill'"
    return TypeError(f"{name} must be integers of at most 64 bits, but read as {dtype}{advice}")


@by_type
def as_indexing(value: Any, indices: Any, given: list[Array]) -> Indexing:
    """From `axis`."""
    if value is None:
        return _DEFAULT_AXIS
    if not isinstance(value, tuple | list):
        return Indexing(PLAIN, (as_int(value, "axis"),), ())
    form = TUPLE if isinstance(indices, tuple) else STACKED
    return Indexing(form, as_ints(value, "axis"), tuple([each.ndim for each in given]))


def paired(
    shape: Shape, given: list[Array], indexing: Indexing, batch_dims: Any, mode: Any
) -> tuple[Pairing, list[Array]]:
    """With an index array for each indexed axis, all of one shape."""
    indices = given if indexing.form == PLAIN else _coordinates(given, indexing.axes, indexing.form)
    batch = as_int(batch_dims, "batch_dims")
    return plan_pairing(shape, indices[0].shape, indexing, batch, as_mode(mode)), indices


@deferred
def _coordinates(given: list[Array], axes: Shape, form: int) -> list[Array]:
    if len(axes) == 0:
        raise BadValueError("axis = () must name at least one axis")
    if form == STACKED:
        if len(given[0].shape) == 0 or given[0].shape[-1] != len(axes):
            message = "for axis = {0}, indices must be a tuple or have shape (..., {1}), not {2}"
            raise BadValueError(message, tuple(axes), len(axes), tuple(given[0].shape))
        return [coordinate(given[0], n) for n in range(len(axes))]
    if len(given) != len(axes):
        message = "for axis = {}, indices must be a tuple of {} arrays, not of {}"
        raise BadValueError(message, tuple(axes), len(axes), len(given))
    shape = given[0].shape
    for n in range(1, len(given)):
        shape = _broadcast_shape(shape, given[n].shape, n)
    return [as_broadcast(each, "indices", shape) for each in given]


def _broadcast_shape(so_far: Shape, own: Shape, number: int) -> Shape:
    sizes = list(own if len(own) > len(so_far) else so_far)
    for n in range(1, min(len(own), len(so_far)) + 1):
        if own[-n] != so_far[-n] and own[-n] != 1 and so_far[-n] != 1:
            message = "indices[{}] of shape {} does not broadcast with the others, of shape {}"
            raise BadValueError(message, number, tuple(own), tuple(so_far))
        sizes[-n] = so_far[-n] if own[-n] == 1 else own[-n]
    return tuple(sizes)


@by_type
def as_mode(value: Any) -> int:
    return RAISE if value is MODES[RAISE] else mode_number(str(value))


@by_type
def as_fold(value: Any, first: int, last: int) -> int:
    return _fold_number(str(value), first, last)
