"""Numba's arrays as `View`s, whose rank and dtype are data, and back."""

from typing import Any, NamedTuple, cast

import numpy as np
from numba import types
from numba.core import cgutils
from numba.core.imputils import for_iter
from numba.cpython.listobj import ListInstance
from numba.np.arrayobj import populate_array
from numba.np.numpy_support import as_dtype

from numbakit.compiler.arena import reserve
from numbakit.compiler.frame import ANY_FRAME, as_word
from numbakit.compiler.lists import EMPTY, INTS, List, items, length, lengthen, make_list
from numbakit.compiler.primitives import WORD, Site, primitive


class DType(NamedTuple):
    kind: int  # the code of NumPy's letter
    itemsize: int


class View(NamedTuple):
    """It does not keep its memory alive."""

    address: int
    shape: Any  # both are lists of integers
    strides: Any
    dtype: DType
    itemsize: int
    owner: int  # the reference of Numba's that does, or 0


DTYPE = types.NamedUniTuple(types.int64, 2, DType)
VIEW = types.NamedTuple([types.int64, INTS, INTS, DTYPE, types.int64, types.int64], View)


def numpy_dtype(element: Any) -> np.dtype:
    return cast(np.dtype, as_dtype(element))


def _view(site: Site, kind: Any, value: Any) -> Any:
    builder, element = site.builder, getattr(kind, "dtype", kind)
    itemsize = WORD(site.context.get_abi_sizeof(site.context.get_data_type(element)))
    if isinstance(kind, types.Array):
        array = site.context.make_array(kind)(site.context, builder, value)
        shape, strides = (cgutils.unpack_tuple(builder, a) for a in (array.shape, array.strides))
        data, owner = array.data, builder.ptrtoint(array.meminfo, WORD)
    else:
        stored = site.context.get_value_as_data(builder, kind, value)
        data, owner = cgutils.alloca_once_value(builder, stored), WORD(0)
        shape, strides = ([WORD(len(kind))], [itemsize]) if kind != element else ([], [])
    dtype = cgutils.pack_array(builder, [WORD(ord(numpy_dtype(element).kind)), itemsize])
    layout = make_list(site, INTS, shape), make_list(site, INTS, strides)
    members = builder.ptrtoint(data, WORD), *layout, dtype, itemsize, owner
    return site.context.make_tuple(builder, VIEW, members)


@primitive(lambda array: VIEW(array))
def view_of(site: Site, array: Any) -> Any:
    """The view of an array, a number, or a tuple of numbers of one type."""
    return _view(site, site.kinds[0], array)


@primitive(lambda arrays: List(VIEW)(arrays))
def views_of(site: Site, arrays: Any) -> Any:
    """The views of a list of arrays."""
    views, member = make_list(site, site.result), site.kinds[0].iterator_type.yield_type
    with for_iter(site.context, site.builder, site.kinds[0], arrays) as loop:
        view = _view(site, member, loop.value)
        site.builder.store(view, lengthen(site, site.result, views, WORD(1)))
        site.context.nrt.decref(site.builder, member, loop.value)
    return views


def _array(site: Site, kind: Any, view: Any) -> Any:
    builder, parts = site.builder, View(*cgutils.unpack_tuple(site.builder, view, len(VIEW)))
    owner = builder.inttoptr(parts.owner, WORD.as_pointer())
    with builder.if_then(cgutils.is_not_null(builder, owner), likely=True):
        # Numba would pair its own incref with the user's decref, and drop both.
        builder.atomic_rmw("add", owner, WORD(1), "monotonic")

    def numbers(header: Any) -> list[Any]:
        return [builder.load(site.at(items(site, INTS, header), n)) for n in range(kind.ndim)]

    array = site.context.make_array(kind)(site.context, builder)
    data = builder.inttoptr(parts.address, array.data.type)
    owner = builder.bitcast(owner, array.meminfo.type)
    populate_array(array, data, numbers(parts.shape), numbers(parts.strides), parts.itemsize, owner)
    return array._getvalue()


@primitive(lambda views, kind: kind.instance_type(views, kind))
def arrays_from(site: Site, views: Any, _: Any) -> Any:
    """A view as an array of the given type, or a list of views as a tuple or a list of them."""
    context, builder, _, kind = site
    if isinstance(kind, types.Array):
        return _array(site, kind, views)

    def member(own: Any, number: Any) -> Any:
        view = builder.load(builder.gep(items(site, site.kinds[0], views), [number]))
        return _array(site, own, view)

    if isinstance(kind, types.BaseTuple):
        return context.make_tuple(builder, kind, [member(k, WORD(n)) for n, k in enumerate(kind)])
    arrays = ListInstance.allocate(context, builder, kind, length(site, views))
    arrays.size = length(site, views)
    with cgutils.for_range(builder, arrays.size) as loop:
        arrays.inititem(loop.index, member(kind.dtype, loop.index), incref=False)
    return arrays.value


def _words(site: Site, kind: Any, value: Any) -> list[Any]:
    if kind == VIEW:
        return [site.builder.extract_value(value, 0)]
    if isinstance(kind, types.BaseTuple):
        return [word for member in site.members(kind, value) for word in _words(site, *member)]
    return [as_word(site, kind, value)]


@primitive(lambda values: None if values == EMPTY else types.int64(values))
def kept_in_arena(site: Site, values: Any) -> Any:
    """`unboxing.kept`, for a record or for a list whose items are whole words."""
    if isinstance(kind := site.kinds[0], List):
        return site.builder.ptrtoint(items(site, kind, values), WORD)
    words = cgutils.pack_array(site.builder, _words(site, kind, values))
    address = reserve(site, WORD(8 * len(words.type)))
    site.builder.store(words, site.builder.inttoptr(address, words.type.as_pointer()))
    return address


@primitive(lambda job, arguments: ANY_FRAME(types.int64, arguments))
def call_frame(site: Site, job: Any, arguments: Any) -> Any:
    """A frame of a job's address, then of a tuple of views and numbers or a list of views."""
    builder, kind = site.builder, site.kinds[1]
    if not isinstance(kind, List):
        words = cgutils.pack_array(builder, [job, *_words(site, kind, arguments)])
        return builder.bitcast(cgutils.alloca_once_value(builder, words), WORD.as_pointer())
    frame = make_list(site, INTS, [job])
    with for_iter(site.context, builder, kind, arguments) as loop:
        builder.store(builder.extract_value(loop.value, 0), lengthen(site, INTS, frame, WORD(1)))
    return items(site, INTS, frame)
