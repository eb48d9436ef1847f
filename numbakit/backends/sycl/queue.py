"""A SYCL queue, as a `Backend`. dpnp orders the work on it."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NoReturn

import dpctl
import dpnp
import numpy as np

from numbakit.backends.device import DeviceBackend
from numbakit.backends.device_array import DeviceArray
from numbakit.backends.sycl import taking
from numbakit.backends.sycl.usm import along, view, with_width
from numbakit.core.host import Kernel, device_kind
from numbakit.core.scalars import Shape
from numbakit.indexmath import REDUCTIONS
from numbakit.plans.axes import count_elements
from numbakit.plans.lookups import LookupPlan
from numbakit.plans.strided import CopyPlan, SumPlan

_MOST_SINGLE_TERMS = 256  # the error of dpnp's float32 sums grows with their length
_MOST_PENDING = 16  # dpnp makes each copy depend on all pending ones, at a quadratic cost


class SyclBackend(DeviceBackend):
    kind = "sycl"

    def __init__(self, queue: Any, usm_type: str) -> None:
        self._queue, self._place = queue, {"sycl_queue": queue, "usm_type": usm_type}
        self.device = f"SYCL device {queue.sycl_device.filter_string}"

    def _own(self, array: Any) -> DeviceArray:
        address = array.get_array()._pointer
        return DeviceArray(self, array, address, array.shape, array.dtype, array.strides)

    def wrap(self, value: Any, name: str, writes: bool) -> DeviceArray:
        array = value if isinstance(value, dpnp.ndarray) else dpnp.asarray(value)
        if array.sycl_queue != self._queue:
            raise TypeError(
                f"{name} is on another queue than this call, which runs on {self.device}"
            )
        if writes and not array.flags.writable:
            raise ValueError(f"{name} is read-only")
        return self._own(array)

    def result(self, array: DeviceArray) -> Any:
        return view(array)

    def upload(self, array: np.ndarray) -> DeviceArray:
        if array.dtype.kind not in "biufc":
            raise TypeError(f"a value of dtype {array.dtype} cannot go to {self.device}")
        return self._own(dpnp.asarray(array.astype(array.dtype.type, copy=False), **self._place))

    def to_host(self, array: DeviceArray) -> np.ndarray:
        return dpnp.asnumpy(view(array))

    def empty(self, shape: Shape, dtype: np.dtype) -> DeviceArray:
        return self._own(dpnp.empty(shape, dtype=dtype, **self._place))

    def zeros(self, shape: Shape, dtype: np.dtype) -> DeviceArray:
        return self._own(dpnp.zeros(shape, dtype=dtype, **self._place))

    aligned_empty, aligned_zeros = empty, zeros

    def combine(self, action: str, target: DeviceArray, source: DeviceArray) -> None:
        view(target)[...] = view(source)  # only the layers add or multiply

    def lookup_kernel(self, action: str, plan: LookupPlan, dtype: np.dtype) -> Kernel:
        if action in REDUCTIONS:
            self._refuse("scatter, scatter_add and gather_grad")
        if action == "check":
            return lambda arrays: taking.first_bad(plan, arrays[1])
        return lambda arrays: taking.copy_rows(plan, action == "copy", *arrays)

    def _refuse(self, what: str) -> NoReturn:
        raise NotImplementedError(f"{what} do not run on {self.device}")

    def _along_one_axis(self, *arguments: Any) -> NoReturn:
        self._refuse("lookups along several axes")

    def reduce_bags(self, *arguments: Any) -> NoReturn:
        self._refuse("gather_reduce and gather_reduce_grad")

    finish_bags = spread_bags = find_best = reduce_bags

    def strided_copy(self, plans: Sequence[CopyPlan]) -> Kernel:
        plans = [plan for plan in plans if count_elements(plan.axes) * plan.width]

        def copy(arrays: Sequence[DeviceArray]) -> None:
            for n, (outer, width, target, target_at, source, source_at) in enumerate(plans):
                if n and not n % _MOST_PENDING:
                    self._queue.wait()
                axes = with_width(outer, width, arrays[target].itemsize)
                values = along(arrays[source], axes, 2, source_at)
                along(arrays[target], axes, 1, target_at)[...] = values

        return copy

    def strided_sum(self, plan: SumPlan, dtype: np.dtype) -> Kernel:
        summed = tuple(range(not plan.first_is_summed, len(plan.sizes), 2))
        kept = plan.sizes[plan.first_is_summed :: 2]
        is_long = math.prod(plan.sizes[axis] for axis in summed) > _MOST_SINGLE_TERMS
        least = "f8" if is_long and self._queue.sycl_device.has_aspect_fp64 else "f4"
        wide = np.promote_types(dtype, least) if dtype.kind in "fc" else dtype

        def add(arrays: Sequence[DeviceArray]) -> None:
            result, source = arrays
            # dpnp's order of summing follows the strides.
            terms = dpnp.ascontiguousarray(along(source, plan.source_axes, 1))
            terms, target = terms.reshape(plan.sizes), along(result, plan.result_axes, 1)
            if wide == dtype and target.flags.c_contiguous:
                terms.sum(summed, wide, out=target.reshape(kept))
            else:
                target[...] = terms.sum(summed, wide).reshape(target.shape)

        return add

    def gemm(
        self, a: DeviceArray, b: DeviceArray, alpha: float, beta: float, out: DeviceArray
    ) -> None:
        result = view(out)
        if not (alpha and a.size and b.size):
            result[...] = beta * result if beta else 0
        elif alpha == 1 and not beta:
            dpnp.matmul(view(a), view(b), out=result)
        else:
            product = alpha * (view(a) @ view(b))
            result[...] = product + beta * result if beta else product

    def steps(self, *unused: Any) -> NoReturn:
        raise NotImplementedError(
            f"the LSTM, the GRU and the block ops do not run on {self.device}"
        )

    serving = steps


_backend = functools.lru_cache(maxsize=64)(SyclBackend)


def backend_for(values: Sequence[Any]) -> SyclBackend:
    """The first SYCL array among the values decides the queue and the kind of memory."""
    first = dpnp.asarray(next(value for value in values if device_kind(value) == "sycl"))
    return _backend(first.sycl_queue, first.usm_type)


def backend_on(number: int | None) -> SyclBackend:
    try:
        queue = dpnp.get_normalized_queue_device(device=None if number is None else str(number))
    except dpctl.SyclDeviceCreationError as error:
        raise RuntimeError(f"there is no such SYCL device: {error}") from None
    return _backend(queue, "device")
