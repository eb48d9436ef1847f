"""Strided sums, in an order that depends on the sizes alone.

With too few results to fill the GPU, each is summed in several *parts*, whose sums are then summed
in the same way. Floats carry their rounding errors along, so that float32 needs no float64.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numba import cuda

from numbakit.backends.cuda.access import Access, access_to, added, loader, storer, words, zeros
from numbakit.backends.cuda.gpu import Gpu
from numbakit.backends.cuda.kernels import BLOCK, helper, kernel
from numbakit.backends.cuda.walks import Walk, walker
from numbakit.backends.device_array import DeviceArray
from numbakit.core.dtypes import addend_dtype
from numbakit.core.host import Kernel
from numbakit.indexmath import ceil_div, locate
from numbakit.plans.axes import Axis, c_strides, count_elements, merge_axes
from numbakit.plans.strided import SumPlan, own_axes, plan_sum

_ENOUGH_THREADS, _LEAST_TERMS, _WARP = 1 << 18, 16, 32


@helper
def _add_exactly(total: Any, error: Any, term: Any) -> tuple[Any, Any]:
    """Knuth's two-sum."""
    rounded = total[0] + term[0]
    taken = rounded - total[0]
    return (rounded,), (error[0] + ((total[0] - (rounded - taken)) + (term[0] - taken)),)


@helper
def _add_plainly(total: Any, error: Any, term: Any) -> tuple[Any, Any]:
    return added(total, term), error


@kernel
def add_terms(
    read: Access, written: Access, over_terms: Walk, over_source: Walk
) -> Callable[..., None]:
    """An *item* is one part of one result. Its axes give its first element and its first term."""
    (open_terms, find_term), (open_source, find_element) = walker(over_terms), walker(over_source)
    load, store, nothing = loader(read), storer(written), zeros(read)
    add = _add_exactly if read.is_float else _add_plainly

    @helper
    def term_at(job: Any, n: int) -> Any:
        term_axes, term_rank, terms, source_axes, source_rank, source, first = job
        if n >= terms:
            return nothing()
        position = first + find_term(term_axes, term_rank, n)[0]
        return load(source + find_element(source_axes, source_rank, position)[0])

    def run(
        item_axes: int, item_rank: int, items: int, parts: int,
        term_table: int, term_rank: int, terms: int,
        source_table: int, source_rank: int, source: int,
        result_axes: int, result_rank: int, result: int,
    ) -> None:  # fmt: skip
        term_axes, source_axes = open_terms(term_table), open_source(source_table)
        item = cuda.grid(1)
        while item < items:
            _, first, n, _ = locate(words(item_axes), item_rank, item)
            job = term_axes, term_rank, terms, source_axes, source_rank, source, first
            total = error = nothing()
            while n < terms:
                a, b = term_at(job, n), term_at(job, n + parts)
                c, d = term_at(job, n + 2 * parts), term_at(job, n + 3 * parts)
                for term in (a, b, c, d):
                    total, error = add(total, error, term)
                n += 4 * parts
            if abs(error[0]) > nothing()[0]:  # it is NaN if the total is not finite
                total = added(total, error)
            store(result + locate(words(result_axes), result_rank, item)[1], total)
            item += cuda.gridsize(1)

    return run


def strided_sum(backend: Gpu, plan: SumPlan, dtype: np.dtype) -> Kernel:
    sizes = list(plan.sizes)
    is_summed = [(n % 2 == 0) == plan.first_is_summed for n in range(len(sizes))]
    element = Access.of(addend_dtype(dtype))
    if dtype.kind == "c":
        halves = [(2, element.size, 0, 0)]
        ends = merge_axes(plan.source_axes + halves), merge_axes(plan.result_axes + halves)
        plan = plan_sum([*sizes, 2], [*is_summed, False], *ends)
    return _summer(backend, plan, element.dtype, element.dtype)


def _summer(backend: Gpu, plan: SumPlan, read: np.dtype, written: np.dtype) -> Kernel:
    sizes, wide = plan.sizes, Access.of(read).wide
    axes = [(size, stride, 0, 0) for size, stride in zip(sizes, c_strides(sizes, 1), strict=True)]
    first = int(plan.first_is_summed)
    kept, summed = axes[first::2] or [(1, 0, 0, 0)], axes[1 - first :: 2] or [(1, 0, 0, 0)]
    results, terms = count_elements(kept), count_elements(summed)
    # Neighbouring threads read neighbours: other parts if the last axis is summed, else results.
    is_last_summed = (len(sizes) + first) % 2 == 0
    wanted = max(_ENOUGH_THREADS // results, _WARP if is_last_summed else 1)
    parts = min(wanted, terms // _LEAST_TERMS) or 1
    by_part: list[Axis] = [(parts, 0, 1, 0)]
    items = merge_axes(kept + by_part if is_last_summed else by_part + kept)
    count, result_axes, finish = results * parts, plan.result_axes, None
    if parts > 1:
        result_axes, shape = own_axes((count,), (wide.itemsize,)), [parts, results]
        order = -1 if is_last_summed else 1
        rest = plan_sum(shape[::order], [True, False][::order], result_axes, plan.result_axes)
        finish, written = _summer(backend, rest, wide, written), wide

    walks = Walk.over([summed]), Walk.over([plan.source_axes])
    layout = (
        *(backend.table(items), len(items), count, parts),
        *(backend.table(walks[0].table(summed)), len(summed), terms),
        *(backend.table(walks[1].table(plan.source_axes)), len(plan.source_axes)),
    )
    result_table = backend.table(result_axes)

    def add(arrays: Sequence[DeviceArray]) -> None:
        result, source = arrays
        sums = backend.aligned_empty((count,), wide) if finish else result
        run = add_terms(access_to(source, read), access_to(sums, written), *walks)
        ends = source, result_table, len(result_axes), sums
        backend.launch(run, ceil_div(count, BLOCK), *layout, *ends)
        if finish:
            finish((result, sums))

    return add
