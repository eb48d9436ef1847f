"""The CPU's lookups on whole arrays. `Backend` says what each does."""

import math

import numpy as np

from numbakit.backends.cpu.lookup import binding, odd_dtypes
from numbakit.backends.cpu.memory import aligned_empty
from numbakit.compiler.pointer import CACHE_LINE
from numbakit.core.dtypes import needs_numpy
from numbakit.core.host import Array, Kernel, set_to_zero
from numbakit.core.marks import deferred, procedure, uninterrupted
from numbakit.indexmath import RAISE, ceil_div
from numbakit.plans.axes import c_strides
from numbakit.plans.lookups import Pairing, copies_for, plan_pairing, run_lookup


def check_indices(pairs: Pairing, indices: Array) -> None:
    if pairs.may_refuse:
        check = binding.checker(pairs, indices.strides, indices.dtype)
        run_lookup(check, pairs, indices, indices, indices)  # the table and the rows go unused


@procedure
def copy_rows(pairs: Pairing, table: Array, indices: Array, rows: Array) -> None:
    strides = table.strides, rows.strides, indices.strides
    if needs_numpy(table.dtype):
        odd_dtypes.copy_rows(pairs, table, indices, rows)
    else:
        copy = binding.copier(pairs, strides, table.itemsize, indices.dtype)
        run_lookup(copy, pairs, table, indices, rows)


@procedure
def add_rows(pairs: Pairing, table: Array, indices: Array, rows: Array, replaces: bool) -> None:
    if odd_dtypes.is_added_otherwise(table.dtype):
        odd_dtypes.add_rows(add_rows, pairs, table, indices, rows, replaces)
        return
    strides = table.strides, rows.strides, indices.strides
    copies = copies_for(pairs, table.itemsize)
    if copies > 1:
        # Each copy is then a row to add to the only row of a table of tables.
        rows, fixed = _sums_in_copies(pairs, indices, rows, copies), tuple([0])
        indices = np.zeros((1,), indices.dtype)
        pairs = plan_pairing(tuple([1]) + table.shape, tuple([copies]), 0, 0, RAISE)
        in_rows = rows.strides[:1] + tuple(c_strides(table.shape, table.itemsize))
        strides = fixed + table.strides, in_rows, fixed
    add = binding.adder(pairs, strides, table.dtype, indices.dtype, 1, 0)
    if replaces:
        _overwrite(add, pairs, table, indices, rows)
    else:
        run_lookup(add, pairs, table, indices, rows)


@uninterrupted
def _overwrite(add: Kernel, pairs: Pairing, table: Array, indices: Array, rows: Array) -> None:
    set_to_zero(table)
    run_lookup(add, pairs, table, indices, rows)


@deferred
def _sums_in_copies(pairs: Pairing, indices: Array, rows: Array, copies: int) -> Array:
    """Each copy of the table is contiguous, and has cache lines of its own."""
    shape, size = pairs.table_shape, rows.itemsize
    copy_bytes = ceil_div(math.prod(shape) * size, CACHE_LINE) * CACHE_LINE
    sums = aligned_empty((copies, copy_bytes // size), rows.dtype)
    strides = tuple(c_strides(shape, size)), rows.strides, indices.strides
    add = binding.adder(pairs, strides, rows.dtype, indices.dtype, copies, copy_bytes)
    run_lookup(add, pairs, sums, indices, rows)
    return sums
