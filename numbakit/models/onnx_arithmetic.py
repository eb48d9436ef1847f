"""ONNX's pointwise operators, activations and reductions."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from numbakit.cells.equations import sigmoid
from numbakit.cells.loops import scan
from numbakit.cells.standins import Value
from numbakit.models import functions as f
from numbakit.models.onnx_running import ALWAYS_TRACED, OPERATORS, Site, choice, operator


def _folding(function: Any) -> Callable[..., Any]:
    return lambda *operands: functools.reduce(function, operands)


def _like(x: Any, result: Any) -> Any:
    return result.astype(x.dtype, copy=False)


def _divide(a: Any, b: Any) -> Any:
    """Integers round towards zero."""
    return a / b if a.dtype.kind == "f" else np.sign(a) * np.sign(b) * (abs(a) // abs(b))


def _power(x: Any, exponent: Any) -> Any:
    if x.dtype.kind == "f" or exponent.dtype.kind != "f":
        return _like(x, x**exponent)
    whole = _like(x, np.maximum(exponent, 0))  # truncating 3**6.0 might give 728
    return np.where(whole == exponent, x**whole, _like(x, x**exponent))


def _modulo(a: Any, b: Any, fmod: int = 0) -> Any:
    if isinstance(a, Value) and a.dtype.kind == "f":
        raise ValueError("floats are not supported")
    return np.sign(a) * (abs(a) % abs(b)) if fmod else a % b


def _is_infinite(x: Any, detect_negative: int = 1, detect_positive: int = 1) -> Any:
    return ((x == math.inf) & bool(detect_positive)) | ((x == -math.inf) & bool(detect_negative))


@operator("Cast")
def _cast(x: Any, *, to: np.dtype, saturate: int = 1, round_mode: str = "up") -> Any:
    """The last two concern only floats of 8 bits."""
    if not (isinstance(x, Value) and to.kind == "f"):
        return x.astype(to)
    if x.dtype.kind == "f" and to.itemsize > x.dtype.itemsize:
        raise ValueError("a cast to float64 in a model of float32 is not supported")
    return x.astype(x.owner.dtype)


@operator("CastLike")
def _cast_like(x: Any, given_like: Any, *, saturate: int = 1, round_mode: str = "up") -> Any:
    return _cast(x, to=given_like.dtype)


@operator("Clip")
def _clip(x: Any, min: Any = None, max: Any = None) -> Any:
    x = x if min is None else np.maximum(x, min)
    return x if max is None else np.minimum(x, max)


@operator("Dropout")
def _dropout(x: Any, ratio: Any = 0.5, constant: Any = False, seed: int = 0) -> Any:
    choice("training_mode", bool(constant), False)
    return x, np.broadcast_to(True, x.shape)


@operator("DequantizeLinear")
def _dequantize(x: Any, scale: Any, zero: Any = None, axis: int = 1, block_size: int = 0) -> Any:
    choice("block_size", block_size, 0)
    shape = [-1 if n == axis % x.ndim else 1 for n in range(x.ndim)]
    levels = x.astype(np.float32) - (0 if zero is None else zero.astype(np.float32).reshape(shape))
    return levels * scale.reshape(shape)


OPERATORS.update(
    {name: getattr(np, name.lower()) for name in ("Abs", "Add", "Ceil", "Cos", "Equal", "Exp")},
    **{name: getattr(np, name.lower()) for name in ("Expm1", "Floor", "Greater", "IsNaN", "Less")},
    **{name: getattr(np, name.lower()) for name in ("Log", "Log1p", "Sign", "Sin", "Sqrt", "Tanh")},
    **{name: getattr(np, name.lower()) for name in ("Cosh", "Sinh", "Tan")},
    **{f"A{n}": getattr(np, f"arc{n}") for n in ("cos", "cosh", "sin", "sinh", "tan", "tanh")},
    **{name: getattr(np, f"logical_{name.lower()}") for name in ("And", "Or", "Xor", "Not")},
    **{f"Bitwise{n}": getattr(np, f"bitwise_{n.lower()}") for n in ("And", "Or", "Xor", "Not")},
    Sub=np.subtract,
    Mul=np.multiply,
    Neg=np.negative,
    Round=np.rint,
    GreaterOrEqual=np.greater_equal,
    LessOrEqual=np.less_equal,
    Div=_divide,
    Mod=_modulo,
    IsInf=_is_infinite,
    Pow=_power,
    Reciprocal=lambda x: 1 / x,
    Where=lambda condition, a, b: np.where(condition, a, b),
    Max=_folding(np.maximum),
    Min=_folding(np.minimum),
    Sum=_folding(np.add),
    Mean=lambda *operands: _folding(np.add)(*operands) / len(operands),
)

ACTIVATIONS: dict[str, Callable[..., Any]] = {
    "Relu": lambda x: np.where(x <= 0, 0, x),
    "LeakyRelu": lambda x, alpha=0.01: np.where(x < 0, alpha * x, x),
    "PRelu": lambda x, slope: np.where(x < 0, slope * x, x),
    "ThresholdedRelu": lambda x, alpha=1.0: np.where(x > alpha, x, 0),
    "Elu": f.elu,
    "Selu": lambda x, alpha=1.6732632423543772, gamma=1.0507009873554805: gamma * f.elu(x, alpha),
    "Celu": lambda x, alpha=1.0: np.where(x > 0, x, alpha * np.expm1(x / alpha)),
    "Sigmoid": sigmoid,
    "HardSigmoid": lambda x, alpha=0.2, beta=0.5: np.clip(alpha * x + beta, 0, 1),
    "HardSwish": lambda x: x * np.clip(x / 6 + 0.5, 0, 1),
    "Swish": lambda x, alpha=1.0: x * sigmoid(alpha * x),
    "Softplus": f.softplus,
    "Softsign": lambda x: x / (1 + abs(x)),
    "Mish": lambda x: x * np.tanh(f.softplus(x)),
    "Erf": f.erf,
    "Gelu": lambda x, approximate="none": f.gelu(
        x, choice("approximate", approximate, "none", "tanh") == "tanh"
    ),
    "Shrink": lambda x, bias=0.0, lambd=0.5: np.where(
        x < -lambd, x + bias, np.where(x > lambd, x - bias, 0)
    ),
}
OPERATORS.update(ACTIVATIONS)
ALWAYS_TRACED.update(ACTIVATIONS)


def _hardmax(x: Any, axis: int) -> Any:
    positions = np.arange(x.shape[axis]).reshape(-1, *[1] * (x.ndim - 1 - axis % x.ndim))
    return _like(x, x.argmax(axis, keepdims=True) == positions)


@operator("Softmax", "LogSoftmax", "Hardmax", is_traced=True)
def _softmax(x: Any, *, axis: Any = None, site: Site) -> Any:
    functions = {"Softmax": f.softmax, "LogSoftmax": f.log_softmax, "Hardmax": _hardmax}
    function = functions[site.operation.operator]
    if site.operation.version >= 13:
        return function(x, -1 if axis is None else axis)
    lines = math.prod(x.shape[: 1 if axis is None else axis])  # all later axes count as one
    return function(x.reshape(lines, -1), 1).reshape(x.shape)


def _extreme(function: Any, of_nothing: float) -> Callable[..., Any]:
    def reduce(x: Any, axes: Any, keepdims: bool) -> Any:
        if x.size:
            return function(x, axes, keepdims=keepdims)
        start = of_nothing if x.dtype.kind == "f" else of_nothing > 0
        return function(np.empty(x.shape, x.dtype), axes, keepdims=keepdims, initial=start)

    return reduce


_REDUCTIONS: dict[str, Callable[..., Any]] = {
    "ReduceSum": np.sum,
    "ReduceMean": np.mean,
    "ReduceMax": _extreme(np.max, -math.inf),
    "ReduceMin": _extreme(np.min, math.inf),
    "ReduceProd": np.prod,
    "ReduceL1": lambda x, axes, **kept: abs(x).sum(axes, **kept),
    "ReduceL2": lambda x, axes, **kept: np.sqrt((x * x).sum(axes, **kept)),
    "ReduceSumSquare": lambda x, axes, **kept: (x * x).sum(axes, **kept),
    "ReduceLogSum": lambda x, axes, **kept: np.log(x.sum(axes, **kept)),
    "ReduceLogSumExp": np.logaddexp.reduce,
}


@operator(*_REDUCTIONS)
def _reduce(
    x: Any, axes: Any = (), *, keepdims: int = 1, noop_with_empty_axes: int = 0, site: Site
) -> Any:
    own = tuple(map(int, np.ravel(axes))) or tuple(range(0 if noop_with_empty_axes else x.ndim))
    return _like(x, _REDUCTIONS[site.operation.operator](x, own, keepdims=bool(keepdims)))


@operator("ArgMax", "ArgMin")
def _position(
    x: Any, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0, site: Site
) -> Any:
    function = np.argmax if site.operation.operator == "ArgMax" else np.argmin
    if select_last_index:
        return x.shape[axis] - 1 - function(np.flip(x, axis), axis, keepdims=bool(keepdims))
    return function(x, axis, keepdims=bool(keepdims))


@operator("CumSum")
def _running_sum(x: Any, axis: Any, exclusive: int = 0, reverse: int = 0) -> Any:
    """A loop, since `np.cumsum`'s tree of sums is slower to compile for each new length."""

    def add(total: list[Any], item: list[Any]) -> Any:
        after = [total[0] + item[0]]
        return after, total if exclusive else after

    x = np.moveaxis(x, axis.item(), 0)
    (sums,) = scan(add, [np.zeros(x.shape[1:], x.dtype)], [x], len(x), bool(reverse))[1]
    return np.moveaxis(sums, 0, axis.item())
