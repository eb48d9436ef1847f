"""Tracing a model's code, which knows of no axis for B, as a step."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from numbakit.cells.faults import Check
from numbakit.cells.graph import Kind, Node, lifted, ordered
from numbakit.cells.layouts import laid_out
from numbakit.cells.loops import inside_loops
from numbakit.cells.maps import Shape
from numbakit.cells.recurrence import MOST_SEQUENCES, Step
from numbakit.cells.spellings.elementwise import arithmetic_result
from numbakit.cells.standins import Trace, Value
from numbakit.cells.structure import Structure
from numbakit.cells.tracing import trace_step
from numbakit.models.source import Arrays, NotKnown, Source, Weights

MOST_ITEMS, MOST_WORK = 1 << 30, 1 << 42  # in all of a model's values; and its multiplications
_MOST_KNOWN = 64  # items in an input that decides a shape


def each_row(function: Callable[[Arrays], Arrays], rows: Arrays, dtypes: Sequence[Any]) -> Arrays:
    """`function` of one row, for all. It sees the arrays in these dtypes, and without B."""
    trace: Trace = rows[0].owner
    outer_checks, trace.checks, trace.hides_rows = trace.checks, {}, True
    try:
        # An integer that a float cannot hold is an error, on the way in and on the way out.
        given = map(arithmetic_result, [trace] * len(rows), [row.node for row in rows], dtypes)
        results = [trace.value_of(each) for each in function(list(given))]
        for each in results:
            arithmetic_result(trace, each.node, each.dtype)
    finally:
        checks, trace.checks, trace.hides_rows = trace.checks, outer_checks, False
    roots = [lifted(each.node) for each in results] + [n for c in checks for n in c[:2]]
    _check_limits(ordered(roots))
    nodes = iter(laid_out(roots))
    results = [Value(trace, next(nodes), each.dtype) for each in results]
    trace.checks |= {Check(next(nodes), next(nodes), check.fault): None for check in checks}
    return results


def _check_limits(nodes: list[Node]) -> None:
    terms = {node.args[0] for node in nodes if node.kind is Kind.FOLD and node.has_rows}
    owners = (n for n in nodes if n.op not in ("view", "weight", "lift") and n not in terms)
    items, inside = sum(node.size for node in owners), inside_loops(nodes)
    work = sum(
        node.size
        * (node.args[1].shape[0] if node.op == "product" else 1)
        * (inside[node].total if node in inside else 1)
        for node in nodes
    )
    check_limit(items, MOST_ITEMS, "items")
    check_limit(work, MOST_WORK, "operations")


def check_limit(count: int, most: int, what: str) -> None:
    if count > most:
        raise ValueError(f"the model is too large: {count:,} {what}, and the limit is {most:,}")


def step_of(function: Any, weights: Mapping[str, Any], shapes: Sequence[Shape], dtype: Any) -> Step:
    """`function(rows, weights)` gives a list. The step has no state."""

    def step(x: Any, state: Any, w: Weights) -> Any:
        return dict(enumerate(function(list(x), w))), ()

    sizes = {key: np.shape(w) for key, w in weights.items()}
    inputs, state = map(Structure.of_several, (shapes, ()))
    return trace_step(step, sizes, inputs, state, Trace(dtype), most=MOST_SEQUENCES)[0]


class Traced(NamedTuple):
    """A model, for inputs of some shapes."""

    step: Step
    known: frozenset[int]  # the inputs whose values it has built in
    fed: list[int]  # the step's inputs
    outputs: Arrays  # of which those that are not known are the step's


def traced(source: Source, arrays: Arrays, known: frozenset[int] = frozenset()) -> Traced:
    """An integer input that decides a shape or a branch joins the `known` ones."""
    fed = [n for n, array in enumerate(arrays) if array.size and n not in known]
    outputs: Arrays = []

    def on_one_row(values: Arrays, weights: Weights) -> Arrays:
        given = dict(enumerate(arrays)) | dict(zip(fed, values, strict=False))
        results = source(list(given.values()), weights)
        outputs.extend(y if math.prod(y.shape) else np.empty(y.shape, y.dtype) for y in results)
        return [Value(values[0].owner, y.node, y.dtype) for y in outputs if isinstance(y, Value)]

    def on_rows(rows: Arrays, weights: Weights) -> Arrays:
        return each_row(lambda values: on_one_row(values, weights), rows, [a.dtype for a in shown])

    shown = [arrays[n] for n in fed] or [np.zeros(1)]  # a step needs an input
    try:
        step = step_of(on_rows, source.weights, [each.shape for each in shown], source.dtype)
    except NotKnown as error:
        needed = [fed[n] for n in error.inputs if n < len(fed)]
        are_short = all(arrays[n].size <= _MOST_KNOWN for n in needed)
        are_settings = error.is_input or all(arrays[n].dtype.kind in "iub" for n in needed)
        if not (needed and are_short and are_settings):
            raise ValueError(*error.args) from None
        return traced(source, arrays, known.union(needed))
    return Traced(step, known, fed, outputs)
