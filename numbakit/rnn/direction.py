"""One direction of one layer: its weights by PyTorch's names, and its passes over a batch."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from numbakit.cpu.memory import Allocate, aligned_empty
from numbakit.cpu.rnn.packed import PackedEngine
from numbakit.rnn.engine import Engine, StageWeights, State, units_of
from numbakit.rnn.gates import Cell
from numbakit.rnn.schedules import Ragged, Schedule
from numbakit.rnn.stepwise import sum_of_rows

_COUNTED_STEPS = 1024  # at a time, so that memory does not grow with T

Arrays = dict[str, np.ndarray]
MakeEngine = Callable[[Sequence[StageWeights]], Engine]


class Tape(NamedTuple):
    """All that the backward pass reads, in memory that the caller never sees."""

    schedule: Schedule
    x: np.ndarray  # (N, I)
    outputs: list[np.ndarray]  # for each stage (B + N, U); the last begins with the initial state
    saved: list[np.ndarray]


def stage_weights(
    cell: Cell, arrays: Mapping[str, np.ndarray], limit: float | None
) -> list[StageWeights]:
    """Share PyTorch's matrices out among the stages."""
    weight_ih, weight_hh = arrays["weight_ih"], arrays["weight_hh"]
    hidden = len(weight_ih) // sum(stage.gates for stage in cell.stages if stage.takes_input)
    stages, start, dtype = [], 0, weight_ih.dtype
    for stage in cell.stages:
        if not stage.takes_input:
            weight = arrays["weight_hr"]
            stages.append(StageWeights(stage, None, weight, np.zeros((1, len(weight)), dtype)))
            continue
        rows = slice(start, start + stage.gates * hidden)
        biases = stage.gates * stage.products
        constants = np.zeros((biases + stage.extras, hidden), dtype)
        if "bias_ih" in arrays:
            constants[: stage.gates] = arrays["bias_ih"][rows].reshape(-1, hidden)
            constants[biases - stage.gates : biases] += arrays["bias_hh"][rows].reshape(-1, hidden)
        if stage.extras:
            constants[biases:-1], constants[-1] = arrays.get("weight_ch", 0), limit or math.inf
        stages.append(StageWeights(stage, weight_ih[rows], weight_hh[rows], constants))
        start = rows.stop
    return stages


def has_contiguous_rows(array: np.ndarray, dtype: np.dtype) -> bool:
    return array.dtype == dtype and array.strides[-1] == dtype.itemsize and array.flags.aligned


class Direction:
    """Never changes, so a running call, a pullback or a stream keeps its weights."""

    def __init__(
        self, cell: Cell, arrays: Arrays, limit: float | None, make_engine: MakeEngine
    ) -> None:
        weights = stage_weights(cell, arrays, limit)
        self.engine = make_engine(weights)
        self._cell, self._units = cell, [units_of(each) for each in weights]
        self._names = list(arrays)
        self._vectors: Arrays = {
            name: arrays[name].copy()
            for name in ("bias_ih", "bias_hh", "weight_ch")
            if name in arrays
        }
        self._unwanted: list[np.ndarray | None] = [None] * (len(weights) - 1)

    def arrays(self) -> Arrays:
        """Copies of the weights."""
        stages = self.engine.weights()
        gated = [(each.weight_ih, each.weight_hh) for each in stages if each.weight_ih is not None]
        weight_ih, weight_hh = map(np.concatenate, zip(*gated, strict=True))
        found = {"weight_ih": weight_ih, "weight_hh": weight_hh}
        others: Arrays = {"weight_hr": stages[-1].weight_hh, **self._vectors}
        return {name: found[name] if name in found else others[name].copy() for name in self._names}

    def infer(self, x: np.ndarray, schedule: Schedule, state: State, y: np.ndarray) -> None:
        """Advance `state` over `x` (T, B, I), and write the steps of `y` (T, B, P) that exist."""
        engine, dtype = self.engine, y.dtype
        if has_contiguous_rows(x, dtype):
            if not isinstance(schedule, Ragged):
                outputs = [*self._unwanted, schedule.read(y)]
                engine.forward(schedule.read(x), None, state, outputs, None)
                return
            if isinstance(engine, PackedEngine):
                for steps in schedule.cut(_COUNTED_STEPS):
                    engine.forward_in_place(x, y, steps, state)
                return
        for piece in schedule.pieces(x.shape[2] + y.shape[2]):
            inputs = np.require(piece.read(x), dtype, ["C", "A"])
            sequence = aligned_empty((*piece.shape, y.shape[2]), dtype)
            engine.forward(inputs, piece.counts, state, [*self._unwanted, sequence], None)
            piece.write(y, sequence)

    def record(
        self, x: np.ndarray, schedule: Schedule, state: State, y: np.ndarray, allocate: Allocate
    ) -> Tape:
        """As `infer`, and keep a tape."""
        shape, total, batch, dtype = schedule.shape, math.prod(schedule.shape), x.shape[1], y.dtype
        inputs = allocate((*shape, x.shape[2]), dtype)
        outputs = [allocate((batch + total, units), dtype) for units in self._units]
        stages = zip(self._cell.stages, self._units, strict=True)
        saved = [allocate((total, stage.saved, units), dtype) for stage, units in stages]
        inputs[...], outputs[-1][:batch] = schedule.read(x), state.hidden
        sequences = [output[batch:].reshape(*shape, -1) for output in outputs]
        self.engine.forward(inputs, schedule.counts, state, sequences, saved)
        schedule.write(y, sequences[-1])
        return Tape(schedule, inputs.reshape(total, -1), outputs, saved)

    def pull_back(
        self, tape: Tape, dy: np.ndarray, d_state: State, allocate: Allocate
    ) -> tuple[np.ndarray, Arrays]:
        """Take `d_state` back to the start; return the gradients of x's sequence and by name."""
        engine, schedule, dtype, batch = self.engine, tape.schedule, tape.x.dtype, dy.shape[1]
        dy = schedule.read(dy)
        dy = dy if has_contiguous_rows(dy, dtype) else np.require(dy, dtype, ["C", "A"])
        d_gates = engine.backward(dy, schedule.counts, d_state, tape.saved, allocate)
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
            grads["weight_ch"] = np.stack([sum_of_rows(plane) for plane in d_state.memory[1:]])
        return dx.reshape(*schedule.shape, -1), {name: grads[name] for name in self._names}

    def _gate_gradients(
        self, d_gates: np.ndarray, x: np.ndarray, operand: np.ndarray, allocate: Allocate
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
