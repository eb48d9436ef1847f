"""Between a contiguous segment and an array that is strided, byte-swapped or in short floats."""

from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from numba import types

from numbakit.backends.cpu.grids import Grid, point_at, steps_of
from numbakit.compiler.jit import helper, routine
from numbakit.compiler.pointer import Bytes, Items, pointer_to, swap_bytes
from numbakit.compiler.vector import load, store

_INFINITY, _FLOAT16_INFINITY = 0x7F800000, 0x7C00
_REBIAS = (127 - 15) << 23  # between the exponents of float16 and float32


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

    def convert(grid: Grid, data: Bytes, position: int, count: int, segment: Items) -> None:
        step, words = steps_of(grid)[0], pointer_to(bits, segment)
        while count:
            run, at, _, _ = point_at(grid, position)
            run = run if run < count else count
            for n in range(run):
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
