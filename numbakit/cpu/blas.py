"""Matrix products on SciPy's BLAS."""

from collections.abc import Callable
from typing import NamedTuple

import numba
import numpy as np
from numba import types
from numba.extending import get_cython_function_address

from numbakit.cpu import threads
from numbakit.cpu.jit import once, routine
from numbakit.cpu.llvm.frame import call
from numbakit.cpu.llvm.pointer import Items, stack

BLAS_INT_MAX = 2**31 - 1
_PLAIN, _TRANSPOSED = ord("N"), ord("T")


class _Matrix(NamedTuple):
    """A row-major matrix, to be read transposed or not."""

    items: Items
    row_stride: int
    transpose: int


class _Job(NamedTuple):
    blas: int
    m: int
    n: int
    k: int
    alpha: float
    beta: float
    a: _Matrix
    b: _Matrix
    out: _Matrix


def gemm(a: np.ndarray, b: np.ndarray, alpha: float, beta: float, out: np.ndarray) -> None:
    """`out = alpha * a @ b + beta * out`, for matrices of one dtype and any layout."""
    (m, k), n = a.shape, b.shape[1]
    if not (m and n and k):
        out[...] = beta * out if beta else 0
    elif max(m, n, k) > BLAS_INT_MAX:
        _gemm_in_halves(a, b, alpha, beta, out)
    elif (result := _in_place(out)) is None:
        staged = np.array(out, a.dtype, order="C") if beta else np.empty(out.shape, a.dtype)
        gemm(a, b, alpha, beta, staged)
        out[...] = staged
    elif result.transpose == _TRANSPOSED:
        gemm(b.T, a.T, alpha, beta, out.T)
    else:
        job = _Job(_blas_address(a.dtype), m, n, k, alpha, beta, _readable(a), _readable(b), result)
        threads.run(blas_call(a.dtype), job)  # BLAS has threads of its own


def _gemm_in_halves(
    a: np.ndarray, b: np.ndarray, alpha: float, beta: float, out: np.ndarray
) -> None:
    (m, k), n = a.shape, b.shape[1]
    if k > BLAS_INT_MAX:
        gemm(a[:, : k // 2], b[: k // 2], alpha, beta, out)
        gemm(a[:, k // 2 :], b[k // 2 :], alpha, 1.0, out)
    elif m > n:
        gemm(a[: m // 2], b, alpha, beta, out[: m // 2])
        gemm(a[m // 2 :], b, alpha, beta, out[m // 2 :])
    else:
        gemm(a, b[:, : n // 2], alpha, beta, out[:, : n // 2])
        gemm(a, b[:, n // 2 :], alpha, beta, out[:, n // 2 :])


def _in_place(matrix: np.ndarray) -> _Matrix | None:
    """How BLAS can use `matrix` where it lies: it needs one axis contiguous."""
    if matrix.flags.aligned and matrix.dtype.isnative:
        for view, transpose in ((matrix, _PLAIN), (matrix.T, _TRANSPOSED)):
            (rows, columns), (row_bytes, column_bytes) = view.shape, view.strides
            stride, excess = divmod(row_bytes, view.itemsize) if rows > 1 else (columns, 0)
            is_contiguous = columns == 1 or column_bytes == view.itemsize
            if is_contiguous and not excess and columns <= stride <= BLAS_INT_MAX:
                return _Matrix(matrix, stride, transpose)
    return None


def _readable(matrix: np.ndarray) -> _Matrix:
    return _in_place(matrix) or _Matrix(np.array(matrix, order="C"), matrix.shape[1], _PLAIN)


@once
def _blas_address(dtype: np.dtype) -> int:
    name = "sgemm" if dtype == np.float32 else "dgemm"
    return int(get_cython_function_address("scipy.linalg.cython_blas", name))


@routine
def blas_call(dtype: np.dtype) -> Callable[..., int]:
    real = numba.from_dtype(dtype)

    def multiply(job: _Job, part: int, parts: int) -> int:
        # Fortran takes arguments by reference. A little-endian int64 also reads as a char or int32.
        ints, reals = stack(types.int64, 8), stack(real, 2)
        ints[0], ints[1] = job.b.transpose, job.a.transpose
        ints[2], ints[3], ints[4] = job.n, job.m, job.k
        ints[5], ints[6], ints[7] = job.b.row_stride, job.a.row_stride, job.out.row_stride
        reals[0], reals[1] = job.alpha, job.beta
        # Column-major BLAS sees our matrices transposed, so it computes out.T = b.T @ a.T.
        shape = ints, ints + 1, ints + 2, ints + 3, ints + 4
        factors = reals, job.b.items, ints + 5, job.a.items, ints + 6
        call(job.blas, *shape, *factors, reals + 1, job.out.items, ints + 7)
        return threads.DONE

    return multiply
