"""What a backend provides, and which one a call's arrays belong to."""

from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np

from numbakit import cpu
from numbakit.ops.lookups import IndexedKernel, LookupPlan
from numbakit.ops.strided import CopyKernel, CopyPlan, SumKernel, SumPlan

Array = Any  # a backend's own array: it has NumPy's shape, strides, dtype and basic indexing


class Backend(Protocol):
    """A device's memory and kernels. The operations check and plan; a backend only runs."""

    def __hash__(self) -> int:
        """Plans are cached for each backend."""

    def as_array(self, value: Any, name: str, /) -> Array:
        """The argument `name`, for reading."""

    def as_writable(self, value: Any, name: str, /) -> Array:
        """The argument `name`, for writing in place."""

    def empty(self, shape: tuple[int, ...], dtype: np.dtype, /) -> Array:
        """A new C-contiguous array."""

    def aligned_empty(self, shape: tuple[int, ...], dtype: np.dtype, /) -> Array:
        """Working memory, placed where kernels are fastest."""

    def zeros(self, shape: tuple[int, ...], dtype: np.dtype, /) -> Array:
        """A new C-contiguous array of zeros."""

    def may_overlap(self, a: Array, b: Array, /) -> bool:
        """False only if the arrays share no memory."""

    def index_check(
        self, plan: LookupPlan, dtype: np.dtype, index_dtype: np.dtype, /
    ) -> IndexedKernel:
        """The kernel that only reads the indices."""

    def indexed_copy(
        self, plan: LookupPlan, dtype: np.dtype, index_dtype: np.dtype, /
    ) -> IndexedKernel:
        """The kernel that copies rows out of the table."""

    def indexed_add(
        self, plan: LookupPlan, dtype: np.dtype, index_dtype: np.dtype, copies: int, /
    ) -> IndexedKernel:
        """The kernel that adds rows into the table, each element's terms in the indices' order.

        If `copies` > 1, the table is a stack of that many, each for its own range of the lookups.
        """

    def strided_copy(self, copies: Sequence[CopyPlan], /) -> CopyKernel:
        """The kernel that runs all these plans, whose targets overlap nothing that they use."""

    def strided_sum(self, plan: SumPlan, dtype: np.dtype, /) -> SumKernel:
        """The kernel that sums, in an order that depends on the plan's sizes alone."""

    def gemm(self, a: Array, b: Array, alpha: float, beta: float, out: Array, /) -> None:
        """`out = alpha * a @ b + beta * out`. With `beta = 0`, `out` is not read."""


def backend_of(*arrays: Any) -> Backend:
    """The backend that holds a call's data."""
    for array in arrays:
        if (
            array is not None
            and type(array) is not np.ndarray
            and hasattr(array, "__cuda_array_interface__")
        ):
            kind = type(array).__name__
            raise TypeError(f"numbakit runs on the CPU only, and this {kind} is on a GPU")
    return cpu
