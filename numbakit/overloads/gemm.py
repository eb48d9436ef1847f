"""The general matrix product in compiled code."""

from typing import NamedTuple

import numpy as np
from numba import types

from numbakit.cpu import blas
from numbakit.cpu.jit import Address
from numbakit.cpu.llvm import frame as frames
from numbakit.cpu.llvm.pointer import pointer_to
from numbakit.cpu.llvm.views import Out, Scratch, View
from numbakit.errors import BadValueError
from numbakit.ops.matrices import check_dtypes, check_matrix, check_product, check_real
from numbakit.overloads import arguments
from numbakit.overloads.arguments import as_array, as_flag, as_out, dtype_of, element_of
from numbakit.overloads.arrays import as_result, may_overlap
from numbakit.overloads.copies import copy_of, copy_plainly, fill_with_zeros
from numbakit.overloads.procedures import procedure
from numbakit.overloads.values import Value, call, frame

__all__ = ["gemm"]


class _Kernels(NamedTuple):
    multiply: Address
    gemm: Address
    gemv: Address


def gemm(
    a: Value, b: Value, trans_a: Value, trans_b: Value, alpha: Value, beta: Value, out: Value
) -> Value:
    a, b = as_array(a), as_array(b)
    for matrix in (a, b):
        check_real(dtype_of(matrix), matrix.name)
    check_dtypes(dtype := dtype_of(a), dtype_of(b))
    options = as_flag(trans_a), as_flag(trans_b), _as_real(alpha), _as_real(beta)
    products = (blas.exported(dtype, name) for name in ("gemm", "gemv"))
    kernels = frame(_Kernels(blas.blas_call(dtype), *products))
    return call(_gemm, kernels, a, b, *options, as_out(out, element_of(a), 2))


def _as_real(value: Value) -> Value:
    value = arguments.plain(value)
    if not isinstance(value.kind, types.Integer | types.Float | types.Boolean):
        raise TypeError(f"{value.name} must be a real number, not {value.kind}")
    return value


@procedure
def _gemm(
    scratch: Scratch,
    kernels: _Kernels,
    a: View,
    b: View,
    trans_a: bool,
    trans_b: bool,
    alpha: float,
    beta: float,
    out: Out,
) -> None:
    check_matrix(a.shape, "a")
    check_matrix(b.shape, "b")
    # The call made these lists for us.
    _transpose(a, trans_a)
    _transpose(b, trans_b)
    check_product(a.shape, b.shape, beta, out.is_given)
    m, k, n = a.shape[0], a.shape[1], b.shape[1]
    result = as_result([m, n], out)
    if not (m and n and k and alpha):
        _scale(scratch, result, beta)
        return
    if max(m, n, k) > blas.BLAS_INT_MAX:
        message = "in compiled code, gemm takes no size above 2**31 - 1, but was given {}"
        raise BadValueError(message, max(m, n, k))
    left = copy_of(scratch, a) if may_overlap(result, a) else a
    right = copy_of(scratch, b) if may_overlap(result, b) else b
    if _route(result)[0] != blas.STAGED:
        _multiply(scratch, kernels, left, right, alpha, beta, result)
        return
    staged = copy_of(scratch, result)
    _multiply(scratch, kernels, left, right, alpha, beta, staged)
    copy_plainly(result, staged)


@procedure
def _transpose(matrix: View, is_wanted: bool) -> None:
    if is_wanted:
        shape, strides = matrix.shape, matrix.strides
        shape[0], shape[1], strides[0], strides[1] = shape[1], shape[0], strides[1], strides[0]


@procedure
def _layout(matrix: View) -> tuple[int, int]:
    stride, transpose = blas.matrix_layout(matrix.shape, matrix.strides, matrix.itemsize)
    return (0 if matrix.data & (matrix.itemsize - 1) else stride), transpose


def _matrix(matrix: View) -> blas.Matrix:
    stride, transpose = _layout(matrix)
    return blas.Matrix(matrix.data, stride, transpose)


@procedure
def _route(out: View) -> tuple[int, int]:
    return blas.out_route(out.shape, out.strides, out.itemsize, not out.data & (out.itemsize - 1))


@procedure
def _multiply(
    scratch: Scratch, kernels: _Kernels, a: View, b: View, alpha: float, beta: float, out: View
) -> None:
    """For an `out` that BLAS can write where it lies. It may transpose `a` and `b`."""
    result = View(out.data, list(out.shape), list(out.strides), out.itemsize)
    is_flipped = _route(result)[0] == blas.FLIPPED
    for matrix in (a, b, result):
        _transpose(matrix, is_flipped)
    left, right = (b, a) if is_flipped else (a, b)
    left = left if _layout(left)[0] else copy_of(scratch, left)
    right = right if _layout(right)[0] else copy_of(scratch, right)
    m, n = result.shape[0], result.shape[1]
    job = blas.Job(
        kernels.gemv if m == 1 else kernels.gemm, m, n, left.shape[1], alpha, beta,
        _matrix(left), _matrix(right), blas.Matrix(result.data, _route(result)[1], blas.PLAIN),
    )  # fmt: skip
    frames.call(kernels.multiply, frames.frame_of(job), 0, 1)


@procedure
def _scale(scratch: Scratch, matrix: View, beta: float) -> None:
    if beta == 0:
        fill_with_zeros(scratch, matrix)
        return
    for row in range(matrix.shape[0]):
        for column in range(matrix.shape[1]):
            at = matrix.data + row * matrix.strides[0] + column * matrix.strides[1]
            if matrix.itemsize == 4:
                pointer_to(types.float32, at)[0] *= np.float32(beta)
            else:
                pointer_to(types.float64, at)[0] *= beta
