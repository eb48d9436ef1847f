"""The BLAS engine: a Python loop of one GEMM and one gate kernel for each stage of each step.

It serves the CPU and the GPU, through their `Steps`.
"""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence

from numbakit.backends.engine import (
    BackwardStage,
    Counts,
    ForwardStage,
    Retreat,
    Run,
    StageWeights,
    State,
    Steps,
    extent,
    units_of,
)
from numbakit.backends.interface import Backend
from numbakit.backends.pieces import multiply_in_pieces
from numbakit.core.host import Allocate, Array
from numbakit.ops.tile import tile_grad

Step = tuple[int, int, int]  # its number, its first packed row, and how many rows it has


class BlasEngine:
    """An `Engine` that uses the weights where they lie."""

    def __init__(self, backend: Backend, weights: Sequence[StageWeights]) -> None:
        self._backend, self._steps, self._weights = backend, backend.steps(), weights

    @classmethod
    def with_copies(cls, backend: Backend, weights: Sequence[StageWeights]) -> "BlasEngine":
        copies = [
            StageWeights(stage, None if ih is None else ih.copy(), hh.copy(), constants.copy())
            for stage, ih, hh, constants in weights
        ]
        return cls(backend, copies)

    def weights(self) -> Sequence[StageWeights]:
        return self._weights

    def forward(self, run: Run) -> None:
        rows = self._steps.chunk_rows(len(self._weights[0].weight_hh))
        chunk = min(max(rows // len(run.state.hidden), 1), extent(run.x, run.counts)[0])
        self._advance(self._stages(chunk, run), run.x, run.counts)

    def stepper(self, x: Array, state: State) -> Callable[[], object]:
        run = Run(x[None], None, state, [None] * len(self._weights))
        return functools.partial(self._advance, self._stages(1, run), run.x, None)

    def _stages(self, chunk: int, run: Run) -> list[ForwardStage]:
        _, _, state, outputs, saved = run
        rows, dtype, stages = (chunk + 1) * len(state.hidden), state.hidden.dtype, []
        for n, weights in enumerate(self._weights):
            products = self._backend.aligned_empty((rows, len(weights.weight_hh)), dtype)
            out, tape = self._output(n, state), saved[n] if saved else None
            stages.append(ForwardStage(weights, state.memory, out, tape, products, outputs[n]))
        return stages

    def _output(self, stage: int, state: State) -> Array:
        """Room for one step's output of a stage, or for its gradient."""
        if stage == len(self._weights) - 1:
            return state.hidden
        shape = len(state.hidden), units_of(self._weights[stage])
        return self._backend.aligned_empty(shape, state.hidden.dtype)

    def _advance(self, stages: list[ForwardStage], x: Array, counts: Counts) -> None:
        batch = len(stages[0].out)
        walk = _walk(extent(x, counts)[0], batch, counts)
        chunk = len(stages[0].products) // batch - 1
        while several := tuple(itertools.islice(walk, chunk)):
            (start, base, _), (_, first, rows) = several[0], several[-1]
            total = first + rows - base
            inputs = x[start : start + chunk] if counts is None else x[base : base + total]
            inputs = inputs.reshape(total, x.shape[-1])
            for stage in stages:
                if (weight_ih := stage.weights.weight_ih) is not None:
                    products = stage.products[batch : batch + total]
                    multiply_in_pieces(self._backend, inputs, weight_ih.T, products)
            self._steps.replay(_run_forward, stages, several)

    def backward(self, run: Retreat, allocate: Allocate) -> list[Array]:
        dy, counts, d_state, saved = run
        (steps, total), stages = extent(dy, counts), []
        for n, weights in enumerate(self._weights):
            d_gates = allocate((weights.stage.products, total, len(weights.weight_hh)), dy.dtype)
            d_out, given = self._output(n, d_state), dy if n == len(saved) - 1 else None
            stages.append(BackwardStage(weights, d_state.memory, given, saved[n], d_out, d_gates))
        self._steps.replay(_run_backward, stages, tuple(_walk(steps, len(d_state.hidden), counts)))
        return [stage.d_gates for stage in stages]

    def input_gradient(self, stage: int, d_gates: Array) -> Array:
        return self._product(d_gates, self._weights[stage].weight_ih)

    def weight_gradients(
        self, d_gates: Array, inputs: Sequence[Array], allocate: Allocate
    ) -> list[Array]:
        products = (self._product(d_gates.T, each) for each in inputs)
        return [sum_of_rows(self._backend, d_gates), *products]

    def _product(self, a: Array, b: Array) -> Array:
        out = self._backend.aligned_empty((len(a), b.shape[1]), a.dtype)
        multiply_in_pieces(self._backend, a, b, out)
        return out


def _run_forward(steps: Steps, stages: list[ForwardStage], walk: tuple[Step, ...]) -> None:
    gates = [steps.bind_forward(stage) for stage in stages]
    first_input, bound_rows = len(stages[0].out) - walk[0][1], 0
    for t, first, rows in walk:
        if rows != bound_rows:
            bound_rows = rows
            products = [
                steps.bind_gemm(
                    stages[n - 1].out[:rows], at.weights.weight_hh.T, 1.0, 0.0, at.products[:rows]
                )
                for n, at in enumerate(stages)
            ]
        for multiply, apply in zip(products, gates, strict=True):
            multiply()
            apply(t, first, rows, first_input + first)


def _run_backward(steps: Steps, stages: list[BackwardStage], walk: tuple[Step, ...]) -> None:
    bound = [
        (steps.bind_backward(at), at.d_gates[-1], at.weights.weight_hh, stages[n - 1].d_out)
        for n, at in enumerate(stages)
    ]
    for t, first, rows in reversed(walk):
        for apply, d_gates, weight_hh, d_operand in reversed(bound):
            apply(t, first, rows)
            steps.bind_gemm(d_gates[first : first + rows], weight_hh, 1.0, 0.0, d_operand[:rows])()


def sum_of_rows(backend: Backend, matrix: Array) -> Array:
    """`matrix.sum(0)`, with no error that grows with the rows."""
    sums = backend.aligned_empty(matrix.shape[1:], matrix.dtype)
    return tile_grad(matrix, (len(matrix), 1), sums.shape, out=sums)


def _walk(steps: int, batch: int, counts: Counts) -> Iterator[Step]:
    first = 0
    for t in range(steps):
        rows = batch if counts is None else int(counts[t])
        yield t, first, rows
        first += rows
