"""Streams in compiled code: their types. One shares its state with the Python object."""

from typing import Any

import numba
import numpy as np
from numba import types
from numba.extending import overload_attribute, overload_method

from numbakit.compiler import objects, values
from numbakit.compiler.frame import numba_type
from numbakit.compiler.lists import new_list
from numbakit.compiler.overloads import overloaded_in
from numbakit.compiler.values import Value, constant
from numbakit.compiler.views import arrays_from
from numbakit.indexmath import RAISE, STRICT
from numbakit.njit import streaming
from numbakit.njit.checks import as_array, as_cast, described, dtype_of, is_given, plain, rank_of
from numbakit.njit.operations import result_of, view
from numbakit.njit.streaming import Program
from numbakit.rnn.inputs import check_reals, check_row_dtype
from numbakit.rnn.streams import Stream


@objects.register
class StreamType(objects.Framed):
    noun, record = "stream", Program

    def __init__(self, dtype: np.dtype, ranks: list[int], is_tuple: bool, more_axes: int) -> None:
        """`ranks` are those of the state's arrays. The output has `more_axes` than the input."""
        self.element, self.more_axes = numba.from_dtype(dtype), more_axes
        parts = [types.Array(self.element, rank, "C", readonly=True) for rank in ranks]
        self.state = types.Tuple(parts) if is_tuple else parts[0]
        super().__init__(f"Stream({dtype}, state={self.state}, more_axes={more_axes})")


def type_of(stream: Stream) -> StreamType:
    options = stream._stack.options
    if not hasattr(stream._stack.directions[0].engine, "step_jobs"):
        raise TypeError(
            'compiled code takes only the stream of a layer on the CPU with engine="auto", '
            f"not that of {stream._layer!r}"
        )
    inputs, outputs = options.inputs.shapes, options.outputs.shapes
    if len(inputs) != 1 or len(outputs) != 1:
        raise TypeError(
            "compiled code takes only a stream with one input and one output, not with "
            f"{len(inputs)} and {len(outputs)}: join them with np.stack or np.concatenate"
        )
    ranks = [1 + bool(options.state_names) + len(shape) for shape in options.state.shapes]
    more_axes = len(outputs[0]) - len(inputs[0])
    return StreamType(options.dtype, ranks, not options.state.is_one, more_axes)


_step, _reset, _call = Stream.step, Stream.reset, Stream.__call__
_read, _write = Stream._get_state, Stream._set_state
for _method in (_step, _reset, _call, _read, _write):
    overloaded_in("stepping")(_method)


@overload_attribute(StreamType, "batch_size")
def _batch_size(stream: Any) -> Any:
    def read(stream: Any) -> Any:
        return stream._frame.batch

    return read


@overload_attribute(StreamType, "state")
def _state(stream: Any) -> Any:
    def read(stream: Any) -> Any:
        return _read(stream)

    return read


@objects.setter(StreamType, "state")
def _assign_state(stream: Any, state: Any) -> None:
    _write(stream, state)


@overload_method(StreamType, "step")
def _step_method(stream: Any, x_t: Any, out: Any = None) -> Any:
    def method(stream: Any, x_t: Any, out: Any = None) -> Any:
        return _step(stream, x_t, out=out)

    return method


@overload_method(StreamType, "__call__")
def _call_method(stream: Any, x: Any, lengths: Any = None, out: Any = None) -> Any:
    def method(stream: Any, x: Any, lengths: Any = None, out: Any = None) -> Any:
        return _call(stream, x, lengths=lengths, out=out)

    return method


@overload_method(StreamType, "reset")
def _reset_method(stream: Any, rows: Any = None, state: Any = None) -> Any:
    def method(stream: Any, rows: Any = None, state: Any = None) -> Any:
        return _reset(stream, rows, state)

    return method


def _program_of(stream: Value) -> Value:
    return plain(stream).member(0, "", numba_type(Program))


def _reals(stream: Value, value: Value) -> Value:
    array = as_array(value)
    check_reals(dtype_of(array), value.name)
    return as_cast(array, stream.kind.element)


def _outputs(run: Any, stream: Value, x: Value, out: Value, *more: Value) -> Value:
    args, kind = (_program_of(stream), view(x), *more), stream.kind
    return result_of(run, args, out, kind.element, rank_of(x) + kind.more_axes)


def step(stream: Value, x_t: Value, out: Value) -> Value:
    return _outputs(streaming.step, stream, _reals(stream, x_t), out)


def __call__(stream: Value, x: Value, lengths: Value, out: Value) -> Value:
    x = _reals(stream, x)
    if is_given(lengths):
        if (dtype := dtype_of(as_array(lengths))).kind not in "iu":
            raise TypeError(f"lengths must be integers, not {dtype}")
        lengths = view(as_cast(lengths, types.int64))
    return _outputs(streaming.advance, stream, x, out, lengths)


def _get_state(stream: Value) -> Value:
    kind = stream.kind.state
    if kind == types.Tuple(()):
        return constant(())
    read = streaming.state_parts if isinstance(kind, types.BaseTuple) else streaming.only_part
    return values.call(read, _program_of(stream)).through(arrays_from, constant(kind))


def _parts(stream: Value, state: Value) -> Value | None:
    """A list of the state's arrays, or None for zeros."""
    wanted, state = stream.kind.state, plain(state)
    if not is_given(state) or state.kind == wanted == types.Tuple(()):
        return None
    parts = [state]
    if isinstance(wanted, types.BaseTuple):
        if not isinstance(state.kind, types.BaseTuple) or len(state.kind) != len(wanted):
            given = described(state.kind)
            raise TypeError(f"state must be a tuple of {len(wanted)} arrays, not {given}")
        parts = [state.member(n, f"state[{n}]", kind) for n, kind in enumerate(state.kind)]
    first, *others = (view(_reals(stream, part)) for part in parts)
    return first.through(new_list, *others)


def _set_state(stream: Value, state: Value) -> Value:
    if parts := _parts(stream, state):
        return values.call(streaming.set_state, _program_of(stream), parts)
    return reset(stream, constant(None), state)


def _rows(program: Value, rows: Value) -> Value:
    """A list of checked numbers."""
    if not is_given(rows):
        return values.call(streaming.all_rows, program)
    rows = as_array(rows)
    if (dtype := dtype_of(rows)).kind == "b":
        return values.call(streaming.masked_rows, program, view(rows))
    check_row_dtype(dtype)
    # An unsigned number must not come to count from the end.
    mode = constant(RAISE if dtype.kind == "i" else STRICT)
    return values.call(streaming.numbered_rows, program, view(as_cast(rows, types.int64)), mode)


def reset(stream: Value, rows: Value, state: Value) -> Value:
    program = _program_of(stream)
    if parts := _parts(stream, state):
        return values.call(streaming.set_rows, program, _rows(program, rows), parts)
    return values.call(streaming.reset_rows, program, _rows(program, rows))
