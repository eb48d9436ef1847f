"""The numbers of the gates' equations, inside kernels.

Numba takes `1 - x` to float64 when `x` is a float32. A `Real` keeps its precision, whatever
constant it meets.
"""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from numba.cuda import cgutils, types
from numba.cuda.extending import core_models, register_model

from numbakit.backends.cuda.access import Access, call_llvm, global_pointer, loader, storer
from numbakit.backends.cuda.kernels import builtin
from numbakit.cells import activations
from numbakit.compiler.building import once


class Real(types.Type):
    def __init__(self, number: Any) -> None:
        self.number = number
        super().__init__(f"Real({number})")


@register_model(Real)
class _RealModel(core_models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Real) -> None:
        super().__init__(manager, kind, manager.lookup(kind.number).get_value_type())


def _define(function: Callable[..., Any], compute: Callable[..., Any], *forms: Any) -> None:
    """`compute` takes a builder and LLVM values of one float type."""

    def result(*kinds: Any) -> Real | None:
        return next((kind for kind in kinds if isinstance(kind, Real)), None)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        number = signature.return_type.number
        values = [
            value if isinstance(kind, Real) else context.cast(builder, value, kind, number)
            for kind, value in zip(signature.args, args, strict=True)
        ]
        return compute(builder, *values)

    for form in forms or [()]:
        builtin(result, emit, *form)(function)


def _libdevice(builder: Any, name: str, x: Any) -> Any:
    return call_llvm(builder, f"__nv_{name}{'f' * (str(x.type) == 'float')}", x.type, x)


_OPERANDS = (Real, Real), (Real, types.Number), (types.Number, Real)
_define(operator.add, lambda builder, a, b: builder.fadd(a, b), *_OPERANDS)
_define(operator.sub, lambda builder, a, b: builder.fsub(a, b), *_OPERANDS)
_define(operator.mul, lambda builder, a, b: builder.fmul(a, b), *_OPERANDS)
_define(operator.truediv, lambda builder, a, b: builder.fdiv(a, b), *_OPERANDS)
_define(activations.tanh, lambda builder, x: _libdevice(builder, "tanh", x))
_define(activations.exp, lambda builder, x: _libdevice(builder, "exp", x))
_define(
    activations.if_greater,
    lambda builder, a, b, *either: builder.select(builder.fcmp_ordered(">", a, b), *either),
)


def _places(context: Any, builder: Any, real: Real, args: Any, count: int) -> list[Any]:
    (address, stride, *_), element = args, context.get_value_type(real)
    addresses = [builder.add(address, builder.mul(stride, stride.type(n))) for n in range(count)]
    return [global_pointer(builder, each, element) for each in addresses]


@once
def spaced(dtype: np.dtype, count: int) -> tuple[Callable[..., Any], Callable[..., None]]:
    """`load(address, stride)` and `store(address, stride, reals)`, of `count` numbers."""
    real = Real(getattr(types, dtype.name))
    load_one, store_one = loader(Access.of(dtype)), storer(Access.of(dtype))

    def emit_load(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        values = map(builder.load, _places(context, builder, real, args, count))
        return context.make_tuple(builder, signature.return_type, list(values))

    def emit_store(context: Any, builder: Any, signature: Any, args: Any) -> None:
        values = cgutils.unpack_tuple(builder, args[2], count)
        for value, at in zip(values, _places(context, builder, real, args, count), strict=True):
            builder.store(value, at)

    @builtin(lambda address, stride: types.Tuple([real] * count), emit_load)
    def load(address: int, stride: int) -> tuple[Any, ...]:
        return tuple(load_one(address + n * stride)[0] for n in range(count))

    @builtin(lambda address, stride, reals: types.void, emit_store)
    def store(address: int, stride: int, reals: tuple[Any, ...]) -> None:
        for n in range(count):
            store_one(address + n * stride, (reals[n],))

    return load, store
