"""What compiled code does with a stream, which it sees as a `Program`. All of it is serial."""

import math
from typing import Any, NamedTuple

import numpy as np
from numba import types

from numbakit.backends.choice import backend_of
from numbakit.backends.cpu.rnn.recurrence import Job, Sequence, run_kernel
from numbakit.backends.cpu.threads import KernelRoutine
from numbakit.compiler import unboxing
from numbakit.compiler.frame import ANY_FRAME, Kept, member_of
from numbakit.compiler.pointer import Ints, copy_items, found_at, pointer_to
from numbakit.compiler.unboxing import kept
from numbakit.compiler.views import DType, View
from numbakit.core.errors import BadValueError
from numbakit.core.host import Array, is_c_contiguous
from numbakit.core.marks import procedure
from numbakit.indexmath import NO_ROW, resolve_index
from numbakit.njit.arrays import integers_in, viewed, zero_bytes
from numbakit.ops.arguments import as_result
from numbakit.plans.axes import c_strides
from numbakit.plans.parts import resized
from numbakit.rnn import inputs

_LONG = 1 << 20  # steps: a chunk's plan suits any number
_FLOAT = ord("f")
_WRONG_SHAPE = "array {} of the state must have shape {}, not {}"


class _Layer(NamedTuple):
    job: int  # for a step
    other_job: int  # for the next, since they are fastest in turn
    plan: int  # for a chunk
    weights: int
    scratch: int


class Program(NamedTuple):
    kernel: KernelRoutine
    layers: Kept[_Layer]  # the first of them
    layer_count: int
    turn: Ints
    batch: int
    batch_first: bool
    itemsize: int
    x: int  # the address of a step's (B, I)
    inputs: int
    y: int
    outputs: int
    state: int  # (L, B, state_row bytes)
    state_row: int
    has_layer_axis: bool
    parts: Ints  # of the state: each one's first column and its width
    part_count: int


def framed(stream: Any) -> tuple[int]:
    """The address of a stream's `Program`."""
    options, runs, items = stream._stack.options, stream._runs, stream._states.items
    layers = []
    for direction, run in zip(
        stream._stack.directions, runs if stream.batch_size else (), strict=False
    ):
        _, *jobs = direction.engine.step_jobs(direction.step.recurrence, run, 1)
        bound = direction.engine.bound(direction.step.recurrence)
        planned = bound.plan(run._replace(steps=_LONG), 1)
        scratch: Any = np.empty(planned.scratch, np.uint8)
        layers.append(_Layer(kept(jobs[0]), kept(jobs[1]), planned.address, bound.weights, scratch))
    program = Program(
        kernel=run_kernel(options.dtype),
        layers=kept(layers),
        layer_count=len(runs),
        turn=np.zeros(1, np.int64),
        batch=stream.batch_size,
        batch_first=options.batch_first,
        itemsize=items.itemsize,
        x=runs[0].sequences[0],
        inputs=options.input_size,
        y=runs[-1].sequences[1],
        outputs=options.output_size,
        state=items,
        state_row=options.state_width * items.itemsize,
        has_layer_axis=bool(options.state_names),
        parts=kept([(each.start, each.stop - each.start) for each in options.state_columns]),
        part_count=len(options.state_columns),
    )
    return (kept(program),)


def _copy_bytes(target: int, source: int, count: int) -> None:
    copy_items(pointer_to(types.uint8, target), pointer_to(types.uint8, source), count)


def _laid_out(like: View, address: int) -> Array:
    """A contiguous array of the same shape at this address."""
    return viewed(like, address - like.address, like.shape, c_strides(like.shape, like.itemsize))


def _read(address: int, source: Array) -> None:
    """Copy an array to contiguous memory."""
    if is_c_contiguous(source):
        _copy_bytes(address, source.address, math.prod(source.shape) * source.itemsize)
    else:
        np.copyto(_laid_out(source, address), source)


def _write(target: Array, address: int) -> None:
    if is_c_contiguous(target):
        _copy_bytes(target.address, address, math.prod(target.shape) * target.itemsize)
    else:
        np.copyto(target, _laid_out(target, address))


@procedure
def _contiguous(array: Array) -> Array:
    if is_c_contiguous(array):
        return array
    copy: Array = np.empty(array.shape, array.dtype)
    np.copyto(copy, array)
    return copy


def step(program: Program, x_t: Array, out: Any) -> View:
    inputs.check_step(x_t.shape, program.batch, program.inputs)
    y = as_result(backend_of(), out, resized(x_t.shape, -1, program.outputs), x_t.dtype)
    _read(program.x, x_t)
    turn = program.turn[0] = 1 - program.turn[0]
    for n in range(program.layer_count if program.batch else 0):
        layer = member_of(program.layers, n)
        program.kernel(found_at(ANY_FRAME, layer.job if turn else layer.other_job), 0, 1)
    _write(y, program.y)
    return y


def _sequence(program: Program, array: View, row: int) -> Sequence:
    if len(array.shape) == 2:
        return Sequence(array.address, array.shape[1] * array.itemsize, 0, 0, False)
    inner = array.shape[2] * array.itemsize
    outer = array.shape[1] * inner
    step, stride = (inner, outer) if program.batch_first else (outer, inner)
    return Sequence(array.address + row * stride, step, stride, 0, False)


@procedure
def _run_rows(program: Program, n: int, x: View, y: View, row: int, rows: int, steps: int) -> None:
    layer = member_of(program.layers, n)
    job = Job(
        plan=layer.plan,
        weights=layer.weights,
        scratch=layer.scratch,
        board=0,
        turn=0,
        state=program.state + (n * program.batch + row) * program.state_row,
        batch=rows,
        steps=steps,
        counts=0,
        total=steps * rows,
        backwards=False,
        sequence_count=2,
        x=_sequence(program, x, row),
        y=_sequence(program, y, row),
    )
    program.kernel(found_at(ANY_FRAME, unboxing.kept(job)), 0, 1)


def _checked_lengths(lengths: View, steps: int, batch: int) -> list[int]:
    numbers = integers_in(lengths)
    if len(lengths.shape) > 1 or len(numbers) != batch:
        raise BadValueError("lengths must have shape ({},), not {}", batch, tuple(lengths.shape))
    for row, length in enumerate(numbers):
        if not 0 <= length <= steps:
            raise BadValueError("lengths[{}] = {} is not in [0, {}]", row, length, steps)
    return numbers


def advance(program: Program, x: Array, lengths: Any, out: Any) -> View:
    inputs.check_input(x.shape, program.inputs, program.batch_first)
    time_axis = 1 if len(x.shape) == 3 and program.batch_first else 0
    steps, batch = x.shape[time_axis], x.shape[1 - time_axis] if len(x.shape) == 3 else 1
    inputs.check_batch(x.shape, batch, program.batch)
    shape = resized(x.shape, -1, program.outputs)
    if lengths is not None:
        numbers = _checked_lengths(lengths, steps, batch)
    if out is not None:
        as_result(backend_of(), out, shape, x.dtype)
    # Allocating may fail, so it all comes before the state changes.
    arrays = [_contiguous(x)]
    for _ in range(program.layer_count):
        arrays.append(np.empty(shape, x.dtype) if lengths is None else np.zeros(shape, x.dtype))
    for n in range(program.layer_count if batch else 0):
        if lengths is None:
            _run_rows(program, n, arrays[n], arrays[n + 1], 0, batch, steps)
        else:
            for row in range(batch):
                _run_rows(program, n, arrays[n], arrays[n + 1], row, 1, numbers[row])
    if out is not None:
        _write(out, arrays[-1].address)
    return arrays[-1]


def _part_shape(program: Program, n: int) -> Any:
    shape = [program.layer_count, program.batch, program.parts[2 * n + 1]]
    return shape if program.has_layer_axis else shape[1:]


@procedure
def _move_part(program: Program, n: int, array: View, is_read: bool) -> None:
    """Between a part of the state and a contiguous array."""
    first = program.state + program.parts[2 * n] * program.itemsize
    size = program.parts[2 * n + 1] * program.itemsize
    for row in range(program.layer_count * program.batch):
        own, other = first + row * program.state_row, array.address + row * size
        _copy_bytes(other if is_read else own, own if is_read else other, size)


@procedure
def state_parts(program: Program) -> list[View]:
    dtype: Any = DType(_FLOAT, program.itemsize)
    parts: Any = [np.empty(_part_shape(program, n), dtype) for n in range(program.part_count)]
    for n, part in enumerate(parts):
        _move_part(program, n, part, True)
    return parts


def only_part(program: Program) -> View:
    return state_parts(program)[0]


def set_state(program: Program, parts: list[View]) -> None:
    """Unlike Python's, it keeps the size of the batch."""
    for n, part in enumerate(parts):
        shape = _part_shape(program, n)
        unbatched = resized(shape[:-1], -1, shape[-1])
        if part.shape != shape and (program.batch != 1 or part.shape != unbatched):
            raise BadValueError(_WRONG_SHAPE, n, tuple(shape), tuple(part.shape))
    for n, part in enumerate([_contiguous(each) for each in parts]):
        _move_part(program, n, part, False)


def set_rows(program: Program, rows: list[int], parts: list[View]) -> None:
    for n, part in enumerate(parts):
        shape = resized(_part_shape(program, n), -2, len(rows))
        unbatched = resized(shape[:-1], -1, shape[-1])
        if part.shape != shape and part.shape != resized(shape, -2, 1) and part.shape != unbatched:
            raise BadValueError(_WRONG_SHAPE, n, tuple(shape), tuple(part.shape))
    for n, part in enumerate([_contiguous(each) for each in parts]):
        first = program.state + program.parts[2 * n] * program.itemsize
        size = program.parts[2 * n + 1] * program.itemsize
        count = math.prod(part.shape[:-1]) // program.layer_count
        for layer in range(program.layer_count):
            for at, row in enumerate(rows):
                own = first + (layer * program.batch + row) * program.state_row
                _copy_bytes(own, part.address + (layer * count + at % count) * size, size)


def reset_rows(program: Program, rows: list[int]) -> None:
    for layer in range(program.layer_count):
        for row in rows:
            at = program.state + (layer * program.batch + row) * program.state_row
            zero_bytes(at, program.state_row)


def reset_all(program: Program) -> None:
    zero_bytes(program.state, program.layer_count * program.batch * program.state_row)


def all_rows(program: Program) -> list[int]:
    return [row for row in range(program.batch)]  # noqa: C416


def masked_rows(program: Program, mask: View) -> list[int]:
    inputs.check_mask(mask.shape, program.batch)
    flags = pointer_to(types.uint8, mask.address)
    return [row for row in range(program.batch) if flags[row * mask.strides[0]]]


def numbered_rows(program: Program, given: View, mode: int) -> list[int]:
    rows = integers_in(given)
    for row in rows:
        if resolve_index(row, program.batch, mode) == NO_ROW:
            inputs.refuse_row(row, program.batch)
    return [resolve_index(row, program.batch, mode) for row in rows]
