"""A plan's axes as kernels hold them."""

from typing import NamedTuple

from numbakit.compiler.jit import helper
from numbakit.compiler.pointer import Ints
from numbakit.compiler.unboxing import kept
from numbakit.indexmath import AXIS_FIELDS, Axes, inner_strides, locate
from numbakit.plans.axes import Axis, count_elements


class Grid(NamedTuple):
    axes: Axes
    rank: int
    points: int


def grid_of(axes: list[Axis]) -> Grid:
    """The list must not change afterwards."""
    return Grid(kept(axes), len(axes), count_elements(axes))


@helper
def point_at(grid: Grid, position: int) -> tuple[int, int, int, int]:
    return locate(grid.axes, grid.rank, position)


@helper
def steps_of(grid: Grid) -> tuple[int, int, int]:
    return inner_strides(grid.axes, grid.rank)


@helper
def count_to(grid: Grid, position: int, counters: Ints) -> None:
    """Note where `position` lies on each axis, for `next_run`."""
    for axis in range(grid.rank - 1, 0, -1):
        position, counters[axis] = divmod(position, grid.axes[axis * AXIS_FIELDS])
    counters[0] = position


@helper
def next_run(
    grid: Grid, counters: Ints, first: int, second: int, third: int
) -> tuple[int, int, int, int]:
    """`point_at` with no division, from the offsets one step past the end of an innermost run."""
    axes, at = grid.axes, (grid.rank - 1) * AXIS_FIELDS
    run = axes[at]
    while at:
        size, outer = axes[at], at - AXIS_FIELDS
        first += axes[outer + 1] - size * axes[at + 1]
        second += axes[outer + 2] - size * axes[at + 2]
        third += axes[outer + 3] - size * axes[at + 3]
        count = counters[outer // AXIS_FIELDS] + 1
        counters[outer // AXIS_FIELDS] = count if count < axes[outer] else 0
        at = 0 if count < axes[outer] else outer
    return run, first, second, third
