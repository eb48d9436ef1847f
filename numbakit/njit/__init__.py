"""The operations and streams inside users' `@njit` functions: their typing and unboxing.

This module only tells Numba about them. The others are imported when it first meets one.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from numba.extending import typeof_impl

from numbakit.compiler.primitives import Site, import_typed, typed_late
from numbakit.core.lazy import lazy
from numbakit.ops import bags, gather, gemm, scatter, slicing, split, tile
from numbakit.rnn.streams import Stream

OPERATIONS: tuple[Callable[..., Any], ...] = (
    gather.gather,
    gather.gather_grad,
    scatter.scatter,
    scatter.scatter_add,
    bags.gather_reduce,
    bags.gather_reduce_grad,
    slicing.strided_slice,
    slicing.strided_slice_grad,
    slicing.strided_slice_assign,
    tile.tile,
    tile.tile_grad,
    split.split,
    split.concat,
    gemm.gemm,
)


@functools.cache
def _load(name: str, package: str = __name__) -> Any:
    return import_typed(f"{package}.{name}")


def _register(operation: Callable[..., Any], module: str) -> None:
    """The overload is the function of the same name in that module."""

    def overload() -> Any:
        return getattr(_load(module), operation.__name__)

    def values() -> Any:
        return _load("values", "numbakit.compiler")

    def signature_for(*args: Any, **kws: Any) -> Any:
        return values().signature_of_call(operation, overload(), *args, **kws)

    def emit(site: Site, *args: Any) -> Any:
        return values().lower_call(overload(), site, *args)

    typed_late(operation, signature_for, emit)


for _operation in OPERATIONS:
    _is_lookup = _operation.__name__.startswith(("gather", "scatter"))
    _register(_operation, "lookups" if _is_lookup else "operations")
for _operation in (
    Stream.step,
    Stream.__call__,
    Stream.reset,
    Stream._get_state,
    Stream._set_state,
):
    _register(_operation, "stepping")


@typeof_impl.register(type(np.s_))
def _typeof_key_maker(maker: Any, context: Any) -> Any:
    """Numba does not know `np.s_`, the usual way to write a key."""
    return _load("indexing").KEY_MAKER if maker is np.s_ else None


def _numba_type_(stream: Stream) -> Any:
    return _load("stepping").type_of(stream)


def _framed(stream: Stream) -> Any:
    return _load("streaming").framed(stream)


# Numba reads these at every call, so each stream keeps its own.
for _attribute in (_numba_type_, _framed):
    setattr(Stream, _attribute.__name__, lazy(_attribute))
