"""Strided slice, its gradient and assignment to a slice in compiled code."""

from numbakit.cpu.llvm.calls import Key
from numbakit.cpu.llvm.views import Out, Scratch, View
from numbakit.errors import BadValueError
from numbakit.ops.axes import broadcast_strides
from numbakit.overloads import arguments
from numbakit.overloads.arguments import as_array, as_out, element_of, rank_of
from numbakit.overloads.arrays import as_result, check_shape, check_writable, is_same
from numbakit.overloads.copies import apart_from, fill_with_zeros
from numbakit.overloads.keys import as_key, select
from numbakit.overloads.procedures import procedure
from numbakit.overloads.routes import copy
from numbakit.overloads.values import Value, call

__all__ = ["strided_slice", "strided_slice_assign", "strided_slice_grad"]


def strided_slice(x: Value, key: Value, out: Value) -> Value:
    x = as_array(x)
    key, rank = as_key(key, rank_of(x))
    return call(_strided_slice, x, key, as_out(out, element_of(x), rank))


@procedure
def _strided_slice(scratch: Scratch, x: View, key: Key, out: Out) -> None:
    view = select(x, key)
    result = as_result(view.shape, out)
    copy(result, apart_from(scratch, result, view) if out.is_given else view)


def strided_slice_grad(grad: Value, key: Value, shape: Value, out: Value) -> Value:
    grad, (shape, rank) = as_array(grad), arguments.as_ints(shape)
    key, _ = as_key(key, rank)
    return call(_strided_slice_grad, grad, key, shape, as_out(out, element_of(grad), rank))


@procedure
def _strided_slice_grad(scratch: Scratch, grad: View, key: Key, shape: list[int], out: Out) -> None:
    check_shape(shape)
    result = as_result(shape, out)
    view = select(result, key)
    if not is_same(grad.shape, view.shape):
        message = "grad has shape {}, but key selects {} from shape {}"
        raise BadValueError(message, tuple(grad.shape), tuple(view.shape), tuple(shape))
    values = apart_from(scratch, result, grad) if out.is_given else grad
    fill_with_zeros(scratch, result)
    copy(view, values)


def strided_slice_assign(x: Value, key: Value, value: Value) -> Value:
    x = arguments.as_writable(x)
    key, _ = as_key(key, rank_of(x))
    return call(_strided_slice_assign, key, arguments.as_cast(value, element_of(x)), x)


@procedure
def _strided_slice_assign(scratch: Scratch, key: Key, value: View, x: Out) -> None:
    check_writable(x.array, "x")
    view = select(x.array, key)
    value = apart_from(scratch, view, value)
    strides = broadcast_strides(value.shape, value.strides, view.shape, "value")
    copy(view, View(value.data, view.shape, strides, view.itemsize))
