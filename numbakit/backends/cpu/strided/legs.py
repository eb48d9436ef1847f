"""Running several `CopyPlan`s as one job.

The job is cut into *blocks*, and a block takes the same fraction of every leg. Legs that interleave
in memory, as the parts of a concat do, then meet in the cache: the whole is passed over once.
"""

from typing import NamedTuple

from numba import types

from numbakit.backends.cpu import threads
from numbakit.backends.cpu.grids import point_at
from numbakit.backends.cpu.strided import routes
from numbakit.backends.cpu.strided.movers import Loop
from numbakit.compiler.frame import Kept, numba_type
from numbakit.compiler.jit import routine
from numbakit.compiler.pointer import Ints, found_at, pointer_to
from numbakit.compiler.unboxing import kept
from numbakit.core.host import Kernel
from numbakit.core.marks import procedure
from numbakit.indexmath import ALL_GOOD
from numbakit.plans.axes import count_elements
from numbakit.plans.strided import CopyPlan

_BLOCK_BYTES = 128 << 10
_VISIT_BYTES = 512  # the least that repays turning to a leg
_MOST_BLOCK_BITS = 20  # so that a count of items times a block's number fits 64 bits


class _Placed(NamedTuple):
    """A leg, between two of the call's arrays."""

    loop: int
    target: int
    target_at: int
    source: int
    source_at: int


class _Job(NamedTuple):
    legs: Ints
    leg_count: int
    block_bits: int


class _Call(NamedTuple):
    job: Kept[_Job]  # the arrays' addresses follow


@procedure
def _joined(plans: list[CopyPlan], first: int) -> int:
    """How many plans, from this one on, are to run as one."""
    plan, count = plans[first], 1
    most = min(routes.most_joined(plan.axes, plan.width), len(plans) - first)
    while count < most:
        other, beside = plans[first + count], plan.target_at + count * plan.width
        wanted = plan.width, plan.target, beside, plan.source + count, plan.source_at
        given = other.width, other.target, other.target_at, other.source, other.source_at
        if given != wanted or other.axes != plan.axes:
            break
        count += 1
    return count


@procedure
def strided_copy(plans: list[CopyPlan]) -> Kernel:
    legs, work, total, least_block, first = [], 0.0, 0, 0, 0
    while first < len(plans):
        plan, count = plans[first], _joined(plans, first) if first + 1 < len(plans) else 1
        size = count_elements(plan.axes) * plan.width * count
        if size:
            total += size
            least_block += min(max(8 * plan.width, _VISIT_BYTES) * count, 32 * _VISIT_BYTES)
            for leg in routes.route(tuple(plan.axes), plan.width, count):
                target_at = plan.target_at + leg.target_at
                source_at = plan.source_at + leg.source_at
                legs.append(_Placed(leg.loop, plan.target, target_at, plan.source, source_at))
                work += leg.work
        first += count
    workers = threads.most_workers(work)
    block = max(_BLOCK_BYTES if len(legs) <= 8 else _BLOCK_BYTES // 4, least_block)
    blocks = max(total // block if len(legs) > 1 else 1, 16 * workers if workers > 1 else 1)
    bits = 0
    while blocks >> (bits + 1) and bits < _MOST_BLOCK_BITS:
        bits += 1
    return threads.bind(copy_walker(), _Job(kept(legs), len(legs), bits), workers)


@routine
def copy_walker() -> threads.KernelRoutine:
    placed, loop_type = numba_type(_Placed), numba_type(Loop)
    leg_words = placed.words

    def walk(call: _Call, part: int, parts: int) -> int:
        job, bits, arrays = call.job, call.job.block_bits, pointer_to(types.int64, call) + 1
        block, last_block = (part << bits) // parts, ((part + 1) << bits) // parts
        while block < last_block:
            next_block = last_block if job.leg_count == 1 else block + 1
            for n in range(job.leg_count):
                leg = found_at(placed, job.legs + n * leg_words)
                loop, sources = found_at(loop_type, leg.loop), arrays + leg.source
                target = pointer_to(types.uint8, arrays[leg.target] + leg.target_at)
                source = pointer_to(types.uint8, sources[0] + leg.source_at)
                items = loop.outer.points * loop.columns
                item, stop = (items * block) >> bits, (items * next_block) >> bits
                while item < stop:
                    row, column, columns = 0, item, stop - item
                    if item >= loop.columns:
                        row = item // loop.columns
                        column -= row * loop.columns
                    rows, to, of, _ = point_at(loop.outer, row)
                    if column or columns <= loop.columns:
                        rows = 1
                    elif rows * loop.columns > columns:
                        rows = columns // loop.columns
                    if columns > loop.columns - column:
                        columns = loop.columns - column
                    to, of = to + column * loop.target_step, of + column * loop.source_step
                    loop.mover(loop, target + to, source + of, rows, columns, sources)
                    item += rows * columns
            block = next_block
        return ALL_GOOD

    return walk
