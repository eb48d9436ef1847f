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
        owns = self._parts(rows)
        for n, part in enumerate(options.state.parts(given, name, True)):
            own = owns[n]
            if type(part) is type(own) is np.ndarray and (part.shape, part.dtype) == (
                own.shape,
                own.dtype,
            ):
                own[...] = part
            elif part is not None:
                own[...] = as_reals(backend, part, options.state.label(name, n), own.shape)

    def _parts(self, rows: tuple[int, ...]) -> list[Any]:
        """Views, with the shapes that the user knows."""
        parts = []
        for key, shape in self._options.state_keys[len(rows)]:
            parts.append(
                self.items[key] if len(shape) == 1 else self.items[key].reshape(rows + shape)
            )
        return parts

    def raise_any_fault(self, backend: Backend) -> None:
        """For a step that has checks, once it has run."""
        step = self._options.steps[0]
        number, value = step.fault_state
        numbers = backend.to_host(self.items[0, :, number.settings[1]])
        if len(rows := numbers.nonzero()[0]):
            error, message = step.faults[int(numbers[row := int(rows[0])]) - 1]
            at_fault = f"{backend.to_host(self.items[0, :, value.settings[1]])[row]:.15g}"
            raise error(f"{message.format(at_fault)}, in row {row} of the batch")

    def sorted(self, lengths: Lengths | None) -> Array:
        """The items, with the rows in the order that the engines take them."""
        if lengths is None:
            return self.items
        if not self.items.size:  # even so, it tells the engines how many rows are active
            return self.items[:, : len(lengths.order)]
        return self.items[:, lengths.order].astype(self.items.dtype, "C", copy=False)

    def unsort(self, ordered: Array, lengths: Lengths | None) -> None:
        if lengths and ordered.size:
            self.items[:, lengths.order] = ordered

    def for_user(self, backend: Backend, rows: tuple[int, ...]) -> UserState:
        parts = self._parts(rows)  # a GPU copies what it gives out of its working memory
        give = backend.result if backend.is_asynchronous else np.ndarray.copy
        return self._options.state.joined(list(map(give, parts)))
