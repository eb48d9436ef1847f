"""A stack's forward pass for training, with dropout between the layers, and its backward pass."""

import functools
from collections import deque

import numpy as np

from numbakit.backends.schedules import Even, Lengths, Schedule
from numbakit.core.host import Array
from numbakit.rnn.direction import Arrays, Tape
from numbakit.rnn.inputs import time_major
from numbakit.rnn.stack import Stack, has_no_steps
from numbakit.rnn.states import States


class Recording:
    """The tapes of one forward pass, in memory that the CPU takes from `spares`."""

    def __init__(self, stack: Stack, lengths: Lengths | None, spares: deque[np.ndarray]) -> None:
        self._stack, self._options, self._lengths = stack, stack.options, lengths
        self._backend = stack.backend
        self._allocator = functools.partial(self._backend.steps().allocator, spares)
        self._allocate = self._allocator()
        self._tapes: list[Tape] = []
        self._masks: dict[int, Array] = {}  # by the layer whose input they multiply

    def forward(self, x: Array, states: States, rng: np.random.Generator | None) -> Array:
        """As `Stack.infer`. Dropout needs `rng`."""
        stack, options, lengths = self._stack, self._options, self._lengths
        if has_no_steps(x, lengths):
            return stack.new_output(x, lengths)
        for layer in range(options.num_layers):
            if layer and rng and options.dropout:
                scale = 1 / (1 - options.dropout) if options.dropout < 1 else 0
                draw = self._backend.steps().dropout_mask
                self._masks[layer] = draw(rng, options.dropout, scale, x)
                x *= self._masks[layer]
            inputs, x = time_major(options, x), stack.new_output(x, lengths)
            for n, schedule, state, y in stack.passes(layer, x, states, lengths):
                tape = stack.directions[n].record(inputs, schedule, state, y, self._allocate)
                self._tapes.append(tape)
        return x

    def backward(self, dy: Array, d_states: States) -> tuple[Array, Arrays]:
        """Take `d_states` back to the start, and return the gradients of x and of the weights."""
        stack, options, rows = self._stack, self._options, dy.shape[:-1]
        if not self._tapes:
            zeros, dtype = self._backend.aligned_zeros, options.dtype
            grads = {key: zeros(shape, dtype) for key, shape in options.keyed_shapes.items()}
            return zeros((*rows, options.input_size), dtype), grads
        gradients: list[Arrays] = [{}] * len(self._tapes)
        for layer in reversed(range(options.num_layers)):
            halves = []
            for n, _, d_state, part in stack.passes(layer, dy, d_states, self._lengths):
                tape, allocate = self._tapes[n], self._allocator()
                dx, gradients[n] = stack.directions[n].pull_back(tape, part, d_state, allocate)
                halves.append(self._as_batch(dx, tape.schedule, rows))
            dy = halves.pop()
            if halves:
                dy += halves.pop()
            if layer in self._masks:
                dy *= self._masks[layer]
        return dy, stack.keyed(gradients)

    def _as_batch(self, sequence: Array, schedule: Schedule, rows: tuple[int, ...]) -> Array:
        """A contiguous array in the user's layout, which may take over the sequence's memory."""
        shape = *rows, sequence.shape[-1]
        if isinstance(schedule, Even):  # reading it undoes itself, as does `time_major`
            batch = time_major(self._options, schedule.read(sequence))
            return batch.astype(batch.dtype, "C", copy=False).reshape(shape)
        batch = self._backend.aligned_zeros(shape, sequence.dtype)
        schedule.write(time_major(self._options, batch), sequence)
        return batch
