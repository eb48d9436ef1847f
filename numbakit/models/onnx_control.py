"""ONNX's branches and loops. A condition and a count must be known when the model compiles."""

from typing import Any

import numpy as np

from numbakit.cells.loops import Body, scan, unrolled
from numbakit.models.onnx_running import Graph, Site, operator
from numbakit.models.source import Arrays, NotKnown, known

MOST_COUNTED = 1 << 15  # turns of a Loop, whose counters are worked out beforehand


@operator("If")
def _if(given: Any, *, then_branch: Graph, else_branch: Graph, site: Site) -> Any:
    return tuple(site.run(then_branch if known(given, "its condition") else else_branch, []))


def _scanned(site: Site, body: Body, carry: Arrays, xs: Arrays, count: int) -> Any:
    """It is written out if its counter decides a shape, or a shape changes between turns."""
    trace = site.runner.trace
    try:
        return scan(body, [*map(trace.value_of, carry)], [*map(trace.value_of, xs)], count)
    except (NotKnown, ValueError, TypeError):
        trace.check_room(count)
        return unrolled(body, carry, xs, count)


@operator("Scan")
def _scan(
    *given: Any,
    body: Graph,
    num_scan_inputs: int,
    scan_input_axes: Any = (),
    scan_input_directions: Any = (),
    scan_output_axes: Any = (),
    scan_output_directions: Any = (),
    site: Site,
) -> Any:
    def turn(carry: Arrays, x: Arrays) -> Any:
        results = site.run(body, carry + x)
        return results[: len(carry)], results[len(carry) :]

    carry, xs = list(given[:-num_scan_inputs]), list(given[-num_scan_inputs:])
    for n, axis in enumerate(scan_input_axes):
        xs[n] = np.moveaxis(xs[n], axis, 0)
    for n in np.flatnonzero(scan_input_directions).tolist():
        xs[n] = xs[n][::-1]
    if len(counts := set(map(len, xs))) != 1:
        raise ValueError(f"its sequences have the lengths {sorted(counts)}")
    carry, ys = _scanned(site, turn, carry, xs, *counts)
    for n in np.flatnonzero(scan_output_directions).tolist():
        ys[n] = ys[n][::-1]
    for n, axis in enumerate(scan_output_axes):
        ys[n] = np.moveaxis(ys[n], 0, axis)
    return *carry, *ys


@operator("Loop")
def _loop(given_most: Any = None, *given: Any, body: Graph, site: Site) -> Any:
    """The body takes a counter, a condition and what is carried, and gives all but the counter."""
    most, (condition, *carry) = given_most, given or [None]
    start = [np.array(True) if condition is None else known(condition, "its condition"), *carry]
    rounds, results = _foreseen(site, body, start, known(most, "its count"), condition is not None)
    count, last, ys = len(rounds) - 1, rounds[-1], results[len(start) :]
    if not count:
        return *carry, *(np.empty((0, *y.shape), y.dtype) for y in ys)
    carried = [n for n in range(len(start)) if n not in last]
    counters = [n for n in last if any(each[n] is not start[n] for each in rounds)]
    counters = [n for n in counters if any(not np.array_equal(r[n], start[n]) for r in rounds)]

    def turn(values: Arrays, x: Arrays) -> Any:
        own = dict(enumerate(start)) | dict(zip(carried + counters, values + x[1:], strict=True))
        found = site.run(body, [x[0], *own.values()])
        return [found[n] for n in carried], found[len(start) :]

    xs = [np.arange(count), *(np.stack([each[n] for each in rounds[:-1]]) for n in counters)]
    finals, ys = _scanned(site, turn, [start[n] for n in carried], xs, count)
    last |= dict(zip(carried, finals, strict=True))
    return *(last[n] for n in range(1, len(start))), *ys


def _foreseen(
    site: Site, body: Graph, start: Arrays, most: Any, has_condition: bool
) -> tuple[list[dict[int, Any]], Arrays]:
    """Before each turn and after the last, the carried values that are known or never change.

    Also gives the results of a trial turn.
    """
    runner, trace, trial = site.runner, site.runner.trace, list(start)
    checks = dict(trace.checks)
    while True:
        scope = runner.scope_of(body, [np.array(0), *trial], site.scope)
        runner.apply(body.operations, scope)
        results = [scope[name] for name in body.outputs]
        pairs = list(enumerate(zip(trial, results, strict=False)))
        if not (lost := [n for n, (a, b) in pairs if _is_known(a) and not _is_known(b)]):
            break
        for n in lost:
            known(results[n], "its condition") if has_condition and not n else None
            trial[n] = results[n]
    trace.checks = checks
    changing = [n for n, (a, b) in pairs if _is_known(a) and a is not b]
    rounds = [{n: a for n, (a, b) in pairs if n in changing or a is b is start[n]}]
    counting = [o for o in body.operations if all(_is_known(scope.get(y)) for y in o.outputs)]
    limit = MOST_COUNTED + 1 if most is None else most.item()
    may_stop = has_condition and 0 in changing
    while len(rounds) <= limit and (not has_condition or rounds[-1][0]):
        if len(rounds) > MOST_COUNTED or (limit > MOST_COUNTED and not may_stop):
            raise ValueError(f"it has more turns than the limit, {MOST_COUNTED:,}")
        scope[body.inputs[0]] = np.array(len(rounds) - 1)
        scope.update({body.inputs[n + 1]: rounds[-1][n] for n in changing})
        runner.apply(counting if changing else (), scope)
        rounds.append(rounds[-1] | {n: scope[body.outputs[n]] for n in changing})
    return rounds, results


def _is_known(value: Any) -> bool:
    return isinstance(value, np.ndarray)
