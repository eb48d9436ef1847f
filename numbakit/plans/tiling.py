"""The checks and the plans of tile and its gradient.

Both see the tiled array as having two axes for each of the input's: (m0, n0, m1, n1, ...), for
multiples m and sizes n.
"""

import math
import sys
from collections.abc import Sequence

from numbakit.core.errors import BadValueError
from numbakit.core.marks import planner
from numbakit.core.scalars import Shape
from numbakit.plans.axes import Axis, check_addressable, merge_axes
from numbakit.plans.strided import STAGED_BYTES, SumPlan, plan_sum

_LONG_RUN = 512


def _padded(values: Sequence[int], rank: int, axis: int) -> int:
    """`values[axis]`, once leading 1s have made them `rank` long."""
    return values[axis - rank] if rank - axis <= len(values) else 1


@planner
def tiled_shape(shape: Shape, multiples: Shape, itemsize: int) -> Shape:
    for multiple in multiples:
        if multiple < 0:
            raise BadValueError("multiples = {} has a negative number", tuple(multiples))
    rank, tiled = max(len(shape), len(multiples)), []
    for n in range(rank):
        multiple, size = _padded(multiples, rank, n), _padded(shape, rank, n)
        if size > 1 and multiple > sys.maxsize // size:
            message = "multiples = {} make shape {} too large to address"
            raise BadValueError(message, tuple(multiples), tuple(shape))
        tiled.append(multiple * size)
    check_addressable(tiled, itemsize)
    return tuple(tiled)


@planner
def check_gradient(grad: Shape, multiples: Shape, shape: Shape, itemsize: int) -> None:
    check_addressable(shape, itemsize)
    tiled = tiled_shape(shape, multiples, itemsize)
    if grad != tiled:
        message = "grad has shape {}, but multiples = {} tile shape {} to {}"
        raise BadValueError(message, tuple(grad), tuple(multiples), tuple(shape), tuple(tiled))


@planner
def in_stages(shape: Shape, multiples: Shape, itemsize: int) -> tuple[Shape, Shape]:
    """Multiples that first make short rows long, if that pays, and those that then remain."""
    first, run, outer = len(multiples), itemsize, list(multiples)
    while first > 0 and run < _LONG_RUN:
        first -= 1
        run *= multiples[first] * _padded(shape, len(multiples), first)
        outer[first] = 1
    count = math.prod(multiples[first:])
    size = count * math.prod(shape) * itemsize
    if count > 1 and math.prod(outer) >= 4 and 0 < size <= STAGED_BYTES:
        return multiples[first:], tuple(outer)
    return multiples[:0], multiples


def tile_axes(shape: Shape, strides: Shape, multiples: Shape, tiled_strides: Shape) -> list[Axis]:
    """Those of the copy from an array to its tiling."""
    rank, axes = len(tiled_strides), []
    for n, stride in enumerate(tiled_strides):
        size = _padded(shape, rank, n)
        axes.append((_padded(multiples, rank, n), size * stride, 0, 0))
        axes.append((size, stride, _padded(strides, rank, n), 0))
    return axes


def plan_tile_sum(
    tiled: Shape, tiled_strides: Shape, multiples: Shape, shape: Shape, strides: Shape
) -> SumPlan:
    """For a tiling that is not empty. Its axes are taken in the order of its memory."""
    # A broadcast axis counts as the outermost.
    outer_first = sorted([(-abs(step or sys.maxsize), n) for n, step in enumerate(tiled_strides)])
    rank, sizes, source, result = len(tiled), [], [], []
    for _, n in outer_first:
        size = _padded(shape, rank, n)
        sizes.extend([_padded(multiples, rank, n), size])
        source.append((tiled[n], tiled_strides[n], 0, 0))
        result.append((size, _padded(strides, rank, n), 0, 0))
    is_summed = [n % 2 == 0 for n in range(2 * rank)]
    return plan_sum(sizes, is_summed, merge_axes(source), merge_axes(result))
