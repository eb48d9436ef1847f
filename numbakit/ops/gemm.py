"""The general matrix product."""

from typing import Any

from numbakit.backend import Array, Backend, backend_of
from numbakit.cpu.arrays import mark_written
from numbakit.ops.arguments import as_flag, as_out, as_real
from numbakit.ops.copying import apart_from
from numbakit.ops.matrices import check_dtypes, check_matrix, check_product, check_real
from numbakit.overloads import compilable


@compilable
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
    check_dtypes(left.dtype, right.dtype)
    check_product(left.shape, right.shape, beta, out is not None)
    shape = left.shape[0], right.shape[1]
    if out is None:
        result = backend.empty(shape, left.dtype)
    else:
        result = as_out(backend, out, shape, left.dtype)
        left, right = apart_from(backend, result, left), apart_from(backend, result, right)
        mark_written(out)
    backend.gemm(left, right, alpha, beta, result)
    return backend.result(result) if out is None else out


def _as_matrix(backend: Backend, value: Any, name: str, transpose: bool) -> Array:
    matrix = backend.as_array(value, name)
    check_real(matrix.dtype, name)
    check_matrix(matrix.shape, name)
    if not matrix.dtype.isnative:
        matrix = matrix.astype(matrix.dtype.type)
    return matrix.T if transpose is not False and as_flag(transpose, f"trans_{name}") else matrix
