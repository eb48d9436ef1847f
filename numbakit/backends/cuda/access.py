"""Reading and writing at addresses, inside kernels. The simulator's addresses are the host's."""

import ctypes
import functools
import math
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba.cuda import cgutils, types

from numbakit import indexmath
from numbakit.backends.cuda.kernels import builtin
from numbakit.backends.device_array import DeviceArray
from numbakit.compiler.building import once
from numbakit.core.dtypes import computing_dtype, neutral
from numbakit.indexmath import MAX, SET, SUM

WIDEST = 16  # bytes in one load
_GLOBAL_SPACE, _SHARED_SPACE = 1, 3
_I16, _I32, _I64 = map(ir.IntType, (16, 32, 64))


class Access(NamedTuple):
    """`lanes` adjacent numbers, at a multiple of `alignment`. Kernels see them as a tuple."""

    dtype: np.dtype
    lanes: int
    alignment: int
    is_shared: bool = False  # its addresses count from the start of the block's shared memory

    @classmethod
    @functools.cache
    def of(cls, dtype: np.dtype, lanes: int = 1, is_aligned: bool = True) -> "Access":
        if (dtype.kind not in "biuf" and dtype.name != "bfloat16") or dtype.itemsize > 8:
            raise TypeError(f"a GPU moves {dtype}, but neither casts nor adds it")
        return cls(dtype, lanes, dtype.itemsize * lanes if is_aligned else 1)

    @classmethod
    def of_bytes(cls, count: int) -> "Access":
        size = min(count, 4)
        return cls.of(np.dtype(f"u{size}"), count // size)

    @property
    def size(self) -> int:
        return self.dtype.itemsize * self.lanes

    @property
    def is_float(self) -> bool:
        return self.dtype.kind not in "biu"

    @property
    def wide(self) -> np.dtype:
        """What sums are kept in."""
        return computing_dtype(self.dtype)

    @property
    def lane_type(self) -> Any:
        if self.is_float:
            return getattr(types, self.wide.name)
        return types.uint64 if self.dtype.name == "uint64" else types.int64

    def __str__(self) -> str:
        swapped = "" if self.dtype.isnative else "swapped_"
        return f"{swapped}{self.dtype.name}x{self.lanes}at{self.alignment}" + "s" * self.is_shared


def access_to(array: DeviceArray, dtype: np.dtype | None = None) -> Access:
    """To its numbers one at a time, read as `dtype` or as its own."""
    dtype = array.dtype if dtype is None else dtype
    return Access.of(dtype, 1, math.gcd(array.address, *array.strides) % dtype.itemsize == 0)


def call_llvm(builder: Any, name: str, result: Any, *args: Any) -> Any:
    signature = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), args)


def global_pointer(builder: Any, address: Any, element: Any) -> Any:
    return builder.inttoptr(address, element.as_pointer(_GLOBAL_SPACE))


def _pointer(builder: Any, access: Access, address: Any) -> Any:
    element = _stored_type(access)
    if not access.is_shared:
        return global_pointer(builder, address, element)
    if (start := builder.module.globals.get("shared_memory")) is None:
        unsized = ir.ArrayType(ir.IntType(8), 0)
        start = ir.GlobalVariable(builder.module, unsized, "shared_memory", _SHARED_SPACE)
        start.linkage, start.align = "external", WIDEST
    at = builder.gep(start, [_I32(0), builder.trunc(address, _I32)], inbounds=True)
    return builder.bitcast(at, element.as_pointer(_SHARED_SPACE))


def _stored_type(access: Access) -> Any:
    return ir.VectorType(ir.IntType(8 * access.dtype.itemsize), access.lanes)


def _in_order(builder: Any, dtype: np.dtype, bits: Any) -> Any:
    return bits if dtype.isnative else builder.bswap(bits)


def _decode(context: Any, builder: Any, access: Access, bits: Any) -> Any:
    name, kind = access.dtype.name, context.get_value_type(access.lane_type)
    if name == "float16":
        return call_llvm(builder, "llvm.convert.from.fp16.f32", kind, bits)
    if name == "bfloat16":
        bits = builder.shl(builder.zext(bits, _I32), _I32(16))
    if access.is_float:
        return builder.bitcast(bits, kind)
    return (builder.sext if access.dtype.kind == "i" else builder.zext)(bits, kind)


def _encode(context: Any, builder: Any, access: Access, value: Any, kind: Any) -> Any:
    name, stored = access.dtype.name, _stored_type(access).element
    if name == "float16" and kind == types.float64:  # rounded once, not twice
        return call_llvm(builder, "llvm.convert.to.fp16.f64", stored, value)
    value = context.cast(builder, value, kind, access.lane_type)
    if name == "float16":
        return call_llvm(builder, "llvm.convert.to.fp16.f32", stored, value)
    if name == "bfloat16":  # to the nearest, and to even in a tie
        bits = builder.bitcast(value, _I32)
        half = builder.add(builder.and_(builder.lshr(bits, _I32(16)), _I32(1)), _I32(0x7FFF))
        rounded = builder.trunc(builder.lshr(builder.add(bits, half), _I32(16)), _I16)
        return builder.select(builder.fcmp_unordered("uno", value, value), _I16(0x7FC0), rounded)
    return builder.bitcast(value, stored) if access.is_float else builder.trunc(value, stored)


def on_host(access: Access, address: int) -> np.ndarray:
    """For the simulator."""
    if address % access.alignment:  # a GPU would fault
        raise ValueError(f"address {address:#x} is not a multiple of {access.alignment}")
    if access.is_shared:
        block = threading.current_thread().shared_memory  # type: ignore[attr-defined]
        return np.ndarray(access.lanes, access.dtype, block, address)
    memory = (ctypes.c_char * access.size).from_address(int(address))
    return np.frombuffer(memoryview(memory), access.dtype)


def emit_load(context: Any, builder: Any, access: Access, address: Any) -> list[Any]:
    stored = builder.load(_pointer(builder, access, address), align=access.alignment)
    lanes = [builder.extract_element(stored, _I32(n)) for n in range(access.lanes)]
    return [_decode(context, builder, access, _in_order(builder, access.dtype, b)) for b in lanes]


@once
def loader(access: Access) -> Callable[[int], Any]:
    """Short floats are read as float32, and short integers as int64."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return cgutils.pack_array(builder, emit_load(context, builder, access, args[0]))

    @builtin(lambda address: types.UniTuple(access.lane_type, access.lanes), emit)
    def load(address: int) -> tuple[Any, ...]:
        return tuple(on_host(access, address).tolist())

    return load


@once
def storer(access: Access) -> Callable[[int, Any], None]:
    """It casts the values, and integers wrap around."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        stored = _stored_type(access)(ir.Undefined)
        for n, kind in enumerate(signature.args[1]):
            bits = _encode(context, builder, access, builder.extract_value(args[1], n), kind)
            stored = builder.insert_element(stored, _in_order(builder, access.dtype, bits), _I32(n))
        builder.store(stored, _pointer(builder, access, args[0]), access.alignment)

    @builtin(lambda address, values: types.void, emit)
    def store(address: int, values: tuple[Any, ...]) -> None:
        given = values if access.is_float else np.array([int(v) % 2**64 for v in values], "u8")
        with np.errstate(all="ignore"):
            on_host(access, address)[...] = np.array(given).astype(access.dtype)

    return store


@once
def blanks(access: Access, fold: int) -> Callable[[], Any]:
    """The numbers that change no bit when they are folded in. For a sum, negative zeros."""
    blank = neutral(access.wide, fold)[0].item()

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return cgutils.pack_array(
            builder, [context.get_value_type(access.lane_type)(blank)] * access.lanes
        )

    @builtin(lambda: types.UniTuple(access.lane_type, access.lanes), emit)
    def nothing() -> tuple[Any, ...]:
        return (blank,) * access.lanes

    return nothing


def zeros(access: Access) -> Callable[[], Any]:
    return blanks(access, SUM)


def _emit_fold(builder: Any, kind: Any, fold: int, a: Any, b: Any) -> Any:
    is_float = isinstance(kind, types.Float)
    if fold == SUM:
        return (builder.fadd if is_float else builder.add)(a, b)
    relation = ">=" if fold == MAX else "<="
    if is_float:
        stays = builder.or_(
            builder.fcmp_ordered(relation, a, b), builder.fcmp_unordered("uno", a, a)
        )
    else:
        stays = (builder.icmp_signed if kind.signed else builder.icmp_unsigned)(relation, a, b)
    return builder.select(stays, a, b)


@once
def folder(fold: int) -> Callable[[Any, Any], Any]:
    """Folds a later tuple of numbers into an earlier one, as NumPy's ufunc would."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        if fold == SET:
            return args[1]
        pairs = zip(*(cgutils.unpack_tuple(builder, each) for each in args), strict=True)
        kind = signature.return_type.dtype
        return cgutils.pack_array(builder, [_emit_fold(builder, kind, fold, *p) for p in pairs])

    def one(a: Any, b: Any) -> Any:
        if fold in (SET, SUM):
            return b if fold == SET else a + b
        return a if a != a or (a >= b if fold == MAX else a <= b) else b

    @builtin(lambda a, b: a if a == b else None, emit)
    def folded(a: tuple[Any, ...], b: tuple[Any, ...]) -> tuple[Any, ...]:
        return tuple(map(one, a, b))

    return folded


added = folder(SUM)


def _emit_scaled(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    multiply = builder.fmul if isinstance(signature.args[1], types.Float) else builder.mul
    numbers = cgutils.unpack_tuple(builder, args[0])
    return cgutils.pack_array(builder, [multiply(each, args[1]) for each in numbers])


@builtin(lambda numbers, factor: numbers if numbers.dtype == factor else None, _emit_scaled)
def scaled(numbers: tuple[Any, ...], factor: Any) -> tuple[Any, ...]:
    return tuple(each * factor for each in numbers)


def _emit_words(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    return builder.addrspacecast(global_pointer(builder, args[0], _I64), _I64.as_pointer())


@builtin(lambda address: types.CPointer(types.int64), _emit_words)
def words(address: int) -> Any:
    """The int64 array at `address`."""
    return ctypes.cast(int(address), ctypes.POINTER(ctypes.c_int64))


def _emit_lower_to(context: Any, builder: Any, signature: Any, args: Any) -> None:
    builder.atomic_rmw("umin", global_pointer(builder, args[0], _I64), args[1], "monotonic")


_atomically = threading.Lock()


@builtin(lambda address, value: types.void if value == types.int64 else None, _emit_lower_to)
def lower_to(address: int, value: int) -> None:
    """An atomic minimum, of unsigned 64-bit integers."""
    with _atomically:
        words(address)[0] = min(words(address)[0] % 2**64, value)


def _emit_narrow(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    return builder.trunc(context.cast(builder, args[0], signature.args[0], types.int64), _I32)


builtin(lambda value: types.int32, _emit_narrow)(indexmath.narrow)


def _emit_anew(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    kind = ir.FunctionType(_I32, [_I32])
    return builder.asm(kind, "mov.b32 $0, $1;", "=r,r", args, side_effect=True)


@builtin(lambda number: number if number == types.int32 else None, _emit_anew)
def anew(number: int) -> int:
    """The same, but what follows from it is computed here, and not ahead of the loop."""
    return number
