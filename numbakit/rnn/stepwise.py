"""The BLAS engine: a Python loop of one GEMM and one gate kernel for each stage of each step."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from numbakit.cpu.blas import bind_gemm, gemm
from numbakit.cpu.memory import Allocate
from numbakit.cpu.rnn.pointwise import bind_backward, bind_forward
from numbakit.ops.tile import tile_grad
from numbakit.rnn.engine import Counts, StageWeights, State, extent, units_of

_CHUNK_ROWS = 512  # rows of x in one input GEMM, which bounds the workspace


class _ForwardStage(NamedTuple):
    weight_ih: np.ndarray | None
    weight_hh_t: np.ndarray
    products: np.ndarray  # the recurrent product, then the input's for a chunk of steps
    out: np.ndarray  # (B, U)
    sequence: np.ndarray | None
    apply: Callable[[int, int, int], object]


class BlasEngine:
    """An `Engine` that uses the weights where they lie."""

    def __init__(self, weights: Sequence[StageWeights]) -> None:
        self._weights = weights

    @classmethod
    def with_copies(cls, weights: Sequence[StageWeights]) -> "BlasEngine":
        return cls(
            [
                StageWeights(stage, None if ih is None else ih.copy(), hh.copy(), constants.copy())
                for stage, ih, hh, constants in weights
            ]
        )

    def weights(self) -> Sequence[StageWeights]:
        return self._weights

    def forward(
        self,
        x: np.ndarray,
        counts: Counts,
        state: State,
        outputs: Sequence[np.ndarray | None],
        saved: Sequence[np.ndarray] | None,
    ) -> None:
        chunk = min(max(_CHUNK_ROWS // len(state.hidden), 1), extent(x, counts)[0])
        _advance(self._stages(chunk, state, outputs, saved), x, counts, state.hidden)

    def stepper(self, x: np.ndarray, state: State) -> Callable[[], object]:
        stages = self._stages(1, state, [None] * len(self._weights), None)
        return functools.partial(_advance, stages, x[None], None, state.hidden)

    def _stages(
        self,
        chunk: int,
        state: State,
        outputs: Sequence[np.ndarray | None],
        saved: Sequence[np.ndarray] | None,
    ) -> list[_ForwardStage]:
        batch, dtype, stages = len(state.hidden), state.hidden.dtype, []
        for n, weights in enumerate(self._weights):
            products = np.empty(((chunk + 1) * batch, len(weights.weight_hh)), dtype)
            is_last = n == len(outputs) - 1
            out = state.hidden if is_last else np.empty((batch, units_of(weights)), dtype)
            apply = bind_forward(weights, state.memory, out, saved[n] if saved else None, products)
            matrices = weights.weight_ih, weights.weight_hh.T
            stages.append(_ForwardStage(*matrices, products, out, outputs[n], apply))
        return stages

    def backward(
        self,
        dy: np.ndarray,
        counts: Counts,
        d_state: State,
        saved: Sequence[np.ndarray],
        allocate: Allocate,
    ) -> list[np.ndarray]:
        batch, dtype, (steps, total) = len(d_state.hidden), dy.dtype, extent(dy, counts)
        d_operand, stages, gradients = d_state.hidden, [], []
        for n, weights in enumerate(self._weights):
            is_last, products = n == len(saved) - 1, weights.stage.products
            d_gates = allocate((products, total, len(weights.weight_hh)), dtype)
            d_out = d_state.hidden if is_last else np.empty((batch, units_of(weights)), dtype)
            apply = bind_backward(
                weights, d_state.memory, dy if is_last else None, saved[n], d_out, d_gates
            )
            stages.append((apply, d_gates[-1], weights.weight_hh, d_operand))
            gradients.append(d_gates)
            d_operand = d_out
        for t, first, rows in reversed(list(_steps(steps, batch, counts))):
            for apply, d_gates, weight_hh, d_operand in reversed(stages):
                apply(t, first, rows)
                gemm(d_gates[first : first + rows], weight_hh, 1.0, 0.0, d_operand[:rows])
        return gradients

    def input_gradient(self, stage: int, d_gates: np.ndarray) -> np.ndarray:
        weight_ih = self._weights[stage].weight_ih
        assert weight_ih is not None
        return _product(d_gates, weight_ih)

    def weight_gradients(
        self, d_gates: np.ndarray, inputs: Sequence[np.ndarray], allocate: Allocate
    ) -> list[np.ndarray]:
        return [sum_of_rows(d_gates), *(_product(d_gates.T, each) for each in inputs)]


def _advance(
    stages: list[_ForwardStage], x: np.ndarray, counts: Counts, hidden: np.ndarray
) -> None:
    batch, bound_rows = len(hidden), 0
    walk, chunk = _steps(extent(x, counts)[0], batch, counts), len(stages[0].products) // batch - 1
    while several := list(itertools.islice(walk, chunk)):
        (start, base, _), (_, first, rows) = several[0], several[-1]
        total = first + rows - base
        inputs = x[start : start + chunk] if counts is None else x[base : base + total]
        inputs = inputs.reshape(total, x.shape[-1])
        for stage in stages:
            if stage.weight_ih is not None:
                gemm(inputs, stage.weight_ih.T, 1.0, 0.0, stage.products[batch : batch + total])
        for t, first, rows in several:
            if rows != bound_rows:
                bound_rows, bound = rows, _bind(stages, hidden, rows)
            for multiply, apply, out, sequence in bound:
                multiply()
                apply(first, rows, batch + first - base)
                if sequence is not None:
                    sequence[t if counts is None else slice(first, first + rows)] = out


def _bind(stages: list[_ForwardStage], hidden: np.ndarray, rows: int) -> list[tuple[Any, ...]]:
    """For each stage: its recurrent product, its gates, their output and the sequence for it."""
    bound, operand = [], hidden[:rows]
    for _, weight_hh_t, products, out, sequence, apply in stages:
        multiply, operand = bind_gemm(operand, weight_hh_t, 1.0, 0.0, products[:rows]), out[:rows]
        bound.append((multiply, apply, operand, sequence))
    return bound


def sum_of_rows(matrix: np.ndarray) -> np.ndarray:
    """`matrix.sum(0)`, with no error that grows with the rows."""
    return tile_grad(matrix, (len(matrix), 1), matrix.shape[1:])


def _steps(steps: int, batch: int, counts: Counts) -> Iterator[tuple[int, int, int]]:
    """Each step's number, its first packed row, and how many rows it has."""
    first = 0
    for t in range(steps):
        rows = batch if counts is None else int(counts[t])
        yield t, first, rows
        first += rows


def _product(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    out = np.empty((len(a), b.shape[1]), a.dtype)
    gemm(a, b, 1.0, 0.0, out)
    return out
