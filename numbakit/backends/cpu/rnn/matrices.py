"""A program's matrices as the loop over time multiplies by them: in float32, float16 or int8."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numba import types

from numbakit.backends.cpu.memory import aligned_empty, aligned_zeros
from numbakit.backends.cpu.rnn import rounding
from numbakit.backends.cpu.rnn.packing import pack
from numbakit.backends.cpu.rnn.product import Task, product
from numbakit.backends.cpu.rnn.tiles import panel_width
from numbakit.backends.engine import Weights
from numbakit.cells.program import Matrix
from numbakit.compiler.frame import NULL, frame_of
from numbakit.compiler.jit import helper, routine
from numbakit.compiler.pointer import CACHE_LINE, Bytes, address_of, keep_rolled, pointer_to, stack
from numbakit.compiler.target import byte_dots
from numbakit.compiler.unboxing import kept
from numbakit.indexmath import ceil_div, share

HALF, SINGLE, BYTE, SUM = map(np.dtype, (np.float16, np.float32, np.int8, np.int32))

_ROUNDED_BYTES = 48 << 10  # on the stack, for some rows of the operand
_MOST_COLUMNS, _MOST_LEVELS = 1024, 6
_DEPTHS = range(16, 32 << 10)  # that gain by int8, and whose rounded row fits
_LEAST_COLUMNS = 32  # that repay rounding the operand


Multiplier = Callable[["Packed", Task], None]


class Packed(NamedTuple):
    panels: Bytes  # first, where an inline product finds them
    depth: int  # in int8, of words
    multiply: Multiplier  # null if the product is inline
    # The rest is for int8.
    scales: Bytes = NULL
    importances: Bytes = NULL  # for each input, the mean square of its weights, over the whole's
    round: rounding.Rounder = NULL
    scale: rounding.Scaler = NULL
    scale_and_add: rounding.Scaler = NULL


def packed_form(weights: Weights, matrix: Matrix) -> int:
    """The address of a `Packed`, in the narrowest form that holds the matrix exactly."""
    values, dtype, stored = weights.value_of(matrix.node), weights.dtype, weights.weight_dtype
    if stored == BYTE and not matrix.is_inline:
        scales = weights.scales_of(matrix.node)
        if scales is not None and len(values) in _DEPTHS and len(scales) >= _LEAST_COLUMNS:
            return kept(_in_bytes(values, scales, matrix.gates))
    panels = pack(values, matrix.gates)
    if matrix.is_inline:
        return kept(Packed(panels, len(values), NULL))
    if stored == HALF:
        halves = aligned_empty(panels.shape, HALF)
        with np.errstate(over="ignore"):
            halves[...] = panels
        if (halves == panels).all() and np.isfinite(halves).all():
            return kept(Packed(halves, len(values), multiplier(dtype, HALF)))
    return kept(Packed(panels, len(values), multiplier(dtype, dtype)))


def _in_bytes(values: np.ndarray, scales: np.ndarray, gates: int) -> Packed:
    """Four inputs' bytes make one word, which is then packed as a float would be."""
    depth, columns = values.shape
    by_unit = np.zeros((columns, ceil_div(depth, 4) * 4), BYTE)
    by_unit[:, :depth] = (values / scales).T
    words = (by_unit.view(np.uint8) + byte_dots().weight_offset).view(SINGLE).T
    squares = np.square(values, dtype=np.float64).mean(axis=1)
    importances = aligned_zeros((depth + panel_width(SINGLE),), SINGLE)
    importances[:depth] = squares / (squares.mean() or 1)
    return Packed(
        panels=pack(words, gates),
        depth=len(words),
        multiply=byte_multiplier(SINGLE),
        scales=pack(scales[None], gates),
        importances=importances,
        round=rounding.rounder(depth),
        scale=rounding.scaler(False),
        scale_and_add=rounding.scaler(True),
    )


@routine
def multiplier(dtype: np.dtype, stored: np.dtype) -> Multiplier:
    multiply = product(dtype, stored)

    def run(matrix: Packed, task: Task) -> None:
        multiply(task, address_of(matrix.panels), matrix.depth, matrix.depth)

    return run


@routine
def byte_multiplier(dtype: np.dtype) -> Multiplier:
    multiply, refine = multiplier(dtype, SUM), byte_refiner(dtype)

    def run(matrix: Packed, task: Task) -> None:
        rounded = address_of(stack(types.uint8, _ROUNDED_BYTES))
        stride = (ceil_div(rounding.HEADER + 4 * matrix.depth, CACHE_LINE) | 1) * CACHE_LINE
        importances = address_of(matrix.importances)
        scales = address_of(matrix.scales) + 4 * task.column
        blocks = ceil_div(task.rows, _ROUNDED_BYTES // stride)
        for block in range(blocks):
            first, last = share(task.rows, 1, block, blocks)
            rows = last - first
            operand = task.a + first * task.a_row
            result = task.out + first * task.out_row
            matrix.round(rows, operand, task.a_row, importances, rounded, stride, 0)
            of_bytes = Task(
                rows=rows,
                column=task.column,
                columns=task.columns,
                a=rounded + rounding.HEADER,
                a_row=stride,
                out=result,
                out_row=task.out_row,
                adds=False,
                backwards=task.backwards,
            )
            multiply(matrix, frame_of(of_bytes))
            matrix.scale(rows, task.columns, result, result, task.out_row, scales, rounded, stride)
            for row in range(rows):
                if _loses_too_much(rounded + row * stride):
                    refine(matrix, task, first + row, rounded + row * stride)

    return run


@helper
def _loses_too_much(rounded: int) -> bool:
    return pointer_to(types.float32, rounded + rounding.EXCESS_LOSS)[0] > 0


@routine
def byte_refiner(dtype: np.dtype) -> Callable[[Packed, Task, int, int], None]:
    """Rounds what a row's bytes have left of it, and adds the product of that too."""
    multiply = multiplier(dtype, SUM)

    def run(matrix: Packed, task: Task, row: int, rounded: int) -> None:
        sums = address_of(stack(types.int32, _MOST_COLUMNS))
        operand = task.a + row * task.a_row
        for level in range(1, _MOST_LEVELS):
            keep_rolled()
            matrix.round(1, operand, 0, address_of(matrix.importances), rounded, 0, level)
            for column in range(0, task.columns, _MOST_COLUMNS):
                keep_rolled()
                part = Task(
                    rows=1,
                    column=task.column + column,
                    columns=min(task.columns - column, _MOST_COLUMNS),
                    a=rounded + rounding.HEADER,
                    a_row=0,
                    out=sums,
                    out_row=0,
                    adds=False,
                    backwards=False,
                )
                multiply(matrix, frame_of(part))
                target = task.out + row * task.out_row + 4 * column
                scales = address_of(matrix.scales) + 4 * part.column
                matrix.scale_and_add(1, part.columns, sums, target, 0, scales, rounded, 0)
            if not _loses_too_much(rounded):
                return

    return run
