"""Checks on the arrays that a layer is given."""

import copy
import itertools
from collections.abc import Iterator
from typing import Any, NoReturn

import numpy as np

from numbakit.backends.choice import backend_of, on_host
from numbakit.backends.interface import Backend
from numbakit.backends.schedules import Lengths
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


def as_input(backend: Backend, options: Options, value: Any) -> Array:
    x = as_reals(backend, value, "x")
    check_input(x.shape, options.input_size, options.batch_first)
    return x


def check_input(shape: Shape, size: int, batch_first: bool) -> None:
    if not 2 <= len(shape) <= 3 or shape[-1] != size:
        if batch_first:
            message = "x must have shape (B, T, {0}) or (T, {0}), not {1}"
            raise BadValueError(message, size, tuple(shape))
        raise BadValueError(
            "x must have shape (T, B, {0}) or (T, {0}), not {1}", size, tuple(shape)
        )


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
    if np.atleast_1d(lengths).shape != (batch,):
        raise ValueError(f"lengths must have shape {(batch,)}, not {lengths.shape}")
    lengths = lengths.flatten()  # a copy, which no other thread can change once it is checked
    if len(bad := np.flatnonzero((lengths < 0) | (lengths > steps))):
        raise ValueError(f"lengths[{bad[0]}] = {lengths[bad[0]]} is not in [0, {steps}]")
    return None if (lengths == steps).all() else Lengths(lengths.astype(np.int64))


def check_step(shape: Shape, batch: int, inputs: int) -> None:
    """The shape of a stream's input for one step."""
    wanted = tuple([batch, inputs])
    if batch == 1 and shape != wanted and shape != wanted[1:]:
        message = "x_t must have shape {} or ({},), not {}"
        raise BadValueError(message, tuple(wanted), inputs, tuple(shape))
    if batch != 1 and shape != wanted:
        raise BadValueError("x_t must have shape {}, not {}", tuple(wanted), tuple(shape))


def check_mask(shape: Shape, batch: int) -> None:
    if len(shape) != 1 or shape[0] != batch:
        raise BadValueError("rows must have shape ({},), not {}", batch, tuple(shape))


def check_row_dtype(dtype: np.dtype) -> None:
    if dtype.kind not in "iu":
        raise TypeError(f"rows must be integers or a mask, not {dtype}")


def refuse_row(row: int, batch: int) -> NoReturn:
    raise BadIndexError("rows holds {}, which is not in [{}, {})", row, -batch, batch)
