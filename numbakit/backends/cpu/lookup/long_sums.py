"""Sums with too many terms for float32, in which 2**24 + 1 is 2**24.

The lookups are planned as if for a contiguous float32 target. A `WIDENED` mover doubles its offsets
there, and so adds to float64 sums of the same shape, which are then rounded into the real target.
"""

import math
from typing import NamedTuple

import numpy as np
from numba import types

from numbakit.backends.cpu import threads
from numbakit.backends.cpu.grids import Grid, grid_of, point_at, steps_of
from numbakit.compiler.frame import Kept
from numbakit.compiler.jit import routine
from numbakit.compiler.pointer import CACHE_LINE, Bytes, pointer_to
from numbakit.compiler.vector import load, store
from numbakit.core.dtypes import addend_dtype, float64
from numbakit.core.host import Array
from numbakit.core.marks import procedure, remembered
from numbakit.indexmath import ALL_GOOD, SUM, ceil_div, share
from numbakit.plans.axes import merge_axes
from numbakit.plans.strided import own_axes

MOST_TERMS = 1 << 22
_SINGLE_BYTES, _LINE_LANES = 4, CACHE_LINE // 8


def are_needed(dtype: np.dtype, fold: int, terms: int) -> bool:
    return terms > MOST_TERMS and fold == SUM and _adds_singles(dtype) > 0


@remembered
def _adds_singles(dtype: np.dtype) -> int:
    return int(addend_dtype(dtype) == np.float32)


@procedure
def zeros_for(target: Array, copies: int) -> Array:
    """A row of sums for each copy of the target, with a cache line between them."""
    lanes = math.prod(target.shape) * target.itemsize // _SINGLE_BYTES
    return np.zeros((copies, (ceil_div(lanes, _LINE_LANES) + 1) * _LINE_LANES), float64())


class _Rounding(NamedTuple):
    target: Grid
    copies: int
    copy_lanes: int
    replaces: bool


class _Call(NamedTuple):
    job: Kept[_Rounding]
    target: Bytes
    sums: Bytes


@routine
def sum_rounder() -> threads.KernelRoutine:
    def deliver(call: _Call, part: int, parts: int) -> int:
        job, sums = call.job, pointer_to(types.float64, call.sums)
        (lane, last), step = share(job.target.points, 1, part, parts), steps_of(job.target)[0]
        while lane < last:
            run, at, _, _ = point_at(job.target, lane)
            for n in range(run if run < last - lane else last - lane):
                place, total = call.target + (at + n * step), 0.0
                for copy in range(job.copies):
                    total += sums[copy * job.copy_lanes + lane + n]
                if job.replaces:
                    store(place, np.float32(total))
                elif total != 0:  # the others keep their bits
                    store(place, np.float32(load(types.float32, place) + total))
            lane += run
        return ALL_GOOD

    return deliver


@procedure
def round_into(target: Array, sums: Array, replaces: bool) -> None:
    reals = [(target.itemsize // _SINGLE_BYTES, _SINGLE_BYTES, 0, 0)]
    grid = grid_of(merge_axes(own_axes(target.shape, target.strides) + reals))
    job = _Rounding(grid, sums.shape[0], sums.shape[1], replaces)
    threads.bind(sum_rounder(), job, threads.most_workers(math.prod(sums.shape)))((target, sums))
