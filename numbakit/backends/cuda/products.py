"""Matrix products inside a loop's kernel.

A block copies its columns of a matrix once, to a *panel* in which each is a padded line. At every
step it *stages* rows of the operand in the same form. A warp then takes a tile of rows and columns:
its threads share the depth, and add up their sums in an order that is the same for every tile.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba.cuda import cgutils, types

from numbakit.backends.cuda.access import (
    WIDEST,
    Access,
    call_llvm,
    emit_load,
    loader,
    on_host,
    storer,
    zeros,
)
from numbakit.backends.cuda.kernels import BLOCK, WARP, builtin, helper
from numbakit.backends.cuda.walks import mover
from numbakit.compiler.building import once

SEGMENT = WARP * WIDEST  # the bytes of a line that a warp reads at once
_I32, _I64 = ir.IntType(32), ir.IntType(64)


class Tile(NamedTuple):
    """What a product's code is compiled for."""

    rows: int
    columns: int
    gates: int
    is_resident: bool  # whether the panel is in shared memory
    is_aligned: bool  # whether the operand can be read in whole vectors

    def __str__(self) -> str:
        return "_".join(str(int(field)) for field in self)


class Panel(NamedTuple):
    """A block's part in a product. Column n of it is gate `n % gates` of unit `n // gates`."""

    start: int
    depth: int  # in bytes, as are the next
    line: int
    multiplier: int  # with `shift`, divides by `line`
    shift: int
    units: int  # of each gate, in the whole product
    first_unit: int
    own_units: int


def _swapped(builder: Any, value: Any, distance: int) -> Any:
    """The `value` of the thread whose number differs in this bit."""
    count = 2 if isinstance(value.type, ir.DoubleType) else 1
    words = builder.bitcast(value, ir.VectorType(_I32, count))
    answer = ir.LiteralStructType([_I32, ir.IntType(1)])
    everyone, butterfly = _I32(-1), _I32(3)
    for n in map(_I32, range(count)):
        arguments = everyone, butterfly, builder.extract_element(words, n), _I32(distance), _I32(31)
        got = call_llvm(builder, "llvm.nvvm.shfl.sync.i32", answer, *arguments)
        words = builder.insert_element(words, builder.extract_value(got, 0), n)
    return builder.bitcast(words, value.type)


def _folded(builder: Any, sums: list[Any], lane: Any) -> list[Any]:
    """Add across the warp. Each exchange halves the sums that a thread has to look after."""
    for distance in (16, 8, 4, 2, 1):
        is_upper = builder.icmp_unsigned("!=", builder.and_(lane, _I64(distance)), _I64(0))
        half = len(sums) // 2
        pairs = zip(sums[: half or 1], sums[half:], strict=True)
        sums = [
            builder.fadd(
                builder.select(is_upper, upper, lower),
                _swapped(builder, builder.select(is_upper, lower, upper), distance),
            )
            for lower, upper in pairs
        ]
    return sums


def _tile_sums(vector: Access, tile: Tile) -> Callable[..., Any]:
    """A thread's share of a tile's results, which begins at `lane * count // WARP`."""
    count, staged = tile.rows * tile.columns, vector._replace(is_shared=True)
    packed, share = vector._replace(is_shared=tile.is_resident), max(count // WARP, 1)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        rows, columns, line, lane = args
        real = context.get_value_type(vector.lane_type)
        sums = [cgutils.alloca_once_value(builder, real(0.0)) for _ in range(count)]
        fused = f"llvm.fma.f{8 * vector.dtype.itemsize}"

        def vectors(access: Access, start: Any, lines: int) -> list[list[Any]]:
            starts = [builder.add(start, builder.mul(line, _I64(n))) for n in range(lines)]
            return [emit_load(context, builder, access, each) for each in starts]

        with cgutils.for_range_slice(builder, _I64(0), line, _I64(SEGMENT)) as (segment, _):
            at = builder.add(segment, builder.mul(lane, _I64(WIDEST)))
            left = vectors(staged, builder.add(rows, at), tile.rows)
            right = vectors(packed, builder.add(columns, at), tile.columns)
            for n, total in enumerate(sums):
                value = builder.load(total)
                for a, b in zip(left[n // tile.columns], right[n % tile.columns], strict=True):
                    value = call_llvm(builder, fused, real, a, b, value)
                builder.store(value, total)
        return cgutils.pack_array(builder, _folded(builder, list(map(builder.load, sums)), lane))

    @builtin(lambda *words: types.UniTuple(vector.lane_type, share), emit)
    def tile_sums(rows: int, columns: int, line: int, lane: int) -> tuple[Any, ...]:
        items = line // vector.dtype.itemsize
        left = on_host(staged._replace(lanes=tile.rows * items), rows).reshape(-1, items)
        right = on_host(packed._replace(lanes=tile.columns * items), columns).reshape(-1, items)
        with np.errstate(all="ignore"):
            sums = (left[:, None] * right).sum(axis=2).ravel()
        return tuple(sums[lane * count // WARP :][:share])

    return tile_sums


@helper
def _line_and_offset(panel: Panel, at: int) -> tuple[int, int]:
    number = (at & 0x7FFFFFFF) * (panel.multiplier & 0xFFFFFFFF) >> (panel.shift & 63)
    return number, at - number * panel.line


def _packer(item: Access, tile: Tile) -> Callable[..., None]:
    load, nothing, size, gates = loader(item), zeros(item), item.size, tile.gates

    @helper
    def fetch(job: Any, position: int) -> tuple[int, Any]:
        panel, matrix, down, across = job
        column, at = _line_and_offset(panel, position * size)
        own = column % gates * panel.units + panel.first_unit + column // gates
        if at < panel.depth and column < gates * panel.own_units:
            return panel.start + position * size, load(matrix + at // size * down + own * across)
        return panel.start + position * size, nothing()

    move, columns = mover(fetch, item._replace(is_shared=tile.is_resident)), tile.columns

    @helper
    def pack(panel: Panel, matrix: int, down: int, across: int, thread: int) -> None:
        lines = (gates * panel.own_units + columns - 1) // columns * columns
        move((panel, matrix, down, across), thread, BLOCK, lines * panel.line // size)

    return pack


def _stager(word: Access) -> Callable[..., None]:
    load, nothing = loader(word), zeros(word)

    @helper
    def fetch(job: Any, position: int) -> tuple[int, Any]:
        panel, operand, stride = job
        row, at = _line_and_offset(panel, position)
        return position, load(operand + row * stride + at) if at < panel.depth else nothing()

    move, size = mover(fetch, word._replace(is_shared=True)), word.size

    @helper
    def stage(panel: Panel, operand: int, stride: int, rows: int, thread: int) -> None:
        move((panel, operand, stride), thread * size, BLOCK * size, rows * panel.line)

    return stage


def _multiplier(item: Access, vector: Access, tile: Tile) -> Callable[..., None]:
    tile_sums, store, size = _tile_sums(vector, tile), storer(item), item.size
    height, width, gates = tile.rows, tile.columns, tile.gates

    @helper
    def multiply(panel: Panel, result: int, stride: int, rows: int, thread: int) -> None:
        lane, columns = thread % WARP, gates * panel.own_units
        span = (columns + width - 1) // width * width
        top, left = 0, thread // WARP * width
        while top < rows:
            if left >= span:
                top, left = top + height, left - span
                continue
            sums = tile_sums(top * panel.line, panel.start + left * panel.line, panel.line, lane)
            for n, total in enumerate(sums):
                number = lane * height * width // WARP + n
                row, column = top + number // width, left + number % width
                if row < rows and column < columns:
                    own = column % gates * panel.units + panel.first_unit + column // gates
                    store(result + row * stride + own * size, (total,))
            left += BLOCK // WARP * width

    return multiply


@once
def routines(dtype: np.dtype, tile: Tile) -> dict[str, Callable[..., None]]:
    item, vector = Access.of(dtype), Access.of(dtype, WIDEST // dtype.itemsize)
    return {
        "pack": _packer(item, tile),
        "stage": _stager(vector if tile.is_aligned else item),
        "multiply": _multiplier(item, vector, tile),
    }
