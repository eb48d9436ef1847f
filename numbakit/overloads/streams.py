"""Streams in compiled code. One shares its state with the Python object."""

import math
from typing import Any, NamedTuple, NoReturn

import numba
import numpy as np
from numba import types
from numba.core.imputils import lower_constant
from numba.extending import overload_attribute, overload_method

from numbakit.cpu.jit import frame_type
from numbakit.cpu.llvm import frame as frames
from numbakit.cpu.llvm import objects
from numbakit.cpu.llvm.pointer import Ints, pointer_to
from numbakit.cpu.llvm.views import Out, Scratch, View
from numbakit.cpu.rnn.recurrence import forward_kernel
from numbakit.errors import BadValueError
from numbakit.indexmath import NO_ROW, RAISE, STRICT, resolve_index
from numbakit.overloads.arguments import as_array, as_cast, dtype_of, is_given, plain, rank_of
from numbakit.overloads.arrays import as_result, copy_bytes, zero_bytes
from numbakit.overloads.copies import copy_of, copy_plainly
from numbakit.overloads.keys import BadPositionError
from numbakit.overloads.procedures import procedure
from numbakit.overloads.values import Value, call, constant, new_array
from numbakit.rnn.states import States
from numbakit.rnn.streams import Stream

__all__ = ["reset", "step"]


class _Program(NamedTuple):
    kernel: int
    jobs: Ints  # one for each layer, then again for the other turn
    turn: Ints
    layers: int
    batch: int
    itemsize: int
    x: int  # (B, I)
    inputs: int
    hidden: int  # (L, B, P)
    outputs: int
    memory: int  # (L, planes, B, H)
    planes: int
    units: int


@objects.register
class StreamType(objects.Framed):
    def __init__(self, dtype: np.dtype) -> None:
        self.element = numba.from_dtype(dtype)
        super().__init__(f"numbakit.Stream({dtype})", frame_type(_Program))


def framed(engines: list[Any], x: np.ndarray, states: States) -> tuple[Any, ...]:
    """The address of a stream's `_Program`, and what must live as long as that is used."""
    (layers, planes, batch, units), hidden = states.memory.shape, states.hidden
    steps = enumerate(zip(engines, [x, *hidden], strict=False)) if batch else ()
    jobs = [engine.step_jobs(inputs, states[n], 1) for n, (engine, inputs) in steps]
    words = [frames.flattened(turns[turn]) for turn in (0, 1) for turns in jobs]
    program = _Program(
        forward_kernel(x.dtype).address,
        np.array([each.ctypes.data for each in words], np.int64), np.zeros(1, np.int64),
        layers, batch, x.itemsize,
        x.ctypes.data, x.shape[1], hidden.ctypes.data, hidden.shape[2],
        states.memory.ctypes.data, planes, units,
    )  # fmt: skip
    frame = frames.flattened(program)
    return frame.ctypes.data, frame, program, words, jobs, x, states


@lower_constant(StreamType)
def _refuse_global(*_: Any) -> NoReturn:
    raise TypeError("a stream must be an argument of a compiled function, not a global")


_python_step, _python_reset = Stream.step, Stream.reset


@overload_attribute(StreamType, "batch_size")
def _batch_size(stream: Any) -> Any:
    def read(stream: Any) -> Any:
        return stream._frame.batch

    return read


@overload_method(StreamType, "step")
def _step_method(stream: Any, x_t: Any) -> Any:
    def method(stream: Any, x_t: Any) -> Any:
        return _python_step(stream, x_t)

    return method


@overload_method(StreamType, "reset")
def _reset_method(stream: Any, rows: Any = None) -> Any:
    def method(stream: Any, rows: Any = None) -> Any:
        return _python_reset(stream, rows)

    return method


def _program_of(stream: Value) -> Value:
    return plain(stream).member(0, "", stream.kind.frame)


def step(stream: Value, x_t: Value) -> Value:
    x, element = as_array(x_t), stream.kind.element
    if dtype_of(x).kind not in "fiub":
        raise TypeError(f"x_t must hold real numbers, not {dtype_of(x)}")
    return call(_step, _program_of(stream), as_cast(x, element), new_array(element, rank_of(x)))


@procedure
def _step(program: _Program, x_t: View, out: Out) -> None:
    batch, size, shape = program.batch, program.itemsize, list(x_t.shape)
    is_one_row = len(shape) == 1 and batch == 1
    if not (is_one_row or (len(shape) == 2 and shape[0] == batch)) or shape[-1] != program.inputs:
        expected = tuple([batch, program.inputs])  # noqa: C409
        if batch == 1:
            message = "x_t must have shape {} or ({},), not {}"
            raise BadValueError(message, expected, program.inputs, tuple(shape))
        raise BadValueError("x_t must have shape {}, not {}", expected, tuple(shape))
    shape[-1] = program.outputs
    y = as_result(shape, out)
    strides = [size] if is_one_row else [program.inputs * size, size]
    copy_plainly(View(program.x, x_t.shape, strides, size), x_t)
    turn = program.turn[0] = 0 if program.turn[0] else program.layers
    for layer in range(program.layers if batch else 0):
        frames.call(program.kernel, program.jobs[turn + layer], 0, 1)
    layer_bytes = batch * program.outputs * size
    copy_bytes(y.data, program.hidden + (program.layers - 1) * layer_bytes, layer_bytes)


def reset(stream: Value, rows: Value) -> Value:
    if not is_given(rows):
        return call(_reset_all, _program_of(stream))
    rows = as_array(rows)
    if (dtype := dtype_of(rows)).kind == "b":
        return call(_reset_masked, _program_of(stream), rows)
    if dtype.kind not in "iu":
        raise TypeError(f"rows must be integers or a mask, not {dtype}")
    # An unsigned number must not come to count from the end.
    return call(
        _reset_rows, _program_of(stream), as_cast(rows, types.int64), constant(dtype.kind == "i")
    )


@procedure
def _reset_row(program: _Program, row: int) -> None:
    hidden, memory = program.outputs * program.itemsize, program.units * program.itemsize
    for layer in range(program.layers):
        zero_bytes(program.hidden + (layer * program.batch + row) * hidden, hidden)
    for plane in range(program.layers * program.planes):
        zero_bytes(program.memory + (plane * program.batch + row) * memory, memory)


@procedure
def _reset_all(program: _Program) -> None:
    for row in range(program.batch):
        _reset_row(program, row)


@procedure
def _reset_masked(program: _Program, mask: View) -> None:
    if len(mask.shape) != 1 or mask.shape[0] != program.batch:
        raise BadValueError("rows must have shape ({},), not {}", program.batch, tuple(mask.shape))
    for row in range(program.batch):
        if pointer_to(types.uint8, mask.data)[row * mask.strides[0]]:
            _reset_row(program, row)


@procedure
def _reset_rows(scratch: Scratch, program: _Program, given: View, is_signed: bool) -> None:
    rows, batch = pointer_to(types.int64, copy_of(scratch, given).data), program.batch
    count = math.prod(given.shape)
    for n in range(count):
        row = resolve_index(rows[n], batch, RAISE if is_signed else STRICT)
        if row == NO_ROW:
            raise BadPositionError(
                "rows holds {}, which is not in [{}, {})", rows[n], -batch, batch
            )
        rows[n] = row
    for n in range(count):
        _reset_row(program, rows[n])
