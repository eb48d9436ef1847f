"""The arguments of a call in compiled code, while only their types are known.

An operation's overload checks these, converts them, and returns the value that is its result.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import numba
from numba import types
from numba.core.registry import cpu_target

from numbakit.cpu.jit import frame_type
from numbakit.cpu.llvm.calls import Typed, call_procedure
from numbakit.cpu.llvm.linking import constant_words
from numbakit.cpu.llvm.views import Out
from numbakit.overloads.procedures import compiled


class Site(NamedTuple):
    """Where Numba is lowering a call."""

    context: Any
    builder: Any
    arguments: dict[str, Any]
    held: list[Typed]  # what the conversions have made


class Value(NamedTuple):
    name: str
    kind: Any  # its Numba type
    emit: Callable[[Site], Any]  # gives a borrowed reference

    def cast(self, kind: Any) -> "Value":
        def emit(site: Site) -> Any:
            return site.context.cast(site.builder, self.emit(site), self.kind, kind)

        return Value(self.name, kind, emit)

    def member(self, number: int, name: str, kind: Any) -> "Value":
        """That of a tuple or a struct."""
        return Value(name, kind, lambda site: site.builder.extract_value(self.emit(site), number))

    def first(self, count: int) -> "Value":
        """A tuple of the first items of a list."""
        signature = self.kind.dtype(self.kind, types.int64)

        def emit(site: Site) -> Any:
            context, builder, values = site.context, site.builder, self.emit(site)
            get = context.get_function(operator.getitem, signature)
            items = [
                get(builder, (values, context.get_constant(types.int64, n))) for n in range(count)
            ]
            site.held.append((kind, context.make_tuple(builder, kind, items)))
            return site.held[-1][1]

        kind = types.UniTuple(self.kind.dtype, count)
        return Value(self.name, kind, emit)

    def through(self, function: Callable[..., Any], *more: "Value") -> "Value":
        """`function(self, *more)`, which Numba compiles for these types."""
        inputs, callee = (self, *more), types.Dispatcher(_jitted(function))
        kinds = tuple(types.unliteral(each.kind) for each in inputs)
        signature = callee.get_call_type(cpu_target.typing_context, kinds, {})

        def emit(site: Site) -> Any:
            args = [each.cast(kind).emit(site) for each, kind in zip(inputs, kinds, strict=True)]
            result = site.context.get_function(callee, signature)(site.builder, args)
            site.held.append((signature.return_type, result))
            return result

        return Value(self.name, signature.return_type, emit)


@functools.cache
def _jitted(function: Callable[..., Any]) -> Any:
    return numba.njit(function, no_cpython_wrapper=True, no_cfunc_wrapper=True)


def argument(name: str, kind: Any) -> Value:
    return Value(name, kind, lambda site: site.arguments[name])


def constant(value: Any) -> Value:
    kind = cpu_target.typing_context.resolve_value_type(value)
    return Value(
        "", kind, lambda site: site.context.get_constant_generic(site.builder, kind, value)
    )


def frame(values: Any) -> Value:
    """A NamedTuple of integers and routines."""
    kind = frame_type(type(values))
    return Value("", kind, lambda site: constant_words(site.context, site.builder, values))


def packed(name: str, values: list[Value]) -> Value:
    kind = types.Tuple([value.kind for value in values])

    def emit(site: Site) -> Any:
        return site.context.make_tuple(site.builder, kind, [value.emit(site) for value in values])

    return Value(name, kind, emit)


def new_array(dtype: Any, rank: int) -> Value:
    """For a procedure to make, as its `Out`."""
    return Value("", types.Array(dtype, rank, "C"), lambda site: None)


def call(function: Callable[..., Any], *inputs: Value) -> Value:
    """What a procedure returns or, if it ends with an `Out`, that array."""
    procedure = compiled(function)
    procedure.load()
    kind = inputs[-1].kind if procedure.hints[-1] is Out else procedure.signature.return_type

    def emit(site: Site) -> Any:
        inner = site._replace(held=[])
        given = [(each.kind, each.emit(inner)) for each in inputs]
        result = call_procedure(site.context, site.builder, procedure, given, inner.held)
        site.held.append((kind, result))
        return result

    return Value("", kind, emit)


def lower(result: Value, context: Any, builder: Any, arguments: dict[str, Any]) -> Any:
    """Emit the code for a result, and give a new reference to it."""
    site = Site(context, builder, arguments, [])
    value = result.emit(site)
    if site.held and site.held[-1][1] is value:
        site.held.pop()
    else:
        context.nrt.incref(builder, result.kind, value)
    for each in site.held:
        context.nrt.decref(builder, *each)
    return value
