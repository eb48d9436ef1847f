"""A program's kernels as machine code, with their sizes as constants. Both engines use these."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from numbakit.backends.cpu.rnn import elementary
from numbakit.backends.cpu.rnn.nests import NestWriter, Number, in_pairs
from numbakit.backends.cpu.rnn.tiles import panel_width
from numbakit.cells.primitives import FUNCTION_COST
from numbakit.cells.printing import code_key
from numbakit.cells.program import Access, Kernel, Nest, Product, Program
from numbakit.cells.recurrence import LINE, NEXT_STATE, SEQUENCES, STATE
from numbakit.compiler.building import shielded
from numbakit.compiler.emitting import Function, Lanes, Word, loop
from numbakit.compiler.loading import freeable_functions
from numbakit.compiler.pointer import CACHE_LINE, Ints
from numbakit.compiler.target import lanes, vector_unit
from numbakit.core.lazy import kept_on_first, lazy
from numbakit.indexmath import ceil_div

_CHAINS = 8  # of multiply-adds at once, which hide each other's latency
_MOST_NODES = 400  # in a function: LLVM's time grows faster than a function does
_MOST_INLINED = 100  # elementary functions in a program; with more, each is a call

Work = Sequence[Product | Nest]


class Place(NamedTuple):
    """Where some steps' rows lie. Strides count bytes. The two of the state swap at each step."""

    address: Number
    step: Number
    row: Number
    starts: Number  # if not null, a row's offset is the word at `starts + row`


class _Block(NamedTuple):
    """The arguments of a kernel's code."""

    places: Word
    matrices: Word  # the address of each one's `Packed`
    step: Word
    last_step: Word
    row: Word
    last_row: Word
    share: Word  # of the units, if the kernel goes by units
    shares: Word


Code = Callable[[Ints, Ints, int, int, int, int, int, int], None]


@kept_on_first
@shielded
def code_of(program: Program, dtype: np.dtype) -> dict[Kernel, int]:
    """Each kernel's address. The code lives as long as any of them does."""
    names = {kernel: f"kernel_{code_key([kernel])}" for kernel in program.kernels}
    count = sum(n.primitive.cost >= FUNCTION_COST for nest in program.nests for n in nest.nodes)
    library = elementary if count <= _MOST_INLINED else _Calls()

    def write(module: Any) -> None:
        for name, kernel in {name: kernel for kernel, name in names.items()}.items():
            _write_kernel(Function(name, len(_Block._fields), dtype, module), kernel, library)

    key = code_key([], dtype, library is elementary, *names.values())
    return dict(zip(names, freeable_functions(f"step_{key}", names.values(), write), strict=True))


class _Calls:
    """The elementary functions, each written once for each width of vector."""

    def __getattr__(self, name: str) -> Callable[..., Lanes]:
        return lambda x, *others: x.outlined(name, getattr(elementary, name), *others)


def _write_kernel(function: Function, kernel: Kernel, library: Any) -> None:
    """A long one calls its parts in turn, for each row."""
    block, parts = _Block(*function.arguments), list(_parts(kernel.work))
    if len(parts) == 1:
        _write_part(function, parts[0], kernel.by_units, library)
        return
    others = [function.sibling(f"part{n}") for n in range(len(parts))]
    for other, work in zip(others, parts, strict=True):
        _write_part(other, work, kernel.by_units, library)
    for step in loop(block.step, block.last_step):
        for row in loop(block.row, block.last_row):
            for other in others:
                function.call(other, *block[:2], step, step + 1, row, row + 1, *block[-2:])
    function.finish()


def _parts(work: Work) -> Iterator[Work]:
    start = count = 0
    for n, each in enumerate(work):
        count += len(each.nodes) + 4 * len(each.stores) if isinstance(each, Nest) else 20
        if count > _MOST_NODES or n + 1 == len(work):
            yield work[start : n + 1]
            start, count = n + 1, 0


@shielded  # so that Ctrl-C ends a long program's compiling here
def _write_part(function: Function, work: Work, by_units: bool, library: Any) -> None:
    _Writer(function, work, by_units, library).write()
    function.finish()


class _Writer:
    """The `Row` of the nests that it writes."""

    def __init__(self, function: Function, work: Work, by_units: bool, library: Any) -> None:
        self.function, self.library, self._work = function, library, work
        self._block = block = _Block(*function.arguments)
        self.shares = (block.share, block.shares) if by_units else None
        dtype = function.dtype
        self._lanes, self._panel, self._size = lanes(dtype), panel_width(dtype), dtype.itemsize
        self._extents: dict[int, int] = {}  # of the places' rows
        for access in (access for each in work for access in each.accesses()):
            extent = access.at.bounds[1] + 1
            self._extents[access.home] = max(self._extents.get(access.home, 0), extent)

    def write(self) -> None:
        block = self._block
        for step in loop(block.step, block.last_step):
            self._places = {number: self._place(number, step) for number in sorted(self._extents)}
            for row in loop(block.row, block.last_row):
                self._rows = {number: self._row(number, step, row) for number in self._places}
                for each in self._work:
                    self._product(each) if isinstance(each, Product) else NestWriter(
                        self, each
                    ).write()

    def _place(self, number: int, step: Word) -> Place:
        is_state = number in (STATE, NEXT_STATE)
        first = ((step + number) & 1 if is_state else number) * len(Place._fields)
        return Place(*(self._block.places[first + n] for n in range(len(Place._fields))))

    def _row(self, number: int, step: Word, row: Word) -> Word:
        place = self._places[number]
        offset = row * place.row
        if number >= SEQUENCES:
            listed = place.starts.select(place.starts + offset, self._block.places)[0]
            offset = place.starts.select(listed, offset)
        return place.address + step * place.step + offset

    def address(self, place: int) -> Word:
        return self._rows[place]

    def fetch_ahead(self, place: int, addresses: Sequence[Word]) -> None:
        """A wide sequence outgrows the caches, so its next step is asked for now."""
        if place >= SEQUENCES and self._extents[place] > self._narrow:
            for address in addresses[:: CACHE_LINE // (self._lanes * self._size)]:
                (address + self._places[place].step).prefetch()

    @lazy
    def _narrow(self) -> int:
        return (4 if any(isinstance(each, Product) for each in self._work) else 1) * LINE - 1

    def _first_of(self, access: Access) -> Word:
        return self._rows[access.home] + access.at.offset * self._size

    def _product(self, product: Product) -> None:
        """One row times a packed matrix, as many columns at a time as the registers hold."""
        vectors = ceil_div(product.width, self._lanes)
        most = vector_unit().registers * 3 // 4
        panels = ceil_div(vectors, 2)
        at_once = 2 * ceil_div(panels, ceil_div(panels, most // 2))
        whole, matrix = vectors // at_once, self._block.matrices[product.matrix][0]
        for group in loop(0, self.function.word(whole)) if whole > 1 else range(whole):
            self._columns(product, matrix, group * (at_once * self._lanes), at_once)
        if vectors % at_once:
            self._columns(product, matrix, whole * at_once * self._lanes, vectors % at_once)

    def _columns(self, product: Product, matrix: Word, column: Number, vectors: int) -> None:
        depth, widths, size = product.depth, [self._lanes] * vectors, self._size
        operand, first = self._first_of(product.operand), matrix + column * (depth * size)
        offsets = [n // 2 * depth * self._panel + n % 2 * self._lanes for n in range(vectors)]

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
        in_pairs("add", totals).store([result + n * self._lanes * size for n in range(vectors)])
