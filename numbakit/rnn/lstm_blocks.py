"""What TensorFlow's six LSTM ops compute, in either order of the gates."""

import functools
from typing import Any, NamedTuple

import numpy as np

from numbakit.backends.choice import backend_of
from numbakit.backends.engine import Run
from numbakit.backends.pieces import multiply_in_pieces
from numbakit.cells.equations import lstm_values
from numbakit.cells.recurrence import NEXT_STATE, STATE, Recurrence, offsets_of, reads, writes
from numbakit.cells.standins import Trace, Value
from numbakit.cells.tracing import weight
from numbakit.core.host import Array
from numbakit.core.scalars import as_flag, as_int, as_real
from numbakit.rnn.blas_engine import sum_of_rows
from numbakit.rnn.blocks import Block, pulled_back, sequences_of, unknown_like, written_after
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
    """Those of the product, of `c` and of any peepholes, which follow the known outputs."""
    product, known, peepholes = unknown_like(c, 4), others[: len(_KNOWN)], others[len(_KNOWN) :]
    own = _cell(settings, product, 0, c, *peepholes)
    seeds = (own.h, d_h), (own.cs, d_cs)
    return pulled_back(seeds, [product, c, *peepholes], zip(own, known, strict=False))


@functools.lru_cache(maxsize=64)
def _over_time(
    settings: _Settings,
    shape: tuple[int, int],
    widths: tuple[int, ...],
    dtype: np.dtype,
    is_gradient: bool,
) -> Recurrence:
    """For the matrix of this shape, and sequences of these widths. The state is `h` and `cs`."""
    trace, hidden = Trace(dtype), shape[1] // 4
    w, given = Value(trace, weight("w", shape)), sequences_of(trace, widths)
    h, c = (Value(trace, node) for node in reads(STATE, [hidden, hidden]))
    if is_gradient:
        d_h, d_cs, *others = given
        d_gates, dc, *terms = _cell_gradients(settings, h + d_h, c + d_cs, *others)
        state, results = (d_gates @ w[-hidden:].T, dc), [d_gates, *terms]
    else:
        x, bias, *peepholes = given
        product = h @ w[-hidden:]
        if shape[0] > hidden:  # a product of its own can leave the loop over time
            product = x @ w[:-hidden] + product
        results = _cell(settings, product, bias, c, *peepholes)
        state = results.h, results.cs
    return writes(NEXT_STATE, [part.node for part in state]) + written_after(len(given), results)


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
        *offsets, width = offsets_of([hidden, hidden])
        items = self.zeros(batch, width)
        parts = [items[:, offset : offset + hidden] for offset in offsets]
        if state:
            parts[0][...], parts[1][...] = state
        is_bound_by_memory = batch == 1 and self.w.nbytes > _CACHED_BYTES  # as GEMV is
        weights = Derived(self.backend, dtype, {weight("w", self.w.shape): self.w})
        engine = engine_for(
            self.backend, weights, steps >= _STEPS_TO_PACK and not is_bound_by_memory
        )
        recurrence = _over_time(self._settings, self.w.shape, widths, dtype, not state)
        engine.run(recurrence, Run([*given, *results], items, steps, backwards=not state))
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
