"""The CPU's part in a recurrence. `Steps` says what the names below do."""

import sys
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from numbakit.backends.cpu import threads
from numbakit.backends.cpu.blas import bind_gemm
from numbakit.backends.cpu.memory import Arena, padded_row
from numbakit.backends.cpu.rnn.kernels import Code, code_of
from numbakit.backends.cpu.rnn.packed import PackedEngine as packed_engine
from numbakit.cells.program import Kernel
from numbakit.compiler.frame import NULL
from numbakit.compiler.jit import routine
from numbakit.compiler.modes import flush_subnormals, restore_mode
from numbakit.compiler.pointer import Ints
from numbakit.compiler.unboxing import kept
from numbakit.core.host import Allocate
from numbakit.indexmath import ALL_GOOD

__all__ = ["bind_gemm", "packed_engine", "padded_row"]

piece_items = 1 << 18


def chunk_rows(width: int) -> int:
    return 512


def allocator(spares: deque[np.ndarray]) -> Allocate:
    return Arena(spares).allocate


def replayable(bind: Callable[..., Any], *arguments: Any) -> Any:
    return bind(sys.modules[__name__], *arguments)


def dropout_mask(rng: np.random.Generator, dropout: float, scale: float, x: np.ndarray) -> Any:
    return (rng.random(x.shape, np.float32) >= dropout) * x.dtype.type(scale)


class _Call(NamedTuple):
    code: Code
    places: Ints
    rows: int
    step: int
    last_step: int


@routine
def whole_kernel() -> threads.KernelRoutine:
    """Serial, since it runs between BLAS calls, whose idle threads would fight ours for cores."""

    def run(call: _Call, part: int, parts: int) -> int:
        mode = flush_subnormals()
        call.code(call.places, call.places, call.step, call.last_step, 0, call.rows, 0, 1)
        restore_mode(mode)
        return ALL_GOOD

    return run


def bind_kernel(kernel: Kernel, places: Sequence[np.ndarray], rows: int) -> Callable[..., object]:
    words: list[Any] = []
    for place in places:
        words += place, *(0, 0, *place.strides)[-3:-1], NULL
    call = code_of(kernel, places[0].dtype), kept(words), rows
    run = threads.runner(whole_kernel(), 1)
    return lambda step, last_step: run((*call, step, last_step))
