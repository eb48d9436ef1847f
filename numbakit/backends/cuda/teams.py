"""How the blocks of a loop's kernel share the work, and how they meet.

A *team* of blocks takes some rows of the batch through all steps. Its *members* share the units,
and meet after each stage. More members leave each less of the weights, but a lone one never waits.
"""

import functools
import threading
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

from llvmlite import ir
from numba.cuda import types

from numbakit.backends.cuda.access import WIDEST, words
from numbakit.backends.cuda.kernels import BLOCK, WARP, builtin
from numbakit.backends.cuda.nests import takes_a_block, width_of
from numbakit.backends.cuda.products import SEGMENT
from numbakit.backends.cuda.queues import Card
from numbakit.cells.program import Nest, Product, Stage
from numbakit.indexmath import ceil_div

# Rows and columns, by the size of an item. Larger ones would not fit the registers.
_TILES = {4: [(1, 2), (1, 16), (4, 4), (8, 8)], 8: [(1, 2), (1, 16), (4, 4)]}
# Estimates, in a processor's cycles.
_MEETING, _TRIP_TO_MEMORY, _LAUNCH = 1800, 500, 20_000
_BYTES_A_CYCLE = 24  # from the second-level cache to one processor
# Some 40 ms. A display's watchdog ends a launch after 2 s, and float64 can be 30 times slower.
_LONGEST_LAUNCH = 1 << 26


class Share(NamedTuple):
    """A member's share of a product."""

    units: int
    tile: tuple[int, int]
    batch: int  # the rows that it stages at a time
    line: int
    panel_bytes: int
    cycles: float


class Plan(NamedTuple):
    teams: int
    rows: int  # of each
    members: int
    shares: tuple[Share, ...]
    is_resident: bool
    cycles: float

    @property
    def staged_bytes(self) -> int:
        return max((share.batch * share.line for share in self.shares), default=0)

    @property
    def panel_bytes(self) -> int:
        return sum(share.panel_bytes for share in self.shares)


def spans_of(steps: int, cycles: float) -> list[tuple[int, int]]:
    """The steps of each launch, if one step takes so many cycles."""
    most = max(int(_LONGEST_LAUNCH // max(cycles, 1)), 1)
    return [(first, min(first + most, steps)) for first in range(0, steps, most)]


def unit_bits(width: int, members: int) -> int:
    """A member has two to this power of the units, so that finding one needs no division."""
    return (ceil_div(width, members) - 1).bit_length()


def _pieces(stages: Sequence[Stage]) -> int:
    """The products and nests of a step, each of which would be a launch of its own."""
    return len(products_of(stages)) + sum(len(nests_of(stage)) for stage in stages)


def is_crowded(stages: Sequence[Stage]) -> bool:
    """Whether the addresses of all its products and nests would fill the registers."""
    return _pieces(stages) > 3


def tiles_for(stages: Sequence[Stage], itemsize: int) -> list[tuple[int, int]]:
    return _TILES[itemsize][: 3 if is_crowded(stages) else None]


def products_of(stages: Sequence[Stage]) -> list[Product]:
    return [product for stage in stages for product in stage.products]


def nests_of(stage: Stage) -> list[Nest]:
    return [each for each in stage.kernel.work if isinstance(each, Nest)] if stage.kernel else []


class _Layout(NamedTuple):
    members: int
    rows: int  # of a team
    itemsize: int
    is_resident: bool

    def line(self, product: Product) -> int:
        return ceil_div(product.depth * self.itemsize, SEGMENT) * SEGMENT

    def columns(self, product: Product, multiple: int) -> int:
        units = min(1 << unit_bits(product.units, self.members), product.units)
        return ceil_div(units * product.result.gates, multiple) * multiple

    def share(self, product: Product, tile: tuple[int, int], room: int) -> Share | None:
        """With `room` for its staged rows, and for the columns that only fill the last tile."""
        (height, width), line = tile, self.line(product)
        columns = self.columns(product, width)
        room -= self.is_resident * (columns - self.columns(product, 1)) * line
        if (most_rows := room // (height * line) * height) <= 0:
            return None
        batches = ceil_div(self.rows, most_rows)
        batch = ceil_div(self.rows, batches * height) * height
        # Each of a processor's four schedulers has two warps, and all wait for one shared memory.
        loads, sums = 32 * (height + width), 2 * WIDEST // 4 * height * width
        one_tile = line // SEGMENT * (max(loads, sums) + 40) + 8 * height * width + 200
        rounds = ceil_div(batch // height * columns // width, BLOCK // WARP)
        fetched = (
            self.rows + (not self.is_resident) * ceil_div(self.rows, height) * columns
        ) * line
        cycles = batches * (rounds * one_tile + _TRIP_TO_MEMORY)
        units = 1 << unit_bits(product.units, self.members)
        return Share(units, tile, batch, line, columns * line, cycles + fetched / _BYTES_A_CYCLE)

    def nest_cycles(self, stage: Stage) -> int:
        trips, own_rows = 0, ceil_div(self.rows, self.members)
        for nest in nests_of(stage):
            if takes_a_block(nest):
                trips += own_rows * (ceil_div(width_of(nest), BLOCK) + 2)
            elif stage.kernel and stage.kernel.by_units:
                trips += ceil_div(self.rows << unit_bits(width_of(nest), self.members), BLOCK)
            else:
                trips += ceil_div(own_rows << unit_bits(width_of(nest), 1), BLOCK)
        return trips * _TRIP_TO_MEMORY


def _plan(stages: Sequence[Stage], layout: _Layout, rows: int, room: int) -> Plan | None:
    products, shares = products_of(stages), []
    if layout.is_resident:
        room -= sum(layout.columns(each, 1) * layout.line(each) for each in products)
    for product in products:
        tiles, own_room = tiles_for(stages, layout.itemsize), room // len(products)
        fitting = filter(None, (layout.share(product, tile, own_room) for tile in tiles))
        if not (share := min(fitting, key=lambda share: share.cycles, default=None)):
            return None
        shares.append(share)
    cycles = sum(share.cycles for share in shares) + sum(map(layout.nest_cycles, stages))
    cycles += (layout.members > 1) * len(stages) * _MEETING
    count = ceil_div(rows, layout.rows)
    return Plan(count, layout.rows, layout.members, tuple(shares), layout.is_resident, cycles)


def possible_plans(stages: Sequence[Stage], rows: int, itemsize: int, card: Card) -> list[Plan]:
    widest = max((product.units for product in products_of(stages)), default=1)
    found = []
    for members in {ceil_div(widest, 1 << bits) for bits in range(widest.bit_length() + 1)}:
        if members <= card.processors:
            team_rows = ceil_div(rows, card.processors // members)
            for is_resident in (True, False):
                layout = _Layout(members, team_rows, itemsize, is_resident)
                found.append(_plan(stages, layout, rows, card.shared_bytes))
    return list(filter(None, found))


@functools.lru_cache(maxsize=1024)
def best_plan(stages: tuple[Stage, ...], rows: int, itemsize: int, card: Card) -> Plan | None:
    """None if a step takes so long that Python keeps ahead of it, with cuBLAS's faster products."""
    possible = possible_plans(stages, rows, itemsize, card)
    best = min(possible, key=lambda plan: plan.cycles, default=None)
    return best if best and best.cycles <= _pieces(stages) * _LAUNCH else None


_ARRIVE_AND_WAIT = """{
    .reg .pred is_early;
    .reg .u64 seen;
    red.release.gpu.global.add.u64 [$0], 1;
  WAIT:
    ld.acquire.gpu.global.u64 seen, [$0];
    setp.lt.u64 is_early, seen, $1;
    @is_early bra WAIT;
}"""
_counting = threading.Lock()


def _emit_meet(context: Any, builder: Any, signature: Any, args: Any) -> None:
    kind = ir.FunctionType(ir.VoidType(), [arg.type for arg in args])
    builder.asm(kind, _ARRIVE_AND_WAIT, "l,l,~{memory}", args, side_effect=True)


@builtin(lambda counter, arrivals: types.void, _emit_meet)
def meet(counter: int, arrivals: int) -> None:
    """Add to the counter, and wait until it has this many. What was written before is then seen."""
    with _counting:
        words(counter)[0] += 1
    while words(counter)[0] < arrivals:
        if errors := vars(threading.current_thread())["errors"]:
            raise errors[0]
        time.sleep(0)
