"""The CPU backend. `backend.Backend` says what the names below do."""

import contextlib
import importlib
import sys
from typing import Any

from numpy import asarray as from_host
from numpy import asarray as result
from numpy import asarray as to_host
from numpy import empty, zeros

from numbakit.cpu.arrays import as_array, as_writable, may_overlap
from numbakit.cpu.blas import gemm
from numbakit.cpu.building import once
from numbakit.cpu.indexed.binding import index_check, indexed_add, indexed_copy
from numbakit.cpu.memory import aligned_empty, aligned_zeros
from numbakit.cpu.strided.copies import strided_copy
from numbakit.cpu.strided.sums import strided_sum

__all__ = [
    "aligned_empty",
    "aligned_zeros",
    "as_array",
    "as_writable",
    "device",
    "empty",
    "from_host",
    "gemm",
    "index_check",
    "indexed_add",
    "indexed_copy",
    "may_overlap",
    "result",
    "serving",
    "steps",
    "strided_copy",
    "strided_sum",
    "to_host",
    "zeros",
]

device = "cpu"
_SERVING: Any = contextlib.nullcontext(sys.modules[__name__])


@once
def steps() -> Any:
    return importlib.import_module("numbakit.cpu.rnn.steps")  # which needs `rnn`, which needs this


def serving(*values: Any) -> Any:
    return _SERVING
