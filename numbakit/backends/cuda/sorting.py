"""A stable radix sort of (key, value) pairs, which gives a scatter-add its fixed order.

Each block has a span of the pairs. For each digit, one kernel tallies the spans and another moves
the pairs.
"""

from collections.abc import Callable

import numpy as np
from numba import cuda

from numbakit.backends.cuda.access import loader, storer, words
from numbakit.backends.cuda.gathering import PAIR
from numbakit.backends.cuda.gpu import Gpu
from numbakit.backends.cuda.kernels import BLOCK, kernel
from numbakit.backends.device_array import DeviceArray
from numbakit.indexmath import ceil_div

_DIGIT_BITS = 8
_DIGITS, _WARPS = 1 << _DIGIT_BITS, ceil_div(BLOCK, 32)
_MOST_SPANS, _LEAST_SPAN = 256, 4 * BLOCK  # every block reads every span's tallies
_load, _store = loader(PAIR), storer(PAIR)


@kernel
def tally() -> Callable[..., None]:
    def run(pairs: int, count: int, span: int, shift: int, digits: int, tallies: int) -> None:
        seen = cuda.shared.array(_DIGITS, np.int32)
        thread, block = cuda.threadIdx.x, cuda.blockIdx.x
        for digit in range(thread, digits, BLOCK):
            seen[digit] = 0
        cuda.syncthreads()
        for position in range(block * span + thread, min(block * span + span, count), BLOCK):
            cuda.atomic.add(seen, (words(pairs)[2 * position] >> shift) & (digits - 1), 1)
        cuda.syncthreads()
        for digit in range(thread, digits, BLOCK):
            words(tallies)[block * digits + digit] = seen[digit]

    return run


@kernel
def distribute() -> Callable[..., None]:
    def run(
        pairs: int, count: int, span: int, shift: int, digits: int, tallies: int, target: int
    ) -> None:
        totals = cuda.shared.array(_DIGITS, np.int64)
        places = cuda.shared.array(_DIGITS, np.int64)  # where this block's next pair goes
        holders = cuda.shared.array((_WARPS, _DIGITS), np.uint32)  # a bit for each thread
        thread, block = cuda.threadIdx.x, cuda.blockIdx.x
        for digit in range(thread, digits, BLOCK):
            total = 0
            for other in range(cuda.gridDim.x):
                if other == block:
                    places[digit] = total
                total += words(tallies)[other * digits + digit]
            totals[digit] = total
            for warp in range(_WARPS):
                holders[warp, digit] = 0
        cuda.syncthreads()
        for digit in range(thread, digits, BLOCK):
            for lower in range(digit):
                places[digit] += totals[lower]

        stop, mine, bit = min(block * span + span, count), thread // 32, 1 << thread % 32
        for first in range(block * span, stop, BLOCK):
            pair = _load(pairs + 16 * min(first + thread, stop - 1))
            own, is_active = (pair[0] >> shift) & (digits - 1), first + thread < stop
            if is_active:
                cuda.atomic.or_(holders, (mine, own), np.uint32(bit))
            cuda.syncthreads()
            if is_active:  # it goes after those of earlier threads with the same digit
                place = places[own] + cuda.popc(holders[mine, own] & np.uint32(bit - 1))
                for warp in range(mine):
                    place += cuda.popc(holders[warp, own])
                _store(target + 16 * place, pair)
            cuda.syncthreads()
            for digit in range(thread, digits, BLOCK):
                for warp in range(_WARPS):
                    places[digit] += cuda.popc(holders[warp, digit])
                    holders[warp, digit] = 0
            cuda.syncthreads()

    return run


def sort_pairs(backend: Gpu, pairs: DeviceArray, largest_key: int) -> DeviceArray:
    """The (N, 2) `pairs` in order, in their own memory or in other."""
    count, bits = len(pairs), largest_key.bit_length()
    passes = ceil_div(bits, _DIGIT_BITS)
    span = max(ceil_div(count, min(_MOST_SPANS, backend.queue.card.most_blocks)), _LEAST_SPAN)
    blocks, digit_bits = ceil_div(count, span), ceil_div(bits, passes)
    spare = backend.aligned_empty(pairs.shape, pairs.dtype)
    tallies = backend.aligned_empty((blocks, 1 << digit_bits), pairs.dtype)
    for shift in range(0, bits, digit_bits):
        arguments = pairs, count, span, shift, 1 << digit_bits, tallies
        backend.launch(tally(), blocks, *arguments)
        backend.launch(distribute(), blocks, *arguments, spare)
        pairs, spare = spare, pairs
    return pairs
