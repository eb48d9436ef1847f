"""A loop nest as vector code. One of its axes runs across the lanes of the vectors."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

from numbakit.backends.cpu.rnn import elementary
from numbakit.cells.graph import PRIMITIVES, Node, ordered
from numbakit.cells.primitives import FUNCTION_COST
from numbakit.cells.program import Access, Nest
from numbakit.compiler.emitting import Function
from numbakit.compiler.operands import Lanes, Word
from numbakit.compiler.target import lanes
from numbakit.indexmath import ceil_div

Number = Any  # an integer, or a `Word` while code is written
Point = dict[int, Number]  # by axis

_LONG_SUM = 8  # items, from which it pays to add across the lanes


class Row(Protocol):
    """What a nest needs of the kernel around it."""

    function: Function
    library: Any  # the elementary functions
    shares: tuple[Word, Word] | None  # if the kernel goes by units: which share, of how many
    is_rushed: bool
    step: Word
    turn: Number  # of a loop inside the step

    def loop(self, *bounds: Any) -> Iterator[Word]: ...

    def address(self, place: int) -> Word: ...

    def fetch_ahead(self, place: int, addresses: Sequence[Word]) -> None: ...


def lane_axis(nest: Nest, width: int) -> int | None:
    """For a fold this follows from its shape alone, since it decides the order of a sum."""
    shape, last = nest.shape, len(nest.shape) - 1
    if (store := nest.stores[0]).adds:
        return next((n for n in range(last, -1, -1) if _stride(store.target, n) == 1), None)
    free = [axis for axis, is_serial in enumerate(nest.serial) if not is_serial]
    if nest.serial[last] and shape[last] >= min(_LONG_SUM, math.prod(shape[n] for n in free)):
        return last
    return min(reversed(free), key=lambda axis: cost_of(nest, axis, width))


def cost_of(nest: Nest, axis: int | None, width: int) -> int:
    """In additions of vectors that have this many lanes."""
    size = 1 if axis is None else nest.shape[axis]
    scattered = sum(_stride(each, axis) not in (0, 1) for each in nest.accesses())
    each = sum(node.primitive.cost for node in nest.nodes if node.args) + len(nest.stores)
    return math.prod(nest.shape) // size * (ceil_div(size, width) * each + size * scattered)


def _stride(access: Access, axis: int | None) -> int | None:
    """None if each lane looks up a line of its own."""
    if axis is None:
        return 0
    return (
        None if access.lookup and access.lookup.source.at.strides[axis] else access.at.strides[axis]
    )


class NestWriter:
    def __init__(self, row: Row, nest: Nest) -> None:
        self._row, self._nest, self._function = row, nest, row.function
        self._lanes, self._size = lanes(row.function.dtype), row.function.dtype.itemsize
        self._panel, self._axis = 2 * self._lanes, lane_axis(nest, self._lanes)
        self._folds = [store for store in nest.stores if store.fold]
        self._ops = [PRIMITIVES[store.fold].fold[0] for store in self._folds]

    def write(self) -> None:
        nest, axis = self._nest, self._axis
        others = [n for n in range(len(nest.shape)) if n != axis]
        inner = [n for n in others if nest.serial[n] and self._folds]
        for point in self._points([n for n in others if n not in inner], {}):
            if self._folds and axis is not None and nest.serial[axis]:
                self._fold_across_lanes(point, inner, axis)
                continue
            for own, widths in self._vectors(point):
                totals = self._neutral(widths)
                for each in self._points(inner, own, totals):
                    self._add(totals, self._body(each, widths))
                for store, total in zip(self._folds, totals, strict=True):
                    self._store(store.target, own, total)

    def _points(self, axes: list[int], point: Point, carried: Any = ()) -> Iterator[Point]:
        if not axes:
            yield point
            return
        for index in self._range(0, self._nest.shape[axes[0]], 1, carried):
            yield from self._points(axes[1:], point | {axes[0]: index}, carried)

    def _range(self, start: int, stop: int, step: int, carried: Any = ()) -> Any:
        if stop - start <= step:
            return range(start, stop, step)
        return self._row.loop(start, self._function.word(stop), step, carried)

    def _widths(self, count: int) -> list[int]:
        """Those of the vectors for `count` items."""
        return [min(self._lanes, count - start) for start in range(0, count, self._lanes)]

    def _vectors(self, point: Point) -> Iterator[tuple[Point, list[int]]]:
        """Along the lanes' axis. Whole panels go through a loop, and the rest follows it."""
        if (axis := self._axis) is None:
            yield point, [1]
            return
        size, panel, shares = self._nest.shape[axis], self._panel, self._row.shares
        looped = size // panel * panel if shares or size > 2 * panel else 0
        start, stop = self._share_of(size, looped, *shares) if shares else (0, looped)
        run: Any = self._row.loop if shares else self._range
        if looped > panel and self._has_long_chains():
            middle = start + (stop - start) // (2 * panel) * (2 * panel)
            for unit in run(start, middle, 2 * panel):
                yield point | {axis: unit}, self._widths(2 * panel)
            start = middle
        for unit in run(start, stop, panel) if looped else ():
            yield point | {axis: unit}, self._widths(panel)
        if size > looped:
            is_last = shares and (shares[0] + 1).equals(shares[1])
            with self._function.only_if(is_last) if is_last else contextlib.nullcontext():
                yield point | {axis: looped}, self._widths(size - looped)

    def _share_of(self, size: int, looped: int, share: Word, shares: Word) -> tuple[Any, Any]:
        """As `indexmath.share` has it, among the first `looped` units."""
        panels = ceil_div(size, self._panel)
        start, stop = ((share + n) * panels // shares * self._panel for n in (0, 1))
        return start, stop.equals(looped + self._panel).select(looped, stop)

    def _has_long_chains(self) -> bool:
        """Of instructions that wait for each other: two vectors then leave a core half idle."""
        functions = sum(node.primitive.cost >= FUNCTION_COST for node in self._nest.nodes)
        is_long = functions > self._row.is_rushed or bool(self._folds)
        return self._row.library is elementary and is_long

    def _fold_across_lanes(self, point: Point, inner: list[int], axis: int) -> None:
        size, panel = self._nest.shape[axis], self._panel
        looped = size // panel * panel if size > 2 * panel else 0
        blocks = [self._widths(count) for count in (panel * bool(looped), size - looped) if count]
        totals, count = [total for each in blocks for total in self._neutral(each)], len(self._ops)
        for each in self._points(inner, point, totals):
            for unit in self._range(0, looped, panel, totals):
                self._add(totals, self._body(each | {axis: unit}, blocks[0]))
            if size > looped:
                self._add(
                    totals, self._body(each | {axis: looped}, blocks[-1]), len(totals) - count
                )
        for n, (store, op) in enumerate(zip(self._folds, self._ops, strict=True)):
            self._store(store.target, point, self._folded(op, totals[n::count]))

    def _folded(self, op: str, totals: list[Lanes]) -> Lanes:
        return folded(op, [vector for total in totals for vector in total.apart()])

    def _number(self, number: float, widths: list[int]) -> Lanes:
        return self._function.number(number, widths)

    def _neutral(self, widths: list[int]) -> list[Lanes]:
        starts = (PRIMITIVES[store.fold].fold[1] for store in self._folds)
        return [_Neutral(self._number(start, widths)) for start in starts]

    def _add(self, totals: list[Lanes], values: list[Lanes], first: int = 0) -> None:
        for n, (op, value) in enumerate(zip(self._ops, values, strict=True), first):
            totals[n] = value if type(totals[n]) is _Neutral else computed(op, totals[n], value)

    def _body(self, point: Point, widths: list[int]) -> list[Lanes]:
        """Compute and store some vectors, and return the values that remain to be folded."""
        values: dict[Node, Lanes] = {}
        for store in self._nest.stores:
            for node in ordered([store.value], values.__contains__):
                if node not in values:
                    values[node] = self._value(node, [values[a] for a in node.args], point, widths)
            if store.adds:
                self._store(
                    store.target,
                    point,
                    self._load(store.target, point, widths) + values[store.value],
                )
            elif not store.fold:
                self._store(store.target, point, values[store.value])
        return [values[store.value] for store in self._folds]

    def _value(self, node: Node, args: list[Lanes], point: Point, widths: list[int]) -> Lanes:
        if node.op == "number":
            return self._number(node.settings[0], widths)
        if node.op == "load":
            return self._load(node.settings[0], point, widths)
        if args[0].widths == [1] and node.primitive.cost >= FUNCTION_COST:
            # A lone item's bits and masks would take a detour through the integer registers.
            wide = node.primitive.code(
                self._row.library, *(each.spread([16 // self._size]) for each in args)
            )
            return wide.mixed(wide, [0])
        return node.primitive.code(self._row.library, *args)

    def _load(self, access: Access, point: Point, widths: list[int]) -> Lanes:
        function, stride = self._function, _stride(access, self._axis)
        if stride == 0:
            return function.splat(self._address(access, point)(0), widths)
        if stride == 1:
            return function.load(self._vector_addresses(access, point, widths), widths)
        return function.gather(list(map(self._address(access, point), range(sum(widths)))), widths)

    def _store(self, access: Access, point: Point, value: Lanes) -> None:
        if value.width == 1 or _stride(access, self._axis) == 1:
            value.store(self._vector_addresses(access, point, value.widths))
        else:
            value.scatter(list(map(self._address(access, point), range(value.width))))

    def _vector_addresses(self, access: Access, point: Point, widths: list[int]) -> list[Word]:
        first, gates, gate = self._address(access, point)(0), access.gates, access.gate
        columns = (n * self._lanes * gates + gate * width for n, width in enumerate(widths))
        addresses = [first + column * self._size if column else first for column in columns]
        self._row.fetch_ahead(access.home, addresses)
        return addresses

    def _position(self, access: Access, point: Point, scale: int = 1) -> Number:
        """Of its first lane in a row, times `scale`."""
        moves = [(index, access.at.strides[axis] * access.gates) for axis, index in point.items()]
        moves += (
            (self._row.step, access.slide),
            (self._row.turn, access.turn),
            (1, access.at.offset),
        )
        fixed = sum(index * stride for index, stride in moves if type(index) is int) * scale
        moving = [
            index * (stride * scale) for index, stride in moves if stride and type(index) is Word
        ]
        return sum(moving[1:], moving[0]) + fixed if moving else fixed

    def _items(self, access: Access, point: Point, count: int) -> list[Number]:
        """The positions in a row of so many lanes."""
        first, stride = (
            self._position(access, point),
            0 if self._axis is None else access.at.strides[self._axis],
        )
        return [first + lane * stride if lane * stride else first for lane in range(count)]

    def _address(self, access: Access, point: Point) -> Callable[[int], Word]:
        """By lane."""
        at, lookup, size = access.at, access.lookup, self._size
        first = self._row.address(access.home) + self._position(access, point, size)
        stride = 0 if self._axis is None else at.strides[self._axis] * size
        if not lookup:
            return lambda lane: first + lane * stride if lane else first
        index = self._address(lookup.source, point)
        return lambda lane: (
            first
            + self._function.line(index(lane), lookup.lines) * (lookup.stride * size)
            + lane * stride
        )


class _Neutral(Lanes):
    """What a fold starts from, which its first term can simply replace."""

    def __init__(self, lanes: Lanes) -> None:
        super().__init__(lanes.builder, lanes.dtype, lanes.parts)


def computed(op: str, *args: Lanes) -> Lanes:
    return PRIMITIVES[op].code(elementary, *args)


def in_pairs(op: str, terms: list[Lanes]) -> Lanes:
    while len(terms) > 1:
        terms = [*terms[2:], computed(op, *terms[:2])]
    return terms[0]


def folded(
    op: str,
    vectors: list[Lanes],
    width_of: Callable[[Lanes], int] = lambda vector: vector.width,
    halves: Callable[[Lanes], list[Lanes]] = Lanes.halves,
) -> Lanes:
    """One item from vectors of any lengths: the longest are combined, and then halved."""
    while True:
        width = max(map(width_of, vectors))
        longest = in_pairs(op, [each for each in vectors if width_of(each) == width])
        if width == 1:
            return longest
        vectors = [*halves(longest), *(each for each in vectors if width_of(each) < width)]
