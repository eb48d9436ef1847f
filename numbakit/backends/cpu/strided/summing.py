"""The kernel of a strided sum.

It counts in elements of the source, along the plan's axes. A *segment* is a short range of those.
For each *item*, the kernel adds several segments (its *terms*) lane by lane, then *folds* the lanes
that belong to one result. If the innermost axis is summed and short, its sums take the place of the
elements.

Floats are added in float64, after a few additions in their own dtype: the error does not grow with
the number of terms.
"""

from collections.abc import Callable
from typing import NamedTuple

import numba
import numpy as np

from numbakit.backends.cpu import threads
from numbakit.backends.cpu.grids import Grid, point_at, steps_of
from numbakit.backends.cpu.strided.conversion import Converter
from numbakit.compiler.frame import Kept
from numbakit.compiler.jit import routine
from numbakit.compiler.pointer import (
    CACHE_LINE,
    Bytes,
    Ints,
    Items,
    copy_items,
    keep_rolled,
    pointer_to,
    stack,
    zero_items,
)
from numbakit.compiler.vector import (
    Vector,
    add_each,
    convert,
    load,
    load_each,
    store,
    store_each,
    sum_each,
)
from numbakit.indexmath import ALL_GOOD, share

SEGMENT = 1024
GROUP = 8  # terms that are added before they are widened
LONGEST_ROW = 512


class Segments(NamedTuple):
    """Axes have strides in the source, in the result, and in the source along the cut axis."""

    items: Grid
    terms: Grid
    length: int
    cut_length: int  # a segment is shorter where it would pass this
    firsts: Ints  # where each result's first lane lies
    results: int
    folds: Ints  # from there to each of its lanes
    fold_count: int


RowSummer = Callable[["Call", int, int, Items], None]


class Job(NamedTuple):
    segments: Segments
    row_summer: RowSummer  # given if rows are summed first
    row_length: int
    row_count: int
    source: Grid
    fetcher: Converter  # given unless the source can be read where it lies
    result: Grid
    deliverer: Converter  # given unless the result can be written where it lies
    results: int
    stretches: int  # ranges of the terms; if there are several, each has wide sums of its own


class Call(NamedTuple):
    job: Kept[Job]
    result: Bytes
    source: Bytes


def wide_for(element: np.dtype) -> np.dtype:
    """The dtype in which the kernel adds."""
    return np.dtype(np.float64) if element.kind == "f" else element


@routine
def row_summer(dtype: np.dtype, side: int) -> RowSummer:
    """A segment of the sums of rows, a vector of `side` at a time."""
    element = numba.from_dtype(dtype)
    square, room = Vector(element, side).times(side), side * LONGEST_ROW

    def sum_rows(call: Call, position: int, count: int, segment: Items) -> None:
        job, length, fetched, row = call.job, call.job.row_length, stack(element, room), 0
        while row < count:
            rows = pointer_to(element, call.source) + (position + row) * length
            if job.fetcher or position + row + side > job.row_count:
                valid = (side if row + side < count else count - row) * length
                zero_items(fetched + valid, side * length - valid)
                if job.fetcher:
                    job.fetcher(job.source, call.source, (position + row) * length, valid, fetched)
                else:
                    copy_items(fetched, rows, valid)
                rows = fetched
            totals, at = load_each(square, rows, length, length), side
            while at < length:
                keep_rolled()
                totals = add_each(totals, load_each(square, rows + at, length, length - at))
                at = at + side
            store(segment + row, sum_each(totals))
            row += side

    return sum_rows


@routine
def summer(dtype: np.dtype) -> threads.KernelRoutine:
    element, wide = numba.from_dtype(dtype), numba.from_dtype(wide_for(dtype))
    width = CACHE_LINE // dtype.itemsize
    narrow, vector = Vector(element, width), Vector(wide, width)
    one, room = narrow.times(1), SEGMENT + width
    group_room, fold = GROUP * room, folder(wide_for(dtype))

    def add(call: Call, part: int, parts: int) -> int:
        job, plan = call.job, call.job.segments
        lanes = stack(wide, room)
        folded = stack(wide, room)
        fetched = stack(element, group_room)
        source_step, _, cut_step = steps_of(plan.terms)
        task, last_task = share(plan.items.points * job.stretches, 1, part, parts)
        while task < last_task:
            item, stretch, term, last_term = task, 0, 0, plan.terms.points
            if job.stretches > 1:
                item, stretch = task % plan.items.points, task // plan.items.points
                term, last_term = share(plan.terms.points, 1, stretch, job.stretches)
            _, item_at, result_at, item_cut = point_at(plan.items, item)
            filled = run = term_at = term_cut = 0
            while term < last_term:
                if run == 0:
                    run, term_at, _, term_cut = point_at(plan.terms, term)
                    run = run if run < last_term - term else last_term - term
                count, group = plan.cut_length - item_cut - term_cut, run if run < GROUP else GROUP
                if count - (group - 1) * cut_step < plan.length and group > 1 and cut_step:
                    group -= 1  # the last term is shorter
                count = count if count < plan.length else plan.length
                first = pointer_to(element, call.source) + (item_at + term_at)
                step = source_step
                n = 0
                if job.row_summer or job.fetcher:
                    while n < group:
                        position, segment = item_at + term_at + n * step, fetched + n * room
                        if job.row_summer:
                            job.row_summer(call, position, count, segment)
                        else:
                            job.fetcher(job.source, call.source, position, count, segment)
                        n += 1
                    first, step, n = fetched, room, 0
                while n < count:
                    total, k = load_each(one, first + n, 0, count - n)[0], 1
                    while k < group:
                        keep_rolled()
                        total = total + load_each(one, first + (n + k * step), 0, count - n)[0]
                        k += 1
                    value = convert(vector, total)
                    store(lanes + n, value + load(vector, lanes + n) if n < filled else value)
                    n += width
                filled = n if n > filled else filled
                term_at, term_cut = term_at + group * source_step, term_cut + group * cut_step
                term, run = term + group, run - group
            while filled < plan.length:
                lanes[filled], filled = 0, filled + 1

            results, sums, n = plan.results, lanes, 0
            if plan.cut_length - item_cut < plan.length:
                results = results * (plan.cut_length - item_cut) // plan.length
            if plan.fold_count > 1:
                fold(plan, results, lanes, folded)
                sums = folded
            if job.stretches > 1:
                at = result_at + stretch * job.results
                copy_items(pointer_to(wide, call.result) + at, sums, results)
            else:
                out = fetched if job.deliverer else pointer_to(element, call.result) + result_at
                while n < results:
                    store_each(out + n, 0, (convert(narrow, load(vector, sums + n)),), results - n)
                    n += width
                if job.deliverer:
                    job.deliverer(job.result, call.result, result_at, results, fetched)
            task += 1
        return ALL_GOOD

    return add


@routine
def folder(dtype: np.dtype) -> Callable[..., None]:
    def fold(plan: Segments, results: int, lanes: Items, sums: Items) -> None:
        n, last = 0, results - 1
        while n < results:  # four at once, so that their chains of additions overlap
            a, b = lanes + plan.firsts[n], lanes + plan.firsts[n + 1 if n + 1 < last else last]
            c = lanes + plan.firsts[n + 2 if n + 2 < last else last]
            d = lanes + plan.firsts[n + 3 if n + 3 < last else last]
            p, q, r, s, k = a[0], b[0], c[0], d[0], 1
            while k < plan.fold_count:
                at = plan.folds[k]
                p, q, r, s, k = p + a[at], q + b[at], r + c[at], s + d[at], k + 1
            sums[n], sums[n + 1], sums[n + 2], sums[n + 3] = p, q, r, s
            n += 4

    return fold


@routine
def finisher(dtype: np.dtype) -> threads.KernelRoutine:
    """Add up the stretches' sums, which are its source, in their order."""
    element, wide = numba.from_dtype(dtype), numba.from_dtype(wide_for(dtype))

    def finish(call: Call, part: int, parts: int) -> int:
        job, sums = call.job, pointer_to(wide, call.source)
        for stretch in range(1, job.stretches):
            for n in range(job.results):
                sums[n] += sums[stretch * job.results + n]
        totals = pointer_to(element, call.source if job.deliverer else call.result)
        for n in range(job.results):
            keep_rolled()
            totals[n] = sums[n]
        if job.deliverer:
            job.deliverer(job.result, call.result, 0, job.results, totals)
        return ALL_GOOD

    return finish
