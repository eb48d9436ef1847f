"""What a step function gets in place of arrays. NumPy hands its functions over to them."""

import functools
import itertools
import math
import numbers
import operator
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from numbakit.cells import graph
from numbakit.cells.graph import Node, apply, joined, number, pointwise, reshaped, shown, sliced
from numbakit.cells.primitives import PRIMITIVES, power, where

MOST_OPERATIONS = 1_000
ROWS_ADVICE = "each row is computed by itself, so pass what differs among rows as columns of x"


def refuse(operation: str, advice: str = "") -> NoReturn:
    raise TypeError(f"a step function cannot use {operation}{advice and '; '}{advice}")


def _refusal(operation: str, advice: str = "") -> Callable[..., NoReturn]:
    return lambda *_, **__: refuse(operation, advice)


class _Batch:
    """B, which is not known. As the size of a new array it is 1, and so broadcasts."""

    def __index__(self) -> int:
        return 1

    def __repr__(self) -> str:
        return "B"

    def __eq__(self, other: object) -> bool:
        return other is self or (isinstance(other, numbers.Number) and self._refuse())

    _refuse = _refusal("the batch size as a number", ROWS_ADVICE)
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __pow__ = _refuse
    __truediv__ = __rtruediv__ = __floordiv__ = __lt__ = __le__ = __gt__ = __ge__ = _refuse
    __rfloordiv__ = __mod__ = __rmod__ = __rpow__ = __neg__ = __hash__ = _refuse
    __int__ = __float__ = __array__ = _refuse


_BATCH = _Batch()


class Trace:
    """One run of a step function."""

    def __init__(self, dtype: np.dtype, cast: Callable[[np.ndarray], Any] | None = None) -> None:
        self.dtype, self._operations = dtype, 0
        self._cast = cast or (lambda array: array.astype(dtype, "C"))
        self.constants: dict[Node, np.ndarray] = {}

    def result(self, node: Node, is_bool: bool = False) -> "Value":
        self._operations += 1
        if self._operations > MOST_OPERATIONS:
            raise ValueError(f"step is too large: it has over {MOST_OPERATIONS:,} operations")
        return Value(self, node, is_bool)

    def node_of(self, operand: Any) -> Node:
        if isinstance(operand, Value):
            if operand.trace is not self:
                refuse("a value that is left over from another step function")
            return operand.node
        array = np.asarray(operand)
        if array.dtype.kind not in "fiub":
            refuse(f"{operand!r:.80} as a constant", "it must hold real numbers")
        with np.errstate(all="ignore"):
            array = self._cast(array)
        if not array.ndim:
            return number(array.item())
        node, self.constants[node] = graph.constant(array)
        return node


def _operators(ufunc: Any) -> tuple[Any, Any, Any]:
    """The plain one, the reflected one, and the one in place."""
    return (lambda a, b: ufunc(a, b)), (lambda a, b: ufunc(b, a)), lambda a, b: a.set(ufunc(a, b))


class Value:
    """A slice of rows is a view, as in NumPy, so `+=` on it changes what it was cut from."""

    def __init__(self, trace: Trace, node: Node, is_bool: bool = False) -> None:
        self.trace, self.is_bool, self._node = trace, is_bool, node
        self._view_of: tuple[Value, int, int] | None = None

    @property
    def node(self) -> Node:
        if self._view_of is None:
            return self._node
        base, start, stop = self._view_of
        return sliced(base.node, start, stop)

    def set(self, value: "Value") -> "Value":
        if not self._node.has_rows:
            refuse("an assignment in place to what is made of weights", "write a = a + b")
        if value.shape != self.shape or value.is_bool != self.is_bool:
            raise ValueError(f"{value!r} cannot be assigned in place to {self!r}")
        if self._view_of is None:
            self._node = value.node
            return self
        base, start, stop = self._view_of
        parts = sliced(base.node, 0, start), value.node, sliced(base.node, stop, base.node.width)
        base.set(Value(self.trace, joined(parts), self.is_bool))
        return self

    @property
    def shape(self) -> tuple[Any, ...]:
        return tuple(_BATCH if size is None else size for size in self._node.shape)

    @property
    def ndim(self) -> int:
        return len(self._node.shape)

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(bool) if self.is_bool else self.trace.dtype

    def __repr__(self) -> str:
        return f"<traced {self.dtype} array of shape {self.shape}>"

    def __array_ufunc__(self, ufunc: Any, method: str, *operands: Any, **options: Any) -> Any:
        name = ufunc.__name__ + ("" if method == "__call__" else f".{method}")
        if name not in _UFUNCS:
            refuse(name)
        if options:
            refuse(f"{name} with {next(iter(options))}=")
        keeps_bools = name in _ON_BOOLS and _are_bools(operands)
        node = _UFUNCS[name](*map(self.trace.node_of, operands))
        if keeps_bools:
            node = node > 0
        return self.trace.result(node, keeps_bools or name in _COMPARISONS)

    def __array_function__(self, function: Any, kinds: Any, args: Any, kwargs: Any) -> Any:
        if (name := function.__name__) not in _FUNCTIONS:
            refuse(f"{function.__module__}.{name}")
        for option in ("out", "dtype", "where", "initial", "casting", "mean"):
            if kwargs.pop(option, None) is not None:
                refuse(f"{name} with {option}=")
        return _FUNCTIONS[name](self.trace, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name in ("sum", "mean", "var", "max", "clip", "dot", "transpose"):
            return functools.partial(getattr(np, name), self)
        if name == "T":
            return np.transpose(self)
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(f"{self!r} has no attribute {name!r}")
        refuse(f"an array's {name}")

    def reshape(self, *shape: Any) -> "Value":
        return np.reshape(self, shape[0] if len(shape) == 1 else shape)  # type: ignore[return-value]

    def __getitem__(self, key: Any) -> "Value":
        node, entries = self.node, _entries(key, self._node)
        shape: list[int | None] = []
        axes = itertools.count()
        for entry in entries:
            if entry is None:
                shape.append(1)
            elif (size := node.shape[axis := next(axes)]) is None:
                shape.append(None)
            elif isinstance(entry, slice):
                start, stop, _ = entry.indices(size)
                node = sliced(node, start, stop := max(start, stop), axis)
                shape.append(stop - start)
            else:
                start = range(size)[entry]
                node = sliced(node, start, start + 1, axis)
        part = self.trace.result(reshaped(node, tuple(shape)), self.is_bool)
        if node.has_rows:
            base, offset, _ = self._view_of or (self, 0, 0)
            part._view_of = base, offset + start, offset + stop
        return part

    def __len__(self) -> int:
        return self._node.shape[0] if not self._node.has_rows else int(_BATCH)

    def __iter__(self) -> Iterator["Value"]:
        if self._node.has_rows:
            refuse("a loop over the rows of the batch")
        return map(self.__getitem__, range(len(self)))

    __add__, __radd__, __iadd__ = _operators(np.add)
    __sub__, __rsub__, __isub__ = _operators(np.subtract)
    __mul__, __rmul__, __imul__ = _operators(np.multiply)
    __truediv__, __rtruediv__, __itruediv__ = _operators(np.divide)
    __pow__, __rpow__, __ipow__ = _operators(np.power)
    __matmul__, __rmatmul__, __imatmul__ = _operators(np.matmul)
    __lt__, __gt__, _ = _operators(np.less)
    __le__, __ge__, _ = _operators(np.less_equal)
    __eq__, __ne__ = _operators(np.equal)[0], _operators(np.not_equal)[0]
    __mod__, __rmod__, _ = _operators(np.remainder)
    __floordiv__, __rfloordiv__, _ = _operators(np.floor_divide)
    __and__, __or__ = _operators(np.bitwise_and)[0], _operators(np.bitwise_or)[0]
    __invert__ = _refusal("invert")
    __neg__ = functools.partialmethod(lambda value: np.negative(value))
    __pos__ = functools.partialmethod(lambda value: np.positive(value))
    __abs__ = functools.partialmethod(lambda value: np.absolute(value))
    __bool__ = _refusal("a value as the condition of an if", "choose with np.where")
    __setitem__ = _refusal("assignment to an index", "join the parts with np.concatenate")
    __float__ = __int__ = __index__ = _refusal("a value as a Python number, as math's functions do")
    __array__ = _refusal("np.asarray, or a function that calls it, on a value")


def _are_bools(operands: Any) -> bool:
    return all(
        each.is_bool if isinstance(each, Value) else np.asarray(each).dtype.kind == "b"
        for each in operands
    )


def _entries(key: Any, node: Node) -> list[Any]:
    """A key with an entry for every axis. Only weights take integers and None."""
    entries = list(key) if isinstance(key, tuple) else [key]
    for entry in entries:
        if isinstance(entry, slice):
            if entry.step not in (None, 1):
                refuse(f"a slice with step {entry.step}")
        elif entry is not ... and (
            node.has_rows
            or not (entry is None or type(entry) is int or isinstance(entry, np.integer))
        ):
            refuse(f"indexing by {entry!r:.80}", "slice the last axis, as in x[:, 2:3]")
    spare = len(node.shape) - sum(entry is not None and entry is not ... for entry in entries)
    if spare < 0 or entries.count(...) > 1:
        raise ValueError(f"the index {key!r} does not fit the shape {shown(node.shape)}")
    at = entries.index(...) if ... in entries else len(entries)
    entries[at : at + 1] = [slice(None)] * spare
    if node.has_rows and entries[0] not in (slice(None), slice(0, None)):
        refuse("a slice of the batch's axis", "slice the last axis, as in x[:, 2:3]")
    return entries


def _matmul(a: Node, b: Node) -> Node:
    if b.has_rows:
        refuse("matmul with a value on its right", "that matrix must be made of weights alone")
    if not a.has_rows and 1 in (len(a.shape), len(b.shape)) and a.shape and b.shape:
        matrices = reshaped(a, (1, *a.shape)[-2:]), reshaped(b, (*b.shape, 1)[:2])
        return reshaped(apply("product", matrices), a.shape[:-1] + b.shape[1:])
    product = apply("product", [a, b])
    return product if a.width else number(0, product.shape)


def _power(base: Node, exponent: Node) -> Node:
    if exponent.op != "number":
        refuse("power with an exponent that is not one constant number", "use np.exp and np.log")
    return power(base, exponent.settings[0])


_COMPARISONS: dict[str, Callable[..., Node]] = {
    **{name: functools.partial(pointwise, name) for name in ("less", "less_equal", "equal")},
    "greater": lambda a, b: pointwise("less", b, a),
    "greater_equal": lambda a, b: pointwise("less_equal", b, a),
    "not_equal": lambda a, b: 1 - pointwise("equal", a, b),
}
_UFUNCS: dict[str, Callable[..., Node]] = {
    **{name: functools.partial(pointwise, name) for name, each in PRIMITIVES.items() if each.code},
    **_COMPARISONS,
    "expit": functools.partial(pointwise, "sigmoid"),
    "negative": operator.neg,
    "positive": lambda x: x,
    "square": lambda x: x * x,
    "power": _power,
    "matmul": _matmul,
}
# NumPy adds and multiplies truth values as "or" and "and".
_ON_BOOLS = {"add", "multiply", "matmul", "maximum", "minimum", "absolute", "clip"}


def _axes(name: str, node: Node, axis: Any) -> tuple[int, ...]:
    every = tuple(range(len(node.shape)))
    axes = every if axis is None else normalize_axis_tuple(axis, len(every))
    if node.has_rows and axes != (1,):
        refuse(f"{name} over axis={axis}", "only the last will do, axis=-1")
    return axes


def _reduce(
    name: str, trace: Trace, a: Any, axis: Any = None, *, keepdims: bool = False, ddof: int = 0
) -> Value:
    node = trace.node_of(a)
    axes = _axes(name, node, axis)
    if node.has_rows and not keepdims:
        refuse(f"{name} without keepdims=True")
    if not (count := math.prod(node.shape[each] for each in axes)):
        raise ValueError(f"{name} has nothing to reduce in the shape {shown(node.shape)}")

    def folded(op: str, result: Node) -> Node:
        for each in axes:
            result = apply(op, [result], each)
        return result

    if name == "var":
        centred = node - folded("sum", node) / count
        result = folded("sum", centred * centred) / max(count - ddof, 0)
    else:
        result = folded("sum", node) / count if name == "mean" else folded(name, node)
    if not keepdims:
        result = reshaped(result, tuple(n for at, n in enumerate(node.shape) if at not in axes))
    return trace.result(result, name == "max" and a.is_bool)


def _concatenate(trace: Trace, arrays: Any, axis: Any = 0) -> Value:
    parts = [trace.node_of(each) for each in arrays]
    if rows := [part for part in parts if part.has_rows]:
        (axis,) = _axes("concatenate", rows[0], axis)
        parts = [as_rows(part) for part in parts]
    else:
        axis = normalize_axis_index(axis, len(parts[0].shape))
    return trace.result(joined(parts, axis), _are_bools(arrays))


def as_rows(node: Node) -> Node:
    """One row stands for all, as from `np.ones((B, n))`. Any other shape stays as it is."""
    return graph.broadcast(node, (None, node.width)) if node.shape[:-1] == (1,) else node


def _split(trace: Trace, ary: Value, indices_or_sections: Any, axis: int = 0) -> list[Value]:
    (axis,) = _axes("split", ary.node, axis)
    size, cuts = ary.shape[axis], indices_or_sections
    if np.ndim(cuts) == 0:
        if cuts < 1 or size % cuts:
            raise ValueError(f"the shape {ary.shape} does not split into {cuts} equal parts")
        cuts = [n * size // int(cuts) for n in range(1, int(cuts))]
    before = (slice(None),) * axis
    return [ary[*before, start:stop] for start, stop in itertools.pairwise([0, *cuts, size])]


def _clip(trace: Trace, a: Any, a_min: Any = None, a_max: Any = None, **named: Any) -> Value:
    low, high = named.get("min", a_min), named.get("max", a_max)
    operands = a, -math.inf if low is None else low, math.inf if high is None else high
    is_bool = _are_bools(each for each in (a, low, high) if each is not None)
    return trace.result(pointwise("clip", *map(trace.node_of, operands)), is_bool)


def _where(trace: Trace, condition: Any, *choices: Any) -> Value:
    if len(choices) != 2:
        refuse("where without its two choices")
    return trace.result(where(*map(trace.node_of, (condition, *choices))), _are_bools(choices))


def _transpose(trace: Trace, a: Value, axes: Any = None) -> Value:
    if a.node.has_rows or axes is not None:
        refuse("transpose (.T), except on weights and without axes")
    return trace.result(graph.transposed(a.node), a.is_bool)


def _reshape(trace: Trace, a: Value, shape: Any) -> Value:
    if a.node.has_rows:
        refuse("reshape, except on weights")
    return trace.result(reshaped(a.node, np.empty(a.shape, "V0").reshape(shape).shape), a.is_bool)


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: functools.partial(_reduce, name) for name in ("sum", "mean", "var", "max")},
    "amax": functools.partial(_reduce, "max"),
    "concatenate": _concatenate,
    "split": _split,
    "clip": _clip,
    "where": _where,
    "dot": lambda trace, a, b: np.matmul(a, b),
    "transpose": _transpose,
    "reshape": _reshape,
    "shape": lambda trace, a: a.shape,
    "ndim": lambda trace, a: a.ndim,
}
