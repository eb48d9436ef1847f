"""One direction of one layer: its weights by PyTorch's names, and its passes over a batch."""

import math
from typing import NamedTuple

import numpy as np

from numbakit.backends.engine import Retreat, Run, StageWeights, State, units_of
from numbakit.backends.interface import Backend
from numbakit.backends.schedules import Ragged, Schedule
from numbakit.core.host import Allocate, Array
from numbakit.rnn.blas_engine import BlasEngine, sum_of_rows
from numbakit.rnn.options import Options

_COUNTED_STEPS = 1024  # at a time, so that memory does not grow with T

Arrays = dict[str, Array]


class Tape(NamedTuple):
    """All that the backward pass reads, in memory that the caller never sees."""

    schedule: Schedule
    x: Array  # (N, I)
    outputs: list[Array]  # for each stage (B + N, U); the last begins with the initial state
    saved: list[Array]


def stage_weights(backend: Backend, options: Options, arrays: Arrays) -> list[StageWeights]:
    """Share PyTorch's matrices out among the stages."""
    cell, weight_ih, weight_hh = options.cell, arrays["weight_ih"], arrays["weight_hh"]
    stages, start, hidden, dtype = [], 0, options.hidden_size, options.dtype
    for stage in cell.stages:
        if not stage.takes_input:
            weight = arrays["weight_hr"]
            no_bias = backend.aligned_zeros((1, len(weight)), dtype)
            stages.append(StageWeights(stage, None, weight, no_bias))
            continue
        rows = slice(start, start + stage.gates * hidden)
        biases = stage.gates * stage.products
        constants = backend.aligned_zeros((biases + stage.extras, hidden), dtype)
        if "bias_ih" in arrays:
            constants[: stage.gates] = arrays["bias_ih"][rows].reshape(-1, hidden)
            constants[biases - stage.gates : biases] += arrays["bias_hh"][rows].reshape(-1, hidden)
        if stage.extras:
            constants[biases:-1] = arrays.get("weight_ch", 0)
            constants[-1] = options.limit or math.inf
        stages.append(StageWeights(stage, weight_ih[rows], weight_hh[rows], constants))
        start = rows.stop
    return stages


def has_contiguous_rows(array: Array, dtype: np.dtype) -> bool:
    return array.dtype == dtype and array.strides[-1] == dtype.itemsize and array.flags.aligned


def as_contiguous(array: Array, dtype: np.dtype) -> Array:
    return array.astype(dtype, "C", copy=not array.flags.aligned)


class Direction:
    """Never changes, so a running call, a pullback or a stream keeps its weights."""

    def __init__(self, backend: Backend, options: Options, arrays: Arrays) -> None:
        weights = stage_weights(backend, options, arrays)
        packed = backend.steps().packed_engine if options.engine == "auto" else None
        self.engine = packed(weights) if packed else BlasEngine.with_copies(backend, weights)
        self._backend, self._cell = backend, options.cell
        self._units = [units_of(each) for each in weights]
        self._names = list(arrays)
        self._vectors: Arrays = {
            name: arrays[name].copy()
            for name in ("bias_ih", "bias_hh", "weight_ch")
            if name in arrays
        }
        self._unwanted: list[Array | None] = [None] * (len(weights) - 1)

    def arrays(self) -> Arrays:
        """Copies of the weights."""
        stages = self.engine.weights()
        gated = [(each.weight_ih, each.weight_hh) for each in stages if each.weight_ih is not None]
        weight_ih, weight_hh = map(np.concatenate, zip(*gated, strict=True))
        found = {"weight_ih": weight_ih, "weight_hh": weight_hh}
        others: Arrays = {"weight_hr": stages[-1].weight_hh, **self._vectors}
        return {name: found[name] if name in found else others[name].copy() for name in self._names}

    def infer(self, x: Array, schedule: Schedule, state: State, y: Array) -> None:
        """Advance `state` over `x` (T, B, I), and write the steps of `y` (T, B, P) that exist."""
        engine, dtype = self.engine, y.dtype
        if has_contiguous_rows(x, dtype):
            if not isinstance(schedule, Ragged):
                outputs = [*self._unwanted, schedule.read(y)]
                engine.forward(Run(schedule.read(x), None, state, outputs))
                return
            if hasattr(engine, "forward_in_place"):
                for steps in schedule.cut(_COUNTED_STEPS):
                    engine.forward_in_place(x, y, steps, state)
                return
        width = max(x.shape[2] + y.shape[2], 64)  # a row's indices take room too
        for piece in schedule.cut(self._backend.steps().piece_items // (x.shape[1] * width) or 1):
            inputs = as_contiguous(piece.read(x), dtype)
            sequence = self._backend.aligned_empty((*piece.shape, y.shape[2]), dtype)
            engine.forward(Run(inputs, piece.counts, state, [*self._unwanted, sequence]))
            piece.write(y, sequence)

    def record(
        self, x: Array, schedule: Schedule, state: State, y: Array, allocate: Allocate
    ) -> Tape:
        """As `infer`, and keep a tape."""
        shape, total, batch, dtype = schedule.shape, math.prod(schedule.shape), x.shape[1], y.dtype
        inputs = allocate((*shape, x.shape[2]), dtype)
        outputs = [allocate((batch + total, units), dtype) for units in self._units]
        stages = zip(self._cell.stages, self._units, strict=True)
        saved = [allocate((total, stage.saved, units), dtype) for stage, units in stages]
        inputs[...], outputs[-1][:batch] = schedule.read(x), state.hidden
        sequences = [output[batch:].reshape(*shape, -1) for output in outputs]
        self.engine.forward(Run(inputs, schedule.counts, state, sequences, saved))
        schedule.write(y, sequences[-1])
        return Tape(schedule, inputs.reshape(total, -1), outputs, saved)

    def pull_back(
        self, tape: Tape, dy: Array, d_state: State, allocate: Allocate
    ) -> tuple[Array, Arrays]:
        """Take `d_state` back to the start; return the gradients of x's sequence and by name."""
        engine, schedule, dtype, batch = self.engine, tape.schedule, tape.x.dtype, dy.shape[1]
        dy = schedule.read(dy)
        dy = dy if has_contiguous_rows(dy, dtype) else as_contiguous(dy, dtype)
        d_gates = engine.backward(Retreat(dy, schedule.counts, d_state, tape.saved), allocate)
        operands = schedule.previous(tape.outputs[-1]), tape.outputs[0][batch:]
        dx, grads = engine.input_gradient(0, d_gates[0][0]), {}
        for n, stage in enumerate(self._cell.stages):
            if not stage.takes_input:
                _, grads["weight_hr"] = engine.weight_gradients(
                    d_gates[n][0], [operands[n]], allocate
                )
                continue
            rows = self._gate_gradients(d_gates[n], tape.x, operands[n], allocate)
            if n:
                dx += engine.input_gradient(n, d_gates[n][0])
                rows = {name: np.concatenate([grads[name], rows[name]]) for name in rows}
            grads.update(rows)
        if "weight_ch" in self._names:
            planes = d_state.memory[1:]
            grads["weight_ch"] = np.stack([sum_of_rows(self._backend, each) for each in planes])
        return dx.reshape(*schedule.shape, -1), {name: grads[name] for name in self._names}

    def _gate_gradients(
        self, d_gates: Array, x: Array, operand: Array, allocate: Allocate
    ) -> Arrays:
        """The gradients of one stage's rows of the weights."""
        gradients = self.engine.weight_gradients
        if len(d_gates) == 1:
            bias_ih, weight_ih, weight_hh = gradients(d_gates[0], [x, operand], allocate)
            bias_hh = bias_ih.copy()
        else:
            bias_ih, weight_ih = gradients(d_gates[0], [x], allocate)
            bias_hh, weight_hh = gradients(d_gates[1], [operand], allocate)
        return {
            "weight_ih": weight_ih,
            "weight_hh": weight_hh,
            "bias_ih": bias_ih,
            "bias_hh": bias_hh,
        }
