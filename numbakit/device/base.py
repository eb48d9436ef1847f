"""The part of a backend that is the same for every device."""

from abc import ABC, abstractmethod
from typing import Any, cast

import numpy as np

from numbakit.backend import Backend
from numbakit.cpu import arrays as host
from numbakit.device import device_kind
from numbakit.device.array import DeviceArray
from numbakit.ops import indexed
from numbakit.ops.arguments import as_broadcast
from numbakit.ops.copying import Shape, apart_from, copy_into, moves_as_bytes
from numbakit.ops.lookups import IndexedKernel, LookupPlan


class DeviceBackend(ABC):
    """A subclass adds the memory and the kernels of `backend.Backend`."""

    kind: str  # the name of its package
    device: str

    @abstractmethod
    def wrap(self, value: Any, name: str, writes: bool) -> DeviceArray:
        """A user's array of this kind, which must be on this device."""

    @abstractmethod
    def upload(self, array: np.ndarray) -> DeviceArray:
        """A copy of a C-contiguous array that nobody else holds."""

    @abstractmethod
    def to_host(self, array: DeviceArray) -> np.ndarray: ...

    @abstractmethod
    def aligned_empty(self, shape: Shape, dtype: np.dtype) -> DeviceArray: ...

    @abstractmethod
    def combine(self, action: str, target: DeviceArray, source: DeviceArray) -> None:
        """For `assign`: numbers of any two dtypes, in arrays of one shape."""

    def indexed_put(self, plan: LookupPlan, *dtypes: np.dtype) -> IndexedKernel:
        """The reverse of `indexed_copy`, which only the layers need."""
        raise NotImplementedError

    def take(self, table: DeviceArray, indices: np.ndarray, axis: int) -> DeviceArray:
        """`table.take(indices, axis)`, for indices that are known to be good."""
        pairs = indexed.pairing(table.shape, indices.shape, axis, 0, "clip")
        rows = self.aligned_empty(pairs.rows_shape, table.dtype)
        return indexed.copy_rows(cast(Backend, self), pairs, table, self.from_host(indices), rows)

    def put(self, table: DeviceArray, indices: np.ndarray, axis: int, value: Any) -> None:
        """The reverse of `take`. `value` is a number, or an array of the table's dtype."""
        pairs = indexed.pairing(table.shape, indices.shape, axis, 0, "clip")
        rows = as_broadcast(self._as_value(value, table.dtype), "value", pairs.rows_shape)
        where = self.from_host(indices)
        layouts = table.strides, where.strides, rows.strides, table.dtype, where.dtype
        indexed.prepared(self.indexed_put, pairs, *layouts)(table, where, rows)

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
            raise host.self_overlap_error(array, name)
        return array

    def from_host(self, array: np.ndarray, name: str = "an array") -> DeviceArray:
        if not moves_as_bytes(array.dtype):
            raise TypeError(f"{name} of dtype {array.dtype} cannot go to {self.device}")
        return self.upload(np.array(array, order="C"))

    def may_overlap(self, a: DeviceArray, b: DeviceArray) -> bool:
        (a_start, a_stop), (b_start, b_stop) = a.bounds(), b.bounds()
        return a_start < b_stop and b_start < a_stop and host.may_overlap(a.outline(), b.outline())

    def assign(self, target: DeviceArray, value: Any, action: str = "set") -> None:
        """`target[...] = value`, `+=` or `*=`, with NumPy's broadcasting and its unsafe casts."""
        backend, value = cast(Backend, self), self._as_value(value, target.dtype)
        if action == "set" and value.description() == target.description():
            return  # as after `array[key] += value`
        value = apart_from(backend, target, value)
        if action == "set" and value.dtype == target.dtype:
            copy_into(backend, target, value)
        elif target.size:
            self.combine(action, target, as_broadcast(value, "value", target.shape))
