"""What runs one direction of one layer.

Shapes: T steps, B batch, I inputs, H hidden, P outputs, and for a stage G gates and U units.

A *sequence* is a (T, B, width) array with contiguous rows. If the rows differ in length it is
*packed* instead: they are sorted, longest first, step t has the first `counts[t]` of them, and the
N rows of all steps follow each other in an (N, width) array.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from numbakit.backend import Array
from numbakit.cpu.memory import Allocate
from numbakit.rnn.gates import Stage

Counts = np.ndarray | None  # int64, on the host, none of them 0


class StageWeights(NamedTuple):
    stage: Stage
    weight_ih: Array | None  # (G * U, I)
    weight_hh: Array  # (G * U, the last stage's units)
    constants: Array  # (..., U), contiguous: a bias for each of `gates`, then the extras


class State(NamedTuple):
    """Contiguous arrays, which an engine changes in place."""

    hidden: Array  # (B, P)
    memory: Array  # (planes, B, H)


class Engine(Protocol):
    """Arrays have the weights' dtype and are not empty. Lists have an entry for each stage."""

    def weights(self) -> Sequence[StageWeights]:
        """The weights, which the caller must not change."""

    def forward(
        self,
        x: Array,
        counts: Counts,
        state: State,
        outputs: Sequence[Array | None],
        saved: Sequence[Array] | None,
    ) -> None:
        """Advance `state` over the sequence `x`.

        Fills the sequences `outputs`, of which only the last is required, and the (N, saved, U)
        arrays `saved`.
        """

    def stepper(self, x: Array, state: State) -> Callable[[], object]:
        """A function that advances `state` by one step, on whatever `x` (B, I) then holds."""

    def backward(
        self,
        dy: Array,
        counts: Counts,
        d_state: State,
        saved: Sequence[Array],
        allocate: Allocate,
    ) -> list[Array]:
        """Take `d_state` back to the start, and return the gradients of the gates.

        Each is (1, N, G * U), or (2, N, G * U) if the stage's two products have their own.
        `allocate` gives memory that lasts until the backward pass ends.
        """

    def input_gradient(self, stage: int, d_gates: Array) -> Array:
        """`d_gates @ weight_ih`, for an (N, G * U) result of `backward`."""

    def weight_gradients(
        self, d_gates: Array, inputs: Sequence[Array], allocate: Allocate
    ) -> list[Array]:
        """`d_gates.sum(0)`, then `d_gates.T @ each` of the inputs."""


class Steps(Protocol):
    """What a backend provides for the loop of `stepwise`."""

    @property
    def piece_items(self) -> int:
        """How many to convert at a time in inference, so that memory does not grow with T."""

    def chunk_rows(self, columns: int, /) -> int:
        """How many rows of x go into one input product of this width."""

    def bind_gemm(
        self, a: Array, b: Array, alpha: float, beta: float, out: Array, /
    ) -> Callable[[], object]:
        """`Backend.gemm`, to run many times."""

    def bind_forward(
        self,
        weights: StageWeights,
        memory: Array,
        out: Array,
        saved: Array | None,
        products: Array,
        sequence: Array | None,
        /,
    ) -> Callable[[int, int, int, int], object]:
        """A stage's equations, from `products` to both `out` (B, U) and `sequence`.

        They take a step's number, its first packed row, how many rows it has, and the row of
        `products` where the input's product begins. The recurrent product comes first there.
        """

    def bind_backward(
        self,
        weights: StageWeights,
        d_memory: Array,
        dy: Array | None,
        saved: Array,
        d_out: Array,
        d_gates: Array,
        /,
    ) -> Callable[[int, int, int], object]:
        """Their gradient, which takes the first three of those numbers."""

    def replay(self, run: Callable[..., None], /, *arguments: Any) -> None:
        """`run(steps, *arguments)`, or a recording of an earlier run on the same memory.

        `run` only calls what it binds from `steps`. The arguments are arrays, tuples and lists,
        and values that can be hashed.
        """

    def dropout_mask(
        self, rng: np.random.Generator, dropout: float, scale: float, x: Array, /
    ) -> Array:
        """An array like `x`, each element 0 with the chance `dropout` and otherwise `scale`."""


def units_of(weights: StageWeights) -> int:
    return weights.constants.shape[1]


def extent(sequence: Array, counts: Counts) -> tuple[int, int]:
    """T and N."""
    if counts is None:
        return len(sequence), len(sequence) * sequence.shape[1]
    return len(counts), int(counts.sum())
