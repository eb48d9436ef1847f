"""All the layers and directions of a layer object."""

import copy
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import numpy as np

from numbakit.backends.interface import Backend
from numbakit.backends.schedules import Lengths, schedule_for
from numbakit.core.host import Array
from numbakit.rnn.direction import Arrays, Direction, Pass
from numbakit.rnn.inputs import time_major
from numbakit.rnn.options import Options
from numbakit.rnn.quantizing import rounded_matrices, uses_of, widened
from numbakit.rnn.states import States
from numbakit.rnn.trials import harmless
from numbakit.rnn.weights import check_keys, own_weights


class Stack:
    """Options and weights that never change. Its arrays are checked, and in the user's layout."""

    def __init__(
        self,
        place: Backend,
        options: Options,
        weights: Mapping[str, Any],
        weight_dtype: np.dtype,
        small_keys: Collection[str] | None = None,
    ) -> None:
        """`small_keys` are those of the matrices to round, where that is settled, as in a file."""
        check_keys(options, weights)
        self.options, self.weight_dtype = options, weight_dtype
        self.is_quantized = weight_dtype != options.dtype
        self.kept_in_float32: tuple[str, ...] = ()
        with place.serving(*weights.values()) as backend:
            self.backend, keyed = backend, own_weights(backend, options, weights)
            if self.is_quantized:
                keyed = self._quantized(keyed, small_keys)
            self.directions = self._directions(keyed)

    def _directions(self, keyed: Arrays) -> list[Direction]:
        options = self.options
        named = ({n: keyed[n + end] for n in names} for end, names in options.shapes.items())
        return [
            Direction(self.backend, step, arrays, options, self.weight_dtype)
            for step, arrays in zip(options.steps, named, strict=True)
        ]

    def _quantized(self, keyed: Arrays, small_keys: Collection[str] | None) -> Arrays:
        found = (use for step in self.options.steps for use in uses_of(step))
        uses = {key: use for key, use in zip(keyed, found, strict=True) if use}
        small = rounded_matrices(keyed, uses, self.weight_dtype)
        if small_keys is None:
            small_keys = harmless(self.options, keyed, small, uses, self._results_with)
        self.kept_in_float32 = tuple(key for key in small if key not in small_keys)
        return keyed | {key: small[key] for key in small if key in small_keys}

    def _results_with(self, keyed: Arrays, x: Array) -> list[Array]:
        """The outputs and the last state that other weights give. All are (any, B, width)."""
        trial, options = copy.copy(self), self.options
        trial.directions = self._directions(keyed)
        states = States(self.backend, options, None, x.shape[1:2])
        y = trial.infer(time_major(options, x), states, None)
        return [time_major(options, y), *(states.items[..., at] for at in options.state_columns)]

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
