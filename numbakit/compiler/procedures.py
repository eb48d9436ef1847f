"""A *procedure* is a compiled function that may raise, and allocate in its caller's arena.

Its arrays are `View`s, so it is compiled once for every rank and dtype and kept in numbakit's
cache. All that a user's function compiles is the call.
"""

import functools
import hashlib
import inspect
import operator
import pickle
import typing
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from llvmlite import binding
from numba import types
from numba.core import cgutils
from numba.core.compiler import CompilerBase, DefaultPassBuilder
from numba.core.compiler_machinery import FunctionPass, register_pass
from numba.core.registry import CPUDispatcher
from numba.core.untyped_passes import InlineClosureLikes, TranslateByteCode

from numbakit.compiler import workers  # noqa: F401
from numbakit.compiler.arena import ARENA, arena_of
from numbakit.compiler.building import compiled_once
from numbakit.compiler.cache import KernelCache
from numbakit.compiler.frame import Callee, call_routine, hints_of, numba_type
from numbakit.compiler.inlining import Inliner
from numbakit.compiler.jit import OPTIONS, collector_paused
from numbakit.compiler.linking import declare
from numbakit.compiler.lists import List, without_literals
from numbakit.compiler.memo import recall, remembering
from numbakit.compiler.primitives import Site, import_typed, primitive, signature_for_call
from numbakit.compiler.views import VIEW
from numbakit.core.marks import Function, Mark

_OPTIONS = {**OPTIONS, "_nrt": True, "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
_BACKEND_METHODS: dict[str, Any] = {}
_STAND_INS: dict[Any, Any] = {}


def stand_in(original: Any) -> Callable[[Function], Function]:
    """Have compiled code call a function in place of `original`."""
    return lambda function: _STAND_INS.setdefault(original, function)


def run_on(backend: Any, methods: Iterable[str]) -> None:
    """In compiled code, whatever has a method of one of these names is `backend`."""
    _BACKEND_METHODS.update({name: getattr(backend, name) for name in methods})


class Procedure(NamedTuple):
    symbol: str
    recipe: bytes
    address: int
    result: Any  # its Numba type
    dispatcher: Any  # which owns the code


@compiled_once
def compiled(function: Callable[..., Any], kinds: tuple[Any, ...]) -> Procedure:
    name = f"{function.__module__}.{function.__qualname__}"
    symbol = f"{name}.{hashlib.sha256(repr(kinds).encode()).hexdigest()[:12]}"
    options = _OPTIONS | {"nopython": True}
    dispatcher = CPUDispatcher(inspect.unwrap(function), {}, options, _Compiler)
    dispatcher._cache = KernelCache(symbol)
    with collector_paused():
        dispatcher.compile((*kinds, ARENA))
    (code,) = dispatcher.overloads.values()
    address = code.library.get_pointer_to_function(code.fndesc.llvm_func_name)
    binding.add_symbol(symbol, address)
    recipe = pickle.dumps(_finder(function, kinds))
    return Procedure(symbol, recipe, address, code.signature.return_type, dispatcher)


def _finder(function: Callable[..., Any], kinds: tuple[Any, ...]) -> Callable[[], int]:
    """What gives a procedure's address in any process, where the stand-ins may be missing yet."""
    modules = sorted({each.__module__ for each in _STAND_INS.values() if inspect.isfunction(each)})
    return functools.partial(_address, modules, function, kinds)


def _address(modules: list[str], function: Callable[..., Any], kinds: tuple[Any, ...]) -> int:
    for module in modules:
        import_typed(module)
    return compiled(function, kinds).address


def call_with_arena(site: Site, function: Any, args: Sequence[Any], arena: Any) -> tuple[Any, Any]:
    """The status and the result."""
    kinds = *site.kinds, ARENA
    return site.context.call_conv.call_function(
        site.builder, function, site.result, kinds, [*args, arena]
    )


def unless_failed(site: Site, status: Any, result: Any) -> Any:
    with cgutils.if_unlikely(site.builder, status.is_error):
        site.context.call_conv.return_status_propagate(site.builder, status)
    return result


def _declared_type(hint: Any) -> Any:
    """That of an `Array`, a number, or lists and records of those."""
    if typing.get_origin(hint) is list:
        return List(_declared_type(*typing.get_args(hint)))
    if hasattr(hint, "_fields"):
        return types.BaseTuple.from_types(list(map(_declared_type, hints_of(hint).values())), hint)
    return VIEW if hint is Any else numba_type(hint)


@functools.cache
def caller(function: Callable[..., Any]) -> Any:
    """What compiled code calls in place of a procedure. A string stays a constant within it."""
    is_deferred = vars(function).get("mark") is Mark.DEFERRED

    def signature_for(*given: Any) -> Any:
        kinds = tuple(
            k if isinstance(k, types.StringLiteral) else without_literals(k) for k in given
        )
        if "ArenaList(None)" in repr(kinds):  # Numba asks again when it knows the items
            return None
        if is_deferred:
            return _declared_type(hints_of(function)["return"])(*kinds)
        return compiled(function, kinds).result(*kinds)

    @primitive(signature_for, literal=True)
    def call(site: Site, *args: Any) -> Any:
        shape = site.context.call_conv.get_function_type(site.result, (*site.kinds, ARENA))
        if is_deferred:
            find = _finder(function, site.kinds)
            address = recall(find, site._replace(kinds=()))
            callee = site.builder.inttoptr(address, shape.as_pointer())
        else:
            symbol, recipe, *_ = compiled(function, site.kinds)
            callee = declare(site, symbol, recipe, shape)
        return unless_failed(site, *call_with_arena(site, callee, args, arena_of(site)))

    return call


def _call_signature(callee: Any, *kinds: Any) -> Any:
    if isinstance(callee, Callee):
        return callee.get_call_type(None, kinds, {}).as_function()
    return signature_for_call(caller(callee.instance_class.__call__), callee, *kinds)


@stand_in(operator.call)
@primitive(_call_signature)
def _call_value(site: Site, *args: Any) -> Any:
    """A routine, or a record's `__call__`."""
    if isinstance(callee := site.kinds[0], Callee):
        return call_routine(site, *args)
    return caller(callee.instance_class.__call__).func(site, *args)


def _replacement(function: Any) -> Any:
    """What the inliner puts in place of a function, by its stand-in and its mark."""
    function = _STAND_INS.get(function, function)
    mark = getattr(function, "mark", None)
    if mark is Mark.REMEMBERED:
        return remembering(function)
    return caller(function) if mark in (Mark.PROCEDURE, Mark.DEFERRED) else function


@register_pass(mutates_CFG=False, analysis_only=False)
class _TakeArena(FunctionPass):
    _name = "numbakit_take_arena"

    def __init__(self) -> None:
        FunctionPass.__init__(self)

    def run_pass(self, state: Any) -> bool:
        state.func_ir.arg_count += 1
        state.func_ir.arg_names = (*state.func_ir.arg_names, "$arena")
        return True


@register_pass(mutates_CFG=True, analysis_only=False)
class _Inline(_TakeArena):
    _name = "numbakit_inline"

    def run_pass(self, state: Any) -> bool:
        Inliner(state.func_ir, state.args, _replacement, _BACKEND_METHODS).run()
        return True


class _Compiler(CompilerBase):
    def define_pipelines(self) -> list[Any]:
        passes = DefaultPassBuilder.define_nopython_pipeline(self.state)
        passes.add_pass_after(_TakeArena, TranslateByteCode)
        passes.add_pass_after(_Inline, InlineClosureLikes)
        passes.finalize()
        return [passes]
