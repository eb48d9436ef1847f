"""What a backend provides."""

from contextlib import AbstractContextManager
from typing import Any, Protocol

import numpy as np

from numbakit.backends.engine import Steps
from numbakit.core.host import Array, Kernel
from numbakit.plans.lookups import Bags, Pairing
from numbakit.plans.strided import CopyPlan, SumPlan


class Backend(Protocol):
    """A device's memory and kernels. The operations check and plan; a backend only runs."""

    device: str  # as "cpu" or "cuda:0"
    array_type: Any
    is_asynchronous: bool  # whether every use of its arrays must be within `serving`

    def as_array(self, value: Any, name: str, /) -> Array:
        """The argument `name`, for reading."""

    def as_writable(self, value: Any, name: str, /) -> Array:
        """The argument `name`, for writing in place."""

    def result(self, array: Array, /) -> Any:
        """`array` for the user, in the library of the call's arguments."""

    def from_host(self, array: np.ndarray, /) -> Array: ...

    def to_host(self, array: Array, /) -> np.ndarray: ...

    def empty(self, shape: tuple[int, ...], dtype: np.dtype, /) -> Array:
        """A new C-contiguous array, from the allocator of the call's library."""

    def zeros(self, shape: tuple[int, ...], dtype: np.dtype, /) -> Array: ...

    def aligned_empty(self, shape: tuple[int, ...], dtype: np.dtype, /) -> Array:
        """Working memory, placed where kernels are fastest."""

    def aligned_zeros(self, shape: tuple[int, ...], dtype: np.dtype, /) -> Array: ...

    def may_overlap(self, a: Array, b: Array, /) -> bool:
        """False only if the arrays share no memory."""

    def check_indices(self, pairs: Pairing, indices: list[Array], /) -> None:
        """Refuse a bad index, as the other lookups do only once they have begun to write."""

    def copy_rows(
        self, pairs: Pairing, table: Array, indices: list[Array], rows: Array, clears: bool, /
    ) -> None:
        """Fill `rows` from `table`. Those that are missing it `clears`, or leaves as they are."""

    def fold_rows(
        self,
        pairs: Pairing,
        table: Array,
        indices: list[Array],
        rows: Array,
        fold: int,
        replaces: bool,
        /,
    ) -> None:
        """Fold `rows` into `table`, in an order that the indices alone decide.

        If it `replaces` what the table holds, that is untouched until nothing more can fail.
        """

    def reduce_bags(
        self, pairs: Pairing, table: Array, indices: Array, rows: Array, bags: Bags, fold: int, /
    ) -> None:
        """Fold each bag into its row of a matrix of the computing dtype. An empty sum is 0."""

    def finish_bags(self, rows: Array, sizes: Array, fold: int, /) -> None:
        """Clear the rows of empty bags, and divide means. `sizes` may be bounds instead."""

    def spread_bags(
        self, pairs: Pairing, table: Array, indices: Array, rows: Array, bags: Bags, /
    ) -> None:
        """Add each bag's row to all those that it names in `table`, which is contiguous."""

    def find_best(
        self, pairs: Pairing, table: Array, indices: Array, best: Array, bags: Bags, fold: int, /
    ) -> None:
        """Replace `best`'s -1s with which item of a contiguous table each "max" or "min" is."""

    def strided_copy(self, copies: list[CopyPlan], /) -> Kernel:
        """For all these plans at once, whose targets overlap nothing that they use."""

    def strided_sum(self, plan: SumPlan, dtype: np.dtype, /) -> Kernel:
        """It takes the result and the source, and adds in an order that the sizes alone decide."""

    def gemm(self, a: Array, b: Array, alpha: float, beta: float, out: Array, /) -> None:
        """`out = alpha * a @ b + beta * out`. With `beta = 0`, `out` is not read."""

    def steps(self) -> Steps:
        """The kernels of a recurrence."""

    def serving(self, *values: Any) -> AbstractContextManager["Backend"]:
        """For a call on something that lives here, such as a layer, with these arguments.

        They may be tuples or dicts of arrays.
        Gives the backend that reads them and makes the results, in order with their own work.
        """
