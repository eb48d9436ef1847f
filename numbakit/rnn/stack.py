"""All the layers and directions, with dropout between the layers."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, Self

import numpy as np

from numbakit.cpu.memory import Arena, aligned_empty, aligned_zeros
from numbakit.cpu.rnn.packed import PackedEngine
from numbakit.rnn.arguments import time_major
from numbakit.rnn.direction import Arrays, Direction, MakeEngine, Tape
from numbakit.rnn.engine import State
from numbakit.rnn.options import Options
from numbakit.rnn.schedules import Lengths, Schedule, schedule_for
from numbakit.rnn.states import States
from numbakit.rnn.stepwise import BlasEngine
from numbakit.rnn.weights import checked_weights

_ENGINES: dict[str, MakeEngine] = {"auto": PackedEngine, "blas": BlasEngine.with_copies}

PullBack = Callable[[np.ndarray, States], tuple[np.ndarray, Arrays]]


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
        return self._keyed([direction.arrays() for direction in self.directions])

    def _keyed(self, named: list[Arrays]) -> Arrays:
        pairs = zip(self.options.shapes, named, strict=True)
        return {name + end: array for end, arrays in pairs for name, array in arrays.items()}

    def __reduce__(self) -> tuple[Any, ...]:
        return Stack, (self.options, self.state_dict())  # packed weights fit only one CPU

    def __deepcopy__(self, memo: Any) -> Self:
        return self

    def _new_output(self, x: np.ndarray, lengths: Lengths | None) -> np.ndarray:
        shape = *x.shape[:-1], self.options.directions * self.options.output_size
        return (aligned_zeros if lengths else aligned_empty)(shape, self.options.dtype)

    def _each_direction(
        self, layer: int, y: np.ndarray, states: States, lengths: Lengths | None
    ) -> Iterator[tuple[int, Schedule, State, np.ndarray]]:
        """Each one's number, schedule, state and part of `y`."""
        options, (steps, batch, _) = self.options, y.shape
        for side in range(options.directions):
            n, start = layer * options.directions + side, side * options.output_size
            schedule = schedule_for(steps, batch, lengths, options.reverse or side == 1)
            state = lengths.sort(states[n]) if lengths else states[n]
            yield n, schedule, state, y[..., start : start + options.output_size]
            if lengths:
                lengths.unsort(state, states[n])

    def infer(self, x: np.ndarray, states: States, lengths: Lengths | None) -> np.ndarray:
        """Advance `states` over `x`, and return the outputs."""
        if _has_no_steps(x, lengths):
            return self._new_output(x, lengths)
        for layer in range(self.options.num_layers):
            x = self._infer_layer(layer, x, states, lengths)
        return x

    def _infer_layer(
        self, layer: int, x: np.ndarray, states: States, lengths: Lengths | None
    ) -> np.ndarray:
        y, inputs = self._new_output(x, lengths), time_major(self.options, x)
        for n, schedule, state, part in self._each_direction(
            layer, time_major(self.options, y), states, lengths
        ):
            self.directions[n].infer(inputs, schedule, state, part)
        return y

    def record(
        self,
        x: np.ndarray,
        states: States,
        lengths: Lengths | None,
        rng: np.random.Generator | None,
        arena: Arena,
    ) -> tuple[np.ndarray, PullBack]:
        """As `infer`, with dropout if there is an `rng`, and a function for the gradients."""
        options, shape = self.options, x.shape
        tapes: list[Tape] = []
        masks: dict[int, np.ndarray] = {}

        def pull_back(dy: np.ndarray, d_states: States) -> tuple[np.ndarray, Arrays]:
            if not tapes:
                zeros = {
                    key: np.zeros(size, options.dtype) for key, size in options.keyed_shapes.items()
                }
                return np.zeros(shape, options.dtype), zeros
            gradients: list[Arrays] = [{}] * len(tapes)
            for layer in reversed(range(options.num_layers)):
                dx = None
                for n, _, d_state, part in self._each_direction(
                    layer, time_major(options, dy), d_states, lengths
                ):
                    scratch = Arena(arena.spares)
                    rows, gradients[n] = self.directions[n].pull_back(
                        tapes[n], part, d_state, scratch.allocate
                    )
                    spread = self._as_batch(rows, tapes[n].schedule, shape[:-1])
                    dx = spread if dx is None else np.add(dx, spread, out=dx)
                assert dx is not None
                dy = np.multiply(dx, masks[layer], out=dx) if layer in masks else dx
            return dy, self._keyed(gradients)

        if _has_no_steps(x, lengths):
            return self._new_output(x, lengths), pull_back
        for layer in range(options.num_layers):
            if layer and rng:
                masks[layer] = _dropout_mask(rng, options.dropout, x)
                x *= masks[layer]
            inputs, x = time_major(options, x), self._new_output(x, lengths)
            for n, schedule, state, part in self._each_direction(
                layer, time_major(options, x), states, lengths
            ):
                tapes.append(
                    self.directions[n].record(inputs, schedule, state, part, arena.allocate)
                )
        return x, pull_back

    def _as_batch(
        self, sequence: np.ndarray, schedule: Schedule, rows: tuple[int, ...]
    ) -> np.ndarray:
        """A contiguous array in the user's layout, which may take over the sequence's memory."""
        shape = *rows, sequence.shape[-1]
        if schedule.is_even:  # reading an even schedule undoes itself
            batch = schedule.read(sequence)
            return np.ascontiguousarray(
                batch if len(rows) == 1 else time_major(self.options, batch)
            ).reshape(shape)
        batch = np.zeros(shape, sequence.dtype)
        schedule.write(time_major(self.options, batch), sequence)
        return batch


def _has_no_steps(x: np.ndarray, lengths: Lengths | None) -> bool:
    return not x.size or bool(lengths and not lengths.sorted[0])


def _dropout_mask(rng: np.random.Generator, dropout: float, x: np.ndarray) -> np.ndarray:
    is_kept = rng.random(x.shape, np.float32) >= dropout
    return is_kept * x.dtype.type(1 / (1 - dropout) if dropout < 1 else 0)
