"""Addresses of routines, in code that Numba may cache for a user and load in another process.

Such code calls symbols which that process has yet to define. Numba pickles, with a function, the
*environment* of every global in its code whose name has a certain prefix, and unpickles those
before it links the code. A `_Link` poses as one, so unpickling it defines its symbol.
"""

import functools
import importlib
from collections.abc import Callable
from typing import Any, Protocol

from llvmlite import ir
from numba.core import cgutils
from numba.core.environment import Environment
from numba.extending import intrinsic

from numbakit.cpu.cache import SOURCE_HASH
from numbakit.cpu.jit import Recipe, frame_type

_WORD = ir.IntType(64)


class Linkable(Protocol):
    @property
    def symbol(self) -> str: ...

    @property
    def recipe(self) -> Recipe: ...


class _Link:
    def __init__(self, symbol: str, recipe: Recipe) -> None:
        self.symbol, self.recipe, self.env_name = symbol, recipe, f"_ZN08NumbaEnv.{symbol}"
        Environment._memo[self.env_name] = self

    def can_cache(self) -> bool:
        return True

    def __reduce__(self) -> tuple[Any, ...]:
        return relink, (SOURCE_HASH, self.symbol, *self.recipe)


_link = functools.cache(_Link)  # Numba's references are weak


def relink(source_hash: str, *link: Any) -> _Link:
    """Users' cache files name this function, so it must keep its name and its first argument."""
    if source_hash != SOURCE_HASH:
        # Numba takes an OSError for a missing file, and compiles the function again.
        raise OSError("this code was compiled with another version of numbakit")
    symbol, module, name, variant = link
    getattr(importlib.import_module(module), name)(*variant)
    return _link(symbol, (module, name, variant))


def declare(context: Any, builder: Any, target: Linkable, signature: Any) -> Any:
    """The function `target`, for this module to call."""
    context.declare_env_global(builder.module, _link(target.symbol, target.recipe).env_name)
    return cgutils.get_or_insert_function(builder.module, signature, target.symbol)


def constant_words(context: Any, builder: Any, values: tuple[Any, ...]) -> Any:
    """A pointer to a word for each value: an integer, or the address of a routine or a tuple."""

    def word(value: Any) -> Any:
        if isinstance(value, int):
            return _WORD(int(value))
        if hasattr(value, "symbol"):
            opaque = ir.FunctionType(ir.VoidType(), [])
            return declare(context, builder, value, opaque).ptrtoint(_WORD)
        return constant_words(context, builder, value).ptrtoint(_WORD)

    words = ir.Constant.literal_array(list(map(word, values)))
    return cgutils.global_constant(builder, "words", words).bitcast(_WORD.as_pointer())


def constant(make: Callable[[], Any]) -> Any:
    """Let compiled code call `make` for a frame. It runs when that code is compiled."""

    @intrinsic
    def frame(typer: Any) -> Any:
        values = make()

        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            return constant_words(context, builder, values)

        return frame_type(type(values))(), emit

    return frame
