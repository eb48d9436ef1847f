"""A stack's forward pass for training, with dropout between the layers, and its backward pass."""

import numpy as np

from numbakit.cpu.memory import Arena
from numbakit.rnn.arguments import time_major
from numbakit.rnn.direction import Arrays, Tape
from numbakit.rnn.schedules import Even, Lengths, Schedule
from numbakit.rnn.stack import Stack, has_no_steps
from numbakit.rnn.states import States


class Recording:
    """The tapes of one forward pass, in memory that `arena` lends."""

    def __init__(self, stack: Stack, lengths: Lengths | None, arena: Arena) -> None:
        self._stack, self._options, self._lengths = stack, stack.options, lengths
        self._arena = arena
        self._tapes: list[Tape] = []
        self._masks: dict[int, np.ndarray] = {}  # by the layer whose input they multiply

    def forward(self, x: np.ndarray, states: States, rng: np.random.Generator | None) -> np.ndarray:
        """As `Stack.infer`. Dropout needs `rng`."""
        stack, options, lengths = self._stack, self._options, self._lengths
        if has_no_steps(x, lengths):
            return stack.new_output(x, lengths)
        for layer in range(options.num_layers):
            if layer and rng and options.dropout:
                self._masks[layer] = _dropout_mask(rng, options.dropout, x)
                x *= self._masks[layer]
            inputs, x = time_major(options, x), stack.new_output(x, lengths)
            for n, schedule, state, y in stack.passes(layer, x, states, lengths):
                tape = stack.directions[n].record(inputs, schedule, state, y, self._arena.allocate)
                self._tapes.append(tape)
        return x

    def backward(self, dy: np.ndarray, d_states: States) -> tuple[np.ndarray, Arrays]:
        """Take `d_states` back to the start, and return the gradients of x and of the weights."""
        stack, options, rows = self._stack, self._options, dy.shape[:-1]
        if not self._tapes:
            zeros = {key: np.zeros(n, options.dtype) for key, n in options.keyed_shapes.items()}
            return np.zeros((*rows, options.input_size), options.dtype), zeros
        gradients: list[Arrays] = [{}] * len(self._tapes)
        for layer in reversed(range(options.num_layers)):
            halves = []
            for n, _, d_state, part in stack.passes(layer, dy, d_states, self._lengths):
                tape, allocate = self._tapes[n], Arena(self._arena.spares).allocate
                dx, gradients[n] = stack.directions[n].pull_back(tape, part, d_state, allocate)
                halves.append(self._as_batch(dx, tape.schedule, rows))
            dy = halves.pop()
            if halves:
                dy += halves.pop()
            if layer in self._masks:
                dy *= self._masks[layer]
        return dy, stack.keyed(gradients)

    def _as_batch(
        self, sequence: np.ndarray, schedule: Schedule, rows: tuple[int, ...]
    ) -> np.ndarray:
        """A contiguous array in the user's layout, which may take over the sequence's memory."""
        shape = *rows, sequence.shape[-1]
        if isinstance(schedule, Even):  # reading it undoes itself, as does `time_major`
            batch = time_major(self._options, schedule.read(sequence))
            return np.ascontiguousarray(batch).reshape(shape)
        batch = np.zeros(shape, sequence.dtype)
        schedule.write(time_major(self._options, batch), sequence)
        return batch


def _dropout_mask(rng: np.random.Generator, dropout: float, x: np.ndarray) -> np.ndarray:
    is_kept = rng.random(x.shape, np.float32) >= dropout
    return is_kept * x.dtype.type(1 / (1 - dropout) if dropout < 1 else 0)
