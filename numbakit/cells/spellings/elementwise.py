"""Ufuncs and the other functions of single items, with NumPy's broadcasting and dtypes."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from numbakit.cells.faults import Check, Fault
from numbakit.cells.graph import (
    PRIMITIVES,
    Kind,
    Node,
    broadcast_together,
    folded,
    ordered,
    pointwise,
    reshaped,
    where,
)
from numbakit.cells.primitives import power
from numbakit.cells.standins import INTEGER, Trace, Value, as_rows, refuse, shapes_of, spells


def lined_up(values: Sequence[Value]) -> list[Node]:
    """Their nodes, which then broadcast as the values do."""
    rank, nodes = max(value.ndim for value in values), [value.node for value in values]
    advice = ""
    if any(value.has_rows for value in values):
        if any(value.has_rows and value.ndim < rank for value in values):
            advice = ": B must be the first axis of both, so add axes as in v[:, None]"
        nodes = [as_rows(v) if v.ndim == rank and not v.has_rows else v.node for v in values]  # type: ignore[misc]
    try:
        if not advice and all(nodes):
            np.broadcast_shapes(*(node.shape for node in nodes))
            return nodes
    except ValueError:
        pass
    raise ValueError(f"the shapes {shapes_of(values)} do not broadcast together{advice}")


def dtype_of(function: Callable[..., Any], operands: Sequence[Any]) -> np.dtype:
    """What NumPy gives for such operands. It also raises what NumPy would."""
    samples = [
        each if type(each) in (int, float, bool) else np.ones(1, _dtype(each)) for each in operands
    ]
    with np.errstate(all="ignore"):
        return function(*samples).dtype


def _dtype(operand: Any) -> np.dtype:
    return operand.dtype if isinstance(operand, Value) else np.asarray(operand).dtype


def arithmetic_result(trace: Trace, node: Node, dtype: np.dtype) -> Value:
    """Truth values add as "or", and an integer that would not be exact is an error."""
    if dtype.kind == "b":
        return trace.result(node > 0, dtype)
    if dtype.kind in "iu":
        exact, info = 2 ** _exact_bits(trace), np.iinfo(dtype)
        low, high = max(info.min, 1 - exact), min(info.max, exact - 1)
        if _largest(trace, node) > high or low == 0:
            message = f"the step computed {{}} as an {dtype}, which must be in [{low}, {high}]"
            check = Check((node >= low) * (node <= high), node, Fault(OverflowError, message))
            trace.checks[check] = None
    return trace.result(node, dtype)


def _exact_bits(trace: Trace) -> int:
    return np.finfo(trace.dtype).nmant + 1


def _largest(trace: Trace, root: Node) -> float:
    """A bound on its size, which spares most integers their check."""
    known = trace.largest
    for node in ordered([root], known.__contains__):
        if node not in known:
            known[node] = _bound(node, [known[arg] for arg in node.args])
    return known[root]


def _bound(node: Node, bounds: list[float]) -> float:
    if node.op in ("number", "constant"):
        return float(np.abs(node.settings[0]).max())
    if node.op in ("less", "less_equal", "equal"):
        return 1
    if node.op in ("add", "subtract", "sum"):
        return sum(bounds) * (node.args[0].size // node.size)
    if node.op == "multiply":
        return math.inf if math.inf in bounds else math.prod(bounds)
    if node.kind is Kind.MOVE or node.op in ("where", "max", "maximum", "minimum", "absolute"):
        return max(bounds[node.op == "where" :])
    return math.inf


def _equal(a: Any, b: Any) -> Node:
    return pointwise("equal", a, b)


def _floor(x: Node) -> Node:
    return pointwise("floor", x)


def _truncated(x: Node) -> Node:
    return where(x < 0, -_floor(-x), _floor(x))


def _truth(x: Node) -> Node:
    return where(x, 1, 0)


def _power(base: Node, exponent: Node) -> Node:
    if exponent.op != "number":
        return pointwise("power", base, exponent)
    return power(broadcast_together(base, exponent)[0], exponent.settings[0])


def _quotient(a: Node, b: Node) -> Node:
    return where(b, _floor(a / b), 0)


_UFUNCS: dict[str, Callable[..., Node]] = {
    **{name: functools.partial(pointwise, name) for name, each in PRIMITIVES.items() if each.code},
    "greater": operator.gt,
    "greater_equal": operator.ge,
    "not_equal": lambda a, b: 1 - _equal(a, b),
    "logical_and": lambda a, b: where(a, _truth(b), 0),
    "logical_or": lambda a, b: where(a, 1, _truth(b)),
    "logical_xor": lambda a, b: 1 - _equal(_truth(a), _truth(b)),
    "logical_not": lambda x: _equal(x, 0),
    "isnan": lambda x: 1 - _equal(x, x),
    "isinf": lambda x: _equal(pointwise("absolute", x), math.inf),
    "isfinite": lambda x: pointwise("absolute", x) < math.inf,
    "sign": lambda x: where(x > 0, 1, where(x < 0, -1, pointwise("stop_gradient", x * x))),
    "ceil": lambda x: -_floor(-x),
    "trunc": _truncated,
    "negative": operator.neg,
    "positive": lambda x: x,
    "square": lambda x: x * x,
    "power": _power,
    "exp2": functools.partial(pointwise, "power", 2),
    "fabs": functools.partial(pointwise, "absolute"),
    **dict.fromkeys(["deg2rad", "radians"], lambda x: x * (math.pi / 180)),
    **dict.fromkeys(["rad2deg", "degrees"], lambda x: x * (180 / math.pi)),
    "expit": functools.partial(pointwise, "sigmoid"),
    "log_expit": lambda x: -pointwise("logaddexp", -x, 0),
    "floor_divide": _quotient,
    "remainder": lambda a, b: where(b, a - _quotient(a, b) * b, 0),
}
_ON_BOOLS = {f"bitwise_{op}": f"logical_{op}" for op in ("and", "or", "xor")} | {
    "invert": "logical_not"
}
_ARITHMETIC = {"add", "subtract", "multiply", "square", "power", "negative"}
_DIVISIONS = {"floor_divide", "remainder"}


def _bitwise(trace: Trace, logical: Callable[..., Node], nodes: list[Node]) -> Node:
    """On the bits of two's complement, which lie along one more axis."""
    count, nodes = _exact_bits(trace), broadcast_together(*nodes)
    powers = trace.value_of([*2.0 ** np.arange(count), -(2.0**count)]).node
    shifted = [_floor(reshaped(n, (*n.shape, 1)) / pointwise("absolute", powers)) for n in nodes]
    bits = logical(*(each - 2 * _floor(each * 0.5) for each in shifted))
    return reshaped(folded("sum", bits * powers, [len(nodes[0].shape)]), nodes[0].shape)


def _whole_power(base: Node, exponent: Node) -> Node:
    """By squaring, which is exact. After 6 bits, a base is 0, 1 or too large."""
    result: Any = 1
    for _ in range(6):
        half = _floor(exponent * 0.5)
        result = where(exponent - 2 * half, result * base, result)
        base, exponent = base * base, half
    return where(exponent, result * base, result)


def _on_integers(trace: Trace, name: str, nodes: list[Node], dtype: np.dtype) -> Value:
    if name == "invert":
        return arithmetic_result(trace, int(~dtype.type(0)) - nodes[0], dtype)
    if name in _ON_BOOLS or name in _DIVISIONS:  # these need the last bits
        for node in nodes[: 1 if name in _DIVISIONS else 2]:
            arithmetic_result(trace, node, INTEGER)
    if name in _ON_BOOLS:
        return trace.result(_bitwise(trace, _UFUNCS[_ON_BOOLS[name]], nodes), dtype)
    is_by_a_value = name == "power" and nodes[1].op != "number"
    node = (_whole_power if is_by_a_value else _UFUNCS[name])(*nodes)
    if name in ("multiply", "negative"):
        node = node + 0  # an integer has no negative zero
    # As in `scores - mask * 10**9`, whose factor was never exact.
    numbers = (abs(each.settings[0]) for each in nodes if each.op == "number")
    is_scaled = name == "multiply" and max(numbers, default=0) > 2 ** _exact_bits(trace)
    if name in _ARITHMETIC and not is_scaled:
        return arithmetic_result(trace, node, dtype)
    return trace.result(node, dtype)


@spells(*_UFUNCS, *_ON_BOOLS)
def _ufunc(trace: Trace, ufunc: Any, *operands: Any) -> Value:
    name, nodes = ufunc.__name__, lined_up(list(map(trace.value_of, operands)))
    dtype = dtype_of(ufunc, operands)
    if dtype.kind in "iu":
        return _on_integers(trace, name, nodes, dtype)
    if name in _DIVISIONS:
        advice = "cast whole numbers with astype(int), or write a - np.floor(a / b) * b"
        refuse(f"{name} on floats", advice if name == "remainder" else "write np.floor(a / b)")
    node = _UFUNCS[_ON_BOOLS.get(name, name)](*nodes)
    return (
        arithmetic_result(trace, node, dtype) if name in _ARITHMETIC else trace.result(node, dtype)
    )


@spells(np.where)
def _where(trace: Trace, condition: Any, *choices: Any) -> Value:
    if len(choices) != 2:
        refuse("where without its two choices")
    nodes = lined_up(list(map(trace.value_of, (condition, *choices))))
    return trace.result(where(*nodes), dtype_of(functools.partial(np.where, True), choices))


@spells(np.clip)
def _clip(
    trace: Trace, a: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None
) -> Value:
    low, high = a_min if min is None else min, a_max if max is None else max
    operands = a, -math.inf if low is None else low, math.inf if high is None else high
    given = [each for each in (a, low, high) if each is not None]
    dtype = dtype_of(lambda *samples: functools.reduce(np.maximum, samples), given)
    return trace.result(pointwise("clip", *lined_up(list(map(trace.value_of, operands)))), dtype)


@spells(np.nan_to_num)
def _nan_to_num(
    trace: Trace, x: Value, *, nan: Any = 0.0, posinf: Any = None, neginf: Any = None
) -> Any:
    largest, result = np.finfo(trace.dtype).max, np.where(np.isnan(x), nan, x)
    result = np.where(x == math.inf, largest if posinf is None else posinf, result)
    return np.where(x == -math.inf, -largest if neginf is None else neginf, result).astype(x.dtype)


@spells(np.round, np.around)
def _round(trace: Trace, a: Value, decimals: int = 0) -> Value:
    if decimals:
        refuse("round with decimals=", "scale the value, and use np.rint")
    return a.like(pointwise("rint", a.node))


@spells(np.astype)
def cast(trace: Trace, x: Any, dtype: Any, *, copy: bool = True) -> Value:
    x, dtype = trace.value_of(x), np.dtype(dtype)
    if dtype.kind not in "fiub" or dtype == np.float16:
        refuse(f"astype({dtype})", "it takes bool, integers, float32 and float64")
    if dtype.kind == "f" or np.can_cast(x.dtype, dtype):
        result = trace.result(x.node, dtype)
        return x if result.dtype == x.dtype and not copy else result
    if dtype.kind == "b":
        return trace.result(_truth(x.node), dtype)
    whole = _truncated(x.node) + 0  # an integer has no negative zero
    if dtype.kind == "u" or dtype.itemsize < 4:
        return arithmetic_result(trace, whole, dtype)
    return trace.result(whole, dtype)


@spells(np.full_like)
def _full_like(trace: Trace, a: Value, fill_value: Any, dtype: Any = None) -> Value:
    filling = cast(trace, fill_value, dtype or a.dtype)
    filled = broadcast_together(*lined_up([a, filling]))[1]
    if filled.shape != a.row_shape or filling.has_rows > a.has_rows:
        raise ValueError(f"a fill_value of shape {filling.shape} does not fit the shape {a.shape}")
    return filling.like(filled)


@spells(np.zeros_like, np.empty_like)
def _zeros_like(trace: Trace, a: Value, dtype: Any = None) -> Value:
    return _full_like(trace, a, False, dtype)


@spells(np.ones_like)
def _ones_like(trace: Trace, a: Value, dtype: Any = None) -> Value:
    return _full_like(trace, a, True, dtype)
