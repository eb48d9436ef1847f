"""Tile and its gradient in compiled code."""

import math

from numbakit.cpu.llvm.views import Out, Scratch, View
from numbakit.ops import tiling
from numbakit.ops.arguments import check_summable
from numbakit.ops.axes import check_addressable
from numbakit.overloads import sums
from numbakit.overloads.arguments import as_array, as_ints, as_out, dtype_of, element_of, rank_of
from numbakit.overloads.arrays import as_result, check_shape, is_same
from numbakit.overloads.copies import apart_from, fill_with_zeros
from numbakit.overloads.procedures import procedure
from numbakit.overloads.routes import copy_along
from numbakit.overloads.values import Value, call, frame

__all__ = ["tile", "tile_grad"]

procedure(tiling.grad_mismatch)


def tile(x: Value, multiples: Value, out: Value) -> Value:
    x, (multiples, count) = as_array(x), as_ints(multiples)
    return call(_tile, x, multiples, as_out(out, element_of(x), max(rank_of(x), count)))


@procedure
def _tile(scratch: Scratch, x: View, multiples: list[int], out: Out) -> None:
    result = as_result(tiling.tiled_shape(x.shape, multiples, x.itemsize), out)
    source = apart_from(scratch, result, x) if out.is_given else x
    axes = tiling.tile_axes(source.shape, source.strides, multiples, result.strides)
    copy_along(axes, x.itemsize, result.data, source.data)


def tile_grad(grad: Value, multiples: Value, shape: Value, out: Value) -> Value:
    grad, (multiples, _), (shape, rank) = as_array(grad), as_ints(multiples), as_ints(shape)
    check_summable(dtype_of(grad), "grad")
    result = as_out(out, element_of(grad), rank)
    return call(_tile_grad, frame(sums.kernels(dtype_of(grad))), grad, multiples, shape, result)


@procedure
def _tile_grad(
    scratch: Scratch,
    kernels: sums.Kernels,
    grad: View,
    multiples: list[int],
    shape: list[int],
    out: Out,
) -> None:
    check_shape(shape)
    check_addressable(shape, grad.itemsize)
    tiled = tiling.tiled_shape(shape, multiples, grad.itemsize)
    if not is_same(grad.shape, tiled):
        tiling.grad_mismatch(grad.shape, multiples, shape, tiled)
    result = as_result(shape, out)
    if math.prod(tiled) == 0:
        fill_with_zeros(scratch, result)
        return
    terms = apart_from(scratch, result, grad) if out.is_given else grad
    plan = tiling.plan_tile_sum(tiled, terms.strides, multiples, shape, result.strides)
    sums.add_up(scratch, kernels, plan, result, terms)
