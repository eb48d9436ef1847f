"""Calling a procedure: Numba's values become its arguments, and its exceptions the caller's."""

import sys
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Annotated, Any, TypeAlias

from llvmlite import ir
from numba import types
from numba.core import cgutils

from numbakit.cpu.llvm import views
from numbakit.cpu.llvm.linking import declare
from numbakit.cpu.llvm.lists import make_list
from numbakit.cpu.llvm.views import Out, View, Views

# A basic index. An entry is its kind, then an integer or a slice's start, stop and step.
Key: TypeAlias = Annotated[list[tuple[int, int, int, int]], "a key"]
POSITION, SLICE, NEW_AXIS, ELLIPSIS = range(4)

_WORD = ir.IntType(64)

Typed = tuple[Any, Any]  # a Numba type, and an LLVM value of it


def call_procedure(
    context: Any, builder: Any, procedure: Any, given: Sequence[Typed], held: Sequence[Typed] = ()
) -> Any:
    """Gives what the procedure returns or, if it takes an `Out`, a reference to that array.

    An `Out` with the value None is made by the call, and so is a leading `Scratch` that is not
    given. `held` is released afterwards.
    """
    signature, result = procedure.signature, None
    lacks_scratch = len(given) < len(procedure.hints)
    needs_scratch = lacks_scratch or Views in procedure.hints
    with views.lending_scratch(context, builder) if needs_scratch else nullcontext() as scratch:
        args, typed = [], [(signature.args[0], scratch)] * lacks_scratch + list(given)
        for hint, wanted, (kind, value) in zip(procedure.hints, signature.args, typed, strict=True):
            if hint is Out and kind != wanted:
                args.append(views.out_for(context, builder, kind, value))
                result = kind, value, args[-1]
            else:
                args.append(_converted(context, builder, kind, value, hint, wanted, scratch))
        convention = context.call_conv
        shape = convention.get_function_type(signature.return_type, signature.args)
        function = declare(context, builder, procedure, shape)
        status, returned = convention.call_function(
            builder, function, signature.return_type, signature.args, args
        )
    if result:
        kind, returned, out = result
        if returned is None:
            returned = views.array_from(context, builder, kind, out)
        else:
            context.nrt.incref(builder, kind, returned)
    for each in held:
        context.nrt.decref(builder, *each)
    with cgutils.if_unlikely(builder, status.is_error):
        if result:
            context.nrt.decref(builder, result[0], returned)
        convention.return_status_propagate(builder, status)
    return returned


def as_one_call(context: Any, builder: Any, signature: Any, args: Any, emit: Any) -> Any:
    """Have `emit(builder, args)` fill a function of its own, and call that.

    Inside a user's `try`, Numba's code goes on after an error until the expression ends. In another
    function the first error ends it all.
    """
    convention, result, kinds = context.call_conv, signature.return_type, signature.args
    name = builder.module.get_unique_name("numbakit.call")
    function = ir.Function(builder.module, convention.get_function_type(result, kinds), name)
    function.linkage = "internal"
    function.attributes.add("alwaysinline")
    inner = ir.IRBuilder(function.append_basic_block("entry"))
    body = function.append_basic_block("body")
    inner.branch(body)
    inner.position_at_end(body)
    value = emit(inner, convention.decode_arguments(inner, kinds, function))
    convention.return_value(inner, context.get_return_value(inner, result, value))
    status, value = convention.call_function(builder, function, result, kinds, args)
    with cgutils.if_unlikely(builder, status.is_error):
        convention.return_status_propagate(builder, status)
    return value


def _converted(
    context: Any, builder: Any, kind: Any, value: Any, hint: Any, wanted: Any, scratch: Any
) -> Any:
    if kind == wanted:
        return value
    if hint is View:
        return views.view_of(context, builder, kind, value)
    if hint is Views:
        return views.views_of(context, builder, kind, value, scratch)
    if hint == Key:
        entries = [_entry(context, builder, *each) for each in _members(builder, kind, value)]
        return make_list(builder, ir.ArrayType(_WORD, 4), entries, room=1)
    if hint in (list[int], Sequence[int]):
        numbers = [_word(context, builder, *each) for each in _members(builder, kind, value)]
        return make_list(builder, _WORD, numbers, room=1)
    if isinstance(kind, types.Integer) and hint is not float:
        kind, value = types.int64, _word(context, builder, kind, value)
    return context.cast(builder, value, kind, wanted)


def _members(builder: Any, kind: Any, value: Any) -> list[Typed]:
    """Those of a tuple, or else the value alone."""
    if not isinstance(kind, types.BaseTuple):
        return [(kind, value)]
    return list(zip(kind, cgutils.unpack_tuple(builder, value, len(kind)), strict=True))


def _word(context: Any, builder: Any, kind: Any, value: Any) -> Any:
    word = context.cast(builder, value, kind, types.int64)
    if kind != types.uint64:
        return word
    # Left to wrap around, a huge number would count from the end.
    return builder.select(cgutils.is_neg_int(builder, word), _WORD(sys.maxsize), word)


def _entry(context: Any, builder: Any, kind: Any, value: Any) -> Any:
    zero = _WORD(0)
    if isinstance(kind, types.SliceType):
        bounds = context.make_helper(builder, kind, value)
        words = [_WORD(SLICE), bounds.start, bounds.stop, bounds.step]
    elif isinstance(kind, types.Integer):
        words = [_WORD(POSITION), _word(context, builder, kind, value), zero, zero]
    else:
        words = [_WORD(NEW_AXIS if kind == types.none else ELLIPSIS), zero, zero, zero]
    return cgutils.pack_array(builder, words)
