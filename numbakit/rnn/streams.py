"""A layer that is fed a step or a chunk at a time."""

import copy
import functools
import math
import operator
from collections.abc import Callable
from itertools import repeat
from typing import Any, NamedTuple

import numpy as np

from numbakit.backends.choice import on_host
from numbakit.backends.engine import Run
from numbakit.backends.interface import Backend
from numbakit.cells.structure import arrays_in
from numbakit.compiler.overloads import overloads
from numbakit.core.host import Array
from numbakit.core.lazy import lazy
from numbakit.ops.arguments import as_result
from numbakit.rnn.inputs import (
    as_inputs,
    as_lengths,
    as_reals,
    check_batch,
    check_mask,
    check_row_dtype,
    check_step,
    for_user,
    refuse_row,
    time_major,
    with_row_shape,
)
from numbakit.rnn.stack import Stack
from numbakit.rnn.states import States, UserState

_BOUND_ITEMS = 1 << 15  # of a chunk: copying more would cost what binding it saves
_MOST_FORMS = 8  # of inputs that a stream remembers


class _Several(NamedTuple):
    """The arrays of a dict, which a stream fills and copies as it would one."""

    arrays: dict[Any, Array] | None

    def __setitem__(self, everything: Any, given: dict[Any, Array]) -> None:
        for key, own in (self.arrays or {}).items():
            own[everything] = given[key]

    def copy(self) -> Any:
        return self.arrays and {key: each.copy() for key, each in self.arrays.items()}


class _Bound(NamedTuple):
    """Calls that advance every layer, with where their input goes and their output then lies."""

    x: Any  # an array, or several
    y: Any
    calls: list[Callable[[], object]]
    steps: int


def _form_of(x: Any) -> Any:
    """All that the checks of an input look at, or None unless it is plain NumPy."""
    if type(x) is np.ndarray:
        return x.shape, x.dtype
    if type(x) is not dict:
        return None
    form: list[Any] = []
    for key, each in x.items():
        if type(each) is not np.ndarray:
            return None
        form += key, each.shape, each.dtype
    return tuple(form)


class Stream:
    """Keeps a layer's state and workspace between calls. Made by the layer's `stream`.

    >>> import numbakit as nk, numpy as np
    >>> gru, x = nk.GRU(3, 5), np.ones((7, 3))
    >>> stream = gru.stream()
    >>> np.allclose([stream.step(x_t) for x_t in x], gru(x)[0], atol=1e-6)
    True

    It has the weights that the layer had then, and belongs to one thread at a time. A copy or a
    pickle of it goes on from the same state. It can be passed to an `@njit` function and used
    there. A call that fails or is interrupted leaves the state as it was.
    """

    def __init__(self, layer: Any, batch: int, state: UserState) -> None:
        self._layer = copy.copy(layer)  # shares the weights, and misses later loads
        self._stack: Stack = self._layer._stack
        with self._stack.backend.serving(state) as backend:
            self._start(backend, batch, state)

    def _start(self, backend: Backend, batch: int, state: UserState) -> None:
        options, self._backend = self._stack.options, backend
        is_unbatched = batch == 1 and self._batch_of(state) == ()
        states = States(backend, options, state, () if is_unbatched else (batch,))
        runs, first = self._runs_of(1, states), self._stack.directions[0]
        rings = first.engine.rings(first.inference, runs[0])
        calls = self._calls(runs, states, rings)
        views = [np.s_[0], np.s_[0, 0]][: 1 + (batch == 1)]
        steps = [_Bound(*self._ends(runs, operator.itemgetter(key)), calls, 1) for key in views]
        changing = states.items[..., : (rings or options).changing_width]
        before, clock = changing.copy(), rings.clock.data if rings else [0]
        vars(self).pop("_framed", None)  # what `njit` keeps here of the old workspace
        # Python raises an interrupt only at a call or a loop, so these change together.
        self._states, self._changing, self._before = states, changing, before
        self._runs, self._steps, self._rings, self._clock = runs, steps, rings, clock
        # By the form of an input that has passed the checks. A chunk is bound when it comes again.
        self._known_steps: dict[Any, _Bound] = {}
        self._known_chunks: dict[Any, _Bound | None] = {}

    def _whole_state(self) -> States:
        """With its delay lines, which bound calls leave in their rings."""
        if self._rings:
            self._rings.give_back()
        return self._states

    def _runs_of(self, steps: int, states: States) -> list[Run]:
        """Each layer's, over new arrays."""
        options, batch = self._stack.options, states.items.shape[1]
        layers = [options.inputs.shapes, *[options.outputs.shapes] * options.num_layers]
        zeros, dtype = self._backend.aligned_zeros, options.dtype
        values = [[zeros((steps, batch, math.prod(row)), dtype) for row in rows] for rows in layers]
        return [
            Run(values[n] + values[n + 1], states.items[n], steps)
            for n in range(options.num_layers)
        ]

    def _calls(self, runs: list[Run], states: States, rings: Any) -> list[Callable[[], object]]:
        pairs = zip(self._stack.directions, runs, strict=True) if runs[0].total else ()
        calls = [rings.take] if rings else []
        for layer, run in pairs:
            own = rings.instead_of(run) if rings else (layer.inference, run)
            calls.append(layer.engine.stepper(*own))
        if self._stack.options.steps[0].faults:
            calls.append(functools.partial(states.raise_any_fault, self._backend))
        return calls

    def _ends(self, runs: list[Run], view: Callable[[Array], Array]) -> tuple[Any, Any]:
        """Views of the first layer's input and of the last one's output, as users hold them."""
        options, ends = self._stack.options, []
        count = len(options.inputs.keys)
        for structure, own in (
            (options.inputs, runs[0].sequences[:count]),
            (options.outputs, runs[-1].sequences[count:]),
        ):
            arrays = list(map(with_row_shape, map(view, own), structure.shapes))
            ends.append(arrays[0] if structure.is_one else _Several(structure.joined(arrays)))
        return ends[0], ends[1]

    def _batch_of(self, state: UserState) -> tuple[int, ...] | None:
        """What lies between a state's axis for layers and those of a row."""
        options = self._stack.options
        parts = options.state.parts(state, "state", True)
        for part, row in zip(parts, options.state.shapes, strict=True):
            if part is not None:
                shape = as_reals(self._backend, part, "state").shape
                return shape[bool(options.state_names) : max(len(shape) - len(row), 0)]
        return None

    @property
    def batch_size(self) -> int:
        """B, the number of sequences that advance together."""
        return self._states.items.shape[1]

    def _get_state(self) -> UserState:
        with self._backend.serving() as backend:
            state = self._whole_state().for_user(backend, (self.batch_size,))
        for part in () if backend.is_asynchronous else arrays_in(state):
            part.setflags(write=False)
        return state

    def _set_state(self, state: UserState) -> None:
        rows = self._batch_of(state)
        batch = self.batch_size if rows is None else (*rows, 1)[0]
        with self._backend.serving(state) as backend:
            if batch == self.batch_size:  # as in every step of a beam search, so keep the workspace
                given = States(backend, self._stack.options, state, () if rows == () else (batch,))
                self._whole_state().items[...] = given.items
            else:
                self._start(backend, batch, state)

    state = property(
        _get_state,
        _set_state,
        doc="""A read-only copy of the state, with an axis for B. `reset` sets some of its rows.

        ``stream.state = h`` copies a whole state in, and may change B.
        """,
    )

    def reset(self, rows: Any = None, state: UserState = None) -> None:
        """Set the state of some rows, and leave the rest as they are.

        >>> import numbakit as nk, numpy as np
        >>> stream = nk.GRU(3, 2).stream(3)
        >>> stream.reset([2], np.ones((1, 1, 2)))
        >>> stream.state[0, :, 0]
        array([0., 0., 1.], dtype=float32)

        Parameters
        ----------
        rows : array_like, optional
            Their numbers, or a mask. By default, all.
        state : optional
            With one row for each of `rows`, in their order, or one for them all. By default, zeros.
        """
        if state is None:
            key = slice(None), slice(None) if rows is None else self._as_rows(rows)
            arrays = [self._states.items, *(self._rings.arrays if self._rings else ())]
            list(map(operator.setitem, arrays, repeat(key), repeat(0)))  # no interrupt divides it
        else:
            self._set_rows(self._as_rows(range(self.batch_size) if rows is None else rows), state)

    def _set_rows(self, rows: np.ndarray, state: UserState) -> None:
        batch = self._batch_of(state)
        with self._backend.serving(state) as backend:
            wanted = batch if batch in ((), (1,)) else rows.shape
            given = States(backend, self._stack.options, state, wanted).items
            # The last of a repeated row counts, and a GPU writes in no set order.
            distinct, from_end = np.unique(rows[::-1], return_index=True)
            last = given[:, (len(rows) - 1 - from_end) % given.shape[1]]
            self._whole_state().items[:, distinct] = last

    def _as_rows(self, value: Any) -> np.ndarray:
        rows, batch = on_host(value, "rows"), self.batch_size
        if rows.dtype.kind == "b":
            check_mask(rows.shape, batch)
            return np.flatnonzero(rows)
        if rows.size:
            check_row_dtype(rows.dtype)
        if len(bad := rows[(rows < -batch) | (rows >= batch)]):
            refuse_row(int(bad[0]), batch)
        return rows.astype(np.intp).ravel() % (batch or 1)

    def step(self, x_t: Any, *, out: Any = None) -> Array:
        """Advance by one step: from (B, I) to (B, H), or from (I,) to (H,) if B is 1.

        The result is a new array, or `out`, which must have its shape and dtype. Where a step
        function has dicts, so do these.
        """
        if bound := self._known_steps.get(form := _form_of(x_t)):
            return self._advance(bound, x_t, out)
        inputs, arrays, rank = self._stack.options.inputs, [], 0
        for n, part in enumerate(inputs.parts(x_t, "x_t")):
            arrays.append(as_reals(self._backend, part, name := inputs.label("x_t", n)))
            check_step(arrays[n].shape, self.batch_size, inputs.shapes[n], name)
            rank = max(rank, arrays[n].ndim - len(inputs.shapes[n]))
        if form:
            _remember(self._known_steps, form, self._steps[1 - rank])
        return self._advance(self._steps[1 - rank], inputs.joined(arrays), out)

    def _advance(self, bound: _Bound, given: Array, out: Any) -> Array:
        x, y, calls, steps = bound
        x[...] = given
        self._before[...] = self._changing
        try:
            for call in calls:
                call()
            result = y.copy() if out is None else self._written(y, out)
        except BaseException:
            self._changing[...] = self._before
            raise
        self._clock[0] += steps  # only now do the slots that it wrote count
        return result

    def _written(self, y: Any, out: Any, rows: Any = None) -> Any:
        """If only some `rows` are active, the others are not read: their pages may not exist."""
        outputs, backend = self._stack.options.outputs, self._backend
        active = rows if self._stack.options.batch_first else (slice(None), rows)
        arrays = outputs.parts(y.arrays if type(y) is _Several else y, "y")
        pairs = zip(outputs.parts(out, "out"), arrays, strict=True)
        for own, each in [(as_result(backend, own, a.shape, a.dtype), a) for own, a in pairs]:
            if rows is None or backend.is_asynchronous:
                own[...] = each
            else:
                own[...] = 0
                own[active] = each[active]
        return out

    def __call__(self, x: Any, *, lengths: Any = None, out: Any = None) -> Array:
        """Advance over a chunk, in the layer's layout. A length of 0 leaves that row idle."""
        form = _form_of(x) if lengths is None else None
        if bound := self._known_chunks.get(form):
            return self._advance(bound, x, out)
        options, before = self._stack.options, None
        try:
            with self._backend.serving(x, out) as backend:
                xs, self._backend = as_inputs(backend, options, x), backend
                steps, batch, _ = time_major(options, xs[0]).shape
                check_batch(xs[0].shape[:-1] + options.inputs.shapes[0], batch, self.batch_size)
                known = as_lengths(lengths, steps, batch)
                if form:
                    self._note_chunk(form, steps, is_batched=xs[0].ndim == 3)
                states = self._whole_state()
                changing = states.items[..., : options.changing_width]
                rows = known.order if known and 0 < len(known.order) < batch else slice(None)
                before = changing[:, rows].copy() if changing.size else None
                ys = self._stack.infer(xs, states, known)
                if out is None:
                    return for_user(backend, options.outputs, ys)
                y = options.outputs.joined(list(map(with_row_shape, ys, options.outputs.shapes)))
                return self._written(y, out, None if type(rows) is slice else rows)
        except BaseException:
            if before is not None:
                changing[:, rows] = before
            raise

    def _note_chunk(self, form: Any, steps: int, is_batched: bool) -> None:
        options, rings = self._stack.options, self._rings
        most = _BOUND_ITEMS + (self._states.items.size if rings else 0)
        items = steps * self.batch_size * (options.inputs.size + options.outputs.size)
        if not 0 < items <= most or (rings and steps > rings.most_steps):
            return
        bound = None
        if form in self._known_chunks:
            runs = self._runs_of(steps, self._states)
            view = functools.partial(time_major, options)  # which is its own inverse
            ends = self._ends(runs, view if is_batched else lambda array: array[:, 0])
            bound = _Bound(*ends, self._calls(runs, self._states, rings), steps)
        _remember(self._known_chunks, form, bound)

    # Numba reads these two at every call, so each stream keeps its own.
    @lazy
    def _numba_type_(self) -> Any:
        return overloads("stepping").type_of(self)

    @lazy
    def _framed(self) -> Any:
        return overloads("streaming").framed(self)

    def __reduce__(self) -> tuple[Any, ...]:
        # The workspace holds addresses, so a copy starts anew from the layer.
        return operator.methodcaller("stream", self.batch_size, self.state), (self._layer,)

    def __repr__(self) -> str:
        return f"<Stream of {self._layer!r}, batch_size={self.batch_size}>"


def _remember(known: dict[Any, Any], form: Any, bound: _Bound | None) -> None:
    if len(known) >= _MOST_FORMS and form not in known:
        del known[next(iter(known))]
    known[form] = bound
