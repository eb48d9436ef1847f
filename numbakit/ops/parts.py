"""The checks on the parts of a split or a concat.

Everything here is pure, and in the Python that `overloads.inlining` compiles.
"""

from collections.abc import Sequence

import numpy as np

from numbakit.errors import BadValueError

_MOST_EMPTY_PARTS = 1 << 24


def equal_size(size: int, num: int) -> int:
    """That of each of `num` parts."""
    if num < 1 or size % num:
        raise BadValueError("num = {} must be a positive divisor of the axis's size, {}", num, size)
    if num > max(size, _MOST_EMPTY_PARTS):
        raise BadValueError("num = {} is too many parts for an empty axis", num)
    return size // num


def size_left(size: int, sizes: Sequence[int]) -> int:
    """What a -1 among `sizes` stands for."""
    rest, is_open = size, False
    for each in sizes:
        if each < -1 or (each == -1 and is_open):
            message = "sizes = {} may hold one -1, and no other negative number"
            raise BadValueError(message, tuple(sizes))
        if each == -1:
            is_open = True
        elif rest >= 0:  # or it could overflow
            rest -= each
    if len(sizes) == 0 or rest < 0 or (rest > 0 and not is_open):
        raise BadValueError("sizes = {} do not add up to the axis's size, {}", tuple(sizes), size)
    return rest


def check_any(count: int) -> None:
    if count == 0:
        raise BadValueError("arrays is empty, but there must be at least one to concat")


def common_dtype(dtypes: Sequence[np.dtype]) -> np.dtype:
    """For Python alone."""
    try:
        return np.result_type(*dtypes)
    except TypeError:
        raise TypeError(f"arrays have no common dtype: {', '.join(map(str, dtypes))}") from None


def check_part(number: int, shape: Sequence[int], first: Sequence[int], axis: int) -> None:
    """Whether a part of this shape can be joined to the first."""
    fits = len(shape) == len(first)
    for n, size in enumerate(shape):
        fits = fits and (n == axis or size == first[n])
    if not fits:
        message = "arrays[{}] has shape {} and arrays[0] {}, but they may differ only on axis {}"
        raise BadValueError(message, number, tuple(shape), tuple(first), axis)
