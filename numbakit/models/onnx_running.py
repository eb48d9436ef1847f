"""Running an ONNX graph: in NumPy where all values are known, as shapes are, and else on stand-ins.

An operator is a function. It takes the node's inputs by position and its attributes by name, so
one function serves the operator sets that have moved an attribute to an input.
"""

import functools
import inspect
import math
from collections import ChainMap
from collections.abc import Callable, Iterable, Mapping, MutableMapping
from typing import Any, NamedTuple

import numpy as np

from numbakit.cells.standins import Trace, Value
from numbakit.models.source import Arrays, NotKnown, Weights, known

OPERATORS: dict[str, Callable[..., Any]] = {}
ALWAYS_TRACED: set[str] = set()  # those that only take stand-ins
# A parameter with one of these names must be known, and one that begins with "given" may be.
_KNOWN = {"shape", "axes", "starts", "ends", "steps", "pads", "split", "repeats", "axis", "k"}
_KNOWN |= {"scales", "sizes", "roi", "start", "limit", "delta", "depth", "positions", "constant"}
MOST_KNOWN_BYTES, MOST_NODES = 1 << 32, 1 << 20  # a loop's nodes count at each turn
_MOST_IN_NUMPY = 1 << 26  # items that a result might have; stand-ins check before they allocate


class Operation(NamedTuple):
    operator: str
    version: int  # the operator set that last changed it
    name: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attributes: dict[str, Any]


class Graph(NamedTuple):
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    stored: dict[str, Any]  # arrays, or the keys of weights
    operations: tuple[Operation, ...]


Scope = MutableMapping[str, Any]


class Site(NamedTuple):
    """What an operator gets as `site`, if it has that parameter."""

    runner: "Runner"
    operation: Operation
    scope: Scope

    def run(self, graph: Graph, inputs: Arrays) -> Arrays:
        return self.runner.run(graph, inputs, self.scope)


def operator(*names: str, is_traced: bool = False) -> Callable[[Any], Any]:
    def register(function: Any) -> Any:
        OPERATORS.update(dict.fromkeys(names, function))
        ALWAYS_TRACED.update(names if is_traced else ())
        return function

    return register


@functools.cache
def parameters_of(name: str) -> Mapping[str, inspect.Parameter]:
    function = OPERATORS[name]
    return {} if isinstance(function, np.ufunc) else inspect.signature(function).parameters


def choice(name: str, value: Any, *supported: Any) -> Any:
    if value not in supported:
        raise ValueError(
            f"{name} = {value!r} is not supported, only {' or '.join(map(repr, supported))}"
        )
    return value


class Runner:
    def __init__(self, trace: Trace, weights: Weights) -> None:
        self.trace, self._weights, self._known_bytes, self._nodes = trace, weights, 0, 0

    def run(self, graph: Graph, inputs: Arrays, outer: Mapping[str, Any]) -> Arrays:
        scope = self.scope_of(graph, inputs, outer)
        self.apply(graph.operations, scope)
        return [_value(scope, name) for name in graph.outputs]

    def scope_of(self, graph: Graph, inputs: Arrays, outer: Any) -> Scope:
        if len(inputs) != len(graph.inputs):
            raise ValueError(f"a graph with the inputs {graph.inputs} gets {len(inputs)}")
        own = {name: self._weights[v] if type(v) is str else v for name, v in graph.stored.items()}
        return ChainMap(own | dict(zip(graph.inputs, inputs, strict=True)), outer)

    def apply(self, operations: Iterable[Operation], scope: Scope) -> None:
        for operation in operations:
            self._nodes += 1
            if self._nodes > MOST_NODES:
                raise ValueError(f"the model is too large: it runs over {MOST_NODES:,} nodes")
            try:
                scope.update(self._results(operation, scope))
            except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
                text = f"{operation.operator} {(operation.name or operation.outputs)!r}: {error}"
                if isinstance(error, NotKnown):
                    error.args = (text,)
                    raise
                raise ValueError(text) from error

    def _results(self, operation: Operation, scope: Scope) -> dict[str, Any]:
        name, attributes = operation.operator, operation.attributes
        args: Arrays = [_value(scope, each) if each else None for each in operation.inputs]
        while args and args[-1] is None:
            args.pop()
        parameters, data = parameters_of(name), []
        roles = [key for key, each in parameters.items() if each.kind != each.KEYWORD_ONLY] or [""]
        for n, arg in enumerate(args):
            if (role := roles[min(n, len(roles) - 1)]) in _KNOWN:
                known(arg, f"its input {role}")
            elif isinstance(arg, Value | np.ndarray) and not role.startswith("given"):
                data.append(n)
        sizes = sorted(args[n].size for n in data)
        may_grow = len(sizes) > 1 and len(sizes) * math.prod(sizes[-3:]) > _MOST_IN_NUMPY
        if may_grow or any(isinstance(arg, Value) for arg in args):
            for n in data:
                self._check_exact(args[n])
        if name in ALWAYS_TRACED or may_grow or any(isinstance(args[n], Value) for n in data):
            for n in data:
                args[n] = self.trace.value_of(args[n])
        site = {"site": Site(self, operation, scope)} if "site" in parameters else {}
        found = OPERATORS[name](*args, **attributes, **site)
        results = list(map(self._counted, found if isinstance(found, tuple) else [found]))
        if surplus := [*filter(None, operation.outputs[len(results) :])]:
            raise ValueError(f"its outputs {surplus} are not supported")
        return dict(zip(operation.outputs, results, strict=False))

    def _check_exact(self, array: Any) -> None:
        """One huge integer may be a bound. Several might become the same float."""
        if isinstance(array, np.ndarray) and array.dtype.kind in "iu" and array.itemsize > 2:
            exact = 2 ** (np.finfo(self.trace.dtype).nmant + 1)
            if len(huge := np.unique(array[abs(array.astype(float)) >= exact])) > 1:
                raise ValueError(f"integers beyond {exact:,} are not supported, such as {huge[0]}")

    def _counted(self, result: Any) -> Any:
        if isinstance(result, Value | list):
            return result
        array = np.asarray(result)
        self._known_bytes += array.nbytes * any(array.strides)
        if self._known_bytes > MOST_KNOWN_BYTES:
            raise ValueError(
                f"the model's constants take over the limit of {MOST_KNOWN_BYTES:,} bytes"
            )
        return array


def _value(scope: Scope, name: str) -> Any:
    if name not in scope:
        raise ValueError(f"nothing before it gives {name!r}")
    return scope[name]
