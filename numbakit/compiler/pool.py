"""Numba's thread pool, without its public locks, which a fork or Ctrl-C can leave held."""

import ctypes
import os

import numba
from numba import types
from numba.np.ufunc import parallel

from numbakit.compiler.building import once

# The calling thread's limit in compiled code, by names that cached code can link to.
get_limit = types.ExternalFunction("get_num_threads", types.intp())
set_limit = types.ExternalFunction("set_num_threads", types.void(types.intc))


@once
def start() -> None:
    numba.get_num_threads()  # here, since TBB survives only forks by the thread that started it


def limit() -> int:
    start()
    return parallel._get_num_threads()


def limit_to(count: int) -> None:
    parallel._set_num_threads(count)


def may_be_running() -> bool:
    """Whether Numba has started threads, or another library (PyTorch) may have in GNU OpenMP."""
    try:
        return parallel._is_initialized or bool(ctypes.CDLL("libgomp.so.1", os.RTLD_NOLOAD))
    except OSError:
        return False
