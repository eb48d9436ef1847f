"""Made-up arguments for a step, and whether rounding explains a gap in its results on them.

Pickles hold results on these arguments, so how they are drawn must never change. `RandomState`
promises the same numbers in every release of NumPy, and all that is done to them here is exact.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from numbakit.cells.evaluating import evaluated
from numbakit.cells.graph import Node, ordered, with_rows
from numbakit.cells.recurrence import Step

_ITEMS, _FEWEST_ROWS, _MOST_ROWS = 4096, 23, 251  # so a narrow step gets more rows
_MOST_ITEMS = 1 << 23  # in all the values of all the rows of a probe
_POOL = 4099  # of the numbers that made-up weights repeat, which is quicker than drawing them all
_TRIALS = 64  # each has an even chance to flip a comparison that is nearly a tie
_MARGIN = 8
_MOST_DISTURBED = 8  # times the size of the rows; disturbing a large matrix's operand will do

Arrays = list[np.ndarray]


class Probe(NamedTuple):
    rows: Arrays  # x, then the state
    weights: dict[str, np.ndarray]

    def taken(self, rows: Any) -> "Probe":
        return self._replace(rows=[each[rows] for each in self.rows])


class Probes(NamedTuple):
    """A layer's traced step, and all that its arguments are made from."""

    step: Step
    shapes: Sequence[tuple[int, ...]]  # of a row of x, and of each state
    weights: dict[str, np.ndarray]
    dtype: np.dtype

    @property
    def _results(self) -> list[Node]:
        return [*self.step.outputs, *self.step.next_state]

    def numbers(self) -> list[float]:
        """The step's scalar constants."""
        found = {node.settings[0] for node in ordered(self._results) if node.op == "number"}
        return sorted(filter(math.isfinite, found))

    def most_rows(self) -> int:
        """Few for a large step, and none for a huge one."""
        nodes = with_rows([*self.step.inputs, *self.step.state, *self._results])
        return _MOST_ITEMS // sum(node.size for node in nodes) if self._results else 0

    def drawn(self, numbers: Sequence[float], most_rows: int) -> list[Probe]:
        """Some rows lie at and beside the `numbers`, which may be thresholds or bounds.

        The layer's own weights may hide a part of the step, as zeros do, so others follow. The
        last probe has only numbers between 0 and 1, which suit a logarithm and an index.
        """
        if not most_rows:
            return []
        rng, width = np.random.RandomState(0), sum(map(math.prod, self.shapes))
        count = min(max(_ITEMS // width, _FEWEST_ROWS), _MOST_ROWS, most_rows)
        pool = rng.random_sample(_POOL).astype(self.dtype)
        others = {
            key: np.resize(np.roll(pool, n) / _divisor(w), w.shape)
            for n, (key, w) in enumerate(self.weights.items())
        }
        spread = [Probe(self._spread(rng, count, numbers), w) for w in (self.weights, others)]
        plain = [rng.random_sample((min(count, 5), *s)).astype(self.dtype) for s in self.shapes]
        return [*spread, Probe(plain, others)]

    def _spread(self, rng: np.random.RandomState, count: int, numbers: Sequence[float]) -> Arrays:
        """A quarter of the rows range from 1e-6 to 1e6, and a third are positive."""
        marks = np.outer([0, *numbers], [1, 1 - 2**-10, 1 + 2**-10]).ravel()
        exponents, arrays = np.ones(count, np.int32), []
        exponents[::4] = np.arange(len(exponents[::4])) * 17 % 41 - 20
        for shape in self.shapes:
            draws = rng.random_sample((count, math.prod(shape)))
            array = np.ldexp(2 * draws - 1, exponents[:, None])
            array[::3] = abs(array[::3])
            array[1::4] = marks[(draws[1::4] * len(marks)).astype(int)]
            arrays.append(array.reshape(count, *shape).astype(self.dtype))
        return arrays

    def results(self, probe: Probe, dtype: Any, rounded: Any = None) -> Arrays:
        """The graph's outputs and next state."""
        rounded = rounded or functools.partial(np.asarray, dtype=dtype)
        weights = list(probe.weights.values())
        return evaluated(self.step, probe.rows, weights, rounded, self._results)

    def in_domain(self, probe: Probe) -> Probe:
        """Without the rows that fail a check, or have a number that fits no integer."""
        floors = [node for node in with_rows(self._results) if node.op == "floor"]
        tests = [each * each < 2.0**62 for each in floors]
        tests += [number <= 0 for number in self.step.next_fault_state[:1]]
        rounded = functools.partial(np.asarray, dtype=self.dtype)
        found = evaluated(self.step, probe.rows, list(probe.weights.values()), rounded, tests)
        passes = [each.reshape(len(each), -1).all(axis=1) for each in found]
        return probe.taken(np.all(passes, axis=0)) if tests else probe

    def unexplained(
        self, probe: Probe, expected: np.ndarray, error: float, digest: Callable[[Arrays], Any]
    ) -> np.ndarray:
        """The rows in which the `digest` of the graph's results truly differs from `expected`.

        No fixed tolerance suits both a sum that cancels and a comparison near a tie. So a gap
        counts only if the graph never moves as far when its values are off by the relative `error`.
        """
        exact, rng = digest(self.results(probe, np.float64)), np.random.RandomState(0)
        gaps = abs(exact - expected) - np.finfo(self.dtype).tiny / error
        is_open = np.isfinite(gaps) & (gaps > error * abs(exact))
        most = _MOST_DISTURBED * max(_ITEMS, *(each.size for each in probe.rows))
        # The layer's own dtype comes first, since it may overflow where float64 does not.
        for trial in range(_TRIALS):
            if not len(rows := np.flatnonzero(is_open.any(axis=1))):
                break
            rounded = _inexact(rng, error, most, trial % 2 == 0) if trial else None
            results = self.results(probe.taken(rows), self.dtype, rounded)
            is_open[rows] &= gaps[rows] > _MARGIN * abs(digest(results) - exact[rows])
        return np.flatnonzero(is_open.any(axis=1))


def _divisor(weight: np.ndarray) -> int:
    """A power of two that keeps a matrix from saturating a gate."""
    return 1 << (max(weight.shape) // 2).bit_length() if weight.ndim > 1 else 1


def _inexact(rng: np.random.RandomState, error: float, most: int, joins: bool) -> Any:
    """Noise parts values that are equal, and a coarse grid `joins` those that nearly are."""
    noise, scale = rng.uniform(1 - error, 1 + error, _POOL), rng.uniform(0.5, 1)

    def with_noise(value: Any) -> np.ndarray:
        return value * np.resize(np.roll(noise, rng.randint(_POOL)), np.shape(value))

    def on_grid(value: Any) -> np.ndarray:
        fraction, exponent = np.frexp(np.asarray(value, np.float64) * scale)
        return np.ldexp(np.rint(fraction / error) * error, exponent) / scale

    disturbed = on_grid if joins else with_noise
    return lambda value: value if np.size(value) > most else disturbed(value)
