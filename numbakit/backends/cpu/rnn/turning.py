"""Between rows that lie anywhere and vectors that each hold one item of all those rows."""

import itertools
from collections.abc import Iterator

from numbakit.compiler.emitting import Function, loop
from numbakit.compiler.operands import Lanes, Word


def runs_of(items: set[int]) -> Iterator[range]:
    for _, pairs in itertools.groupby(enumerate(sorted(items)), lambda pair: pair[1] - pair[0]):
        (_, first), *rest = pairs
        yield range(first, first + len(rest) + 1)


def _squares(function: Function, items: range, lanes: int) -> Iterator[tuple[Word, int]]:
    """The first item and the count of each piece that one transpose takes."""
    whole = items.start + len(items) // lanes * lanes
    for item in loop(items.start, function.word(whole), lanes) if whole > items.start else ():
        yield item, lanes
    if whole < items.stop:
        yield function.word(whole), items.stop - whole


def turn_in(function: Function, rows: list[Word], items: range, vectors: Word) -> None:
    """`vectors` is where item 0 would lie."""
    lanes, size = len(rows), function.dtype.itemsize
    for item, count in _squares(function, items, lanes):
        width = 1 << (count - 1).bit_length()
        parts = [function.load([row + item * size], [count]).padded(width) for row in rows]
        while parts[0].width < lanes:
            pairs = zip(parts[::2], parts[1::2], strict=True)
            parts = [a.mixed(b, range(2 * a.width)) for a, b in pairs]
        for _ in range(width.bit_length() - 1):  # the even items, and then the odd ones
            twos = list(zip(parts[::2], parts[1::2], strict=True))
            parts = [a.mixed(b, range(n, 2 * lanes, 2)) for n in (0, 1) for a, b in twos]
        for n in range(count):
            parts[n].store([vectors + (item + n) * (lanes * size)])


def turn_out(function: Function, rows: list[Word], items: range, vectors: Word) -> None:
    lanes, size = len(rows), function.dtype.itemsize
    for item, count in _squares(function, items, lanes):
        width, half = 1 << (count - 1).bit_length(), lanes // 2
        addresses = [vectors + (item + min(n, count - 1)) * (lanes * size) for n in range(width)]
        parts: list[Lanes] = function.load(addresses, [lanes] * width).apart()
        for _ in range(width.bit_length() - 1):
            twos = zip(parts[: width // 2], parts[width // 2 :], strict=True)
            orders = [[k // 2 + k % 2 * lanes + n for k in range(lanes)] for n in (0, half)]
            parts = [a.mixed(b, order) for a, b in twos for order in orders]
        for n, row in enumerate(rows):
            part, first = parts[n * width // lanes], n * width % lanes
            part.mixed(part, range(first, first + count)).store([row + item * size])
