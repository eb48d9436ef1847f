"""The packed product: `out = start + a @ b`, with `b` laid out once for the registers.

A packed matrix is a row of *panels*. Each holds two vectors' worth of columns, as a contiguous
(depth, panel width) block, padded with zeros. A *tile* keeps the sums for a few rows of `a` and a
few panels in registers.

Every element is summed in the same order whatever tile it falls in, so the bits do not depend on
how threads share out the rows and columns.
"""

from collections.abc import Callable

import numba
import numpy as np

from numbakit.compiler.jit import routine, routine_table
from numbakit.compiler.pointer import CACHE_LINE, Items, keep_rolled, prefetch, row_starts
from numbakit.compiler.target import lanes, vector_unit
from numbakit.compiler.vector import Vector, add_each, add_outer, join, load_each, store_each, zeros
from numbakit.indexmath import ceil_div

TILE_ROWS = 6
_SPANS = (1, 2, 4)  # panels in a tile; a single row needs four to hide the latency of its FMAs
DEPTH_BLOCK = 256  # this much of a panel stays in L1 for all rows, and float32 sums stay short
_A_BLOCK_BYTES = 192 << 10  # this much of `a` stays in L2 for all panels
_UNROLL = 4

Multiply = Callable[[int, int, int, Items, int, Items, int, Items, int, Items, int, bool], None]


def panel_width(dtype: np.dtype) -> int:
    return 2 * lanes(dtype)


def product_work(rows: int, weights: int, dtype: np.dtype) -> float:
    """Roughly the nanoseconds to multiply `rows` rows by a matrix of `weights` elements."""
    return max(rows, 3) * weights / (6 * lanes(dtype))  # loading the weights costs about three rows


def widest_span(rows: int) -> int:
    """Enough panels to keep the FMAs busy, if they fit the registers with a row of `b`."""
    if rows == 1:  # a row of `b` has a single use, and is read straight from memory
        return 4
    return 2 if 4 * (rows + 1) + 1 <= vector_unit().registers else 1


@routine
def tile(dtype: np.dtype, rows: int, span: int) -> Callable[..., None]:
    """The micro-kernel, for `rows` rows and `span` panels. Only a lone panel may be partly used."""
    element, width = numba.from_dtype(dtype), panel_width(dtype)
    panel_rows, sums = Vector(element, width).times(span), Vector(element, width * span).times(rows)
    prefetches = rows > 2

    def multiply(
        columns: int,
        depth: int,
        a: Items,
        a_row: int,
        b: Items,
        b_panel: int,
        start: Items,
        start_row: int,
        out: Items,
        out_row: int,
        ahead: Items,
        ahead_step: int,
    ) -> None:
        total, a_rows, k = zeros(sums), row_starts(a, a_row, rows), 0
        for row in range(rows):
            prefetch(out + row * out_row)
        while k + _UNROLL <= depth:
            for n in range(_UNROLL):
                b_row = join(load_each(panel_rows, b + n * width, b_panel, width))
                total = add_outer(total, a_rows, k + n, b_row)
                if prefetches and n % 2 == 0:
                    prefetch(ahead)
                    ahead += ahead_step
            b, k = b + _UNROLL * width, k + _UNROLL
        while k < depth:
            keep_rolled()
            total = add_outer(total, a_rows, k, join(load_each(panel_rows, b, b_panel, width)))
            b, k = b + width, k + 1
        used = columns if span == 1 else width * span
        if start:
            total = add_each(total, load_each(sums, start, start_row, used))
        store_each(out, out_row, total, used)

    return multiply


@routine
def product(dtype: np.dtype) -> Multiply:
    """`out[r, c] = start[r, c] + sum(a[r * a_row + k] * b[k, c] for k in range(depth))`.

    `b` was packed with `b_depth` rows. `start` may be null for zeros, or `out` itself. With
    `backwards` the last panels come first: a caller that alternates finds those still in cache.
    """
    width, a_block = panel_width(dtype), _A_BLOCK_BYTES // dtype.itemsize
    line = CACHE_LINE // dtype.itemsize
    spans = tuple(widest_span(rows) for rows in range(1, TILE_ROWS + 1))
    tiles = routine_table(
        [
            tile(dtype, rows, min(span, widest))
            for rows, widest in enumerate(spans, 1)
            for span in _SPANS
        ]
    )

    def multiply(
        rows: int,
        columns: int,
        depth: int,
        a: Items,
        a_row: int,
        b: Items,
        b_depth: int,
        start: Items,
        start_row: int,
        out: Items,
        out_row: int,
        backwards: bool,
    ) -> None:
        block_rows = max(a_block // depth // TILE_ROWS, 6) * TILE_ROWS
        first_row = 0
        while first_row < rows:
            # Tiles of nearly equal height: 8 rows run faster as 4 + 4 than as 6 + 2.
            count = min(block_rows, rows - first_row)
            tile_count = ceil_div(count, TILE_ROWS)
            height = ceil_div(count, tile_count)
            short_tiles, widest = tile_count * height - count, spans[height - 1]
            group_width = widest * width
            # The tiles fetch the next group of panels at an even pace while they work on this one.
            ahead_step = min(ceil_div(2 * group_width, tile_count), line)
            column = (columns - 1) // group_width * group_width if backwards else 0
            while 0 <= column < columns:
                next_column = column - group_width if backwards else column + group_width
                ahead, last_column = b + next_column * b_depth, min(column + group_width, columns)
                while column < last_column:
                    span = widest
                    while span > 1 and column + span * width > last_column:
                        span //= 2
                    k = 0
                    while k < depth:
                        deep, row, n = min(DEPTH_BLOCK, depth - k), first_row, 0
                        while n < tile_count:
                            tall = height - (n < short_tiles)
                            result = so_far = out + (row * out_row + column), out_row
                            if k == 0:
                                offset = row * start_row + column if start else 0
                                so_far = start + offset, start_row
                            tiles((tall - 1) * len(_SPANS) + span // 2)(
                                columns - column, deep,
                                a + (row * a_row + k), a_row,
                                b + (column * b_depth + k * width), b_depth * width,
                                so_far[0], so_far[1],
                                result[0], result[1],
                                ahead, ahead_step,
                            )  # fmt: skip
                            ahead, row, n = ahead + deep // 2 * ahead_step, row + tall, n + 1
                        k += deep
                    column += span * width
                column = next_column
            first_row += count

    return multiply
