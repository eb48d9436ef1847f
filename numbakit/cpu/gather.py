"""Binding a `LookupPlan` to the CPU's routines."""

import numpy as np

from numbakit.cpu import movers, threads
from numbakit.cpu.lookups import owner_range, reader, walker
from numbakit.ops.axes import axis_table
from numbakit.ops.lookups import IndexedKernel, LookupPlan

_NEAR_ROW_NS, _FAR_ROW_NS, _BYTE_NS = 2, 16, 0.1
_FAR_BYTES = 4 << 20  # rows of a larger table miss the caches


def _bind(
    plan: LookupPlan, index_dtype: np.dtype, mover: int, owners: int = 0, copies: int = 1
) -> IndexedKernel:
    if not (mover and plan.sweeps):  # nothing moves, but the indices are still checked
        one_point = axis_table([(1, 0, 0, 0)])
        plan = plan._replace(sweep_axes=one_point, sweep_rank=1, sweeps=1, width=0)
        mover = owners = 0
    row = _FAR_ROW_NS if plan.size * abs(plan.stride) > _FAR_BYTES else _NEAR_ROW_NS
    work = plan.lookups * plan.sweeps * (row + plan.width * _BYTE_NS)
    run, read = (
        threads.runner(walker(), work, copies if copies > 1 else 0),
        reader(index_dtype).address,
    )

    def kernel(table: np.ndarray, indices: np.ndarray, rows: np.ndarray) -> int | None:
        copy_stride = table.strides[0] if copies > 1 else 0
        # The fields of a `Job`, whose constructor would take a tenth of a small call's time.
        status = run((plan, read, indices, mover, table, rows, owners, copy_stride))
        return None if status == threads.DONE else status

    return kernel


def index_check(plan: LookupPlan, dtype: np.dtype, index_dtype: np.dtype) -> IndexedKernel:
    return _bind(plan, index_dtype, 0)


def indexed_copy(plan: LookupPlan, dtype: np.dtype, index_dtype: np.dtype) -> IndexedKernel:
    return _bind(plan, index_dtype, movers.copier(plan.width).address)


def indexed_add(
    plan: LookupPlan, dtype: np.dtype, index_dtype: np.dtype, copies: int
) -> IndexedKernel:
    # Complex numbers add as pairs of reals, and signed integers as unsigned ones.
    kind, size = ("f", dtype.itemsize // 2) if dtype.kind == "c" else (dtype.kind, dtype.itemsize)
    add = movers.adder(np.dtype(f"{kind.replace('i', 'u')}{size}"), plan.width)
    return _bind(plan, index_dtype, add.address, owner_range().address, copies)


def write_offsets(plan: LookupPlan, indices: np.ndarray, offsets: np.ndarray) -> int | None:
    """Write where in the table each lookup leads, or `MISSING`. No table is read."""
    return _bind(plan, indices.dtype, movers.offset_writer().address)(0, indices, offsets)
