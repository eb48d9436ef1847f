"""A stack's state, as the engines hold it and as users see it."""

from typing import Any

from numbakit.backends.interface import Backend
from numbakit.backends.schedules import Lengths
from numbakit.core.host import Array
from numbakit.rnn.inputs import as_reals
from numbakit.rnn.options import Options

UserState = Any  # h for an RNN or a GRU; otherwise a tuple


def parts_of(options: Options, state: UserState, name: str) -> tuple[Any, ...]:
    count = len(options.state_sizes)
    if state is None:
        return (None,) * count
    if not options.has_tuple_state:
        return (state,)
    if not isinstance(state, tuple | list) or len(state) != count:
        given = type(state).__name__ + (
            f" of {len(state)}" if isinstance(state, tuple | list) else ""
        )
        wanted = f"({', '.join(options.state_names)})" if options.state_names else f"of {count}"
        raise TypeError(f"{name} must be a tuple {wanted} or None, not {given}")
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
        name: str = "state",
    ) -> None:
        self.rows, self._options = rows, options
        shape = len(options.shapes), rows[0] if rows else 1, options.state_width
        # One array, so that one assignment, which no interrupt divides, replaces the whole state.
        self.items = backend.aligned_zeros(shape, options.dtype)
        if given is None:
            return
        pairs = zip(self._parts(rows), parts_of(options, given, name), strict=True)
        for n, (own, part) in enumerate(pairs):
            if part is not None:
                own[...] = as_reals(backend, part, self._label(name, n), own.shape)

    def _label(self, name: str, n: int) -> str:
        if not self._options.has_tuple_state:
            return name
        names = self._options.state_names
        return f"{name}'s {names[n]}" if names else f"{name}[{n}]"

    def _parts(self, rows: tuple[int, ...]) -> list[Any]:
        """Views, with the shapes that the user knows."""
        layers, batch = slice(None) if self._options.state_names else 0, slice(None) if rows else 0
        return [self.items[layers, batch, columns] for columns in self._options.state_columns]

    def sorted(self, lengths: Lengths | None) -> Array:
        """The items, with the rows in the order that the engines take them."""
        if lengths is None or not self.items.size:
            return self.items
        return self.items[:, lengths.order].astype(self.items.dtype, "C", copy=False)

    def unsort(self, ordered: Array, lengths: Lengths | None) -> None:
        if lengths and ordered.size:
            self.items[:, lengths.order] = ordered

    def for_user(self, backend: Backend, rows: tuple[int, ...]) -> UserState:
        own = self._parts(rows)  # a GPU copies what it gives out of its working memory
        parts = [backend.result(part if backend.is_asynchronous else part.copy()) for part in own]
        return tuple(parts) if self._options.has_tuple_state else parts[0]
