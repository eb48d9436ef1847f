"""The micro-kernels of the packed product, as vector code.

A *tile* keeps the sums for a few rows of `a` and a few panels of `b` in registers. Every element is
summed in the same order whatever tile it falls in, so the bits do not depend on how threads share
out the rows and columns.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from numbakit.compiler.emitting import Function, loop
from numbakit.compiler.jit import emitted_routine
from numbakit.compiler.narrow import add_dots, load_halves
from numbakit.compiler.operands import Lanes, Word
from numbakit.compiler.target import SDOT, VNNI, byte_dots, lanes, vector_unit

_UNROLL = 4


class _Arguments(NamedTuple):
    """Addresses, and strides in bytes."""

    columns: Word  # only a lone panel may be partly used
    depth: Word
    a: Word
    a_row: Word
    b: Word
    b_panel: Word
    out: Word
    out_row: Word
    adds: Word  # to what `out` holds
    ahead: Word  # memory to fetch meanwhile
    ahead_step: Word  # for each row of `b`


Tile = Callable[[int, int, int, int, int, int, int, int, int, int, int], None]


def panel_width(dtype: np.dtype) -> int:
    return 2 * lanes(dtype)


def _spare_registers(stored: np.dtype) -> int:
    """Those that a tile needs beside its sums and its row of `b`."""
    return 1 if stored.kind == "f" or byte_dots() in (VNNI, SDOT) else 3


def tallest_tile(stored: np.dtype) -> int:
    return min((vector_unit().registers - _spare_registers(stored)) // 2 - 1, 6)


def widest_span(rows: int, stored: np.dtype) -> int:
    """Enough panels to keep the FMAs busy, if they fit the registers with a row of `b`."""
    if rows == 1:  # a row of `b` has a single use, and is read straight from memory
        return 4
    return 2 if 4 * (rows + 1) + _spare_registers(stored) <= vector_unit().registers else 1


def _multiply_add(a: Lanes, b: Lanes, total: Lanes) -> Lanes:
    return add_dots(total, a.bits(), b.bits()) if total.is_integer else a.times_plus(b, total)


class _Writer:
    def __init__(self, name: str, dtype: np.dtype, stored: np.dtype, rows: int, span: int) -> None:
        self.function = Function(name, len(_Arguments._fields), dtype)
        self._given = given = _Arguments(*self.function.arguments)
        self._stored, self._lanes, self._span = stored, lanes(dtype), span
        self._widths = [self._lanes] * 2 * span
        self._a_rows = [(given.a + row * given.a_row).hidden() for row in range(rows)]
        self._out_rows = [given.out + row * given.out_row for row in range(rows)]
        self._totals = [self._as_sums(self.function.number(0, self._widths))] * rows
        for row in self._out_rows:
            row.prefetch(to_first_level=True)
        self._multiply()
        self._finish()

    def _as_sums(self, vectors: Lanes) -> Lanes:
        return vectors.bits() if self._stored.kind == "i" else vectors

    def _multiply(self) -> None:
        given = self._given
        unrolled = given.depth & -_UNROLL
        for k in loop(0, unrolled, _UNROLL, self._totals):
            for n in range(_UNROLL):
                self._add_row(k, n)
                if len(self._totals) > 2 and n % 2 == 0:
                    (given.ahead + (k + n) * given.ahead_step).prefetch(to_first_level=True)
        for k in loop(unrolled, given.depth, 1, self._totals):
            self._add_row(k, 0)

    def _add_row(self, k: Word, n: int) -> None:
        """Row `k + n` of `b`, times that column of `a`."""
        function, given, size = self.function, self._given, self.function.dtype.itemsize
        vector, one = self._lanes * self._stored.itemsize, [self._lanes]
        panels = (given.b + each * given.b_panel + k * (2 * vector) for each in range(self._span))
        addresses = [panel + (2 * n + half) * vector for panel in panels for half in (0, 1)]
        load = load_halves if self._stored == np.float16 else Function.load
        b = functools.cache(lambda column: load(function, [addresses[column]], one))
        for r, row in enumerate(self._a_rows):
            a, sums = function.splat(row + k * size + n * size, one), []
            for column, total in enumerate(self._totals[r].apart()):
                sums += _multiply_add(a, b(column), total).pinned().parts
            self._totals[r] = Lanes(function.builder, function.dtype, sums)

    def _finish(self) -> None:
        if self._span > 1 or self._stored != self.function.dtype:  # narrow matrices have padding
            self._store(None)
            return
        is_partial = self._given.columns < 2 * self._lanes
        with self.function.only_if(is_partial):
            self._store(self.function.first_lanes(self._given.columns, self._widths))
        with self.function.only_if(is_partial.equals(0)):
            self._store(None)

    def _store(self, mask: Lanes | None) -> None:
        vector = vector_unit().register_bytes
        rows = [[row + n * vector for n in range(2 * self._span)] for row in self._out_rows]
        totals = list(self._totals)
        for _ in loop(0, self._given.adds, carried=totals):
            for r, addresses in enumerate(rows):
                totals[r] += self._as_sums(self.function.load(addresses, self._widths, mask))
        for total, addresses in zip(totals, rows, strict=True):
            total.store(addresses, mask)


@emitted_routine(Tile)
def tile(name: str, dtype: np.dtype, stored: np.dtype, rows: int, span: int) -> Function:
    """For `rows` rows and `span` panels."""
    return _Writer(name, dtype, stored, rows, span).function
