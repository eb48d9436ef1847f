"""What the formats share."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from numbakit.rnn.built_in import GRU, LSTM, RNN

Loaded = LSTM | GRU | RNN
Options = dict[str, Any]
Arrays = dict[str, Callable[[], np.ndarray]]  # each is read when it is called

LAYERS: dict[str, type[Loaded]] = {"LSTM": LSTM, "GRU": GRU, "RNN": RNN}
OUR_GATES = {"LSTM": "ifco", "GRU": "rzn", "RNN": "h"}
OPTIONS = {
    field.name: field
    for kind in LAYERS.values()
    for field in dataclasses.fields(kind._options_type)
}
# The tensors decide these. Other claims are only compared, so they allocate nothing.
IMPLIED = (
    "input_size",
    "hidden_size",
    "num_layers",
    "proj_size",
    "bias",
    "bidirectional",
    "peepholes",
)
_ARRAYS = "nk.load_arrays reads its weights"


class Found(NamedTuple):
    """A layer that is not yet built, so that one that we refuse does not block the others."""

    name: str
    build: Callable[[Options], Loaded]  # from the options that the caller states
    is_plain: bool  # an RNN without gates


class Contents(NamedTuple):
    """What can be asked of a file while it is open."""

    layers: Callable[[], list[Found]]  # at least one
    arrays: Callable[[], Arrays]


def layer_of(kind: str, weights: dict[str, np.ndarray], options: Options) -> Loaded:
    """With those options that this kind has, and that its weights leave open."""
    fields = dataclasses.fields(LAYERS[kind]._options_type)
    taken = {field.name for field in fields if field.name not in IMPLIED} & options.keys()
    return LAYERS[kind].from_state_dict(weights, **{name: options[name] for name in taken})


def numbered(names: Iterable[str]) -> list[str]:
    """A repeated name gets #2, #3 and so on."""
    taken: dict[str, None] = {}
    for name in names:
        unique, count = name, 1
        while unique in taken:
            count += 1
            unique = f"{name}#{count}"
        taken[unique] = None
    return list(taken)


@contextlib.contextmanager
def decoding(what: str = "the file") -> Iterator[None]:
    """Around a parser, which may fail on bad bytes with any kind of error."""
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:
        cause = f"{type(error).__name__}: {error}"
        raise ValueError(f"{what} is truncated, damaged or in another format ({cause})") from error


@contextlib.contextmanager
def blaming(subject: str) -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError) as error:  # a wrong type in a file is a wrong value of `path`
        raise ValueError(f"{subject}: {error}") from error.__cause__


def check_stored(key: str, shape: Sequence[int], itemsize: int, stored: int) -> None:
    """Refuse a shape that would allocate more than the `stored` bytes behind it."""
    if math.prod(shape) * itemsize > stored:
        raise ValueError(f"{key} claims shape {tuple(shape)}, but has only {stored} bytes")


def as_weight(array: np.ndarray, key: str, shape: tuple[int, ...] | None = None) -> np.ndarray:
    # Narrower types are quantised, by scales that are kept elsewhere.
    if array.dtype.name not in ("float16", "bfloat16", "float32", "float64"):
        raise ValueError(f"{key} holds {array.dtype}, not floats of 16, 32 or 64 bits")
    if shape is not None and array.shape != shape:
        raise ValueError(f"{key} has shape {array.shape}, but the layer's sizes call for {shape}")
    return array


def no_such_dtype(key: str, dtype: object) -> ValueError:
    return ValueError(f"{key} holds {dtype}, which NumPy lacks; save it as float32")


def no_layer(finding: str) -> ValueError:
    return ValueError(f"it has no {finding}; {_ARRAYS}")


def unsupported(option: str, value: object, supported: object) -> ValueError:
    return ValueError(
        f"{option} = {value!r} is not supported, only {supported}; {_ARRAYS}, for a step function "
        "of your own in nk.Recurrent"
    )


def reordered(array: np.ndarray, theirs: str, ours: str) -> np.ndarray:
    """An array whose first axis has a block for each gate, from their order of gates to ours."""
    blocks = dict(zip(theirs, np.split(array, len(theirs)), strict=True))
    return np.concatenate([blocks[gate] for gate in ours])
