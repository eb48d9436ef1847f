"""What the operators and layers of all formats are made of. Images have their channels last."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from numbakit.cells.equations import sigmoid
from numbakit.cells.graph import pointwise
from numbakit.cells.maps import IndexMap, resized, whole
from numbakit.cells.spellings.moves import part
from numbakit.cells.standins import Value, check_size

_MOST_RUNS = 4  # of constant indices, that are slices and not a lookup


class Axis(NamedTuple):
    """How a window moves along one axis of an image."""

    taps: int
    stride: int = 1
    dilation: int = 1
    before: int = 0  # padding; less than none crops
    after: int = 0

    @property
    def span(self) -> int:
        return (self.taps - 1) * self.dilation + 1

    def count(self, size: int) -> int:
        """Of its positions."""
        if min(self[:3]) < 1 or (room := self.before + size + self.after - self.span) < 0:
            raise ValueError(f"the window {self} does not fit an axis of size {size}")
        return room // self.stride + 1

    def same(self, size: int, is_more_before: bool = False) -> "Axis":
        """Padded so that it has a position for each stride."""
        total = max((size - 1) // self.stride * self.stride + self.span - size, 0)
        before = (total + is_more_before) // 2
        return self._replace(before=before, after=total - before)


def padded(x: Any, widths: Any, fill: Any = 0) -> Any:
    """A negative width crops."""
    if np.max(widths, initial=0) > 0:
        x = np.pad(x, np.maximum(widths, 0), constant_values=fill)
    return x[tuple(slice(max(-a, 0), min(b, 0) or None) for a, b in widths)]


def picked(x: Any, indices: np.ndarray, axis: int) -> Any:
    """`np.take` by constants. A few even runs of them are views."""
    size, flat = x.shape[axis], indices.ravel().astype(np.int64)
    if not (isinstance(x, Value) and flat.size and -size <= flat.min() <= flat.max() < size):
        return np.take(x, indices, axis)
    flat, own, runs = flat % size, whole(x.shape), list[Any]()
    while flat.size and len(runs) < _MOST_RUNS:
        steps = np.diff(flat)
        count = 1 + int(np.append(steps != steps[:1], True).argmax())
        stride = int(steps[0]) * own.strides[axis] if count > 1 else 0
        at = IndexMap(resized(x.shape, axis, count), resized(own.strides, axis, stride))
        runs.append(x.viewed(at.moved(int(flat[0]) * own.strides[axis])))
        flat = flat[count:]
    if flat.size:
        return np.take(x, indices, axis)
    return np.concatenate(runs, axis).reshape(x.shape[:axis] + indices.shape + x.shape[axis + 1 :])


def windows(x: Any, axes: Sequence[Axis], fill: float = 0) -> Any:
    """From (N, *sizes, C) to (N, *positions, *taps, C)."""
    if x.ndim != len(axes) + 2:
        raise ValueError(f"a window of {len(axes)} axes does not fit an array of {x.ndim}")
    counts = list(map(Axis.count, axes, x.shape[1:]))
    widths = [
        (axis.before, (count - 1) * axis.stride + axis.span - axis.before - size)
        for axis, count, size in zip(axes, counts, x.shape[1:], strict=False)
    ]
    dilations = [axis.dilation for axis in axes]
    for n, axis in enumerate(axes):
        if counts[n] == 1 and axis.dilation > 1 and axis.taps <= _MOST_RUNS and not any(widths[n]):
            # As in a stream, where the taps are a few frames of a long cache.
            taps = range(0, axis.span, axis.dilation)
            x = np.concatenate([part(x, n + 1, slice(tap, tap + 1)) for tap in taps], n + 1)
            dilations[n] = 1
    x = padded(x, [(0, 0), *widths, (0, 0)], fill)
    first, *image, last = whole(x.shape).axes
    positions = [(n, s * axis.stride) for n, (_, s), axis in zip(counts, image, axes, strict=True)]
    within = [(a.taps, s * d) for a, (_, s), d in zip(axes, image, dilations, strict=True)]
    return x.viewed(whole(()).with_axes([first, *positions, *within, last]))


def _tap_axes(axes: Sequence[Axis]) -> tuple[int, ...]:
    return tuple(range(1 + len(axes), 1 + 2 * len(axes)))


def convolution(x: Any, kernel: Any, axes: Sequence[Axis], groups: int = 1) -> Any:
    """The kernel is (*taps, inputs of a group, outputs)."""
    *taps, inputs, outputs = kernel.shape
    if taps != [axis.taps for axis in axes] or inputs * groups != x.shape[-1] or outputs % groups:
        raise ValueError(f"the kernel {kernel.shape} in {groups} groups does not fit {x.shape}")
    axes = list(axes)
    for n, (axis, size) in enumerate(zip(axes, x.shape[1:], strict=False)):
        # Taps that only ever see padding are left out.
        reach = axis.before - (axis.count(size) - 1) * axis.stride
        first = min(max(-(-reach // axis.dilation), 0), axis.taps - 1)
        last = min(max((axis.before + size - 1) // axis.dilation, first), axis.taps - 1)
        before, after = first * axis.dilation, (axis.taps - 1 - last) * axis.dilation
        axes[n] = Axis(last + 1 - first, *axis[1:3], axis.before - before, axis.after - after)
        kernel = part(kernel, n, slice(first, last + 1))
    patches = windows(x, axes)
    positions, each = patches.shape[: 1 + len(axes)], outputs // groups
    if groups > 1 and inputs == 1:
        terms = patches[..., None] * kernel.reshape(*kernel.shape[:-2], groups, each)
        return terms.sum(_tap_axes(axes)).reshape(*positions, outputs)
    pairs = zip(np.split(patches, groups, -1), np.split(kernel, groups, -1), strict=True)
    return np.concatenate([a.reshape(*positions, -1) @ b.reshape(-1, each) for a, b in pairs], -1)


def spread(x: Any, strides: Sequence[int]) -> Any:
    """With zeros between an image's pixels, for a transposed convolution."""
    for axis, stride in enumerate(strides, 1):
        if stride > 1:
            widths = [(0, (stride - 1) * (n == axis + 1)) for n in range(x.ndim + 1)]
            size = x.shape[axis] * stride
            x = padded(np.expand_dims(x, axis + 1), widths).reshape(resized(x.shape, axis, size))
    return x


def max_pool(x: Any, axes: Sequence[Axis]) -> Any:
    lowest = -math.inf if x.dtype.kind == "f" else max(np.iinfo(x.dtype).min, -(2**24))
    return windows(x, axes, lowest).max(_tap_axes(axes))


def average_pool(x: Any, axes: Sequence[Axis], counted: Sequence[Sequence[int]] = ()) -> Any:
    """Padding counts only as far as `counted` says, before and after each axis."""
    sums, counts = windows(x, axes).sum(_tap_axes(axes)), np.ones(())
    for axis, size, ends in itertools.zip_longest(axes, x.shape[1:-1], counted):
        before, after = ends or (0, 0)
        check_size(axis.count(size) * axis.taps, False)
        starts = np.arange(axis.count(size)) * axis.stride - axis.before
        taps = starts[:, None] + np.arange(axis.taps) * axis.dilation
        counts = counts[..., None] * ((taps >= -before) & (taps < size + after)).sum(1)
    return sums / (counts[..., None] if np.ptp(counts) else counts.max())


def softmax(x: Any, axis: Any = -1) -> Any:
    powers = np.exp(x - x.max(axis, keepdims=True))
    return powers * (1 / powers.sum(axis, keepdims=True))


def log_softmax(x: Any, axis: Any = -1) -> Any:
    lowered = x - x.max(axis, keepdims=True)
    tops = (lowered == 0).astype(x.dtype)  # kept apart, so that a result near 0 is accurate
    rest = (np.exp(lowered) - tops).sum(axis, keepdims=True)
    return lowered - np.log1p(rest + (tops.sum(axis, keepdims=True) - 1))


def normalized(x: Any, axes: Any, epsilon: float) -> Any:
    """To a mean of 0 and a variance of 1."""
    centred = x - x.mean(axes, keepdims=True)
    return centred * (1 / np.sqrt((centred * centred).mean(axes, keepdims=True) + epsilon))


def erf(x: Value) -> Any:
    """SciPy's, which tracing then need not import."""
    return x.owner.result(pointwise("erf", x.node))


def gelu(x: Any, is_approximate: bool = False) -> Any:
    if is_approximate:
        return x * sigmoid(2 * math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))
    return 0.5 * x * (1 + erf(x * math.sqrt(0.5)))


def elu(x: Any, alpha: float = 1.0) -> Any:
    return np.where(x > 0, x, alpha * np.expm1(x))


def softplus(x: Any) -> Any:
    return np.logaddexp(x, 0)
