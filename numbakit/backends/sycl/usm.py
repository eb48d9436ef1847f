"""dpnp's views of a `DeviceArray`'s memory."""

from typing import Any

import dpnp

from numbakit.backends.device_array import DeviceArray
from numbakit.plans.axes import Axis


def view(array: DeviceArray) -> Any:
    if array.is_whole:
        return array.owner
    if not array.size:  # its address may lie outside the memory
        return dpnp.empty_like(array.owner, shape=array.shape)
    start = (array.address - array.owner.get_array()._pointer) // array.itemsize
    place = {"strides": array.strides, "sycl_queue": array.owner.sycl_queue}
    return dpnp.ndarray(array.shape, array.dtype, array.owner, start, **place)


def along(array: DeviceArray, axes: list[Axis], which: int, offset: int = 0) -> Any:
    """The view with these axes' sizes, and their first, second or third strides."""
    shape, strides = tuple(axis[0] for axis in axes), tuple(axis[which] for axis in axes)
    if not offset and shape == array.shape and strides == array.strides:
        return view(array)
    return view(array.at(offset, shape, strides))


def with_width(axes: list[Axis], width: int, itemsize: int) -> list[Axis]:
    """The axes, and then one over the items in `width` bytes. Any of size 1 would slow dpnp."""
    return [axis for axis in (*axes, (width // itemsize, itemsize, itemsize, 0)) if axis[0] != 1]
