"""What TensorFlow's six LSTM ops compute, in either order of the gates."""

import functools
from typing import Any, NamedTuple

import numpy as np

from numbakit.backends.choice import backend_of
from numbakit.backends.engine import Run
from numbakit.backends.pieces import multiply_in_pieces
from numbakit.cells.equations import lstm_values
from numbakit.cells.passes import inference_of
from numbakit.cells.recurrence import columns_of
from numbakit.core.host import Array
from numbakit.core.scalars import as_flag, as_int, as_real
from numbakit.rnn.blas_engine import sum_of_rows
from numbakit.rnn.blocks import Block, traced
from numbakit.rnn.derived import Derived
from numbakit.rnn.direction import engine_for, with_contiguous_rows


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
_KNOWN = LSTMOutputs._fields[:6]  # what a gradient op reads of the forward op's outputs


class _Settings(NamedTuple):
    order: str  # of the gates
    forget_bias: float
    limit: float | None


def _cell(settings: _Settings, product: Any, bias: Any, c: Any, *peepholes: Any) -> Any:
    gates = dict(zip(settings.order, np.split(product + bias, 4, axis=-1), strict=True))
    if settings.forget_bias:
        gates["f"] = gates["f"] + settings.forget_bias
    return lstm_values(tuple(map(gates.get, "ifco")), c, peepholes or None, settings.limit)


def _cell_gradients(settings: _Settings, d_h: Any, d_cs: Any, c: Any, *others: Any) -> list[Any]:
    """Those of the product, of `c` and of any peepholes, from the forward op's outputs."""
    i, cs, f, o, ci, co, *peepholes = others
    d = {"o": d_h * co * (o * (1 - o))}
    d_cs = d_cs + d_h * o * (1 - co * co)
    if peepholes:
        d_cs = d_cs + d["o"] * peepholes[2]
    if settings.limit is not None:
        d_cs = np.where(abs(f * c + i * ci) > settings.limit, 0, d_cs)
    d |= {
        "i": d_cs * ci * (i * (1 - i)),
        "f": d_cs * c * (f * (1 - f)),
        "c": d_cs * i * (1 - ci * ci),
    }
    d_gates, dc = np.hstack([d[gate] for gate in settings.order]), d_cs * f
    if not peepholes:
        return [d_gates, dc]
    dc = dc + d["i"] * peepholes[0] + d["f"] * peepholes[1]
    return [d_gates, dc, d["i"] * c, d["f"] * c, d["o"] * cs]


def _forward_step(settings: _Settings, inputs: Any, state: Any, w: Any) -> Any:
    (x, bias, *peepholes), (h, c) = inputs, state
    results = _cell(settings, np.hstack([x, h]) @ w, bias, c, *peepholes)
    return results, (results.h, results.cs)


def _backward_step(settings: _Settings, inputs: Any, state: Any, w: Any) -> Any:
    (d_h, d_cs, *others), (dh, dc) = inputs, state
    d_gates, dc, *terms = _cell_gradients(settings, dh + d_h, dc + d_cs, *others)
    return [d_gates, *terms], (d_gates @ w[-dh.shape[1] :].T, dc)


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
        use_peephole = as_flag(given.use_peephole, "use_peephole")
        limit, self._bias = as_real(given.cell_clip, "cell_clip"), self.vector(given.b, "b", 4)
        forget_bias = as_real(getattr(given, "forget_bias", 0.0), "forget_bias")
        self._settings = _Settings(order, forget_bias, limit if limit > 0 else None)
        peepholes = [self.vector(getattr(given, name), name) for name in ("wci", "wcf", "wco")]
        self._peepholes = peepholes if use_peephole else []
        self._has_work = self.steps * self.batch * self.hidden > 0

    def _named(self, *names: str) -> list[Array]:
        return [self.per_step(getattr(self._given, name), name) for name in names]

    def _peephole_gradients(self, terms: list[Array]) -> list[Array]:
        sums = [sum_of_rows(self.backend, each.reshape(-1, self.hidden)) for each in terms]
        return sums or list(self.zeros(3, self.hidden))

    def cell_forward(self) -> LSTMOutputs:
        if not self._has_work:
            return self.results(LSTMOutputs, *self.zeros(7, *self.h_prev.shape))
        product = self.product(self.after_x(self.h_prev), self.w)
        given = product, self._bias, self.cs_prev, *self._peepholes
        return self.results(LSTMOutputs, *self.pointwise(_cell, self._settings, *given))

    def cell_gradients(self) -> LSTMCellGradients:
        *known, d_cs, d_h = self._named(*_KNOWN, "cs_grad", "h_grad")
        given, terms = (d_h, d_cs, self.cs_prev, *known, *self._peepholes), []
        d_gates, dc = self.zeros(self.batch, 4 * self.hidden), self.zeros(*self.h_prev.shape)
        if self._has_work:
            d_gates, dc, *terms = self.pointwise(_cell_gradients, self._settings, *given)
        return self.results(LSTMCellGradients, dc, d_gates, *self._peephole_gradients(terms))

    def _run(self, given: list[Array], results: list[Array], state: Any) -> list[Array]:
        """Forwards from a state, or else backwards. Returns the last state, or its gradient."""
        steps, batch, hidden, dtype = self.steps, self.batch, self.hidden, self.dtype
        given = [with_contiguous_rows(a[:steps] if a.ndim == 3 else a, dtype) for a in given]
        widths = tuple(array.shape[-1] for array in given)
        given = [np.broadcast_to(array, (steps, batch, array.shape[-1])) for array in given]
        function = _forward_step if state else _backward_step
        step = traced(function, self._settings, widths, dtype, (hidden, hidden), self.w.shape)
        items = self.zeros(batch, step.state_width)
        parts = [items[:, columns_of(part)] for part in step.state]
        if state:
            parts[0][...], parts[1][...] = state
        is_bound_by_memory = batch == 1 and self.w.nbytes > _CACHED_BYTES  # as GEMV is
        weights = Derived(self.backend, dtype, {step.weights[0]: self.w})
        engine = engine_for(
            self.backend, weights, steps >= _STEPS_TO_PACK and not is_bound_by_memory
        )
        engine.run(inference_of(step), Run([*given, *results], items, steps, backwards=not state))
        return parts

    def forward(self) -> LSTMOutputs:
        planes = self.backend.aligned_empty((7, *self.x.shape[:-1], self.hidden), self.dtype)
        planes[:, self.steps :] = 0
        if self._has_work:
            given = [self.x, self._bias, *self._peepholes]
            self._run(given, list(planes[:, : self.steps]), (self.h_prev, self.cs_prev))
        return self.results(LSTMOutputs, *planes)

    def _before(self, first: Array, outputs: Array) -> Array:
        """For each step, the output of the one before."""
        shifted = self.backend.aligned_empty((self.steps, *first.shape), self.dtype)
        shifted[0], shifted[1:] = first, outputs[: self.steps - 1]
        return shifted

    def gradients(self) -> LSTMGradients:
        *known, d_cs, d_h, h = self._named(*_KNOWN, "cs_grad", "h_grad", "h")
        steps, backend, terms = self.steps, self.backend, []
        dx, dw = self.zeros(*self.x.shape), self.zeros(*self.w.shape)
        db, (dh, dc) = self.zeros(4 * self.hidden), self.zeros(2, *self.h_prev.shape)
        if self._has_work:
            widths = 4 * self.hidden, *[self.hidden] * len(self._peepholes)
            results = [backend.aligned_empty((steps, self.batch, n), self.dtype) for n in widths]
            given = [d_h, d_cs, self._before(self.cs_prev, known[1]), *known, *self._peepholes]
            dh[...], dc[...] = self._run(given, results, None)
            d_gates, terms = results[0].reshape(-1, widths[0]), results[1:]
            rows, before = (len(d_gates), self.inputs), self._before(self.h_prev, h)
            multiply = functools.partial(multiply_in_pieces, backend)
            multiply(d_gates, self.w[: self.inputs].T, dx[:steps].reshape(rows))
            multiply(self.x[:steps].reshape(rows).T, d_gates, dw[: self.inputs])
            multiply(before.reshape(-1, self.hidden).T, d_gates, dw[self.inputs :])
            db = sum_of_rows(backend, d_gates)
        return self.results(LSTMGradients, dx, dc, dh, dw, *self._peephole_gradients(terms), db)
