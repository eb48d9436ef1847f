"""What compiled code does with a stream, which it sees as a `Program`. All of it is serial."""

import math
from typing import Any, NamedTuple

import numpy as np
from numba import types

from numbakit.backends.choice import backend_of
from numbakit.backends.cpu.rnn.recurrence import Job, Sequence, run_kernel, sequence_of
from numbakit.backends.cpu.rnn.rings import Rings
from numbakit.backends.cpu.threads import KernelRoutine
from numbakit.backends.engine import Run
from numbakit.cells.recurrence import columns_of
from numbakit.compiler.frame import ANY_FRAME, NULL, Kept, member_of
from numbakit.compiler.pointer import Ints, address_of, copy_items, found_at, pointer_to
from numbakit.compiler.unboxing import kept
from numbakit.compiler.views import DType, View
from numbakit.core.errors import BadIndexError, BadOverflowError, BadValueError
from numbakit.core.host import Array, is_c_contiguous
from numbakit.core.marks import procedure
from numbakit.core.scalars import Shape
from numbakit.indexmath import NO_ROW, resolve_index
from numbakit.njit.arrays import integers_in, viewed, zero_bytes
from numbakit.ops.arguments import as_result
from numbakit.plans.axes import c_strides
from numbakit.rnn import inputs

_LONG = 1 << 20  # steps: a chunk's plan suits any number
_FLOAT = ord("f")
_WRONG_SHAPE = "array {} of the state must have shape {}, not {}"
_BAD_INDEX = "index {:.15g} is not valid for a lookup of the step, in row {} of the batch"
_BAD_INTEGER = "the step computed {:.15g} as an integer that does not fit, in row {} of the batch"
# Among the words of a `Job` and of a `Sequence`.
_STATE, _BATCH, _STEPS = map(Job._fields.index, ("state", "batch", "steps"))
_ADDRESS, _STEP, _ROW = map(Sequence._fields.index, ("address", "step", "row"))


class _Layer(NamedTuple):
    job: int  # for a step
    other_job: int  # for the next, since they are fastest in turn
    chunk_job: Kept[Job]  # which each call aims at its own arrays
    ring_job: Kept[Job]  # the same, with any delay lines in their rings


class _Part(NamedTuple):
    """A row of x, of y or of an array of the state."""

    first: int  # in bytes, within a row of the whole state
    size: int  # in bytes
    rank: int
    shape: Ints


class Program(NamedTuple):
    kernel: KernelRoutine
    layers: Kept[_Layer]  # the first of them
    layer_count: int
    turn: Ints
    batch: int
    batch_first: bool
    itemsize: int
    x: int  # the address of a step's (B, ...)
    x_row: Kept[_Part]
    y: int
    y_row: Kept[_Part]
    state: int  # (L, B, state_row bytes)
    state_row: int
    has_layer_axis: bool
    parts: Kept[_Part]  # the first of the state's
    part_count: int
    # For delay lines that have `Rings`:
    most_steps: int  # or 0
    clock: Ints
    mover: KernelRoutine
    moves: Ints
    # For a step that has checks:
    changing: int  # the bytes of a row that change, beside those rings
    before: int  # room for a copy of the state, or null
    fault: int  # the bytes to the number of a row's failed check, which the value follows
    are_of_indices: Ints  # for each check


def _part(first: int, shape: Shape, itemsize: int) -> _Part:
    return _Part(first * itemsize, math.prod(shape) * itemsize, len(shape), kept([*shape, 0]))


def _layer(direction: Any, run: Run, rings: Rings | None) -> _Layer:
    def chunk_job(recurrence: Any, run: Run) -> Any:
        return kept(direction.engine.step_jobs(recurrence, run._replace(steps=_LONG), 1)[1])

    own = rings.instead_of(run) if rings else (direction.inference, run)
    _, *steps = direction.engine.step_jobs(*own, 1)
    plain = chunk_job(direction.inference, run)
    return _Layer(kept(steps[0]), kept(steps[1]), plain, chunk_job(*own) if rings else plain)


def framed(stream: Any) -> tuple[int]:
    """The address of a stream's `Program`."""
    options, runs, items = stream._stack.options, stream._runs, stream._states.items
    step, size, rings = options.steps[0], items.itemsize, stream._rings
    pairs = zip(stream._stack.directions, runs, strict=True) if stream.batch_size else ()
    program = Program(
        kernel=run_kernel(options.dtype),
        layers=kept([_layer(direction, run, rings) for direction, run in pairs]),
        layer_count=len(runs),
        turn=np.zeros(1, np.int64),
        batch=stream.batch_size,
        batch_first=options.batch_first,
        itemsize=size,
        x=runs[0].sequences[0],
        x_row=kept(_part(0, options.inputs.shapes[0], size)),
        y=runs[-1].sequences[1],
        y_row=kept(_part(0, options.outputs.shapes[0], size)),
        state=items,
        state_row=options.state_width * size,
        has_layer_axis=bool(options.state_names),
        parts=kept([_part(columns_of(part).start, part.shape, size) for part in step.state]),
        part_count=len(step.state),
        most_steps=rings.most_steps if rings else 0,
        clock=rings.clock if rings else NULL,
        mover=rings.mover if rings else NULL,
        moves=kept(rings.moves if rings else []),
        changing=(rings or options).changing_width * size,
        before=np.empty_like(items) if step.faults else NULL,
        fault=columns_of(step.fault_state[0]).start * size if step.faults else 0,
        are_of_indices=kept([fault.error is IndexError for fault in step.faults]),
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


def _shape_of(part: _Part) -> Any:
    return [part.shape[axis] for axis in range(part.rank)]


def _result_shape(program: Program, x: Array) -> Any:
    return x.shape[: len(x.shape) - program.x_row.rank] + _shape_of(program.y_row)


def _place_lines(program: Program, in_rings: bool) -> None:
    if program.most_steps:
        program.mover(found_at(ANY_FRAME, program.moves[1 if in_rings else 0]), 0, 1)


@procedure
def _copy_state(program: Program, target: int, source: int, in_rings: bool) -> None:
    for row in range(program.batch):
        at, count = row * program.state_row, program.changing if in_rings else program.state_row
        _copy_bytes(target + at, source + at, count)


def _begin(program: Program, in_rings: bool) -> None:
    _place_lines(program, in_rings)
    if program.before:
        _copy_state(program, program.before, program.state, in_rings)


def _finish(program: Program, in_rings: bool, steps: int) -> None:
    if program.before:
        _raise_any_fault(program, in_rings)
    if program.most_steps:
        program.clock[0] += steps


def _number_at(address: int, itemsize: int) -> float:
    if itemsize == 4:
        return types.float64(pointer_to(types.float32, address)[0])
    return pointer_to(types.float64, address)[0]


@procedure
def _raise_any_fault(program: Program, in_rings: bool) -> None:
    """With the state as it was before."""
    for row in range(program.batch):
        at = program.state + row * program.state_row + program.fault
        check = int(_number_at(at, program.itemsize))
        if check:
            value = _number_at(at + program.itemsize, program.itemsize)
            _copy_state(program, program.state, program.before, in_rings)
            if program.are_of_indices[check - 1]:
                raise BadIndexError(_BAD_INDEX, value, row)
            raise BadOverflowError(_BAD_INTEGER, value, row)


def step(program: Program, x_t: Array, out: Any) -> View:
    inputs.check_step(x_t.shape, program.batch, _shape_of(program.x_row), "x_t")
    y = as_result(backend_of(), out, _result_shape(program, x_t), x_t.dtype)
    _read(program.x, x_t)
    _begin(program, True)
    turn = program.turn[0] = 1 - program.turn[0]
    for n in range(program.layer_count if program.batch else 0):
        layer = member_of(program.layers, n)
        program.kernel(found_at(ANY_FRAME, layer.job if turn else layer.other_job), 0, 1)
    _finish(program, True, 1)
    _write(y, program.y)
    return y


def _aim(program: Program, sequence: Sequence, array: View, part: _Part, row: int) -> None:
    step, stride = part.size, 0
    if len(array.shape) > part.rank + 1:
        outer = array.shape[1] * part.size
        step, stride = (part.size, outer) if program.batch_first else (outer, part.size)
    words = pointer_to(types.int64, address_of(sequence))
    words[_ADDRESS], words[_STEP], words[_ROW] = array.address + row * stride, step, stride


@procedure
def _run_rows(
    program: Program, n: int, x: View, y: View, row: int, rows: int, steps: int, in_rings: bool
) -> None:
    layer = member_of(program.layers, n)
    job = layer.ring_job if in_rings else layer.chunk_job
    words = pointer_to(types.int64, address_of(job))
    words[_STATE] = program.state + (n * program.batch + row) * program.state_row
    words[_BATCH], words[_STEPS] = rows, steps
    _aim(program, sequence_of(job, 0), x, program.y_row if n else program.x_row, row)
    _aim(program, sequence_of(job, 1), y, program.y_row, row)
    program.kernel(found_at(ANY_FRAME, job), 0, 1)


def _checked_lengths(lengths: View, steps: int, batch: int) -> list[int]:
    numbers = integers_in(lengths)
    if len(lengths.shape) > 1 or len(numbers) != batch:
        raise BadValueError("lengths must have shape ({},), not {}", batch, tuple(lengths.shape))
    for row, length in enumerate(numbers):
        if not 0 <= length <= steps:
            raise BadValueError("lengths[{}] = {} is not in [0, {}]", row, length, steps)
    return numbers


def advance(program: Program, x: Array, lengths: Any, out: Any) -> View:
    inputs.check_input(x.shape, _shape_of(program.x_row), program.batch_first, "x")
    is_batched = len(x.shape) == program.x_row.rank + 2
    time_axis = 1 if is_batched and program.batch_first else 0
    steps, batch = x.shape[time_axis], x.shape[1 - time_axis] if is_batched else 1
    inputs.check_batch(x.shape, batch, program.batch)
    shape = _result_shape(program, x)
    if lengths is not None:
        numbers = _checked_lengths(lengths, steps, batch)
    if out is not None:
        as_result(backend_of(), out, shape, x.dtype)
    # Allocating may fail, so it all comes before the state changes.
    arrays = [_contiguous(x)]
    for _ in range(program.layer_count):
        arrays.append(np.empty(shape, x.dtype) if lengths is None else np.zeros(shape, x.dtype))
    in_rings = lengths is None and steps <= program.most_steps
    _begin(program, in_rings)
    for n in range(program.layer_count if batch else 0):
        if lengths is None:
            _run_rows(program, n, arrays[n], arrays[n + 1], 0, batch, steps, in_rings)
        else:
            for row in range(batch):
                _run_rows(program, n, arrays[n], arrays[n + 1], row, 1, numbers[row], False)
    _finish(program, in_rings, steps)
    if out is not None:
        _write(out, arrays[-1].address)
    return arrays[-1]


def _part_shape(program: Program, n: int, rows: Any) -> Any:
    """`rows` is a list of the size of the axis for B, if there is one."""
    layers = [program.layer_count]
    return layers[: program.has_layer_axis] + rows + _shape_of(member_of(program.parts, n))


@procedure
def _move_part(program: Program, n: int, array: View, rows: list[int], is_read: bool) -> None:
    """Between a part of the state and a contiguous array, which may have one row for them all."""
    _place_lines(program, False)
    part = member_of(program.parts, n)
    count = math.prod(array.shape) * program.itemsize // part.size // program.layer_count
    for layer in range(program.layer_count):
        for at, row in enumerate(rows):
            own = program.state + part.first + (layer * program.batch + row) * program.state_row
            other = array.address + (layer * count + at % count) * part.size
            _copy_bytes(other if is_read else own, own if is_read else other, part.size)


@procedure
def state_parts(program: Program) -> list[View]:
    dtype: Any = DType(_FLOAT, program.itemsize)
    parts: Any = [
        np.empty(_part_shape(program, n, [program.batch]), dtype) for n in range(program.part_count)
    ]
    for n, part in enumerate(parts):
        _move_part(program, n, part, all_rows(program), True)
    return parts


def only_part(program: Program) -> View:
    return state_parts(program)[0]


def set_state(program: Program, parts: list[View]) -> None:
    """Unlike Python's, it keeps the size of the batch."""
    for n, part in enumerate(parts):
        rows = [program.batch]
        shape, unbatched = _part_shape(program, n, rows), _part_shape(program, n, rows[:0])
        if part.shape != shape and (program.batch != 1 or part.shape != unbatched):
            raise BadValueError(_WRONG_SHAPE, n, tuple(shape), tuple(part.shape))
    for n, part in enumerate([_contiguous(each) for each in parts]):
        _move_part(program, n, part, all_rows(program), False)


def set_rows(program: Program, rows: list[int], parts: list[View]) -> None:
    for n, part in enumerate(parts):
        shape, one = _part_shape(program, n, [len(rows)]), _part_shape(program, n, [1])
        unbatched = _part_shape(program, n, rows[:0])
        if part.shape != shape and part.shape != one and part.shape != unbatched:
            raise BadValueError(_WRONG_SHAPE, n, tuple(shape), tuple(part.shape))
    for n, part in enumerate([_contiguous(each) for each in parts]):
        _move_part(program, n, part, rows, False)


def reset_rows(program: Program, rows: list[int]) -> None:
    _place_lines(program, False)
    for layer in range(program.layer_count):
        for row in rows:
            at = program.state + (layer * program.batch + row) * program.state_row
            zero_bytes(at, program.state_row)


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
