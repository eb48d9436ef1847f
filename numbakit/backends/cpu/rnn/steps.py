"""The CPU's part in a recurrence. `Steps` says what the names below do."""

from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numba import types

from numbakit.backends.cpu import threads
from numbakit.backends.cpu.blas import bind_gemm
from numbakit.backends.cpu.memory import Arena, padded_row, sparse_zeros
from numbakit.backends.cpu.rnn.kernels import Code, code_of
from numbakit.backends.cpu.rnn.packed import PackedEngine as packed_engine
from numbakit.cells.program import Kernel, Program
from numbakit.compiler.frame import NULL
from numbakit.compiler.jit import routine
from numbakit.compiler.modes import flush_subnormals, restore_mode
from numbakit.compiler.pointer import address_of, pointer_to
from numbakit.core.host import Allocate
from numbakit.indexmath import ALL_GOOD

__all__ = ["bind_gemm", "packed_engine", "padded_row", "sparse_zeros"]

interleaves = False
piece_items = 1 << 18


def chunk_rows(width: int) -> int:
    return 512


def allocator(spares: deque[np.ndarray]) -> Allocate:
    return Arena(spares).allocate


def bind_loop(*arguments: Any) -> None:
    """That is the packed engine's job."""


def dropout_mask(rng: np.random.Generator, dropout: float, scale: float, x: np.ndarray) -> Any:
    return (rng.random(x.shape, np.float32) >= dropout) * x.dtype.type(scale)


class _Call(NamedTuple):
    """Each `Place` follows."""

    step: int
    last_step: int
    rows: int
    code: Code


_PLACES_AT = 8 * len(_Call._fields)


@routine
def whole_kernel() -> threads.KernelRoutine:
    """Serial, since it runs between BLAS calls, whose idle threads would fight ours for cores."""

    def run(call: _Call, part: int, parts: int) -> int:
        places, mode = pointer_to(types.int64, address_of(call) + _PLACES_AT), flush_subnormals()
        call.code(places, places, call.step, call.last_step, 0, call.rows, 0, 1)
        restore_mode(mode)
        return ALL_GOOD

    return run


def bind_kernel(
    program: Program, kernel: Kernel, places: Sequence[np.ndarray], rows: int
) -> Callable[..., object]:
    words: list[Any] = [rows, code_of(program, places[0].dtype)[kernel]]
    for place in places:
        strides = (0, 0, *place.strides)
        words += place, strides[-3], strides[-2], NULL
    run, fixed = threads.runner(whole_kernel(), 1), tuple(words)
    return lambda step, last_step: run((step, last_step, fixed))
