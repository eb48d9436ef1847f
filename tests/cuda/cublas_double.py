"""cuBLAS's symbols for the simulator, as strict about their arguments as its reference is."""

import ctypes
import functools
from types import SimpleNamespace

import numpy as np

SUCCESS, INVALID_VALUE = 0, 7


def _column_major(dtype, address, rows, columns, leading):
    size = np.dtype(dtype).itemsize
    memory = (ctypes.c_char * (((columns - 1) * leading + rows) * size)).from_address(address)
    return np.ndarray((rows, columns), dtype, memory, strides=(size, leading * size))


def _gemm(dtype, handle, trans_a, trans_b, m, n, k, alpha, a, lda, b, ldb, beta, c, ldc):
    stored = (
        (a, *((k, m) if trans_a else (m, k)), lda),
        (b, *((n, k) if trans_b else (k, n)), ldb),
        (c, m, n, ldc),
    )
    for address, rows, _, leading in stored:
        if not handle or leading < max(rows, 1) or address % np.dtype(dtype).itemsize:
            return INVALID_VALUE
    a, b, c = (_column_major(dtype, *matrix) for matrix in stored)
    with np.errstate(all="ignore"):
        product = alpha[0] * ((a.T if trans_a else a) @ (b.T if trans_b else b))
        c[...] = product + beta[0] * c if beta[0] else product
    return SUCCESS


def _create(handle):
    handle[0] = 1
    return SUCCESS


@functools.cache
def library():
    from numbakit.backends.cuda.cublas import (
        PROTOTYPES,  # pytest imports this file without the extra too
    )

    bodies = {
        "cublasCreate_v2": _create,
        "cublasSgemm_v2_64": functools.partial(_gemm, np.float32),
        "cublasDgemm_v2_64": functools.partial(_gemm, np.float64),
    }
    symbols = {
        name: ctypes.CFUNCTYPE(ctypes.c_int, *arguments)(bodies.get(name, lambda *_: SUCCESS))
        for name, arguments in PROTOTYPES.items()
    }
    return SimpleNamespace(**symbols, cublasGetStatusName=lambda status: b"INVALID_VALUE")
