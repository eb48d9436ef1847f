"""All the layers and directions of an LSTM or a GRU."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from numbakit.cpu.memory import aligned_empty, aligned_zeros
from numbakit.cpu.rnn.packed import PackedEngine
from numbakit.rnn.arguments import time_major
from numbakit.rnn.direction import Arrays, Direction, MakeEngine
from numbakit.rnn.engine import State
from numbakit.rnn.options import Options
from numbakit.rnn.schedules import Lengths, Schedule, schedule_for
from numbakit.rnn.states import States
from numbakit.rnn.stepwise import BlasEngine
from numbakit.rnn.weights import checked_weights

_ENGINES: dict[str, MakeEngine] = {"auto": PackedEngine, "blas": BlasEngine.with_copies}


class Pass(NamedTuple):
    direction: int
    schedule: Schedule
    state: State  # in the schedule's order of rows
    y: np.ndarray  # (T, B, P): this direction's part


class Stack:
    """Options and weights that never change. Its arrays are checked, and in the user's layout."""

    def __init__(self, options: Options, weights: Mapping[str, Any]) -> None:
        arrays, make_engine = checked_weights(options, weights), _ENGINES[options.engine]
        self.options = options
        self.directions = [
            Direction(
                options.cell,
                {name: arrays[name + end] for name in names},
                options.limit,
                make_engine,
            )
            for end, names in options.shapes.items()
        ]

    def state_dict(self) -> Arrays:
        return self.keyed([direction.arrays() for direction in self.directions])

    def keyed(self, named: list[Arrays]) -> Arrays:
        pairs = zip(self.options.shapes, named, strict=True)
        return {name + end: array for end, arrays in pairs for name, array in arrays.items()}

    def new_output(self, x: np.ndarray, lengths: Lengths | None) -> np.ndarray:
        shape = *x.shape[:-1], self.options.directions * self.options.output_size
        return (aligned_zeros if lengths else aligned_empty)(shape, self.options.dtype)

    def passes(
        self, layer: int, y: np.ndarray, states: States, lengths: Lengths | None
    ) -> Iterator[Pass]:
        """One for each direction of a layer whose output, or its gradient, is `y`."""
        options, y = self.options, time_major(self.options, y)
        for side in range(options.directions):
            n, start = layer * options.directions + side, side * options.output_size
            schedule = schedule_for(len(y), y.shape[1], lengths, options.reverse or side == 1)
            state = lengths.sort(states[n]) if lengths else states[n]
            yield Pass(n, schedule, state, y[..., start : start + options.output_size])
            if lengths:
                lengths.unsort(state, states[n])

    def infer(self, x: np.ndarray, states: States, lengths: Lengths | None) -> np.ndarray:
        """Advance `states` over `x`, and return the outputs."""
        if has_no_steps(x, lengths):
            return self.new_output(x, lengths)
        for layer in range(self.options.num_layers):
            inputs = time_major(self.options, x)  # lets go of the last layer's, before allocating
            x = self.new_output(x, lengths)
            for n, schedule, state, y in self.passes(layer, x, states, lengths):
                self.directions[n].infer(inputs, schedule, state, y)
        return x


def has_no_steps(x: np.ndarray, lengths: Lengths | None) -> bool:
    return not x.size or bool(lengths and not lengths.sorted[0])
