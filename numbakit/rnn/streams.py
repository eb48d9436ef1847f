"""A layer that is fed a step or a chunk at a time."""

import copy
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from numbakit.backends.choice import on_host
from numbakit.backends.engine import Run
from numbakit.backends.interface import Backend
from numbakit.core.host import Array
from numbakit.core.scalars import Shape
from numbakit.ops.arguments import as_result
from numbakit.rnn.inputs import (
    as_input,
    as_lengths,
    as_reals,
    check_batch,
    check_mask,
    check_row_dtype,
    check_step,
    refuse_row,
    time_major,
)
from numbakit.rnn.stack import Stack
from numbakit.rnn.states import States, UserState, arrays_in, parts_of

_BOUND_ROWS = 128  # in a longer chunk, Python's share of the time is small


class _Bound(NamedTuple):
    """Calls that advance every layer, with where their input goes and their output then lies."""

    x: Array
    y: Array
    calls: list[Callable[[], object]]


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
        with self._stack.backend.serving(*arrays_in(state)) as backend:
            self._start(backend, batch, state)

    def _start(self, backend: Backend, batch: int, state: UserState) -> None:
        options, self._backend = self._stack.options, backend
        is_unbatched = batch == 1 and self._batch_of(state) == ()
        states = States(backend, options, state, () if is_unbatched else (batch,))
        runs, before = self._runs_of(1, states), states.items.copy()
        x, y, calls = self._bound(runs)
        by_shape = {x.shape[1:]: _Bound(x[0], y[0], calls)}
        if batch == 1:
            by_shape[x.shape[2:]] = _Bound(x[0, 0], y[0, 0], calls)
        vars(self).pop("_framed", None)  # what `njit` keeps here of the old workspace
        # Python raises an interrupt only at a call or a loop, so these change together.
        self._states, self._before = states, before
        self._runs, self._by_shape = runs, by_shape
        self._chunk_shape: Shape = ()  # of the last chunk, which is bound if it comes again
        self._chunk: _Bound | None = None

    def _runs_of(self, steps: int, states: States) -> list[Run]:
        """Each layer's, over new arrays."""
        options, batch = self._stack.options, states.items.shape[1]
        widths = options.input_size, *[options.output_size] * options.num_layers
        values = [self._backend.aligned_zeros((steps, batch, n), options.dtype) for n in widths]
        return [Run(values[n : n + 2], states.items[n], steps) for n in range(options.num_layers)]

    def _bound(self, runs: list[Run]) -> _Bound:
        pairs = zip(self._stack.directions, runs, strict=True) if runs[0].total else ()
        calls = [layer.engine.stepper(layer.step.recurrence, run) for layer, run in pairs]
        return _Bound(runs[0].sequences[0], runs[-1].sequences[1], calls)

    def _batch_of(self, state: UserState) -> tuple[int, ...] | None:
        """What lies between a state's axis for layers and its last."""
        options = self._stack.options
        given = [part for part in parts_of(options, state, "state") if part is not None]
        first = 1 if options.state_names else 0
        return as_reals(self._backend, given[0], "state").shape[first:-1] if given else None

    @property
    def batch_size(self) -> int:
        """B, the number of sequences that advance together."""
        return self._states.items.shape[1]

    def _get_state(self) -> UserState:
        with self._backend.serving() as backend:
            state = self._states.for_user(backend, (self.batch_size,))
        for part in () if backend.is_asynchronous else arrays_in(state):
            part.setflags(write=False)
        return state

    def _set_state(self, state: UserState) -> None:
        rows = self._batch_of(state)
        batch = self.batch_size if rows is None else (*rows, 1)[0]
        with self._backend.serving(*arrays_in(state)) as backend:
            if batch == self.batch_size:  # as in every step of a beam search, so keep the workspace
                given = States(backend, self._stack.options, state, () if rows == () else (batch,))
                self._states.items[...] = given.items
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
            self._states.items[:, slice(None) if rows is None else self._as_rows(rows)] = 0
        else:
            self._set_rows(self._as_rows(range(self.batch_size) if rows is None else rows), state)

    def _set_rows(self, rows: np.ndarray, state: UserState) -> None:
        batch = self._batch_of(state)
        with self._backend.serving(*arrays_in(state)) as backend:
            wanted = batch if batch in ((), (1,)) else rows.shape
            given = States(backend, self._stack.options, state, wanted).items
            # The last of a repeated row counts, and a GPU writes in no set order.
            distinct, from_end = np.unique(rows[::-1], return_index=True)
            self._states.items[:, distinct] = given[:, (len(rows) - 1 - from_end) % given.shape[1]]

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

        The result is a new array, or `out`, which must have its shape and dtype.
        """
        if type(x_t) is not np.ndarray or x_t.dtype.kind != "f":
            x_t = as_reals(self._backend, x_t, "x_t")
        if x_t.shape not in self._by_shape:
            check_step(x_t.shape, self.batch_size, self._stack.options.input_size)
        return self._advance(self._by_shape[x_t.shape], x_t, out)

    def _advance(self, bound: _Bound, given: Array, out: Any) -> Array:
        x, y, calls = bound
        x[...] = given
        self._before[...] = self._states.items
        try:
            for call in calls:
                call()
            return y.copy() if out is None else self._written(y, out)
        except BaseException:
            self._states.items[...] = self._before
            raise

    def _written(self, y: Array, out: Any) -> Any:
        as_result(self._backend, out, y.shape, y.dtype)[...] = y
        return out

    def __call__(self, x: Any, *, lengths: Any = None, out: Any = None) -> Array:
        """Advance over a chunk, in the layer's layout. A length of 0 leaves that row idle."""
        is_plain = type(x) is np.ndarray and x.dtype.kind == "f" and lengths is None
        if is_plain and self._chunk and x.shape == self._chunk.x.shape:
            return self._advance(self._chunk, x, out)
        self._before[...] = self._states.items
        try:
            with self._backend.serving(x, out) as backend:
                y = self._infer(backend, x, lengths)
                return backend.result(y) if out is None else self._written(y, out)
        except BaseException:
            self._states.items[...] = self._before
            raise

    def _infer(self, backend: Backend, value: Any, lengths: Any) -> Array:
        options = self._stack.options
        x, self._backend = as_input(backend, options, value), backend
        steps, batch, _ = time_major(options, x).shape
        check_batch(x.shape, batch, self.batch_size)
        is_short = 0 < steps * batch <= _BOUND_ROWS and not backend.is_asynchronous
        if is_short and x.shape == self._chunk_shape and type(value) is np.ndarray:
            self._bind_chunk(x, steps)
        self._chunk_shape = x.shape
        return self._stack.infer(x, self._states, as_lengths(lengths, steps, batch))

    def _bind_chunk(self, like: Array, steps: int) -> None:
        if self._chunk and self._chunk.x.shape == like.shape:
            return
        x, y, calls = self._bound(self._runs_of(steps, self._states))
        if like.ndim == 2:
            x, y = x[:, 0], y[:, 0]
        elif self._stack.options.batch_first:
            x, y = x.swapaxes(0, 1), y.swapaxes(0, 1)
        self._chunk = _Bound(x, y, calls)

    def __reduce__(self) -> tuple[Any, ...]:
        # The workspace holds addresses, so a copy starts anew from the layer.
        return operator.methodcaller("stream", self.batch_size, self.state), (self._layer,)

    def __repr__(self) -> str:
        return f"<Stream of {self._layer!r}, batch_size={self.batch_size}>"


class DeviceStream(Stream):
    """The stream of a layer on a GPU. Its state is in the array library of its last input.

    No such library has read-only arrays, so a write to `state` is refused by the stream's next use.
    """

    _lent: UserState = None  # the copy that `state` gave since the last use

    def _check_unwritten(self) -> None:
        lent, self._lent = self._lent, None
        if lent is not None and _bytes_of(lent) != _bytes_of(super()._get_state()):
            raise ValueError(
                "stream.state is a read-only copy, but was written to; the stream is unchanged, so "
                "use stream.reset(rows, state) or assign to stream.state"
            )

    def _get_state(self) -> UserState:
        self._check_unwritten()
        self._lent = super()._get_state()
        return self._lent

    def _set_state(self, state: UserState) -> None:
        super()._set_state(state)
        self._lent = None

    state = property(_get_state, _set_state, doc=Stream.state.__doc__)

    def reset(self, rows: Any = None, state: UserState = None) -> None:
        self._check_unwritten()
        super().reset(rows, state)

    def __call__(self, x: Any, *, lengths: Any = None, out: Any = None) -> Array:
        self._check_unwritten()
        return super().__call__(x, lengths=lengths, out=out)

    def step(self, x_t: Any, *, out: Any = None) -> Array:
        self._check_unwritten()
        with self._backend.serving(x_t, out) as backend:
            self._backend = backend
            y = super().step(as_reals(backend, x_t, "x_t"), out=out)
            return backend.result(y) if out is None else out

    def __reduce__(self) -> tuple[Any, ...]:
        parts = [on_host(part, "state") for part in arrays_in(self.state)]  # Numba's do not pickle
        self._lent = None
        return operator.methodcaller("stream", self.batch_size), (self._layer,), parts

    def __setstate__(self, parts: list[np.ndarray]) -> None:
        state = tuple(map(self._backend.from_host, parts))
        self.state = state if self._stack.options.has_tuple_state else state[0]


def _bytes_of(state: UserState) -> list[bytes]:
    return [on_host(part, "state").tobytes() for part in arrays_in(state)]
