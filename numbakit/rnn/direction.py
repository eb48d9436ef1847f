"""One direction of one layer: its weights, and its passes over a batch."""

import math
from typing import Any, NamedTuple

import numpy as np

from numbakit.backends.engine import Engine, Run, Weights
from numbakit.backends.interface import Backend
from numbakit.backends.schedules import Ragged, Schedule
from numbakit.cells.gradients import training_of
from numbakit.cells.graph import Node
from numbakit.cells.recurrence import Recurrence, Step
from numbakit.core.host import Allocate, Array
from numbakit.rnn.blas_engine import BlasEngine
from numbakit.rnn.derived import Derived
from numbakit.rnn.options import Options
from numbakit.rnn.quantizing import SmallWeights

_COUNTED_STEPS = 1024  # at a time, so that memory does not grow with T

Arrays = dict[str, Array]


class Pass(NamedTuple):
    """From one (T, B, width) array to another, of which it writes only the steps that exist."""

    direction: int
    source: Array
    target: Array
    schedule: Schedule
    state: Array  # in the schedule's order of rows


def has_contiguous_rows(array: Array, dtype: np.dtype) -> bool:
    return array.dtype == dtype and array.strides[-1] == dtype.itemsize and array.flags.aligned


def with_contiguous_rows(array: Array, dtype: np.dtype) -> Array:
    return array if has_contiguous_rows(array, dtype) else array.astype(dtype, "C")


def engine_for(backend: Backend, weights: Weights, packs: bool) -> Engine:
    packed = packs and backend.steps().packed_engine
    return packed(weights) if packed else BlasEngine(backend, weights)


class Direction:
    """Never changes, so a running call, a pullback or a stream keeps its weights."""

    def __init__(
        self, backend: Backend, step: Step, arrays: Arrays, options: Options, weight_dtype: np.dtype
    ) -> None:
        self.arrays, self.step, self._backend = arrays, step, backend
        known = dict(zip(step.weights, arrays.values(), strict=True))
        self._weights: Any = (
            Derived(backend, options.dtype, known)
            if weight_dtype == options.dtype
            else SmallWeights(weight_dtype, known)
        )
        self.engine = engine_for(backend, self._weights, options.engine == "auto")

    def infer(self, whole: Pass) -> None:
        _, x, y, schedule, state = whole
        is_ragged, is_ready = type(schedule) is Ragged, has_contiguous_rows(x, y.dtype)
        if is_ready and not is_ragged:
            run = Run((schedule.read(x), schedule.read(y)), state, schedule.steps)
            self.engine.run(self.step.recurrence, run)
            return
        width = max(x.shape[2] + y.shape[2], 64)  # a row's indices take room too
        steps = self._backend.steps().piece_items // (x.shape[1] * width) or 1
        lies_ready = is_ready and self.engine.takes_scattered
        for piece in schedule.cut(_COUNTED_STEPS if lies_ready else steps):
            self._run(self.step.recurrence, whole._replace(schedule=piece))

    def _run(
        self, recurrence: Recurrence, run: Pass, *more: Array, backwards: bool = False
    ) -> None:
        """`more` are packed sequences."""
        (_, source, target, schedule, state), dtype = run, run.target.dtype
        is_copied = False
        if not isinstance(schedule, Ragged):
            ends = with_contiguous_rows(schedule.read(source), dtype), schedule.read(target)
        elif self.engine.takes_scattered and has_contiguous_rows(source, dtype):
            ends = schedule.scattered(source), schedule.scattered(target)
        else:
            room = self._backend.aligned_empty((*schedule.shape, target.shape[2]), dtype)
            ends, is_copied = (with_contiguous_rows(schedule.read(source), dtype), room), True
        sequences = *ends, *more
        self.engine.run(
            recurrence, Run(sequences, state, schedule.steps, schedule.counts, backwards)
        )
        if is_copied:
            schedule.write(target, ends[1])

    def _packed(self, run: Pass, width: int, allocate: Allocate) -> Array:
        dtype = run.target.dtype
        row = self._backend.steps().padded_row(width, dtype)
        return allocate((math.prod(run.schedule.shape), row), dtype)

    def record(self, run: Pass, allocate: Allocate) -> Array:
        """As `infer`, and return the tape: all that the backward pass reads."""
        training = training_of(self.step)
        tape = self._packed(run, training.tape_width, allocate)
        self._run(training.forward, run, tape)
        return tape

    def pull_back(self, run: Pass, tape: Array, allocate: Allocate, gives_dx: bool) -> Arrays:
        """From dy to dx, taking the state's gradient back to the start. Returns the weights'."""
        training = training_of(self.step)
        terms = self._packed(run, training.terms_width, allocate)
        sums: dict[Node, Array] = {}
        backward = training.backward if gives_dx else training.backward_without_dx
        if backward:  # it is empty if no wanted gradient depends on dy
            self._run(backward, run, tape, terms, backwards=True)
        for columns, operands, results in training.sums:
            found = self.engine.sums(terms[:, columns], [tape[:, at] for at in operands], allocate)
            sums.update(zip(results, found, strict=True))
        gradients = self._weights.given(sums).fresh_values(training.weight_gradients)
        return dict(zip(self.arrays, gradients, strict=True))
