"""How a job reaches a kernel: a Python tuple is flattened to the words of a frame.

An array gives its data pointer, a number its value, and a nested tuple its own words. No array is
typed or checked on the way, so a call costs a fraction of a microsecond, and one launcher serves
every kernel. A job that serves many calls is `kept`, and goes by its address.
"""

import array
import ctypes
from typing import Any

import numpy as np
from llvmlite import binding
from numba.core import cgutils
from numba.extending import NativeValue, unbox

from numbakit.compiler.frame import Frame
from numbakit.compiler.primitives import WORD, Site

MAX_WORDS = 4096
# A Python object's header ends with its type, and an array's data pointer comes next.
_TYPE_OFFSET, _DATA_OFFSET = object.__basicsize__ - 8, object.__basicsize__
_TUPLE_SUBCLASS_FLAG = 1 << 26

binding.add_symbol("numbakit.ndarray", id(np.ndarray))


@unbox(Frame)
def _flatten(frame: Frame, outer: Any, unboxer: Any) -> Any:
    site = Site(unboxer.context, unboxer.builder, (), frame)
    builder, python = site.builder, unboxer.pyapi
    words = cgutils.alloca_once(builder, WORD, size=MAX_WORDS)
    cursor = cgutils.alloca_once_value(builder, words)

    def word_at(item: Any, offset: int) -> Any:
        return builder.load(cgutils.pointer_add(builder, item, offset, WORD.as_pointer()))

    def has_type(item: Any, symbol: str) -> Any:
        wanted = builder.ptrtoint(python.get_c_object(symbol), WORD)
        return builder.icmp_unsigned("==", word_at(item, _TYPE_OFFSET), wanted)

    def is_tuple(item: Any) -> Any:
        kind = builder.inttoptr(word_at(item, _TYPE_OFFSET), python.pyobj)
        flags = site.call("PyType_GetFlags", python.ulong, kind)
        return cgutils.is_true(builder, builder.and_(flags, flags.type(_TUPLE_SUBCLASS_FLAG)))

    def push(word: Any) -> None:
        at = builder.load(cursor)
        builder.store(word, at)
        builder.store(builder.gep(at, [WORD(1)]), cursor)

    def push_number(item: Any) -> None:
        with builder.if_else(has_type(item, "PyFloat_Type")) as (real, integer):
            with real:
                push(builder.bitcast(python.float_as_double(item), WORD))
            with integer:
                push(python.long_as_longlong(item))

    def push_members(members: Any, nested: bool) -> None:
        with cgutils.for_range(builder, python.tuple_size(members)) as loop:
            item = site.call("PyTuple_GetItem", python.pyobj, members, loop.index)
            with builder.if_else(has_type(item, "numbakit.ndarray")) as (data, other):
                with data:
                    push(word_at(item, _DATA_OFFSET))
                with other:
                    push_number(item) if nested else push_number_or_members(item)

    def push_number_or_members(item: Any) -> None:
        with builder.if_else(is_tuple(item)) as (members, number):
            with members:
                push_members(item, nested=True)
            with number:
                push_number(item)

    with builder.if_else(is_tuple(outer), likely=True) as (members, address):
        with members:
            push_members(outer, nested=False)
            builder.store(words, cursor)
        with address:
            builder.store(builder.bitcast(python.long_as_voidptr(outer), words.type), cursor)
    return NativeValue(builder.load(cursor), is_error=python.c_api_error())


class _Address(int):
    owners: Any


def kept(values: Any) -> Any:
    """The address of the words of nested tuples and lists of integers and arrays.

    They stay, with all that they point to, for as long as the address does.
    """
    words = array.array("q", _words(values, []))
    address = _Address(words.buffer_info()[0])
    address.owners = words, values
    return address


def _words(values: Any, words: list[int]) -> list[int]:
    for value in values:
        if isinstance(value, int):
            words.append(value)
        elif type(value) is np.ndarray:
            # `value.ctypes.data` takes five times as long.
            words.append(ctypes.c_int64.from_address(id(value) + _DATA_OFFSET).value)
        else:
            _words(value, words)
    return words
