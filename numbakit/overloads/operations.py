"""From a call that Numba is compiling to the overload of its operation."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from numba import types
from numba.core.registry import cpu_target
from numba.core.typing import signature

from numbakit.cpu.llvm.calls import as_one_call
from numbakit.overloads import gather, gemm, slicing, split, streams, tile
from numbakit.overloads.values import Value, argument, lower

_MODULES = gather, gemm, slicing, split, streams, tile


@functools.cache
def _result(operation: Callable[..., Any], kinds: tuple[Any, ...]) -> Value:
    name, parameters = operation.__name__, inspect.signature(operation).parameters
    overload = next(getattr(module, name) for module in _MODULES if name in module.__all__)
    result: Value = overload(*map(argument, parameters, kinds))
    return result


def signature_of(operation: Callable[..., Any], args: Any, kws: Any) -> Any:
    python = inspect.signature(operation)
    try:
        given = python.bind(*args, **kws).arguments
    except TypeError as error:
        raise TypeError(f"{operation.__name__}(): {error}") from None
    kinds = tuple(
        _given(given[name]) if name in given else _constant(parameter.default)
        for name, parameter in python.parameters.items()
    )
    # Numba misplaces keyword-only arguments.
    plain = [each.replace(kind=each.POSITIONAL_OR_KEYWORD) for each in python.parameters.values()]
    typed = signature(_result(operation, kinds).kind, *kinds)
    return typed.replace(pysig=python.replace(parameters=plain))


def _given(kind: Any) -> Any:
    return _constant(kind.value) if isinstance(kind, types.Omitted) else kind


def _constant(value: Any) -> Any:
    return cpu_target.typing_context.resolve_value_type_prefer_literal(value)


def lower_call(
    operation: Callable[..., Any], context: Any, builder: Any, typed: Any, args: Any
) -> Any:
    def emit(inner: Any, values: Any) -> Any:
        arguments = dict(zip(typed.pysig.parameters, values, strict=True))
        return lower(_result(operation, typed.args), context, inner, arguments)

    return as_one_call(context, builder, typed, args, emit)
