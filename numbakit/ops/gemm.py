"""The general matrix product."""

from typing import Any

import numpy as np

from numbakit.backend import Array, Backend, backend_of
from numbakit.ops.arguments import as_flag, as_out, as_real
from numbakit.ops.copying import apart_from


def gemm(
    a: Any,
    b: Any,
    *,
    trans_a: bool = False,
    trans_b: bool = False,
    alpha: float = 1.0,
    beta: float = 0.0,
    out: Any = None,
) -> Array:
    """Compute ``alpha * op(a) @ op(b) + beta * out`` with BLAS.

    >>> import numbakit as nk
    >>> nk.gemm([[1.0, 2.0], [3.0, 4.0]], [[1.0, 1.0]], trans_b=True, alpha=10)
    array([[30.],
           [70.]])

    Parameters
    ----------
    a, b : array_like
        Matrices, both float32 or both float64. One whose rows or columns are contiguous is not
        copied.
    trans_a, trans_b : bool
        Whether `op` transposes that matrix.
    alpha, beta : float
        With ``beta=0``, `out` is not read, so it may hold NaN. Any other `beta` needs `out`.
        With ``alpha=0``, `a` and `b` are not read.
    out : array, optional
        Receives the result, whose shape and dtype it must have.

    Returns
    -------
    array
        `out`, or a new C-contiguous matrix.
    """
    backend = backend_of(a, b, out)
    left, right = _as_matrix(backend, a, "a", trans_a), _as_matrix(backend, b, "b", trans_b)
    alpha, beta = as_real(alpha, "alpha"), as_real(beta, "beta")
    if left.dtype != right.dtype:
        raise TypeError(f"a and b must have one dtype, not {left.dtype} and {right.dtype}")
    if left.shape[1] != right.shape[0]:
        raise ValueError(
            f"op(a) of shape {left.shape} needs as many columns as op(b) of shape {right.shape} "
            "has rows"
        )
    shape = left.shape[0], right.shape[1]
    if out is None:
        if beta:
            raise ValueError(f"beta = {beta} scales out, but no out was given")
        result = backend.empty(shape, left.dtype)
    else:
        result = as_out(backend, out, shape, left.dtype)
        left, right = apart_from(backend, result, left), apart_from(backend, result, right)
    backend.gemm(left, right, alpha, beta, result)
    return backend.result(result) if out is None else out


def _as_matrix(backend: Backend, value: Any, name: str, transpose: bool) -> Array:
    matrix = backend.as_array(value, name)
    if matrix.dtype.type not in (np.float32, np.float64):
        raise TypeError(f"{name} must be float32 or float64, not {matrix.dtype}")
    if matrix.ndim != 2:
        raise ValueError(f"{name} must be a matrix, but has shape {matrix.shape}")
    if not matrix.dtype.isnative:
        matrix = matrix.astype(matrix.dtype.type)
    return matrix.T if as_flag(transpose, f"trans_{name}") else matrix
