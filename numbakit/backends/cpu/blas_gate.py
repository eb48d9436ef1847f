"""Keeping forks and BLAS calls apart. OpenBLAS hangs if it is forked while its threads work.

A call and a fork each announce themselves and then look for the other, which a processor may
reorder. So both add to `_CALLS` in between: whichever adds second sees what the first has written.
"""

import os
import time
from collections.abc import Callable

import numpy as np
from numba import types

from numbakit.compiler.atomic import add, load_acquire, yield_core
from numbakit.compiler.building import compiled_once
from numbakit.compiler.frame import global_words
from numbakit.compiler.jit import entry_point, helper

_CALLS, _FORKS = range(2)
_counters = np.zeros(2, np.int64)
_shared = global_words("numbakit.blas_gate", _counters)
_count_calls: Callable[[], int] | None = None


@helper
def enter_blas() -> None:
    counters = _shared(0)
    add(counters + _CALLS, 1)
    while load_acquire(counters + _FORKS):
        add(counters + _CALLS, -1)
        while load_acquire(counters + _FORKS):
            yield_core()
        add(counters + _CALLS, 1)


@helper
def leave_blas() -> None:
    add(_shared(0) + _CALLS, -1)


def calls_in_blas() -> int:
    return add(_shared(0) + _CALLS, 0)


@compiled_once
def watch_forks() -> None:
    """Must come before any call enters, so that a fork never has to compile."""
    global _count_calls
    _count_calls = entry_point(calls_in_blas, types.int64())


def _close() -> None:
    _counters[_FORKS] += 1
    while _count_calls and _count_calls():
        time.sleep(1e-4)


def _open() -> None:
    _counters[_FORKS] -= 1


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_close, after_in_parent=_open, after_in_child=lambda: _counters.fill(0)
    )
