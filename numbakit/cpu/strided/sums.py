"""Binding a `SumPlan` to the CPU's routines: which segments to add, and where the sums go."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from numbakit.cpu import threads
from numbakit.cpu.arrays import addend_dtype
from numbakit.cpu.strided import summing
from numbakit.cpu.strided.conversion import converter
from numbakit.cpu.strided.summing import LONGEST_ROW, SEGMENT, Segments
from numbakit.indexmath import Axes, ceil_div
from numbakit.ops.axes import Axis, all_offsets, axis_table, count_elements, merge_axes
from numbakit.ops.strided import SumKernel, SumPlan

# Few results are summed in several stretches, so that threads can share them and chains stay short.
_ENOUGH_TASKS, _STRETCH_ELEMENTS = 64, 1 << 15
_MANY_ROWS = 64


class _Cut(NamedTuple):
    """Segments of `length` positions on `axis`, and all of the axes inside it."""

    work: float
    axis: int
    length: int


def _cuts(sizes: list[int], is_summed: list[bool]) -> Iterator[_Cut]:
    """The choices, with rough nanoseconds. They depend on no CPU, so neither do the sums."""
    for axis, size in enumerate(sizes):
        inner = math.prod(sizes[axis + 1 :])
        longest = min(SEGMENT // inner, size)
        for length in {longest, *(n for n in (16, 32, 64, 128, 256, 512) if n < longest)} - {0}:
            outer = [*sizes[:axis], ceil_div(size, length)]
            items = math.prod(n for n, summed in zip(outer, is_summed, strict=False) if not summed)
            folds = any(is_summed[axis + 1 :]) or (is_summed[axis] and length > 1)
            work = items * (20 + length * inner * (0.5 if folds else 0.1))
            yield _Cut(work + math.prod(outer) * (2 + ceil_div(length * inner, 16)), axis, length)


def _segments(sizes: list[int], is_summed: list[bool]) -> tuple[Segments, float]:
    work, cut, length = min(_cuts(sizes, is_summed))
    # Strides: in the source, in the result, and in the source along the cut axis alone.
    axes: list[Axis] = []
    source = result = 1
    for size, summed in zip(reversed(sizes), reversed(is_summed), strict=True):
        axes.insert(0, (size, source, 0 if summed else result, 0))
        source, result = source * size, result * (1 if summed else size)
    size, source, result, _ = axes[cut]
    outer = [
        *axes[:cut],
        (ceil_div(size, length), source * length, result * length, source * length),
    ]
    inner = [(length, source, result, 0), *axes[cut + 1 :]]
    items, terms = (merge_axes([a for a in outer if bool(a[2]) == kept]) for kept in (True, False))
    firsts, folds = (
        all_offsets([a for a in inner if bool(a[2]) == kept], 1) for kept in (True, False)
    )
    segments = Segments(
        axis_table(items), len(items), count_elements(items),
        axis_table(terms), len(terms), count_elements(terms),
        length * source, size * source, firsts, len(firsts), folds, len(folds),
    )  # fmt: skip
    return segments, work


def _access(axes: list[Axis], dtype: np.dtype, reads: bool) -> tuple[int, Axes, int]:
    """An array's converter, which is 0 if it needs none, and its axes."""
    stored = addend_dtype(dtype)
    element = summing.element_for(stored)
    axes = merge_axes([*axes, (dtype.itemsize // stored.itemsize, stored.itemsize, 0, 0)])
    (size, stride, _, _), table = axes[0], axis_table(axes)
    if element == stored and len(axes) == 1 and (size == 1 or stride == stored.itemsize):
        return 0, table, 1
    return converter(element, stored.name, stored.isnative, reads).address, table, len(axes)


def strided_sum(plan: SumPlan, dtype: np.dtype) -> SumKernel:
    sizes = list(plan.sizes)
    is_summed = [(n % 2 == 0) == plan.first_is_summed for n in range(len(sizes))]
    if dtype.type in (np.longdouble, np.clongdouble):
        summed_axes = tuple(np.flatnonzero(is_summed))
        return lambda result, source: _deliver(result, source.reshape(sizes).sum(summed_axes))
    if dtype.kind == "c":
        sizes, is_summed = [*sizes, 2], [*is_summed, False]
    element = summing.element_for(addend_dtype(dtype))
    fetcher, *source_axes = _access(plan.source_axes, dtype, reads=True)
    deliverer, *result_axes = _access(plan.result_axes, dtype, reads=False)

    row_summer = row_length = 0
    if is_summed[-1] and sizes[-1] <= LONGEST_ROW and math.prod(sizes[:-1]) >= _MANY_ROWS:
        row_summer, row_length = summing.row_summer(element).address, sizes.pop()
        is_summed.pop()
    segments, work = _segments(sizes, is_summed)
    if row_summer:
        work += math.prod(sizes) * (1 + row_length / 16)
    job = segments, row_summer, row_length, math.prod(sizes), fetcher, deliverer
    run = threads.runner(
        summing.summer(element), threads.most_workers(work * (4 if fetcher else 1))
    )

    worthwhile = segments.terms * segments.length * (row_length or 1) // _STRETCH_ELEMENTS
    stretches = min(_ENOUGH_TASKS // segments.items, worthwhile)
    if stretches < 2:
        return lambda result, source: run((*job, source, *source_axes, result, *result_axes, 1, 0))

    results = math.prod(n for n, summed in zip(sizes, is_summed, strict=True) if not summed)
    wide = summing.wide_for(element)

    def in_stretches(result: np.ndarray, source: np.ndarray) -> None:
        sums = np.empty((stretches, results), wide)
        run((*job, source, *source_axes, sums, *result_axes, stretches, results))
        with np.errstate(all="ignore"):
            totals = np.add.reduce(sums, 0, wide, initial=None)
            _deliver(result, totals.view(np.complex128) if dtype.kind == "c" else totals)

    return in_stretches


def _deliver(result: np.ndarray, sums: np.ndarray) -> None:
    result[...] = np.reshape(sums, result.shape)
