"""One direction of one layer: its weights, and its passes over a batch."""

import math
from typing import Any, NamedTuple

import numpy as np

from numbakit.backends.engine import Engine, Run, Weights
from numbakit.backends.interface import Backend
from numbakit.backends.schedules import Ragged, Schedule
from numbakit.cells.graph import Node
from numbakit.cells.passes import SHORT_ROW, inference_of, training_of
from numbakit.cells.recurrence import Recurrence, Step
from numbakit.core.host import Allocate, Array
from numbakit.rnn.blas_engine import BlasEngine
from numbakit.rnn.derived import Derived
from numbakit.rnn.options import Options
from numbakit.rnn.quantizing import SmallWeights
from numbakit.rnn.totals import totals_of

_COUNTED_STEPS = 1024  # at a time, so that memory does not grow with T
_SUMMED_STEPS = {4: 1 << 13, 8: 1 << 24}  # by the size of a float
_FEW_ITEMS = 1 << 12  # which are converted in one piece

Arrays = dict[str, Array]


class Tape(NamedTuple):
    rows: Array  # of all steps
    held: list[Array]  # the states that the step leaves as they are


class Pass(NamedTuple):
    """From some (T, B, width) arrays to others, of which it writes only the steps that exist."""

    direction: int
    sources: list[Array]
    targets: list[Array]
    schedule: Schedule
    state: Array  # in the schedule's order of rows


def has_contiguous_rows(array: Array, dtype: np.dtype) -> bool:
    is_dense = array.strides[-1] == dtype.itemsize or array.shape[-1] == 1
    return array.dtype == dtype and is_dense and array.flags.aligned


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
        self.inference = inference_of(step)

    def inferred_at_once(self, xs: list[Array], ys: list[Array], state: Array) -> bool:
        """A shortcut for `infer` over all steps in their order, unless much must be converted."""
        ends = xs + ys
        for n, x in enumerate(xs):
            if not has_contiguous_rows(x, state.dtype):
                if x.size > _FEW_ITEMS:
                    return False
                ends[n] = x.astype(state.dtype, "C")
        self.engine.run(self.inference, Run(ends, state, len(xs[0])))
        return True

    def infer(self, whole: Pass) -> None:
        _, sources, targets, schedule, state = whole
        steps = schedule.steps  # at a time
        if not self._lies_ready(whole):
            width = max(sum(each.shape[2] for each in sources + targets), 64)  # indices take room
            steps = self._backend.steps().piece_items // (len(state) * width) or 1
        elif type(schedule) is Ragged:
            steps = _COUNTED_STEPS
        if steps >= schedule.steps:
            self._run(self.inference, whole)
        else:
            for piece in schedule.cut(steps):
                self._run(self.inference, whole._replace(schedule=piece))

    def _lies_ready(self, run: Pass) -> bool:
        """Whether the engine can take its arrays where they are."""
        is_ready = self.engine.takes_scattered or type(run.schedule) is not Ragged
        for each in run.sources:
            is_ready = is_ready and has_contiguous_rows(each, run.state.dtype)
        return is_ready

    def _run(
        self, recurrence: Recurrence, run: Pass, *more: Array, backwards: bool = False
    ) -> None:
        """`more` are packed sequences."""
        (_, sources, targets, schedule, state), rooms = run, []
        if type(schedule) is Ragged and self._lies_ready(run):
            ends: list[Any] = list(map(schedule.scattered, sources + targets))
        else:
            ends = []
            for x in sources:
                ends.append(with_contiguous_rows(schedule.read(x), state.dtype))
            for y in targets:
                if type(schedule) is Ragged:
                    shape = *schedule.shape, y.shape[2]
                    rooms.append((y, room := self._backend.aligned_empty(shape, y.dtype)))
                    ends.append(room)
                else:
                    ends.append(schedule.read(y))
        ends += more
        self.engine.run(recurrence, Run(ends, state, schedule.steps, schedule.counts, backwards))
        for y, room in rooms:
            schedule.write(y, room)

    def _packed(self, run: Pass, width: int, allocate: Allocate, is_summed: bool) -> Array:
        """Rows that are summed over, or are long, are padded."""
        dtype, rows = run.state.dtype, math.prod(run.schedule.shape)
        if is_summed or width >= SHORT_ROW:
            width = self._backend.steps().padded_row(width, dtype)
        return allocate((rows, max(width, 1)), dtype)

    def record(self, run: Pass, allocate: Allocate) -> Tape:
        """As `infer`, and return all that the backward pass reads."""
        training = training_of(self.step)
        rows = self._packed(run, training.tape_width, allocate, False)
        self._run(training.forward, run, rows)
        return Tape(rows, [run.state[:, columns].copy() for columns, _ in training.held])

    def pull_back(self, run: Pass, tape: Tape, allocate: Allocate, gives_dx: bool) -> Arrays:
        """From dy to dx, taking the state's gradient back to the start. Returns the weights'."""
        training = training_of(self.step)
        terms = tape.rows  # which stands in, if there are none
        if training.totals:
            terms = self._packed(run, training.terms_width, allocate, True)
        backward = training.backward if gives_dx else training.backward_without_dx
        if training.sums or training.held:
            sums = self._run_with_sums(backward, run, tape, terms, allocate)
        else:
            self._run(backward, run, tape.rows, terms, backwards=True)
            sums = {}
        sums |= totals_of(self.step).summed(self._backend, self.engine, terms, tape.rows, allocate)
        gradients = self._weights.given(sums).fresh_values(training.weight_gradients)
        return dict(zip(self.arrays, gradients, strict=True))

    def _run_with_sums(
        self, backward: Recurrence, run: Pass, tape: Tape, terms: Array, allocate: Allocate
    ) -> dict[Node, Array]:
        """On the longer state that `Training` describes. Gives the totals of its sums."""
        training, (batch, width), dtype = training_of(self.step), run.state.shape, run.state.dtype
        row = self._backend.steps().padded_row(training.state_width, dtype)
        state = self._backend.aligned_zeros((batch, row), dtype)
        state[:, :width] = run.state
        for (_, columns), values in zip(training.held, tape.held, strict=True):
            state[:, columns] = values
        first = self.step.changing_width
        last = min((own.start for _, own in training.held), default=training.state_width)
        growing, earlier, stop = state[:, first:last], None, len(tape.rows)
        for piece in list(run.schedule.cut(_SUMMED_STEPS[dtype.itemsize]))[::-1]:
            if stop < len(tape.rows):  # so that no sum gets too many terms for its precision
                earlier = growing.copy() if earlier is None else earlier + growing
                growing[...] = 0
            rows = slice(stop - math.prod(piece.shape), stop)
            own = run._replace(schedule=piece, state=state)
            self._run(backward, own, tape.rows[rows], terms[rows], backwards=True)
            stop = rows.start
        if earlier is not None:
            growing += earlier
        run.state[...] = state[:, :width]
        if not training.sums:
            return {}
        (totals,) = self.engine.sums(state[:, width:last], [], allocate)
        sums = training.sums.items()
        return {n: totals[at.start - width :][: n.size].reshape(n.shape).copy() for n, at in sums}
