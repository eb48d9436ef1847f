"""Keras's layers with several inputs, and the functions of tensors that it saves as layers."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from numbakit.models import functions
from numbakit.models.keras_layers import ACTIVATIONS
from numbakit.models.keras_running import Call, Masked, Time, runs

# Before it, a merged step is masked if any of its parts is. Since, only if all of them are.
_LENIENT = 3, 4


def _merging(merge: Callable[..., Any]) -> Callable[..., Masked]:
    """`merge` takes the arrays, and the masks that it is to heed."""

    def merged(call: Call, xs: list[Any]) -> Masked:
        rank, is_lenient = max(x.ndim for x in xs), call.run.release >= _LENIENT
        heeded = [
            mask[..., None] if is_lenient and mask is not None and x.ndim == rank else None
            for x, mask in zip(xs, call.masks, strict=True)
        ]
        y = merge([np.expand_dims(x, tuple(range(1, 1 + rank - x.ndim))) for x in xs], heeded)
        masks = [mask for mask in call.masks if mask is not None]
        if len(masks) < (len(xs) if is_lenient else 1):
            return Masked(y)
        join = np.logical_or if is_lenient else np.logical_and
        return Masked(y, functools.reduce(join, call.lined_up(*masks)))

    return merged


def _product(xs: list[Any], masks: list[Any]) -> Any:
    factors = (x if m is None else np.where(m, x, 1) for x, m in zip(xs, masks, strict=True))
    y = functools.reduce(np.multiply, factors)
    if any(mask is None for mask in masks):
        return y
    return np.where(functools.reduce(np.logical_or, masks), y, 0)


def _extreme(choose: Callable[..., Any], xs: list[Any], masks: list[Any]) -> Any:
    y, is_there = xs[0], masks[0]
    for x, mask in zip(xs[1:], masks[1:], strict=True):
        x = x if mask is None else np.where(mask, x, y)
        y = choose(y if is_there is None else np.where(is_there, y, x), x)
        is_there = None if mask is None or is_there is None else np.logical_or(is_there, mask)
    return y


runs("Add")(_merging(lambda xs, _: functools.reduce(np.add, xs)))
runs("Subtract")(_merging(lambda xs, _: operator.sub(*xs)))
runs("Average")(_merging(lambda xs, _: functools.reduce(np.add, xs) / len(xs)))
runs("Multiply")(_merging(_product))
runs("Maximum")(_merging(functools.partial(_extreme, np.maximum)))
runs("Minimum")(_merging(functools.partial(_extreme, np.minimum)))


@runs("ops.Concatenate")
def _joined(call: Call, xs: list[Any], *, axis: int = 0) -> Any:
    return np.concatenate(call.lined_up(*xs), call.along(xs[0], axis)[0])


@runs("Concatenate")
def _concatenate(call: Call, xs: list[Any], *, axis: int) -> Masked:
    y = _joined(call, xs, axis=axis)
    if all(mask is None for mask in call.masks):
        return Masked(y)
    # A mask that lacks the last axis needs only one column of it.
    columns = [
        np.ones_like(x[..., :1], bool) if mask is None else mask.reshape(*x.shape[:-1], -1)
        for x, mask in zip(xs, call.masks, strict=True)
    ]
    join = np.any if call.run.release >= _LENIENT else np.all
    return Masked(y, join(np.concatenate(columns, axis), -1))


@runs("Dot")
def _dot(call: Call, xs: list[Any], *, axes: Any, normalize: bool) -> Any:
    factors, least = [], 1e-14 if call.run.release >= (3,) else 1e-12
    for x, axis in zip(xs, np.broadcast_to(axes, 2).tolist(), strict=True):
        call.along(x, sorted({1, axis % x.ndim}))
        x = np.moveaxis(x, axis, -1)
        squares = np.maximum((x * x).sum(-1, keepdims=True), least)
        factors.append(x / np.sqrt(squares) if normalize else x)
    a, b = (x.reshape(len(x), -1, x.shape[-1]) for x in factors)
    sizes = [size for x in factors for size in x.shape[1:-1]]
    return (a @ b.mT).reshape(len(a), *(sizes or [1]))


def _attended(
    call: Call, scores: Any, values: Any, is_causal: bool, with_scores: bool
) -> list[Masked]:
    call.along(scores, 1)
    of_queries, of_values = [*call.masks, None][:2]
    is_seen: Any = np.tri(*scores.shape[-2:], dtype=bool) if is_causal else None
    if of_values is not None:
        own = of_values[..., None, :]
        is_seen = own if is_seen is None else np.logical_and(own, is_seen)
    weights = functions.softmax(scores if is_seen is None else scores - np.where(is_seen, 0, 1e9))
    if is_seen is not None and call.run.release >= (3, 16):
        weights = np.where(is_seen, weights, 0)
    y = weights @ values
    y = y if of_queries is None else np.where(of_queries[..., None], y, 0)
    return [Masked(y, of_queries), Masked(weights)][: 1 + with_scores]


@runs("Attention")
def _attention(
    call: Call,
    xs: list[Any],
    *,
    use_scale: bool,
    score_mode: str = "dot",
    causal: bool = False,
    use_causal_mask: bool = False,
    return_attention_scores: bool = False,
) -> list[Masked]:
    queries, values, keys = [*xs, xs[1]][:3]
    sizes = queries.shape[-1:] if score_mode == "additive" else ()
    scale = call.weight(*sizes) if use_scale else 1
    if score_mode == "dot":
        scores = queries @ keys.mT * scale
    elif score_mode in ("concat", "additive"):
        sums = queries[..., None, :] + keys[..., None, :, :]
        terms = scale * np.tanh(sums) if sizes else call.weight() * np.tanh(scale * sums)
        scores = terms.sum(-1)
    else:
        raise ValueError(f"score_mode = {score_mode!r} is not one of Keras's")
    return _attended(call, scores, values, causal or use_causal_mask, return_attention_scores)


runs("AdditiveAttention")(functools.partial(_attention, score_mode="additive"))


# Before 3.16, Keras 3 saves the steps that compute a mask among these.
def _pointwise(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda call, *operands: function(*call.lined_up(*operands))


def _reduction(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda call, x, *, axis=None, keepdims=False: function(
        x, call.along(x, axis), keepdims=keepdims
    )


_POINTWISE: dict[str, Any] = {
    **{"Add": np.add, "Subtract": np.subtract, "Multiply": np.multiply, "Negative": np.negative},
    **dict.fromkeys(["Divide", "TrueDivide", "Truediv"], np.divide),
    **{"NotEqual": np.not_equal, "LogicalAnd": np.logical_and, "LogicalOr": np.logical_or},
    **{name.title(): ACTIVATIONS[name] for name in ("tanh", "sigmoid", "relu")},
}
for _name, _function in _POINTWISE.items():
    runs(f"ops.{_name}")(_pointwise(_function))
for _name in "Any", "All", "Sum", "Mean", "Max":
    runs(f"ops.{_name}")(_reduction(getattr(np, _name.lower())))
runs("ops.ZerosLike")(lambda call, x, *, dtype=None: np.zeros_like(x, dtype))
runs("ops.OnesLike")(lambda call, x, *, dtype=None: np.ones_like(x, dtype))
runs("ops.Cast ops.ConvertToTensor")(lambda call, x, *, dtype=None: x.astype(dtype or x.dtype))
runs("ops.Squeeze")(lambda call, x, *, axis=None: np.squeeze(x, call.along(x, axis)))


@runs("ops.ExpandDims")
def _expand_dims(call: Call, x: Any, *, axis: Any) -> Any:
    call.along(y := np.expand_dims(x, axis), axis)
    return y


@runs("ops.GetItem")
def _get_item(call: Call, x: Any, key: Any = None, *, slice_spec: Any = None) -> Any:
    key = key if slice_spec is None else slice_spec
    entries, whole = key if isinstance(key, list) else [key], slice(None)
    if not all(isinstance(each, int | slice | None) or each is ... for each in entries):
        raise ValueError(f"its index, {key!r:.80}, has more than integers and slices")
    at = entries.index(...) if ... in entries else len(entries)
    skipped = x.ndim - sum(each not in (None, ...) for each in entries)
    entries = [*entries[:at], *[whole] * skipped, *entries[at + 1 :]]
    if call.is_stepping and entries[:2] == [whole, -1]:
        call.time = Time.SO_FAR
    call.along(x, [n for n, each in enumerate(entries[: min(x.ndim, 2)]) if each != whole])
    return x[tuple(entries)]
