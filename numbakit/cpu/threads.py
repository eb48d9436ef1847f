"""Running a kernel, on one thread or on Numba's pool.

A *kernel* is a routine `(job, part, parts) -> status` that does one part of a job. It has two
forms: a serial one that releases the GIL, and a `parallel=True` one. Both call the same machine
code, so they give the same bits.
"""

import ctypes
import functools
import os
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numba
from numba import prange, types
from numba.np.ufunc import parallel

from numbakit.cpu.jit import Routine, entry_point, once, routine
from numbakit.cpu.llvm.atomic import increment, lower_to
from numbakit.cpu.llvm.frame import ANY_FRAME, call, flattened
from numbakit.cpu.llvm.pointer import address_of, pointer_to, stack

DONE = sys.maxsize  # the status of a part that met no fault; the least status is the job's

# Work is counted in nanoseconds, roughly, on one core. A part must repay entering the pool.
GRAIN = 10_000
MOST = numba.config.NUMBA_NUM_THREADS

# What `numba.get_num_threads` calls, by a name that cached code can link to.
_allowed_threads = types.ExternalFunction("get_num_threads", types.intp())
_LAUNCH = types.int64, types.int64, ANY_FRAME


def most_workers(work: float) -> int:
    """How many threads `work` deserves, whatever limit `numba.set_num_threads` has set."""
    return max(min(int(work // GRAIN), MOST), 1)


def allowed() -> int:
    """How many threads a job could get now."""
    return 1 if _pool_is_lost else numba.get_num_threads()


def run(kernel: Routine, job: tuple[Any, ...], workers: int = 1, parts: int = 0) -> int:
    """Run every part of a job, by default one for each worker, and return the least status.

    With more parts than workers, a faster core takes more of them.
    """
    # The workqueue layer aborts when two threads enter it, and the others would only take turns.
    if workers == 1 or parts == 1 or _pool_is_lost or not _pool.acquire(False):
        return serial_form()(kernel.address, parts or 1, job)
    try:
        return parallel_form()(kernel.address, parts, job, workers)
    finally:
        _pool.release()


def runner(kernel: Routine, workers: int, parts: int = 0) -> Callable[[tuple[Any, ...]], int]:
    """`run` for many jobs, with no Python on the way to a serial one."""
    if workers == 1:
        return functools.partial(serial_form(), kernel.address, parts or 1)
    return lambda job: run(kernel, job, workers, parts)


def repeater(kernel: Routine, job: tuple[Any, ...], workers: int) -> Callable[[], int]:
    """`run` for one job, with a part for each worker, that is flattened once for all its runs."""
    indirect = kernel.address, flattened(job)
    again = functools.partial(runner(_indirect(), workers, workers), indirect)
    again.keeps_alive = job  # type: ignore[attr-defined]
    return again


class _Indirect(NamedTuple):
    kernel: int
    job: int


@routine
def _indirect() -> Callable[..., int]:
    def run_flattened(indirect: _Indirect, part: int, parts: int) -> int:
        return call(indirect.kernel, indirect.job, part, parts)

    return run_flattened


@once
def serial_form() -> Any:
    def run_serial(kernel: int, parts: int, job: Any) -> int:
        least = DONE
        for part in range(parts):
            status = call(kernel, job, part, parts)
            least = status if status < least else least
        return least

    return entry_point(run_serial, types.int64(*_LAUNCH), nogil=True)


@once
def parallel_form() -> Any:
    def run_parallel(kernel: int, parts: int, job: Any, workers: int) -> int:
        workers = min(workers, _allowed_threads())
        parts = parts if parts else workers
        counters = stack(types.int64, 2)
        counters[0], counters[1] = DONE, workers  # the least status, and the next part to take
        job_address = address_of(job)  # prange wants numbers
        counters_address = address_of(counters)
        for worker in prange(workers):  # releases the GIL
            least_status, part = pointer_to(types.int64, counters_address), types.int64(worker)
            while part < parts:
                lower_to(least_status, call(kernel, job_address, part, parts))
                part = increment(least_status + 1)
        return counters[0]

    return entry_point(run_parallel, types.int64(*_LAUNCH, types.int64), parallel=True)


def _pool_may_be_running() -> bool:
    """Whether Numba has started threads, or another library (PyTorch) may have in GNU OpenMP."""
    try:
        return parallel._is_initialized or bool(ctypes.CDLL("libgomp.so.1", os.RTLD_NOLOAD))
    except OSError:
        return False


def _is_forked_child() -> bool:
    """Whether this process was forked before the import, when no hook of ours could notice."""
    forked_without_exec = 0x40  # Linux's PF_FORKNOEXEC
    try:
        flags = Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6]
    except OSError:
        return False
    return bool(int(flags) & forked_without_exec)


def _after_fork() -> None:
    global _pool_is_lost
    _pool_is_lost = _pool_may_be_running()


_pool = threading.Lock()
# A fork copies a pool without its threads. GNU OpenMP then hangs or kills a child that enters it.
_pool_is_lost = _is_forked_child() and _pool_may_be_running()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
