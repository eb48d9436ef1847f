"""What a step function gets in place of arrays. NumPy hands its functions over to them.

`spellings/` then writes each function in primitives.
"""

import functools
import inspect
import numbers
import traceback
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NoReturn

import numpy as np

from numbakit.cells import graph
from numbakit.cells.faults import Check
from numbakit.cells.graph import Node
from numbakit.cells.maps import IndexMap, Shape

MOST_OPERATIONS, MOST_ITEMS = 20_000, 1 << 24
MOST_SHARED_ITEMS = 1 << 28  # in a value without rows, unless its weights have more
ROWS_ADVICE = "each row is computed by itself, so pass what differs among rows as an input"
BOOL, INTEGER = np.dtype(bool), np.dtype(np.int64)

# By a ufunc's name, or by any other function. Each takes the `Trace`, then NumPy's arguments.
SPELLINGS: dict[Any, Callable[..., Any]] = {}

_LOG_SUM = "np.logaddexp.reduce(v, axis=-1{})"
_ADVICE = {
    "logsumexp": f"write {_LOG_SUM.format('')}",
    "softmax": f"write np.exp(v - {_LOG_SUM.format(', keepdims=True')})",
    "log_softmax": f"write v - {_LOG_SUM.format(', keepdims=True')}",
}
_OPTION_ADVICE = {
    "out": "write a = a + b, not a += b",
    "dtype": "cast with astype",
    "where": "choose with np.where",
    "correction": "write ddof=",
}
_CONVERSION_ADVICE = (
    "join values with np.stack, make an array to write into with np.zeros_like(v), and index a "
    "constant array by a value with nk.gather(array, index)"
)
_METHODS = {
    *("all", "any", "argmax", "argmin", "clip", "copy", "diagonal", "dot", "max", "mean", "min"),
    *("ravel", "repeat", "round", "squeeze", "std", "sum", "swapaxes", "take", "trace", "var"),
    *("cumprod", "cumsum", "prod"),
}


def refuse(operation: str, advice: str = "") -> NoReturn:
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        if (name := frame.f_code.co_name) in _ADVICE and "scipy" in frame.f_code.co_filename:
            operation, advice = f"scipy.special.{name}", _ADVICE[name]
    raise TypeError(f"a step function cannot use {operation}{advice and '; '}{advice}")


def refuse_across_rows(operation: str) -> NoReturn:
    refuse(operation, "rows never mix, so B must stay the first axis, and whole")


def check_size(size: int, has_rows: bool, weight_items: int = 0) -> None:
    """A spelling calls this before it makes a table of positions."""
    if size > (most := MOST_ITEMS if has_rows else max(MOST_SHARED_ITEMS, weight_items)):
        raise ValueError(
            f"step is too large: a value has {size:,} items{' in a row' * has_rows}, and the limit "
            f"is {most:,}"
        )


def _refusal(operation: str, advice: str = "") -> Callable[..., NoReturn]:
    return lambda *_, **__: refuse(operation, advice)


def spells(*functions: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(spelling: Callable[..., Any]) -> Callable[..., Any]:
        SPELLINGS.update(dict.fromkeys(functions, spelling))
        return spelling

    return register


class _Batch:
    """B, which is not known. As the size of a new array it is 1, and so broadcasts."""

    def __index__(self) -> int:
        return 1

    def __repr__(self) -> str:
        return "B"

    def __eq__(self, other: object) -> bool:
        return other is self or (isinstance(other, numbers.Number) and self._refuse())

    def __lt__(self, other: object) -> bool:
        """`np.broadcast_to` asks whether a size is negative."""
        return other != 0 and self._refuse()

    _refuse = _refusal("the batch size as a number", ROWS_ADVICE)
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __pow__ = _refuse
    __truediv__ = __rtruediv__ = __floordiv__ = __le__ = __gt__ = __ge__ = _refuse
    __rfloordiv__ = __mod__ = __rmod__ = __rpow__ = __neg__ = __hash__ = _refuse
    __int__ = __float__ = _refuse
    __array__ = _refusal(
        "the batch size as a number",
        f"{ROWS_ADVICE}; to pick from each row, use nk.gather(v, index, batch_dims=1)",
    )


BATCH = _Batch()


class Trace:
    """One run of a step function. `cast` makes a new array of each constant.

    While it `hides_rows`, new values have no axis for B. A model is so traced for a single row.
    """

    hides_rows = is_looping = False

    def __init__(self, dtype: np.dtype, cast: Callable[[np.ndarray], Any] | None = None) -> None:
        self.dtype, self.operations = dtype, 0
        self._cast = cast or (lambda array: array.astype(dtype, "C"))
        self.checks: dict[Check, None] = {}
        self.largest: dict[Node, float] = {}  # bounds on the sizes of integers

    def check_room(self, operations: int) -> None:
        if (count := self.operations + operations) > MOST_OPERATIONS:
            raise ValueError(
                f"step is too large: it has {count:,} operations or more, and the limit is "
                f"{MOST_OPERATIONS:,}"
            )

    def count(self, operations: int) -> None:
        self.check_room(operations)
        self.operations += operations

    def result(self, node: Node, dtype: np.dtype | None = None) -> "Value":
        self.count(1)
        if node.size > MOST_ITEMS:
            weights = (each.size for each in graph.ordered([node]) if each.op == "weight")
            check_size(node.size, node.has_rows and not self.hides_rows, sum(weights))
        return Value(self, node, dtype)

    def value_of(self, operand: Any) -> "Value":
        if isinstance(operand, Value):
            if operand.owner is not self:
                refuse("a value that is left over from another step function")
            return operand
        array = np.asarray(operand)
        if array.dtype.kind not in "fiub":
            refuse(f"{operand!r:.80} as a constant", "it must hold real numbers")
        check_size(array.size, False)
        with np.errstate(all="ignore"):
            if array.size > 1 and not any(array.strides):
                return Value(
                    self, graph.number(self._cast(array.flat[:1])[0], array.shape), array.dtype
                )
            return Value(self, graph.constant(self._cast(array)), array.dtype)

    def as_array(self, value: Any, name: str) -> NoReturn:
        """For an operation of numbakit's that takes this for its backend."""
        refuse(f"this operation of numbakit's, on {name}")

    as_writable = as_array

    def apply(self, key: Any, name: str, args: Iterable[Any], options: dict[str, Any]) -> Any:
        if key not in SPELLINGS:
            refuse(name)
        known = _parameters(SPELLINGS[key]) if options else ()
        for option in () if "options" in known else options.keys() - known:
            if options.pop(option) is not None:
                refuse(f"{name} with {option}=", _OPTION_ADVICE.get(option, ""))
        try:
            return SPELLINGS[key](self, *args, **options)
        except TypeError as error:  # which may come from a function that spells this one
            if type(error) is TypeError and name.rpartition(".")[2] not in str(error):
                error.args = (f"{error} (in {name})",)
            raise


@functools.cache
def _parameters(spelling: Callable[..., Any]) -> set[str]:
    return set(inspect.signature(spelling).parameters)


def _operators(ufunc: Any) -> tuple[Any, Any, Any]:
    """The plain one, the reflected one, and the one in place."""
    return (
        lambda a, b: ufunc(a, b),
        lambda a, b: ufunc(b, a),
        lambda a, b: SPELLINGS["assign"](a.owner, a, ufunc(a, b), "same_kind"),
    )


class Value:
    """As in NumPy, a view follows its base, and `+=` on the view changes the base.

    Its `dtype` says what NumPy would make of it. The graph holds it as floats in any case.
    """

    _numbakit_kind = "traced"

    def __init__(self, trace: Trace, node: Node, dtype: np.dtype | None = None) -> None:
        self.owner = self.backend = trace
        self.dtype = trace.dtype if dtype is None or dtype.kind == "f" else dtype
        self._node, self.has_rows = node, node.has_rows and not trace.hides_rows
        self.view_of: tuple[Value, IndexMap] | None = None
        self._base_node: Node | None = None  # as it was when `_node` was made

    @property
    def node(self) -> Node:
        if self.view_of and self.view_of[0].node is not self._base_node:
            self._base_node = self.view_of[0].node
            self._node = graph.viewed(self._base_node, self.view_of[1])
        return self._node

    @node.setter
    def node(self, node: Node) -> None:
        self._node = node

    def like(self, node: Node) -> "Value":
        return self.owner.result(node, self.dtype)

    def viewed(self, at: IndexMap) -> "Value":
        view = self.like(graph.viewed(self.node, at))
        base, own = self.view_of or (self, None)
        if at.size and (in_base := at.through(own) if own else at):  # or NumPy copies too
            view.view_of, view._base_node = (base, in_base), base.node
        return view

    @property
    def row_shape(self) -> Shape:
        return self._node.shape

    @property
    def shape(self) -> tuple[Any, ...]:
        return (BATCH,) * self.has_rows + self._node.shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return self._node.size * BATCH if self.has_rows else self._node.size

    def __repr__(self) -> str:
        return f"<traced {self.dtype} array of shape {self.shape}>"

    def __array_ufunc__(self, ufunc: Any, method: str, *operands: Any, **options: Any) -> Any:
        name = ufunc.__name__ + ("" if method == "__call__" else f".{method}")
        return self.owner.apply(name, name, (ufunc, *operands), options)

    def __array_function__(self, function: Any, kinds: Any, args: Any, kwargs: Any) -> Any:
        name = f"{function.__module__}.{function.__name__}"
        return self.owner.apply(function, name, args, dict(kwargs))

    def __getattr__(self, name: str) -> Any:
        if name in _METHODS:
            return functools.partial(getattr(np, name), self)
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(f"{self!r} has no attribute {name!r}")
        refuse(f"an array's {name}")

    T = property(np.transpose, doc="All axes reversed.")
    mT = property(np.matrix_transpose, doc="The last two axes swapped.")

    def astype(self, dtype: Any, **options: Any) -> "Value":
        return self.owner.apply(np.astype, "astype", (self, dtype), options)

    def flatten(self) -> Any:
        return np.copy(np.ravel(self))

    def reshape(self, *shape: Any, **options: Any) -> Any:
        return np.reshape(self, shape[0] if len(shape) == 1 else shape, **options)

    def transpose(self, *axes: Any) -> Any:
        return np.transpose(self, axes[0] if len(axes) == 1 else axes or None)

    def __getitem__(self, key: Any) -> "Value":
        return SPELLINGS["index"](self.owner, self, key)

    def __setitem__(self, key: Any, value: Any) -> None:
        SPELLINGS["assign at"](self.owner, self, key, value)

    def __len__(self) -> int:
        if self.has_rows:
            refuse("len, which gives the batch size as a number", "as a size, use x.shape[0]")
        return len(np.empty(self.row_shape, "V0"))

    def __iter__(self) -> Iterator["Value"]:
        if self.has_rows:
            refuse(
                "a loop over the rows of the batch", "for the columns, use np.unstack(x, axis=1)"
            )
        self.owner.check_room(len(self))
        return map(self.__getitem__, range(len(self)))

    __add__, __radd__, __iadd__ = _operators(np.add)
    __sub__, __rsub__, __isub__ = _operators(np.subtract)
    __mul__, __rmul__, __imul__ = _operators(np.multiply)
    __truediv__, __rtruediv__, __itruediv__ = _operators(np.divide)
    __floordiv__, __rfloordiv__, __ifloordiv__ = _operators(np.floor_divide)
    __mod__, __rmod__, __imod__ = _operators(np.remainder)
    __pow__, __rpow__, __ipow__ = _operators(np.power)
    __matmul__, __rmatmul__, __imatmul__ = _operators(np.matmul)
    __and__, __rand__, __iand__ = _operators(np.bitwise_and)
    __or__, __ror__, __ior__ = _operators(np.bitwise_or)
    __xor__, __rxor__, __ixor__ = _operators(np.bitwise_xor)
    __lt__, __gt__, _ = _operators(np.less)
    __le__, __ge__, _ = _operators(np.less_equal)
    __eq__, __ne__ = _operators(np.equal)[0], _operators(np.not_equal)[0]
    __neg__ = functools.partialmethod(lambda value: np.negative(value))
    __pos__ = functools.partialmethod(lambda value: np.positive(value))
    __abs__ = functools.partialmethod(lambda value: np.absolute(value))
    __invert__ = functools.partialmethod(lambda value: np.invert(value))
    __bool__ = _refusal("a value as the condition of an if", "choose with np.where")
    __float__ = __int__ = _refusal("a value as a Python number, as math's functions do")
    __index__ = _refusal("a value as a Python integer", "to index by a value, use nk.gather")
    __lshift__ = __rlshift__ = __rshift__ = __rrshift__ = _refusal("a shift", "use * or //")
    __array__ = _refusal("np.asarray, or a function that calls it, on a value", _CONVERSION_ADVICE)
    __copy__ = __deepcopy__ = functools.partialmethod(lambda value, *_: np.copy(value))


def shapes_of(values: Iterable[Value]) -> str:
    return " and ".join(str(value.shape) for value in values)


def as_rows(value: Value) -> Node | None:
    """With rows. One row stands for all, as from `np.ones((B, n))`."""
    if value.has_rows:
        return value.node
    if value.row_shape[:1] != (1,):
        return None
    return graph.lifted(graph.reshaped(value.node, value.row_shape[1:]))


def stop_gradient(value: Any) -> Any:
    """The same value, through which a step function's gradient does not flow.

    >>> import numbakit as nk, numpy as np
    >>> def step(x, state, w):                   # rounds, but has the gradient of `x`
    ...     return x + nk.stop_gradient(np.rint(x) - x), ()
    >>> (y, _), pullback = nk.Recurrent(step, {}, ()).vjp([0.25, 1.75])
    >>> y, pullback(np.ones(2))[0]
    (array([0., 2.], dtype=float32), array([1., 1.], dtype=float32))

    Parameters
    ----------
    value : array
        Outside a step function, it is returned as it is.
    """
    if isinstance(value, Value):
        return value.like(graph.pointwise("stop_gradient", value.node))
    return value
