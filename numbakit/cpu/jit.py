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
from collections.abc import Callable, Iterator
from typing import Annotated, Any, TypeAlias

import numba
import numpy as np
from llvmlite import binding
from numba import types
from numba.core.ccallback import CFunc
from numba.core.registry import CPUDispatcher
from numba.extending import register_jitable, typeof_impl

from numbakit import indexmath
from numbakit.cpu.building import Function, compiled_once
from numbakit.cpu.cache import KernelCache
from numbakit.cpu.llvm.frame import Frame
from numbakit.cpu.llvm.pointer import Pointer

Address: TypeAlias = Annotated[Any, "a routine, which compiled code sees as its address"]
Recipe = tuple[str, str, tuple[Any, ...]]  # a module, a function in it, and its arguments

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
    register_jitable(**HELPER_OPTIONS)(function)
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


class Routine:
    """A compiled C function. Compiled code calls it as it would any function."""

    def __init__(
        self, name: str, function: Callable[..., Any], dtype: np.dtype | None, recipe: Recipe
    ) -> None:
        *args, result = (numba_type(hint, dtype) for hint in hints_of(function).values())
        # Variants of one closure need names of their own, or their cached symbols could collide.
        function.__name__ = function.__qualname__ = name
        compiled: Any = CFunc(function, (tuple(args), result), {}, OPTIONS)
        compiled._cache = KernelCache(name)
        with collector_paused():
            compiled.compile()
        self.compiled, self.recipe = compiled, recipe
        self.address: int = compiled.address
        self.symbol = f"numbakit.{name}"
        self.numba_type = types.ExternalFunction(self.symbol, result(*args))
        binding.add_symbol(self.symbol, self.address)

    if typing.TYPE_CHECKING:

        def __call__(self, *args: Any) -> Any: ...


@typeof_impl.register(Routine)
def _typeof_routine(routine: Routine, context: Any) -> Any:
    return routine.numba_type


def routine(specialise: Callable[..., Callable[..., Any]]) -> Callable[..., Routine]:
    """Turn a function that makes a closure into one that gives the closure compiled.

    The closure's annotations are its signature. The arguments of `specialise` name the variant;
    if the first is a dtype, it is what `Items` point to.
    """

    @compiled_once
    @functools.wraps(specialise)
    def build(*variant: Any) -> Routine:
        name = re.sub(r"\W", "_", "_".join(map(str, (specialise.__name__, *variant))))
        dtype = variant[0] if variant and isinstance(variant[0], np.dtype) else None
        recipe = specialise.__module__, specialise.__name__, variant
        return Routine(name, specialise(*variant), dtype, recipe)

    return build


def entry_point(function: Callable[..., Any], signature: Any, **options: Any) -> Any:
    """Compile `function` for Python to call, with no dispatch on the types of its arguments."""
    # What njit builds, without its switch for NUMBA_DISABLE_JIT: these cannot run as Python.
    options |= {"nopython": True, "no_cfunc_wrapper": True, "error_model": "numpy"}
    dispatcher = CPUDispatcher(function, locals={}, targetoptions=options)
    dispatcher._cache = KernelCache(function.__name__)
    _dispatchers.append(dispatcher)
    with collector_paused():
        return dispatcher.compile(signature)


_dispatchers: list[Any] = []  # a dispatcher owns the code of its entry point


def hints_of(annotated: Any) -> dict[str, Any]:
    return typing.get_type_hints(annotated, include_extras=True)


def numba_type(hint: Any, dtype: np.dtype | None) -> Any:
    plain = {int: types.int64, bool: types.int64, float: types.float64, type(None): types.void}
    if hint in plain:
        return plain[hint]
    if hint == Address:
        return types.int64
    if hint == indexmath.Axes:
        return Pointer(types.int64)
    if typing.get_origin(hint) is Annotated:
        (element,) = hint.__metadata__
        return Pointer(numba.from_dtype(dtype) if isinstance(element, str) else element)
    return frame_type(hint, dtype)


def frame_type(record: type, dtype: np.dtype | None = None) -> Frame:
    """The type that a NamedTuple has in compiled code."""
    fields = {field: numba_type(hint, dtype) for field, hint in hints_of(record).items()}
    return Frame(record.__name__, fields)


for _function in (
    indexmath.resolve_index,
    indexmath.locate,
    indexmath.inner_strides,
    indexmath.ceil_div,
    indexmath.share,
):
    helper(_function)
