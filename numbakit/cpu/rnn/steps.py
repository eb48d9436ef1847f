"""The CPU's part in the BLAS engine. `rnn.engine.Steps` says what the names below do."""

import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from numbakit.cpu.blas import bind_gemm
from numbakit.cpu.rnn import pointwise
from numbakit.cpu.rnn.pointwise import bind_backward
from numbakit.rnn.engine import StageWeights

__all__ = ["bind_backward", "bind_gemm"]

piece_items = 1 << 18


def chunk_rows(columns: int) -> int:
    return 512


def bind_forward(
    weights: StageWeights,
    memory: np.ndarray,
    out: np.ndarray,
    saved: np.ndarray | None,
    products: np.ndarray,
    sequence: np.ndarray | None,
) -> Callable[[int, int, int, int], object]:
    apply = pointwise.bind_forward(weights, memory, out, saved, products)

    def forward(step: int, first: int, rows: int, input_row: int) -> None:
        apply(first, rows, input_row)
        if sequence is not None:
            sequence[step if sequence.ndim == 3 else slice(first, first + rows)] = out[:rows]

    return forward


def replay(run: Callable[..., None], *arguments: Any) -> None:
    run(sys.modules[__name__], *arguments)


def dropout_mask(rng: np.random.Generator, dropout: float, scale: float, x: np.ndarray) -> Any:
    return (rng.random(x.shape, np.float32) >= dropout) * x.dtype.type(scale)
