"""A Python object in compiled code, as a frame that it provides and keeps alive."""

import functools
from collections.abc import Callable
from typing import Any, NoReturn

from numba import types
from numba.core import cgutils, ir
from numba.core.imputils import lower_constant
from numba.core.rewrites import Rewrite, register_rewrite
from numba.extending import (
    NativeValue,
    box,
    lower_builtin,
    lower_setattr,
    make_attribute_wrapper,
    models,
    register_model,
    unbox,
)

from numbakit.compiler.frame import numba_type


class Framed(types.Type):
    """The object's `_framed` is a tuple: the address of the frame, then what owns its memory."""

    noun: str
    record: type  # the frame's; of the class, since users' cache files hold the instances


class _Model(models.StructModel):
    def __init__(self, manager: Any, kind: Framed) -> None:
        owner = types.MemInfoPointer(types.voidptr)
        members = [("frame", numba_type(kind.record)), ("owner", owner), ("python", types.pyobject)]
        super().__init__(manager, kind, members)


def _unbox(kind: Framed, given: Any, unboxer: Any) -> Any:
    builder, python = unboxer.builder, unboxer.pyapi
    native = cgutils.create_struct_proxy(kind)(unboxer.context, builder)
    framed = python.object_getattr_string(given, "_framed")
    with builder.if_then(cgutils.is_not_null(builder, framed), likely=True):
        address = python.long_as_voidptr(python.tuple_getitem(framed, 0))
        # The object may move on to another frame while compiled code still has this one.
        both = python.tuple_pack([given, framed])
        native.frame = builder.bitcast(address, native.frame.type)
        native.owner, native.python = python.nrt_meminfo_new_from_pyobject(address, both), given
        python.decref(both)
        python.decref(framed)
    return NativeValue(native._getvalue(), is_error=python.c_api_error())


def _box(kind: Framed, value: Any, boxer: Any) -> Any:
    given = cgutils.create_struct_proxy(kind)(boxer.context, boxer.builder, value).python
    boxer.pyapi.incref(given)
    boxer.context.nrt.decref(boxer.builder, kind, value)
    return given


def _call(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    """Numba types a call of the object by its `__call__` method, but does not lower it so."""
    method = context.typing_context.resolve_getattr(signature.args[0], "__call__")
    plain = signature.replace(args=signature.args[1:], recvr=signature.args[0])
    return context.get_function(method, plain)(builder, args)


def _refuse_global(noun: str, *_: Any) -> NoReturn:
    raise TypeError(f"a {noun} must be an argument of a compiled function, not a global")


def register(kind: type[Framed]) -> type[Framed]:
    """Compiled code reads the frame as `._frame`."""
    register_model(kind)(_Model)
    make_attribute_wrapper(kind, "frame", "_frame")
    lower_constant(kind)(functools.partial(_refuse_global, kind.noun))
    lower_builtin(kind, kind, types.VarArg(types.Any))(_call)
    unbox(kind)(_unbox)
    box(kind)(_box)
    return kind


def setter(kind: type[Framed], attribute: str) -> Callable[[Any], Any]:
    """Have compiled code assign to the attribute by calling `assign(owner, value)`."""

    def define(assign: Callable[[Any, Any], None]) -> Any:
        @lower_setattr(kind, attribute)
        def lower(context: Any, builder: Any, signature: Any, args: Any) -> None:
            context.compile_internal(builder, assign, signature, args)

        return assign

    return define


@register_rewrite("after-inference")
class _AssignAsGiven(Rewrite):
    """Numba would first cast the value to the attribute's own type, which fails for a view."""

    def match(self, function: Any, block: Any, kinds: Any, calls: Any) -> bool:
        for each in block.find_insts(ir.SetAttr):
            if isinstance(owner := kinds[each.target.name], Framed):
                del calls[each]
                calls[each] = types.void(owner, kinds[each.value.name])
        return False
