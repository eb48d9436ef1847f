"""Between a contiguous segment and an array that is strided, byte-swapped or in short floats."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numba
import numpy as np
from numba import types

from numbakit.backends.cpu import threads
from numbakit.backends.cpu.grids import Grid, grid_of, point_at, steps_of
from numbakit.compiler.frame import Kept
from numbakit.compiler.jit import helper, routine
from numbakit.compiler.pointer import Bytes, Items, copy_items, pointer_to, swap_bytes
from numbakit.compiler.target import converts_halves
from numbakit.compiler.unboxing import kept
from numbakit.compiler.vector import Vector, load, round_to_halves, store, widen_halves
from numbakit.indexmath import ALL_GOOD

_INFINITY, _FLOAT16_INFINITY = 0x7F800000, 0x7C00
_REBIAS = (127 - 15) << 23  # between the exponents of float16 and float32
_LANES, _MANY_ITEMS = 16, 1024
_HALF, _SINGLE = np.dtype(np.float16), np.dtype(np.float32)
_ENDLESS = kept(grid_of([(1 << 62, _HALF.itemsize, 0, 0)]))  # walks any contiguous halves

Converter = Callable[[Grid, Bytes, int, int, Items], None]


@helper
def _from_float16(half: int) -> Any:
    """From bits to bits, as are the others."""
    magnitude, sign = half & 0x7FFF, (half & 0x8000) << 16
    if magnitude < 0x400:  # subnormal
        return sign | types.int64(np.float32(magnitude * 2.0**-24).view(np.int32))
    return sign | ((magnitude << 13) + (2 if magnitude >= _FLOAT16_INFINITY else 1) * _REBIAS)


@helper
def _rounded(bits: int, dropped: int) -> int:
    """Without the lowest bits, to the nearest, and to even in a tie."""
    return (bits + (1 << (dropped - 1)) - 1 + ((bits >> dropped) & 1)) >> dropped


@helper
def _to_float16(single: int) -> int:
    magnitude, sign = single & 0x7FFFFFFF, (single >> 16) & 0x8000
    exponent = magnitude >> 23
    if magnitude > _INFINITY:
        return sign | _FLOAT16_INFINITY | 0x200
    if exponent > 112:
        return sign | min(_rounded(magnitude - _REBIAS, 13), _FLOAT16_INFINITY)
    return sign | _rounded((magnitude & 0x7FFFFF) | 0x800000, min(126 - exponent, 25))


@helper
def _to_bfloat16(single: int) -> int:
    return (single >> 16) | 0x40 if single & 0x7FFFFFFF > _INFINITY else _rounded(single, 16)


@routine
def converter(element: np.dtype, stored: str, is_native: bool, reads: bool) -> Converter:
    """Read or write `count` elements of an array, from `position` on in C order."""
    is_float16, is_bfloat16 = stored == "float16", stored == "bfloat16"
    bits = numba.from_dtype(np.dtype(f"u{element.itemsize}"))
    stored_bits = types.uint16 if is_float16 or is_bfloat16 else bits
    is_wide = is_float16 and is_native and converts_halves()
    is_plain, size = is_native and stored_bits == bits, element.itemsize
    halves, singles = Vector(types.uint16, _LANES), Vector(types.float32, _LANES)

    def convert(grid: Grid, data: Bytes, position: int, count: int, segment: Items) -> None:
        step, words = steps_of(grid)[0], pointer_to(bits, segment)
        while count:
            run, at, _, _ = point_at(grid, position)
            run = run if run < count else count
            done = run & -_LANES if is_wide and step == 2 else 0
            if is_wide:
                for n in range(0, done, _LANES):
                    if reads:
                        store(words + n, widen_halves(load(halves, data + (at + 2 * n))))
                    else:
                        store(data + (at + 2 * n), round_to_halves(load(singles, words + n)))
            if is_plain and reads and step == size and run >= _LANES:
                copy_items(words, pointer_to(bits, data + at), run)
                done = run
            for n in range(done, run):
                place = data + (at + n * step)
                if reads:
                    value = load(stored_bits, place)
                    value = value if is_native else swap_bytes(value)
                    if is_float16:
                        words[n] = _from_float16(types.int64(value))
                    else:
                        words[n] = value << 16 if is_bfloat16 else value
                else:
                    if is_float16:
                        value = stored_bits(_to_float16(types.int64(words[n])))
                    elif is_bfloat16:
                        value = stored_bits(_to_bfloat16(types.int64(words[n])))
                    else:
                        value = words[n]
                    store(place, value if is_native else swap_bytes(value))
            words, position, count = words + run, position + run, count - run

    return convert


class _Call(NamedTuple):
    converter: Converter
    halves: Bytes
    singles: Items
    size: int
    grid: Kept[Grid]


@routine
def whole_converter(element: np.dtype) -> threads.KernelRoutine:
    def convert(call: _Call, part: int, parts: int) -> int:
        call.converter(call.grid, call.halves, 0, call.size, call.singles)
        return ALL_GOOD

    return convert


def converted(array: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """`array.astype(dtype)`, silently. NumPy converts float16 in software, ten times slower."""
    if (
        array.size < _MANY_ITEMS
        or {array.dtype, dtype} != {_HALF, _SINGLE}
        or not converts_halves()
    ):
        with np.errstate(over="ignore"):
            return array.astype(dtype)
    source, result = np.ascontiguousarray(array), np.empty(array.shape, dtype)
    halves, singles = (source, result) if dtype == _SINGLE else (result, source)
    convert = converter(_SINGLE, "float16", True, dtype == _SINGLE)
    threads.run(whole_converter(_SINGLE), _Call(convert, halves, singles, array.size, _ENDLESS))
    return result
