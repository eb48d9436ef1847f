"""A plan's axes as kernels hold them."""

from typing import NamedTuple

from numbakit.compiler.jit import helper
from numbakit.compiler.unboxing import kept
from numbakit.indexmath import Axes, inner_strides, locate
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
