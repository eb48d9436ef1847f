"""The CPU's lookups on whole arrays. `Backend` says what each does."""

import math

import numpy as np

from numbakit.backends.cpu.lookup import binding, odd_dtypes
from numbakit.backends.cpu.memory import aligned_bytes
from numbakit.compiler.pointer import CACHE_LINE
from numbakit.core.dtypes import needs_numpy
from numbakit.core.host import Array, Kernel, set_to_zero
from numbakit.core.marks import deferred, procedure, uninterrupted
from numbakit.indexmath import ALL_GOOD, RAISE, ceil_div
from numbakit.plans.axes import c_strides
from numbakit.plans.lookups import Pairing, copies_for, plan_pairing, refuse_index


def check_indices(pairs: Pairing, indices: Array) -> None:
    if pairs.may_refuse:
        check = binding.checker(pairs, indices.strides, indices.dtype)
        status = check((indices, indices, indices))  # the table and the rows go unused
        if status != ALL_GOOD:
            refuse_index(pairs, indices, status)


@procedure
def copy_rows(pairs: Pairing, table: Array, indices: Array, rows: Array) -> None:
    if needs_numpy(table.dtype):
        odd_dtypes.copy_rows(pairs, table, indices, rows)
        return
    strides = table.strides, rows.strides, indices.strides
    status = binding.copier(pairs, strides, table.itemsize, indices.dtype)((table, indices, rows))
    if status != ALL_GOOD:
        refuse_index(pairs, indices, status)


@procedure
def add_rows(pairs: Pairing, table: Array, indices: Array, rows: Array, replaces: bool) -> None:
    dtype = table.dtype
    if odd_dtypes.is_added_otherwise(dtype):
        odd_dtypes.add_rows(add_rows, pairs, table, indices, rows, replaces)
        return
    if copies_for(pairs, dtype.itemsize) > 1:
        _add_in_copies(pairs, table, indices, rows, replaces)
        return
    strides = table.strides, rows.strides, indices.strides
    add = binding.adder(pairs, strides, dtype, indices.dtype, 1, 0)
    status = _overwrite(add, table, indices, rows) if replaces else add((table, indices, rows))
    if status != ALL_GOOD:
        refuse_index(pairs, indices, status)


@uninterrupted
def _overwrite(add: Kernel, table: Array, indices: Array, rows: Array) -> int:
    set_to_zero(table)
    return add((table, indices, rows))


@deferred
def _add_in_copies(
    pairs: Pairing, table: Array, indices: Array, rows: Array, replaces: bool
) -> None:
    shape, dtype, copies = table.shape, table.dtype, copies_for(pairs, table.itemsize)
    copy_bytes = ceil_div(math.prod(shape) * table.itemsize, CACHE_LINE) * CACHE_LINE
    sums, in_sums = aligned_bytes(copies * copy_bytes), tuple(c_strides(shape, table.itemsize))
    strides = in_sums, rows.strides, indices.strides
    status = binding.adder(pairs, strides, dtype, indices.dtype, copies, copy_bytes)(
        (sums, indices, rows)
    )
    if status != ALL_GOOD:
        refuse_index(pairs, indices, status)
    # Each copy is then a row to add to the only row of a table of tables.
    one, fixed, zero = tuple([1]), tuple([0]), np.zeros((1,), indices.dtype)
    into_one = plan_pairing(one + shape, tuple([copies]), 0, 0, RAISE)
    strides = fixed + table.strides, tuple([copy_bytes]) + in_sums, fixed
    add = binding.adder(into_one, strides, dtype, indices.dtype, 1, 0)
    if replaces:
        _overwrite(add, table, zero, sums)
    else:
        add((table, zero, sums))
