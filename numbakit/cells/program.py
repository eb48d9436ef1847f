"""What engines run: a recurrence, divided into phases, stages and loop nests.

A chunk of steps goes through three *phases*: what needs no state, the loop over time, and what only
the outputs need. Around many chunks lie two more, for what is the same in all steps.

A *stage* is some matrix *products* and then a *kernel*, after which threads meet.
A kernel is one compiled function, which runs some *nests* on each row.
"""

import enum
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from numbakit.cells.graph import Node, ordered, replaced
from numbakit.cells.maps import IndexMap, Shape
from numbakit.cells.recurrence import NEXT_STATE, STATE
from numbakit.core.lazy import lazy


class Across(enum.Enum):
    """What the lanes of a kernel's vectors run across. Only a narrow step takes the last two."""

    UNITS = "units"
    ROWS = "rows"
    STEPS = "steps"  # in the loop over time: units, with the state in registers


class Lookup(NamedTuple):
    """Moves an access by a number of lines that lies in memory. One outside the table means 0."""

    source: "Access"  # of that number
    stride: int
    lines: int


class Access(NamedTuple):
    """The item that each point of a nest reads or writes.

    A product's columns may be *interleaved*: a vector of each of its `gates` for the first units,
    then for the next, and last the units that fill no vector. A thread's share of the units is then
    one run of columns.
    """

    home: Any  # a place; until storage is planned, the node whose items these are
    at: IndexMap
    lookup: Lookup | None = None
    gates: int = 1
    gate: int = 0
    slide: int = 0  # at each step
    turn: int = 0  # the same, at each turn of a `Loop`

    @property
    def extent(self) -> int:
        """How much of its home it may reach."""
        further = (self.lookup.lines - 1) * self.lookup.stride if self.lookup else 0
        return self.at.bounds[1] + further + 1

    def changed(self, change: Callable[["Access"], "Access"]) -> "Access":
        lookup = self.lookup and self.lookup._replace(source=change(self.lookup.source))
        return change(self)._replace(lookup=lookup)

    def with_index(self) -> list["Access"]:
        return [self, self.lookup.source] if self.lookup else [self]


def load(access: Access) -> Node:
    return Node("load", (), access.at.shape, access, has_rows=True)


class Store(NamedTuple):
    value: Node  # pointwise, down to numbers and loads
    target: Access
    fold: str = ""  # the primitive that reduces the axes along which the target does not move
    adds: bool = False  # to what the target holds, point by point
    phase: int | None = None  # as in a `Write`


class Nest(NamedTuple):
    """Loops around some stores. Its points are independent, except along its `serial` axes."""

    shape: Shape
    serial: tuple[bool, ...]
    stores: tuple[Store, ...]

    @property
    def nodes(self) -> list[Node]:
        return ordered(store.value for store in self.stores)

    @property
    def is_plain(self) -> bool:
        """One loop, whose points may be shared out."""
        return self.serial == (False,) and not self.stores[0].adds

    def reads(self) -> Iterator[Access]:
        for node in self.nodes:
            yield from node.settings[0].with_index() if node.op == "load" else ()
        yield from (store.target.lookup.source for store in self.stores if store.target.lookup)

    def accesses(self) -> list[Access]:
        return [*self.reads(), *(store.target for store in self.stores)]

    def changed(self, change: Callable[[Access], Access]) -> "Nest":
        loads = {n: load(n.settings[0].changed(change)) for n in self.nodes if n.op == "load"}
        values = replaced([store.value for store in self.stores], loads)
        pairs = zip(self.stores, values, strict=True)
        stores = (s._replace(value=value, target=s.target.changed(change)) for s, value in pairs)
        return self._replace(stores=tuple(stores))


class Matrix(NamedTuple):
    node: Node  # (depth, gates * units)
    gates: int = 1  # to interleave
    is_inline: bool = False

    @property
    def size(self) -> int:
        return self.node.size


class Product(NamedTuple):
    """Each line of the operand times a matrix."""

    operand: Access  # (lines, depth); if it is inline, each may be several axes
    result: Access  # (lines, gates * units)
    matrix: Any  # its number among the program's; until storage is planned, the `Matrix`
    is_inline: bool = False

    @property
    def lines(self) -> int:
        return self.result.at.shape[0]

    @property
    def depth(self) -> int:
        return self.operand.at.size // self.lines

    @property
    def width(self) -> int:
        return self.result.at.shape[1]

    @property
    def units(self) -> int:
        return self.width // self.result.gates

    def reads(self) -> list[Access]:
        return [self.operand]

    def accesses(self) -> list[Access]:
        return [self.operand, self.result]


class Loop(NamedTuple):
    """A loop inside a step."""

    turns: int
    work: tuple[Any, ...]  # products and nests; until it is scheduled, stores in place of those

    def reads(self) -> list[Access]:
        return [access for each in self.work for access in each.reads()]

    def accesses(self) -> list[Access]:
        return [access for each in self.work for access in each.accesses()]


Work = Product | Nest | Loop


def unlooped(work: Iterable[Work]) -> Iterator[tuple[int, Product | Nest]]:
    """Each product and nest, and how often it runs."""
    for each in work:
        if isinstance(each, Loop):
            yield from ((each.turns, own) for own in each.work)
        else:
            yield 1, each


@dataclass(frozen=True, eq=False)  # quick to hash
class Kernel:
    work: tuple[Work, ...]  # small products are part of its code
    by_units: bool  # whether a share of the units needs only that share of the stage's products
    lanes: Across = Across.UNITS
    in_registers: bool = False
    is_rushed: bool = False


class Stage(NamedTuple):
    products: tuple[Product, ...]
    kernel: Kernel | None


Phases = tuple[tuple[Stage, ...], ...]


@dataclass(frozen=True, eq=False)
class Program:
    phases: Phases
    matrices: tuple[Matrix, ...]
    vectors: tuple[tuple[int, Node], ...]  # each with its offset
    widths: dict[int, int]  # of the rows of CALL, STEP, CHUNK and VECTORS
    most_steps: int  # from its start to its end, after which its windows have slid too far
    plane: int  # if not 0, a row of CHUNK has this many steps of each item, side by side

    @lazy
    def swapped(self) -> int:
        """How much of the state changes places at each step."""
        targets = [store.target for nest in self.nests for store in nest.stores]
        ends = [each.extent for each in targets if each.home in (STATE, NEXT_STATE)]
        return max(ends) if any(each.home == NEXT_STATE for each in targets) else 0

    @lazy
    def kernels(self) -> list[Kernel]:
        return [stage.kernel for stages in self.phases for stage in stages if stage.kernel]

    @property
    def nests(self) -> list[Nest]:
        return [n for kernel in self.kernels for _, n in unlooped(kernel.work) if type(n) is Nest]


class Form(NamedTuple):
    """What an engine asks of a program."""

    is_one_step: bool = False  # then, or in one launch, nothing gains by leaving the loop
    interleaves: bool = False
    inline_items: int = 0  # matrices with no more items together become part of the loop's kernel
    is_packed: bool = False  # then a product may have several lines, and a state a window
    lanes: Across = Across.UNITS
    is_rushed: bool = False  # compiled in half the time, as a model is for each new shape
