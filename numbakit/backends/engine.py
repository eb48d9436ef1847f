"""What runs a recurrence on given weights.

A *sequence* is a (T, B, width) array with contiguous rows. If the rows differ in length it is
*packed* instead: they are sorted, longest first, step t has the first `counts[t]` of them, and the
N rows of all steps follow each other in an (N, width) array.
"""

from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from numbakit.cells.graph import Node
from numbakit.cells.program import Kernel, Program, Stage
from numbakit.cells.recurrence import Recurrence
from numbakit.core.host import Allocate, Array

Counts = np.ndarray | None  # int64, on the host, none of them 0


class Scattered(NamedTuple):
    """In place of a packed sequence: rows of unequal lengths that stay in their (T, B, width)."""

    batch: np.ndarray
    starts: np.ndarray  # the bytes to each row's first step, longest row first


class Ring(NamedTuple):
    """In place of a sequence: step t has the rows `slots[(clock[0] + first + t) % len(slots)]`."""

    slots: np.ndarray
    clock: np.ndarray
    first: int


class Run(NamedTuple):
    sequences: Sequence[Any]  # those that the recurrence reads and writes, by its places
    state: Array  # (B, width), contiguous, which the run advances
    steps: int
    counts: Counts = None
    backwards: bool = False

    @property
    def total(self) -> int:
        """N."""
        return self.steps * len(self.state) if self.counts is None else sum(self.counts.tolist())


class Weights(Protocol):
    """The values of nodes that have no rows."""

    dtype: np.dtype
    weight_dtype: np.dtype  # that its matrices may fit

    def value_of(self, node: Node) -> Array: ...

    def scales_of(self, node: Node) -> Array | None:
        """For each column of a matrix, a number that leaves it bytes within [-127, 127]."""

    def vectors_of(self, program: Program) -> Array:
        """The one row of its place VECTORS."""


class Engine(Protocol):
    """Arrays have the weights' dtype, and no run is empty."""

    takes_scattered: bool

    def run(self, recurrence: Recurrence, run: Run) -> None: ...

    def stepper(self, recurrence: Recurrence, run: Run) -> Callable[[], object]:
        """A function that makes this short run, on whatever its arrays then hold."""

    def rings(self, recurrence: Recurrence, run: Run) -> Any:
        """For a stream of such runs: the `Rings` of its delay lines, or None."""

    def sums(self, terms: Array, operands: Sequence[Array], allocate: Allocate) -> list[Array]:
        """`terms.sum(0)`, then `terms.T @ each` of the operands. Its rows have a line to spare."""


class Steps(Protocol):
    """What a backend provides for a recurrence."""

    packed_engine: Callable[[Weights], Engine] | None  # which beats a loop of GEMMs
    interleaves: bool  # whether it wants programs in that `Form`, with all units as one vector
    piece_items: int  # to convert at a time in inference, so that memory does not grow with T

    def allocator(self, spares: deque[np.ndarray], /) -> Allocate:
        """Its memory is for use only as long as it lives, and may then be left in `spares`."""

    def sparse_zeros(self, shape: tuple[int, ...], dtype: np.dtype, written_rows: int, /) -> Array:
        """Zeros, of which only so many rows will be written."""

    def padded_row(self, width: int, dtype: np.dtype, /) -> int:
        """The best stride for such rows."""

    def chunk_rows(self, width: int, /) -> int:
        """How many rows make a chunk, if each takes this much working memory."""

    def bind_gemm(
        self, a: Array, b: Array, alpha: float, beta: float, out: Array, /
    ) -> Callable[[], object]:
        """`Backend.gemm`, to run many times."""

    def bind_kernel(
        self, program: Program, kernel: Kernel, places: Sequence[Array], rows: int, /
    ) -> Callable[[int, int], object]:
        """A function that runs it on the first `rows` rows, from one step up to another.

        A place is (steps, rows, width), or has no such axis where all steps or all rows share it.
        """

    def bind_loop(
        self, stages: Sequence[Stage], matrices: list[Array], places: list[Array], steps: int, /
    ) -> Callable[[], object] | None:
        """A loop over time as one kernel, or None where a GEMM for each step does as well."""

    def dropout_mask(
        self, rng: np.random.Generator, dropout: float, scale: float, x: Array, /
    ) -> Array:
        """An array like `x`, each element 0 with the chance `dropout` and otherwise `scale`."""
