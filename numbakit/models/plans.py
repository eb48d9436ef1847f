"""A model that is compiled for inputs of some shapes."""

from collections import ChainMap, deque
from collections.abc import Iterable
from typing import Any

import numpy as np

from numbakit.backends import cpu
from numbakit.backends.cpu import threads
from numbakit.backends.cpu.rnn.matrices import packed_form
from numbakit.backends.cpu.rnn.packed import Bound
from numbakit.backends.cpu.rnn.planning import planners_of
from numbakit.backends.engine import Run
from numbakit.cells.passes import inference_of
from numbakit.cells.standins import Value
from numbakit.compiler.unboxing import kept
from numbakit.models.source import Arrays, Source
from numbakit.models.tracing import Traced
from numbakit.rnn.derived import Derived


class Plan:
    """A model's plans share their packed weights, and the working memory of the last call."""

    def __init__(self, source: Source, traced: Traced, others: Iterable["Plan"]) -> None:
        step, _, self._fed, outputs = traced
        self._dtype, self._is_batched = source.dtype, source.is_batched
        self._faults, self._state_width = step.faults, step.state_width
        self._fault_columns = [node.settings[1] for node in step.fault_state]
        self._dtypes = [each.dtype for each in source.outputs.values()]
        self._known = {n: y for n, y in enumerate(outputs) if not isinstance(y, Value)}
        self._shapes = [y.shape[source.is_batched :] for y in outputs if isinstance(y, Value)]
        self._are_floats = not self._known and set(self._dtypes) == {source.dtype}
        (planner,) = planners_of(inference_of(step), source.dtype, source.dtype.itemsize, True)
        program, others = planner.program, list(others)
        known = dict(zip(step.weights, source.weights.values(), strict=True))
        weights, lent = Derived(cpu, source.dtype, known), ChainMap(*(n._forms for n in others))
        self._forms: dict[Any, Any] = {
            each: lent.get(each) or packed_form(weights, each) for each in program.matrices
        }
        vectors = lent[program.vectors] if program.vectors in lent else weights.vectors_of(program)
        self._bound = Bound(planner, kept((vectors, *self._forms.values())))
        self._forms[program.vectors] = vectors
        self._spare: deque[Any] = others[0]._spare if others else deque(maxlen=1)

    def __call__(self, arrays: Arrays) -> Arrays:
        """On contiguous inputs."""
        dtype, rows = self._dtype, (len(arrays[0]),) if self._is_batched else ()
        xs = [np.asarray(arrays[n], dtype) for n in self._fed] or [np.zeros(1, dtype)]
        ys = [np.empty(rows + shape, dtype) for shape in self._shapes]
        try:
            bound, own_rows, frame, state = spare = self._spare.pop()
        except IndexError:
            bound = None
        if bound is self._bound and own_rows == rows:
            frame[1::2] = xs + ys
            bound.planner.run_alone(tuple(frame))
            frame[1::2] = frame[2::2]  # so that it keeps no array alive
            if self._faults:
                self._raise_any_fault(state)
            self._spare.append(spare)
        elif rows != (0,):
            self._run(xs + ys, rows)
        if self._are_floats:
            return ys
        for n, y in self._known.items():
            ys.insert(n, np.repeat(y, rows[0], 0) if rows else y.copy())
        with np.errstate(over="ignore"):
            return [y.astype(own, copy=False) for y, own in zip(ys, self._dtypes, strict=True)]

    def _run(self, arrays: Arrays, rows: tuple[int, ...]) -> None:
        """In pieces, between which Ctrl-C is heeded. A small call leaves its frame for the next."""
        bound, (count,) = self._bound, rows or (1,)
        state = np.zeros((count, self._state_width), self._dtype)
        run = Run([each.reshape(1, count, -1) for each in arrays], state, 1)
        planned = bound.plan(run, threads.MOST)
        most = planned.piece_rows * threads.allowed() or count
        for part in (slice(first, first + most) for first in range(0, count, most)):
            piece = Run([each[:, part] for each in run.sequences], state[part], 1)
            bound.launch(piece, bound.plan(piece, threads.MOST))
        if self._faults:
            self._raise_any_fault(state)
        if planned.teams.workers == 1 and most >= count:
            job, *sequences = bound.job(planned, run)
            frame = [job, *(word for _, *rest in sequences for word in (None, tuple(rest)))]
            self._spare.append((bound, rows, frame, state))

    def _raise_any_fault(self, state: np.ndarray) -> None:
        if np.count_nonzero(state):
            number, value = state[state.any(axis=1)][0, self._fault_columns]
            error, message = self._faults[int(number) - 1]
            raise error(message.format(f"{value:.15g}").replace("the step", "the model"))
