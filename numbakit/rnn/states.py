"""A stack's state, as the engines hold it and as users see it."""

from typing import Any

import numpy as np

from numbakit.backends.interface import Backend
from numbakit.backends.schedules import Lengths
from numbakit.core.host import Array
from numbakit.rnn.inputs import as_reals
from numbakit.rnn.options import Options

UserState = Any  # h for an RNN or a GRU; otherwise a tuple or a dict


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
        pairs = zip(self._parts(rows), options.state.parts(given, name, True), strict=True)
        for n, (own, part) in enumerate(pairs):
            if part is not None:
                own[...] = as_reals(backend, part, options.state.label(name, n), own.shape)

    def _parts(self, rows: tuple[int, ...]) -> list[Any]:
        """Views, with the shapes that the user knows."""
        options, batch = self._options, slice(None) if rows else 0
        if options.state_names:
            return [self.items[:, batch, columns] for columns in options.state_columns]
        pairs = zip(options.state_columns, options.state.shapes, strict=True)
        return [self.items[0, batch, columns].reshape(rows + shape) for columns, shape in pairs]

    def raise_any_fault(self, backend: Backend) -> None:
        """For a step that has checks, once it has run."""
        step = self._options.steps[0]
        number, value = step.fault_state
        numbers = backend.to_host(self.items[0, :, number.settings[1]])
        if np.count_nonzero(numbers):
            row = int(numbers.nonzero()[0][0])
            error, message = step.faults[int(numbers[row]) - 1]
            at_fault = f"{backend.to_host(self.items[0, :, value.settings[1]])[row]:.15g}"
            raise error(f"{message.format(at_fault)}, in row {row} of the batch")

    def sorted(self, lengths: Lengths | None) -> Array:
        """The items, with the rows in the order that the engines take them."""
        if lengths is None or not self.items.size:
            return self.items
        return self.items[:, lengths.order].astype(self.items.dtype, "C", copy=False)

    def unsort(self, ordered: Array, lengths: Lengths | None) -> None:
        if lengths and ordered.size:
            self.items[:, lengths.order] = ordered

    def for_user(self, backend: Backend, rows: tuple[int, ...]) -> UserState:
        parts = self._parts(rows)  # a GPU copies what it gives out of its working memory
        give = backend.result if backend.is_asynchronous else np.ndarray.copy
        return self._options.state.joined(list(map(give, parts)))
