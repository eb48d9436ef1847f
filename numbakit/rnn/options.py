"""A layer's sizes and options, checked, and the weights and states that they call for."""

import contextlib
import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import Field, dataclass, fields
from typing import Any, ClassVar, Self

import numpy as np

from numbakit.cells import equations
from numbakit.cells.equations import ACTIVATIONS
from numbakit.cells.maps import Shape
from numbakit.cells.recurrence import Step, columns_of
from numbakit.cells.standins import Trace
from numbakit.cells.structure import Structure
from numbakit.cells.tracing import trace_step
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


def _one_of(choices: tuple[str, ...], value: Any, name: str) -> str:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} = {value!r} is not one of {choices}")
    return str(value)


def _as_shape(value: Any, name: str) -> int | Shape:
    """One size stays an integer."""
    if not isinstance(value, tuple | list):
        return as_size(value, name)
    return tuple(as_size(size, f"{name}[{n}]") for n, size in enumerate(value))


def as_input_sizes(value: Any, name: str) -> Any:
    if not isinstance(value, Mapping):
        return _as_shape(value, name)
    if not value:
        raise ValueError(f"{name} must name at least one input, not be {value!r}")
    return _as_sizes(value, name)


def _as_sizes(value: Any, name: str) -> Any:
    if isinstance(value, Mapping):
        return {key: _as_shape(size, f"{name}[{key!r}]") for key, size in value.items()}
    if not np.iterable(value):
        raise TypeError(f"{name} must be a tuple or a dict of sizes, not {value!r}")
    return tuple(_as_shape(size, f"{name}[{n}]") for n, size in enumerate(value))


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
    "engine": functools.partial(_one_of, ENGINES),
    "state_sizes": _as_sizes,
    **dict.fromkeys(["activation", "gate_activation"], functools.partial(_one_of, (*ACTIVATIONS,))),
}


def as_option(field: Field[Any], value: Any) -> Any:
    check = (
        as_flag if field.type is bool else field.metadata.get("check") or _CHECKS.get(field.name)
    )
    return check(value, field.name) if check else value


class Options:
    """What every layer has. A subclass is a frozen dataclass, whose fields are checked by name."""

    input_size: Any
    num_layers: int
    batch_first: bool
    dropout: float
    bidirectional: bool
    reverse: bool
    dtype: Any
    engine: str
    inputs: Any  # how users hold them: each a `Structure`
    outputs: Any
    # These are for one direction of one layer.
    state: Any
    state_sizes: Any
    state_names: ClassVar[tuple[str, ...]]  # none if the user's state has no axis for layers
    # These have an entry for each direction of each layer.
    shapes: Any  # by what its keys end with, its weights' shapes by name
    steps: Any

    def __post_init__(self) -> None:
        for field in fields(self):  # type: ignore[arg-type]
            object.__setattr__(self, field.name, as_option(field, getattr(self, field.name)))
        if self.bidirectional and self.reverse:
            raise ValueError("reverse = True is for one direction, but bidirectional = True")

    def values(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self)}  # type: ignore[arg-type]

    def in_float32(self) -> Self:
        """For the packed engine."""
        return type(self)(**self.values() | {"dtype": np.float32, "engine": "auto"})

    @lazy
    def directions(self) -> int:
        return 2 if self.bidirectional else 1

    @lazy
    def state_keys(self) -> list[list[tuple[Any, Shape]]]:
        """Without an axis for B and with one: each array's index in `States.items`, and its row."""
        layers, parts = slice(None) if self.state_names else 0, self.steps[0].state
        return [
            [((layers, batch, columns_of(part)), part.shape) for part in parts]
            for batch in (0, slice(None))
        ]

    @lazy
    def state_width(self) -> int:
        return self.steps[0].state_width

    @lazy
    def is_plain(self) -> bool:
        """Whether it takes (T, B, ...) forwards, as the engines do."""
        return not (self.bidirectional or self.reverse or self.batch_first)

    @lazy
    def changing_width(self) -> int:
        return self.steps[0].changing_width

    @lazy
    def keyed_shapes(self) -> Shapes:
        return {
            name + end: shape for end, named in self.shapes.items() for name, shape in named.items()
        }


@functools.lru_cache(maxsize=256)
def _traced(options: "CellOptions", inputs: int) -> Step:
    shapes = options.direction_shapes(inputs)
    given = Structure.of_one(inputs), Structure.of_several(options.state_sizes)
    return trace_step(options.cell, shapes, *given, Trace(options.dtype))[0]


@dataclass(frozen=True)
class CellOptions(Options):
    """Those of the built-in layers. A subclass adds its own, and gives its cell."""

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
    activation: str = "tanh"

    gates: ClassVar[int] = 1
    state_names: ClassVar[tuple[str, ...]] = ("h",)

    def cell(self, x: Any, state: tuple[Any, ...], w: Any) -> tuple[Any, tuple[Any, ...]]:
        """The step function of one direction."""
        return equations.rnn(x, state, w, squash=ACTIVATIONS[self.activation])

    @lazy
    def output_size(self) -> int:
        return self.hidden_size

    @lazy
    def state_sizes(self) -> tuple[int, ...]:
        return (self.output_size, self.hidden_size)[: len(self.state_names)]

    @lazy
    def inputs(self) -> Structure:
        return Structure.of_one(self.input_size)

    @lazy
    def outputs(self) -> Structure:
        return Structure.of_one(self.directions * self.output_size)

    @lazy
    def state(self) -> Structure:
        if len(self.state_names) == 1:
            return Structure.of_one(self.output_size)
        return Structure(tuple, self.state_names, Structure.of_several(self.state_sizes).shapes)

    def direction_shapes(self, inputs: int) -> Shapes:
        rows = self.gates * self.hidden_size
        biases = {"bias_ih": (rows,), "bias_hh": (rows,)} if self.bias else {}
        return {"weight_ih": (rows, inputs), "weight_hh": (rows, self.output_size), **biases}

    @lazy
    def shapes(self) -> dict[str, Shapes]:
        return {
            f"_l{layer}{suffix}": self.direction_shapes(
                self.directions * self.output_size if layer else self.input_size
            )
            for layer in range(self.num_layers)
            for suffix in ("", "_reverse")[: self.directions]
        }

    @lazy
    def steps(self) -> list[Step]:
        return [_traced(self, named["weight_ih"][1]) for named in self.shapes.values()]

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
class LSTMOptions(CellOptions):
    gate_activation: str = "sigmoid"
    proj_size: int = 0
    peepholes: bool = False
    cell_clip: float | None = None

    gates, state_names = 4, ("h", "c")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.proj_size >= self.hidden_size:
            raise ValueError(
                f"proj_size = {self.proj_size} must be less than hidden_size = {self.hidden_size}"
            )

    def cell(self, x: Any, state: tuple[Any, ...], w: Any) -> tuple[Any, tuple[Any, ...]]:
        squash, gate = ACTIVATIONS[self.activation], ACTIVATIONS[self.gate_activation]
        return equations.lstm(x, state, w, squash=squash, gate=gate, limit=self.cell_clip)

    @lazy
    def output_size(self) -> int:
        return self.proj_size or self.hidden_size

    def direction_shapes(self, inputs: int) -> Shapes:
        projection = {"weight_hr": (self.proj_size, self.hidden_size)} if self.proj_size else {}
        peepholes = {"weight_ch": (3, self.hidden_size)} if self.peepholes else {}
        return {**super().direction_shapes(inputs), **projection, **peepholes}


@dataclass(frozen=True)
class GRUOptions(CellOptions):
    gate_activation: str = "sigmoid"
    reset_after: bool = True

    gates = 3

    def cell(self, x: Any, state: tuple[Any, ...], w: Any) -> tuple[Any, tuple[Any, ...]]:
        squash, gate = ACTIVATIONS[self.activation], ACTIVATIONS[self.gate_activation]
        return equations.gru(x, state, w, squash=squash, gate=gate, resets_after=self.reset_after)
