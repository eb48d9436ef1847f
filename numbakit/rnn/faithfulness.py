"""Holding a traced graph to its step on real rows, and an unpickled graph to the pickled one.

Tracing runs a step once, for no batch in particular. It so freezes noise and counters, and cannot
see what the step does with B once NumPy has made that an integer.
"""

import functools
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from numbakit.cells.recurrence import Step
from numbakit.cells.standins import ROWS_ADVICE
from numbakit.rnn.probes import Arrays, Probe, Probes

# One coin for the whole batch, as in stochastic depth, may fall alike many times.
_FEWEST_REPEATS, _MOST_REPEATS, _REPEAT_SECONDS = 4, 64, 0.01
_ROUNDING_ULPS = 32
_HALF_ROUNDING = 2.0**-10  # NumPy takes the exp or the tanh of booleans in float16
# Another processor may compute a constant, such as a spectral radius, a little differently.
_DRIFT = {"float32": 2.0**-22, "float64": 2.0**-40}

_VARIES = (
    "gives other results each time, but a layer would keep its first noise or count for all rows "
    "and steps; draw noise outside and pass it as an input, and keep a counter in the state"
)
_COUNTS_ROWS = f"depends on the batch size, or on a row's place in the batch; {ROWS_ADVICE}"
_DIFFERS = (
    "computes other numbers on real arrays than when it was traced; it must not test its "
    "arguments' types, change what it reads, or rely on integers that overflow"
)

Run = Callable[[Probe], Any]


@np.errstate(all="ignore")
def check_step(name: str, step: Any, trace: Callable[[], Step], probes: Probes) -> None:
    """Raise a `TypeError` unless the graph computes what `step` does."""
    run, is_checked = functools.partial(_run, step), False
    drawn = probes.drawn(probes.numbers(), probes.most_rows())
    for probe in map(probes.in_domain, drawn[-1:] + drawn[:-1]):  # the plainest first
        if not len(probe.rows[0]):
            continue
        if isinstance(found := run(probe), Exception):
            # A row outside the step's domain would fail by itself too.
            alone, repeated = run(probe.taken([0])), run(probe.taken([0] * len(probe.rows[0])))
            if isinstance(repeated, Exception) and not isinstance(alone, Exception):
                raise TypeError(f"the step {name!r} {_COUNTS_ROWS}") from repeated
        elif fault := _fault(run, trace, probes, probe, found):
            raise TypeError(f"the step {name!r} {fault}")
        else:
            is_checked |= all(np.isfinite(each).any() for each in found)
    if not is_checked and any(trace() != probes.step for _ in _repeats(_MOST_REPEATS)):
        raise TypeError(f"the step {name!r} {_VARIES}")


def _run(step: Any, probe: Probe) -> Arrays | Exception:
    rows = [each.copy() for each in probe.rows]  # the step may write to them
    try:
        results = [np.array(each, np.float64) for each in step(rows, probe.weights)]
    except Exception as error:
        return error
    # One row stands for all, as it does in the trace.
    return [each.repeat(len(rows[0]), 0) if each.shape[:1] == (1,) else each for each in results]


def _fault(run: Run, trace: Callable[[], Step], probes: Probes, probe: Probe, found: Arrays) -> str:
    """What is wrong with a step that gave `found` for this probe, if anything."""
    traced = probes.results(probe, probes.dtype)
    error = _ROUNDING_ULPS * float(np.finfo(probes.dtype).eps)

    def wrong_rows(probe: Probe, results: Any, error: float) -> Any:
        shapes = [(len(probe.rows[0]), *each.shape[1:]) for each in traced]
        if isinstance(results, Exception) or [each.shape for each in results] != shapes:
            return [0]
        return probes.unexplained(probe, _side_by_side(results), error, _side_by_side)

    # Some BLAS libraries round by an array's address, so other bits alone prove nothing.
    other = _other_results(run, probe, found)
    if other and (trace() != probes.step or len(wrong_rows(probe, other, error))):
        return _VARIES
    if all(map(functools.partial(_is_near, error), traced, found)):
        return ""
    if len(rows := wrong_rows(probe, found, error)):
        if other or trace() != probes.step:
            return _VARIES
        alone, among = probe.taken(rows[-1:]), [each[rows[-1:]] for each in found]
        if not len(wrong_rows(alone, own := run(alone), error / 8)) and not _same(own, among):
            return _COUNTS_ROWS
        return _DIFFERS if len(wrong_rows(probe, found, _HALF_ROUNDING)) else ""
    # What divides by B - 1 is finite only in a batch, and so has no gap to measure.
    lost = _finite_columns(found) & ~_finite_columns(traced)
    for row in np.isfinite(_side_by_side(found)[:, lost]).argmax(axis=0)[:1]:
        alone = run(probe.taken([row]))
        if not isinstance(alone, Exception) and not _finite_columns(alone)[lost].any():
            return _COUNTS_ROWS
    return ""


def _other_results(run: Run, probe: Probe, first: Arrays) -> Any:
    """The first that differ when the step is run again. Only the smallest probe is run often."""
    for _ in _repeats(_MOST_REPEATS if len(probe.rows[0]) < 8 else 1):
        if isinstance(again := run(probe), Exception) or not _same(again, first):
            return again
    return None


def _repeats(most: int) -> Iterator[int]:
    """Fewer if they are slow."""
    start = time.thread_time()
    for count in range(most):
        yield count
        if time.thread_time() - start > _REPEAT_SECONDS * (1 if count >= _FEWEST_REPEATS else 10):
            break


def _finite_columns(results: Arrays) -> np.ndarray:
    return np.isfinite(_side_by_side(results)).any(axis=0)


def _is_near(error: float, ours: np.ndarray, theirs: np.ndarray) -> bool:
    """A quick test that most steps pass. An item may be off by a share of its column's median."""
    floor = error * np.nan_to_num(np.sort(abs(theirs), axis=0)[len(theirs) // 2], posinf=0)
    return ours.shape == theirs.shape and np.allclose(ours, theirs, error, floor, equal_nan=True)


def _same(ours: Arrays, theirs: Arrays) -> bool:
    return all(map(functools.partial(np.array_equal, equal_nan=True), ours, theirs))


def _side_by_side(results: Arrays) -> np.ndarray:
    return np.hstack([each.reshape(len(each), -1) for each in results], dtype=np.float64)


def _summary(results: Arrays) -> np.ndarray:
    """One number for each row of each result. Large items do not drown the others in it."""
    columns = []
    for each in results:
        items = np.arcsinh(np.nan_to_num(_side_by_side([each]), nan=0, posinf=0, neginf=0))
        columns.append(items @ np.random.RandomState(0).uniform(1, 2, items.shape[1]))
    return np.stack(columns, axis=1)


@np.errstate(all="ignore")
def answers(probes: Probes) -> dict[str, Any]:
    """For a pickle: what the graph computes, which says nothing of how it is encoded."""
    numbers, rows = probes.numbers(), probes.most_rows()
    results = (probes.results(probe, np.float64) for probe in probes.drawn(numbers, rows))
    return {"numbers": numbers, "rows": rows, "summaries": list(map(_summary, results))}


@np.errstate(all="ignore")
def gives(pickled: dict[str, Any], probes: Probes) -> bool:
    """Whether the graph gives these `answers`."""
    pairs = zip(
        probes.drawn(pickled["numbers"], pickled["rows"]), pickled["summaries"], strict=True
    )
    return not any(
        len(probes.unexplained(probe, summary, _DRIFT[probes.dtype.name], _summary))
        for probe, summary in pairs
    )
