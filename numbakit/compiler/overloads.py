"""Telling Numba about the functions that users' compiled code may call, at no cost until one is."""

import functools
from collections.abc import Callable
from typing import Any

from numbakit.compiler.primitives import Site, import_typed, typed_late
from numbakit.core.marks import Function

_load = functools.cache(import_typed)


def overloads(module: str) -> Any:
    return _load(f"numbakit.njit.{module}")


def overloaded_in(module: str) -> Callable[[Function], Function]:
    """A function's overload is the one of the same name in that module of `njit`."""

    def register(operation: Function) -> Function:
        def overload() -> Any:
            return getattr(overloads(module), operation.__name__)

        def signature_for(*args: Any, **kws: Any) -> Any:
            return _values().signature_of_call(operation, overload(), *args, **kws)

        def emit(site: Site, *args: Any) -> Any:
            return _values().lower_call(overload(), site, *args)

        typed_late(operation, signature_for, emit)
        return operation

    return register


def _values() -> Any:
    return _load("numbakit.compiler.values")
