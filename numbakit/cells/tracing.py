"""Running a step function once, to get its graph."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from numbakit.cells.graph import Node, Shape, shown
from numbakit.cells.recurrence import NEXT_STATE, STATE, Step, X, Y, reads, writes
from numbakit.cells.regrouping import regrouped
from numbakit.cells.standins import Trace, Value, as_rows

StepFunction = Callable[[Any, tuple[Any, ...], Any], tuple[Any, Sequence[Any]]]


def weight(key: str, shape: Shape) -> Node:
    return Node("weight", (), shape, key)


def trace_step(
    function: StepFunction,
    shapes: Mapping[str, Shape],
    input_size: int,
    state_sizes: Sequence[int],
    dtype: np.dtype,
    keeps_zeros: bool = False,
    cast: Callable[[np.ndarray], np.ndarray] | None = None,
) -> Step:
    """`function` gets its weights as a flat dict, with the keys of `shapes`.

    `cast` makes a new array of each constant, by default of `dtype`.
    """
    trace = Trace(dtype, cast)
    (x,), state = reads(X, [input_size]), reads(STATE, state_sizes)
    weights = {key: weight(key, shape) for key, shape in shapes.items()}
    results = function(
        Value(trace, x),
        tuple(Value(trace, part) for part in state),
        {key: Value(trace, node) for key, node in weights.items()},
    )
    if not isinstance(results, tuple | list) or len(results) != 2:
        raise TypeError(f"step must return a pair, (output, state), not {results!r:.200}")
    output, next_state = results
    if not isinstance(next_state, tuple | list):
        raise TypeError(f"step must return its state as a tuple, not {next_state!r:.200}")
    if isinstance(output, tuple | list | dict):
        raise TypeError(f"step must return one array as its output, not {output!r:.200}")
    y, *after = (as_rows(trace.node_of(each)) for each in (output, *next_state))
    if not (y.has_rows and y.width):
        raise ValueError(f"step must return an output of shape (B, n), not {shown(y.shape)}")
    wanted, given = ([part.shape for part in parts] for parts in (state, after))
    if given != wanted:
        raise ValueError(
            f"step returned a state of shapes {shown(tuple(given))}, but state_sizes = "
            f"{tuple(state_sizes)} calls for {shown(tuple(wanted))}"
        )
    y, *after = regrouped(y, after)
    recurrence = writes(NEXT_STATE, after) + writes(Y, [y])
    given_nodes, constants = (x, tuple(state), tuple(weights.values())), trace.constants.values()
    return Step(*given_nodes, y, tuple(after), recurrence, keeps_zeros, tuple(constants))
