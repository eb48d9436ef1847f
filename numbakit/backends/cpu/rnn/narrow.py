"""The kernels of a narrow step, whose values are too small to fill a vector.

With many rows, each lane takes a row. With few, the loop over time keeps the state in registers,
and in the phases around it each lane takes a step. Every sum has the same order in all of these.
"""

import functools
import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from numbakit.backends.cpu.rnn.nests import NestWriter, Number, Point, folded
from numbakit.backends.cpu.rnn.rows import KernelWriter
from numbakit.backends.cpu.rnn.turning import runs_of, turn_in, turn_out
from numbakit.cells.program import Access, Across, Kernel, Nest
from numbakit.cells.recurrence import CALL, CHUNK, SEQUENCES, STEP, VECTORS
from numbakit.compiler.emitting import carried_into, loop
from numbakit.compiler.operands import Lanes, Word
from numbakit.compiler.pointer import CACHE_LINE
from numbakit.compiler.primitives import WORD

_ITEMS_AT_ONCE = 4  # of a nest, whose chains of instructions then overlap
_STEPS_AHEAD = 8  # to prefetch: a narrow step is far quicker than memory
_OWN_PLACES = STEP, CALL, CHUNK, VECTORS


class _Layout(NamedTuple):
    """Where the vector of each item of a place lies. Distances count bytes."""

    first: Word
    item: int
    lane: int  # 0 if all lanes have the same


class AcrossRows(KernelWriter):
    """In working memory each item is a vector. Other places are turned so, in memory below STEP.

    Spare lanes read the last row again, and write only to working memory.
    """

    layouts: dict[int, _Layout]

    def write(self) -> None:
        block = self.block
        for step in loop(block.step, block.last_step):
            self.step, self.places = step, {n: self.place(n, step) for n in self.extents}
            for row in loop(block.row, block.last_row, self.lanes):
                self._write_lanes(row, row, block.last_row)

    def _write_lanes(self, row: Word, first: Word, stop: Word) -> None:
        self._row, self._first, self._count = row, first, (stop - first).at_most(self.lanes)
        nests = [each for each in self.work if isinstance(each, Nest)]
        read = _items_in(access for nest in nests for access in nest.reads())
        written = _items_in(store.target for nest in nests for store in nest.stores)
        self.layouts, turned, vector = {}, [], self.lanes * self.size
        free = self.place(STEP, self.step).address
        for number, place in self.places.items():
            if number in (STEP, VECTORS):
                layouts = {STEP: (vector, self.size), VECTORS: (self.size, 0)}
                self.layouts[number] = _Layout(place.address, *layouts[number])
            elif layout := self._own_layout(number):
                self.layouts[number] = _Layout(self.row_address(number, self.step, row), *layout)
            else:
                free -= self.extents[number] * vector
                self.layouts[number] = _Layout(free, vector, self.size)
                turned.append(number)
        self._spare = free - max((self.extents[n] for n in turned), default=0) * self.size
        for number in turned:
            self._turn(number, read[number], is_read=True)
        for nest in nests:
            _LanesWriter(self, nest).write()
        for number in turned:
            self._turn(number, written[number], is_read=False)

    def _turn(self, number: int, items: set[int], is_read: bool) -> None:
        function, vectors = self.function, self.layouts[number].first
        first, stride = self.row_address(number, self.step, self._row), self._stride(number)

        def row_by_row() -> None:
            last = self._first + self._count - 1
            rows = self._addresses(number, function.counting(self._first, last, self.lanes))
            if not is_read:  # spare lanes go to working memory, below all else
                rows = mask().select(rows, function.words(self._spare, self.lanes))
            for run in runs_of(items):
                (turn_in if is_read else turn_out)(function, rows.as_words(), run, vectors)

        def mask() -> Lanes:
            return function.first_lanes(self._count, [self.lanes])

        def at_once(some: Lanes | None = None) -> None:
            if is_read:
                function.load([first], [self.lanes], some).store([vectors])
            else:
                function.load([vectors], [self.lanes]).store([first], some)

        def side_by_side() -> None:
            function.either(self._count.equals(self.lanes), at_once, lambda: at_once(mask()))

        if items and number >= SEQUENCES:
            self._fetch_ahead(number, first)
        if items == {0}:
            function.either(stride.equals(self.size), side_by_side, row_by_row)
        elif items:
            row_by_row()

    def _own_layout(self, number: int) -> tuple[int, int] | None:
        return (self.lanes * self.size, self.size) if number == CALL else None

    def _stride(self, number: int) -> Word:
        """From lane to lane, or 0 if that is not even."""
        return self.places[number].starts.select(0, self.places[number].row)

    def _addresses(self, number: int, rows: Lanes) -> Lanes:
        place, words = self.places[number], functools.partial(self.function.words, width=self.lanes)
        offsets = [rows * words(place.row)]
        for _ in loop(0, place.starts.select(1, 0), carried=offsets) if number >= SEQUENCES else ():
            offsets[0] = self.function.gather(
                (offsets[0] + words(place.starts)).as_words(), [self.lanes], WORD
            )
        return offsets[0] + words(place.address + self.step * place.step)

    def _fetch_ahead(self, number: int, first: Word) -> None:
        ahead = first + self.places[number].step * _STEPS_AHEAD
        for line in range(0, self.extents[number] * self.lanes * self.size, CACHE_LINE):
            (ahead + line).prefetch()


class AcrossSteps(AcrossRows):
    """For a phase in which no step needs another."""

    def write(self) -> None:
        block = self.block
        self.places = {number: self.place(number, block.step) for number in self.extents}
        for row in loop(block.row, block.last_row):
            for step in loop(block.step, block.last_step, self.lanes):
                self.step = step
                self._write_lanes(row, step, block.last_step)

    def _own_layout(self, number: int) -> tuple[int, int] | None:
        return None if number >= SEQUENCES else (self.size, self.size * (number == CHUNK))

    def _stride(self, number: int) -> Word:
        return self.places[number].step

    def _addresses(self, number: int, steps: Lanes) -> Lanes:
        words = self.function.words
        first = self.row_address(number, self.function.word(0), self._row)
        return steps * words(self._stride(number), self.lanes) + words(first, self.lanes)

    def _fetch_ahead(self, number: int, first: Word) -> None:
        """The hardware follows a row from step to step."""


def turned_items(kernel: Kernel) -> int:
    """How many vectors it needs below STEP, at most."""
    extents: dict[int, int] = defaultdict(int)
    for access in (each for work in kernel.work for each in work.accesses()):
        if kernel.lanes is not Across.UNITS and access.home not in _OWN_PLACES:
            extents[access.home] = max(extents[access.home], access.extent)
    return sum(extents.values()) + max(extents.values(), default=0)


def _items_in(accesses: Iterable[Access]) -> dict[int, set[int]]:
    """By place, all that they may reach."""
    found: dict[int, set[int]] = defaultdict(set)
    for access in accesses:
        at, lookup = access.at, access.lookup
        axes = at.axes + [(lookup.lines, lookup.stride)] if lookup else at.axes
        if access.home not in _OWN_PLACES:
            moves = (range(0, size * stride, stride) for size, stride in axes if stride)
            found[access.home].update(at.offset + sum(each) for each in itertools.product(*moves))
    return found


class _LanesWriter(NestWriter):
    """Where its base class has a vector of some items, this has as many vectors."""

    _row: AcrossRows

    def _vectors(self, point: Point) -> Iterator[tuple[Point, list[int]]]:
        if (axis := self._axis) is None:
            yield point, [1]
            return
        size = self._nest.shape[axis]
        looped = size // _ITEMS_AT_ONCE * _ITEMS_AT_ONCE if size > _ITEMS_AT_ONCE + 1 else 0
        for item in self._range(0, looped, _ITEMS_AT_ONCE):
            yield point | {axis: item}, [_ITEMS_AT_ONCE]
        if size > looped:
            yield point | {axis: looped}, [size - looped]

    def _number(self, number: float, widths: list[int]) -> Lanes:
        return self._function.number(number, [self._lanes] * sum(widths))

    def _folded(self, op: str, totals: list[Lanes]) -> Lanes:
        def cut(value: Lanes, *bounds: int) -> list[Lanes]:
            pairs = itertools.pairwise(bounds)
            return [value.of(value.parts[a:b]) for a, b in pairs if value.parts[a:b]]

        def halves(value: Lanes) -> list[Lanes]:
            half = len(value.parts) // 2
            return cut(value, 0, half, 2 * half, 2 * half + 1)

        vectors = [
            v for total in totals for v in cut(total, *range(0, 5 * self._lanes, self._lanes))
        ]
        return folded(op, vectors, lambda value: len(value.parts), halves)

    def _load(self, access: Access, point: Point, widths: list[int]) -> Lanes:
        items, lookup = self._items(access, point, sum(widths)), access.lookup
        if lookup:
            lines = self._load(lookup.source, point, widths).lines(lookup.lines) * lookup.stride
            values = list(map(functools.partial(self._item, access.home), items, lines.apart()))
        else:
            distinct = {item: self._item(access.home, item) for item in dict.fromkeys(items)}
            values = list(map(distinct.__getitem__, items))
        return values[0].of([value.parts[0] for value in values])

    def _item(self, place: int, item: Number, further: Lanes | None = None) -> Lanes:
        """Each lane may be some items `further` on."""
        function, layout, one = self._function, self._row.layouts[place], [self._lanes]
        first = layout.first + item * layout.item
        if not further:
            return function.load([first], one) if layout.lane else function.splat(first, one)
        lanes = function.counting(function.word(0), function.word(self._lanes), self._lanes)
        addresses = function.words(first, self._lanes) + further * layout.item + lanes * layout.lane
        return function.gather(addresses.as_words(), one)

    def _store(self, access: Access, point: Point, value: Lanes) -> None:
        layout, items = self._row.layouts[access.home], self._items(access, point, len(value.parts))
        value.store([layout.first + item * layout.item for item in items])


Items = tuple[tuple[int, int], ...]  # each a place, and a position in its row


class InRegisters(KernelWriter):
    """One row through all steps, with its nests unrolled.

    All is stored as ever. But a load takes what was stored from where it was computed, even in
    the step before, so the state never waits for memory.
    """

    def write(self) -> None:
        block = self.block
        self.places = {number: self.place(number, block.step) for number in self.extents}
        for row in loop(block.row, block.last_row):
            firsts = {n: self.row_address(n, self.function.word(0), row) for n in self.places}
            for step in loop(block.step, block.last_step):
                moving = (n for n in firsts if n == CHUNK or n >= SEQUENCES)
                self.rows = firsts | {n: firsts[n] + step * self.places[n].step for n in moving}
                self.step = step
                self._write_step()

    def _write_step(self) -> None:
        self.stored: dict[tuple[int, int], tuple[Lanes, int]] = {}  # each in a lane of a vector
        self._carried: dict[Items, Lanes] = {}
        for nest in self.work:
            assert isinstance(nest, Nest)
            _Unroller(self, nest).write()
        for items, value in self._carried.items():
            is_changed = not self.stored.keys().isdisjoint(items)
            value.goes_on_as(self.latest(items) if is_changed else value)

    def latest(self, items: Items) -> Lanes:
        def from_memory() -> Lanes:
            return self.function.gather(
                [self.rows[place] + n * self.size for place, n in items], [len(items)]
            )

        known = [self.stored[item] for item in items if item in self.stored]
        if known:
            return self.function.picked(known) if len(known) == len(items) else from_memory()
        if items not in self._carried:
            self._carried[items] = carried_into(self.step, from_memory)
        return self._carried[items]

    def fetch_ahead(self, place: int, addresses: Any) -> None:
        """The hardware follows a row from step to step."""


class _Unroller(NestWriter):
    _row: InRegisters

    def _range(self, start: int, stop: int, step: int, carried: Any = ()) -> Any:
        return range(start, stop, step)

    def _vectors_of(self, access: Access, point: Point, widths: list[int]) -> list[Items]:
        """None, unless it is a fixed part of the row's own memory."""
        if access.home not in (STEP, CALL) or access.lookup or access.slide:
            return []
        items = ((access.home, item) for item in self._items(access, point, sum(widths)))
        return [tuple(itertools.islice(items, width)) for width in widths]

    def _load(self, access: Access, point: Point, widths: list[int]) -> Lanes:
        if not (vectors := list(map(self._row.latest, self._vectors_of(access, point, widths)))):
            return super()._load(access, point, widths)
        return vectors[0].of([vector.parts[0] for vector in vectors])

    def _store(self, access: Access, point: Point, value: Lanes) -> None:
        super()._store(access, point, value)
        vectors = self._vectors_of(access, point, value.widths)
        for items, own in zip(vectors, value.apart(), strict=False):
            self._row.stored |= {item: (own, lane) for lane, item in enumerate(items)}
