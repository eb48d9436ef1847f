"""Streams in compiled code. One shares its state with the Python object."""

from typing import Any, NamedTuple

import numba
import numpy as np
from numba import types
from numba.extending import overload_attribute, overload_method

from numbakit.backends.cpu.rnn.recurrence import forward_kernel
from numbakit.backends.cpu.threads import KernelRoutine
from numbakit.compiler import objects, values
from numbakit.compiler.frame import ANY_FRAME, numba_type
from numbakit.compiler.pointer import (
    Bytes,
    Ints,
    address_of,
    copy_items,
    found_at,
    pointer_to,
    zero_items,
)
from numbakit.compiler.unboxing import kept
from numbakit.compiler.values import Value, constant
from numbakit.compiler.views import View, arrays_from
from numbakit.core.host import Array, is_c_contiguous
from numbakit.core.marks import procedure
from numbakit.indexmath import NO_ROW, RAISE, STRICT, resolve_index
from numbakit.njit.arrays import integers_in, viewed
from numbakit.njit.checks import as_array, as_cast, dtype_of, is_given, plain, rank_of
from numbakit.njit.operations import view
from numbakit.plans.axes import c_strides
from numbakit.plans.parts import resized
from numbakit.rnn.inputs import check_mask, check_reals, check_row_dtype, check_step, refuse_row
from numbakit.rnn.streams import Stream


class _Program(NamedTuple):
    kernel: KernelRoutine
    jobs: Ints  # one for each layer, then again for the other turn
    turn: Ints
    layers: int
    batch: int
    itemsize: int
    x: Bytes  # (B, I)
    inputs: int
    hidden: Bytes  # (L, B, P)
    outputs: int
    memory: Bytes  # (L, planes, B, H)
    planes: int
    units: int


@objects.register
class StreamType(objects.Framed):
    noun, record = "stream", _Program

    def __init__(self, dtype: np.dtype) -> None:
        self.element = numba.from_dtype(dtype)
        super().__init__(f"Stream({dtype})")


def type_of(stream: Stream) -> StreamType:
    if not hasattr(stream._stack.directions[0].engine, "step_jobs"):
        raise TypeError(
            'compiled code takes only the stream of a layer on the CPU with engine="auto", '
            f"not that of {stream._layer!r}"
        )
    return StreamType(stream._x.dtype)


def framed(stream: Any) -> tuple[int]:
    """The address of a stream's `_Program`."""
    x, states = stream._x, stream._states
    (layers, planes, batch, units), hidden = states.memory.shape, states.hidden
    steps = enumerate(zip(stream._stack.directions, [x, *hidden], strict=False)) if batch else ()
    jobs = [layer.engine.step_jobs(inputs, states[n], 1) for n, (layer, inputs) in steps]
    program = _Program(
        kernel=forward_kernel(x.dtype),
        jobs=kept([kept(turns[turn]) for turn in (0, 1) for turns in jobs]),
        turn=np.zeros(1, np.int64),
        layers=layers,
        batch=batch,
        itemsize=x.itemsize,
        x=x,
        inputs=x.shape[1],
        hidden=hidden,
        outputs=hidden.shape[2],
        memory=states.memory,
        planes=planes,
        units=units,
    )
    return (kept(program),)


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
    return plain(stream).member(0, "", numba_type(_Program))


def step(stream: Value, x_t: Value) -> Value:
    x, element = as_array(x_t), stream.kind.element
    check_reals(dtype_of(x), "x_t")
    y = values.call(_step, _program_of(stream), view(as_cast(x, element)))
    return y.through(arrays_from, constant(types.Array(element, rank_of(x), "C")))


def _step(program: _Program, x_t: Array) -> Array:
    batch, size = program.batch, program.itemsize
    check_step(x_t.shape, batch, program.inputs)
    y: Array = np.empty(resized(x_t.shape, -1, program.outputs), x_t.dtype)
    if is_c_contiguous(x_t):
        copy_items(program.x, pointer_to(types.uint8, x_t.address), batch * program.inputs * size)
    else:
        offset = address_of(program.x) - x_t.address
        x: Array = viewed(x_t, offset, x_t.shape, c_strides(x_t.shape, size))
        np.copyto(x, x_t)
    turn = program.turn[0] = 0 if program.turn[0] else program.layers
    for layer in range(program.layers if batch else 0):
        program.kernel(found_at(ANY_FRAME, program.jobs[turn + layer]), 0, 1)
    layer_bytes = batch * program.outputs * size
    last = program.hidden + (program.layers - 1) * layer_bytes
    copy_items(pointer_to(types.uint8, y.address), last, layer_bytes)
    return y


def reset(stream: Value, rows: Value) -> Value:
    if not is_given(rows):
        return values.call(_reset_all, _program_of(stream))
    rows = as_array(rows)
    if (dtype := dtype_of(rows)).kind == "b":
        return values.call(_reset_masked, _program_of(stream), view(rows))
    check_row_dtype(dtype)
    # An unsigned number must not come to count from the end.
    mode = constant(RAISE if dtype.kind == "i" else STRICT)
    return values.call(_reset_rows, _program_of(stream), view(as_cast(rows, types.int64)), mode)


@procedure
def _reset_row(program: _Program, row: int) -> None:
    hidden, memory = program.outputs * program.itemsize, program.units * program.itemsize
    for layer in range(program.layers):
        zero_items(program.hidden + (layer * program.batch + row) * hidden, hidden)
    for plane in range(program.layers * program.planes):
        zero_items(program.memory + (plane * program.batch + row) * memory, memory)


def _reset_all(program: _Program) -> None:
    for row in range(program.batch):
        _reset_row(program, row)


def _reset_masked(program: _Program, mask: View) -> None:
    check_mask(mask.shape, program.batch)
    for row in range(program.batch):
        if pointer_to(types.uint8, mask.address)[row * mask.strides[0]]:
            _reset_row(program, row)


def _reset_rows(program: _Program, given: View, mode: int) -> None:
    rows = integers_in(given)
    for row in rows:
        if resolve_index(row, program.batch, mode) == NO_ROW:
            refuse_row(row, program.batch)
    for row in rows:
        _reset_row(program, resolve_index(row, program.batch, mode))
