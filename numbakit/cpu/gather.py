"""Running a `LookupPlan` on NumPy arrays. Each function returns a bad index's position, or None."""

import numpy as np

from numbakit.cpu import movers, threads
from numbakit.cpu.lookups import Job, reader, walker
from numbakit.ops.lookups import LookupPlan

_LOOKUP_NS, _BYTE_NS = 4, 0.1


def _work(plan: LookupPlan) -> float:
    return plan.lookups * plan.sweeps * (_LOOKUP_NS + plan.width * _BYTE_NS)


def _walk(job: tuple, work: float) -> int | None:
    status = threads.run(walker(), job, threads.parts_for(work))
    return None if status == threads.DONE else status


def find_bad_index(plan: LookupPlan, indices: np.ndarray) -> int | None:
    return _walk(Job(plan, reader(indices.dtype).address, indices), plan.lookups)


def indexed_copy(
    plan: LookupPlan, table: np.ndarray, indices: np.ndarray, rows: np.ndarray
) -> int | None:
    """Copy the rows that `indices` name out of `table`."""
    if not plan.sweeps:
        return find_bad_index(plan, indices)
    read, copy = reader(indices.dtype).address, movers.copier(plan.width).address
    return _walk((plan, read, indices, copy, table, rows, False, 1, 0), _work(plan))  # a `Job`


def write_offsets(plan: LookupPlan, indices: np.ndarray, offsets: np.ndarray) -> int | None:
    """Write where in the table each lookup leads, or `MISSING`."""
    read, write = reader(indices.dtype).address, movers.offset_writer().address
    return _walk(Job(plan, read, indices, write, 0, offsets), _work(plan))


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
    job = Job(plan, read, indices, add, table, rows, True, copies, table.strides[0])
    return _walk(job, _work(plan))
