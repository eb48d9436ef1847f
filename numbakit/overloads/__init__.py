"""The operations and streams inside users' `@njit` functions.

This module only tells Numba about them. The others are imported when it first meets one.
"""

import functools
import importlib
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
from numba import types
from numba.core.registry import cpu_target
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import lower_builtin, typeof_impl

Operation = TypeVar("Operation", bound=Callable[..., Any])


@functools.cache
def load(name: str) -> Any:
    """A module of this package, whose types the function that Numba is compiling can then use."""
    module = importlib.import_module(f"{__name__}.{name}")
    cpu_target.typing_context.refresh()
    cpu_target.target_context.refresh()
    return module


def compilable(operation: Operation) -> Operation:
    """Let compiled code call `operation`, as the overload of the same name says."""

    class Typing(AbstractTemplate):
        key, prefer_literal = operation, True

        def generic(self, args: Any, kws: Any) -> Any:
            return load("operations").signature_of(operation, args, kws)

    infer_global(operation, types.Function(Typing))

    @lower_builtin(operation, types.VarArg(types.Any))
    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return load("operations").lower_call(operation, context, builder, signature, args)

    return operation


@typeof_impl.register(type(np.s_))
def _typeof_key_maker(maker: Any, context: Any) -> Any:
    """Numba does not know `np.s_`, the usual way to write a key."""
    return load("keys").KEY_MAKER if maker is np.s_ else None
