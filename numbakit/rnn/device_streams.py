"""What a stream does besides when its layer is on a GPU."""

import operator
from typing import Any

import numpy as np

from numbakit.backends.choice import on_host
from numbakit.cells.structure import arrays_in
from numbakit.core.host import Array
from numbakit.rnn.states import UserState
from numbakit.rnn.streams import Stream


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
            y, outputs = super().step(x_t, out=out), self._stack.options.outputs
            return (
                outputs.joined(list(map(backend.result, outputs.parts(y, "y"))))
                if out is None
                else out
            )

    def __reduce__(self) -> tuple[Any, ...]:
        parts = [on_host(part, "state") for part in arrays_in(self.state)]  # Numba's do not pickle
        self._lent = None
        return operator.methodcaller("stream", self.batch_size), (self._layer,), parts

    def __setstate__(self, parts: list[np.ndarray]) -> None:
        self.state = self._stack.options.state.joined(list(map(self._backend.from_host, parts)))


def _bytes_of(state: UserState) -> list[bytes]:
    return [on_host(part, "state").tobytes() for part in arrays_in(state)]
