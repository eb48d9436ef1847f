"""A layer's sizes and options, checked, and the weights and states that they call for."""

import contextlib
import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Any

import numpy as np

from numbakit.cells import equations
from numbakit.cells.equations import Cell
from numbakit.core.lazy import lazy
from numbakit.core.scalars import as_flag, as_int, as_real

ENGINES = "auto", "blas"
MOST_LAYERS = 10_000
Shapes = dict[str, tuple[int, ...]]


def as_size(value: Any, name: str, least: int = 1, most: float = math.inf) -> int:
    size = as_int(value, name)
    if size < least:
        raise ValueError(f"{name} must be at least {least}, not {size}")
    if size > most:
        raise ValueError(f"{name} must be at most {most}, not {size}")
    return size


def _as_dtype(value: Any, name: str) -> np.dtype:
    for dtype in (np.dtype(np.float32), np.dtype(np.float64)):
        with contextlib.suppress(TypeError, ValueError):
            if value is not None and dtype == value:
                return dtype
    raise TypeError(f"{name} must be float32 or float64, not {value!r}")


def _as_engine(value: Any, name: str) -> str:
    if not isinstance(value, str) or value not in ENGINES:
        raise ValueError(f"{name} = {value!r} is not one of {ENGINES}")
    return value


def _as_probability(value: Any, name: str) -> float:
    if not 0 <= as_real(value, name) <= 1:
        raise ValueError(f"{name} = {value} is not in [0, 1]")
    return float(value)


def _as_limit(value: Any, name: str) -> float | None:
    if value is not None and not as_real(value, name) > 0:
        raise ValueError(f"{name} must be positive, or None for no clipping, not {value}")
    return None if value is None else float(value)


_CHECKS: dict[str, Callable[[Any, str], Any]] = {
    **dict.fromkeys(["input_size", "hidden_size"], as_size),
    "num_layers": functools.partial(as_size, most=MOST_LAYERS),
    "proj_size": functools.partial(as_size, least=0),
    "dropout": _as_probability,
    "cell_clip": _as_limit,
    "dtype": _as_dtype,
    "engine": _as_engine,
}


@dataclass(frozen=True)
class Options:
    """What every layer has. A subclass adds its own, and names its cell."""

    input_size: int
    hidden_size: int
    num_layers: int = 1
    bias: bool = True
    batch_first: bool = False
    dropout: float = 0.0
    bidirectional: bool = False
    reverse: bool = False
    dtype: Any = np.float32
    engine: str = "auto"

    def __post_init__(self) -> None:
        for name, value in self.values().items():
            object.__setattr__(self, name, _CHECKS.get(name, as_flag)(value, name))
        if self.bidirectional and self.reverse:
            raise ValueError("reverse = True is for one direction, but bidirectional = True")

    def values(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self)}

    @property
    def cell(self) -> Cell:
        raise NotImplementedError

    @property
    def output_size(self) -> int:
        """That of one direction."""
        return self.hidden_size

    @property
    def limit(self) -> float | None:
        """What the memory is clipped to."""
        return None

    @property
    def directions(self) -> int:
        return 2 if self.bidirectional else 1

    def _shapes(self, inputs: int) -> Shapes:
        rows = self.hidden_size * sum(s.gates for s in self.cell.stages if s.takes_input)
        biases = {"bias_ih": (rows,), "bias_hh": (rows,)} if self.bias else {}
        return {"weight_ih": (rows, inputs), "weight_hh": (rows, self.output_size), **biases}

    @lazy
    def shapes(self) -> dict[str, Shapes]:
        """For each direction of each layer, what its keys end with, and its weights by name."""
        return {
            f"_l{layer}{suffix}": self._shapes(
                self.directions * self.output_size if layer else self.input_size
            )
            for layer in range(self.num_layers)
            for suffix in ("", "_reverse")[: self.directions]
        }

    @lazy
    def keyed_shapes(self) -> Shapes:
        return {
            name + end: shape for end, named in self.shapes.items() for name, shape in named.items()
        }

    def initial_weights(self, rng: np.random.Generator) -> dict[str, np.ndarray]:
        self._check_memory()
        bound = 1 / math.sqrt(self.hidden_size)
        return {
            key: rng.uniform(-bound, bound, shape).astype(self.dtype, copy=False)
            for key, shape in self.keyed_shapes.items()
        }

    def _check_memory(self) -> None:
        """Ask for it all at once: the system would grant matrix after matrix, and then kill us."""
        size = 2 * sum(map(math.prod, self.keyed_shapes.values())) * self.dtype.itemsize
        try:
            np.empty(size, np.uint8)
        except (MemoryError, ValueError) as error:
            kind = MemoryError if isinstance(error, MemoryError) else ValueError
            raise kind(
                f"input_size = {self.input_size}, hidden_size = {self.hidden_size} and "
                f"num_layers = {self.num_layers} need {size >> 20:,} MB, which is too much"
            ) from None


@dataclass(frozen=True)
class LSTMOptions(Options):
    proj_size: int = 0
    peepholes: bool = False
    cell_clip: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.proj_size >= self.hidden_size:
            raise ValueError(
                f"proj_size = {self.proj_size} must be less than hidden_size = {self.hidden_size}"
            )

    @lazy
    def cell(self) -> Cell:
        first = equations.PEEPHOLE if self.peepholes or self.cell_clip else equations.LSTM
        return Cell((first, equations.PROJECTION) if self.proj_size else (first,), ("h", "c"))

    @property
    def output_size(self) -> int:
        return self.proj_size or self.hidden_size

    @property
    def limit(self) -> float | None:
        return self.cell_clip

    def _shapes(self, inputs: int) -> Shapes:
        projection = {"weight_hr": (self.proj_size, self.hidden_size)} if self.proj_size else {}
        peepholes = {"weight_ch": (3, self.hidden_size)} if self.peepholes else {}
        return {**super()._shapes(inputs), **projection, **peepholes}


@dataclass(frozen=True)
class GRUOptions(Options):
    reset_after: bool = True

    @lazy
    def cell(self) -> Cell:
        return Cell(
            (equations.GRU,) if self.reset_after else (equations.RESET, equations.UPDATE), ("h",)
        )
