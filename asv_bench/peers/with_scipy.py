import itertools
from typing import Any

import numpy as np
import scipy

VERSION = scipy.__version__


def gather_reduce(table: Any, draws: list[Any], offsets: Any, reduce: str, weights: Any) -> Any:
    if reduce == "max":
        return []
    sizes, shape = np.diff(offsets), (len(offsets) - 1, len(table))
    data = np.ones(offsets[-1], table.dtype) if weights is None else weights
    data = data / np.repeat(sizes, sizes).astype(table.dtype) if reduce == "mean" else data
    fresh = itertools.cycle(
        [scipy.sparse.csr_array((data, draw, offsets), shape) for draw in draws]
    )
    return lambda: next(fresh) @ table
