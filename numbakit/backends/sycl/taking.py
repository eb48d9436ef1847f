"""Gather as `dpnp.take`, which clamps every index and so never reads outside the table."""

import math
from typing import Any

import dpnp
import numpy as np

from numbakit.backends.device_array import DeviceArray
from numbakit.backends.sycl.usm import along, with_width
from numbakit.indexmath import ALL_GOOD, CLIP, FILL, RAISE, WRAP, lowest_index, may_refuse
from numbakit.plans.axes import all_offsets
from numbakit.plans.lookups import LookupPlan


def _widened(plan: LookupPlan, indices: DeviceArray) -> Any:
    """The indices on the plan's axes, as int64s that name the same rows."""
    given = along(indices, plan.lookup_axes, 3)
    if given.dtype == np.uint64 and plan.size:
        given = (dpnp.remainder if plan.mode == WRAP else dpnp.minimum)(given, plan.size)
    return given.astype(np.int64, copy=False)


def first_bad(plan: LookupPlan, indices: DeviceArray) -> int:
    if not (plan.lookups and may_refuse(plan.size, plan.mode)):
        return ALL_GOOD
    if not plan.size:
        return 0
    given, lowest = _widened(plan, indices), lowest_index(plan.size, plan.mode)
    if lowest <= int(given.min()) and int(given.max()) < plan.size:
        return ALL_GOOD
    return int(((given < lowest) | (given >= plan.size)).argmax())


def copy_rows(
    plan: LookupPlan, clears: bool, table: DeviceArray, indices: DeviceArray, rows: DeviceArray
) -> int:
    if (bad := first_bad(plan, indices)) != ALL_GOOD or not rows.size:
        return bad
    # The axes keep the order that they have in the rows, so that those are written in order.
    lookups = plan.lookup_axes
    sweep = with_width(plan.sweep_axes, plan.width, table.itemsize)
    before = [axis for axis in sweep if abs(axis[2]) > abs(lookups[0][2])]
    after = [axis for axis in sweep if abs(axis[2]) <= abs(lookups[0][2])]
    out = along(rows, before + lookups + after, 2)
    missing = dpnp.zeros_like(out, shape=()) if clears else out.copy()
    if not plan.size:
        out[...] = missing
        return ALL_GOOD
    given = _widened(plan, indices)
    named = dpnp.remainder(given, plan.size) if plan.mode == WRAP else given
    size, step, start = plan.size, plan.stride, 0
    if any(axis[1] for axis in lookups):
        named, size, step, start = _through_the_batch(plan, named)
    source = along(table, [*before, (size, step, 0, 0), *after], 1, start)
    dpnp.take(
        source, named, axis=len(before), out=out, mode="wrap" if plan.mode == RAISE else "clip"
    )
    if plan.mode == FILL:
        is_missing = ((given < 0) | (given >= plan.size))[(..., *[None] * len(after))]
        out[...] = dpnp.where(is_missing, missing, out)
    return ALL_GOOD


def _through_the_batch(plan: LookupPlan, named: Any) -> tuple[Any, int, int, int]:
    """Indices into one axis that runs through every batch entry; its size, stride and start."""
    batch = [axis if axis[1] else (1, 0, 0, 0) for axis in plan.lookup_axes]
    step, reach = math.gcd(plan.stride, *(axis[1] for axis in batch)), (plan.size - 1) * plan.stride
    firsts = all_offsets(batch, 1).reshape([axis[0] for axis in batch])
    start, stop = int(firsts.min()) + min(reach, 0), int(firsts.max()) + max(reach, 0)
    named = named.clip(0, plan.size - 1) if plan.mode in (CLIP, FILL) else named % plan.size
    firsts = dpnp.asarray((firsts - start) // step, sycl_queue=named.sycl_queue)
    return named * (plan.stride // step) + firsts, (stop - start) // step + 1, step, start
