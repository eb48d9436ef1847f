"""The general matrix product."""

from typing import Any

from numbakit.backends.choice import backend_of
from numbakit.backends.copying import apart_from
from numbakit.backends.interface import Backend
from numbakit.compiler.overloads import overloaded_in
from numbakit.core.errors import BadValueError
from numbakit.core.host import Array, mark_written, transposed
from numbakit.core.marks import by_type
from numbakit.core.scalars import as_flag, as_real
from numbakit.ops.arguments import as_result
from numbakit.plans.matrices import check_dtypes, check_product, check_real


@overloaded_in("operations")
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
    left = _as_matrix(backend, a, "a", as_flag(trans_a, "trans_a"))
    right = _as_matrix(backend, b, "b", as_flag(trans_b, "trans_b"))
    alpha, beta = as_real(alpha, "alpha"), as_real(beta, "beta")
    check_dtypes(left.dtype, right.dtype)
    check_product(left.shape, right.shape, beta, out is not None)
    result = as_result(backend, out, left.shape[:1] + right.shape[1:], left.dtype)
    if out is not None:
        left, right = apart_from(backend, result, left), apart_from(backend, result, right)
        mark_written(out)
    backend.gemm(left, right, alpha, beta, result)
    return backend.result(result) if out is None else out


def _as_matrix(backend: Backend, value: Any, name: str, transpose: bool) -> Array:
    matrix = _as_native(backend.as_array(value, name), name)
    if len(matrix.shape) != 2:
        raise BadValueError("{} must be a matrix, but has shape {}", name, tuple(matrix.shape))
    return transposed(matrix) if transpose else matrix


@by_type
def _as_native(value: Array, name: str) -> Array:
    check_real(value.dtype, name)
    return value if value.dtype.isnative else value.astype(value.dtype.type)
