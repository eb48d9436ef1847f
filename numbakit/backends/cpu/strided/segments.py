"""The order in which a strided sum adds its terms, which depends on the sizes alone."""

import math
from typing import NamedTuple

from numbakit.backends.cpu.grids import grid_of
from numbakit.backends.cpu.strided.summing import LONGEST_ROW, SEGMENT, Segments
from numbakit.core.marks import procedure
from numbakit.indexmath import ceil_div
from numbakit.plans.axes import all_offsets, count_elements, merge_axes
from numbakit.plans.strided import SumPlan

# Few results are summed in several stretches, so that threads can share them and chains stay short.
_ENOUGH_TASKS, _STRETCH_ELEMENTS = 64, 1 << 15
_STRETCH_TERMS = 128  # of each result, since one thread adds up the stretches
_MANY_ROWS = 64
_SHORTEST_CUT = 16


class Order(NamedTuple):
    segments: Segments
    row_length: int  # given if rows are summed first
    row_count: int
    stretches: int
    results: int
    work: float


@procedure
def plan_order(plan: SumPlan, is_complex: bool) -> Order:
    sizes, row_length = list(plan.sizes), 0
    is_summed = [(n % 2 == 0) == plan.first_is_summed for n in range(len(sizes))]
    if is_complex:
        sizes.append(2)
        is_summed.append(False)
    count = math.prod(sizes)
    if is_summed[-1] and sizes[-1] <= LONGEST_ROW and count >= _MANY_ROWS * sizes[-1]:
        row_length = sizes.pop()
        count //= row_length
    work, cut, length = _best_cut(sizes, is_summed, count)
    segments, results = _segments(sizes, is_summed, count, cut, length)
    if row_length:
        work += count * (1 + row_length / 16)
    terms, row = segments.terms.points, row_length or 1
    worthwhile = terms * segments.length * row // _STRETCH_ELEMENTS
    most = min(_ENOUGH_TASKS // segments.items.points, terms)
    stretches = max(min(most, worthwhile, count * row // results // _STRETCH_TERMS), 1)
    return Order(segments, row_length, count, stretches, results, work)


@procedure
def _best_cut(sizes: list[int], is_summed: list[bool], count: int) -> tuple[float, int, int]:
    """Rough nanoseconds, an axis, and how many positions on it make a segment with all inside it.

    The nanoseconds depend on no CPU, so neither do the sums.
    """
    best, inner, outer, outer_items = (math.inf, 0, 0), count, 1, 1
    last_summed = len(sizes) - 1
    while last_summed >= 0 and not is_summed[last_summed]:
        last_summed -= 1
    for axis, size in enumerate(sizes):
        inner //= size
        longest = min(SEGMENT // inner, size)
        length = min(_SHORTEST_CUT, longest)
        while length:
            cuts = ceil_div(size, length)
            items = outer_items if is_summed[axis] else outer_items * cuts
            folds = axis < last_summed or (is_summed[axis] and length > 1)
            work = items * (20 + length * inner * (0.5 if folds else 0.1))
            work += outer * cuts * (2 + ceil_div(length * inner, 16))
            if work < best[0]:
                best = work, axis, length
            length = min(2 * length, longest) if length < longest else 0
        outer, outer_items = outer * size, outer_items * (1 if is_summed[axis] else size)
    return best


@procedure
def _segments(
    sizes: list[int], is_summed: list[bool], count: int, cut: int, length: int
) -> tuple[Segments, int]:
    """With the number of results."""
    results = math.prod([size for n, size in enumerate(sizes) if not is_summed[n]])
    # Strides: in the source, in the result, and in the source along the cut axis alone.
    outer, inner = [], []
    source, result, cut_size, cut_stride = count, results, sizes[cut], 0
    for n, size in enumerate(sizes):
        source //= size
        result //= 1 if is_summed[n] else size
        step = 0 if is_summed[n] else result
        if n < cut:
            outer.append((size, source, step, 0))
        elif n == cut:
            outer.append((ceil_div(size, length), source * length, step * length, source * length))
            inner.append((length, source, step, 0))
            cut_stride = source
        else:
            inner.append((size, source, step, 0))
    items = merge_axes([axis for axis in outer if axis[2]])
    terms = merge_axes([axis for axis in outer if not axis[2]])
    firsts, folds = [axis for axis in inner if axis[2]], [axis for axis in inner if not axis[2]]
    segments = Segments(
        items=grid_of(items),
        terms=grid_of(terms),
        length=length * cut_stride,
        cut_length=cut_size * cut_stride,
        firsts=all_offsets(firsts, 1),
        results=count_elements(firsts),
        folds=all_offsets(folds, 1),
        fold_count=count_elements(folds),
    )
    return segments, results
