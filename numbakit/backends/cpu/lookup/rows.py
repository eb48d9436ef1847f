"""The CPU's lookups on whole arrays. `Backend` says what each does."""

import math

import numpy as np

from numbakit.backends.cpu.lookup import binding, long_sums, odd_dtypes
from numbakit.backends.cpu.lookup.binding import Task, layout_of
from numbakit.backends.cpu.lookup.row_movers import INTO_ROWS, INTO_TABLE, WIDENED
from numbakit.backends.cpu.memory import aligned_empty
from numbakit.compiler.pointer import CACHE_LINE
from numbakit.core.dtypes import needs_numpy
from numbakit.core.host import Array, Kernel, set_to_zero
from numbakit.core.marks import deferred, procedure, uninterrupted
from numbakit.indexmath import RAISE, SET, SUM, ceil_div
from numbakit.plans.axes import c_strides
from numbakit.plans.lookups import Pairing, along, copies_for, plan_pairing


@procedure
def check_indices(pairs: Pairing, indices: list[Array]) -> None:
    if pairs.may_refuse:
        unused, none = indices[0], pairs.sizes[:0]
        layout = layout_of(none, none, unused.dtype, indices)
        check = binding.kernel_for(pairs, layout, Task(binding.CHECK))
        binding.run(check, pairs, unused, indices, unused)


@procedure
def copy_rows(
    pairs: Pairing, table: Array, indices: list[Array], rows: Array, clears: bool
) -> None:
    if needs_numpy(table.dtype):
        odd_dtypes.copy_rows(pairs, table, indices, rows, clears)
    else:
        layout = layout_of(table.strides, rows.strides, table.dtype, indices)
        copy = binding.kernel_for(pairs, layout, Task(SET, INTO_ROWS, int(clears)))
        binding.run(copy, pairs, table, indices, rows)


@procedure
def fold_rows(
    pairs: Pairing, table: Array, indices: list[Array], rows: Array, fold: int, replaces: bool
) -> None:
    if odd_dtypes.is_folded_otherwise(table.dtype, fold):
        odd_dtypes.fold_rows(fold_rows, pairs, table, indices, rows, fold, replaces)
        return
    if long_sums.are_needed(table.dtype, fold, math.prod(pairs.index_shape[pairs.batch :])):
        _add_widened(pairs, table, indices, rows, replaces)
        return
    in_table, in_rows = table.strides, rows.strides
    copies = 1 if fold == SET else copies_for(pairs, table.itemsize)
    if copies > 1:
        # Each copy is then a row to fold into the only row of a table of tables.
        rows = _folded_in_copies(pairs, indices, rows, fold, copies)
        indices = [np.zeros((copies,), indices[0].dtype)]
        pairs = plan_pairing(tuple([1]) + table.shape, tuple([copies]), along(0), 0, RAISE)
        in_table = tuple([0]) + table.strides
        in_rows = rows.strides[:1] + tuple(c_strides(table.shape, table.itemsize))
    layout = layout_of(in_table, in_rows, table.dtype, indices)
    kernel = binding.kernel_for(pairs, layout, Task(fold, INTO_TABLE))
    if replaces:
        _overwrite(kernel, pairs, table, indices, rows)
    else:
        binding.run(kernel, pairs, table, indices, rows)


@uninterrupted
def _overwrite(
    add: Kernel, pairs: Pairing, table: Array, indices: list[Array], rows: Array
) -> None:
    set_to_zero(table)
    binding.run(add, pairs, table, indices, rows)


@deferred
def _folded_in_copies(
    pairs: Pairing, indices: list[Array], rows: Array, fold: int, copies: int
) -> Array:
    """Each copy of the table is contiguous, and has cache lines of its own."""
    shape, size = pairs.table_shape, rows.itemsize
    copy_bytes = ceil_div(math.prod(shape) * size, CACHE_LINE) * CACHE_LINE
    tables = aligned_empty((copies, copy_bytes // size), rows.dtype)
    layout = layout_of(tuple(c_strides(shape, size)), rows.strides, rows.dtype, indices)
    task = Task(fold, INTO_TABLE, copies=copies, copy_bytes=copy_bytes)
    binding.run(binding.kernel_for(pairs, layout, task), pairs, tables, indices, rows)
    return tables


@deferred
def _add_widened(
    pairs: Pairing, table: Array, indices: list[Array], rows: Array, replaces: bool
) -> Array:
    size, copies = table.itemsize, copies_for(pairs, 2 * table.itemsize)
    sums = long_sums.zeros_for(table, copies)
    layout = layout_of(tuple(c_strides(table.shape, size)), rows.strides, rows.dtype, indices)
    copy_bytes = sums.strides[0] if copies > 1 else 0
    task = Task(SUM, INTO_TABLE | WIDENED, copies=copies, copy_bytes=copy_bytes)
    binding.run(binding.kernel_for(pairs, layout, task), pairs, sums, indices, rows)
    long_sums.round_into(table, sums, replaces)
    return table
