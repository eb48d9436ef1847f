"""What engines run: a recurrence, divided into phases, stages and sweeps.

A chunk of steps goes through three *phases*: what needs no state, the loop over time, and what only
the outputs need. A *stage* is some matrix products and then a kernel, after which threads meet. A
kernel is some *sweeps*, each one loop along a row.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

from numbakit.cells.graph import Node

BEFORE, LOOP, AFTER = range(3)
NEUTRAL = {"add": 0.0, "maximum": -math.inf}  # what a fold starts from


class Slot(NamedTuple):
    """Where a value lies in the rows of a place.

    A product's columns may be *interleaved*: a vector of each of its `gates` for the first units,
    then for the next, and last the units that fill no vector. Some units are then some columns.
    """

    place: int
    offset: int
    gates: int = 1
    gate: int = 0


class Matrix(NamedTuple):
    node: Node  # (depth, gates * units)
    gates: int = 1  # to interleave
    is_inline: bool = False

    @property
    def size(self) -> int:
        return self.node.shape[0] * self.node.width


class Product(NamedTuple):
    operand: Slot
    result: Slot
    matrix: int  # among the program's
    depth: int
    units: int  # of each of the result's gates

    @property
    def width(self) -> int:
        return self.result.gates * self.units


class Store(NamedTuple):
    node: Node
    slot: Slot
    fold: str  # any pointwise operation that first reduces the row to one item


class Sweep(NamedTuple):
    """Its leaves are numbers, and a "load" or a "splat" of one item, whose setting is a `Slot`."""

    width: int
    stores: tuple[Store, ...]


@dataclass(frozen=True, eq=False)  # quick to hash
class Kernel:
    work: tuple[Product | Sweep, ...]  # small products are part of its code
    by_units: bool  # whether a share of the units needs only that share of the stage's products


class Stage(NamedTuple):
    products: tuple[Product, ...]
    kernel: Kernel | None


class Program(NamedTuple):
    phases: tuple[tuple[Stage, ...], ...]
    matrices: tuple[Matrix, ...]
    vectors: tuple[tuple[int, Node], ...]  # each with its offset
    widths: dict[int, int]  # of the rows of STEP, CHUNK and VECTORS
    pointwise_cost: int  # of a row's step, in additions


class Form(NamedTuple):
    """What an engine asks of a program."""

    is_one_step: bool = False  # then nothing gains by leaving the loop
    interleaves: bool = False
    inline_items: int = 0  # matrices with no more items together become part of the loop's kernel
