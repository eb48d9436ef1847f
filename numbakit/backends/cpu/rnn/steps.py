"""The CPU's part in a recurrence. `Steps` says what the names below do."""

import sys
from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np

from numbakit.backends.cpu.blas import bind_gemm
from numbakit.backends.cpu.memory import Arena
from numbakit.backends.cpu.rnn.packed import PackedEngine as packed_engine
from numbakit.backends.cpu.rnn.pointwise import bind_backward, bind_forward
from numbakit.core.host import Allocate

__all__ = ["bind_backward", "bind_forward", "bind_gemm", "packed_engine"]

piece_items = 1 << 18


def chunk_rows(columns: int) -> int:
    return 512


def allocator(spares: deque[np.ndarray]) -> Allocate:
    return Arena(spares).allocate


def replay(run: Callable[..., None], *arguments: Any) -> None:
    run(sys.modules[__name__], *arguments)


def dropout_mask(rng: np.random.Generator, dropout: float, scale: float, x: np.ndarray) -> Any:
    return (rng.random(x.shape, np.float32) >= dropout) * x.dtype.type(scale)
