"""A product with a small matrix, as part of a kernel's code.

Its sizes are constants, and it reads its operand by any strides, so a convolution copies nothing.
"""

from collections.abc import Iterator, Sequence
from typing import Any

from numbakit.backends.cpu.rnn.nests import Number, Row, in_pairs
from numbakit.backends.cpu.rnn.tiles import panel_width
from numbakit.cells.maps import whole
from numbakit.cells.program import Product
from numbakit.compiler.operands import Lanes, Word
from numbakit.compiler.target import lanes, vector_unit
from numbakit.indexmath import ceil_div

_CHAINS = 8  # of multiply-adds at once, which hide each other's latency
_MOST_LINES = 12  # in a tile


class InlineProduct:
    """A *tile* keeps the sums of some lines and some columns in registers."""

    def __init__(self, row: Row, product: Product, *addresses: Word) -> None:
        """The addresses are those of the operand, the matrix and the result."""
        self._function, self._loop, dtype = row.function, row.loop, row.function.dtype
        self._product, self._addresses = product, addresses
        self._lanes, self._panel, self._size = lanes(dtype), panel_width(dtype), dtype.itemsize
        self._lines, self._depth = (
            each if each.shape else whole((1,)) for each in product.operand.at.cut(product.depth)
        )

    def write(self) -> None:
        product, registers = self._product, vector_unit().registers
        most = registers * 3 // 4 if product.lines == 1 else registers // 8
        panels = ceil_div(product.width, self._panel)
        at_once = ceil_div(panels, ceil_div(panels, most // 2)) * self._panel
        groups, rest = divmod(product.width, at_once)
        for group in self._range(groups):
            self._columns(group * at_once, at_once)
        if rest:
            self._columns(groups * at_once, rest)

    def _range(self, count: int, carried: Any = ()) -> Any:
        return self._loop(0, self._function.word(count), 1, carried) if count > 1 else range(count)

    def _runs(self, axes: Sequence[Any], carried: Any = ()) -> Iterator[tuple[Number, Number]]:
        """Loops over these axes. Gives each point's number and its offset."""
        if not axes:
            yield 0, 0
            return
        size, stride = axes[-1]
        for number, offset in self._runs(axes[:-1], carried):
            for index in self._range(size, carried):
                yield index + number * size, index * stride + offset

    def _columns(self, column: Number, count: int) -> None:
        widths = [min(self._lanes, count - start) for start in range(0, count, self._lanes)]
        *outer, (lines, stride) = self._lines.axes
        tiles = ceil_div(lines, min(vector_unit().registers * 3 // 4 // len(widths), _MOST_LINES))
        height, (operand, matrix, result) = ceil_div(lines, tiles), self._addresses
        matrix += column * (self._product.depth * self._size)
        for number, offset in self._runs(outer):
            for tile in self._range(tiles):
                # The last tile overlaps the one before, so that all have the same code.
                line = (tile * height).at_most(lines - height) if tiles > 1 else 0
                first = operand + (line * stride + offset) * self._size
                starts = [n * stride * self._size for n in range(height)]
                result_line = self._product.result.at.strides[0] * self._size
                target = result + (line + number * lines) * result_line + column * self._size
                for n, total in enumerate(self._tile(first, starts, matrix, widths)):
                    columns = range(0, count * self._size, self._lanes * self._size)
                    total.store([target + (n * result_line + each) for each in columns])

    def _tile(self, first: Word, starts: list[int], matrix: Word, widths: list[int]) -> list[Lanes]:
        """The sums of the lines that begin so many bytes from `first`."""
        function, size, panel, height = self._function, self._size, self._panel, len(starts)
        *outer, (depth, stride) = self._depth.axes
        vectors = range(len(widths))
        offsets = [n // 2 * self._product.depth * panel + n % 2 * self._lanes for n in vectors]
        chains = min(ceil_div(_CHAINS, height * len(widths)), ceil_div(depth, 2))
        totals = [function.number(0, widths)] * (chains * height)

        def add_rows(items: Word, rows: Word, count: int) -> None:
            for k in range(count):
                row = function.load([rows + (k * panel + each) * size for each in offsets], widths)
                for n, start in enumerate(starts, k % chains * height):
                    item = function.splat(items + (start + k * stride * size), widths)
                    totals[n] = item.times_plus(row, totals[n])

        at_once = chains * ceil_div(3 * _CHAINS, chains * height * len(widths))
        at_once = at_once if height == 1 else chains * (1 + (len(totals) * len(widths) < 16))
        blocks = depth // at_once if depth >= 2 * at_once else 0
        for number, offset in self._runs(outer, totals):
            items, rows = first + offset * size, matrix + number * (depth * panel * size)
            for block in self._range(blocks, totals):
                steps = block * (at_once * stride * size), block * (at_once * panel * size)
                add_rows(items + steps[0], rows + steps[1], at_once)
            done = blocks * at_once
            add_rows(items + done * stride * size, rows + done * panel * size, depth - done)
        return [in_pairs("add", totals[n::height]) for n in range(height)]
