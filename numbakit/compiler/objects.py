"""A Python object in compiled code, as a frame that it provides and keeps alive."""

import functools
from typing import Any, NoReturn

from numba import types
from numba.core import cgutils
from numba.core.imputils import lower_constant
from numba.extending import NativeValue, box, make_attribute_wrapper, models, register_model, unbox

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


def _refuse_global(noun: str, *_: Any) -> NoReturn:
    raise TypeError(f"a {noun} must be an argument of a compiled function, not a global")


def register(kind: type[Framed]) -> type[Framed]:
    """Compiled code reads the frame as `._frame`."""
    register_model(kind)(_Model)
    make_attribute_wrapper(kind, "frame", "_frame")
    lower_constant(kind)(functools.partial(_refuse_global, kind.noun))
    unbox(kind)(_unbox)
    box(kind)(_box)
    return kind
