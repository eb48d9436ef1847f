"""Functions for compiled code that are written in LLVM IR."""

import functools
import importlib
from collections.abc import Callable
from typing import Any, NamedTuple

import numba
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import lower_builtin, models, register_model

from numbakit.compiler.versions import guarded
from numbakit.core.marks import Function

WORD = ir.IntType(64)


class Site(NamedTuple):
    """Where Numba is lowering a call, with the types of its arguments and of its result."""

    context: Any
    builder: Any
    kinds: tuple[Any, ...]
    result: Any

    def call(self, name: str, result: Any, *args: Any) -> Any:
        """Call an LLVM intrinsic or a C function by name."""
        signature = ir.FunctionType(result, [arg.type for arg in args])
        function = cgutils.get_or_insert_function(self.builder.module, signature, name)
        return self.builder.call(function, args)

    def llvm_type(self, kind: Any) -> Any:
        return self.context.get_value_type(kind)

    def members(self, kind: Any, value: Any) -> list[tuple[Any, Any]]:
        """The types and values in a tuple, or else the value alone."""
        if not isinstance(kind, types.BaseTuple):
            return [(kind, value)]
        return list(zip(kind, cgutils.unpack_tuple(self.builder, value, len(kind)), strict=True))

    def at(self, pointer: Any, offset: int) -> Any:
        return self.builder.gep(pointer, [WORD(offset)])


def lowering(key: Any, *operands: Any) -> Callable[[Function], Function]:
    """Have `emit(site, *values)` give the code for a call of `key` on such types."""

    def register(emit: Function) -> Function:
        @lower_builtin(key, *operands)
        def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            return emit(Site(context, builder, signature.args, signature.return_type), *values)

        return emit

    return register


def _template(function: Any, signature_for: Callable[..., Any], literal: bool = False) -> Any:
    class Typing(AbstractTemplate):
        key, prefer_literal = function, literal

        def generic(self, args: Any, kws: Any) -> Any:
            return signature_for(*args, **kws)

    return Typing


def primitive(signature_for: Callable[..., Any], literal: bool = False) -> Callable[[Any], Any]:
    """Turn `emit(site, *values)` into a function, whose signature follows from its arguments."""

    def define(emit: Callable[..., Any]) -> Any:
        function = functools.partial(emit)  # of a class that the inliner passes over
        vars(function)["_numba_type_"] = types.Function(_template(function, signature_for, literal))
        lowering(function, types.VarArg(types.Any))(emit)
        return function

    return define


def extending(function: Any, signature_for: Any, *operands: Any) -> Callable[[Function], Function]:
    """As `primitive`, for what an operator or a builtin does to a type of ours."""

    def on_ours(*kinds: Any) -> Any:
        is_ours = len(kinds) == len(operands) and all(map(isinstance, kinds, operands))
        return signature_for(*kinds) if is_ours else None

    infer_global(function)(_template(function, on_ours))
    return lowering(function, *operands)


def typed_late(function: Callable[..., Any], signature_for: Any, emit: Any) -> None:
    """As `primitive`, for a function that Python calls too."""
    # Not through a registry: its module may be imported while Numba is typing a caller.
    kind = types.Function(_template(function, signature_for, literal=True))
    cpu_target.typing_context.insert_global(function, kind)
    lowering(function, types.VarArg(types.Any))(emit)


def represented_by(llvm_type: Callable[[Any, Any], Any]) -> Callable[[Function], Function]:
    """Give a Numba type a single LLVM value, of the type `llvm_type(manager, kind)`."""

    class Model(models.PrimitiveModel):
        def __init__(self, manager: Any, kind: Any) -> None:
            super().__init__(manager, kind, llvm_type(manager, kind))

    def register(kind: Function) -> Function:
        register_model(kind)(Model)
        return kind

    return register


def signature_for_call(function: Any, *kinds: Any) -> Any:
    return numba.typeof(function).get_call_type(cpu_target.typing_context, kinds, {})


def import_typed(name: str) -> Any:
    """A module, whose types the function that Numba is compiling can then use."""
    with guarded():
        module = importlib.import_module(name)
    cpu_target.typing_context.refresh()
    cpu_target.target_context.refresh()
    return module
