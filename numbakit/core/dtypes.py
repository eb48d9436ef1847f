"""Which dtypes the kernels move, cast and add."""

import functools

import numpy as np

from numbakit.core.marks import python_only, remembered
from numbakit.indexmath import MAX, MEAN, MIN, REDUCTIONS, SET, SUM

_INT64, _FLOAT64 = np.dtype(np.int64), np.dtype(np.float64)


@python_only
def needs_numpy(dtype: np.dtype) -> bool:
    """Objects and variable-width strings are more than their bytes, so only NumPy copies them."""
    return dtype.hasobject or not dtype.itemsize


@python_only
def check_summable(dtype: np.dtype, name: str) -> None:
    if dtype.kind not in "iufc" and dtype.name != "bfloat16":
        raise TypeError(f"{name} must hold integers, floats or complex numbers, not {dtype}")


@python_only
def check_foldable(dtype: np.dtype, name: str, fold: int) -> None:
    if fold != SET and not can_fold(dtype, fold):
        if fold == SUM:
            check_summable(dtype, name)
        wanted = "floats or complex numbers" if fold == MEAN else "real numbers or booleans"
        raise TypeError(
            f"for reduce = {REDUCTIONS[fold]!r}, {name} must hold {wanted}, not {dtype}"
        )


def can_fold(dtype: np.dtype, fold: int) -> bool:
    kinds = "iufc" if fold == SUM else "fc" if fold == MEAN else "biuf"
    return fold == SET or dtype.kind in kinds or dtype.name == "bfloat16"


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


def lane_dtype(dtype: np.dtype, fold: int) -> np.dtype:
    """What a kernel takes the items for, when it folds them."""
    if fold == SET or dtype.kind == "b":
        return np.dtype(np.uint8)
    return dtype if fold in (MAX, MIN) else addend_dtype(dtype)


def neutral(dtype: np.dtype, fold: int) -> np.ndarray:
    """The lane that changes no bit of what it is folded into."""
    lane = lane_dtype(dtype, fold)
    if fold not in (MAX, MIN):
        return -np.zeros(1, lane)
    limits = (np.iinfo(lane).min, np.iinfo(lane).max) if lane.kind in "iu" else (-np.inf, np.inf)
    return np.array([limits[fold == MIN]], lane)


@remembered
def neutral_word(dtype: np.dtype, fold: int) -> int:
    return int(neutral(dtype, fold).repeat(8).view(np.int64)[0])


@functools.cache
def computing_dtype(dtype: np.dtype) -> np.dtype:
    """The dtype in which kernels add: in the machine's byte order, and no float under 32 bits."""
    is_short_float = dtype.itemsize == 2 and dtype.kind not in "iu"
    return np.dtype(np.float32) if is_short_float else dtype.newbyteorder("=")


@python_only
def is_widened(dtype: np.dtype) -> bool:
    return dtype != computing_dtype(dtype)


def int64() -> np.dtype:
    """A function, so that compiled code can have a stand-in."""
    return _INT64


def float64() -> np.dtype:
    return _FLOAT64


@python_only
def is_swapped(dtype: np.dtype) -> bool:
    return not dtype.isnative


@python_only
def is_long_double(dtype: np.dtype) -> bool:
    return dtype.type in (np.longdouble, np.clongdouble)
