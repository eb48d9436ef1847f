"""How CPU code is compiled: the one place for JIT options.

A *helper* is compiled into each of its callers. A *routine* is compiled once, on first use, and
called by address: Numba would otherwise optimise a callee again in every caller above it, which
multiplies the time to compile.
"""

import contextlib
import functools
import gc
import re
import typing
from collections.abc import Callable, Iterator, Sequence
from typing import Any, cast

import numpy as np
from llvmlite import binding
from numba import types
from numba.core.ccallback import CFunc
from numba.core.registry import CPUDispatcher
from numba.extending import register_jitable, typeof_impl

from numbakit import indexmath
from numbakit.compiler.building import compiled_once
from numbakit.compiler.cache import KernelCache
from numbakit.compiler.frame import Callee, check_fit, hints_of, numba_type, symbol_table
from numbakit.compiler.loading import lasting_function
from numbakit.compiler.pipeline import HelperCompiler, RoutineCompiler
from numbakit.core.marks import Function, Mark

# Kernels never raise and never allocate. There is no fastmath, which would assume away NaN.
# What is not stated would be inherited from a user's function that is being compiled.
OPTIONS = {
    "error_model": "numpy",
    "boundscheck": False,
    "_nrt": False,
    "fastmath": False,
    "forceinline": False,
}
HELPER_OPTIONS = {**OPTIONS, "forceinline": True, "no_cfunc_wrapper": True}


def helper(function: Function) -> Function:
    """Let compiled code call `function`, which stays plain Python."""
    register_jitable(**HELPER_OPTIONS, pipeline_class=HelperCompiler)(function)
    return function


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """Numba makes so many objects that collecting them would take a tenth of its time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class Routine(int):
    """A compiled C function: an address in a job, and a function to code that names it."""

    compiled: Any
    symbol: str
    callee: Callee  # its type as a job's field
    _numba_type_: Any


typeof_impl.register(Routine)(lambda routine, context: routine._numba_type_)


def compile_routine(name: str, function: Any, dtype: np.dtype | None, role: Any = None) -> Routine:
    """`role` is the `Callable[[...], ...]` as which others will call it."""
    *hints, result = hints_of(function).values()
    signature = numba_type(result)(*(numba_type(hint, dtype) for hint in hints))
    if role and isinstance(wanted := typing.get_args(role)[0], list):
        check_fit([numba_type(hint, dtype) for hint in wanted], signature.args)
    # Variants of one closure need names of their own, or their cached symbols could collide.
    function.__name__ = function.__qualname__ = name
    kinds = signature.args, signature.return_type
    compiled: Any = CFunc(function, kinds, {}, OPTIONS, RoutineCompiler)
    compiled._cache = KernelCache(name)
    with collector_paused():
        compiled.compile()
    return _as_routine(name, compiled.address, cast(Any, Callable)[hints, result], dtype, compiled)


def _as_routine(name: str, address: int, hint: Any, dtype: np.dtype | None, owner: Any) -> Routine:
    hints, result = typing.get_args(hint)
    signature = numba_type(result)(*(numba_type(each, dtype) for each in hints))
    routine = Routine(address)
    routine.compiled, routine.symbol = owner, f"numbakit.{name}"
    routine.callee = Callee(hint, dtype)
    routine._numba_type_ = types.ExternalFunction(routine.symbol, signature)
    binding.add_symbol(routine.symbol, routine)
    return routine


def variant_name(specialise: Callable[..., Any], variant: tuple[Any, ...]) -> str:
    parts = (int(each) if isinstance(each, bool) else each for each in variant)  # as cached alike
    return re.sub(r"\W", "_", "_".join(map(str, (specialise.__name__, *parts))))


def routine(specialise: Function) -> Function:
    """Turn a function that makes a closure into one that gives the closure compiled.

    The closure's annotations are its signature, which must be the one that `specialise` declares.
    The arguments of that name the variant; if the first is a dtype, it is what `Items` point to.
    """

    @Mark.REMEMBERED
    @compiled_once
    @functools.wraps(specialise)
    def build(*variant: Any) -> Routine:
        dtype = variant[0] if variant and isinstance(variant[0], np.dtype) else None
        name, role = variant_name(specialise, variant), hints_of(specialise)["return"]
        return compile_routine(name, specialise(*variant), dtype, role)

    return cast(Function, build)


def emitted_routine(hint: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """As `routine`, for `write(name, *variant)`, which gives an `emitting.Function`."""

    def decorate(write: Callable[..., Any]) -> Callable[..., Any]:
        @Mark.REMEMBERED
        @compiled_once
        @functools.wraps(write)
        def build(*variant: Any) -> Routine:
            name = variant_name(write, variant)
            address = lasting_function(name, lambda: write(name, *variant))
            return _as_routine(name, address, hint, None, None)

        return build

    return decorate


def routine_table(routines: Sequence[Any]) -> Any:
    """A function for compiled code from n to `routines[n]`, which all have one signature."""
    (callee,) = {each.callee for each in routines}
    return symbol_table([each.symbol for each in routines], callee)


def entry_point(function: Callable[..., Any], signature: Any, **options: Any) -> Any:
    """Compile `function` for Python to call, with no dispatch on the types of its arguments."""
    # What njit builds, without its switch for NUMBA_DISABLE_JIT: these cannot run as Python.
    options |= {"nopython": True, "no_cfunc_wrapper": True, "error_model": "numpy"}
    dispatcher = CPUDispatcher(
        function, locals={}, targetoptions=options, pipeline_class=RoutineCompiler
    )
    dispatcher._cache = KernelCache(function.__name__)
    _dispatchers.append(dispatcher)
    with collector_paused():
        return dispatcher.compile(signature)


_dispatchers: list[Any] = []  # a dispatcher owns the code of its entry point


for _function in indexmath.IN_KERNELS:
    helper(_function)
