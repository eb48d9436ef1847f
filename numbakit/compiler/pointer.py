"""Typed pointers: `p + n`, `p[n]` and `p[n] = x`, counted in elements, at any alignment."""

import operator
from typing import Annotated, Any, TypeAlias

from llvmlite import ir
from numba import types
from numba.core import cgutils

from numbakit.compiler.primitives import WORD, Site, extending, primitive, represented_by

CACHE_LINE = 64

# Annotations for arguments that are arrays in Python and pointers in compiled code.
Bytes: TypeAlias = Annotated[Any, types.uint8]
Ints: TypeAlias = Annotated[Any, types.int64]
Items: TypeAlias = Annotated[Any, "of the dtype that the routine is specialised for"]


@represented_by(lambda manager, kind: manager.lookup(kind.dtype).get_value_type().as_pointer())
class Pointer(types.Type):
    def __init__(self, dtype: Any) -> None:
        self.dtype = dtype
        super().__init__(f"Pointer({dtype})")


@extending(operator.add, lambda p, _: p(p, types.int64), Pointer, types.Integer)
@extending(operator.iadd, lambda p, _: p(p, types.int64), Pointer, types.Integer)
def _moved(site: Site, pointer: Any, count: Any) -> Any:
    return site.builder.gep(pointer, [count])


@extending(operator.getitem, lambda p, _: p.dtype(p, types.int64), Pointer, types.Integer)
def _read(site: Site, pointer: Any, index: Any) -> Any:
    return site.builder.load(_moved(site, pointer, index), align=1)


@extending(
    operator.setitem,
    lambda p, *_: types.void(p, types.int64, p.dtype),
    Pointer,
    *[types.Number] * 2,
)
def _write(site: Site, pointer: Any, index: Any, value: Any) -> None:
    site.builder.store(value, _moved(site, pointer, index), align=1)


@primitive(lambda dtype, count: Pointer(dtype.instance_type)(dtype, count), literal=True)
def stack(site: Site, dtype: Any, count: Any) -> Any:
    """Room for a constant number of elements, until the calling function returns."""
    element = site.llvm_type(site.result.dtype)
    room = cgutils.alloca_once(site.builder, element, size=site.kinds[1].literal_value)
    room.align = CACHE_LINE
    return room


def _retyped(site: Site, _: Any, place: Any) -> Any:
    convert = site.builder.inttoptr if place.type == WORD else site.builder.bitcast
    return convert(place, site.llvm_type(site.result))


# An address, or another pointer: as a pointer to a dtype, and as a frame or a routine of some type.
pointer_to = primitive(lambda dtype, place: Pointer(dtype.instance_type)(dtype, place))(_retyped)
found_at = primitive(lambda kind, place: kind.instance_type(kind, place))(_retyped)


@primitive(lambda pointer: types.int64(pointer))
def address_of(site: Site, pointer: Any) -> Any:
    return site.builder.ptrtoint(pointer, WORD)


@primitive(lambda: types.void())
def keep_rolled(site: Site) -> None:
    """Stop LLVM unrolling the enclosing loop, which costs a short one more than it saves."""
    site.builder.asm(ir.FunctionType(ir.VoidType(), []), "", "", [], side_effect=True)


def _prefetcher(locality: int) -> Any:
    @primitive(lambda pointer: types.void(pointer))
    def fetch(site: Site, pointer: Any) -> None:
        read, level, data = (cgutils.int32_t(flag) for flag in (0, locality, 1))
        at = site.builder.bitcast(pointer, cgutils.voidptr_t)
        site.call("llvm.prefetch.p0", ir.VoidType(), at, read, level, data)

    return fetch


# Each starts fetching a cache line, and is harmless at any address. `prefetch_far` stops short of
# L1, whose few miss buffers would limit how many lines are on their way from memory.
prefetch, prefetch_far = _prefetcher(3), _prefetcher(1)


@primitive(lambda target, source, _: types.void(target, source, types.int64))
def copy_items(site: Site, target: Any, source: Any, count: Any) -> None:
    """C's memcpy, counted in elements."""
    cgutils.raw_memcpy(site.builder, target, source, count, site.kinds[0].dtype.bitwidth // 8)


@primitive(lambda target, _: types.void(target, types.int64))
def zero_items(site: Site, target: Any, count: Any) -> None:
    """C's memset to zero, counted in elements."""
    size = site.builder.mul(count, WORD(site.kinds[0].dtype.bitwidth // 8))
    cgutils.memset(site.builder, target, size, 0)


@primitive(lambda value: value(value))
def swap_bytes(site: Site, value: Any) -> Any:
    return site.builder.bswap(value)
