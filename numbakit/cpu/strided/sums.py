"""Binding a `SumPlan` to the CPU's routines: which segments to add, and where the sums go."""

import numpy as np

from numbakit.cpu import threads
from numbakit.cpu.arrays import addend_dtype
from numbakit.cpu.strided import summing
from numbakit.cpu.strided.conversion import converter
from numbakit.cpu.strided.segments import addend_axes, is_dense, plan_order
from numbakit.indexmath import Axes
from numbakit.ops.axes import Axis, axis_table
from numbakit.ops.strided import SumKernel, SumPlan


def _access(axes: list[Axis], dtype: np.dtype, reads: bool) -> tuple[int, Axes, int]:
    """An array's converter, which is 0 if it needs none, and its axes."""
    stored = addend_dtype(dtype)
    element, axes = summing.element_for(stored), addend_axes(axes, dtype.itemsize, stored.itemsize)
    table = axis_table(axes)
    if element == stored and is_dense(axes, stored.itemsize):
        return 0, table, 1
    return converter(element, stored.name, stored.isnative, reads).address, table, len(axes)


def strided_sum(plan: SumPlan, dtype: np.dtype) -> SumKernel:
    if dtype.type in (np.longdouble, np.clongdouble):
        summed_axes = tuple(range(not plan.first_is_summed, len(plan.sizes), 2))
        return lambda result, source: _deliver(result, source.reshape(plan.sizes).sum(summed_axes))
    element = summing.element_for(addend_dtype(dtype))
    fetcher, *source_axes = _access(plan.source_axes, dtype, reads=True)
    deliverer, *result_axes = _access(plan.result_axes, dtype, reads=False)
    segments, row_length, row_count, stretches, results, work = plan_order(plan, dtype.kind == "c")
    row_summer = summing.row_summer(element).address if row_length else 0
    job = segments, row_summer, row_length, row_count, fetcher, deliverer
    run = threads.runner(
        summing.summer(element), threads.most_workers(work * (4 if fetcher else 1))
    )
    if stretches == 1:
        return lambda result, source: run((*job, source, *source_axes, result, *result_axes, 1, 0))

    wide = summing.wide_for(element)

    def in_stretches(result: np.ndarray, source: np.ndarray) -> None:
        sums = np.empty((stretches, results), wide)
        run((*job, source, *source_axes, sums, *result_axes, stretches, results))
        with np.errstate(all="ignore"):
            # One after another, as compiled code adds them. `reduce` takes a lone column pairwise.
            if results == 1:
                totals = np.add.accumulate(sums, 0, wide)[-1]
            else:
                totals = np.add.reduce(sums, 0, wide, initial=None)
            _deliver(result, totals.view(np.complex128) if dtype.kind == "c" else totals)

    return in_stretches


def _deliver(result: np.ndarray, sums: np.ndarray) -> None:
    result[...] = np.reshape(sums, result.shape)
