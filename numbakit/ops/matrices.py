"""The checks of a matrix product. Compiled code runs those of dtypes while it is compiled."""

from collections.abc import Sequence

import numpy as np

from numbakit.errors import BadValueError


def check_real(dtype: np.dtype, name: str) -> None:
    if dtype.type not in (np.float32, np.float64):
        raise TypeError(f"{name} must be float32 or float64, not {dtype}")


def check_dtypes(a: np.dtype, b: np.dtype) -> None:
    if a != b:
        raise TypeError(f"a and b must have one dtype, not {a} and {b}")


def check_matrix(shape: Sequence[int], name: str) -> None:
    if len(shape) != 2:
        raise BadValueError("{} must be a matrix, but has shape {}", name, tuple(shape))


def check_product(a: Sequence[int], b: Sequence[int], beta: float, has_out: bool) -> None:
    """For the shapes of op(a) and op(b)."""
    if a[1] != b[0]:
        message = "op(a) of shape {} needs as many columns as op(b) of shape {} has rows"
        raise BadValueError(message, tuple(a), tuple(b))
    if beta and not has_out:
        raise BadValueError("beta = {} scales out, but no out was given", beta)
