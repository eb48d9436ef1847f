"""Records in kernels. A NamedTuple becomes a *frame* of 64-bit words, read back by field name.

Its annotations give the fields' types. A field that is annotated as a `Callable` holds a routine's
address, and a call of it is checked when it is compiled.
"""

import typing
import zlib
from collections.abc import Callable, Sequence
from typing import Annotated, Any, TypeAlias, TypeVar

import numba
import numpy as np
from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.core.errors import TypingError
from numba.core.typing.templates import AttributeTemplate, infer_getattr
from numba.extending import lower_getattr_generic

from numbakit.compiler.pointer import Items, Pointer
from numbakit.compiler.primitives import WORD, Site, extending, lowering, primitive, represented_by
from numbakit.indexmath import Axes

Record = TypeVar("Record")
Kept: TypeAlias = Annotated[Record, "a frame that lies elsewhere, by its address"]
NULL: Any = 0  # for a pointer or a routine


@represented_by(lambda *_: WORD.as_pointer())
class Frame(types.Type):
    """A pointer to words, with a name and a type for each. A field may be a frame itself."""

    def __init__(self, name: str, fields: dict[str, Any]) -> None:
        self.fields: dict[str, tuple[int, Any]] = {}
        self.words = 0
        for field, kind in fields.items():
            self.fields[field] = self.words, kind
            self.words += kind.words if isinstance(kind, Frame) else 1
        # Numba tells types apart by name, and names symbols after them.
        super().__init__(f"{name}{zlib.crc32(repr(fields).encode()):x}")


ANY_FRAME = Frame("any", {})


@represented_by(lambda *_: cgutils.voidptr_t)
class Callee(types.Callable):
    """A routine's address. Its hint is read only at a call, since it may name its own frame."""

    def __init__(self, hint: Any, dtype: np.dtype | None) -> None:
        self.hint, self.dtype = hint, dtype
        super().__init__(f"Callee{zlib.crc32(repr((hint, dtype)).encode()):x}")

    def get_call_type(self, context: Any, args: Any, kws: Any) -> Any:
        hints, result = typing.get_args(self.hint)
        wanted = [numba_type(hint, self.dtype) for hint in hints]
        check_fit(wanted, args)
        return numba_type(result, self.dtype)(*wanted).replace(recvr=self)

    def get_call_signatures(self) -> Any:
        return [], True

    def get_impl_key(self, signature: Any) -> Any:
        return Callee


def check_fit(wanted: Sequence[Any], given: Sequence[Any]) -> None:
    """Integers and flags become whole words, and any frame will do for `Any`. Nothing else does."""
    words = [types.int64 if isinstance(k, types.Integer | types.Boolean) else k for k in given]
    pairs = zip(wanted, words, strict=False)
    fits = [wish == kind or (wish == ANY_FRAME and isinstance(kind, Frame)) for wish, kind in pairs]
    if len(words) != len(wanted) or not all(fits):
        raise TypingError(f"({', '.join(map(str, words))}) was given for {tuple(wanted)}")


@lowering(Callee, Callee, types.VarArg(types.Any))
def call_routine(site: Site, address: Any, *args: Any) -> Any:
    is_void = site.result == types.void
    signature = ir.FunctionType(ir.VoidType() if is_void else WORD, [arg.type for arg in args])
    result = site.builder.call(site.builder.bitcast(address, signature.as_pointer()), args)
    return None if is_void else result


@extending(bool, lambda callee: types.boolean(callee), Callee)
@extending(bool, lambda pointer: types.boolean(pointer), Pointer)
def _is_not_null(site: Site, pointer: Any) -> Any:
    return cgutils.is_not_null(site.builder, pointer)


def hints_of(annotated: Any) -> dict[str, Any]:
    return typing.get_type_hints(annotated, include_extras=True)


def numba_type(hint: Any, dtype: np.dtype | None = None) -> Any:
    """What an annotation means in a kernel, where `Items` point to `dtype`."""
    plain: dict[Any, Any] = {int: types.int64, bool: types.int64, float: types.float64}
    plain |= {None: types.void, type(None): types.void, Axes: Pointer(types.int64), Any: ANY_FRAME}
    if hint in plain:
        return plain[hint]
    if typing.get_origin(hint) is Callable:
        return Callee(hint, dtype)
    if typing.get_origin(hint) is not Annotated:
        fields = {field: numba_type(each, dtype) for field, each in hints_of(hint).items()}
        return Frame(hint.__name__, fields)
    target, element = typing.get_args(hint)
    if target is not Any:
        return Pointer(numba_type(target, dtype))
    return Pointer(numba.from_dtype(dtype) if isinstance(element, str) else element)


def _as_read(kind: Any) -> Any:
    return kind.dtype if isinstance(kind, Pointer) and isinstance(kind.dtype, Frame) else kind


@infer_getattr
class _Fields(AttributeTemplate):
    key = Frame

    def generic_resolve(self, frame: Frame, field: str) -> Any:
        return _as_read(frame.fields[field][1]) if field in frame.fields else None


@lower_getattr_generic(Frame)
def _read_field(context: Any, builder: Any, frame: Frame, words: Any, field: str) -> Any:
    offset, kind = frame.fields[field]
    at = builder.gep(words, [WORD(offset)])
    if isinstance(kind, Frame):
        return at
    value = builder.load(builder.bitcast(at, context.get_value_type(_as_read(kind)).as_pointer()))
    # Frames never change, so a field may stay in a register across stores.
    value.set_metadata("invariant.load", builder.module.add_metadata([]))
    return value


def as_word(site: Site, kind: Any, value: Any) -> Any:
    if isinstance(kind, Pointer | Frame | Callee):
        return site.builder.ptrtoint(value, WORD)
    if kind == types.float64:
        return site.builder.bitcast(value, WORD)
    return site.context.cast(site.builder, value, kind, types.int64)


def _frame_for(record: Any) -> Any:
    hints = hints_of(record.instance_class).values()
    items = [kind.dtype.name for hint, kind in zip(hints, record, strict=True) if hint == Items]
    frame = numba_type(record.instance_class, np.dtype(items[0]) if items else None)
    check_fit([kind for _, kind in frame.fields.values()], record)
    return frame(record)


@primitive(_frame_for)
def frame_of(site: Site, record: Any) -> Any:
    """A flat NamedTuple as a frame on the stack, for another routine to read."""
    words = [as_word(site, *member) for member in site.members(site.kinds[0], record)]
    room = cgutils.alloca_once_value(site.builder, cgutils.pack_array(site.builder, words))
    return site.builder.bitcast(room, WORD.as_pointer())


@primitive(lambda first, _: first(first, types.int64))
def member_of(site: Site, first: Any, number: Any) -> Any:
    """One of several frames of a kind that follow each other."""
    return site.builder.gep(first, [site.builder.mul(number, WORD(site.result.words))])


def symbol_table(symbols: list[str], kind: Any) -> Any:
    """A function for compiled code from n to `symbols[n]` as a `kind`, safe to cache."""

    @primitive(lambda _: kind(types.int64))
    def lookup(site: Site, number: Any) -> Any:
        builder, opaque = site.builder, ir.FunctionType(ir.VoidType(), [])
        entries = [cgutils.get_or_insert_function(builder.module, opaque, s) for s in symbols]
        table = cgutils.global_constant(builder, "table", ir.Constant.literal_array(entries))
        entry = builder.load(builder.gep(table, [WORD(0), number]))
        return builder.bitcast(entry, site.llvm_type(kind))

    return lookup


def global_words(symbol: str, words: np.ndarray) -> Any:
    """A function for compiled code from 0 to a pointer to `words`, which must outlive it."""
    binding.add_symbol(symbol, words.ctypes.data)
    return symbol_table([symbol], Pointer(types.int64))
