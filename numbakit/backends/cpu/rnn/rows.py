"""A kernel's loops over steps and rows, and the products inside it."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from numbakit.backends.cpu.rnn.inline import InlineProduct
from numbakit.backends.cpu.rnn.matrices import Packed
from numbakit.backends.cpu.rnn.nests import NestWriter, Number
from numbakit.backends.cpu.rnn.product import Task
from numbakit.backends.cpu.rnn.tiles import panel_width
from numbakit.cells.program import Access, Kernel, Loop, Nest, Product, Work, unlooped
from numbakit.cells.recurrence import LINE, NEXT_STATE, SEQUENCES, STATE
from numbakit.compiler.emitting import Function, loop
from numbakit.compiler.operands import Word
from numbakit.compiler.pointer import CACHE_LINE
from numbakit.compiler.target import lanes
from numbakit.core.lazy import lazy
from numbakit.indexmath import ceil_div

_MANY_LINES = 4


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
    turn: Number = 0

    def __init__(
        self, function: Function, work: Sequence[Work], kernel: Kernel, library: Any
    ) -> None:
        self.function, self.library, self.work = function, library, work
        self.block = block = Block(*function.arguments)
        self.shares = (block.share, block.shares) if kernel.by_units else None
        self.is_rushed = kernel.is_rushed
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
            self._write_all_rows(self.work)

    def _write_all_rows(self, work: Sequence[Work]) -> None:
        for is_joint, group in itertools.groupby(work, takes_all_rows):
            if is_joint:
                for each in group:
                    self._write(each, self._write_all_rows)
                continue
            for row in loop(self.block.row, self.block.last_row):
                self.rows = {n: self.row_address(n, self.step, row) for n in self.places}
                self._write_one_row(list(group))

    def _write_one_row(self, work: Sequence[Work]) -> None:
        for each in work:
            self._write(each, self._write_one_row)

    def _write(self, work: Work, write_body: Callable[[Sequence[Work]], None]) -> None:
        if isinstance(work, Loop):
            for self.turn in loop(0, self.function.word(work.turns)):  # noqa: B020
                write_body(work.work)
        elif isinstance(work, Nest):
            NestWriter(self, work).write()
        elif work.is_inline:
            operand, result = (self._first_of(n, self.rows[n.home]) for n in work.accesses())
            matrix = self.block.matrices[work.matrix][0]
            InlineProduct(self, work, operand, matrix, result).write()
        else:
            self._packed(work)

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

    def loop(self, *bounds: Any) -> Iterator[Word]:
        """LLVM spends most of its time on addresses that follow an index, unless that is hidden."""
        return map(Word.hidden, loop(*bounds)) if self.is_rushed else loop(*bounds)

    def address(self, place: int) -> Word:
        return self.rows[place]

    def fetch_ahead(self, place: int, addresses: Sequence[Word]) -> None:
        """A wide sequence outgrows the caches, so its next step is asked for now."""
        if place >= SEQUENCES and self.extents[place] > self._narrow and not self.is_rushed:
            for address in addresses[:: CACHE_LINE // (self.lanes * self.size)]:
                (address + self.places[place].step).prefetch()

    @lazy
    def _narrow(self) -> int:
        return (4 if any(isinstance(each, Product) for each in self.work) else 1) * LINE - 1

    def _first_of(self, access: Access, row: Word) -> Word:
        first = row + access.at.offset * self.size
        return first + self.turn * (access.turn * self.size) if access.turn else first

    def _packed(self, product: Product) -> None:
        """A task takes the lines of one row, or if those are few the same line of all rows."""
        block, ends = self.block, (product.operand, product.result)
        matrix, (operand, result) = block.matrices[product.matrix], ends
        lines = [each.at.strides[0] * self.size for each in ends]
        rows = [self.places[each.home].row for each in ends]
        by_rows, count = product.lines >= _MANY_LINES, block.last_row - block.row
        for n in loop(0, count if by_rows else self.function.word(product.lines)):
            (a_step, out_step), (a_row, out_row) = (rows, lines) if by_rows else (lines, rows)
            a, out = (self.row_address(each.home, self.step, block.row) for each in ends)
            task: dict[str, Any] = {
                "rows": product.lines if by_rows else count,
                "column": 0,
                "columns": ceil_div(product.width, self._panel) * self._panel,
                "a": self._first_of(operand, a) + n * a_step,
                "a_row": a_row,
                "out": self._first_of(result, out) + n * out_step,
                "out_row": out_row,
                "adds": 0,
                "backwards": self.turn & 1,
            }
            multiply = matrix[Packed._fields.index("multiply")]
            self.function.call_at(multiply, matrix, self.function.frame(Task(**task)))


def takes_all_rows(work: Work) -> bool:
    """Whether it has a packed product, which only a loop brings into a kernel."""
    return any(type(each) is Product and not each.is_inline for _, each in unlooped([work]))
