"""The CPU backend. `backend.Backend` says what the names below do."""

from numpy import empty, zeros

from numbakit.cpu.arrays import as_array, as_writable, may_overlap
from numbakit.cpu.blas import gemm
from numbakit.cpu.indexed.binding import index_check, indexed_add, indexed_copy
from numbakit.cpu.memory import aligned_empty
from numbakit.cpu.strided.copies import strided_copy
from numbakit.cpu.strided.sums import strided_sum

__all__ = [
    "aligned_empty",
    "as_array",
    "as_writable",
    "empty",
    "gemm",
    "index_check",
    "indexed_add",
    "indexed_copy",
    "may_overlap",
    "strided_copy",
    "strided_sum",
    "zeros",
]
