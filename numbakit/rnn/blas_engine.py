"""The BLAS engine: a Python loop of GEMMs and kernels, for each stage of each step.

It serves the CPU and the GPU, through their `Steps`, which may take the whole loop off its hands.
"""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from numbakit.backends.engine import Run, Steps, Weights
from numbakit.backends.interface import Backend
from numbakit.backends.pieces import multiply_in_pieces, pieces
from numbakit.cells.compiling import program_of
from numbakit.cells.narrow import is_narrow
from numbakit.cells.program import Access, Form, Product, Program, Stage
from numbakit.cells.recurrence import CALL, CHUNK, LOOP, STATE, STEP, Recurrence
from numbakit.core.host import Allocate, Array
from numbakit.ops.tile import tile_grad

Call = Callable[[], object]


class _Bound(NamedTuple):
    """A program with its weights."""

    program: Program
    matrices: list[Array]
    vectors: Array


class BlasEngine:
    """An `Engine` that uses the weights where they lie."""

    takes_scattered = False

    def __init__(self, backend: Backend, weights: Weights) -> None:
        self._backend, self._steps, self._weights = backend, backend.steps(), weights
        self._bound: dict[tuple[Recurrence, bool], _Bound] = {}

    def _bind(self, recurrence: Recurrence, is_one_step: bool) -> _Bound:
        if (key := (recurrence, is_one_step)) not in self._bound:
            is_whole = self._backend.is_asynchronous and is_narrow(
                w.node for w in recurrence.writes
            )
            form = Form(is_one_step or is_whole, self._steps.interleaves)  # then in one launch
            program, weights = program_of(recurrence, form), self._weights
            matrices = [weights.value_of(matrix.node) for matrix in program.matrices]
            self._bound[key] = _Bound(program, matrices, weights.vectors_of(program))
        return self._bound[key]

    def run(self, recurrence: Recurrence, run: Run) -> None:
        _in_turn(self._all_calls(recurrence, run))

    def stepper(self, recurrence: Recurrence, run: Run) -> Call:
        return functools.partial(_in_turn, list(self._all_calls(recurrence, run)))

    def rings(self, recurrence: Recurrence, run: Run) -> None:
        return None

    def _all_calls(self, recurrence: Recurrence, run: Run) -> Iterator[Call]:
        bound, (batch, width) = self._bind(recurrence, run.steps == 1), run.state.shape
        widths = bound.program.widths
        steps = min(max(self._steps.chunk_rows(widths[CHUNK] or 1) // batch, 1), run.steps)
        shapes = [(batch, each) for each in (width, widths[CALL], widths[STEP])]
        shapes.append((steps * batch, widths[CHUNK]))
        memory = [self._backend.aligned_empty(shape, run.state.dtype) for shape in shapes]
        for chunk in pieces(run, steps * batch, splits_steps=False):
            yield from self._calls(bound, chunk, memory)

    def _calls(self, bound: _Bound, chunk: Run, memory: list[Array]) -> list[Call]:
        """`memory` is for the next state, for the call, for a step and for a chunk."""
        state, steps, rows = chunk.state, chunk.steps, len(chunk.state)
        next_state, *own = (each[:rows] for each in memory[:-1])
        flat = memory[-1][: steps * rows]
        own.append(flat.reshape(steps, rows, flat.shape[1]))
        places = [state, next_state, state, *own, bound.vectors, *chunk.sequences]
        start, before, loop, after, _ = bound.program.phases
        calls = self._at_once(bound, start, places, places[CALL])
        calls += self._at_once(bound, before, places, flat)
        if loop:
            as_one = self._steps.bind_loop(loop, bound.matrices, places, steps)
            calls.append(as_one or _loop(self._steps, bound, places, range(steps)))
        calls += self._at_once(bound, after, places, flat)
        if steps % 2 and (width := bound.program.swapped):
            calls.append(functools.partial(np.copyto, state[:, :width], next_state[:, :width]))
        return calls

    def _at_once(
        self, bound: _Bound, stages: Sequence[Stage], places: list[Array], flat: Array
    ) -> list[Call]:
        """For a phase that takes all its steps together. `flat` has a row for each of those."""
        steps, rows = len(flat) // len(places[STATE]), len(places[STATE])
        calls: list[Call] = []
        for products, kernel in stages:
            for each in products:
                operand, result = (
                    _columns(flat if a.home == CHUNK else places[a.home], a)
                    for a in each.accesses()
                )
                arrays = operand, bound.matrices[each.matrix], result
                calls.append(functools.partial(multiply_in_pieces, self._backend, *arrays))
            if kernel:
                apply = self._steps.bind_kernel(bound.program, kernel, places, rows)
                calls.append(functools.partial(apply, 0, steps))
        return calls

    def sums(self, terms: Array, operands: Sequence[Array], allocate: Allocate) -> list[Array]:
        results = [sum_of_rows(self._backend, terms)]
        for each in operands:
            results.append(self._backend.aligned_empty((terms.shape[1], each.shape[1]), each.dtype))
            multiply_in_pieces(self._backend, terms.T, each, results[-1])
        return results


def _columns(rows: Array, access: Access) -> Array:
    return rows[:, access.at.offset : access.at.offset + access.at.size]


def _in_turn(calls: Iterable[Call]) -> None:
    for call in calls:
        call()


def _loop(backend: Steps, bound: _Bound, places: list[Array], steps: range) -> Call:
    def columns_at(access: Access, step: int) -> Array:
        place = places[step % 2 if access.home == STATE else access.home]
        return _columns(place[step] if place.ndim == 3 else place, access)

    def bind(product: Product, step: int) -> Call:
        operand, result = (columns_at(each, step) for each in product.accesses())
        return backend.bind_gemm(operand, bound.matrices[product.matrix], 1.0, 0.0, result)

    def for_each_step(product: Product) -> list[Call]:
        """The same ones recur, unless it has rows of its own at every step."""
        moves = any(places[each.home].ndim == 3 for each in product.accesses())
        return [bind(product, step) for step in (steps if moves else steps[:2])]

    program, rows = bound.program, len(places[STATE])
    stages = [
        (
            list(map(for_each_step, own)),
            kernel and backend.bind_kernel(program, kernel, places, rows),
        )
        for own, kernel in program.phases[LOOP]
    ]

    def run() -> None:
        for step in steps:
            for gemms, apply in stages:
                for each in gemms:
                    each[step % len(each)]()
                if apply:
                    apply(step, step + 1)

    return run


def sum_of_rows(backend: Backend, matrix: Array) -> Array:
    """`matrix.sum(0)`, with no error that grows with the rows."""
    sums = backend.aligned_empty(matrix.shape[1:], matrix.dtype)
    return tile_grad(matrix, (len(matrix), 1), sums.shape, out=sums)
