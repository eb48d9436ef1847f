"""Running a step function once, to get its graph."""

from collections.abc import Callable, Mapping
from typing import Any

import numbakit.cells.spellings  # noqa: F401
from numbakit.cells.faults import FAULT_SHAPES, recorded
from numbakit.cells.graph import Node, replaced, weight
from numbakit.cells.maps import Shape
from numbakit.cells.recurrence import (
    HELD,
    MOST_SEQUENCES,
    STATE,
    Step,
    given,
    sequences,
    side_by_side,
)
from numbakit.cells.standins import BATCH, Trace, Value, as_rows
from numbakit.cells.structure import Structure

StepFunction = Callable[[Any, Any, Any], tuple[Any, Any]]
MOST_ARRAYS = MOST_SEQUENCES // 2  # of inputs and outputs together; training needs more


def trace_step(
    function: StepFunction,
    weight_shapes: Mapping[str, Shape],
    inputs: Structure,
    state: Structure,
    trace: Trace,
    keeps_zeros: bool = False,
    most: int = MOST_ARRAYS,
) -> tuple[Step, Structure]:
    """Also gives how it holds its outputs. `function` gets its weights as a flat dict."""
    x, before = sequences(0, inputs.shapes), side_by_side(STATE, state.shapes + FAULT_SHAPES)
    before, fault_state = before[: len(state.shapes)], before[len(state.shapes) :]
    weights = {key: weight(key, shape) for key, shape in weight_shapes.items()}
    results = function(
        inputs.joined([trace.result(node) for node in x]),
        state.joined([trace.result(node) for node in before]),
        {key: Value(trace, node) for key, node in weights.items()},
    )
    if not isinstance(results, tuple | list) or len(results) != 2:
        raise TypeError(f"step must return a pair, (output, state), not {results!r:.200}")
    (y, outputs), after = _outputs(trace, results[0]), _next_state(trace, results[1], state)
    if (count := len(x) + len(y)) > most:
        raise ValueError(f"step has {count} inputs and outputs, and the limit is {most}")
    checks = list(trace.checks)
    if checks:
        before, after = before + fault_state, after + recorded(checks, *fault_state)
    count, laid_out = len(state.shapes), _laid_out(before, after)
    nodes = replaced([*y, *after], laid_out)
    step = Step(
        inputs=tuple(x),
        state=tuple(map(laid_out.__getitem__, before[:count])),
        weights=tuple(weights.values()),
        outputs=tuple(nodes[: len(y)]),
        next_state=tuple(nodes[len(y) :][:count]),
        keeps_zeros=keeps_zeros,
        faults=tuple(check.fault for check in checks),
        fault_state=tuple(map(laid_out.__getitem__, before[count:])),
        next_fault_state=tuple(nodes[len(y) + count :]),
    )
    return step, outputs


def _laid_out(before: list[Node], after: tuple[Node, ...]) -> dict[Node, Node]:
    """The states that never change come last, after any long lines: engines leave those alone."""
    held = {node for node, own in zip(before, after, strict=True) if node == own}
    order = sorted(before, key=lambda node: (node in held, node.size))
    places = side_by_side(STATE, [node.shape for node in order])
    return {
        node: given(HELD, own.settings[1], own.shape) if node in held else own
        for node, own in zip(order, places, strict=True)
    }


def _outputs(trace: Trace, output: Any) -> tuple[tuple[Node, ...], Structure]:
    if output is None:
        return (), Structure(None, (), ())
    is_dict, nodes = isinstance(output, Mapping), {}
    for key, part in output.items() if is_dict else [(None, output)]:
        if isinstance(part, tuple | list | Mapping) or part is None:
            raise TypeError(
                f"step must return one array as its output, or a dict of them, not {output!r:.200}"
            )
        node = as_rows(value := trace.value_of(part))
        if not (node and node.size):
            raise ValueError(f"step must return an output of shape (B, ...), not {value.shape}")
        nodes[key] = node
    shapes = {key: node.shape for key, node in nodes.items()}
    structure = Structure.of_several(shapes) if is_dict else Structure.of_one(shapes[None])
    return tuple(nodes.values()), structure


def _next_state(trace: Trace, returned: Any, state: Structure) -> tuple[Node, ...]:
    if not isinstance(returned, Mapping if state.kind is dict else tuple | list):
        kind = state.kind.__name__
        raise TypeError(f"step must return its state as a {kind}, not {returned!r:.200}")
    if state.kind is dict:
        returned = state.parts(returned, "the state that step returns")
    values = list(map(trace.value_of, returned))
    nodes: Any = tuple(map(as_rows, values))
    if tuple(node and node.shape for node in nodes) != state.shapes:
        wanted = state.joined([(BATCH, *shape) for shape in state.shapes])
        shapes = [value.shape for value in values]
        found = state.joined(shapes) if state.kind is dict else tuple(shapes)
        raise ValueError(
            f"step returned a state of shapes {found}, but state_sizes calls for {wanted}"
        )
    return nodes
