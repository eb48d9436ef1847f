"""Copying and adding indexed rows in procedures, on the CPU's walker."""

import math
from typing import NamedTuple, TypeAlias

import numpy as np
from numba import types

from numbakit.cpu.arrays import addend_dtype
from numbakit.cpu.indexed import movers, walker
from numbakit.cpu.indexed.binding import route_for, without_rows
from numbakit.cpu.indexed.items import Each, Run, item_checker, item_taker
from numbakit.cpu.jit import Address
from numbakit.cpu.llvm.frame import call, frame_of
from numbakit.cpu.llvm.pointer import Ints, pointer_to
from numbakit.cpu.llvm.views import Scratch, View, borrow
from numbakit.cpu.threads import DONE
from numbakit.indexmath import RAISE, inner_strides, share
from numbakit.ops import lookups
from numbakit.ops.axes import c_strides
from numbakit.ops.lookups import LookupPlan
from numbakit.overloads.arrays import copy_bytes
from numbakit.overloads.copies import LEVELS, level_of
from numbakit.overloads.procedures import procedure

Pairing: TypeAlias = tuple[int, int, int]  # the indexed axis, the batch axes and the mode


class Kernels(NamedTuple):
    walker: Address
    reader: Address
    is_signed: bool  # whether the indices are
    item_checker: Address
    item_taker: Address
    movers: Ints  # for each level of a row's width
    adds: bool = False
    nothing: int = 0  # a word of addends that change no bit


def _reading(index_dtype: np.dtype) -> tuple[Address, Address, bool, Address]:
    is_signed = index_dtype.kind == "i"
    return walker.walker(), walker.reader(index_dtype), is_signed, item_checker(index_dtype)


def copying(dtype: np.dtype, index_dtype: np.dtype, table_rank: int) -> Kernels:
    """A level has one mover for all its widths, since each must be compiled before it is needed."""
    size, by_level = dtype.itemsize or 1, []
    for level in range(LEVELS):
        widest = ((2 << level) - 1) // size * size
        by_level.append(movers.copier(size if table_rank < 2 else max(widest, size)))
    is_word = size in (1, 2, 4, 8, 16)
    taker = item_taker(np.dtype(np.uint8), size, index_dtype, False) if is_word else 0
    return Kernels(*_reading(index_dtype), taker, tuple(by_level))


def adding(dtype: np.dtype, index_dtype: np.dtype) -> Kernels:
    addend = addend_dtype(dtype)
    taker = item_taker(addend, dtype.itemsize // addend.itemsize, index_dtype, True)
    by_level = [movers.adder(addend, max(1 << level, dtype.itemsize)) for level in range(LEVELS)]
    nothing = int((-np.zeros(8 // addend.itemsize, addend)).view(np.int64)[0])
    return Kernels(*_reading(index_dtype), taker, tuple(by_level), True, nothing)


class BadIndexError(IndexError):
    """Made of a shape, a position in it, the bits found there, their type, a size and a mode."""

    def __str__(self) -> str:
        shape, position, bits, itemsize, is_signed, size, mode = self.args
        index = np.int64(bits).astype(f"{'i' if is_signed else 'u'}{itemsize}")
        return lookups.index_message(np.unravel_index(position, shape), int(index), size, mode)


@procedure
def _refuse(kernels: Kernels, indices: View, position: int, size: int, mode: int) -> None:
    at, rest, axis, bits = indices.data, position, len(indices.shape), frame_of((0,))
    while axis:
        axis -= 1
        at += rest % indices.shape[axis] * indices.strides[axis]
        rest //= indices.shape[axis]
    copy_bytes(bits, at, indices.itemsize)
    found = pointer_to(types.int64, bits)[0]
    raise BadIndexError(
        tuple(indices.shape), position, found, indices.itemsize, kernels.is_signed, size, mode
    )


@procedure
def walk(
    kernels: Kernels, table: View, indices: View, rows: View, pairing: Pairing, copies: int
) -> None:
    """Several `copies` of the table follow each other, and share the lookups out."""
    axis, batch, mode = pairing
    plan = lookups.plan_lookups(
        table.shape, table.strides, indices.shape, indices.strides, rows.strides,
        table.itemsize, axis, batch, mode,
    )  # fmt: skip
    taker = kernels.item_taker if plan.sweeps == 1 and plan.width == table.itemsize else 0
    mover = kernels.movers[level_of(plan.width)]
    if not plan.sweeps:  # nothing moves, but the indices are still checked
        plan, mover, taker = without_rows(plan), 0, kernels.item_checker
    for copy in range(copies):
        starts = table.data + copy * table.shape[0] * table.strides[0], rows.data, indices.data
        first, part, parts, rest = 0, copy, copies, plan
        if taker and plan.lookup_rank == 1:
            # What the taker leaves of this copy's share is a whole job for the walker.
            first, last = share(plan.lookups, 1, copy, copies) if copies > 1 else (0, plan.lookups)
            at, steps = _moved(plan, starts, first), _moved(plan, (0, 0, 0), 1)
            first += call(taker, frame_of(Run(last - first, plan.size, plan.stride, at, steps)))
            part, parts, rest = 0, 1, _with_lookups(plan, last - first)
        if rest.lookups:
            at, route = _moved(plan, starts, first), route_for(rest, 1, kernels.adds, parts)
            job = walker.Job(
                rest, route, kernels.reader, at.indices, mover, at.table, at.rows, 0, 0
            )
            status = call(kernels.walker, frame_of(job), part, parts)
            if status != DONE:
                _refuse(kernels, indices, first + status, plan.size, mode)


def _moved(plan: LookupPlan, starts: tuple[int, int, int], count: int) -> Each:
    """The addresses `count` lookups further along the first axis."""
    table, rows, indices = inner_strides(plan.lookup_axes, 1)
    return Each(starts[0] + count * table, starts[1] + count * rows, starts[2] + count * indices)


def _with_lookups(plan: LookupPlan, count: int) -> LookupPlan:
    return LookupPlan(
        plan.lookup_axes, plan.lookup_rank, count,
        plan.sweep_axes, plan.sweep_rank, plan.sweeps, plan.width,
        plan.size, plan.stride, plan.mode,
    )  # fmt: skip


@procedure
def check_indices(kernels: Kernels, indices: View, size: int, mode: int) -> None:
    """Find a bad index before anything is written to an array that the caller holds."""
    if lookups.may_refuse(mode, size):
        walk(kernels, View(0, [size], [0], 0), indices, indices, (0, 0, mode), 1)


@procedure
def add_rows(
    scratch: Scratch, kernels: Kernels, table: View, indices: View, rows: View, pairing: Pairing
) -> None:
    shape, size = table.shape, table.itemsize
    copies = lookups.copies_for(shape, indices.shape, size, pairing[0], pairing[1])
    if copies == 1:
        walk(kernels, table, indices, rows, pairing, 1)
        return
    table_bytes = math.prod(shape) * size
    words = copies * table_bytes // 8 + 1
    first, strides = borrow(scratch, 8 * words), c_strides(shape, size)
    for n in range(words):
        pointer_to(types.int64, first)[n] = kernels.nothing
    walk(kernels, View(first, shape, strides, size), indices, rows, pairing, copies)
    # Each copy is then the one row of a table of tables.
    whole_shape, whole_strides = list(shape), list(table.strides)
    whole_shape.append(1)
    whole_strides.append(0)
    whole = View(table.data, whole_shape, whole_strides, size)
    zero = View(frame_of((0,)), [1], [0], indices.itemsize)
    strides.append(0)
    for n in range(copies):
        sums = View(first + n * table_bytes, whole_shape, strides, size)
        walk(kernels, whole, zero, sums, (len(shape), 0, RAISE), 1)
