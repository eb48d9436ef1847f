"""Running a `LookupPlan` on NumPy arrays. Each function returns a bad index's position, or None."""

import numpy as np

from numbakit.cpu import movers, threads
from numbakit.cpu.lookups import Job, owner_range, reader, walker
from numbakit.ops.axes import axis_table
from numbakit.ops.lookups import LookupPlan

_NEAR_ROW_NS, _FAR_ROW_NS, _BYTE_NS = 2, 16, 0.1
_FAR_BYTES = 4 << 20


def _workers_for(plan: LookupPlan) -> int:
    row = _FAR_ROW_NS if plan.size * abs(plan.stride) > _FAR_BYTES else _NEAR_ROW_NS
    return threads.workers_for(plan.lookups * plan.sweeps * (row + plan.width * _BYTE_NS))


def _walk(job: tuple, workers: int, parts: int = 0) -> int | None:
    status = threads.run(walker(), job, workers, parts)
    return None if status == threads.DONE else status


def find_bad_index(plan: LookupPlan, indices: np.ndarray) -> int | None:
    only_lookups = plan._replace(sweep_axes=axis_table([(1, 0, 0, 0)]), sweep_rank=1, sweeps=1, width=1)
    job = Job(only_lookups, reader(indices.dtype).address, indices)
    return _walk(job, threads.workers_for(plan.lookups))


def indexed_copy(
    plan: LookupPlan, table: np.ndarray, indices: np.ndarray, rows: np.ndarray
) -> int | None:
    """Copy the rows that `indices` name out of `table`."""
    if not plan.sweeps:
        return find_bad_index(plan, indices)
    read, copy = reader(indices.dtype).address, movers.copier(plan.width).address
    job = plan, read, indices, copy, table, rows, 0, 0  # a `Job`, without its constructor's cost
    return _walk(job, _workers_for(plan))


def write_offsets(plan: LookupPlan, indices: np.ndarray, offsets: np.ndarray) -> int | None:
    """Write where in the table each lookup leads, or `MISSING`."""
    read, write = reader(indices.dtype).address, movers.offset_writer().address
    return _walk(Job(plan, read, indices, write, 0, offsets), _workers_for(plan))


def indexed_add(
    plan: LookupPlan, table: np.ndarray, indices: np.ndarray, rows: np.ndarray, copies: int = 1
) -> int | None:
    """Add `rows` into `table`, each element's terms in the order of the indices.

    With `copies`, the first axis of `table` holds that many tables, each for a range of lookups.
    """
    if not plan.sweeps:
        return find_bad_index(plan, indices)
    dtype = table.dtype
    # Complex numbers add as pairs of reals, and signed integers as unsigned ones.
    kind, size = ("f", dtype.itemsize // 2) if dtype.kind == "c" else (dtype.kind, dtype.itemsize)
    add = movers.adder(np.dtype(f"{kind.replace('i', 'u')}{size}"), plan.width).address
    read = reader(indices.dtype).address
    job = Job(plan, read, indices, add, table, rows, owner_range().address)
    if copies > 1:
        return _walk(job._replace(copy_stride=table.strides[0]), _workers_for(plan), copies)
    return _walk(job, _workers_for(plan))
