"""Keys in compiled code. Numba's own indexing checks no bounds, and does not know `np.s_`."""

import operator
from typing import Any

from numba import types
from numba.core.imputils import lower_constant
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import lower_builtin, models, register_model

from numbakit.cpu.llvm.calls import ELLIPSIS, NEW_AXIS, POSITION, SLICE, Key
from numbakit.cpu.llvm.lists import MOST_AXES
from numbakit.cpu.llvm.views import View
from numbakit.errors import BadValueError
from numbakit.indexmath import NO_ROW, RAISE, resolve_index
from numbakit.ops.keys import not_basic
from numbakit.overloads.arguments import described, plain
from numbakit.overloads.procedures import procedure
from numbakit.overloads.values import Value

_ENTRIES = types.Integer, types.SliceType, types.NoneType, types.EllipsisType


class _KeyMaker(types.Dummy):
    pass


KEY_MAKER = _KeyMaker("np.s_")
register_model(_KeyMaker)(models.OpaqueModel)
lower_constant(_KeyMaker)(lambda context, *_: context.get_dummy_value())


@infer_global(operator.getitem)
class _Subscript(AbstractTemplate):
    key = operator.getitem

    def generic(self, args: Any, kws: Any) -> Any:
        return args[1](*args) if args[0] == KEY_MAKER else None


@lower_builtin(operator.getitem, _KeyMaker, types.Any)
def _subscript(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    context.nrt.incref(builder, signature.return_type, args[1])
    return args[1]


def as_key(key: Value, rank: int) -> tuple[Value, int]:
    """With the rank of what it selects from an array of this rank."""
    key = plain(key)
    entries = list(key.kind) if isinstance(key.kind, types.BaseTuple) else [key.kind]
    for entry in entries:
        if not isinstance(entry, _ENTRIES):
            raise not_basic(described(entry), "bool" in described(entry))
    positions = sum(isinstance(entry, types.Integer) for entry in entries)
    new_axes, ellipses = entries.count(types.none), entries.count(types.ellipsis)
    if ellipses > 1:
        raise IndexError("key may hold only a single ellipsis")
    if (used := len(entries) - new_axes - ellipses) > rank:
        raise IndexError(f"key has too many indices: {used} for an array of rank {rank}")
    if (selected := rank - positions + new_axes) > MOST_AXES:
        raise IndexError(f"key selects {selected} axes, but an array may have only {MOST_AXES}")
    return key, selected


class BadPositionError(IndexError):
    """Made like a `BadValueError`."""

    __str__ = BadValueError.__str__


def _clamped(bound: int, size: int, step: int) -> int:
    """An end of a slice, as `slice.indices` gives it."""
    backwards = int(step < 0)
    return min(max(bound + size if bound < 0 else bound, -backwards), size - backwards)


@procedure
def _select(array: View, key: Key, shape: list[int], strides: list[int]) -> int:
    data, axis, skipped = array.data, 0, len(array.shape)
    for entry in key:
        skipped -= entry[0] == POSITION or entry[0] == SLICE
    for kind, start, stop, step in key:
        if kind == NEW_AXIS:
            shape.append(1)
            strides.append(0)
        elif kind == ELLIPSIS:
            for _ in range(skipped):
                shape.append(array.shape[axis])
                strides.append(array.strides[axis])
                axis += 1
        else:
            size, stride = array.shape[axis], array.strides[axis]
            if kind == POSITION:
                first = resolve_index(start, size, RAISE)
                if first == NO_ROW:
                    message = "key on shape {}: index {} is out of bounds for axis {} with size {}"
                    raise BadPositionError(message, tuple(array.shape), start, axis, size)
            else:
                if step == 0:
                    raise BadValueError(
                        "key on shape {}: slice step cannot be zero", tuple(array.shape)
                    )
                first = _clamped(start, size, step)
                reach = _clamped(stop, size, step) - first + (1 if step < 0 else -1)
                count = max(reach // step + 1, 0)
                shape.append(count)
                strides.append(stride * step if count > 1 else stride)
            data, axis = data + first * stride, axis + 1
    while axis < len(array.shape):
        shape.append(array.shape[axis])
        strides.append(array.strides[axis])
        axis += 1
    return data


def select(array: View, key: Key) -> View:
    """The view `array[key]`, for a key that `as_key` has passed."""
    shape, strides = [0], [0]  # an empty display would have no type
    shape.pop()
    strides.pop()
    return View(_select(array, key, shape, strides), shape, strides, array.itemsize)
