"""Made-up arguments for a step, and whether rounding explains a gap in its results on them.

Pickles hold results on these arguments, so how they are drawn must never change. `RandomState`
promises the same numbers in every release of NumPy, and all that is done to them here is exact.
"""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from numbakit.cells.evaluating import evaluated
from numbakit.cells.recurrence import Step

_ITEMS, _FEWEST_ROWS, _MOST_ROWS = 4096, 23, 251  # so a narrow step gets more rows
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

    def drawn(self, numbers: Sequence[float]) -> Iterator[Probe]:
        """Some rows lie at and beside the `numbers`, which may be thresholds or bounds.

        The layer's own weights may hide a part of the step, as zeros do, so others follow. The
        last probe has only numbers between 0 and 1, which suit a logarithm and an index.
        """
        rng, width = np.random.RandomState(0), sum(map(math.prod, self.shapes))
        count = min(max(_ITEMS // width, _FEWEST_ROWS), _MOST_ROWS)
        pool = rng.random_sample(_POOL).astype(self.dtype)
        others = {
            key: np.resize(np.roll(pool, n) / _divisor(w), w.shape)
            for n, (key, w) in enumerate(self.weights.items())
        }
        for weights in (self.weights, others):
            yield Probe(self._spread(rng, count, numbers), weights)
        yield Probe([rng.random_sample((5, *s)).astype(self.dtype) for s in self.shapes], others)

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

    def results(self, probe: Probe, dtype: Any, rounded: Any = None) -> Arrays | None:
        """The graph's, or None if the probe is outside its domain."""
        rounded = rounded or functools.partial(np.asarray, dtype=dtype)
        try:
            return evaluated(self.step, probe.rows, list(probe.weights.values()), rounded)
        except (IndexError, np.linalg.LinAlgError):
            return None

    def unexplained(
        self, probe: Probe, expected: np.ndarray, error: float, digest: Callable[[Arrays], Any]
    ) -> np.ndarray:
        """The rows in which the `digest` of the graph's results truly differs from `expected`.

        No fixed tolerance suits both a sum that cancels and a comparison near a tie. So a gap
        counts only if the graph never moves as far when its values are off by the relative `error`.
        """
        if (results := self.results(probe, np.float64)) is None:
            return np.empty(0, int)
        exact, rng = digest(results), np.random.RandomState(0)
        gaps = abs(exact - expected) - np.finfo(self.dtype).tiny / error
        is_open = np.isfinite(gaps) & (gaps > error * abs(exact))
        most = _MOST_DISTURBED * max(_ITEMS, *(each.size for each in probe.rows))
        # The layer's own dtype comes first, since it may overflow where float64 does not.
        for trial in range(_TRIALS):
            if not len(rows := np.flatnonzero(is_open.any(axis=1))):
                break
            rounded = _inexact(rng, error, most, trial % 2 == 0) if trial else None
            if (results := self.results(probe.taken(rows), self.dtype, rounded)) is not None:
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
