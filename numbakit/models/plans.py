"""A model that is compiled for inputs of some shapes."""

import operator
from collections import ChainMap
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from numbakit.backends import cpu
from numbakit.backends.cpu import threads
from numbakit.backends.cpu.rnn.matrices import packed_form
from numbakit.backends.cpu.rnn.packed import Bound
from numbakit.backends.cpu.rnn.planning import Planner, form_for
from numbakit.backends.engine import Run
from numbakit.cells.compiling import program_of
from numbakit.cells.passes import inference_of
from numbakit.cells.recurrence import STEP
from numbakit.cells.standins import Value
from numbakit.compiler.unboxing import kept
from numbakit.models.source import Arrays, Source
from numbakit.models.tracing import MOST_ITEMS, Traced, check_limit
from numbakit.rnn.derived import Derived

_SHARED_TERMS, _CACHED_BYTES = 1 << 21, 5 << 18
_LAYOUT = operator.attrgetter("shape", "strides", "dtype")
_PLAIN = {np.ndarray, int, float, bool, np.int32, np.int64}  # of which no value needs a check


class Plan:
    """A model's plans share their packed weights."""

    def __init__(self, source: Source, traced: Traced, others: Iterable["Plan"]) -> None:
        self.step, self.known, self.fed, outputs = traced
        self.dtype, self.is_batched = dtype, _ = source.dtype, source.is_batched
        self.shapes = [y.shape[source.is_batched :] for y in outputs if isinstance(y, Value)]
        self._dtypes = [each.dtype for each in source.outputs.values()]
        self._constants = {n: y for n, y in enumerate(outputs) if not isinstance(y, Value)}
        self.are_floats = not self._constants and set(self._dtypes) == {dtype}
        program = program_of(
            inference_of(self.step), form_for(dtype, True)._replace(is_rushed=True)
        )
        check_limit(program.widths[STEP], MOST_ITEMS, "items")
        weights = Derived(
            cpu, dtype, dict(zip(self.step.weights, source.weights.values(), strict=True))
        )
        lent: Any = ChainMap(*(each._forms for each in others))
        self._forms: dict[Any, Any] = {
            each: lent.get(each) or packed_form(weights, each) for each in program.matrices
        }
        vectors = lent[program.vectors] if program.vectors in lent else weights.vectors_of(program)
        planner = Planner(program, dtype, dtype.itemsize)
        self.bound = Bound(planner, kept((vectors, *self._forms.values())))
        self._forms[program.vectors] = vectors
        # Threads share only these of one row's work. They gain on much of it, or by their caches.
        shared = [each for stages in program.phases for own, _ in stages for each in own]
        items = [each.depth * each.width for each in shared]
        terms = sum(count * each.lines for count, each in zip(items, shared, strict=True))
        self.shares_a_row = terms > _SHARED_TERMS or sum(items) * dtype.itemsize > _CACHED_BYTES

    def finished(self, ys: Arrays, rows: int) -> Arrays:
        """The model's outputs, from the step's."""
        for n, y in self._constants.items():
            ys.insert(n, np.repeat(y, rows, 0) if self.is_batched else y.copy())
        with np.errstate(over="ignore"):
            return [y.astype(own, copy=False) for y, own in zip(ys, self._dtypes, strict=True)]


class Call:
    """A plan with its working memory, for inputs just like these, and one thread at a time.

    Weights push Python's own data out of the caches, so each of its steps here costs much.
    """

    def __init__(self, plan: Plan, inputs: Sequence[Any], arrays: Arrays) -> None:
        self._plan, self._rows = plan, len(arrays[0]) if plan.is_batched else 1
        self._types = [type(each) in _PLAIN and type(each) for each in inputs]
        self._layouts = [*map(_LAYOUT, arrays)]
        self._known = [(n, arrays[n].tobytes()) for n in plan.known]
        self._shapes = [(self._rows,) * plan.is_batched + shape for shape in plan.shapes]
        self._dtypes = [plan.dtype] * len(plan.shapes)
        self._state = np.zeros((self._rows, plan.step.state_width), plan.dtype)
        self._are_ready = len(plan.fed) == len(arrays) and all(
            each is own and own.dtype == plan.dtype and own.flags.c_contiguous
            for each, own in zip(inputs, arrays, strict=True)
        )
        self._frame_of: Any = None  # picks a frame from the sequences and the `_words`

    def repeated(self, inputs: Sequence[Any]) -> Arrays | None:
        """None unless they are like the first, which have been checked."""
        if [*map(type, inputs)] != self._types:
            return None
        arrays = inputs if self._are_ready else [*map(np.asarray, inputs)]
        if [*map(_LAYOUT, arrays)] != self._layouts:
            return None
        for n, value in self._known:
            if arrays[n].tobytes() != value:
                return None
        return self.results(arrays)

    def results(self, arrays: Sequence[Any]) -> Arrays:
        plan, ys = self._plan, [*map(np.empty, self._shapes, self._dtypes)]
        if not self._are_ready:
            arrays = [np.asarray(arrays[n], plan.dtype, "C") for n in plan.fed]
        if self._frame_of:
            self._run_alone(self._frame_of([*arrays, *ys, *self._words]))
        elif self._rows:
            self._launch([*(arrays or [np.zeros(1, plan.dtype)]), *ys])
        if plan.step.faults and np.count_nonzero(self._state):
            self._raise_fault()
        return ys if plan.are_floats else plan.finished(ys, self._rows)

    def _launch(self, sequences: Arrays) -> None:
        """In pieces, between which Ctrl-C is heeded. A small call makes a frame for the next."""
        bound, rows = self._plan.bound, self._rows
        run = Run([each.reshape(1, rows, -1) for each in sequences], self._state, 1)
        workers = threads.MOST if rows > 1 or self._plan.shares_a_row else 1
        planned = bound.plan(run, workers)
        most = planned.piece_rows * threads.allowed() or rows
        for part in (slice(first, first + most) for first in range(0, rows, most)):
            piece = Run([each[:, part] for each in run.sequences], self._state[part], 1)
            bound.launch(piece, bound.plan(piece, workers))
        if planned.teams.workers == 1 and most >= rows and self._plan.fed:
            job, *described = bound.job(planned, run)
            self._words, count = [job, *(tuple(rest) for _, *rest in described)], len(described)
            pairs = (at for n in range(count) for at in (n, count + 1 + n))
            self._frame_of = operator.itemgetter(count, *pairs)
            self._run_alone = bound.planner.run_alone

    def _raise_fault(self) -> None:
        step, row = self._plan.step, self._state[self._state.any(axis=1)][0]
        number, value = (row[node.settings[1]] for node in step.fault_state)
        error, message = step.faults[int(number) - 1]
        raise error(message.format(f"{value:.15g}").replace("the step", "the model"))
