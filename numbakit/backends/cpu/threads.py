"""Running a kernel, on one thread or on Numba's pool.

A *kernel* is a routine `(job, part, parts) -> status` that does one part of a job. It has two
forms: a serial one that releases the GIL, and a `parallel=True` one. Both call the same machine
code, so they give the same bits.
"""

import contextlib
import functools
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from time import perf_counter
from typing import Any, NamedTuple

import numba
import numpy as np
from numba import prange, types

from numbakit.backends.cpu import cores, forks
from numbakit.compiler import pool
from numbakit.compiler.atomic import add, lower_to, ticks
from numbakit.compiler.building import compiled_once
from numbakit.compiler.frame import ANY_FRAME, frame_of, numba_type
from numbakit.compiler.jit import entry_point, helper
from numbakit.compiler.modes import current_mode, restore_mode
from numbakit.compiler.pointer import Ints, address_of, found_at, keep_rolled, pointer_to, stack
from numbakit.compiler.unboxing import MAX_WORDS, kept
from numbakit.core.host import Kernel
from numbakit.indexmath import ALL_GOOD

# The least status of its parts is a job's. A part that met no fault, but spent a while waiting for
# another thread, gives minus those ticks.
KernelRoutine = Callable[[Any, int, int], int]
KERNEL_ROUTINE = numba_type(KernelRoutine)

# Work is counted in nanoseconds, roughly, on one core. A part must repay entering the pool.
GRAIN = 10_000
# A quota is rounded down, since idle threads spin, and would spend the rest of it.
MOST = max(int(min(numba.config.NUMBA_NUM_THREADS, cores.quota())), 1)

_MOST_IMBALANCE = 3  # a worker that took this many times the median had lost its core

Runner = Callable[[Any], int]  # takes a job, or the address of one that is `kept`


def most_workers(work: float) -> int:
    """How many threads `work` deserves, whatever limit `numba.set_num_threads` has set."""
    return max(min(int(work // GRAIN), MOST), 1)


def allowed() -> int:
    """How many threads a job could get now."""
    if _pool_is_lost or ledger.rest > 0 or _pool.locked():
        return 1
    return min(pool.limit(), MOST)


@contextlib.contextmanager
def limited_to(count: int) -> Iterator[None]:
    """Have the calling thread's jobs take no more than `count` threads."""
    if _pool_is_lost or count >= MOST:
        yield
        return
    before = pool.limit()
    try:
        pool.limit_to(min(count, before))
        yield
    finally:
        pool.limit_to(before)


def run(kernel: KernelRoutine, job: tuple[Any, ...], workers: int = 1, parts: int = 0) -> int:
    """Run every part of a job, by default one for each worker, and return the least status.

    With more parts than workers, a faster core takes more of them.
    """
    if workers == 1:
        return serial_form()(kernel, parts or 1, job)
    return runner(kernel, workers, parts)(job)


def runner(kernel: KernelRoutine, workers: int, parts: int = 0) -> Runner:
    """`run` for many jobs. It has nothing left to compile, and no Python on the way if serial."""
    alone = functools.partial(serial_form(), kernel, parts or 1)
    if workers == 1 or _pool_is_lost:
        return alone
    together = functools.partial(parallel_form(), kernel, parts, workers, MOST, _REPORT_AT)

    def run_job(job: Any) -> int:
        # The workqueue layer aborts when two threads enter it, and the others would take turns.
        if _pool_is_lost or _pool.locked():
            return alone(job)
        start = perf_counter()
        if ledger.rest > 0 or parts == 1:
            status = alone(job)
            ledger.rest -= perf_counter() - start
            return status
        with _pool:  # no interrupt can come between taking it and the block, as with `acquire`
            status = together(job)
            ledger.add((perf_counter() - start) * _report[0] / (_report[1] or 1))
        return status

    return run_job


def bind(kernel: KernelRoutine, job: tuple[Any, ...], workers: int = 1, parts: int = 0) -> Kernel:
    """A job for many sets of arrays. The kernel gets a frame of its address, and then theirs."""
    run, address = runner(kernel, workers, parts), kept(job)

    def launch(arrays: Sequence[Any]) -> int:
        frame = address, *arrays
        return run(frame if len(frame) <= MAX_WORDS else kept(frame))

    return launch


@compiled_once
def serial_form() -> Any:
    def run_serial(kernel: int, parts: int, job: Any) -> int:
        least = ALL_GOOD
        for part in range(parts):
            status = found_at(KERNEL_ROUTINE, kernel)(job, part, parts)
            least = status if status < least else least
        return least

    return entry_point(run_serial, types.int64(types.int64, types.int64, ANY_FRAME), nogil=True)


class _Crew(NamedTuple):
    """What the workers of one job share."""

    kernel: KernelRoutine
    job: int
    parts: int
    workers: int
    mode: int  # the caller's, who may have had subnormals flushed
    counters: Ints  # the least status, and the next part to take
    busy: Ints  # gets each worker's ticks


_CREW = numba_type(_Crew)


@helper
def _work(crew: _Crew, worker: int) -> None:
    """In the body of a `prange`, Numba would hoist the clock out and drop the stores."""
    part, own_mode, busy_since = worker, current_mode(), ticks()
    restore_mode(crew.mode)
    while part < crew.parts:
        status = crew.kernel(found_at(ANY_FRAME, crew.job), part, crew.parts)
        if status < 0:
            busy_since -= status
        elif status != ALL_GOOD:
            lower_to(crew.counters, status)
        part = add(crew.counters + 1, 1) if crew.parts > crew.workers else crew.parts
    restore_mode(own_mode)
    crew.busy[worker] = ticks() - busy_since


@helper
def _serial_ticks(busy: Ints, workers: int) -> int:
    """How long one thread would have taken, given how long each worker was busy. Sorts those."""
    for n in range(1, workers):
        own, at = busy[n], n
        while at and busy[at - 1] > own:
            busy[at] = busy[at - 1]
            at -= 1
        busy[at] = own
    total, longest = 0, _MOST_IMBALANCE * busy[(workers - 1) // 2]
    for n in range(workers):
        keep_rolled()
        total += busy[n] if busy[n] < longest else longest
    return total


@functools.cache
def parallel_form() -> Any:
    pool.start()
    return _compiled_parallel_form()


@compiled_once
def _compiled_parallel_form() -> Any:
    def run_parallel(
        kernel: int, parts: int, workers: int, most: int, report_at: int, job: Any
    ) -> int:
        limit, start, report = pool.get_limit(), ticks(), pointer_to(types.int64, report_at)
        workers = workers if workers < limit else limit  # `min` would be compiled for each arity
        parts = parts if parts else workers
        workers = workers if workers < parts else parts
        counters = stack(types.int64, 2)
        counters[0], counters[1] = ALL_GOOD, workers
        task = found_at(KERNEL_ROUTINE, kernel), address_of(job)
        crew = _Crew(*task, parts, workers, current_mode(), counters, report + 2)
        crew_at = address_of(frame_of(crew))  # prange wants numbers
        # OpenMP wakes that many, however few have work.
        pool.set_limit(limit if limit < most else most)
        for worker in prange(workers):  # releases the GIL
            _work(found_at(_CREW, crew_at), types.int64(worker))
        pool.set_limit(limit)
        taken = ticks() - start
        report[0] = _serial_ticks(report + 2, workers) - taken if workers > 1 else 0
        report[1] = taken
        return counters[0]

    signature = types.int64(*[types.int64] * 5, ANY_FRAME)
    return entry_point(run_parallel, signature, parallel=True)


def _after_fork() -> None:
    global _pool_is_lost
    _pool_is_lost = True  # even if the next line is interrupted
    _pool_is_lost = forks.has_inherited_pool()


ledger = cores.Ledger()
_pool = threading.Lock()
# On the last job in the pool: the ticks that its threads saved, those it took, and each worker's.
_report = np.zeros(2 + MOST, np.int64).data
_REPORT_AT = np.asarray(_report).ctypes.data
_pool_is_lost = forks.is_forked() and forks.has_inherited_pool()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
