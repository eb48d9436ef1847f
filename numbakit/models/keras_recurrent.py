"""Keras's recurrent layers: a loop over a whole sequence, or one step from a state."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from numbakit.cells import equations
from numbakit.cells.loops import scan
from numbakit.cells.spellings.moves import part
from numbakit.formats.keras_cells import GATES, from_cudnn
from numbakit.models.keras_layers import activation_of
from numbakit.models.keras_running import Call, Masked, Time, runs

_MERGES: dict[str | None, Callable[[Any, Any], list[Any]]] = {
    "concat": lambda a, b: [np.concatenate([a, b], -1)],
    "sum": lambda a, b: [a + b],
    "ave": lambda a, b: [(a + b) / 2],
    "mul": lambda a, b: [a * b],
    None: lambda a, b: [a, b],
}


class _Cell(NamedTuple):
    """A step, without the product of its input, which is done for all steps at once."""

    kind: str
    input_bias: Any  # added here, which spares a pass over all the steps
    kernel: Any
    bias: Any  # that a GRU's reset gate scales
    squash: Any
    gate: Any
    resets_after: bool

    def after(self, from_input: Any, h: Any, c: Any = None) -> list[Any]:
        from_input = from_input + self.input_bias
        if self.kind == "RNN":
            return [self.squash(from_input + h @ self.kernel)]
        if self.kind == "LSTM":
            gates = tuple(np.split(from_input + h @ self.kernel, 4, -1))
            values = equations.lstm_values(gates, c, squash=self.squash, gate=self.gate)
            return [values.h, values.cs]
        z, r, new = np.split(from_input, 3, -1)
        gated = 2 * h.shape[-1]
        from_h = h @ self.kernel + self.bias if self.resets_after else h @ self.kernel[:, :gated]
        z = self.gate(z + from_h[:, : gated // 2])
        r = self.gate(r + from_h[:, gated // 2 : gated])
        reset = r * from_h[:, gated:] if self.resets_after else (r * h) @ self.kernel[:, gated:]
        return [equations.gru_update(self.squash(new + reset), z, h)]


def _weights(
    call: Call, kind: str, inputs: int, units: int, use_bias: bool, resets_after: bool
) -> tuple[Any, ...]:
    """The kernel and the bias of the input, then those of the state."""
    columns = (gates := len(GATES[kind])) * units
    kernel, recurrent = call.weight(inputs, columns), call.weight(units, columns)
    if not use_bias:
        return kernel, 0, recurrent, 0
    if call.weights and call.weights[0].shape == (2 * columns,):  # cuDNN's layout
        kernel, recurrent = from_cudnn(kernel, gates).T, from_cudnn(recurrent, gates).T
        first, second = call.weight(2 * columns).reshape(2, columns)
    else:
        first, second = call.weight(2, columns) if resets_after else (call.weight(columns), 0)
    return kernel, first if resets_after else first + second, recurrent, second


def _turn(cell: _Cell, count: int, zeroes: bool, carry: list[Any], xs: list[Any]) -> Any:
    """A masked step repeats the last output. That is `h`, unless it is carried after the state."""
    after = cell.after(xs[0], *carry[:count])
    if len(xs) == 1:
        return after, after[:1]
    kept = [np.where(xs[1], new, old) for new, old in zip([*after, after[0]], carry, strict=False)]
    return kept, [np.where(xs[1], after[0], 0) if zeroes else [*kept, kept[0]][count]]


def _step(
    call: Call, turn: Any, names: str, start: list[Any], xs: list[Any], is_given: bool
) -> Any:
    """Zeros must be the state at the start, so a flag says when a given one has been used."""
    zeros = np.zeros(start[0].shape)
    carry = [call.recall(name, zeros) for name in names]
    if is_given:
        has_begun = call.recall("begun", zeros[:, :1])
        carry = [np.where(has_begun, *pair) for pair in zip(carry, start, strict=True)]
        call.keep("begun", np.ones((1, 1)))
    carry, (y,) = turn(carry, [x[0] for x in xs])
    for name, value in zip(names, carry, strict=True):
        call.keep(name, value)
    return carry, [y[None]]


def _recurrent(
    kind: str,
    call: Call,
    x: Any,
    *given: Any,
    units: int,
    use_bias: bool,
    activation: Any,
    recurrent_activation: Any = "linear",
    reset_after: bool = False,
    return_sequences: bool,
    return_state: bool = False,
    go_backwards: bool,
    stateful: bool = False,
    time_major: bool = False,
    zero_output_for_mask: bool = False,
) -> list[Masked]:
    reset_after = reset_after and kind == "GRU"
    names, time_axis = "hc" if kind == "LSTM" else "h", int(not time_major)
    if x.ndim != 3 or len(given) not in (0, len(names)):
        raise ValueError(f"it is called with the shape {x.shape} and {len(given)} initial states")
    if call.time is Time.SO_FAR or (call.is_stepping and go_backwards):
        call.refuse_to_step()
    call.along(x, [0] * time_major)
    kernel, bias, *own = _weights(call, kind, x.shape[2], units, use_bias, reset_after)
    squash, gate = (activation_of(call, each) for each in (activation, recurrent_activation))
    cell = _Cell(kind, bias, own[0], own[1], squash, gate, reset_after)
    xs = [x @ kernel]
    # Keras 3 finds an input's mask only for a call that has no other tensor.
    if call.mask is not None and (call.is_masked_by_hand or not given or call.run.release < (3,)):
        xs.append(call.lined_up(x, call.mask.reshape(*call.mask.shape[:2], 1))[1])
    xs = [np.moveaxis(each, time_axis, 0) for each in xs]
    zeros = np.zeros_like(xs[0][0, :, :units])
    start = [np.add(*call.lined_up(zeros, each)) for each in given] or [zeros] * len(names)
    turn = functools.partial(_turn, cell, len(names), zero_output_for_mask)
    if given and len(xs) > 1:
        start.append(zeros)
    if call.is_stepping:
        carry, (ys,) = _step(call, turn, f"{names}y"[: len(start)], start, xs, bool(given))
    else:
        carry, (ys,) = scan(turn, start, xs, len(xs[0]), go_backwards)
    ys = ys[::-1] if go_backwards else ys
    time = Time.SO_FAR if call.is_stepping else call.time
    state = [Masked(each, None, time) for each in carry[: len(names)]]
    last = Masked(ys[-1], None, time)
    whole = Masked(np.moveaxis(ys, 0, time_axis), call.run.passed_on(call.mask))
    return [whole if return_sequences else last, *state * return_state]


runs("LSTM CuDNNLSTM")(functools.partial(_recurrent, "LSTM"))
runs("GRU CuDNNGRU")(functools.partial(_recurrent, "GRU"))
runs("SimpleRNN")(functools.partial(_recurrent, "RNN"))


@runs("Bidirectional")
def _merged(call: Call, a: Any, b: Any, *, merge_mode: Any = None, time_axis: Any = None) -> Any:
    """Its two layers have run, and the second has given its steps last to first."""
    if merge_mode not in _MERGES:
        raise ValueError(f"merge_mode = {merge_mode!r} is not one of Keras's")
    b = b if time_axis is None else part(b, time_axis, slice(None, None, -1))
    return [Masked(y, call.mask) for y in _MERGES[merge_mode](a, b)]
