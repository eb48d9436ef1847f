"""Sums, extremes and what is made of them, over any axes but B."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from numbakit.cells.graph import Node, folded, pointwise, reshaped, where
from numbakit.cells.maps import Shape, resized
from numbakit.cells.primitives import power
from numbakit.cells.spellings.elementwise import arithmetic_result, dtype_of
from numbakit.cells.spellings.moves import row_axes
from numbakit.cells.standins import INTEGER, SPELLINGS, Trace, Value, check_size, refuse, spells

Reduction = Callable[[Node, Shape], Node]  # which keeps the axes
_LOG_SUM = "logaddexp.reduce"


def _sum(x: Node, axes: Shape) -> Node:
    return folded("sum", x, axes)


def _max(x: Node, axes: Shape) -> Node:
    return folded("max", x, axes)


def _min(x: Node, axes: Shape) -> Node:
    return -_max(-x, axes)


def _count(x: Node, axes: Shape) -> int:
    return math.prod(x.shape[axis] for axis in axes)


def _mean(x: Node, axes: Shape) -> Node:
    return _sum(x, axes) / _count(x, axes)


def _variance(x: Node, axes: Shape, ddof: float) -> Node:
    centred = x - _mean(x, axes)
    return _sum(centred * centred, axes) / max(_count(x, axes) - ddof, 0)


def _root(x: Node) -> Node:
    """With no gradient at 0, as PyTorch's norms have."""
    return where(x, pointwise("sqrt", x), 0)


def _log_sum_exp(x: Node, axes: Shape) -> Node:
    top = pointwise("stop_gradient", _max(x, axes))
    top = where(pointwise("absolute", top) < math.inf, top, 0)
    return pointwise("log", _sum(pointwise("exp", x - top), axes)) + top


def _reduced(name: str, a: Value, axis: Any, keepdims: bool, reduction: Reduction) -> Node:
    axes = row_axes(name, a, axis)
    if not _count(a.node, axes) and name not in ("sum", "any", "all", "norm", _LOG_SUM):
        raise ValueError(f"{name} has nothing to reduce in the shape {a.shape}")
    node = reduction(a.node, axes)
    kept = tuple(size for axis, size in enumerate(node.shape) if axis not in axes)
    return node if keepdims else reshaped(node, kept)


def _spell(function: Any, reduction: Reduction, *others: Any) -> None:
    """`others` are more of its names. A ufunc's `reduce` has another default axis."""
    name = function.__name__

    def spelling(trace: Trace, a: Value, axis: Any = None, *, keepdims: bool = False) -> Value:
        node, dtype = _reduced(name, a, axis, keepdims, reduction), dtype_of(function, [a])
        return arithmetic_result(trace, node, dtype) if name == "sum" else trace.result(node, dtype)

    def method(trace: Trace, _: Any, a: Value, axis: Any = 0, *, keepdims: bool = False) -> Value:
        return spelling(trace, a, axis, keepdims=keepdims)

    SPELLINGS.update({key: method if type(key) is str else spelling for key in (function, *others)})


_spell(np.sum, _sum, "add.reduce")
_spell(np.mean, _mean)
_spell(np.max, _max, np.amax, "maximum.reduce")
_spell(np.min, _min, np.amin, "minimum.reduce")
_spell(np.any, lambda x, axes: _sum(where(x, 1, 0), axes) > 0)
_spell(np.all, lambda x, axes: _sum(where(x, 0, 1), axes) <= 0)


@spells(_LOG_SUM)
def _logaddexp(trace: Trace, _: Any, a: Value, axis: Any = 0, *, keepdims: bool = False) -> Value:
    return trace.result(_reduced(_LOG_SUM, a, axis, keepdims, _log_sum_exp))


@spells(np.var)
def _var(
    trace: Trace, a: Value, axis: Any = None, *, ddof: int = 0, keepdims: bool = False
) -> Value:
    return trace.result(_reduced("var", a, axis, keepdims, lambda x, own: _variance(x, own, ddof)))


@spells(np.std)
def _std(
    trace: Trace, a: Value, axis: Any = None, *, ddof: int = 0, keepdims: bool = False
) -> Value:
    node = _reduced("std", a, axis, keepdims, lambda x, own: _variance(x, own, ddof))
    return trace.result(_root(node))


@spells(np.linalg.norm)
def _norm(
    trace: Trace, x: Value, ord: Any = None, axis: Any = None, keepdims: bool = False
) -> Value:
    def norm(node: Node, axes: Shape) -> Node:
        if ord is None or (ord, len(axes)) in ((2, 1), ("fro", 2)):
            return _root(_sum(node * node, axes))
        if len(axes) > 1 or isinstance(ord, str) or not (ord > 0 or ord == -math.inf):
            refuse(f"norm with ord={ord!r} and axis={axis}")
        if math.isinf(ord):
            return (_max if ord > 0 else _min)(pointwise("absolute", node), axes)
        return power(_sum(power(pointwise("absolute", node), float(ord)), axes), 1 / ord)

    return trace.result(_reduced("norm", x, axis, keepdims, norm))


@spells(np.trace)
def _trace(trace: Trace, a: Value, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Any:
    return a.diagonal(offset, axis1, axis2).sum(-1)


def _spell_position(function: Any, extreme: Reduction) -> None:
    def spelling(trace: Trace, a: Value, axis: Any = None, *, keepdims: bool = False) -> Value:
        def first(x: Node, axes: Shape) -> Node:
            """Of the extreme items. A NaN counts as one."""
            shape = (1,) * len(x.shape)
            for own in axes:
                shape = resized(shape, own, x.shape[own])
            check_size(math.prod(shape), True)
            positions = trace.value_of(np.arange(count := math.prod(shape)).reshape(shape)).node
            is_extreme = where(pointwise("equal", x, x), pointwise("equal", x, extreme(x, axes)), 1)
            return _min(where(is_extreme, positions, count), axes) + 0

        return trace.result(_reduced(function.__name__, a, axis, keepdims, first), INTEGER)

    SPELLINGS[function] = spelling


_spell_position(np.argmax, _max)
_spell_position(np.argmin, _min)
