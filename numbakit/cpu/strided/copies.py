"""Running several `CopyPlan`s as one job.

The job is cut into *blocks*, and a block takes the same fraction of every leg. Legs that interleave
in memory, as the parts of a concat do, then meet in the cache: the whole is passed over once.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numba import types

from numbakit.cpu import threads
from numbakit.cpu.jit import frame_type, routine
from numbakit.cpu.llvm.frame import call, frame_at
from numbakit.cpu.llvm.pointer import Ints, address_of, pointer_to
from numbakit.cpu.strided.movers import Loop
from numbakit.cpu.strided.routes import joined_route, most_joined, route
from numbakit.indexmath import locate
from numbakit.ops.axes import count_elements
from numbakit.ops.strided import CopyKernel, CopyPlan

_LEG_WORDS = 5  # its loop, then an array's number and an offset for the target and the source
_BLOCK_BYTES = 128 << 10
_VISIT_BYTES = 512  # the least that repays turning to a leg
_MOST_BLOCKS = 1 << 20  # so that a count of items times a block's number fits 64 bits


class _Job(NamedTuple):
    legs: Ints
    leg_count: int
    block_bits: int
    # The arrays' addresses follow.


def _groups(plans: Sequence[CopyPlan]) -> Iterator[tuple[CopyPlan, int]]:
    """Each plan that begins a group, and how many plans the group has."""
    first = 0
    while first < len(plans):
        plan, count = plans[first], 1
        for other in plans[first + 1 : first + most_joined(plan.axes, plan.width)]:
            beside = plan.target_at + count * plan.width
            if other != plan._replace(target_at=beside, source=plan.source + count):
                break
            count += 1
        count = count if count == 8 else min(count, 4)  # each count is a kernel to compile
        yield plan, count
        first += count


def strided_copy(plans: Sequence[CopyPlan]) -> CopyKernel:
    rows, legs, total, least_block = [], [], 0, 0
    for (axes, width, target, target_at, source, source_at), count in _groups(plans):
        if size := count_elements(axes) * width * count:
            total += size
            least_block += min(max(8 * width, _VISIT_BYTES) * count, 32 * _VISIT_BYTES)
            key = tuple(axes), width
            for leg in route(*key) if count == 1 else joined_route(*key, count):
                at = target_at + leg.target_at, source_at + leg.source_at
                rows.append((leg.loop, target, at[0], source, at[1]))
                legs.append(leg)
    if not legs:
        return lambda arrays: None
    workers = threads.most_workers(sum(leg.work for leg in legs))
    block = max(_BLOCK_BYTES if len(legs) <= 8 else _BLOCK_BYTES // 4, least_block)
    blocks = total // block if len(legs) > 1 else 1
    blocks = min(max(blocks, 16 * workers if workers > 1 else 1), _MOST_BLOCKS)
    job = _Job(np.array(rows, np.int64), len(legs), blocks.bit_length() - 1)
    run = threads.runner(copy_walker(), workers)

    def kernel(arrays: tuple[Any, ...], keep_alive: Any = legs) -> int:
        return run(job + arrays)

    return kernel


@routine
def copy_walker() -> Callable[..., int]:
    loop_type, job_words = frame_type(Loop), len(_Job._fields)

    def walk(job: _Job, part: int, parts: int) -> int:
        arrays, bits = pointer_to(types.int64, address_of(job)) + job_words, job.block_bits
        block, last_block = (part << bits) // parts, ((part + 1) << bits) // parts
        while block < last_block:
            next_block = last_block if job.leg_count == 1 else block + 1
            leg, legs_left = job.legs, job.leg_count
            while legs_left:
                loop = frame_at(loop_type, leg[0])
                target, source = arrays[leg[1]] + leg[2], arrays[leg[3]] + leg[4]
                item, stop = (loop.items * block) >> bits, (loop.items * next_block) >> bits
                while item < stop:
                    row, column, columns = 0, item, stop - item
                    if item >= loop.columns:
                        row = item // loop.columns
                        column -= row * loop.columns
                    rows, to, of, _ = locate(loop.outer, loop.outer_rank, row)
                    if column or columns <= loop.columns:
                        rows = 1
                    elif rows * loop.columns > columns:
                        rows = columns // loop.columns
                    if columns > loop.columns - column:
                        columns = loop.columns - column
                    to, of = to + column * loop.target_step, of + column * loop.source_step
                    call(loop.mover, loop, target + to, source + of, rows, columns, arrays + leg[3])
                    item += rows * columns
                leg, legs_left = leg + _LEG_WORDS, legs_left - 1
            block = next_block
        return threads.DONE

    return walk
