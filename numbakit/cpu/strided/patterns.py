"""Short inner axes as byte shuffles: pixel channels, stepped or reversed runs, repeated scalars.

A *period* is a few inner axes, about a kilobyte of the target. Each vector of it is picked from a
few *windows* of the source by a table. The tables are data, so new shapes compile nothing.
"""

import functools
from typing import NamedTuple

import numpy as np

from numbakit.cpu.memory import aligned_empty
from numbakit.cpu.target import ByteShuffle
from numbakit.indexmath import ceil_div
from numbakit.ops.axes import Axis, all_offsets

PERIOD_BYTES = 1024
MOST_WINDOWS = 8
TOP_BIT = 0x80


class Pattern(NamedTuple):
    width: int  # bytes of the target from a period's first to its last
    has_gaps: bool  # whether some of those are to be left alone
    windows: int
    starts: np.ndarray  # (vectors, windows): each window's offset in the source
    orders: np.ndarray  # (vectors, windows + has_gaps, bytes): what to pick, then what to store
    short_source: int  # the bytes that a period reads, if they do not fill a window


@functools.lru_cache(maxsize=256)
def find_pattern(axes: tuple[Axis, ...], width: int, shuffle: ByteShuffle) -> Pattern | None:
    """The tables for one period, or None if its source is too scattered."""
    targets, sources = (all_offsets([*axes, (width, 1, 1, 0)], array) for array in (1, 2))
    span, low, high = int(targets.max()) + 1, int(sources.min()), int(sources.max()) + 1
    has_gaps = span > len(targets)
    if has_gaps and not shuffle.masks_bytes:
        return None

    wanted = np.full((ceil_div(span, shuffle.width), shuffle.width), high)  # `high` marks none
    wanted.ravel()[targets] = sources
    is_stored = wanted < high
    starts: list[np.ndarray] = []
    orders = []
    while (is_left := wanted < high).any():
        if len(starts) == MOST_WINDOWS:
            return None
        start = np.maximum(np.minimum(wanted.min(axis=1), high - shuffle.width), low)
        order = wanted - start[:, None]
        is_picked = is_left & (order < shuffle.width)
        starts.append(start)
        orders.append(np.where(is_picked, order, TOP_BIT))
        wanted[is_picked] = high
    orders += [is_stored * TOP_BIT] * has_gaps
    table = aligned_empty((len(wanted), len(orders), shuffle.width), np.dtype(np.uint8))
    table[...] = np.stack(orders, axis=1)
    short_source = high - low if high - low < shuffle.width else 0
    return Pattern(span, has_gaps, len(starts), np.stack(starts, axis=1), table, short_source)
