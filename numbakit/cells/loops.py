"""A loop inside a step, as a whole model's recurrent layers need.

Its body is part of the same graph: all that follows from its "turn" nodes, each of which is one
item of an array at a time. Whatever the body gives goes to a "history", with a slot for each turn
and one for the start. So a turn never writes what it reads. The "loop" node pairs each history
with its value, and "looped" is a history once the loop is over.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from numbakit.cells.faults import Check
from numbakit.cells.graph import Node, lifted, number, ordered, reshaped, sliced
from numbakit.cells.standins import Trace, Value, check_size

MOST_TURNS = 1 << 20
Body = Callable[[list[Any], list[Any]], tuple[Sequence[Any], Sequence[Any]]]


class Turns(NamedTuple):
    key: int  # tells a step's loops apart
    total: int
    reverse: bool


def scan(
    body: Body, carry: Sequence[Any], xs: Sequence[Any], count: int, reverse: bool = False
) -> tuple[list[Any], list[Any]]:
    """As `jax.lax.scan`, in a trace that hides its rows. `body(carry, x)` gives `(carry, y)`.

    All four are lists. A single turn, and a loop inside another, are written out.
    """
    if not 0 < count <= MOST_TURNS:
        raise ValueError(f"a loop has {count:,} turns, and must have from 1 to {MOST_TURNS:,}")
    if others := {len(x) for x in xs} - {count}:
        raise ValueError(f"a loop of {count} turns runs over {min(others)} items")
    trace = next((each.owner for each in (*carry, *xs) if isinstance(each, Value)), None)
    if trace and count > 1 and not trace.is_looping:
        return _looped(trace, body, carry, xs, Turns(trace.operations, count, reverse))
    return unrolled(body, carry, xs, count, reverse)


def unrolled(
    body: Body, carry: Sequence[Any], xs: Sequence[Any], count: int, reverse: bool = False
) -> tuple[list[Any], list[Any]]:
    found, order = [], -1 if reverse else 1
    for n in range(count)[::order]:
        carry, ys = body(list(carry), [x[n] for x in xs])
        found.append(ys)
    return list(carry), [np.stack(each[::order]) for each in zip(*found, strict=True)]


def _looped(
    trace: Trace, body: Body, carry: Sequence[Any], xs: Sequence[Any], turns: Turns
) -> tuple[list[Any], list[Any]]:
    _, count, reverse = turns
    histories: list[tuple[Node, Node]] = []

    def history(like: Node, n: int, *start: Node) -> Node:
        check_size((count + 1) * like.size, False)
        return Node("history", start, (count + 1, *like.shape), turns, n, has_rows=True)

    def turn(array: Node, dtype: np.dtype) -> Value:
        if array.op == "number":
            return trace.result(number(array.settings[0], array.shape[1:]), dtype)
        return trace.result(Node("turn", [lifted(array)], array.shape[1:], turns), dtype)

    def slots(array: Node, first: int) -> Node:
        return sliced(array, first, first + count, 0)

    def recorded(node: Node) -> int:
        """Which history has it."""
        values = [value for _, value in histories]
        if (node := lifted(node)) not in values:
            histories.append((history(node, len(histories)), node))
        return [*values, node].index(node)

    starts, arrays = (list(map(trace.value_of, each)) for each in (carry, xs))
    carried = [history(each.node, n, lifted(each.node)) for n, each in enumerate(starts)]
    before = [turn(slots(h, reverse), s.dtype) for h, s in zip(carried, starts, strict=True)]
    outer_checks, trace.checks, trace.is_looping = trace.checks, {}, True
    try:
        results = body(before, [turn(slots(x.node, 0), x.dtype) for x in arrays])
    finally:
        checks, trace.checks, trace.is_looping = trace.checks, outer_checks, False
    after, ys = (list(map(trace.value_of, each)) for each in results)
    if (shapes := [each.shape for each in after]) != [each.shape for each in starts]:
        raise ValueError(f"a loop turns the shapes {[each.shape for each in starts]} to {shapes}")
    histories += zip(carried, (lifted(each.node) for each in after), strict=True)
    kept = [recorded(node) for node in (*(y.node for y in ys), *(n for c in checks for n in c[:2]))]
    loop = Node("loop", [node for pair in histories for node in pair], (), turns, has_rows=True)
    whole = [Node("looped", [each, loop], each.shape) for each, _ in histories]
    stacked = iter([slots(whole[n], 1 - reverse) for n in kept])
    outputs = [y.like(next(stacked)) for y in ys]
    trace.checks |= {Check(next(stacked), next(stacked), check.fault): None for check in checks}
    last = 0 if reverse else count
    finals = (reshaped(sliced(each, last, last + 1, 0), each.shape[1:]) for each in whole)
    return list(map(Value.like, after, finals)), outputs


def inside_loops(nodes: Iterable[Node]) -> dict[Node, Turns]:
    """The bodies, among nodes that each come after their arguments."""
    found: dict[Node, Turns] = {}
    for node in nodes:
        own = node.settings if node.op == "turn" else [found[a] for a in node.args if a in found]
        if own and node.op != "loop":
            found[node] = own[0]
    return found


def has_loops(roots: Iterable[Node]) -> bool:
    return any(node.op == "loop" for node in ordered(roots, lambda node: not node.has_rows))
