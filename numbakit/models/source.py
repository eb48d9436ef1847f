"""What a model's file is read into: NumPy code on its weights, which is then traced like a step."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol

import numpy as np

from numbakit.cells.graph import ordered
from numbakit.cells.recurrence import SEQUENCES
from numbakit.cells.standins import Value

Arrays = list[Any]  # of stand-ins, and of NumPy's own where the values are known
Weights = Mapping[str, Any]


class Tensor(NamedTuple):
    """An input or an output. None stands for a free size, or for a shape of any rank."""

    shape: tuple[int | None, ...] | None
    dtype: np.dtype

    def __repr__(self) -> str:
        return f"({self.shape}, {self.dtype})"


class Stepping(NamedTuple):
    """One step of one caller. Its arrays have no axis for B, and no free size."""

    function: Callable[[Arrays, Arrays, Weights], tuple[Arrays, Arrays]]  # which pickles
    inputs: dict[str, Tensor]
    state: dict[str, Tensor]
    outputs: list[str]
    batch_first: bool


class Source(Protocol):
    """It pickles, as plain data."""

    inputs: dict[str, Tensor]
    outputs: dict[str, Tensor]
    weights: dict[str, np.ndarray]  # floats
    dtype: np.dtype  # of its arithmetic: float32 or float64
    # Whether every input and output begins with a batch whose rows never mix. It is then traced
    # with a batch of one, and no other size compiles anew.
    is_batched: bool

    def __call__(self, inputs: Arrays, weights: Weights) -> Arrays: ...

    def stepping(self, state: Any, like: Any) -> Stepping: ...


class NotKnown(TypeError):
    """A value decides a shape or a branch. It may be known once these inputs are."""

    def __init__(self, role: str, value: Value) -> None:
        super().__init__(
            f"{role} is computed from the data, but it must follow from shapes, constants and "
            "short integer inputs"
        )
        leaves = (node for node in ordered([value.node]) if node.op == "given")
        self.is_input = value.node.op == "given"
        self.inputs = {node.settings[0] - SEQUENCES for node in leaves}


def known(value: Any, role: str) -> Any:
    if isinstance(value, Value):
        raise NotKnown(role, value)
    return value
