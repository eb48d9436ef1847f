"""A *procedure* is a routine that may raise and allocate, and that inlines the planners it calls.

Its arrays are `View`s, so it is compiled once for every rank and dtype and kept in numbakit's
cache. All that a user's function compiles is the call.
"""

import typing
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from llvmlite import binding
from numba import types
from numba.core.registry import CPUDispatcher
from numba.extending import intrinsic

from numbakit.cpu import jit
from numbakit.cpu.building import Function, shielded
from numbakit.cpu.cache import KernelCache
from numbakit.cpu.llvm.calls import Key, call_procedure
from numbakit.cpu.llvm.lists import StackList
from numbakit.cpu.llvm.views import Out, Scratch, View, Views
from numbakit.ops.strided import SumPlan
from numbakit.overloads import load
from numbakit.overloads.inlining import InliningCompiler, stand_in

_BY_VALUE = View, Views, Out, Scratch, SumPlan  # any other NamedTuple is a frame
_OPTIONS = {
    **jit.OPTIONS,
    "_nrt": True,
    "nopython": True,
    "no_cpython_wrapper": True,
    "no_cfunc_wrapper": True,
}


class Procedure:
    """Its annotations are its signature."""

    def __init__(self, function: Callable[..., Any]) -> None:
        *self.hints, result = jit.hints_of(function).values()
        self.signature = _numba_type(result)(*map(_numba_type, self.hints))
        self.symbol = f"{function.__module__}.{function.__name__}"
        self.recipe = __name__, "_loaded", (function.__module__, function.__name__)
        self._function, self._dispatcher = function, None
        _procedures[self.symbol] = self

    @shielded
    def load(self) -> None:
        if self._dispatcher is None:
            dispatcher = CPUDispatcher(self._function, {}, _OPTIONS, InliningCompiler)
            dispatcher._cache = KernelCache(self.symbol)
            with jit.collector_paused():
                dispatcher.compile(self.signature)
            (compiled,) = dispatcher.overloads.values()
            address = compiled.library.get_pointer_to_function(compiled.fndesc.llvm_func_name)
            binding.add_symbol(self.symbol, address)
            self._dispatcher = dispatcher  # which owns the code

    def caller(self) -> Any:
        """What compiled code calls."""

        @intrinsic
        def call(typer: Any, *args: Any) -> Any:
            self.load()
            kinds = types.StarArgTuple.from_types(args)

            def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
                given = [(kind, builder.extract_value(values[0], n)) for n, kind in enumerate(args)]
                return call_procedure(context, builder, self, given)

            return self.signature.return_type(kinds), emit

        return call


_procedures: dict[str, Procedure] = {}


def _loaded(module: str, name: str) -> None:
    load("operations")
    _procedures[f"{module}.{name}"].load()


def load_all() -> None:
    load("operations")
    for each in _procedures.values():
        each.load()


def procedure(function: Function) -> Function:
    """Let compiled code call `function` as a procedure. It stays as it is for Python."""
    stand_in(function, Procedure(function).caller())
    return function


def compiled(function: Callable[..., Any]) -> Procedure:
    return _procedures[f"{function.__module__}.{function.__name__}"]


def _numba_type(hint: Any) -> Any:
    origin, members = typing.get_origin(hint), typing.get_args(hint)
    if hint in _BY_VALUE:
        return types.BaseTuple.from_types(list(map(_numba_type, jit.hints_of(hint).values())), hint)
    if hint == Key:
        return _numba_type(members[0])
    if origin in (list, Sequence):
        return StackList(_numba_type(members[0]))
    if origin is tuple:
        return types.Tuple(list(map(_numba_type, members)))
    special = {bool: types.boolean, int | None: types.Optional(types.int64), NoReturn: types.void}
    return special[hint] if hint in special else jit.numba_type(hint, None)
