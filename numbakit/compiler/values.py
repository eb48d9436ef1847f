"""The arguments of a call from `@njit`, while only their types are known.

An operation's overload checks these, converts them, and returns the value that is its result.
"""

import functools
import inspect
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import numba
from llvmlite import ir
from numba import types
from numba.core.registry import cpu_target

from numbakit.compiler.arena import ARENA, hold, new_arena
from numbakit.compiler.lists import without_literals
from numbakit.compiler.primitives import Site, signature_for_call
from numbakit.compiler.procedures import call_with_arena, caller, compiled, unless_failed


class Value(NamedTuple):
    name: str
    kind: Any  # its Numba type
    emit: Callable[[Site], Any]  # gives a reference that lasts until the call ends

    def cast(self, kind: Any) -> "Value":
        def emit(site: Site) -> Any:
            return site.context.cast(site.builder, self.emit(site), self.kind, kind)

        return Value(self.name, kind, emit)

    def member(self, number: int, name: str, kind: Any) -> "Value":
        """That of a tuple or a struct."""
        return Value(name, kind, lambda site: site.builder.extract_value(self.emit(site), number))

    def through(self, function: Any, *more: "Value") -> "Value":
        """`function(self, *more)`, for a primitive or for what Numba compiles for these types."""
        inputs, is_plain = (self, *more), inspect.isfunction(function)
        callee = _jitted(function) if is_plain else function
        kinds = [types.unliteral(each.kind) if is_plain else each.kind for each in inputs]
        signature = signature_for_call(callee, *kinds)

        def emit(site: Site) -> Any:
            args = [each.cast(k).emit(site) for each, k in zip(inputs, signature.args, strict=True)]
            result = site.context.get_function(numba.typeof(callee), signature)(site.builder, args)
            if is_plain and isinstance(signature.return_type, types.Array):
                hold(site, site.builder.extract_value(result, 0))
            return result

        return Value(self.name, signature.return_type, emit)

    def then(self, given: "Value") -> "Value":
        """An argument as the result, once this value's code has run."""

        def emit(site: Site) -> Any:
            self.emit(site)
            site.context.nrt.incref(site.builder, given.kind, result := given.emit(site))
            return result

        return given._replace(emit=emit)


@functools.cache
def _jitted(function: Callable[..., Any]) -> Any:
    return numba.njit(function, no_cpython_wrapper=True, no_cfunc_wrapper=True)


def constant(value: Any) -> Value:
    kind = cpu_target.typing_context.resolve_value_type(value)
    return Value(
        "", kind, lambda site: site.context.get_constant_generic(site.builder, kind, value)
    )


def call(function: Callable[..., Any], first: Value, *more: Value) -> Value:
    """The result of `function` as a procedure."""
    compiled(function, tuple(without_literals(each.kind) for each in (first, *more)))
    return first.through(caller(function), *more)


def _argument(number: int, name: str, kind: Any) -> Value:
    def emit(site: Site) -> Any:
        decode = site.context.call_conv.decode_arguments
        return decode(site.builder, (*site.kinds, ARENA), site.builder.function)[number]

    return Value(name, kind, emit)


@functools.cache
def _result(overload: Callable[..., Value], kinds: tuple[Any, ...]) -> Value:
    names = inspect.signature(overload).parameters
    return overload(*map(_argument, itertools.count(), names, kinds))


def signature_of_call(operation: Any, overload: Any, *args: Any, **kws: Any) -> Any:
    """`overload` has the parameters of `operation`, without their defaults."""
    try:
        given = inspect.signature(operation).bind(*args, **kws).arguments
    except TypeError as error:
        raise TypeError(f"{operation.__name__}(): {error}") from None
    # Numba misplaces keyword-only arguments.
    parameters = inspect.signature(operation).parameters.values()
    plain = [each.replace(kind=each.POSITIONAL_OR_KEYWORD) for each in parameters]
    kinds = tuple(_given(given.get(each.name, types.Omitted(each.default))) for each in plain)
    return _result(overload, kinds).kind(*kinds).replace(pysig=inspect.Signature(plain))


def _given(kind: Any) -> Any:
    if isinstance(kind, types.Omitted):
        return cpu_target.typing_context.resolve_value_type_prefer_literal(kind.value)
    return kind


def lower_call(overload: Callable[..., Value], site: Site, *args: Any) -> Any:
    """The call gets a function of its own, which the first error ends even in a user's `try`."""
    module, convention = site.builder.module, site.context.call_conv
    shape = convention.get_function_type(site.result, (*site.kinds, ARENA))
    function = ir.Function(module, shape, module.get_unique_name("numbakit.call"))
    function.linkage = "internal"
    function.attributes.add("alwaysinline")
    inner = site._replace(builder=ir.IRBuilder(function.append_basic_block("entry")))
    inner.builder.branch(body := function.append_basic_block("body"))
    inner.builder.position_at_end(body)
    value = _result(overload, site.kinds).emit(inner)
    result = site.context.get_return_value(inner.builder, site.result, value)
    convention.return_value(inner.builder, result)
    with new_arena(site) as arena:
        outcome = call_with_arena(site, function, args, arena)
    return unless_failed(site, *outcome)
