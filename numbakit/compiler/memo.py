"""Asking Python for an integer from compiled code, once for each set of arguments.

So a procedure finds its routines as Python does, and only those that it needs are compiled. Each
place that asks has a chain of *rows*: the address of the row before, the answer, the arguments.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from numba import types
from numba.core import cgutils

from numbakit.compiler.arena import walking
from numbakit.compiler.frame import as_word
from numbakit.compiler.primitives import WORD, Site, primitive
from numbakit.compiler.unboxing import kept
from numbakit.compiler.views import DTYPE

_ANSWER, _ARGUMENTS = 1, 2
_rows: list[int] = []  # which compiled code reads for as long as the process lives


def _new_row(function: Callable[..., int], are_dtypes: list[bool], last: int, *words: int) -> int:
    given = iter(words)
    args = [np.dtype(f"{chr(next(given))}{next(given)}") if d else next(given) for d in are_dtypes]
    _rows.append(row := kept((last, function(*args), words)))
    return row


def _ask(site: Site, question: Callable[..., int], words: list[Any]) -> Any:
    """`question(*words)`, with or without the GIL. Its error becomes the procedure's."""
    builder, python = site.builder, site.context.get_python_api(site.builder)
    state, answer = python.gil_ensure(), cgutils.alloca_once_value(builder, WORD(0))
    function = python.unserialize(python.serialize_object(question))
    with builder.if_then(cgutils.is_not_null(builder, function)):
        args = list(map(python.long_from_longlong, words))
        result = python.call_function_objargs(function, args)
        with builder.if_then(cgutils.is_not_null(builder, result)):
            builder.store(python.long_as_longlong(result), answer)
        for each in (function, result, *args):
            python.decref(each)
    python.gil_release(state)
    with cgutils.if_unlikely(builder, cgutils.is_scalar_zero(builder, builder.load(answer))):
        site.context.call_conv.return_exc(builder)
    return builder.load(answer)


def recall(function: Callable[..., int], site: Site, *args: Any) -> Any:
    """Emit `function(*args)`. Threads that miss together may lose a row, which is asked again."""
    builder = site.builder
    given = zip(site.kinds, args, strict=True)
    words = [as_word(site, *member) for arg in given for member in site.members(*arg)]
    head = cgutils.add_global_variable(builder.module, WORD, "memo")
    head.linkage, head.initializer = "internal", WORD(0)
    last, found = builder.load_atomic(head, "acquire", align=8), builder.append_basic_block("found")
    row_at = cgutils.alloca_once(builder, WORD.as_pointer())
    with walking(site, cgutils.alloca_once_value(builder, last)) as row:
        builder.store(row, row_at)
        is_same = cgutils.true_bit
        for n, word in enumerate(words, _ARGUMENTS):
            is_equal = builder.icmp_signed("==", word, builder.load(site.at(row, n)))
            is_same = builder.and_(is_same, is_equal)
        with builder.if_then(is_same, likely=True):
            builder.branch(found)
    question = functools.partial(_new_row, function, [kind == DTYPE for kind in site.kinds])
    address = _ask(site, question, [last, *words])
    builder.store_atomic(address, head, "release", align=8)
    builder.store(builder.inttoptr(address, WORD.as_pointer()), row_at)
    builder.branch(found)
    builder.position_at_end(found)
    return builder.load(site.at(builder.load(row_at), _ANSWER))


@functools.cache
def remembering(function: Callable[..., int]) -> Any:
    """What compiled code calls in place of `function`."""
    return primitive(lambda *kinds: types.int64(*kinds))(functools.partial(recall, function))
