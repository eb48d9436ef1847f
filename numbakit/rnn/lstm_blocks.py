"""What TensorFlow's six LSTM ops compute, in either order of the gates."""

import math
from typing import Any, NamedTuple

import numpy as np

from numbakit.backend import backend_of
from numbakit.cpu import gemm
from numbakit.cpu.memory import aligned_empty
from numbakit.cpu.rnn.packed import PackedEngine
from numbakit.cpu.rnn.pointwise import bind_backward
from numbakit.ops.arguments import as_flag, as_int, as_real
from numbakit.ops.copying import copy_of
from numbakit.rnn import gates
from numbakit.rnn.arguments import as_reals
from numbakit.rnn.blocks import Block, as_tape
from numbakit.rnn.engine import Engine, StageWeights, State
from numbakit.rnn.stepwise import BlasEngine, sum_of_rows


class LSTMOutputs(NamedTuple):
    i: np.ndarray
    cs: np.ndarray
    f: np.ndarray
    o: np.ndarray
    ci: np.ndarray
    co: np.ndarray
    h: np.ndarray


class LSTMCellGradients(NamedTuple):
    cs_prev_grad: np.ndarray
    dicfo: np.ndarray
    wci_grad: np.ndarray
    wcf_grad: np.ndarray
    wco_grad: np.ndarray


class LSTMGradients(NamedTuple):
    x_grad: np.ndarray
    cs_prev_grad: np.ndarray
    h_prev_grad: np.ndarray
    w_grad: np.ndarray
    wci_grad: np.ndarray
    wcf_grad: np.ndarray
    wco_grad: np.ndarray
    b_grad: np.ndarray


_STEPS_TO_PACK = 16  # BLAS repacks the weights at every step, so from here on once is faster
_CACHED_BYTES = 4 << 20
ONE_STEP = object()  # in place of `seq_len_max`, for the cell ops
_SAVED = LSTMOutputs._fields[:6]


class LSTMBlock(Block):
    """An op's checked inputs. `inputs` runs from x to b."""

    def __init__(
        self,
        order: str,
        seq_len_max: Any,
        inputs: tuple[Any, ...],
        use_peephole: Any,
        cell_clip: Any,
        forget_bias: Any = 0.0,
    ) -> None:
        x, cs_prev, h_prev, w, *peepholes, b = inputs
        super().__init__(x, 2 if seq_len_max is ONE_STEP else 3, h_prev, w, "w", 4)
        self.cs_prev, self.steps = self.per_row(cs_prev, "cs_prev"), 1
        if seq_len_max is not ONE_STEP:
            self.steps = as_int(seq_len_max, "seq_len_max")
            if not 0 <= self.steps <= len(self.x):
                raise ValueError(f"seq_len_max = {self.steps} is not in [0, {len(self.x)}]")
        self.use_peephole, limit = (
            as_flag(use_peephole, "use_peephole"),
            as_real(cell_clip, "cell_clip"),
        )
        constants = np.zeros((8, self.hidden), self.dtype)
        constants[:4], constants[7] = self.bias(b, "b", 4), limit if limit > 0 else math.inf
        constants[order.index("f")] += as_real(forget_bias, "forget_bias")
        for n, name in enumerate(("wci", "wcf", "wco")):
            peephole = as_reals(peepholes[n], name, (self.hidden,))
            if self.use_peephole:
                constants[4 + n] = peephole
        self._constants, (self._forward, self._backward) = constants, gates.BLOCK_STAGES[order]
        self._has_work = self.steps * self.batch * self.hidden > 0

    def _weights(self, stage: gates.Stage) -> StageWeights:
        return StageWeights(stage, *self.halves(self.w), self._constants)

    def _engine(self, stage: gates.Stage) -> Engine:
        weights = self._weights(stage)
        is_bound_by_memory = self.batch == 1 and self.w.nbytes > _CACHED_BYTES  # as GEMV is
        if self.steps < _STEPS_TO_PACK or is_bound_by_memory or not self.inputs:
            return BlasEngine([weights])
        weight_ih, weight_hh = (copy_of(backend_of(half), half) for half in self.halves(self.w))
        return PackedEngine([weights._replace(weight_ih=weight_ih, weight_hh=weight_hh)])

    def _run_steps(self, array: np.ndarray) -> np.ndarray:
        """The (steps, B, width) part of an array laid out like `x`."""
        return array[None] if array.ndim == 2 else array[: self.steps]

    def cell_forward(self) -> LSTMOutputs:
        planes = np.empty((8, self.batch, self.hidden), self.dtype)
        if self._has_work:
            planes[6], planes[7] = self.h_prev, self.cs_prev
            self.one_step(self._forward, self.w, self._constants, planes[6], planes)
        return LSTMOutputs(*planes[:7])

    def forward(self) -> LSTMOutputs:
        planes = aligned_empty((7, *self.x.shape[:-1], self.hidden), self.dtype)
        planes[:, self.steps :] = 0
        if self._has_work:
            h, c = (part.astype(self.dtype, "C") for part in (self.h_prev, self.cs_prev))
            x, y = np.require(self.x[: self.steps], None, ["A"]), planes[6, : self.steps]
            self._engine(self._forward).forward(
                x, None, State(h, c[None]), [y], [as_tape(planes[:6])]
            )
        return LSTMOutputs(*planes)

    def _tape(
        self, saved: tuple[Any, ...], cs_grad: Any, h_grad: Any
    ) -> tuple[np.ndarray, np.ndarray]:
        """The planes that `gates.block_backward` reads, and dy."""
        named = zip((*saved, cs_grad, h_grad), (*_SAVED, "cs_grad", "h_grad"), strict=True)
        planes = np.empty((9, self.steps, self.batch, self.hidden), self.dtype)
        for n, (value, name) in zip((0, 1, 2, 3, 4, 5, 7, 8), named, strict=True):
            planes[n] = self._run_steps(self.per_step(value, name))
        planes[6, :1], planes[6, 1:] = self.cs_prev, planes[1, :-1]
        return planes[:8], planes[8]

    def _zero_state(self) -> State:
        shape = self.batch, self.hidden
        return State(np.zeros(shape, self.dtype), np.zeros((4, *shape), self.dtype))

    def _peephole_gradients(self, d_state: State) -> list[np.ndarray]:
        if self.use_peephole:
            return [sum_of_rows(plane) for plane in d_state.memory[1:]]
        return list(np.zeros((3, self.hidden), self.dtype))

    def cell_gradients(
        self, saved: tuple[Any, ...], cs_grad: Any, h_grad: Any
    ) -> LSTMCellGradients:
        (tape, dy), d_state = self._tape(saved, cs_grad, h_grad), self._zero_state()
        d_gates = np.empty((1, self.batch, 4 * self.hidden), self.dtype)
        if self._has_work:
            apply = bind_backward(
                self._weights(self._backward),
                d_state.memory,
                dy,
                as_tape(tape),
                d_state.hidden,
                d_gates,
            )
            apply(0, 0, self.batch)
        return LSTMCellGradients(d_state.memory[0], d_gates[0], *self._peephole_gradients(d_state))

    def gradients(self, saved: tuple[Any, ...], h: Any, cs_grad: Any, h_grad: Any) -> LSTMGradients:
        (tape, dy), d_state = self._tape(saved, cs_grad, h_grad), self._zero_state()
        h, steps, dtype = self.per_step(h, "h"), self.steps, self.dtype
        dx, dw, db = (
            np.zeros(shape, dtype) for shape in (self.x.shape, self.w.shape, 4 * self.hidden)
        )
        if self._has_work:
            engine = self._engine(self._backward)
            ((d_gates,),) = engine.backward(dy, None, d_state, [as_tape(tape)], aligned_empty)
            rows = len(d_gates), self.inputs
            before = np.concatenate(
                [self.h_prev[None], h[: steps - 1]], dtype=dtype, casting="unsafe"
            )
            gemm(d_gates, self.w[: self.inputs].T, 1.0, 0.0, dx[:steps].reshape(rows))
            gemm(self.x[:steps].reshape(rows).T, d_gates, 1.0, 0.0, dw[: self.inputs])
            gemm(before.reshape(-1, self.hidden).T, d_gates, 1.0, 0.0, dw[self.inputs :])
            db = sum_of_rows(d_gates)
        dwci, dwcf, dwco = self._peephole_gradients(d_state)
        return LSTMGradients(dx, d_state.memory[0], d_state.hidden, dw, dwci, dwcf, dwco, db)
