"""A stack's forward pass for training, with dropout between the layers, and its backward pass."""

import functools
from collections import deque

import numpy as np

from numbakit.backends.schedules import Lengths
from numbakit.core.host import Array
from numbakit.rnn.direction import Arrays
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
        self._tapes: list[Array] = []
        self._masks: dict[int, Array] = {}  # by the layer whose input they multiply

    def forward(self, x: Array, states: States, rng: np.random.Generator | None) -> Array:
        """As `Stack.infer`. Dropout needs `rng`."""
        stack, options, lengths = self._stack, self._options, self._lengths
        if has_no_steps(x, lengths):
            return stack.new_output(x, lengths)
        state = states.sorted(lengths)
        for layer in range(options.num_layers):
            if layer and rng and options.dropout:
                scale = 1 / (1 - options.dropout) if options.dropout < 1 else 0
                draw = self._backend.steps().dropout_mask
                self._masks[layer] = draw(rng, options.dropout, scale, x)
                x *= self._masks[layer]
            y = stack.new_output(x, lengths)
            for run in stack.passes(layer, x, y, state, lengths):
                self._tapes.append(stack.directions[run.direction].record(run, self._allocate))
            x = y
        states.unsort(state, lengths)
        return x

    def backward(self, dy: Array, d_states: States, gives_dx: bool) -> tuple[Array, Arrays]:
        """Take `d_states` back to the start, and return the gradients of x and of the weights.

        Unless it `gives_dx`, the first holds anything.
        """
        stack, options, lengths = self._stack, self._options, self._lengths
        if not self._tapes:
            zeros, dtype = self._backend.aligned_zeros, options.dtype
            grads = {key: zeros(shape, dtype) for key, shape in options.keyed_shapes.items()}
            return zeros((*dy.shape[:-1], options.input_size), dtype), grads
        named: list[Arrays] = [{}] * len(self._tapes)
        d_state = d_states.sorted(lengths)
        for layer in reversed(range(options.num_layers)):
            halves, is_needed = [], gives_dx or layer > 0
            for run in stack.passes(layer, dy, dy, d_state, lengths):
                direction = stack.directions[n := run.direction]
                halves.append(stack.new_batch(dy, direction.step.x.width, lengths))
                back = run._replace(source=run.target, target=time_major(options, halves[-1]))
                named[n] = direction.pull_back(back, self._tapes[n], self._allocator(), is_needed)
            dy = halves.pop()
            if halves and is_needed:
                dy += halves.pop()
            if layer in self._masks:
                dy *= self._masks[layer]
        d_states.unsort(d_state, lengths)
        return dy, stack.keyed(named)
