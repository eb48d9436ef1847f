"""Index maps: which item of an array each point of a box of loops means.

Items are counted in C order, so one map describes any slice, transpose, broadcast, diagonal or
window, and a reshape changes nothing.
"""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

Shape = tuple[int, ...]


class IndexMap(NamedTuple):
    """The point (i, j, ...) of `shape` means item `offset + i * strides[0] + j * strides[1] ...`"""

    shape: Shape
    strides: Shape
    offset: int = 0

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def bounds(self) -> tuple[int, int]:
        """The first and the last item that it reaches."""
        spans = [(size - 1) * stride for size, stride in self.axes]
        return self.offset + sum(min(s, 0) for s in spans), self.offset + sum(
            max(s, 0) for s in spans
        )

    @property
    def axes(self) -> list[tuple[int, int]]:
        return list(zip(self.shape, self.strides, strict=True))

    @property
    def is_contiguous(self) -> bool:
        return self.merged().strides in ((), (1,))

    @property
    def overlaps(self) -> bool:
        """False only if all its points mean different items."""
        reach = 0
        for stride, size in sorted((abs(stride), size) for size, stride in self.squeezed().axes):
            if stride <= reach:
                return True
            reach += stride * (size - 1)
        return False

    def with_axes(self, axes: Sequence[tuple[int, int]]) -> "IndexMap":
        return IndexMap(tuple(n for n, _ in axes), tuple(s for _, s in axes), self.offset)

    def squeezed(self) -> "IndexMap":
        return self.with_axes([axis for axis in self.axes if axis[0] != 1])

    def merged(self) -> "IndexMap":
        """The same items in the same order, with as few axes as possible."""
        axes: list[tuple[int, int]] = []
        for size, stride in self.squeezed().axes:
            continues = axes and axes[-1][1] == size * stride
            axes.append((size * axes.pop()[0] if continues else size, stride))
        return self.with_axes(axes)

    def permuted(self, order: Sequence[int]) -> "IndexMap":
        axes = self.axes
        return self.with_axes([axes[axis] for axis in order])

    def cut(self, size: int) -> tuple["IndexMap", ...]:
        """The axes outside each run of `size` points, and those inside. Nothing, if none fit."""
        outer, inner = self.merged().axes, list[tuple[int, int]]()
        while size > 1:
            count, stride = outer.pop()
            if max(count, size) % (taken := min(count, size)):
                return ()
            outer += [(count // taken, stride * taken)] * (count > taken)
            inner.insert(0, (taken, stride))
            size //= taken
        return self.with_axes(outer), self.with_axes(inner)

    def moved(self, distance: int) -> "IndexMap":
        return self._replace(offset=self.offset + distance)

    def sliced(self, axis: int, start: int, stop: int) -> "IndexMap":
        shape = resized(self.shape, axis, stop - start)
        return IndexMap(shape, self.strides, self.offset + start * self.strides[axis])

    def coordinates(self, shape: Shape) -> list["IndexMap"] | None:
        """In an array of this shape, a map for each axis. None if one would wrap around."""
        first = _unravelled(self.offset, shape)
        nexts = [_unravelled(self.offset + s, shape) if n > 1 else first for n, s in self.axes]
        found = [
            IndexMap(self.shape, tuple(each[axis] - start for each in nexts), start)
            for axis, start in enumerate(first)
        ]
        pairs = zip((each.bounds for each in found), shape, strict=True)
        return found if all(low >= 0 and high < size for (low, high), size in pairs) else None

    def through(self, view: "IndexMap") -> "IndexMap | None":
        """Where this map's items of a view lie in the view's source, if one map can say that."""
        return _through(self, view)


@functools.lru_cache(maxsize=4096)
def _through(outer: IndexMap, view: IndexMap) -> IndexMap | None:
    view = view.merged()
    if (found := outer.coordinates(view.shape)) is None:
        return None
    return combined(outer.shape, found, view.strides).moved(view.offset)


def combined(shape: Shape, coordinates: Sequence[IndexMap], strides: Shape) -> IndexMap:
    """The sum of the coordinates, each times its stride."""
    pairs = list(zip(coordinates, strides, strict=True))
    own = tuple(sum(each.strides[axis] * s for each, s in pairs) for axis in range(len(shape)))
    return IndexMap(shape, own, sum(each.offset * stride for each, stride in pairs))


def whole(shape: Shape) -> IndexMap:
    return IndexMap(shape, tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape))))


def resized(shape: Shape, axis: int, size: int) -> Shape:
    return *shape[:axis], size, *shape[axis + 1 :]


def _unravelled(position: int, shape: Shape) -> list[int]:
    found = []
    for size in reversed(shape):
        position, own = divmod(position, size)
        found.append(own)
    return found[::-1]
