"""Binding a `SumPlan` to the CPU's routines: which segments to add, and where the sums go."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

from numbakit.backends.cpu import threads
from numbakit.backends.cpu.grids import Grid, grid_of
from numbakit.backends.cpu.memory import aligned_bytes
from numbakit.backends.cpu.strided import summing
from numbakit.backends.cpu.strided.conversion import Converter, converter
from numbakit.backends.cpu.strided.segments import plan_order
from numbakit.compiler.frame import NULL
from numbakit.compiler.pointer import CACHE_LINE
from numbakit.core.dtypes import (
    addend_dtype,
    addend_size,
    computing_dtype,
    is_long_double,
    is_widened,
)
from numbakit.core.host import Array, Kernel
from numbakit.core.marks import procedure, remembered
from numbakit.plans.axes import Axis, merge_axes
from numbakit.plans.strided import SumPlan

_WIDEST = 8  # bytes of a sum
_SUMMER, _FINISHER = range(2)


class _Sum(NamedTuple):
    add: Kernel
    finish: Kernel
    stretch_bytes: int  # of the sums between the two, or 0 if `add` is all that it takes

    def __call__(self, arrays: Sequence[Array]) -> None:
        if self.stretch_bytes:
            sums = aligned_bytes(self.stretch_bytes)
            self.add((sums, arrays[1]))
            self.finish((arrays[0], sums))
        else:
            self.add(arrays)


@procedure
def strided_sum(plan: SumPlan, dtype: np.dtype) -> Any:
    if is_long_double(dtype):
        return _numpy_sum(plan)
    order = plan_order(plan, dtype.itemsize > addend_size(dtype))
    source, fetcher = _access(plan.source_axes, dtype, True)
    result, deliverer = _access(plan.result_axes, dtype, False)
    side = min(8 if order.row_length <= 8 else 16, CACHE_LINE // addend_size(dtype))
    job = summing.Job(
        segments=order.segments,
        row_summer=_row_summer(dtype, side) if order.row_length else NULL,
        row_length=order.row_length,
        row_count=order.row_count,
        source=source,
        fetcher=fetcher,
        result=result,
        deliverer=deliverer,
        results=order.results,
        stretches=order.stretches,
    )
    workers = threads.most_workers(order.work * (4 if fetcher else 1))
    add = threads.bind(_routine(dtype, _SUMMER), job, workers)
    if order.stretches == 1:
        return _Sum(add, add, 0)
    finish = threads.bind(_routine(dtype, _FINISHER), job)
    return _Sum(add, finish, order.stretches * order.results * _WIDEST)


@procedure
def _access(axes: list[Axis], dtype: np.dtype, reads: bool) -> tuple[Grid, Any]:
    """An array's axes, with each complex number as two reals, and its converter if it needs one."""
    size = addend_size(dtype)
    reals = merge_axes(axes + [(dtype.itemsize // size, size, 0, 0)])
    is_dense = len(reals) == 1 and (reals[0][0] == 1 or reals[0][1] == size)
    is_direct = is_dense and not is_widened(dtype)
    return grid_of(reals), NULL if is_direct else _converter(dtype, reads)


@remembered
def _routine(dtype: np.dtype, number: int) -> Any:
    return (summing.summer, summing.finisher)[number](computing_dtype(addend_dtype(dtype)))


@remembered
def _row_summer(dtype: np.dtype, side: int) -> Any:
    return summing.row_summer(computing_dtype(addend_dtype(dtype)), side)


@remembered
def _converter(dtype: np.dtype, reads: bool) -> Converter:
    stored = addend_dtype(dtype)
    return converter(computing_dtype(stored), stored.name, stored.isnative, reads)


def _numpy_sum(plan: SumPlan) -> Kernel:
    summed_axes = tuple(range(not plan.first_is_summed, len(plan.sizes), 2))

    def add(arrays: Sequence[np.ndarray]) -> None:
        result, source = _along(arrays[0], plan.result_axes), _along(arrays[1], plan.source_axes)
        result[...] = source.reshape(plan.sizes).sum(summed_axes).reshape(result.shape)

    return add


def _along(array: np.ndarray, axes: list[Axis]) -> np.ndarray:
    return as_strided(array, [axis[0] for axis in axes], [axis[1] for axis in axes])
