"""Calls to procedures, in code that Numba may cache for a user and load in another process.

Such code calls symbols which that process has yet to define. Numba pickles, with a function, the
*environment* of every global in its code whose name has a certain prefix, and unpickles those
before it links the code. A `_Link` poses as one, so unpickling it defines its symbol.
"""

import functools
import pickle
from typing import Any

from numba.core import cgutils
from numba.core.environment import Environment

from numbakit.compiler.cache import SOURCE_HASH
from numbakit.compiler.primitives import Site

_PREFIX = "_ZN08NumbaEnv."


class _Link:
    def __init__(self, symbol: str, recipe: bytes) -> None:
        self.symbol, self.recipe, self.env_name = symbol, recipe, _PREFIX + symbol
        Environment._memo[self.env_name] = self

    def can_cache(self) -> bool:
        return True

    def __reduce__(self) -> tuple[Any, ...]:
        return relink, (SOURCE_HASH, self.symbol, self.recipe)


_link = functools.cache(_Link)  # Numba's references are weak


def relink(source_hash: str, *link: Any) -> _Link:
    """Users' cache files name this function, so it must keep its name and its first argument."""
    if source_hash != SOURCE_HASH:
        # Numba takes an OSError for a missing file, and compiles the function again.
        raise OSError("this code was compiled with another version of numbakit")
    symbol, recipe = link
    pickle.loads(recipe)()  # only now, since another version's may name what this one lacks
    return _link(symbol, recipe)


def declare(site: Site, symbol: str, recipe: bytes, signature: Any) -> Any:
    """A function for this module to call. `recipe` is the pickle of what defines its symbol."""
    site.context.declare_env_global(site.builder.module, _link(symbol, recipe).env_name)
    return cgutils.get_or_insert_function(site.builder.module, signature, symbol)


def calls_procedures(library: Any) -> bool:
    """Whether a compiled function does, itself or through any that it calls."""
    library._ensure_finalized()
    return any(each.name.startswith(_PREFIX) for each in library._final_module.global_variables)
