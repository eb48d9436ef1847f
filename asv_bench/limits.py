"""What the machine can do at best, on all of Numba's threads."""

import timeit
from collections.abc import Callable

import numba
import numpy as np

from numbakit.compiler.emitting import Function, loop
from numbakit.compiler.jit import emitted_routine
from numbakit.compiler.target import lanes

_SINGLE, _CHAINS = np.dtype(np.float32), 12


def copy_bandwidth() -> float:
    """GB/s, read plus written, of a copy far larger than the caches."""

    @numba.njit(parallel=True)
    def copy(source: np.ndarray, target: np.ndarray) -> None:
        for n in numba.prange(len(source)):
            target[n] = source[n]

    source, target = np.ones((2, 1 << 25))
    seconds = min(timeit.repeat(lambda: copy(source, target), number=1, repeat=8))
    return 2 * source.nbytes / seconds / 1e9


@emitted_routine(Callable[[int], None])
def _multiply_adds(name: str) -> Function:
    function = Function(name, 1, _SINGLE)
    zero = function.number(0, [lanes(_SINGLE)])
    factor, totals = zero.pinned(), [zero.pinned() for _ in range(_CHAINS)]
    for _ in loop(0, function.arguments[0], carried=totals):
        totals[:] = [factor.times_plus(factor, total).pinned() for total in totals]
    return function


def fma_peak() -> float:
    """float32 GFLOP/s of independent multiply-adds that never leave the registers."""
    multiply_adds, threads, rounds = _multiply_adds(), numba.get_num_threads(), 2_000_000

    @numba.njit(parallel=True)
    def spin() -> None:
        for _ in numba.prange(threads):
            multiply_adds(rounds)

    seconds = min(timeit.repeat(spin, number=1, repeat=30))
    return 2 * rounds * _CHAINS * lanes(_SINGLE) * threads / seconds / 1e9
