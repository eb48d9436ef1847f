"""All the layers and directions of a layer object."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from numbakit.backends.interface import Backend
from numbakit.backends.schedules import Lengths, schedule_for
from numbakit.core.host import Array
from numbakit.rnn.direction import Arrays, Direction, Pass
from numbakit.rnn.inputs import time_major
from numbakit.rnn.options import Options
from numbakit.rnn.quantizing import quantized, widened
from numbakit.rnn.states import States
from numbakit.rnn.weights import check_keys, own_weights


class Stack:
    """Options and weights that never change. Its arrays are checked, and in the user's layout."""

    def __init__(
        self, place: Backend, options: Options, weights: Mapping[str, Any], weight_dtype: np.dtype
    ) -> None:
        check_keys(options, weights)
        self.options, self.weight_dtype = options, weight_dtype
        self.is_quantized = weight_dtype != options.dtype
        with place.serving(*weights.values()) as backend:
            self.backend, self.directions = backend, []
            keyed = own_weights(backend, options, weights)
            for step, (end, names) in zip(options.steps, options.shapes.items(), strict=True):
                arrays = {name: keyed[name + end] for name in names}
                if self.is_quantized:
                    arrays = quantized(step, arrays, end, weight_dtype)
                self.directions.append(Direction(backend, step, arrays, options, weight_dtype))

    def keyed(self, named: Iterable[Arrays]) -> Arrays:
        pairs = zip(self.options.shapes, named, strict=True)
        return {name + end: array for end, arrays in pairs for name, array in arrays.items()}

    def stored(self) -> Arrays:
        """The weights themselves, which the caller must not change."""
        return self.keyed(direction.arrays for direction in self.directions)

    def state_dict(self) -> Arrays:
        return {
            key: widened(w) if self.is_quantized else w.copy() for key, w in self.stored().items()
        }

    def new_batch(self, like: Array, width: int, lengths: Lengths | None) -> Array:
        new = self.backend.aligned_zeros if lengths else self.backend.aligned_empty
        return new((*like.shape[:-1], width), self.options.dtype)

    def new_output(self, x: Array, lengths: Lengths | None) -> Array:
        return self.new_batch(x, self.options.directions * self.options.output_size, lengths)

    def passes(self, layer: int, x: Array, y: Array, state: Array, lengths: Any) -> list[Pass]:
        """For each direction of a layer, its pass from `x` to its part of `y`."""
        options = self.options
        x, y, size = time_major(options, x), time_major(options, y), options.output_size
        forwards = schedule_for(len(y), y.shape[1], lengths, options.reverse)
        if not options.bidirectional:
            return [Pass(layer, x, y, forwards, state[layer])]
        backwards, n = schedule_for(len(y), y.shape[1], lengths, True), 2 * layer
        return [
            Pass(n, x, y[..., :size], forwards, state[n]),
            Pass(n + 1, x, y[..., size:], backwards, state[n + 1]),
        ]

    def infer(self, x: Array, states: States, lengths: Lengths | None) -> Array:
        """Advance `states` over `x`, and return the outputs."""
        if has_no_steps(x, lengths):
            return self.new_output(x, lengths)
        state = states.sorted(lengths)
        for layer in range(self.options.num_layers):
            y = self.new_output(x, lengths)
            for run in self.passes(layer, x, y, state, lengths):
                self.directions[run.direction].infer(run)
            x = y
            del run  # lets go of the last layer's, before allocating
        states.unsort(state, lengths)
        return x


def has_no_steps(x: Array, lengths: Lengths | None) -> bool:
    return not x.size or bool(lengths and not lengths.sorted[0])
