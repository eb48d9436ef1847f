"""Matrix products on SciPy's BLAS."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numba
import numpy as np
from llvmlite import binding
from numba import types
from numba.extending import get_cython_function_address

from numbakit.cpu import threads
from numbakit.cpu.blas_gate import enter_blas, leave_blas
from numbakit.cpu.building import compiled_once, once
from numbakit.cpu.jit import Recipe, routine
from numbakit.cpu.llvm.frame import call
from numbakit.cpu.llvm.pointer import Items, stack

BLAS_INT_MAX = 2**31 - 1
PLAIN, _TRANSPOSED = ord("N"), ord("T")
DIRECT, FLIPPED, STAGED = range(3)  # a product is written as it is, transposed, or through a copy


class Matrix(NamedTuple):
    """A row-major matrix, to be read transposed or not."""

    items: Items
    row_stride: int
    transpose: int


class Job(NamedTuple):
    blas: int
    m: int
    n: int
    k: int
    alpha: float
    beta: float
    a: Matrix
    b: Matrix
    out: Matrix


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
    route, stride = _out_route(out.shape, out.strides, out.itemsize, out.flags.aligned)
    if route == STAGED:
        return functools.partial(_gemm_staged, a, b, alpha, beta, out)
    if route == FLIPPED:
        return bind_gemm(b.T, a.T, alpha, beta, out.T)
    launch, matrix_product, vector_product = _blas(a.dtype)
    # The fields of a `Job`. GEMM would repack all of `b` for a single row, so that takes GEMV.
    blas = vector_product if m == 1 else matrix_product
    return functools.partial(
        launch, (blas, m, n, k, alpha, beta, _readable(a), _readable(b), (out, stride, PLAIN))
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


def matrix_layout(shape: Sequence[int], strides: Sequence[int], size: int) -> tuple[int, int]:
    """A `Matrix`'s row stride and transposition. The stride is 0 if BLAS cannot use the layout."""
    for axis in range(2):
        rows, columns, row_bytes = shape[axis], shape[1 - axis], strides[axis]
        stride = row_bytes // size if rows > 1 else columns
        is_whole = rows == 1 or stride * size == row_bytes
        is_contiguous = columns == 1 or strides[1 - axis] == size
        if is_contiguous and is_whole and columns <= stride <= BLAS_INT_MAX:
            return stride, _TRANSPOSED if axis else PLAIN
    return 0, PLAIN


def out_route(
    shape: Sequence[int], strides: Sequence[int], size: int, is_aligned: bool
) -> tuple[int, int]:
    """How a product gets to a matrix, and the row stride with which BLAS then writes."""
    stride, transpose = matrix_layout(shape, strides, size)
    if not (is_aligned and stride) or (transpose == _TRANSPOSED and shape[0] == 1):
        return STAGED, 0
    is_flipped = transpose == _TRANSPOSED or (shape[1] == 1 < shape[0] and stride == 1)
    return FLIPPED if is_flipped else DIRECT, stride


_out_route = functools.lru_cache(maxsize=1024)(out_route)


@functools.lru_cache(maxsize=1024)
def _layout(shape: tuple[int, int], strides: tuple[int, int], size: int) -> tuple[int, int] | None:
    layout = matrix_layout(shape, strides, size)
    return layout if layout[0] else None


def _readable(matrix: np.ndarray) -> tuple[np.ndarray, int, int]:
    """The fields of a `Matrix`, which is a copy unless BLAS can use it where it lies."""
    if matrix.flags.aligned and (layout := _layout(matrix.shape, matrix.strides, matrix.itemsize)):
        return matrix, *layout
    return np.array(matrix, order="C"), matrix.shape[1], PLAIN


class Export(NamedTuple):
    """A function of BLAS."""

    address: int
    symbol: str
    recipe: Recipe


@once
def exported(dtype: np.dtype, name: str) -> Export:
    full_name = ("s" if dtype == np.float32 else "d") + name
    address = get_cython_function_address("scipy.linalg.cython_blas", full_name)
    binding.add_symbol(symbol := f"numbakit.{full_name}", address)
    return Export(address, symbol, (__name__, "exported", (dtype, name)))


@compiled_once
def _blas(dtype: np.dtype) -> tuple[Callable[..., int], int, int]:
    """The function that runs a job, and the addresses of GEMM and GEMV."""
    gemm, gemv = exported(dtype, "gemm").address, exported(dtype, "gemv").address
    return threads.runner(blas_call(dtype), 1), gemm, gemv  # BLAS has threads of its own


@routine
def blas_call(dtype: np.dtype) -> Callable[..., int]:
    real = numba.from_dtype(dtype)

    def multiply(job: Job, part: int, parts: int) -> int:
        # Fortran takes arguments by reference. A little-endian int64 also reads as a char or int32.
        ints, reals = stack(types.int64, 8), stack(real, 2)
        ints[0], ints[1] = job.b.transpose, job.a.transpose
        ints[2], ints[3], ints[4] = job.n, job.m, job.k
        ints[5], ints[6], ints[7] = job.b.row_stride, job.a.row_stride, job.out.row_stride
        reals[0], reals[1] = job.alpha, job.beta
        # Column-major BLAS sees our matrices transposed, so it computes out.T = b.T @ a.T.
        factors, result = (reals, job.b.items, ints + 5, job.a.items, ints + 6), job.out.items
        enter_blas()
        if job.m == 1:
            if job.b.transpose == _TRANSPOSED:
                ints[2], ints[4] = job.k, job.n
            ints[6] = job.a.row_stride if job.a.transpose == _TRANSPOSED else 1
            call(job.blas, ints, ints + 2, ints + 4, *factors, reals + 1, result, ints + 3)
        else:
            shape = ints, ints + 1, ints + 2, ints + 3, ints + 4
            call(job.blas, *shape, *factors, reals + 1, result, ints + 7)
        leave_blas()
        return threads.DONE

    return multiply
