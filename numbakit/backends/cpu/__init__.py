"""The CPU backend. `Backend` says what the names below do."""

import contextlib
import sys
from typing import Any

from numpy import asarray as from_host
from numpy import asarray as result
from numpy import asarray as to_host
from numpy import empty, zeros
from numpy import ndarray as array_type

from numbakit.backends.cpu.blas import gemm
from numbakit.backends.cpu.lookup.bags import (
    bag_bounds,
    find_best,
    finish_bags,
    reduce_bags,
    spread_bags,
)
from numbakit.backends.cpu.lookup.rows import check_indices, copy_rows, fold_rows
from numbakit.backends.cpu.memory import aligned_empty, aligned_zeros
from numbakit.backends.cpu.strided.legs import strided_copy
from numbakit.backends.cpu.strided.stretches import strided_sum
from numbakit.compiler.building import imported
from numbakit.core.host import as_array, as_writable, may_overlap

device, is_asynchronous = "cpu", False
_SERVING: Any = contextlib.nullcontext(sys.modules[__name__])


def steps() -> Any:
    return imported("numbakit.backends.cpu.rnn.steps")


def serving(*values: Any) -> Any:
    return _SERVING
