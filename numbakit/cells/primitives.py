"""All that a graph is made of: each operation's kind, its value, its gradient and its code.

In a gradient's rule, `g` is the gradient of the result `y`. None stands for no gradient.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from numbakit.cells import adjoints
from numbakit.cells.graph import (
    PRIMITIVES,
    Kind,
    Node,
    Primitive,
    broadcast,
    folded,
    pointwise,
    product,
    reshaped,
    sliced,
    transposed,
    where,
    with_starts,
)
from numbakit.cells.maps import IndexMap, Shape

FUNCTION_COST = 20


def power(x: Node, exponent: float) -> Node:
    """Whole powers are products."""
    if exponent == 0.5:
        return pointwise("sqrt", x)
    if not exponent.is_integer():
        return pointwise("power", x, exponent)
    if exponent < 0:
        x = 1 / x  # first: the gradient of a last division would overflow where the true one fits
    result = x if exponent else where(x, 1, 1)
    for bit in f"{abs(int(exponent)):b}"[1:]:
        result = result * result * x if bit == "1" else result * result
    return result


def _larger_gradient(g: Node, a: Node, b: Node) -> tuple[Node, Node]:
    """Equal arguments get half each."""
    return where(a > b, g, where(a < b, 0, g * 0.5)), where(b > a, g, where(b < a, 0, g * 0.5))


def _clip_gradient(g: Node, y: Node, x: Node, low: Node, high: Node) -> tuple[Node, ...]:
    """At a bound, `x` gets all of it."""
    is_high = pointwise("maximum", x, low) > high
    of_raised = where(is_high, 0, g)
    return where(x < low, 0, of_raised), where(x < low, of_raised, 0), where(is_high, g, 0)


def _logaddexp_gradient(g: Node, y: Node, a: Node, b: Node) -> tuple[Node, Node]:
    lead = where(pointwise("equal", a, b), 0, a - b)
    return g * pointwise("sigmoid", lead), g * pointwise("sigmoid", -lead)


def _power_gradient(g: Node, y: Node, x: Node, c: Node) -> tuple[Node, Node | None]:
    if c.op == "number":
        return g * c * power(x, c.settings[0] - 1), None
    of_x = where(c, g * c * pointwise("power", x, c - 1), 0)
    return of_x, where(x, g * (y * pointwise("log", x)), 0)


def _angle_gradient(g: Node, angle: Node, y: Node, x: Node) -> list[Node]:
    radius = pointwise("hypot", y, x)
    return [where(radius, g * (leg / radius / radius), 0) for leg in (x, -y)]


def _max_gradient(g: Node, y: Node, x: Node, axes: Shape) -> tuple[Node]:
    is_largest = pointwise("equal", x, y)
    return (where(is_largest, g / folded("sum", is_largest, axes), 0),)


def _product_gradient(g: Node, y: Node, a: Node, b: Node) -> tuple[Node, Node]:
    lines_of_g, lines_of_a = (reshaped(v, (v.size // v.shape[-1], v.shape[-1])) for v in (g, a))
    if a.has_rows:
        of_b = Node("outer", [g, a], b.shape[::-1], has_rows=False)
    else:
        of_b = product(transposed(lines_of_g), lines_of_a)
    return product(g, transposed(b)), transposed(of_b)


def _take_gradient(g: Node, y: Node, table: Node, index: Node) -> tuple[Node, None]:
    op = "put" if table.has_rows == y.has_rows else "tally"
    return Node(op, [g, index], table.shape, has_rows=table.has_rows), None


def _concatenate_gradient(g: Node, y: Node, *given: Any) -> list[Node]:
    axis = given[-1]
    return [sliced(g, start, start + part.shape[axis], axis) for start, part in with_starts(y)]


def _none(g: Node, y: Node, *args: Node) -> list[None]:
    return [None] * len(args)


def _refused(*_: Any) -> None:
    raise TypeError("a step with a loop inside has no gradient; this model's is for inference")


def _sigmoid(x: Any) -> Any:
    from scipy.special import expit  # slow to import

    return expit(x)


def _erf(x: Any) -> Any:
    from scipy.special import erf

    return erf(x)


def _maximum_code(m: Any, a: Any, b: Any) -> Any:
    return b.is_nan().select(b, (b > a).select(b, a))


def _minimum_code(m: Any, a: Any, b: Any) -> Any:
    return b.is_nan().select(b, (b < a).select(b, a))


def _logaddexp_code(m: Any, a: Any, b: Any) -> Any:
    rest = a.equals(b).select(math.log(2), m.log1p(m.exp(0 - abs(a - b))))  # equal infinities too
    return _maximum_code(m, a, b) + rest


def _positions(at: IndexMap) -> np.ndarray:
    grids = np.indices(at.shape, sparse=True)
    return np.broadcast_to(sum(map(operator.mul, grids, at.strides), at.offset), at.shape)


def _before(node: Node, array: np.ndarray) -> Shape:
    """The shape of its axis for B, if it has one."""
    return array.shape[: array.ndim - len(node.shape)]


def _view(node: Node, x: np.ndarray) -> np.ndarray:
    at, rows = node.settings[0], _before(node.args[0], x)
    items = np.ascontiguousarray(x).reshape(*rows, node.args[0].size)[..., at.offset :]
    strides = *items.strides[:-1], *(stride * x.itemsize for stride in at.strides)
    return np.lib.stride_tricks.as_strided(items, rows + at.shape, strides, writeable=False)


def _lines(index: np.ndarray, count: int) -> np.ndarray:
    return np.where((index >= 0) & (index < count), index, 0).astype(np.intp)


def _take(node: Node, table: np.ndarray, index: np.ndarray) -> np.ndarray:
    lines = _lines(index, table.shape[-2])
    return table[lines] if table.ndim == 2 else np.take_along_axis(table, lines[..., None], 1)


def _added_at(size: Shape, positions: np.ndarray, items: np.ndarray) -> np.ndarray:
    np.add.at(sums := np.zeros(size, items.dtype), positions, items)
    return sums


def _pointwise(
    function: Any, gradient: Callable[..., Any], code: Any = None, cost: int = 0, **more: Any
) -> Primitive:
    """By default its code is the backend's function of the same name."""
    named = operator.attrgetter(function.__name__.lstrip("_"))
    return Primitive(
        Kind.POINTWISE,
        lambda node, *arrays: function(*arrays),
        gradient,
        code or (lambda m, *x: named(m)(*x)),
        cost or (1 if code else FUNCTION_COST),
        **more,
    )


def _scaling(*row: Any) -> Primitive:
    return _pointwise(*row, scales_gradient=True)


def _fold(function: Any, gradient: Callable[..., Any], op: str, start: float) -> Primitive:
    def on_arrays(node: Node, x: np.ndarray) -> Any:
        return function(x, tuple(a - len(node.shape) for a in node.settings[0]), keepdims=True)

    return Primitive(Kind.FOLD, on_arrays, gradient, fold=(op, start))


PRIMITIVES.update(
    add=_pointwise(np.add, lambda g, y, a, b: (g, g), lambda m, a, b: a + b),
    subtract=_pointwise(np.subtract, lambda g, y, a, b: (g, -g), lambda m, a, b: a - b),
    multiply=_scaling(np.multiply, lambda g, y, a, b: (g * b, g * a), lambda m, a, b: a * b),
    divide=_scaling(np.divide, lambda g, y, a, b: (g / b, -(g / b) * y), lambda m, a, b: a / b, 8),
    less=_pointwise(np.less, _none, lambda m, a, b: (a < b).select(1, 0)),
    less_equal=_pointwise(np.less_equal, _none, lambda m, a, b: (a <= b).select(1, 0)),
    equal=_pointwise(np.equal, _none, lambda m, a, b: a.equals(b).select(1, 0)),
    where=_pointwise(
        np.where,
        lambda g, y, c, a, b: (None, where(c, g, 0), where(c, 0, g)),
        lambda m, c, a, b: c.equals(0).select(b, a),
    ),
    maximum=_pointwise(np.maximum, lambda g, y, a, b: _larger_gradient(g, a, b), _maximum_code),
    minimum=_pointwise(np.minimum, lambda g, y, a, b: _larger_gradient(g, b, a), _minimum_code),
    clip=_pointwise(
        np.clip,
        _clip_gradient,
        lambda m, x, low, high: _minimum_code(m, _maximum_code(m, x, low), high),
    ),
    absolute=_pointwise(
        np.absolute, lambda g, y, x: (where(x < 0, -g, where(x > 0, g, 0)),), lambda m, x: abs(x)
    ),
    stop_gradient=_pointwise(np.positive, _none, lambda m, x: x),
    floor=_pointwise(np.floor, _none, cost=1),
    rint=_pointwise(np.rint, _none, cost=1),
    power=_scaling(np.power, _power_gradient),
    sqrt=_scaling(np.sqrt, lambda g, y, x: (g * 0.5 / y,), None, 8),
    exp=_scaling(np.exp, lambda g, y, x: (g * y,)),
    expm1=_scaling(np.expm1, lambda g, y, x: (g * pointwise("exp", x),)),
    log=_scaling(np.log, lambda g, y, x: (g / x,)),
    log2=_scaling(np.log2, lambda g, y, x: (g / x * (1 / math.log(2)),)),
    log10=_scaling(np.log10, lambda g, y, x: (g / x * (1 / math.log(10)),)),
    log1p=_scaling(np.log1p, lambda g, y, x: (g / (1 + x),)),
    logaddexp=_scaling(np.logaddexp, _logaddexp_gradient, _logaddexp_code, 2 * FUNCTION_COST),
    tanh=_scaling(np.tanh, lambda g, y, x: (g * (1 - y * y),)),
    sigmoid=_scaling(_sigmoid, lambda g, y, x: (g * (y * (1 - y)),)),
    erf=_scaling(_erf, lambda g, y, x: (g * (pointwise("exp", -x * x) * (2 / math.pi**0.5)),)),
    sin=_scaling(np.sin, lambda g, y, x: (g * pointwise("cos", x),)),
    cos=_scaling(np.cos, lambda g, y, x: (-g * pointwise("sin", x),)),
    tan=_scaling(np.tan, lambda g, y, x: (g * (1 + y * y),)),
    arcsin=_scaling(np.arcsin, lambda g, y, x: (g / power((1 - x) * (1 + x), 0.5),)),
    arccos=_scaling(np.arccos, lambda g, y, x: (-g / power((1 - x) * (1 + x), 0.5),)),
    arctan=_scaling(np.arctan, lambda g, y, x: (g / (1 + x * x),)),
    arctan2=_scaling(np.arctan2, _angle_gradient),
    hypot=_scaling(np.hypot, lambda g, y, *legs: [where(y, g * (leg / y), 0) for leg in legs]),
    sinh=_scaling(np.sinh, lambda g, y, x: (g * pointwise("cosh", x),)),
    cosh=_scaling(np.cosh, lambda g, y, x: (g * pointwise("sinh", x),)),
    arcsinh=_scaling(np.arcsinh, lambda g, y, x: (g / pointwise("hypot", x, 1),)),
    arccosh=_scaling(np.arccosh, lambda g, y, x: (g / (power(x - 1, 0.5) * power(x + 1, 0.5)),)),
    arctanh=_scaling(np.arctanh, lambda g, y, x: (g / ((1 - x) * (1 + x)),)),
    sum=_fold(np.sum, lambda g, y, x, axes: (broadcast(g, x.shape),), "add", 0.0),
    max=_fold(np.max, _max_gradient, "maximum", -math.inf),
    product=Primitive(Kind.PRODUCT, lambda node, a, b: a @ b, _product_gradient),
    view=Primitive(Kind.MOVE, _view, lambda g, y, x, at: (adjoints.of_view(g, x, at),)),
    concatenate=Primitive(
        Kind.MOVE,
        lambda node, *parts: np.concatenate(parts, node.settings[0] - len(node.shape)),
        _concatenate_gradient,
    ),
    take=Primitive(Kind.MOVE, _take, _take_gradient),
    # The same in every row.
    lift=Primitive(
        Kind.MOVE,
        lambda node, x: x,
        lambda g, y, x: (Node("total", [g], x.shape, has_rows=False),),
    ),
    # The gradients of a view and of a lookup.
    spread=Primitive(
        Kind.SCATTER,
        lambda node, g: _added_at((node.size,), _positions(*node.settings), g).reshape(node.shape),
    ),
    put=Primitive(Kind.SCATTER, lambda n, g, i: _added_at(n.shape, _lines(i, n.shape[0]), g)),
    # Engines compute these: `g.sum(0)`, `g.T @ a`, and a `put` of all rows into one table.
    **dict.fromkeys(["total", "outer", "tally"], Primitive(Kind.TOTAL)),
    copy=Primitive(Kind.COPY),
    **dict.fromkeys(["history", "turn", "loop", "looped"], Primitive(Kind.LOOP, None, _refused)),
    # What a run is given, a state that is kept in place, and in a nest an item in memory.
    **dict.fromkeys(
        ["given", "window", "weight", "constant", "number", "load"], Primitive(Kind.LEAF)
    ),
)
