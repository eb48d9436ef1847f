"""What a backend provides, and which one a call's arrays belong to."""

import importlib
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from numbakit import cpu
from numbakit.device import HOST_TYPES, device_kind
from numbakit.ops.lookups import IndexedKernel, LookupPlan
from numbakit.ops.strided import CopyKernel, CopyPlan, SumKernel, SumPlan

if TYPE_CHECKING:
    from numbakit.rnn.engine import Steps

Array = Any  # a backend's own: a NumPy array, or a `DeviceArray`, which acts like one


class Backend(Protocol):
    """A device's memory and kernels. The operations check and plan; a backend only runs."""

    device: str  # as "cpu" or "cuda:0"

    def __hash__(self) -> int:
        """Plans are cached for each backend."""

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
        """The kernel that adds rows into the table, in an order that the indices alone decide.

        On the CPU the table may be a stack of `copies`, each for its own range of the lookups.
        """

    def strided_copy(self, copies: Sequence[CopyPlan], /) -> CopyKernel:
        """The kernel that runs all these plans, whose targets overlap nothing that they use."""

    def strided_sum(self, plan: SumPlan, dtype: np.dtype, /) -> SumKernel:
        """The kernel that sums, in an order that depends on the plan's sizes alone."""

    def gemm(self, a: Array, b: Array, alpha: float, beta: float, out: Array, /) -> None:
        """`out = alpha * a @ b + beta * out`. With `beta = 0`, `out` is not read."""

    def steps(self) -> "Steps":
        """The kernels of a recurrence."""

    def serving(self, *values: Any) -> AbstractContextManager["Backend"]:
        """For a call on something that lives here, such as a layer, with these arguments.

        Gives the backend that reads them and makes the results, in order with their own work.
        """


def backend_of(*arrays: Any) -> Backend:
    """The backend that holds a call's data. Its package is imported only now."""
    for array in arrays:
        if type(array) not in HOST_TYPES and (kind := device_kind(array)):
            if hasattr(array, "_numbakit_kind"):
                return array.backend
            return importlib.import_module(f"numbakit.{kind}").backend_for(arrays)
    return cpu


def backend_named(device: Any) -> Backend:
    kind, colon, number = str(device).partition(":")
    if kind == "cpu" and not colon:
        return cpu
    if kind not in ("cuda", "sycl") or (colon and not number.isdecimal()):
        raise ValueError(f"device = {device!r} is not 'cpu', 'cuda' or 'cuda:N'")
    return importlib.import_module(f"numbakit.{kind}").backend_on(int(number) if colon else None)


def on_host(value: Any, name: str) -> np.ndarray:
    """The argument `name`, copied if it is on a device."""
    backend = backend_of(value)
    return backend.to_host(backend.as_array(value, name))
