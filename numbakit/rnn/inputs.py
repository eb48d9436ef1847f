"""Checks on the arrays that a layer is given."""

import copy
import itertools
import math
from collections.abc import Iterator
from typing import Any, NoReturn

import numpy as np

from numbakit.backends.choice import backend_of, on_host
from numbakit.backends.interface import Backend
from numbakit.backends.schedules import Lengths
from numbakit.cells.structure import Structure
from numbakit.core.errors import BadIndexError, BadValueError
from numbakit.core.host import Array
from numbakit.core.scalars import Shape
from numbakit.rnn.options import Options


def as_reals(
    backend: Backend, value: Any, name: str, shape: tuple[int, ...] | None = None
) -> Array:
    try:
        array = backend.as_array(value, name)
    except TypeError:
        backend_of(value).steps()  # raises if moving the layer to that device would not help
        raise
    check_reals(array.dtype, name)
    if shape is not None and array.shape != shape:
        raise ValueError(f"{name} must have shape {shape}, not {array.shape}")
    return array


def check_reals(dtype: np.dtype, name: str) -> None:
    if dtype.kind not in "fiub" and dtype.name != "bfloat16":
        raise TypeError(f"{name} must hold real numbers, not {dtype}")


def as_generator(rng: Any) -> np.random.Generator:
    try:
        return np.random.default_rng(rng)
    except (TypeError, ValueError) as error:
        raise type(error)(f"rng = {rng!r} is not a seed or a generator: {error}") from None


def seeds_after(generator: np.random.Generator) -> Iterator[tuple[int, ...]]:
    """Endless seeds that follow from a generator, which may be a user's and is left as it is.

    Threads may share them, and unlike a generator they have no lock for a fork to leave held.
    """
    key = copy.deepcopy(generator).integers(2**63, size=2).tolist()
    return zip(*map(itertools.repeat, key), itertools.count(), strict=False)


def as_inputs(backend: Backend, options: Options, value: Any) -> list[Array]:
    """With the axes of a row made one."""
    inputs = options.inputs
    if inputs.is_one:
        return [_as_input(backend, options, value, inputs.shapes[0], "x")]
    arrays: list[Array] = []
    for n, (part, row) in enumerate(zip(inputs.parts(value, "x"), inputs.shapes, strict=True)):
        arrays.append(_as_input(backend, options, part, row, name := inputs.label("x", n)))
        given, wanted = arrays[n].shape[:-1] + row, arrays[0].shape[:-1] + row
        if given != wanted:
            first = inputs.label("x", 0)
            raise ValueError(f"{name} must have shape {wanted}, to go with {first}, not {given}")
    return arrays


def _as_input(backend: Backend, options: Options, value: Any, row: Shape, name: str) -> Array:
    x = as_reals(backend, value, name)
    check_input(x.shape, row, options.batch_first, name)
    return x if len(row) == 1 else flattened_rows(x, row)


def flattened_rows(array: Array, row: Shape) -> Array:
    return array.reshape(*array.shape[: array.ndim - len(row)], math.prod(row))


def with_row_shape(array: Array, row: Shape) -> Array:
    return array if len(row) == 1 else array.reshape(array.shape[:-1] + row)


def for_user(backend: Backend, structure: Structure, arrays: list[Array]) -> Any:
    """From arrays whose rows have one axis."""
    if structure.is_one:
        return backend.result(with_row_shape(arrays[0], structure.shapes[0]))
    shaped = map(with_row_shape, arrays, structure.shapes)
    return structure.joined(list(map(backend.result, shaped)))


def check_input(shape: Shape, row: Shape, batch_first: bool, name: str) -> None:
    outer = len(shape) - len(row)
    if not 1 <= outer <= 2 or shape[outer:] != row:
        raise WrongInputError(name, batch_first, tuple(row), tuple(shape))


class WrongInputError(ValueError):
    """Compiled code can raise it, but could not put its message together."""

    def __init__(self, name: str, *details: Any) -> None:
        if details:  # or it is being unpickled
            batch_first, row, shape = details
            batched = ("B", "T") if batch_first else ("T", "B")
            wanted = f"{(*batched, *row)} or {('T', *row)}".replace("'", "")
            name = f"{name} must have shape {wanted}, not {shape}"
        super().__init__(name)


def check_batch(shape: Shape, batch: int, wanted: int) -> None:
    if batch != wanted:
        message = "x of shape {} has a batch of {}, not the stream's {}"
        raise BadValueError(message, tuple(shape), batch, wanted)


def time_major(options: Options, array: Array) -> Array:
    """A (T, B, width) view of an array in the user's layout."""
    if array.ndim == 2:
        return array[:, None]
    return array.swapaxes(0, 1) if options.batch_first else array


def as_lengths(value: Any, steps: int, batch: int) -> Lengths | None:
    """None if every row has every step."""
    if value is None:
        return None
    lengths = on_host(value, "lengths")
    if lengths.dtype.kind not in "iu" and lengths.size:
        raise TypeError(f"lengths must be integers, not {lengths.dtype}")
    if (lengths.shape or (1,)) != (batch,):
        raise ValueError(f"lengths must have shape {(batch,)}, not {lengths.shape}")
    lengths = lengths.reshape(batch)
    known = Lengths(lengths.astype(np.int64))  # a copy, which no other thread can change
    if known.longest > steps or known.shortest < 0:
        row = known.order[0 if known.longest > steps else -1]
        raise ValueError(f"lengths[{row}] = {lengths[row]} is not in [0, {steps}]")
    return known if known.total < steps * batch else None


def check_step(shape: Shape, batch: int, row: Shape, name: str) -> None:
    """The shape of a stream's input for one step."""
    wanted = tuple([batch]) + row
    if batch == 1 and shape != wanted and shape != row:
        message = "{} must have shape {} or {}, not {}"
        raise BadValueError(message, name, tuple(wanted), tuple(row), tuple(shape))
    if batch != 1 and shape != wanted:
        raise BadValueError("{} must have shape {}, not {}", name, tuple(wanted), tuple(shape))


def check_mask(shape: Shape, batch: int) -> None:
    if len(shape) != 1 or shape[0] != batch:
        raise BadValueError("rows must have shape ({},), not {}", batch, tuple(shape))


def check_row_dtype(dtype: np.dtype) -> None:
    if dtype.kind not in "iu":
        raise TypeError(f"rows must be integers or a mask, not {dtype}")


def refuse_row(row: int, batch: int) -> NoReturn:
    raise BadIndexError("rows holds {}, which is not in [{}, {})", row, -batch, batch)
