"""What the machine can do at best, on all of Numba's threads."""

import timeit

import numba
import numpy as np

from numbakit.compiler.pointer import pointer_to
from numbakit.compiler.target import lanes
from numbakit.compiler.vector import Vector, add_outer, load, load_each, store_each


def copy_bandwidth() -> float:
    """GB/s, read plus written, of a copy far larger than the caches."""

    @numba.njit(parallel=True)
    def copy(source: np.ndarray, target: np.ndarray) -> None:
        for n in numba.prange(len(source)):
            target[n] = source[n]

    source, target = np.ones((2, 1 << 25))
    return (
        2
        * source.nbytes
        / min(timeit.repeat(lambda: copy(source, target), number=1, repeat=8))
        / 1e9
    )


def fma_peak() -> float:
    """float32 GFLOP/s of independent multiply-adds that never leave the registers."""
    width, chains, rounds = lanes(np.dtype(np.float32)), 12, 2_000_000
    vector = Vector(numba.float32, width)
    sums = vector.times(chains)

    @numba.njit(parallel=True)
    def spin(memory: np.ndarray) -> None:
        for thread in numba.prange(len(memory)):
            at = pointer_to(numba.float32, memory[thread].ctypes.data)
            totals, factor = load_each(sums, at, width, width), load(vector, at)
            scalars = (at, at, at, at, at, at, at, at, at, at, at, at)
            for _ in range(rounds):
                totals = add_outer(totals, scalars, 0, factor)
            store_each(at, width, totals, width)

    memory = np.zeros((numba.get_num_threads(), chains * width), np.float32)
    return (
        2
        * rounds
        * memory.size
        / min(timeit.repeat(lambda: spin(memory), number=1, repeat=30))
        / 1e9
    )
