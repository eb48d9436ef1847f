"""What TensorFlow's six LSTM ops compute, in either order of the gates."""

import functools
import math
from typing import Any, NamedTuple

from numbakit.backends.choice import backend_of
from numbakit.backends.copying import copy_of
from numbakit.backends.engine import BackwardStage, Engine, Retreat, Run, StageWeights, State
from numbakit.backends.pieces import multiply_in_pieces
from numbakit.cells import equations
from numbakit.core.host import Array
from numbakit.core.scalars import as_flag, as_int, as_real
from numbakit.rnn.blas_engine import BlasEngine, sum_of_rows
from numbakit.rnn.blocks import Block, as_tape
from numbakit.rnn.direction import as_contiguous
from numbakit.rnn.inputs import as_reals


class LSTMOutputs(NamedTuple):
    i: Array
    cs: Array
    f: Array
    o: Array
    ci: Array
    co: Array
    h: Array


class LSTMCellGradients(NamedTuple):
    cs_prev_grad: Array
    dicfo: Array
    wci_grad: Array
    wcf_grad: Array
    wco_grad: Array


class LSTMGradients(NamedTuple):
    x_grad: Array
    cs_prev_grad: Array
    h_prev_grad: Array
    w_grad: Array
    wci_grad: Array
    wcf_grad: Array
    wco_grad: Array
    b_grad: Array


_STEPS_TO_PACK = 16  # BLAS repacks the weights at every step, so from here on once is faster
_CACHED_BYTES = 4 << 20
_TAPE = *LSTMOutputs._fields[:6], "cs_prev", "cs_grad", "h_grad"


class LSTMBlock(Block):
    """An op's checked inputs. `given` has its arguments by name."""

    def __init__(self, order: str, given: Any) -> None:
        is_cell, self._given = not hasattr(given, "seq_len_max"), given
        backend = backend_of(*given)
        super().__init__(backend, given.x, 2 if is_cell else 3, given.h_prev, given.w, "w", 4)
        self.cs_prev, self.steps = self.per_row(given.cs_prev, "cs_prev"), 1
        if not is_cell:
            self.steps = as_int(given.seq_len_max, "seq_len_max")
            if not 0 <= self.steps <= len(self.x):
                raise ValueError(f"seq_len_max = {self.steps} is not in [0, {len(self.x)}]")
        self.use_peephole = as_flag(given.use_peephole, "use_peephole")
        limit = as_real(given.cell_clip, "cell_clip")
        constants = self.zeros(8, self.hidden)
        constants[:4], constants[7] = self.bias(given.b, "b", 4), limit if limit > 0 else math.inf
        constants[order.index("f")] += as_real(getattr(given, "forget_bias", 0.0), "forget_bias")
        for n, name in enumerate(("wci", "wcf", "wco")):
            peephole = as_reals(backend, getattr(given, name), name, (self.hidden,))
            if self.use_peephole:
                constants[4 + n] = peephole
        self._constants, (self._forward, self._backward) = constants, equations.BLOCK_STAGES[order]
        self._has_work = self.steps * self.batch * self.hidden > 0

    def _weights(self, stage: equations.Stage) -> StageWeights:
        return StageWeights(stage, *self.halves(self.w), self._constants)

    def _engine(self, stage: equations.Stage) -> Engine:
        weights = self._weights(stage)
        is_bound_by_memory = self.batch == 1 and self.w.nbytes > _CACHED_BYTES  # as GEMV is
        repays_packing = self.steps >= _STEPS_TO_PACK and self.inputs and not is_bound_by_memory
        if not (repays_packing and (packed := self.kernels.packed_engine)):
            return BlasEngine(self.backend, [weights])
        weight_ih, weight_hh = (copy_of(self.backend, half) for half in self.halves(self.w))
        return packed([weights._replace(weight_ih=weight_ih, weight_hh=weight_hh)])

    def _run_steps(self, array: Array) -> Array:
        """The (steps, B, width) part of an array laid out like `x`."""
        return array[None] if array.ndim == 2 else array[: self.steps]

    def cell_forward(self) -> LSTMOutputs:
        planes = self.backend.empty((8, self.batch, self.hidden), self.dtype)
        if self._has_work:
            planes[6], planes[7] = self.h_prev, self.cs_prev
            self.one_step(self._forward, self.w, self._constants, planes[6], planes)
        return self.results(LSTMOutputs, *planes[:7])

    def forward(self) -> LSTMOutputs:
        planes = self.backend.aligned_empty((7, *self.x.shape[:-1], self.hidden), self.dtype)
        planes[:, self.steps :] = 0
        if self._has_work:
            h, c = (part.astype(self.dtype, "C") for part in (self.h_prev, self.cs_prev))
            x, y = as_contiguous(self.x[: self.steps], self.dtype), planes[6, : self.steps]
            run = Run(x, None, State(h, c[None]), [y], [as_tape(planes[:6])])
            self._engine(self._forward).forward(run)
        return self.results(LSTMOutputs, *planes)

    def _tape(self) -> tuple[Array, Array]:
        """The planes that `equations.block_backward` reads, and dy."""
        planes = self.backend.aligned_empty((9, self.steps, self.batch, self.hidden), self.dtype)
        for n, name in enumerate(_TAPE):
            if name != "cs_prev":
                planes[n] = self._run_steps(self.per_step(getattr(self._given, name), name))
        planes[6, :1], planes[6, 1:] = self.cs_prev, planes[1, :-1]
        return planes[:8], planes[8]

    def _zero_state(self) -> State:
        shape = self.batch, self.hidden
        return State(self.zeros(*shape), self.zeros(4, *shape))

    def _peephole_gradients(self, d_state: State) -> list[Array]:
        if self.use_peephole:
            return [sum_of_rows(self.backend, plane) for plane in d_state.memory[1:]]
        return list(self.zeros(3, self.hidden))

    def cell_gradients(self) -> LSTMCellGradients:
        (tape, dy), d_state = self._tape(), self._zero_state()
        d_gates = self.backend.empty((1, self.batch, 4 * self.hidden), self.dtype)
        if self._has_work:
            weights = self._weights(self._backward)
            stage = BackwardStage(
                weights, d_state.memory, dy, as_tape(tape), d_state.hidden, d_gates
            )
            self.kernels.bind_backward(stage)(0, 0, self.batch)
        peepholes = self._peephole_gradients(d_state)
        return self.results(LSTMCellGradients, d_state.memory[0], d_gates[0], *peepholes)

    def gradients(self) -> LSTMGradients:
        (tape, dy), d_state = self._tape(), self._zero_state()
        h, steps, backend = self.per_step(self._given.h, "h"), self.steps, self.backend
        dx, dw = self.zeros(*self.x.shape), self.zeros(*self.w.shape)
        db = self.zeros(4 * self.hidden)
        if self._has_work:
            engine, allocate = self._engine(self._backward), backend.aligned_empty
            ((d_gates,),) = engine.backward(Retreat(dy, None, d_state, [as_tape(tape)]), allocate)
            rows, before = (len(d_gates), self.inputs), allocate(dy.shape, self.dtype)
            before[0], before[1:] = self.h_prev, h[: steps - 1]
            multiply = functools.partial(multiply_in_pieces, backend)
            multiply(d_gates, self.w[: self.inputs].T, dx[:steps].reshape(rows))
            multiply(self.x[:steps].reshape(rows).T, d_gates, dw[: self.inputs])
            multiply(before.reshape(-1, self.hidden).T, d_gates, dw[self.inputs :])
            db = sum_of_rows(backend, d_gates)
        states, peepholes = (d_state.memory[0], d_state.hidden), self._peephole_gradients(d_state)
        return self.results(LSTMGradients, dx, *states, dw, *peepholes, db)
