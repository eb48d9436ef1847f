"""Matrix products on SciPy's BLAS."""

import functools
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
    bind_gemm(a, b, alpha, beta, out)()


def bind_gemm(
    a: np.ndarray, b: np.ndarray, alpha: float, beta: float, out: np.ndarray
) -> Callable[[], object]:
    """`gemm`, to run many times. An operand with no contiguous axis may be read only now."""
    (m, k), n = a.shape, b.shape[1]
    if not (m and n and k and alpha):  # OpenBLAS reads a and b for alpha = 0 only if they are small
        return lambda: np.copyto(out, beta * out if beta else 0)
    if max(m, n, k) > BLAS_INT_MAX:
        return functools.partial(_gemm_in_halves, a, b, alpha, beta, out)
    if (result := _in_place(out)) is None or (result[2] == _TRANSPOSED and m == 1):
        return functools.partial(_gemm_staged, a, b, alpha, beta, out)
    if result[2] == _TRANSPOSED or (n == 1 < m and result[1] == 1):
        return bind_gemm(b.T, a.T, alpha, beta, out.T)
    launch, matrix_product, vector_product = _blas(a.dtype)
    # The fields of a `_Job`. GEMM would repack all of `b` for a single row, so that takes GEMV.
    blas = vector_product if m == 1 else matrix_product
    return functools.partial(
        launch, (blas, m, n, k, alpha, beta, _readable(a), _readable(b), result)
    )


def _gemm_staged(a: np.ndarray, b: np.ndarray, alpha: float, beta: float, out: np.ndarray) -> None:
    staged = np.array(out, a.dtype, order="C") if beta else np.empty(out.shape, a.dtype)
    gemm(a, b, alpha, beta, staged)
    out[...] = staged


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


def _in_place(matrix: np.ndarray) -> tuple[np.ndarray, int, int] | None:
    """The fields of a `_Matrix`, if BLAS can use `matrix` where it lies."""
    if matrix.flags.aligned and (layout := _layout(matrix.shape, matrix.strides, matrix.itemsize)):
        return matrix, *layout
    return None


@functools.lru_cache(maxsize=1024)
def _layout(shape: tuple[int, int], strides: tuple[int, int], size: int) -> tuple[int, int] | None:
    for order, transpose in ((1, _PLAIN), (-1, _TRANSPOSED)):
        (rows, columns), (row_bytes, column_bytes) = shape[::order], strides[::order]
        stride, excess = divmod(row_bytes, size) if rows > 1 else (columns, 0)
        is_contiguous = columns == 1 or column_bytes == size
        if is_contiguous and not excess and columns <= stride <= BLAS_INT_MAX:
            return stride, transpose
    return None


def _readable(matrix: np.ndarray) -> tuple[np.ndarray, int, int]:
    return _in_place(matrix) or (np.array(matrix, order="C"), matrix.shape[1], _PLAIN)


@once
def _blas(dtype: np.dtype) -> tuple[Callable[..., int], int, int]:
    """The function that runs a job, and the addresses of GEMM and GEMV."""
    letter = "s" if dtype == np.float32 else "d"
    gemm, gemv = (
        get_cython_function_address("scipy.linalg.cython_blas", letter + name)
        for name in ("gemm", "gemv")
    )
    return threads.runner(blas_call(dtype), 1), gemm, gemv  # BLAS has threads of its own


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
        factors, result = (reals, job.b.items, ints + 5, job.a.items, ints + 6), job.out.items
        if job.m == 1:
            if job.b.transpose == _TRANSPOSED:
                ints[2], ints[4] = job.k, job.n
            ints[6] = job.a.row_stride if job.a.transpose == _TRANSPOSED else 1
            call(job.blas, ints, ints + 2, ints + 4, *factors, reals + 1, result, ints + 3)
        else:
            shape = ints, ints + 1, ints + 2, ints + 3, ints + 4
            call(job.blas, *shape, *factors, reals + 1, result, ints + 7)
        return threads.DONE

    return multiply
