"""The memory of one call from `@njit`, which is all released when the call ends, however it ends.

Every procedure takes the arena as a hidden last argument. It begins on the stack. What it holds
beyond that is a chain of *nodes*: the address of the node before, then a reference of Numba's.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

from numba import types
from numba.core import cgutils

from numbakit.compiler.pointer import CACHE_LINE, Pointer
from numbakit.compiler.primitives import WORD, Site, primitive

ARENA = Pointer(types.int64)
_CURSOR, _LIMIT, _LAST_NODE = range(3)
_STACK_WORDS, _BLOCK_BYTES = 2048, 16 << 10


def arena_of(site: Site) -> Any:
    return site.builder.function.args[-1]


def _field(site: Site, number: int) -> Any:
    return site.at(arena_of(site), number)


def _chain(site: Site, node: Any, owner: Any) -> None:
    builder, words = site.builder, site.builder.inttoptr(node, WORD.as_pointer())
    builder.store(builder.load(_field(site, _LAST_NODE)), words)
    builder.store(builder.ptrtoint(owner, WORD), site.at(words, 1))
    builder.store(node, _field(site, _LAST_NODE))


def hold(site: Site, owner: Any) -> None:
    """Take over a reference."""
    _chain(site, reserve(site, WORD(16)), owner)


@primitive(lambda _: types.UniTuple(types.int64, 2)(types.int64))
def new_block(site: Site, size: Any) -> Any:
    """The address of `size` bytes on a cache line, and their owner, which may outlive the call."""
    builder, nrt = site.builder, site.context.nrt
    owner = nrt.meminfo_alloc_aligned(builder, builder.add(size, WORD(CACHE_LINE)), CACHE_LINE)
    node = builder.ptrtoint(nrt.meminfo_data(builder, owner), WORD)
    _chain(site, node, owner)
    address = builder.add(node, WORD(CACHE_LINE))
    return cgutils.pack_array(builder, [address, builder.ptrtoint(owner, WORD)])


def reserve(site: Site, size: Any) -> Any:
    """The address of `size` bytes, which are whole words."""
    builder, cursor, limit = site.builder, _field(site, _CURSOR), _field(site, _LIMIT)
    is_full = builder.icmp_unsigned(
        ">", builder.add(builder.load(cursor), size), builder.load(limit)
    )
    with cgutils.if_unlikely(builder, is_full):
        room = builder.add(size, WORD(_BLOCK_BYTES))
        builder.store(builder.extract_value(new_block(site, room), 0), cursor)
        builder.store(builder.add(builder.load(cursor), room), limit)
    address = builder.load(cursor)
    builder.store(builder.add(address, size), cursor)
    return address


@contextlib.contextmanager
def new_arena(site: Site) -> Iterator[Any]:
    builder = site.builder
    if "numbakit_arena" not in vars(builder.function):  # calls never nest, so they share one
        builder.function.numbakit_arena = cgutils.alloca_once(builder, WORD, size=_STACK_WORDS)
    arena = builder.function.numbakit_arena
    last_node = site.at(arena, _LAST_NODE)
    for field, offset in ((_CURSOR, _LAST_NODE + 1), (_LIMIT, _STACK_WORDS)):
        builder.store(builder.ptrtoint(site.at(arena, offset), WORD), site.at(arena, field))
    builder.store(WORD(0), last_node)
    yield arena
    with walking(site, last_node) as node:
        owner = builder.inttoptr(builder.load(site.at(node, 1)), cgutils.voidptr_t)
        site.context.nrt.decref(builder, types.MemInfoPointer(types.voidptr), owner)


@contextlib.contextmanager
def walking(site: Site, cursor: Any) -> Iterator[Any]:
    """A loop over a chain, from the node that `cursor` names, which moves on before each turn."""
    builder = site.builder
    test, body, done = (builder.append_basic_block(name) for name in ("test", "body", "done"))
    builder.branch(test)
    builder.position_at_end(test)
    node = builder.inttoptr(builder.load(cursor), WORD.as_pointer())
    builder.cbranch(cgutils.is_null(builder, node), done, body)
    builder.position_at_end(body)
    builder.store(builder.load(node), cursor)
    yield node
    builder.branch(test)
    builder.position_at_end(done)
