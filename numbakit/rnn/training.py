"""A stack's forward pass for training, with dropout between the layers, and its backward pass."""

import functools
from collections import deque

import numpy as np

from numbakit.backends import cpu
from numbakit.backends.cpu.memory import recycled_result
from numbakit.backends.schedules import Lengths
from numbakit.core.host import Array
from numbakit.rnn.direction import Arrays, Pass, Tape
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
        self._empty = functools.partial(recycled_result, spares) if stack.backend is cpu else None
        self._tapes: list[Tape] = []
        self._masks: dict[int, Array] = {}  # by the layer whose input they multiply

    def forward(
        self, xs: list[Array], states: States, rng: np.random.Generator | None
    ) -> list[Array]:
        """As `Stack.infer`. Dropout needs `rng`."""
        stack, options, lengths = self._stack, self._options, self._lengths
        self._outer_shape = xs[0].shape[:-1]
        if has_no_steps(xs[0], lengths):
            return stack.new_batches(self._outer_shape, options.outputs.sizes, lengths)
        state = states.sorted(lengths)
        for layer in range(options.num_layers):
            if layer and rng and options.dropout:
                scale = 1 / (1 - options.dropout) if options.dropout < 1 else 0
                draw = self._backend.steps().dropout_mask
                self._masks[layer] = draw(rng, options.dropout, scale, xs[0])
                xs[0] *= self._masks[layer]
            ys = stack.new_batches(self._outer_shape, options.outputs.sizes, lengths, self._empty)
            for run in stack.passes(layer, xs, ys, state, lengths):
                self._tapes.append(stack.directions[run.direction].record(run, self._allocate))
            xs = ys
        states.unsort(state, lengths)
        if options.steps[0].faults:
            states.raise_any_fault(self._backend)
        return xs

    def backward(
        self, dys: list[Array], d_states: States, gives_dx: bool
    ) -> tuple[list[Array], Arrays]:
        """Take `d_states` back to the start, and return the gradients of x and of the weights.

        Unless it `gives_dx`, the first hold anything.
        """
        stack, options, lengths = self._stack, self._options, self._lengths
        if not self._tapes:
            zeros, dtype = self._backend.aligned_zeros, options.dtype
            grads = {key: zeros(shape, dtype) for key, shape in options.keyed_shapes.items()}
            sizes = [x.size for x in options.steps[0].inputs]
            return [zeros((*self._outer_shape, size), dtype) for size in sizes], grads
        named: list[Arrays] = [{}] * len(self._tapes)
        d_state = d_states.sorted(lengths)
        for layer in reversed(range(options.num_layers)):
            sizes = [x.size for x in options.steps[layer * options.directions].inputs]
            halves = [
                stack.new_batches(self._outer_shape, sizes, lengths, self._empty)
                for _ in range(options.directions)
            ]
            is_needed = gives_dx or layer > 0
            passes = stack.passes(layer, halves[0], dys, d_state, lengths)
            for run, dxs in zip(passes, halves, strict=True):
                targets = [time_major(options, dx) for dx in dxs]
                back = Pass(run.direction, run.targets, targets, run.schedule, run.state)
                direction = stack.directions[n := run.direction]
                named[n] = direction.pull_back(back, self._tapes[n], self._allocator(), is_needed)
            dys = halves.pop()
            if halves and is_needed:
                dys[0] += halves.pop()[0]
            if layer in self._masks:
                dys[0] *= self._masks[layer]
        d_states.unsort(d_state, lengths)
        return dys, stack.keyed(named)
