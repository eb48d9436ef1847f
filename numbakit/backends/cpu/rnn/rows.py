"""A kernel's loops over steps and rows, and its inline products."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from numbakit.backends.cpu.rnn.nests import NestWriter, Number, in_pairs
from numbakit.backends.cpu.rnn.tiles import panel_width
from numbakit.cells.program import Access, Nest, Product
from numbakit.cells.recurrence import LINE, NEXT_STATE, SEQUENCES, STATE
from numbakit.compiler.emitting import Function, loop
from numbakit.compiler.operands import Lanes, Word
from numbakit.compiler.pointer import CACHE_LINE
from numbakit.compiler.target import lanes, vector_unit
from numbakit.core.lazy import lazy
from numbakit.indexmath import ceil_div

_CHAINS = 8  # of multiply-adds at once, which hide each other's latency

Work = Sequence[Product | Nest]


class Place(NamedTuple):
    """Where some steps' rows lie. Strides count bytes. The two of the state swap at each step."""

    address: Number
    step: Number
    row: Number
    starts: Number  # if not null, a row's offset is the word at `starts + row`


class Block(NamedTuple):
    """The arguments of a kernel's code."""

    places: Word
    matrices: Word  # the address of each one's `Packed`
    step: Word
    last_step: Word
    row: Word
    last_row: Word
    share: Word  # of the units, if the kernel goes by units
    shares: Word


class KernelWriter:
    """The `Row` of the nests that it writes."""

    step: Word

    def __init__(self, function: Function, work: Work, by_units: bool, library: Any) -> None:
        self.function, self.library, self.work = function, library, work
        self.block = block = Block(*function.arguments)
        self.shares = (block.share, block.shares) if by_units else None
        dtype = function.dtype
        self.lanes, self._panel, self.size = lanes(dtype), panel_width(dtype), dtype.itemsize
        self.extents: dict[int, int] = {}  # of the places' rows
        for access in (access for each in work for access in each.accesses()):
            self.extents[access.home] = max(self.extents.get(access.home, 0), access.extent)

    def write(self) -> None:
        block = self.block
        for step in loop(block.step, block.last_step):
            self.step = step
            self.places = {number: self.place(number, step) for number in self.extents}
            for row in loop(block.row, block.last_row):
                self.rows = {number: self.row_address(number, step, row) for number in self.places}
                for each in self.work:
                    self._product(each) if isinstance(each, Product) else NestWriter(
                        self, each
                    ).write()

    def place(self, number: int, step: Word) -> Place:
        is_state = number in (STATE, NEXT_STATE)
        first = ((step + number) & 1 if is_state else number) * len(Place._fields)
        return Place(*(self.block.places[first + n] for n in range(len(Place._fields))))

    def row_address(self, number: int, step: Word, row: Word) -> Word:
        place = self.places[number]
        offset = row * place.row
        if number >= SEQUENCES:
            listed = place.starts.select(place.starts + offset, self.block.places)[0]
            offset = place.starts.select(listed, offset)
        return place.address + step * place.step + offset

    def address(self, place: int) -> Word:
        return self.rows[place]

    def fetch_ahead(self, place: int, addresses: Sequence[Word]) -> None:
        """A wide sequence outgrows the caches, so its next step is asked for now."""
        if place >= SEQUENCES and self.extents[place] > self._narrow:
            for address in addresses[:: CACHE_LINE // (self.lanes * self.size)]:
                (address + self.places[place].step).prefetch()

    @lazy
    def _narrow(self) -> int:
        return (4 if any(isinstance(each, Product) for each in self.work) else 1) * LINE - 1

    def _first_of(self, access: Access) -> Word:
        return self.rows[access.home] + access.at.offset * self.size

    def _product(self, product: Product) -> None:
        """One row times a packed matrix, as many columns at a time as the registers hold."""
        vectors = ceil_div(product.width, self.lanes)
        most = vector_unit().registers * 3 // 4
        panels = ceil_div(vectors, 2)
        at_once = 2 * ceil_div(panels, ceil_div(panels, most // 2))
        whole, matrix = vectors // at_once, self.block.matrices[product.matrix][0]
        for group in loop(0, self.function.word(whole)) if whole > 1 else range(whole):
            self._columns(product, matrix, group * (at_once * self.lanes), at_once)
        if vectors % at_once:
            self._columns(product, matrix, whole * at_once * self.lanes, vectors % at_once)

    def _columns(self, product: Product, matrix: Word, column: Number, vectors: int) -> None:
        depth, widths, size = product.depth, [self.lanes] * vectors, self.size
        operand, first = self._first_of(product.operand), matrix + column * (depth * size)
        offsets = [n // 2 * depth * self._panel + n % 2 * self.lanes for n in range(vectors)]

        def add_rows(totals: list[Lanes], k: Number, count: int) -> None:
            items, rows = operand + k * size, first + k * (self._panel * size)
            for n in range(count):
                at = [rows + (n * self._panel + offset) * size for offset in offsets]
                item, own = self.function.splat(items + n * size, widths), n % len(totals)
                totals[own] = item.times_plus(self.function.load(at, widths), totals[own])

        chains = min(ceil_div(_CHAINS, vectors), ceil_div(depth, 2))
        totals = [self.function.number(0, widths)] * chains
        at_once = chains * ceil_div(3 * _CHAINS, chains * vectors)
        looped = depth // at_once * at_once if depth >= 2 * at_once else 0
        for k in loop(0, self.function.word(looped), at_once, totals) if looped else ():
            add_rows(totals, k, at_once)
        add_rows(totals, looped, depth - looped)
        result = self._first_of(product.result) + column * size
        in_pairs("add", totals).store([result + n * self.lanes * size for n in range(vectors)])
