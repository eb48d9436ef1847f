"""A stage's kernel as machine code, with its sizes as constants. Both engines use these."""

import contextlib
import functools
import hashlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from numbakit.backends.cpu.rnn import elementary
from numbakit.backends.cpu.rnn.tiles import panel_width
from numbakit.cells.graph import Node, ordered
from numbakit.cells.primitives import PRIMITIVES
from numbakit.cells.program import NEUTRAL, Kernel, Product, Slot, Store, Sweep
from numbakit.cells.recurrence import NEXT_STATE, SEQUENCES, STATE, TAPE
from numbakit.compiler.building import shielded
from numbakit.compiler.emitting import Function, Lanes, Word, compiled_function, loop
from numbakit.compiler.pointer import CACHE_LINE, Ints
from numbakit.compiler.target import lanes, vector_unit
from numbakit.indexmath import ceil_div

_CHAINS = 8  # of multiply-adds at once, which hide each other's latency

Number = Any  # an integer, or a `Word` while code is written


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


@functools.lru_cache(maxsize=1024)
@shielded
def code_of(kernel: Kernel, dtype: np.dtype) -> int:
    name = "step_" + hashlib.sha256(repr((kernel, dtype)).encode()).hexdigest()[:32]
    return compiled_function(name, lambda: _Writer(name, kernel, dtype).function)


def _places_in(kernel: Kernel) -> list[int]:
    slots = []
    for each in kernel.work:
        if isinstance(each, Product):
            slots += [each.operand, each.result]
        else:
            nodes = ordered(store.node for store in each.stores)
            slots += [node.settings[0] for node in nodes if node.op in ("load", "splat")]
            slots += [store.slot for store in each.stores]
    return sorted({slot.place for slot in slots})


def _has_long_chains(sweep: Sweep) -> bool:
    """Of instructions that wait for each other: two vectors then leave a core half idle."""
    return any(hasattr(elementary, node.op) for node in ordered(s.node for s in sweep.stores))


class _Writer:
    def __init__(self, name: str, kernel: Kernel, dtype: np.dtype) -> None:
        self.function = Function(name, len(_Block._fields), dtype)
        self._block, self._by_units = _Block(*self.function.arguments), kernel.by_units
        self._lanes, self._panel, self._size = lanes(dtype), panel_width(dtype), dtype.itemsize
        is_small = any(isinstance(each, Product) for each in kernel.work)
        self._first_prefetched = TAPE if is_small else SEQUENCES  # its x and y are too narrow
        self._write(kernel)

    def _write(self, kernel: Kernel) -> None:
        block = self._block
        for step in loop(block.step, block.last_step):
            self._places = {number: self._place(number, step) for number in _places_in(kernel)}
            for row in loop(block.row, block.last_row):
                self._rows = {number: self._row(number, step, row) for number in self._places}
                for each in kernel.work:
                    self._product(each) if isinstance(each, Product) else self._sweep(each)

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

    def _widths(self, count: int) -> list[int]:
        """Those of the vectors for `count` items."""
        return [min(self._lanes, count - start) for start in range(0, count, self._lanes)]

    def _addresses(self, slot: Slot, unit: Number, widths: Sequence[int]) -> list[Word]:
        first = self._rows[slot.place] + unit * (slot.gates * self._size)
        columns = (n * self._lanes * slot.gates + slot.gate * w for n, w in enumerate(widths))
        return [first + (slot.offset + column) * self._size for column in columns]

    def _sweep(self, sweep: Sweep) -> None:
        """Whole panels go through a loop. The rest, or all of a short row, follows it."""
        is_short = sweep.width <= 2 * self._panel and not self._by_units
        looped = 0 if is_short else sweep.width // self._panel * self._panel
        folds = [store for store in sweep.stores if store.fold]
        terms = self._panels(sweep, looped, folds) if looped else [[] for _ in folds]
        if sweep.width > looped:
            is_last = (self._block.share + 1).equals(self._block.shares)
            with self.function.only_if(is_last) if self._by_units else contextlib.nullcontext():
                rest = self._units(sweep, looped, self._widths(sweep.width - looped))
            terms = [own + value.apart() for own, value in zip(terms, rest, strict=True)]
        for store, own in zip(folds, terms, strict=True):
            folded(store.fold, own).store(self._addresses(store.slot, 0, [1]))

    def _panels(self, sweep: Sweep, looped: int, folds: list[Store]) -> list[list[Lanes]]:
        """This share's among the first `looped` units. Returns each fold's terms."""
        start, stop = self.function.word(0), self.function.word(looped)
        if self._by_units:
            start, stop = (self._first_unit(sweep.width, self._block.share + n) for n in (0, 1))
            stop = stop.equals(looped + self._panel).select(looped, stop)
        if not folds and looped > self._panel and _has_long_chains(sweep):
            pair = 2 * self._panel
            middle = start + (stop - start) // pair * pair
            for unit in loop(start, middle, pair):
                self._units(sweep, unit, self._widths(pair))
            start = middle
        widths = self._widths(self._panel)
        totals = [self.function.number(NEUTRAL[store.fold], widths) for store in folds]
        for unit in loop(start, stop, self._panel, totals):
            for n, value in enumerate(self._units(sweep, unit, widths)):
                totals[n] = computed(folds[n].fold, totals[n], value)
        return [total.apart() for total in totals]

    def _first_unit(self, width: int, share: Word) -> Word:
        """As `indexmath.share` has it. The last share gets the last panel."""
        return share * ceil_div(width, self._panel) // self._block.shares * self._panel

    def _units(self, sweep: Sweep, unit: Number, widths: list[int]) -> list[Lanes]:
        """Compute and store some units, and return the values that remain to be folded."""
        values: dict[Node, Lanes] = {}
        for store in sweep.stores:
            for node in ordered([store.node], values.__contains__):
                if node not in values:
                    values[node] = self._value(node, [values[a] for a in node.args], unit, widths)
            if not store.fold:
                values[store.node].store(self._touch(store.slot, unit, widths))
        return [values[store.node] for store in sweep.stores if store.fold]

    def _value(self, node: Node, args: list[Lanes], unit: Number, widths: list[int]) -> Lanes:
        if node.op == "number":
            return self.function.number(node.settings[0], widths)
        if node.op == "splat":
            return self.function.splat(self._addresses(node.settings[0], 0, [1])[0], widths)
        if node.op == "load":
            return self.function.load(self._touch(node.settings[0], unit, widths), widths)
        return computed(node.op, *args)

    def _touch(self, slot: Slot, unit: Number, widths: list[int]) -> list[Word]:
        """The addresses. A sequence outgrows the caches, so its next step is asked for now."""
        addresses = self._addresses(slot, unit, widths)
        if slot.place >= self._first_prefetched:
            for address in addresses[:: CACHE_LINE // (self._lanes * self._size)]:
                (address + self._places[slot.place].step).prefetch()
        return addresses

    def _product(self, product: Product) -> None:
        """One row times a packed matrix, as many columns at a time as the registers hold."""
        vectors = ceil_div(product.units * product.result.gates, self._lanes)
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
        (operand,) = self._addresses(product.operand, 0, [1])
        first = matrix + column * (depth * size)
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
        result = product.result._replace(gates=1)
        _in_pairs("add", totals).store(self._addresses(result, column, widths))


def computed(op: str, *args: Lanes) -> Lanes:
    return PRIMITIVES[op].code(elementary, *args)


def _in_pairs(op: str, terms: list[Lanes]) -> Lanes:
    while len(terms) > 1:
        terms = [*terms[2:], computed(op, *terms[:2])]
    return terms[0]


def folded(op: str, vectors: list[Lanes]) -> Lanes:
    """One item from vectors of any lengths: the longest are combined, and then halved."""
    while True:
        width = max(each.width for each in vectors)
        longest = _in_pairs(op, [each for each in vectors if each.width == width])
        if width == 1:
            return longest
        vectors = [*longest.halves(), *(each for each in vectors if each.width < width)]
