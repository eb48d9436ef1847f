"""The gradient of a view, which covers only a part of its source, and the joining of such parts.

Padding each part with zeros would make an LSTM add four mostly empty rows. Parts that do not
overlap become one concatenation instead.
"""

import itertools
from collections import defaultdict
from typing import NamedTuple

from numbakit.cells.graph import Node, folded, joined, number, reshaped, sliced, sum_of, viewed
from numbakit.cells.maps import IndexMap, Shape, resized, whole


class Part(NamedTuple):
    """The gradient of a box of items."""

    corner: Shape
    gradient: Node


def covering(gradient: Node) -> Part:
    return Part((0,) * len(gradient.shape), gradient)


def of_view(g: Node, source: Node, at: IndexMap) -> Part:
    g = folded("sum", g, [axis for axis, stride in enumerate(at.strides) if not stride])
    at = at._replace(shape=g.shape)
    if at.is_contiguous and at.size == source.size:
        return covering(reshaped(g, source.shape))
    if (found := at.coordinates(source.shape)) is None or not _is_box(found):
        return covering(Node("spread", [g], source.shape, at))
    # Each axis of the source follows one of the view's or none, forwards or backwards.
    own, axes, first = whole(g.shape), [], 0
    for coordinate in found:
        pairs = zip(coordinate.axes, own.strides, strict=True)
        size, stride = next(((n, step * s) for (n, step), s in pairs if step), (1, 0))
        axes.append((size, stride))
        first -= min(stride, 0) * (size - 1)
    corner = tuple(coordinate.bounds[0] for coordinate in found)
    return Part(corner, viewed(g, own.with_axes(axes).moved(first)))


def _is_box(coordinates: list[IndexMap]) -> bool:
    steps = [list(map(abs, each.strides)) for each in coordinates]
    return all(sum(line) <= 1 for line in (*steps, *zip(*steps, strict=True)))


def assembled(shape: Shape, parts: list[Part], axis: int = 0) -> Node:
    """The sum of the parts, which agree on all axes before `axis`."""
    if axis == len(shape):
        return sum_of(part.gradient for part in parts)
    by_span = defaultdict(list)
    for part in _with_longest_cut(parts, axis):
        by_span[part.corner[axis], part.gradient.shape[axis]].append(part)
    layers: list[list[Node]] = []  # each has pieces that follow each other
    ends: list[int] = []
    for (start, _), alike in sorted(by_span.items()):
        piece = assembled(shape, alike, axis + 1)
        free = next((n for n, end in enumerate(ends) if end <= start), len(ends))
        if free == len(ends):
            layers, ends = [*layers, []], [*ends, 0]
        layers[free] += _zeros(piece, axis, start - ends[free]), piece
        ends[free] = start + piece.shape[axis]
    return sum_of(
        joined([*layer, _zeros(layer[0], axis, shape[axis] - end)], axis)
        for layer, end in zip(layers, ends, strict=True)
    )


def _with_longest_cut(parts: list[Part], axis: int) -> list[Part]:
    """Where a few short parts overlap it. Most of a delay line's gradient then only moves."""
    *others, (corner, longest) = sorted(parts, key=lambda part: part.gradient.shape[axis])
    spans = {(part.corner[axis], part.gradient.shape[axis]) for part in others}
    start, size = corner[axis], longest.shape[axis]
    is_moved = longest.op in ("given", "view", "concatenate")
    if not (spans and is_moved and 4 * sum(length for _, length in spans) <= size):
        return parts
    cuts = {min(max(first + n - start, 0), size) for first, length in spans for n in (0, length)}
    return others + [
        Part(resized(corner, axis, start + low), sliced(longest, low, high, axis))
        for low, high in itertools.pairwise(sorted(cuts | {0, size}))
    ]


def _zeros(like: Node, axis: int, size: int) -> Node:
    return number(0, resized(like.shape, axis, size), like.has_rows)
