"""Running a kernel from compiled code, on the calling thread, and reporting what it refuses."""

from typing import Any, NamedTuple

import numpy as np
from numba import types

from numbakit.backends.cpu import blas, threads
from numbakit.compiler import unboxing
from numbakit.compiler.pointer import copy_items, found_at, pointer_to, stack
from numbakit.compiler.procedures import stand_in
from numbakit.compiler.views import View, call_frame
from numbakit.core.errors import BadValueError
from numbakit.core.marks import procedure
from numbakit.indexmath import ALL_GOOD, locate
from numbakit.plans import lookups
from numbakit.plans.strided import own_axes


class Launch(NamedTuple):
    kernel: int
    job: int
    parts: int

    def __call__(self, arguments: Any) -> int:
        kernel = found_at(threads.KERNEL_ROUTINE, self.kernel)
        frame = call_frame(self.job, arguments)
        status = ALL_GOOD
        for part in range(self.parts):
            status = min(status, kernel(frame, part, self.parts))
        return status


@stand_in(threads.bind)
def _bind(kernel: int, job: Any, workers: int = 1, parts: int = 0) -> Launch:
    return Launch(kernel, unboxing.kept(job), parts or 1)


@stand_in(threads.most_workers)
def _one_worker(work: float) -> int:
    return 1


@stand_in(blas.gemm_in_halves)
def _refuse_size(a: View, b: View, alpha: float, beta: float, out: View) -> None:
    message = "in compiled code, gemm takes no size above 2**31 - 1, but was given {}"
    raise BadValueError(message, max(a.shape[0], a.shape[1], b.shape[1]))


class BadLookupError(IndexError):
    """Made of an index's bits and `DType`, and then the other arguments of `index_message`."""

    def __str__(self) -> str:
        bits, (kind, itemsize), shape, status, *rest = self.args
        index = int(np.int64(bits).astype(f"{chr(kind)}{itemsize}"))
        return lookups.index_message(shape, status, index, *rest)


@stand_in(lookups.refuse_index)
@procedure
def _refuse_index(pairs: lookups.Pairing, indices: View, status: int) -> None:
    position, (form, _, ranks) = status // len(pairs.sizes), pairs.indexing
    walked, bits = own_axes(indices.shape, indices.strides), stack(types.int64, 1)
    at = locate(pointer_to(types.int64, unboxing.kept(walked)), len(walked), position)[1]
    index, bits[0] = pointer_to(types.uint8, indices.address + at), 0
    copy_items(pointer_to(types.uint8, bits), index, indices.itemsize)
    dtype, shape = (indices.dtype.kind, indices.itemsize), indices.shape
    raise BadLookupError(
        bits[0], dtype, tuple(shape), status, tuple(pairs.sizes), pairs.mode, form, tuple(ranks)
    )
