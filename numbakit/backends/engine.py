"""What runs one direction of one layer.

Shapes: T steps, B batch, I inputs, H hidden, P outputs, and for a stage G gates and U units.

A *sequence* is a (T, B, width) array with contiguous rows. If the rows differ in length it is
*packed* instead: they are sorted, longest first, step t has the first `counts[t]` of them, and the
N rows of all steps follow each other in an (N, width) array.
"""

from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from numbakit.cells.equations import Stage
from numbakit.core.host import Allocate, Array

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


class Run(NamedTuple):
    """A forward pass, which advances `state` over the sequence `x`."""

    x: Array
    counts: Counts
    state: State
    outputs: Sequence[Array | None]  # sequences to fill, of which only the last is required
    saved: Sequence[Array] = ()  # (N, saved, U) arrays to fill


class Retreat(NamedTuple):
    """A backward pass, which takes `d_state` back to the start."""

    dy: Array
    counts: Counts
    d_state: State
    saved: Sequence[Array]


class ForwardStage(NamedTuple):
    """A stage's equations take `products` to both `out` (B, U) and `sequence`."""

    weights: StageWeights
    memory: Array
    out: Array
    saved: Array | None
    products: Array  # the recurrent product, then the input's for a chunk of steps
    sequence: Array | None


class BackwardStage(NamedTuple):
    weights: StageWeights
    d_memory: Array
    dy: Array | None
    saved: Array
    d_out: Array
    d_gates: Array


class Engine(Protocol):
    """Arrays have the weights' dtype and are not empty. Lists have an entry for each stage."""

    def weights(self) -> Sequence[StageWeights]:
        """The weights, which the caller must not change."""

    def forward(self, run: Run) -> None: ...

    def stepper(self, x: Array, state: State) -> Callable[[], object]:
        """A function that advances `state` by one step, on whatever `x` (B, I) then holds."""

    def backward(self, run: Retreat, allocate: Allocate) -> list[Array]:
        """The gradients of the gates, in memory from `allocate`.

        Each is (1, N, G * U), or (2, N, G * U) if the stage's two products have their own.
        """

    def input_gradient(self, stage: int, d_gates: Array) -> Array:
        """`d_gates @ weight_ih`, for an (N, G * U) result of `backward`."""

    def weight_gradients(
        self, d_gates: Array, inputs: Sequence[Array], allocate: Allocate
    ) -> list[Array]:
        """`d_gates.sum(0)`, then `d_gates.T @ each` of the inputs."""


class Steps(Protocol):
    """What a backend provides for a recurrence."""

    packed_engine: Callable[[Sequence[StageWeights]], Engine] | None  # which beats a loop of GEMMs
    piece_items: int  # to convert at a time in inference, so that memory does not grow with T

    def allocator(self, spares: deque[np.ndarray], /) -> Allocate:
        """Its memory is for use only as long as it lives, and may then be left in `spares`."""

    def chunk_rows(self, columns: int, /) -> int:
        """How many rows of x go into one input product of this width."""

    def bind_gemm(
        self, a: Array, b: Array, alpha: float, beta: float, out: Array, /
    ) -> Callable[[], object]:
        """`Backend.gemm`, to run many times."""

    def bind_forward(self, stage: ForwardStage, /) -> Callable[[int, int, int, int], object]:
        """The function that applies the equations.

        It takes a step's number, its first packed row, how many rows it has, and the row of
        `products` where the input's product begins.
        """

    def bind_backward(self, stage: BackwardStage, /) -> Callable[[int, int, int], object]:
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
