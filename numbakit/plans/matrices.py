"""The checks of a matrix product, and the layouts that a BLAS can use."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from numbakit.core.errors import BadValueError
from numbakit.core.marks import planner, python_only
from numbakit.core.scalars import Shape

BLAS_INT_MAX = 2**31 - 1


class MatrixLayout(NamedTuple):
    """A row-major matrix, to be read transposed or not."""

    row_stride: int  # 0 if BLAS cannot use the matrix where it lies
    is_transposed: bool


def check_real(dtype: np.dtype, name: str) -> None:
    if dtype.type not in (np.float32, np.float64):
        raise TypeError(f"{name} must be float32 or float64, not {dtype}")


@python_only
def check_dtypes(a: np.dtype, b: np.dtype) -> None:
    if a != b:
        raise TypeError(f"a and b must have one dtype, not {a} and {b}")


def check_product(a: Sequence[int], b: Sequence[int], beta: float, has_out: bool) -> None:
    """For the shapes of op(a) and op(b)."""
    if a[1] != b[0]:
        message = "op(a) of shape {} needs as many columns as op(b) of shape {} has rows"
        raise BadValueError(message, tuple(a), tuple(b))
    if beta and not has_out:
        raise BadValueError("beta = {} scales out, but no out was given", beta)


@planner
def matrix_layout(shape: Shape, strides: Shape, itemsize: int) -> MatrixLayout:
    if not (shape[0] and shape[1]):
        return MatrixLayout(max(shape[1], 1), False)
    for axis in range(2):
        rows, columns, row_bytes = shape[axis], shape[1 - axis], strides[axis]
        stride = row_bytes // itemsize if rows > 1 else columns
        is_whole = rows == 1 or stride * itemsize == row_bytes
        is_contiguous = columns == 1 or strides[1 - axis] == itemsize
        if is_contiguous and is_whole and columns <= stride <= BLAS_INT_MAX:
            return MatrixLayout(stride, axis == 1)
    return MatrixLayout(0, False)
