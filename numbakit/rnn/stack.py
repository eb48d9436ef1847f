"""All the layers and directions of a layer object."""

import copy
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import numpy as np

from numbakit.backends.interface import Backend
from numbakit.backends.schedules import Lengths, schedule_for
from numbakit.cells.recurrence import columns_of
from numbakit.core.host import Allocate, Array
from numbakit.core.scalars import Shape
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
        ends = np.cumsum([each.size for each in options.steps[0].inputs])[:-1]
        ys = trial.infer(np.split(time_major(options, x), ends, axis=2), states, None, False)
        y = np.concatenate([x[..., :0], *(time_major(options, y) for y in ys)], axis=2)
        return [y, *(states.items[..., columns_of(part)] for part in options.steps[0].state)]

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

    def new_batches(
        self,
        outer: Shape,
        sizes: Iterable[int],
        lengths: Lengths | None,
        empty: Allocate | None = None,
    ) -> list[Array]:
        """`outer` has the steps and the batch, and `sizes` the width of each array's rows."""
        backend, dtype, batches = self.backend, self.options.dtype, []
        for size in sizes:
            batches.append(
                backend.steps().sparse_zeros((*outer, size), dtype, lengths.total)
                if lengths
                else (empty or backend.aligned_empty)((*outer, size), dtype)
            )
        return batches

    def passes(
        self, layer: int, xs: list[Array], ys: list[Array], state: Array, lengths: Any
    ) -> list[Pass]:
        """For each direction of a layer, its pass from `xs` to its part of `ys`."""
        options = self.options
        if options.batch_first or xs[0].ndim == 2:
            xs, ys = [time_major(options, x) for x in xs], [time_major(options, y) for y in ys]
        steps, batch, _ = xs[0].shape
        forwards = schedule_for(steps, batch, lengths, options.reverse)
        if not options.bidirectional:
            return [Pass(layer, xs, ys, forwards, state[layer])]
        backwards = schedule_for(steps, batch, lengths, True)
        n, size = 2 * layer, ys[0].shape[2] // 2
        return [
            Pass(n, xs, [ys[0][..., :size]], forwards, state[n]),
            Pass(n + 1, xs, [ys[0][..., size:]], backwards, state[n + 1]),
        ]

    def infer(
        self, xs: list[Array], states: States, lengths: Lengths | None, raises: bool = True
    ) -> list[Array]:
        """Advance `states` over the inputs, and return the outputs. It `raises` any fault."""
        options, outer = self.options, xs[0].shape[:-1]
        if has_no_steps(xs[0], lengths):
            return self.new_batches(outer, options.outputs.sizes, lengths)
        state = states.sorted(lengths)
        is_plain = options.is_plain and not lengths and len(outer) == 2
        for layer in range(options.num_layers):
            ys = self.new_batches(outer, options.outputs.sizes, lengths)
            if not (is_plain and self.directions[layer].inferred_at_once(xs, ys, state[layer])):
                for run in self.passes(layer, xs, ys, state, lengths):
                    self.directions[run.direction].infer(run)
                del run  # lets go of the last layer's, before allocating
            xs = ys
        states.unsort(state, lengths)
        if raises and options.steps[0].faults:
            states.raise_any_fault(self.backend)
        return xs


def has_no_steps(x: Array, lengths: Lengths | None) -> bool:
    return not (lengths.total if lengths else x.size)
