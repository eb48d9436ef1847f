"""What runs one direction of one layer.

Shapes: T steps, B batch, I inputs, H hidden, P outputs, and for a stage G gates and U units.

A *sequence* is a (T, B, width) array with contiguous rows. If the rows differ in length it is
*packed* instead: they are sorted, longest first, step t has the first `counts[t]` of them, and the
N rows of all steps follow each other in an (N, width) array.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from numbakit.cpu.memory import Allocate
from numbakit.rnn.gates import Stage

Counts = np.ndarray | None  # int64, none of them 0


class StageWeights(NamedTuple):
    stage: Stage
    weight_ih: np.ndarray | None  # (G * U, I)
    weight_hh: np.ndarray  # (G * U, the last stage's units)
    constants: np.ndarray  # (..., U), contiguous: a bias for each of `gates`, then the extras


class State(NamedTuple):
    """Contiguous arrays, which an engine changes in place."""

    hidden: np.ndarray  # (B, P)
    memory: np.ndarray  # (planes, B, H)


class Engine(Protocol):
    """Arrays have the weights' dtype and are not empty. Lists have an entry for each stage."""

    def weights(self) -> Sequence[StageWeights]:
        """The weights, which the caller must not change."""

    def forward(
        self,
        x: np.ndarray,
        counts: Counts,
        state: State,
        outputs: Sequence[np.ndarray | None],
        saved: Sequence[np.ndarray] | None,
    ) -> None:
        """Advance `state` over the sequence `x`.

        Fills the sequences `outputs`, of which only the last is required, and the (N, saved, U)
        arrays `saved`.
        """

    def stepper(self, x: np.ndarray, state: State) -> Callable[[], object]:
        """A function that advances `state` by one step, on whatever `x` (B, I) then holds."""

    def backward(
        self,
        dy: np.ndarray,
        counts: Counts,
        d_state: State,
        saved: Sequence[np.ndarray],
        allocate: Allocate,
    ) -> list[np.ndarray]:
        """Take `d_state` back to the start, and return the gradients of the gates.

        Each is (1, N, G * U), or (2, N, G * U) if the stage's two products have their own.
        `allocate` gives memory that lasts until the backward pass ends.
        """

    def input_gradient(self, stage: int, d_gates: np.ndarray) -> np.ndarray:
        """`d_gates @ weight_ih`, for an (N, G * U) result of `backward`."""

    def weight_gradients(
        self, d_gates: np.ndarray, inputs: Sequence[np.ndarray], allocate: Allocate
    ) -> list[np.ndarray]:
        """`d_gates.sum(0)`, then `d_gates.T @ each` of the inputs."""


def units_of(weights: StageWeights) -> int:
    return weights.constants.shape[1]


def extent(sequence: np.ndarray, counts: Counts) -> tuple[int, int]:
    """T and N."""
    if counts is None:
        return len(sequence), len(sequence) * sequence.shape[1]
    return len(counts), int(counts.sum())
