"""Which dtypes the kernels move, cast and add."""

import numpy as np

from numbakit.core.marks import python_only, remembered


@python_only
def needs_numpy(dtype: np.dtype) -> bool:
    """Objects and variable-width strings are more than their bytes, so only NumPy copies them."""
    return dtype.hasobject or not dtype.itemsize


@python_only
def check_summable(dtype: np.dtype, name: str) -> None:
    if dtype.kind not in "iufc" and dtype.name != "bfloat16":
        raise TypeError(f"{name} must hold integers, floats or complex numbers, not {dtype}")


def casts_surely(source: np.dtype, target: np.dtype) -> bool:
    """Whether NumPy may cast straight into a target, since no value can make it stop halfway."""
    return (
        source.kind in "biufc"
        and target.kind in "biufc"
        and np.can_cast(source, target, "same_kind")
    )


def addend_dtype(dtype: np.dtype) -> np.dtype:
    """Complex numbers add as pairs of reals, and signed integers as unsigned ones."""
    kind, size = {"c": ("f", 2), "i": ("u", 1)}.get(dtype.kind, ("", 1))
    return np.dtype(f"{dtype.byteorder}{kind}{dtype.itemsize // size}") if kind else dtype


@remembered
def addend_size(dtype: np.dtype) -> int:
    return addend_dtype(dtype).itemsize


def computing_dtype(dtype: np.dtype) -> np.dtype:
    """The dtype in which kernels add: in the machine's byte order, and no float under 32 bits."""
    is_short_float = dtype.itemsize == 2 and dtype.kind not in "iu"
    return np.dtype(np.float32) if is_short_float else dtype.newbyteorder("=")


@python_only
def is_swapped(dtype: np.dtype) -> bool:
    return not dtype.isnative


@python_only
def is_long_double(dtype: np.dtype) -> bool:
    return dtype.type in (np.longdouble, np.clongdouble)
