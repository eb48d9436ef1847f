"""The part of a backend that is the same for every device."""

import math
from abc import abstractmethod
from typing import Any

import numpy as np

from numbakit.backends.copying import apart_from, as_broadcast, copy_into
from numbakit.backends.device_array import DeviceArray
from numbakit.backends.interface import Backend
from numbakit.core import host
from numbakit.core.dtypes import int64, needs_numpy
from numbakit.core.host import Array, Kernel, device_kind
from numbakit.core.marks import planner
from numbakit.indexmath import ALL_GOOD, CLIP, FILL, NOWHERE, REDUCTIONS
from numbakit.plans import lookups
from numbakit.plans.lookups import LookupPlan, Pairing, Strides, along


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
        """It takes the table, the indices and the rows.

        To "check"; to "copy", or "pick" and leave missing rows; to "put" at distinct indices; or
        to fold, by one of `REDUCTIONS`.
        """

    def _status(
        self,
        action: str,
        pairs: Pairing,
        table: Array,
        indices: Array,
        rows: Array,
        number: int = 0,
    ) -> int:
        strides = table.strides, rows.strides, indices.strides
        return _lookup_kernel(self, action, pairs, strides, table.dtype, number)(
            (table, indices, rows)
        )

    def _look_up(
        self, action: str, pairs: Pairing, table: Array, indices: list[Array], rows: Array
    ) -> None:
        if len(indices) > 1:
            pairs, table, indices = self._along_one_axis(pairs, table, indices)
        if (status := self._status(action, pairs, table, indices[0], rows)) != ALL_GOOD:
            lookups.refuse_index(pairs, indices[0], status)

    def _along_one_axis(
        self, pairs: Pairing, table: Array, indices: list[Array]
    ) -> tuple[Pairing, Array, list[Array]]:
        """The same lookups in a view with one axis that runs through all the indexed ones."""
        self.check_indices(pairs, indices)
        first, last = pairs.axis, pairs.axis + len(indices)
        step, start, size = math.gcd(*table.strides[first:last]) or 1, 0, 1
        flat = self.aligned_zeros(pairs.index_shape, int64())
        for length, stride, own in zip(
            pairs.sizes, table.strides[first:last], indices, strict=True
        ):
            offsets = np.arange(length) * (stride // step)
            lowest = int(offsets.min(initial=0))
            start, size = start + lowest * step, size + int(offsets.max(initial=0)) - lowest
            found = self.aligned_empty(pairs.index_shape, int64())
            found[...] = NOWHERE // len(indices)
            alone = lookups.plan_pairing((length,), own.shape, along(0), 0, pairs.mode)
            self.copy_rows(alone, self.from_host(offsets - lowest), [own], found, False)
            flat += found
        shape = *table.shape[:first], size * all(pairs.sizes), *table.shape[last:]
        view = table.at(start, shape, (*table.strides[:first], step, *table.strides[last:]))
        return (
            lookups.plan_pairing(shape, flat.shape, along(first), pairs.batch, FILL),
            view,
            [flat],
        )

    def check_indices(self, pairs: Pairing, indices: list[Array]) -> None:
        found = []
        for number, own in enumerate(indices if pairs.may_refuse else ()):
            if (position := self._status("check", pairs, own, own, own, number)) != ALL_GOOD:
                found.append(position * len(indices) + number)
        if found:
            lookups.refuse_index(pairs, indices[min(found) % len(indices)], min(found))

    def copy_rows(
        self, pairs: Pairing, table: Array, indices: list[Array], rows: Array, clears: bool
    ) -> None:
        self._look_up("copy" if clears else "pick", pairs, table, indices, rows)

    def fold_rows(
        self,
        pairs: Pairing,
        table: Array,
        indices: list[Array],
        rows: Array,
        fold: int,
        replaces: bool,
    ) -> None:
        folded = self.zeros(table.shape, table.dtype) if replaces else table
        self._look_up(REDUCTIONS[fold], pairs, folded, indices, rows)
        if replaces:
            table[...] = folded

    def take(self, table: DeviceArray, indices: np.ndarray, axis: int) -> DeviceArray:
        """`table.take(indices, axis)`, for indices that are known to be good."""
        pairs = lookups.plan_pairing(table.shape, indices.shape, along(axis), 0, CLIP)
        rows = self.aligned_empty(pairs.rows_shape, table.dtype)
        self.copy_rows(pairs, table, [self.from_host(indices)], rows, True)
        return rows

    def put(self, table: DeviceArray, indices: np.ndarray, axis: int, value: Any) -> None:
        """The reverse of `take`. `value` is a number, or an array of the table's dtype."""
        pairs = lookups.plan_pairing(table.shape, indices.shape, along(axis), 0, CLIP)
        rows = as_broadcast(self._as_value(value, table.dtype), "value", pairs.rows_shape)
        self._look_up("put", pairs, table, [self.from_host(indices)], rows)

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
    backend: DeviceBackend,
    action: str,
    pairs: Pairing,
    strides: Strides,
    dtype: np.dtype,
    coordinate: int,
) -> Kernel:
    if action == "check":
        plan = lookups.plan_check(pairs, strides[2], coordinate)
    else:
        plan = lookups.plan_lookups(pairs, strides, dtype.itemsize, coordinate)
    return backend.lookup_kernel(action, plan, dtype)
