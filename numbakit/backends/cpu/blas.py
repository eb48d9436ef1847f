"""Matrix products on SciPy's BLAS."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numba
import numpy as np
from numba import types
from numba.extending import get_cython_function_address

from numbakit.backends.cpu import threads
from numbakit.backends.cpu.blas_gate import enter_blas, leave_blas, watch_forks
from numbakit.compiler.frame import Kept
from numbakit.compiler.jit import routine
from numbakit.compiler.pointer import Ints, Items, stack
from numbakit.core.host import Array, Kernel, is_aligned, transposed
from numbakit.core.marks import planner, procedure, remembered
from numbakit.core.scalars import Shape
from numbakit.indexmath import ALL_GOOD
from numbakit.plans.matrices import BLAS_INT_MAX, MatrixLayout, matrix_layout

_PLAIN, _TRANSPOSED = ord("N"), ord("T")
# A product is written as it is, transposed, or through a copy.
_DIRECT, _FLIPPED, _STAGED = range(3)

# Fortran takes every argument by reference.
_Gemm = Callable[
    [Ints, Ints, Ints, Ints, Ints, Items, Items, Ints, Items, Ints, Items, Items, Ints], None
]
_Gemv = Callable[[Ints, Ints, Ints, Items, Items, Ints, Items, Ints, Items, Items, Ints], None]


class _Blas(NamedTuple):
    gemm: _Gemm
    gemv: _Gemv


class _Product(NamedTuple):
    m: int
    n: int
    k: int
    alpha: float
    beta: float
    a: Items
    in_a: MatrixLayout
    b: Items
    in_b: MatrixLayout
    out: Items
    out_row: int


class _Call(NamedTuple):
    blas: Kept[_Blas]
    product: _Product


@procedure
def gemm(a: Array, b: Array, alpha: float, beta: float, out: Array) -> None:
    """`out = alpha * a @ b + beta * out`, for matrices of one dtype and any layout."""
    m, n = out.shape[0], out.shape[1]
    if not (m and n):
        return
    if not (alpha and a.shape[1]):  # OpenBLAS reads a and b for alpha = 0 if they are small
        a, b, alpha = np.empty((m, 0), a.dtype), np.empty((0, n), a.dtype), 0.0
    if max(m, n, a.shape[1]) > BLAS_INT_MAX:
        gemm_in_halves(a, b, alpha, beta, out)
        return
    route, out_row = _route(out.shape, out.strides, out.itemsize, is_aligned(out))
    result = _contiguous(out) if route == _STAGED else out
    _multiplier(a.dtype)(_product(a, b, alpha, beta, result, route, out_row))
    if route == _STAGED:
        np.copyto(out, result)


def bind_gemm(a: Array, b: Array, alpha: float, beta: float, out: Array) -> Callable[[], object]:
    """`gemm`, to run many times. An operand with no contiguous axis may be read only now."""
    route, out_row = _route(out.shape, out.strides, out.itemsize, out.flags.aligned)
    if route == _STAGED or not (alpha and a.size and b.size) or a.size + b.size > BLAS_INT_MAX:
        return functools.partial(gemm, a, b, alpha, beta, out)
    return functools.partial(_multiplier(a.dtype), _product(a, b, alpha, beta, out, route, out_row))


def gemm_in_halves(a: Array, b: Array, alpha: float, beta: float, out: Array) -> None:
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


@planner
def _route(shape: Shape, strides: Shape, itemsize: int, aligned: bool) -> tuple[int, int]:
    """How a product gets to a matrix, and the row stride with which BLAS then writes."""
    stride, is_transposed = matrix_layout(shape, strides, itemsize)
    if not (aligned and stride) or (is_transposed and shape[0] == 1):
        return _STAGED, shape[1]
    is_flipped = is_transposed or (shape[1] == 1 < shape[0] and stride == 1)
    return (_FLIPPED, max(stride, shape[0])) if is_flipped else (_DIRECT, stride)


@procedure
def _contiguous(matrix: Array) -> Array:
    copy = np.empty(matrix.shape, matrix.dtype)
    np.copyto(copy, matrix)
    return copy


@procedure
def _readable(matrix: Array) -> tuple[Array, MatrixLayout]:
    layout = matrix_layout(matrix.shape, matrix.strides, matrix.itemsize)
    if layout.row_stride and is_aligned(matrix):
        return matrix, layout
    return _contiguous(matrix), MatrixLayout(max(matrix.shape[1], 1), False)


def _product(
    a: Array, b: Array, alpha: float, beta: float, out: Array, route: int, out_row: int
) -> _Product:
    if route == _FLIPPED:
        a, b = transposed(b), transposed(a)
    (a, in_a), (b, in_b) = _readable(a), _readable(b)
    m, k, n = a.shape[0], a.shape[1], b.shape[1]
    return _Product(m, n, k, float(alpha), float(beta), a, in_a, b, in_b, out, out_row)


@planner
def _multiplier(dtype: np.dtype) -> Kernel:
    """It is serial, since BLAS has threads of its own."""
    return threads.bind(blas_call(dtype), _Blas(_exported(dtype, False), _exported(dtype, True)))


@remembered
def _exported(dtype: np.dtype, is_vector: bool) -> Any:
    name = ("s" if dtype == np.float32 else "d") + ("gemv" if is_vector else "gemm")
    return get_cython_function_address("scipy.linalg.cython_blas", name)


@routine
def blas_call(dtype: np.dtype) -> threads.KernelRoutine:
    watch_forks()
    real = numba.from_dtype(dtype)

    def multiply(call: _Call, part: int, parts: int) -> int:
        # A little-endian int64 also reads as a char or an int32.
        job, ints, reals = call.product, stack(types.int64, 8), stack(real, 2)
        ints[0] = _TRANSPOSED if job.in_b.is_transposed else _PLAIN
        ints[1] = _TRANSPOSED if job.in_a.is_transposed else _PLAIN
        ints[2], ints[3], ints[4] = job.n, job.m, job.k
        ints[5], ints[6], ints[7] = job.in_b.row_stride, job.in_a.row_stride, job.out_row
        reals[0], reals[1] = job.alpha, job.beta
        # Column-major BLAS sees our matrices transposed, so it computes out.T = b.T @ a.T.
        terms = reals, job.b, ints + 5, job.a, ints + 6, reals + 1, job.out
        enter_blas()
        if job.m == 1 and job.k:  # GEMM would repack all of b for a single row
            if job.in_b.is_transposed:
                ints[2], ints[4] = job.k, job.n
            ints[6] = job.in_a.row_stride if job.in_a.is_transposed else 1
            call.blas.gemv(ints, ints + 2, ints + 4, *terms, ints + 3)
        else:
            call.blas.gemm(ints, ints + 1, ints + 2, ints + 3, ints + 4, *terms, ints + 7)
        leave_blas()
        return ALL_GOOD

    return multiply
