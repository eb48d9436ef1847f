"""From float64 to float32, so that a number which guards against NaN still does."""

import numpy as np

_SINGLE = np.finfo(np.float32)


def narrowed(array: np.ndarray) -> np.ndarray:
    """A new float32 array, in which nothing has become 0 or ±1, as 1e-300 and 1 - 1e-12 would."""
    single = array.astype(np.float32, "C")
    if array.dtype == np.float64:
        vanishes = (abs(single) < _SINGLE.tiny) & (array != 0)
        single[vanishes] = np.copysign(_SINGLE.tiny, array[vanishes])
        is_near = (abs(single) == 1) & (single != array)
        single[is_near] *= np.where(abs(array[is_near]) < 1, 1 - _SINGLE.epsneg, 1 + _SINGLE.eps)
    return single


def narrowed_constant(array: np.ndarray) -> np.ndarray:
    """Nor has anything become infinite, as the -1e300 that masks a score would."""
    single = narrowed(array)
    return np.clip(single, _SINGLE.min, _SINGLE.max, out=single, where=np.isfinite(array))
