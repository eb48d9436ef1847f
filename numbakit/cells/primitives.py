"""All that a graph is made of: each operation's shape, its value, its gradient and its code.

In a gradient's rule, `g` is the gradient of the result `y`. None stands for no gradient. The leaves
are not here: a "given" value, a "weight", a "constant" array and a "number".
"""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from numbakit.cells.graph import (
    PRIMITIVES,
    Node,
    Primitive,
    Shape,
    apply,
    broadcast,
    pointwise,
    reshaped,
    shown,
    sliced,
    transposed,
)


def _common_shape(*shapes: Shape) -> Shape:
    has_rows = any(None in shape for shape in shapes)
    try:
        common = np.broadcast_shapes(*(shape[1:] if None in shape else shape for shape in shapes))
        if not has_rows:
            return common
        if common[:-1] in ((), (1,)):
            return None, common[-1]
    except ValueError:
        pass
    raise ValueError(f"the shapes {' and '.join(map(shown, shapes))} do not broadcast together")


def _resized(shape: Shape, axis: int, size: int) -> Shape:
    return *shape[:axis], size, *shape[axis + 1 :]


def _joined_shape(*given: Any) -> Shape:
    *shapes, axis = given
    if len({(len(shape), _resized(shape, axis, 0)) for shape in shapes}) > 1:
        raise ValueError(f"the shapes {' and '.join(map(shown, shapes))} cannot be concatenated")
    return _resized(shapes[0], axis, sum(shape[axis] for shape in shapes))


def _product_shape(a: Shape, b: Shape) -> Shape:
    if len(a) != 2 or len(b) != 2 or a[1] != b[0]:
        raise ValueError(f"the shapes {shown(a)} and {shown(b)} cannot be multiplied as matrices")
    return a[0], b[1]


def where(condition: Any, then: Any, otherwise: Any) -> Node:
    return pointwise("where", condition, then, otherwise)


def power(x: Node, exponent: float) -> Node:
    """Whole powers are products, which suit negative numbers too."""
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


def _max_gradient(g: Node, y: Node, x: Node, axis: int) -> tuple[Node]:
    is_largest = pointwise("equal", x, y)
    return (where(is_largest, g / apply("sum", [is_largest], axis), 0),)


def _broadcast_gradient(g: Node, y: Node, x: Node, shape: Shape) -> tuple[Node]:
    if y.has_rows and not x.has_rows:
        return (apply("total", [g]),)
    for axis, size in enumerate((1,) * (len(shape) - len(x.shape)) + x.shape):
        if size != shape[axis]:
            g = apply("sum", [g], axis)
    return (reshaped(g, x.shape),)


def _concatenate_gradient(g: Node, y: Node, *given: Any) -> list[Node]:
    (*parts, axis), start, gradients = given, 0, []
    for part in parts:
        gradients.append(sliced(g, start, start + part.shape[axis], axis))
        start += part.shape[axis]
    return gradients


def _product_gradient(g: Node, y: Node, a: Node, b: Node) -> tuple[Node, Node]:
    of_b = apply("outer", [g, a]) if a.has_rows else apply("product", [transposed(g), a])
    return apply("product", [g, transposed(b)]), transposed(of_b)


def _sigmoid(x: Any) -> Any:
    from scipy.special import expit  # slow to import

    return expit(x)


def _maximum_code(m: Any, a: Any, b: Any) -> Any:
    return ((b > a) | b.is_nan()).select(b, a)


def _minimum_code(m: Any, a: Any, b: Any) -> Any:
    return ((b < a) | b.is_nan()).select(b, a)


def _logaddexp_code(m: Any, a: Any, b: Any) -> Any:
    rest = a.equals(b).select(math.log(2), m.log1p(m.exp(0 - abs(a - b))))  # equal infinities too
    return _maximum_code(m, a, b) + rest


def _none(*_: Any) -> tuple[None, None]:
    return None, None


def _pointwise(on_arrays: Any, gradient: Callable[..., Any], code: Any = None) -> Primitive:
    """By default its code is the backend's function of the same name."""
    named = operator.attrgetter(on_arrays.__name__.lstrip("_"))
    return Primitive(_common_shape, on_arrays, gradient, code or (lambda m, *x: named(m)(*x)))


def _reduction(on_arrays: Any, gradient: Callable[..., Any]) -> Primitive:
    return Primitive(
        lambda shape, axis: _resized(shape, axis, 1),
        lambda x, axis: on_arrays(x, axis, keepdims=True),
        gradient,
    )


PRIMITIVES.update(
    add=_pointwise(np.add, lambda g, y, a, b: (g, g), lambda m, a, b: a + b),
    subtract=_pointwise(np.subtract, lambda g, y, a, b: (g, -g), lambda m, a, b: a - b),
    multiply=_pointwise(np.multiply, lambda g, y, a, b: (g * b, g * a), lambda m, a, b: a * b),
    divide=_pointwise(np.divide, lambda g, y, a, b: (g / b, -(g / b) * y), lambda m, a, b: a / b),
    # A comparison gives 1 or 0.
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
    power=_pointwise(np.power, lambda g, y, x, c: (g * c * power(x, c.settings[0] - 1), None)),
    sqrt=_pointwise(np.sqrt, lambda g, y, x: (g * 0.5 / y,)),
    exp=_pointwise(np.exp, lambda g, y, x: (g * y,)),
    expm1=_pointwise(np.expm1, lambda g, y, x: (g * pointwise("exp", x),)),
    log=_pointwise(np.log, lambda g, y, x: (g / x,)),
    log1p=_pointwise(np.log1p, lambda g, y, x: (g / (1 + x),)),
    logaddexp=_pointwise(np.logaddexp, _logaddexp_gradient, _logaddexp_code),
    tanh=_pointwise(np.tanh, lambda g, y, x: (g * (1 - y * y),)),
    sigmoid=_pointwise(_sigmoid, lambda g, y, x: (g * (y * (1 - y)),)),
    sin=_pointwise(np.sin, lambda g, y, x: (g * pointwise("cos", x),)),
    cos=_pointwise(np.cos, lambda g, y, x: (-g * pointwise("sin", x),)),
    sum=_reduction(np.sum, lambda g, y, x, axis: (broadcast(g, x.shape),)),
    max=_reduction(np.max, _max_gradient),
    product=Primitive(_product_shape, np.matmul, _product_gradient),
    broadcast=Primitive(lambda _, shape: shape, np.broadcast_to, _broadcast_gradient),
    concatenate=Primitive(
        _joined_shape, lambda *given: np.concatenate(given[:-1], given[-1]), _concatenate_gradient
    ),
    # Its gradient is that of just its own part, and `gradients` puts the parts together.
    slice=Primitive(
        lambda shape, start, stop, axis: _resized(shape, axis, stop - start),
        lambda x, start, stop, axis: x[(slice(None),) * axis + (slice(start, stop),)],
        lambda g, *_: (g,),
    ),
    # These two are for weights alone.
    transpose=Primitive(lambda shape: shape[::-1], lambda x: x.T, lambda g, y, x: (transposed(g),)),
    reshape=Primitive(
        lambda _, shape: shape,
        lambda x, shape: x.reshape(shape),
        lambda g, y, x, shape: (reshaped(g, x.shape),),
    ),
    # These two sum over the rows of all steps, and so end a weight's gradient.
    total=Primitive(lambda shape: shape[1:], lambda g: g.sum(0), _none),
    outer=Primitive(lambda g, a: (g[1], a[1]), lambda g, a: g.T @ a, _none),
)
