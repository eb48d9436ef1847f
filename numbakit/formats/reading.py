"""What the formats share."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from numbakit.rnn.built_in import GRU, LSTM, RNN

Loaded = LSTM | GRU | RNN
Build = Callable[[], Loaded]
Found = list[tuple[str, Build]]  # a file's layers by name, which can be built while it is open

LAYERS: dict[str, type[Loaded]] = {"LSTM": LSTM, "GRU": GRU, "RNN": RNN}
OUR_GATES = {"LSTM": "ifco", "GRU": "rzn"}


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


def check_stored(key: str, shape: Sequence[int], itemsize: int, stored: int) -> None:
    """Refuse a shape that would allocate more than the `stored` bytes behind it."""
    if math.prod(shape) * itemsize > stored:
        raise ValueError(f"{key} claims shape {tuple(shape)}, but has only {stored} bytes")


def as_weight(array: np.ndarray, key: str, shape: tuple[int, ...] | None = None) -> np.ndarray:
    # Narrower types are quantised, by scales that are kept elsewhere.
    if array.dtype.name not in ("float16", "bfloat16", "float32", "float64"):
        raise not_floats(key, array.dtype)
    if shape is not None and array.shape != shape:
        raise ValueError(f"{key} has shape {array.shape}, but the layer's sizes call for {shape}")
    return array


def not_floats(key: str, dtype: object) -> ValueError:
    return ValueError(f"{key} holds {dtype}, not floats of 16, 32 or 64 bits")


def unsupported(option: str, value: object, supported: object) -> ValueError:
    return ValueError(f"{option} = {value!r} is not supported; numbakit computes only {supported}")


def reordered(array: np.ndarray, theirs: str, ours: str) -> np.ndarray:
    """An array whose first axis has a block for each gate, from their order of gates to ours."""
    blocks = dict(zip(theirs, np.split(array, len(theirs)), strict=True))
    return np.concatenate([blocks[gate] for gate in ours])
