"""All the layers and directions of an LSTM or a GRU."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from numbakit.backends.engine import State
from numbakit.backends.interface import Backend
from numbakit.backends.schedules import Lengths, Schedule, schedule_for
from numbakit.core.host import Array
from numbakit.rnn.direction import Arrays, Direction
from numbakit.rnn.inputs import time_major
from numbakit.rnn.options import Options
from numbakit.rnn.states import States
from numbakit.rnn.weights import check_keys, checked_weights


class Pass(NamedTuple):
    direction: int
    schedule: Schedule
    state: State  # in the schedule's order of rows
    y: Array  # (T, B, P): this direction's part


class Stack:
    """Options and weights that never change. Its arrays are checked, and in the user's layout."""

    def __init__(self, place: Backend, options: Options, weights: Mapping[str, Any]) -> None:
        check_keys(options, weights)
        with place.serving(*weights.values()) as backend:
            arrays = checked_weights(backend, options, weights)
            self.backend, self.options = backend, options
            self.directions = [
                Direction(backend, options, {name: arrays[name + end] for name in names})
                for end, names in options.shapes.items()
            ]

    def state_dict(self) -> Arrays:
        return self.keyed([direction.arrays() for direction in self.directions])

    def keyed(self, named: list[Arrays]) -> Arrays:
        pairs = zip(self.options.shapes, named, strict=True)
        return {name + end: array for end, arrays in pairs for name, array in arrays.items()}

    def new_output(self, x: Array, lengths: Lengths | None) -> Array:
        shape = *x.shape[:-1], self.options.directions * self.options.output_size
        new = self.backend.aligned_zeros if lengths else self.backend.aligned_empty
        return new(shape, self.options.dtype)

    def passes(
        self, layer: int, y: Array, states: States, lengths: Lengths | None
    ) -> Iterator[Pass]:
        """One for each direction of a layer whose output, or its gradient, is `y`."""
        options, y = self.options, time_major(self.options, y)
        for side in range(options.directions):
            n, start = layer * options.directions + side, side * options.output_size
            schedule = schedule_for(len(y), y.shape[1], lengths, options.reverse or side == 1)
            state = lengths.sort(self.backend, states[n]) if lengths else states[n]
            yield Pass(n, schedule, state, y[..., start : start + options.output_size])
            if lengths:
                lengths.unsort(state, states[n])

    def infer(self, x: Array, states: States, lengths: Lengths | None) -> Array:
        """Advance `states` over `x`, and return the outputs."""
        if has_no_steps(x, lengths):
            return self.new_output(x, lengths)
        for layer in range(self.options.num_layers):
            inputs = time_major(self.options, x)  # lets go of the last layer's, before allocating
            x = self.new_output(x, lengths)
            for n, schedule, state, y in self.passes(layer, x, states, lengths):
                self.directions[n].infer(inputs, schedule, state, y)
        return x


def has_no_steps(x: Array, lengths: Lengths | None) -> bool:
    return not x.size or bool(lengths and not lengths.sorted[0])
