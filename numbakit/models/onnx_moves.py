"""ONNX's operators that only make, pick and place items."""

import math
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from numbakit.cells.maps import resized
from numbakit.cells.spellings.indexing import looked_up, overwritten
from numbakit.cells.spellings.moves import part
from numbakit.cells.standins import Value, check_size
from numbakit.models.functions import padded, picked
from numbakit.models.onnx_running import OPERATORS, Site, choice, operator

_ZERO = np.zeros(1, np.float32)


def _sizes(shape: Any) -> tuple[int, ...]:
    """Of an array that is about to be made."""
    sizes = tuple(map(int, np.ravel(shape)))
    check_size(math.prod(size or 1 for size in sizes), False)
    return sizes


def _axes(axes: Any) -> Any:
    return None if axes is None else tuple(map(int, np.ravel(axes)))


@operator("Constant")
def _constant(
    value: Any = None,
    value_float: Any = None,
    value_floats: Any = None,
    value_int: Any = None,
    value_ints: Any = None,
) -> Any:
    """The reader has stored those that have a `value`."""
    if value_int is not None or value_ints is not None:
        return np.array(value_int if value_ints is None else value_ints, np.int64)
    return np.array(value_float if value_floats is None else value_floats, np.float32)


@operator("Reshape")
def _reshape(x: Any, shape: Any, allowzero: int = 0) -> Any:
    return x.reshape([int(n) if n or allowzero else x.shape[at] for at, n in enumerate(shape)])


@operator("Slice")
def _slice(x: Any, starts: Any, ends: Any, axes: Any = None, steps: Any = None) -> Any:
    key = [slice(None)] * x.ndim
    for n, axis in enumerate(range(len(starts)) if axes is None else axes):
        start = max(int(starts[n]), -x.shape[axis])  # backwards too, it begins at the first item
        key[axis] = slice(start, int(ends[n]), None if steps is None else int(steps[n]))
    return x[tuple(key)]


@operator("Split")
def _split(x: Any, split: Any = None, *, axis: int = 0, num_outputs: int = 0, site: Site) -> Any:
    size, count = x.shape[axis], len(site.operation.outputs)
    if split is None:
        split = np.diff(np.minimum(np.arange(count + 1) * -(-size // count), size))
    if sum(split) != size or min(split) < 0 or num_outputs not in (0, count):
        raise ValueError(f"the parts {list(map(int, split))} do not make up an axis of size {size}")
    return tuple(np.split(x, np.cumsum(split)[:-1].tolist(), axis))


@operator("Pad")
def _pad(
    x: Any,
    pads: Any,
    given_fill: Any = None,
    axes: Any = None,
    mode: str = "constant",
    value: float = 0,
) -> Any:
    widths = np.zeros((x.ndim, 2), np.int64)
    widths[... if axes is None else axes] = np.reshape(pads, (2, -1)).T
    _sizes(
        [
            size + max(a, 0) + max(b, 0)
            for size, (a, b) in zip(x.shape, widths.tolist(), strict=True)
        ]
    )
    if choice("mode", mode, "constant", "reflect", "edge", "wrap") != "constant":
        x = padded(x, np.minimum(widths, 0))
        for axis in np.flatnonzero(widths.max(1) > 0).tolist():
            own = np.pad(np.arange(x.shape[axis]), np.maximum(widths[axis], 0), mode)  # type: ignore[call-overload]
            x = picked(x, own, axis)
        return x
    if isinstance(given_fill, Value):
        return np.where(padded(np.ones(x.shape, bool), widths), padded(x, widths), given_fill)
    return padded(x, widths, value if given_fill is None else given_fill.item())


@operator("Tile")
def _tile(x: Any, repeats: Any) -> Any:
    _sizes([size * int(count) for size, count in zip(x.shape, repeats, strict=True)])
    return np.tile(x, _sizes(repeats))


@operator("Range")
def _range(start: Any, limit: Any, delta: Any, stash_type: int = 1) -> Any:
    (count,) = _sizes(max(math.ceil((limit.item() - start.item()) / delta.item()), 0))
    return (start.item() + np.arange(count) * delta.item()).astype(start.dtype)


def _traced_like(x: Any, index: Any) -> Any:
    return index.owner.value_of(x) if isinstance(index, Value) else x


@operator("Gather")
def _gather(x: Any, given_index: Any, axis: int = 0) -> Any:
    axis = normalize_axis_index(axis, x.ndim)
    _sizes([*x.shape[:axis], given_index.size, *x.shape[axis + 1 :]])
    if isinstance(given_index, Value):
        return np.take(_traced_like(x, given_index), given_index, axis)
    return picked(x, given_index, axis)


@operator("GatherElements")
def _gather_elements(x: Any, index: Any, axis: int = 0) -> Any:
    own = resized(index.shape, axis := normalize_axis_index(axis, x.ndim), x.shape[axis])
    return np.take_along_axis(x[tuple(map(slice, own))], index, axis)


@operator("GatherND")
def _gather_points(x: Any, given_index: Any, batch_dims: int = 0, *, site: Site) -> Any:
    coordinates = np.unstack(given_index, axis=-1)
    return looked_up(site.runner.trace.value_of(x), coordinates, batch_dims, batch_dims)


@operator("ScatterND")
def _scatter_points(x: Any, positions: Any, updates: Any, reduction: str = "none") -> Any:
    choice("reduction", reduction, "none")
    outer, inner = x.shape[: positions.shape[-1]], x.shape[positions.shape[-1] :]
    points = positions.reshape(-1, len(outer))
    if not len(points):
        return x
    if ((points < np.negative(outer)) | (points >= outer)).any():
        raise IndexError(f"its indices do not all lie in the shape {outer}")
    points, updates = points % outer, updates.reshape(len(points), *inner)
    corner, box = points[0], tuple((points[-1] - points[0] + 1).tolist())
    # Exporters write `x[a:b] = updates` with all the points of a box.
    is_full = isinstance(x, Value) and min(box) > 0 and math.prod(box) == len(points)
    if is_full and np.array_equal(np.indices(box).reshape(len(box), -1).T, points - corner):
        return x.like(overwritten(x.node, corner.tolist(), updates.reshape(box + inner).node))
    sources = np.arange(count := math.prod(outer)).reshape(outer)
    sources[tuple(points.T)] = count + np.arange(len(points))
    return picked(np.concatenate([x.reshape(count, *inner), updates]), sources, 0)


@operator("ScatterElements")
def _scatter_elements(
    x: Any, positions: Any, updates: Any, axis: int = 0, reduction: str = "none"
) -> Any:
    coordinates = list(np.indices(positions.shape))
    coordinates[axis] = positions
    return _scatter_points(x, np.stack(coordinates, -1), updates, reduction)


@operator("ReverseSequence")
def _reverse_sequences(x: Any, given_lengths: Any, batch_axis: int = 1, time_axis: int = 0) -> Any:
    count = x.shape[time_axis]
    if not isinstance(given_lengths, Value) and (given_lengths == count).all():
        return np.flip(x, time_axis)
    times, lengths = np.arange(count)[:, None], given_lengths[None]
    index = np.where(times < lengths, lengths - 1 - times, times)
    index = (index.T if time_axis else index).reshape(x.shape[:2] + (1,) * (x.ndim - 2))
    return np.take_along_axis(_traced_like(x, index), index, time_axis)


@operator("OneHot")
def _one_hot(index: Any, depth: Any, given_values: Any, axis: int = -1) -> Any:
    *_, count = _sizes([*index.shape, depth.item()])
    index = index.astype(np.int64)[..., None]
    is_hot = np.where(index < 0, index + count, index) == np.arange(count)
    return np.moveaxis(np.where(is_hot, given_values[1], given_values[0]), -1, axis)


@operator("Trilu")
def _triangle(x: Any, k: Any = 0, upper: int = 1) -> Any:
    return (np.triu if upper else np.tril)(x, np.clip(k, -x.shape[-2], x.shape[-1]).item())


@operator("DepthToSpace")
def _depth_to_space(x: Any, *, blocksize: int, mode: str = "DCR") -> Any:
    (count, _, height, width), block = x.shape, blocksize
    if choice("mode", mode, "DCR", "CRD") == "DCR":
        x = x.reshape(count, block, block, -1, height, width).transpose(0, 3, 4, 1, 5, 2)
    else:
        x = x.reshape(count, -1, block, block, height, width).transpose(0, 1, 4, 2, 5, 3)
    return x.reshape(count, -1, height * block, width * block)


@operator("SpaceToDepth")
def _space_to_depth(x: Any, *, blocksize: int, mode: str = "DCR") -> Any:
    count, channels, height, width = x.shape
    height, width = height // blocksize, width // blocksize
    x = x.reshape(count, channels, height, blocksize, width, blocksize)
    order = (3, 5, 1) if choice("mode", mode, "DCR", "CRD") == "DCR" else (1, 3, 5)
    return x.transpose(0, *order, 2, 4).reshape(count, -1, height, width)


@operator("TopK")
def _top(constant: Any, k: Any, axis: int = -1, largest: int = 1, sorted: int = 1) -> Any:
    """As exporters sort the lengths of packed sequences."""
    ranks = np.unique_inverse(constant).inverse_indices.reshape(constant.shape)
    order = np.argsort(-ranks if largest else ranks, axis, stable=True)
    order = part(order, axis, slice(np.ravel(k)[0]))
    return np.take_along_axis(constant, order, axis), order


@operator("SplitToSequence")
def _split_to_list(x: Any, split: Any = None, axis: int = 0, keepdims: int = 1) -> Any:
    if split is None and not keepdims:
        return list(np.unstack(x, axis=axis))
    each = 1 if split is None else split
    cuts = np.cumsum(each)[:-1] if np.ndim(each) else np.arange(each, x.shape[axis], each)
    return list(np.split(x, cuts.tolist(), axis))


_COORDINATES = {  # of an output's pixels in the input, from their numbers, the scale and the sizes
    "half_pixel": lambda n, scale, old, new: (n + 0.5) / scale - 0.5,
    "pytorch_half_pixel": lambda n, scale, old, new: ((n + 0.5) / scale - 0.5) * (new > 1),
    "align_corners": lambda n, scale, old, new: n * (old - 1) / max(new - 1, 1),
    "asymmetric": lambda n, scale, old, new: n / scale,
    "tf_half_pixel_for_nn": lambda n, scale, old, new: (n + 0.5) / scale,
}
_ROUNDINGS: dict[str, Any] = {
    "round_prefer_floor": lambda at: np.ceil(at - 0.5),
    "round_prefer_ceil": lambda at: np.floor(at + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}


@operator("Resize", "Upsample")
def _resize(
    x: Any,
    roi: Any = None,
    scales: Any = None,
    sizes: Any = None,
    *,
    mode: str = "nearest",
    coordinate_transformation_mode: str = "half_pixel",
    nearest_mode: str = "round_prefer_floor",
    axes: Any = None,
    antialias: int = 0,
    keep_aspect_ratio_policy: str = "stretch",
    cubic_coeff_a: float = 0,  # these three concern only modes that are refused
    exclude_outside: int = 0,
    extrapolation_value: float = 0,
    site: Site,
) -> Any:
    if site.operation.version < 11:  # it then had only scales, and one way to place pixels
        scales, coordinate_transformation_mode, nearest_mode = roi, "asymmetric", "floor"
        if mode == "nearest" and min(scales) < 1:
            raise ValueError(f"scales = {scales} are not supported before operator set 11")
    choice("mode", mode, "nearest", "linear")
    choice("antialias", antialias, 0)
    choice("keep_aspect_ratio_policy", keep_aspect_ratio_policy, "stretch")
    choice("coordinate_transformation_mode", coordinate_transformation_mode, *_COORDINATES)
    has_sizes = sizes is not None and sizes.size
    for axis, given in zip(axes or range(x.ndim), sizes if has_sizes else scales, strict=True):
        old = x.shape[axis := normalize_axis_index(axis, x.ndim)]
        new, scale = (given, np.float32(given / old)) if has_sizes else (old * given, given)
        if scale == 1:
            continue
        new = _sizes(resized(x.shape, axis, new))[axis]
        numbers = np.arange(new, dtype=np.float32)
        at = _COORDINATES[coordinate_transformation_mode](numbers, scale, old, new).clip(0, old - 1)
        if mode == "nearest":
            x = picked(x, _ROUNDINGS[nearest_mode](at).astype(int), axis)
        else:
            low, high = (picked(x, ends(at).astype(int), axis) for ends in (np.floor, np.ceil))
            weight = (at % 1).reshape(-1, *[1] * (x.ndim - 1 - axis))
            x = (low * (1 - weight) + high * weight).astype(x.dtype)
    return x


OPERATORS.update(
    Identity=lambda x: x,
    Shape=lambda x, *, start=0, end=None: np.array(x.shape[start:end], np.int64),
    Size=lambda x: np.array(x.size, np.int64),
    ConstantOfShape=lambda shape, value=_ZERO: np.broadcast_to(value.ravel()[0], _sizes(shape)),
    EyeLike=lambda x, *, dtype=None, k=0: np.eye(
        _sizes(x.shape)[0], x.shape[1], k, dtype or x.dtype
    ),
    NonZero=lambda constant: np.array(np.nonzero(constant), np.int64),
    Expand=lambda x, shape: np.broadcast_to(x, _sizes(np.broadcast_shapes(x.shape, _sizes(shape)))),
    Flatten=lambda x, *, axis=1: x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:])),
    Squeeze=lambda x, axes=None: np.squeeze(x, _axes(axes) or None),
    Unsqueeze=lambda x, axes: np.expand_dims(x, _axes(axes)),
    Transpose=lambda x, *, perm=None: np.transpose(x, perm),
    Concat=lambda *parts, axis: np.concatenate(parts, axis),
    SequenceConstruct=lambda *given: list(given),
    SequenceAt=lambda items, positions: items[positions.item()],
    ConcatFromSequence=lambda items, *, axis, new_axis=0: (
        np.stack if new_axis else np.concatenate
    )(items, axis),
)
