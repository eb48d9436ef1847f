"""Strided sums in procedures, on the CPU's summer."""

from collections.abc import Callable
from typing import NamedTuple

import numba
import numpy as np

from numbakit.cpu.arrays import addend_dtype
from numbakit.cpu.jit import Address, routine
from numbakit.cpu.llvm.frame import call, frame_of
from numbakit.cpu.llvm.pointer import Items, pointer_to
from numbakit.cpu.llvm.views import Scratch, View, borrow
from numbakit.cpu.strided import summing
from numbakit.cpu.strided.conversion import Strided, converter
from numbakit.cpu.strided.segments import addend_axes, is_dense, plan_order
from numbakit.ops.axes import axis_table
from numbakit.ops.strided import SumPlan
from numbakit.overloads.procedures import procedure

_WIDEST = 8  # bytes of a sum


class Kernels(NamedTuple):
    summer: Address
    row_summer: Address
    fetcher: Address
    deliverer: Address
    totaller: Address
    addend_size: int


def kernels(dtype: np.dtype) -> Kernels:
    addend = addend_dtype(dtype)
    fetcher, deliverer = (converter(addend, addend.name, True, reads) for reads in (True, False))
    summers = summing.summer(addend), summing.row_summer(addend)
    return Kernels(*summers, fetcher, deliverer, totaller(addend), addend.itemsize)


@routine
def totaller(dtype: np.dtype) -> Callable[..., None]:
    """Add up the wide sums of the stretches, in their order. The totals take the first's place."""
    wide = numba.from_dtype(summing.wide_for(dtype))

    def total(totals: Items, stretches: int, results: int) -> None:
        sums = pointer_to(wide, totals)
        for n in range(results):
            value = sums[n]
            for stretch in range(1, stretches):
                value += sums[n + stretch * results]
            totals[n] = value

    return total


@procedure
def add_up(scratch: Scratch, kernels: Kernels, plan: SumPlan, result: View, source: View) -> None:
    size, unit = source.itemsize, kernels.addend_size
    order = plan_order(plan, size > unit)
    of, to = addend_axes(plan.source_axes, size, unit), addend_axes(plan.result_axes, size, unit)
    terms = Strided(source.data, axis_table(of), len(of))
    totals = Strided(result.data, axis_table(to), len(to))
    stride, sums = 0, result.data
    if order.stretches > 1:
        stride, sums = order.results, borrow(scratch, order.stretches * order.results * _WIDEST)
    job = summing.Job(
        order.segments,
        kernels.row_summer if order.row_length else 0, order.row_length, order.row_count,
        0 if is_dense(of, unit) else kernels.fetcher,
        0 if is_dense(to, unit) else kernels.deliverer,
        terms, Strided(sums, totals.axes, totals.rank), order.stretches, stride,
    )  # fmt: skip
    call(kernels.summer, frame_of(job), 0, 1)
    if stride:
        call(kernels.totaller, sums, order.stretches, order.results)
        call(kernels.deliverer, frame_of(totals), 0, order.results, sums)
