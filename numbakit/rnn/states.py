"""A stack's state, as the engines hold it and as users see it."""

from typing import Any

from numbakit.backends.engine import State
from numbakit.backends.interface import Backend
from numbakit.indexmath import ceil_div
from numbakit.rnn.inputs import as_reals
from numbakit.rnn.options import Options

UserState = Any  # (h, c) for an LSTM, h for a GRU

_ALIGNMENT = 16  # items: at least a cache line


def parts_of(options: Options, state: UserState, name: str) -> tuple[Any, ...]:
    letters = options.cell.states
    if state is None:
        return (None,) * len(letters)
    if len(letters) == 1:
        return (state,)
    if not isinstance(state, tuple | list) or len(state) != len(letters):
        given = type(state).__name__ + (
            f" of {len(state)}" if isinstance(state, tuple | list) else ""
        )
        raise TypeError(f"{name} must be a tuple ({', '.join(letters)}) or None, not {given}")
    return tuple(state)


def arrays_in(state: UserState) -> Any:
    """Whatever may be an array, before any check."""
    return state if isinstance(state, tuple | list) else (state,)


class States:
    """A new state for each direction of each layer, or a new gradient for it.

    `rows` is (B,), or () for unbatched input. None in `given` stands for zeros.
    """

    def __init__(
        self,
        backend: Backend,
        options: Options,
        given: UserState,
        rows: tuple[int, ...],
        is_gradient: bool = False,
    ) -> None:
        cell, count, batch = options.cell, len(options.shapes), rows[0] if rows else 1
        planes = cell.stages[0].memory + is_gradient * cell.stages[0].d_extras
        self.rows, self._is_gradient, self._has_cell = rows, is_gradient, len(cell.states) > 1
        hidden_size = count * batch * options.output_size
        memory_at = ceil_div(hidden_size, _ALIGNMENT) * _ALIGNMENT
        size = memory_at + count * planes * batch * options.hidden_size
        # One array, so that one assignment, which no interrupt divides, replaces the whole state.
        self.items = backend.aligned_zeros((size,), options.dtype)
        self.hidden = self.items[:hidden_size].reshape(count, batch, options.output_size)
        self.memory = self.items[memory_at:].reshape(count, planes, batch, options.hidden_size)
        if given is None:
            return
        name = "dstate" if is_gradient else "state"
        arrays = self.hidden, self.memory[:, 0]
        for n, part in enumerate(parts_of(options, given, name)):
            if part is not None:
                label = f"{name}'s {cell.states[n]}" if self._has_cell else name
                checked = as_reals(backend, part, label, (count, *rows, arrays[n].shape[2]))
                arrays[n][...] = checked.reshape(arrays[n].shape)
        if not (self._has_cell or is_gradient):
            self.memory[:, 0] = self.hidden

    def __getitem__(self, direction: int) -> State:
        return State(self.hidden[direction], self.memory[direction])

    def for_user(self, backend: Backend) -> UserState:
        """Contiguous arrays, which may be this object's own."""
        parts = [self.hidden]
        if self._has_cell:
            parts.append(self.memory[:, 0].astype(self.memory.dtype, "C", copy=False))
        elif self._is_gradient:  # the hidden state was the memory as well
            parts = [self.hidden + self.memory[:, 0]]
        if not self.rows:
            parts = [part[:, 0] for part in parts]
        return tuple(map(backend.result, parts)) if self._has_cell else backend.result(parts[0])
