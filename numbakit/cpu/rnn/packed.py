"""The packed engine: weights laid out once, and each pass over time a single compiled call."""

import numpy as np

from numbakit.cpu import threads
from numbakit.cpu.memory import Allocate, aligned_empty, padded_row
from numbakit.cpu.rnn import linear_grad, recurrence
from numbakit.cpu.rnn.packing import pack, pack_gates
from numbakit.cpu.rnn.pointwise import Layout, natural_layout, saved_width
from numbakit.cpu.rnn.product import panel_width, product_work
from numbakit.cpu.rnn.recurrence import PackedWeights, Workspace
from numbakit.cpu.rnn.teams import form_teams
from numbakit.indexmath import ceil_div
from numbakit.rnn.engine import Weights
from numbakit.rnn.gates import Cell

_CHUNK_ROWS = (
    64  # rows of x per input product: enough to repay reading the weights, few enough for L2
)
_GATE_NS = 0.5


class PackedEngine:
    """An `Engine`. Weights are packed when first needed; threads that race pack the same values."""

    def __init__(self, cell: Cell, weights: Weights) -> None:
        self.cell, self.weights = cell, weights
        self._for_forward: PackedWeights | None = None
        self._for_backward: tuple[np.ndarray, np.ndarray] | None = None

    def _forward_weights(self) -> PackedWeights:
        if self._for_forward is None:
            matrices = (weight.reshape(len(weight), -1) for weight in self.weights)
            self._for_forward = PackedWeights(*(pack_gates(m, self.cell.gates) for m in matrices))
        return self._for_forward

    def _backward_weights(self) -> tuple[np.ndarray, np.ndarray]:
        if self._for_backward is None:
            self._for_backward = pack(self.weights.weight_ih), pack(self.weights.weight_hh)
        return self._for_backward

    def _step_work(self, batch: int) -> float:
        """Roughly the nanoseconds of a step without its input product, in either direction."""
        weight = self.weights.weight_hh
        return product_work(batch, weight.size, weight.dtype) + batch * len(weight) * _GATE_NS

    def forward(
        self, x: np.ndarray, state: np.ndarray, y: np.ndarray, saved: np.ndarray | None
    ) -> None:
        cell, dtype, (steps, batch, inputs), hidden = self.cell, y.dtype, x.shape, y.shape[2]
        input_work = product_work(steps * batch, self.weights.weight_ih.size, dtype)
        work = self._step_work(batch) + input_work / steps
        teams = form_teams(steps, batch, self.weights.weight_hh, work)
        shares, width = teams.members * teams.shares_each, panel_width(dtype)

        team_rows = ceil_div(batch, teams.teams)
        rows = ceil_div(team_rows, ceil_div(team_rows, _CHUNK_ROWS))
        chunk = min(_CHUNK_ROWS // rows, steps)
        input_row = padded_row(inputs, dtype)
        gates_row = padded_row(ceil_div(hidden, width * shares) * width * cell.gates, dtype)
        share_size = rows * (chunk * (input_row + gates_row) + gates_row)
        job = recurrence.Forward(
            Layout(batch, hidden, gates_row, width, cell.gates, saved_width(cell, dtype, hidden)),
            teams,
            self._forward_weights(),
            Workspace(
                aligned_empty((teams.teams * shares, share_size), dtype),
                share_size,
                rows,
                chunk,
                input_row,
            ),
            steps,
            inputs,
            x,
            x.strides[0] // dtype.itemsize,
            x.strides[1] // dtype.itemsize,
            state[0].copy(),
            state,
            y,
            0 if saved is None else saved,
        )
        threads.run(recurrence.forward_kernel(dtype, cell), job, teams.workers, teams.workers)

    def backward(
        self, saved: np.ndarray, dy: np.ndarray, d_state: np.ndarray, allocate: Allocate
    ) -> tuple[np.ndarray, np.ndarray]:
        cell, dtype, (steps, batch, hidden) = self.cell, dy.dtype, dy.shape
        teams = form_teams(steps, batch, self.weights.weight_hh, self._step_work(batch))
        columns = cell.gates * hidden
        gates_row = padded_row(columns, dtype)
        shape = 1 if cell.sums_products else 2, steps * batch, gates_row
        d_gates = allocate(shape, dtype)[..., :columns]
        at = natural_layout(cell, dtype, batch, hidden, gates_row)
        weight = self._backward_weights()[1]
        job = recurrence.Backward(
            at, teams, steps, weight, saved, dy, d_state, d_gates[0], d_gates[-1]
        )
        threads.run(recurrence.backward_kernel(dtype, cell), job, teams.workers, teams.workers)
        return d_gates[0], d_gates[-1]

    def input_gradient(self, d_gates: np.ndarray) -> np.ndarray:
        inputs = self.weights.weight_ih.shape[1]
        return linear_grad.input_gradient(d_gates, self._backward_weights()[0], inputs)

    weight_gradient = staticmethod(linear_grad.weight_gradient)
