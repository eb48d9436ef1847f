"""The part of a backend that is the same for every device."""

from abc import abstractmethod
from typing import Any

import numpy as np

from numbakit.backends.copying import apart_from, as_broadcast, copy_into
from numbakit.backends.device_array import DeviceArray
from numbakit.backends.interface import Backend
from numbakit.core import host
from numbakit.core.dtypes import needs_numpy
from numbakit.core.host import Array, Kernel, device_kind
from numbakit.core.marks import planner
from numbakit.indexmath import CLIP
from numbakit.plans import lookups
from numbakit.plans.lookups import LookupPlan, Pairing, Strides


class DeviceBackend(Backend):
    """A subclass adds the memory and the kernels of a `Backend`."""

    kind: str  # the name of its package
    array_type, is_asynchronous = DeviceArray, True

    @abstractmethod
    def wrap(self, value: Any, name: str, writes: bool) -> DeviceArray:
        """A user's array of this kind, which must be on this device."""

    @abstractmethod
    def upload(self, array: np.ndarray) -> DeviceArray:
        """A copy of a C-contiguous array that nobody else holds."""

    @abstractmethod
    def combine(self, action: str, target: DeviceArray, source: DeviceArray) -> None:
        """For `assign`: numbers of any two dtypes, in arrays of one shape."""

    @abstractmethod
    def lookup_kernel(self, action: str, plan: LookupPlan, dtype: np.dtype) -> Kernel:
        """To "check", "copy", "add" or "put". It takes the table, the indices and the rows."""

    def _look_up(
        self, action: str, pairs: Pairing, table: Array, indices: Array, rows: Array
    ) -> None:
        strides = table.strides, rows.strides, indices.strides
        kernel = _lookup_kernel(self, action, pairs, strides, table.dtype)
        lookups.run_lookup(kernel, pairs, table, indices, rows)

    def check_indices(self, pairs: Pairing, indices: Array) -> None:
        if pairs.may_refuse:
            self._look_up("check", pairs, indices, indices, indices)

    def copy_rows(self, pairs: Pairing, table: Array, indices: Array, rows: Array) -> None:
        self._look_up("copy", pairs, table, indices, rows)

    def add_rows(
        self, pairs: Pairing, table: Array, indices: Array, rows: Array, replaces: bool
    ) -> None:
        sums = self.zeros(table.shape, table.dtype) if replaces else table
        self._look_up("add", pairs, sums, indices, rows)
        if replaces:
            table[...] = sums

    def take(self, table: DeviceArray, indices: np.ndarray, axis: int) -> DeviceArray:
        """`table.take(indices, axis)`, for indices that are known to be good."""
        pairs = lookups.plan_pairing(table.shape, indices.shape, axis, 0, CLIP)
        rows = self.aligned_empty(pairs.rows_shape, table.dtype)
        self.copy_rows(pairs, table, self.from_host(indices), rows)
        return rows

    def put(self, table: DeviceArray, indices: np.ndarray, axis: int, value: Any) -> None:
        """The reverse of `take`. `value` is a number, or an array of the table's dtype."""
        pairs = lookups.plan_pairing(table.shape, indices.shape, axis, 0, CLIP)
        rows = as_broadcast(self._as_value(value, table.dtype), "value", pairs.rows_shape)
        self._look_up("put", pairs, table, self.from_host(indices), rows)

    def _as_value(self, value: Any, dtype: np.dtype) -> DeviceArray:
        return value if type(value) is DeviceArray else self.from_host(np.asarray(value, dtype))

    def as_array(self, value: Any, name: str, writes: bool = False) -> DeviceArray:
        if type(value) is DeviceArray:
            return value
        if (kind := device_kind(value)) == self.kind:
            return self.wrap(value, name, writes)
        if np.isscalar(value) and not writes:
            return self.from_host(host.as_array(value, name), name)
        place = f"a {kind.upper()} device" if kind else "the CPU"
        raise TypeError(f"{name} is on {place}, but this call runs on {self.device}")

    def as_writable(self, value: Any, name: str) -> DeviceArray:
        array = self.as_array(value, name, writes=True)
        is_plain = host.nests(array.shape, array.strides, array.itemsize)
        if not is_plain and host.overlaps_itself(array.outline()):
            host.refuse_self_overlap(array, name)
        return array

    def from_host(self, array: np.ndarray, name: str = "an array") -> DeviceArray:
        if needs_numpy(array.dtype):
            raise TypeError(f"{name} of dtype {array.dtype} cannot go to {self.device}")
        return self.upload(np.array(array, order="C"))

    def may_overlap(self, a: DeviceArray, b: DeviceArray) -> bool:
        (a_start, a_stop), (b_start, b_stop) = a.bounds(), b.bounds()
        return a_start < b_stop and b_start < a_stop and host.may_overlap(a.outline(), b.outline())

    def assign(self, target: DeviceArray, value: Any, action: str = "set") -> None:
        """`target[...] = value`, `+=` or `*=`, with NumPy's broadcasting and its unsafe casts."""
        value = self._as_value(value, target.dtype)
        if action == "set" and value.description() == target.description():
            return  # as after `array[key] += value`
        value = apart_from(self, target, value)
        if action == "set" and value.dtype == target.dtype:
            copy_into(self, target, value)
        elif target.size:
            self.combine(action, target, as_broadcast(value, "value", target.shape))


@planner
def _lookup_kernel(
    backend: DeviceBackend, action: str, pairs: Pairing, strides: Strides, dtype: np.dtype
) -> Kernel:
    if action == "check":
        return backend.lookup_kernel(action, lookups.plan_check(pairs, strides[2]), dtype)
    plan = lookups.plan_lookups(pairs, strides, dtype.itemsize)
    return backend.lookup_kernel(action, plan, dtype)
