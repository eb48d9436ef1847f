"""How kernels walk a plan's axes, and the loop that moves words along them."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from numbakit.backends.cuda.access import WIDEST, Access, loader, storer, words
from numbakit.backends.cuda.kernels import helper
from numbakit.compiler.building import once
from numbakit.indexmath import NARROW_FIELDS, locate, locate_narrow, prepare_divisor
from numbakit.plans.axes import Axis, count_elements, merge_axes

IN_FLIGHT = 4  # loads that a thread starts before it stores, to hide their latency
_MOST_UNROLLED = 4
_NARROW_LIMIT = 2**31


class Walk(NamedTuple):
    """A kernel's way through an axis table, whose first two strides count `unit` bytes."""

    is_narrow: bool
    rank: int  # if not 0, the kernel keeps this many axes in registers
    unit: int

    @classmethod
    def over(cls, tables: Sequence[list[Axis]], unit: int = 1) -> "Walk":
        """The fastest that serves all of these."""
        for axes in tables:
            spans = [sum((axis[0] - 1) * abs(axis[n]) for axis in axes) for n in (1, 2, 3)]
            farthest = max(count_elements(axes), spans[0] // unit, spans[1] // unit, spans[2])
            if farthest >= _NARROW_LIMIT:
                return cls(False, 0, unit)
        rank = max(map(len, tables))
        return cls(True, rank if rank <= _MOST_UNROLLED else 0, unit)

    def table(self, axes: list[Axis]) -> list[int]:
        rows: list[int] = []
        for size, first, second, third in [(1, 0, 0, 0)] * (self.rank - len(axes)) + axes:
            rows += size, first // self.unit, second // self.unit, third
            rows += prepare_divisor(size) if self.is_narrow else ()
        return rows

    def __str__(self) -> str:
        return f"{32 if self.is_narrow else 64}bit_rank{self.rank}_by{self.unit}"


@once
def walker(walk: Walk) -> tuple[Callable[..., Any], Callable[..., Any]]:
    """`open_axes(address)`, and `find(axes, rank, position)` for the three offsets in bytes."""
    is_narrow, fixed_rank, unit = walk

    def find_narrow(axes: Any, rank: int, position: int) -> tuple[int, int, int]:
        first, second, third = locate_narrow(axes, fixed_rank if fixed_rank else rank, position)
        return first * unit, second * unit, third + 0

    def find_wide(axes: Any, rank: int, position: int) -> tuple[int, int, int]:
        _, first, second, third = locate(axes, rank, position)
        return first * unit, second * unit, third

    in_registers = Access(np.dtype(np.int64), fixed_rank * NARROW_FIELDS, 8)
    open_axes = loader(in_registers) if fixed_rank else words
    return open_axes, helper(find_narrow if is_narrow else find_wide)


@once
def mover(fetch: Callable[..., Any], word: Access) -> Callable[..., None]:
    """`move(job, first, step, stop)`, where `fetch(job, position)` gives an address and a word."""
    store = storer(word)

    @helper
    def move(job: Any, position: int, step: int, stop: int) -> None:
        while position < stop:
            # One that is past the end is fetched again instead, since a branch would wait.
            second = position + step if position + step < stop else position
            third = second + step if second + step < stop else second
            fourth = third + step if third + step < stop else third
            a, b = fetch(job, position), fetch(job, second)
            c, d = fetch(job, third), fetch(job, fourth)
            for address, value in (a, b, c, d):
                store(address, value)
            position += IN_FLIGHT * step

    return move


def widest_unit(axes: list[Axis], *sizes: int) -> int:
    """The most bytes in one load that divide the first two strides, and these sizes."""
    return math.gcd(WIDEST, *sizes, *(stride for axis in axes for stride in axis[1:3]))


def in_units(axes: list[Axis], width: int, unit: int) -> list[Axis]:
    """Axes that visit every unit of the `width` bytes at each point."""
    return merge_axes([*axes, (width // unit, unit, unit, 0)])
