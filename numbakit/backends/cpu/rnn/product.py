"""The packed product: `out = a @ b`, with `b` laid out once for the registers.

A packed matrix is a row of *panels*. Each holds two vectors' worth of columns, as a contiguous
(depth, panel width) block, padded with zeros.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from numbakit.backends.cpu.rnn.tiles import panel_width, tallest_tile, tile, widest_span
from numbakit.compiler.jit import routine, routine_table
from numbakit.compiler.pointer import CACHE_LINE
from numbakit.compiler.target import lanes
from numbakit.indexmath import ceil_div

_SPANS = (1, 2, 4)  # panels in a tile; a single row needs four to hide the latency of its FMAs
DEPTH_BLOCK = 256  # this much of a panel stays in L1 for all rows, and float32 sums stay short
_A_BLOCK_BYTES = 192 << 10  # this much of `a` stays in L2 for all panels


class Task(NamedTuple):
    """Addresses, and strides in bytes."""

    rows: int
    column: int  # the first to compute, where a panel begins
    columns: int
    a: int
    a_row: int
    out: int  # of that column
    out_row: int
    adds: bool  # to what `out` holds
    backwards: bool  # the last panels first: a caller that alternates finds those still in cache


def product_work(rows: int, weights: int, dtype: np.dtype, stored_bytes: int = 0) -> float:
    """Roughly the nanoseconds to multiply `rows` rows by a matrix of `weights` elements."""
    narrowing = (stored_bytes or dtype.itemsize) / dtype.itemsize
    arithmetic = rows / 2 if stored_bytes == 1 else rows
    return max(arithmetic, 3 * narrowing) * weights / (6 * lanes(dtype))  # loading takes three rows


@routine
def product(dtype: np.dtype, stored: np.dtype) -> Callable[[Task, int, int, int], None]:
    """By the first `depth` rows of the panels at `b`, which have `b_depth` of the dtype `stored`.

    If that is int32, each item of `a` and `b` is four bytes, which multiply as a dot product.
    """
    width, size, b_size = panel_width(dtype), dtype.itemsize, stored.itemsize
    tallest = tallest_tile(stored)
    spans = tuple(widest_span(rows, stored) for rows in range(1, tallest + 1))
    tiles = routine_table(
        [
            tile(dtype, stored, rows, min(span, widest))
            for rows, widest in enumerate(spans, 1)
            for span in _SPANS
        ]
    )

    def multiply(task: Task, b: int, b_depth: int, depth: int) -> None:
        columns, b_column = task.columns, b_depth * b_size
        b += task.column * b_column
        block_rows = _A_BLOCK_BYTES // size // depth // tallest
        block_rows = (block_rows if block_rows > 6 else 6) * tallest
        first_row = 0
        while first_row < task.rows:
            # Tiles of nearly equal height: 8 rows run faster as 4 + 4 than as 6 + 2.
            count = min(block_rows, task.rows - first_row)
            tile_count = ceil_div(count, tallest)
            height = ceil_div(count, tile_count)
            short_tiles, widest = tile_count * height - count, spans[height - 1]
            group_width = widest * width
            # The tiles fetch the next group of panels at an even pace while they work on this one.
            ahead_step = min(ceil_div(group_width * b_size, tile_count), CACHE_LINE // 2)
            column = (columns - 1) // group_width * group_width if task.backwards else 0
            while 0 <= column < columns:
                next_column = column - group_width if task.backwards else column + group_width
                ahead = b + next_column * b_column
                last_column = min(column + group_width, columns)
                while column < last_column:
                    span = widest
                    while span > 1 and column + span * width > last_column:
                        span //= 2
                    k = 0
                    while k < depth:
                        deep, row, n = min(DEPTH_BLOCK, depth - k), first_row, 0
                        while n < tile_count:
                            tall = height - (n < short_tiles)
                            tiles((tall - 1) * len(_SPANS) + span // 2)(
                                columns - column, deep,
                                task.a + row * task.a_row + k * size, task.a_row,
                                b + column * b_column + k * width * b_size, b_column * width,
                                task.out + row * task.out_row + column * size, task.out_row,
                                task.adds + k > 0,
                                ahead, ahead_step,
                            )  # fmt: skip
                            ahead, row, n = ahead + deep * ahead_step, row + tall, n + 1
                        k += deep
                    column += span * width
                column = next_column
            first_row += count

    return multiply
