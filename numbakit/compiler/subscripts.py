"""Keys in compiled code: `np.s_`, which Numba does not know, and a key's entries as data."""

import operator
from typing import Any

from numba import types
from numba.core import cgutils
from numba.core.imputils import lower_constant

from numbakit.compiler.lists import List, as_int64, make_list
from numbakit.compiler.primitives import WORD, Site, extending, primitive, represented_by

POSITION, SLICE, NEW_AXIS, ELLIPSIS = range(4)
_ENTRIES = List(types.UniTuple(types.int64, 4))


@represented_by(lambda *_: cgutils.voidptr_t)
class KeyMaker(types.Dummy):
    pass


lower_constant(KeyMaker)(lambda context, *_: context.get_dummy_value())


@extending(operator.getitem, lambda maker, key: key(maker, key), KeyMaker, types.Type)
def _subscript(site: Site, maker: Any, key: Any) -> Any:
    site.context.nrt.incref(site.builder, site.result, key)
    return key


@primitive(lambda key: _ENTRIES(key))
def entries_of(site: Site, key: Any) -> Any:
    """Each is its kind, then an integer or a slice's start, stop and step. One is an ellipsis."""
    entries, members = [], site.members(site.kinds[0], key)
    if all(kind != types.ellipsis for kind, _ in members):
        members.append((types.ellipsis, None))
    for kind, value in members:
        if isinstance(kind, types.SliceType):
            bounds = site.context.make_helper(site.builder, kind, value)
            words = [WORD(SLICE), bounds.start, bounds.stop, bounds.step]
        elif isinstance(kind, types.Integer):
            words = [WORD(POSITION), as_int64(site, kind, value), WORD(0), WORD(0)]
        else:
            words = [WORD(NEW_AXIS if kind == types.none else ELLIPSIS), *[WORD(0)] * 3]
        entries.append(cgutils.pack_array(site.builder, words))
    return make_list(site, _ENTRIES, entries)
