"""Keeping forks and BLAS calls apart. OpenBLAS hangs if it is forked while its threads work."""

import os
import time

import numpy as np

from numbakit.compiler.atomic import increment, load_acquire, yield_core
from numbakit.compiler.frame import global_words
from numbakit.compiler.jit import helper

_ENTERED, _LEFT, _FORKS = range(3)
_counters = np.zeros(3, np.int64)
_shared = global_words("numbakit.blas_gate", _counters)


@helper
def enter_blas() -> None:
    counters = _shared(0)
    increment(counters + _ENTERED)
    while load_acquire(counters + _FORKS):
        increment(counters + _LEFT)
        while load_acquire(counters + _FORKS):
            yield_core()
        increment(counters + _ENTERED)


@helper
def leave_blas() -> None:
    increment(_shared(0) + _LEFT)


def _close() -> None:
    _counters[_FORKS] += 1
    time.sleep(0)  # a system call, so that other cores see the count before we read theirs
    while _counters[_LEFT] != _counters[_ENTERED]:
        time.sleep(1e-4)


def _open() -> None:
    _counters[_FORKS] -= 1


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_close, after_in_parent=_open, after_in_child=lambda: _counters.fill(0)
    )
