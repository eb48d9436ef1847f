"""Inputs like those that a layer's weights were made for, as far as the weights tell."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

ROWS = 8  # of each kind of input

_PLAIN_BIAS = 0.6  # a trained layer has as much without any offset in its inputs
_MOST_RATIO = 1e4  # between the sizes of the inputs' parts; beyond it, a matrix ignores one
_FITTING_STEPS = 20  # so few that no offset is sought where the matrix barely responds
_QUIET = 0.1, 0.01


class Features(NamedTuple):
    """What a matrix expects of each input."""

    spread: np.ndarray  # gives each an equal part in products of size 1
    mean: np.ndarray  # is what a bias takes off again
    level: float  # gives products of size 1 if it is added to all of them


def _size(array: np.ndarray) -> float:
    return math.sqrt(np.square(array, dtype=np.float64).mean())


def features_of(matrix: np.ndarray, vectors: Iterable[np.ndarray]) -> Features:
    """`matrix` is (inputs, units). Any of the vectors may be its bias, and so may their sum."""
    sizes = np.sqrt(np.square(matrix, dtype=np.float64).mean(axis=1) * len(matrix))
    spread = np.divide(1, sizes, out=np.zeros_like(sizes), where=sizes > 0)
    common = matrix.sum(axis=0, dtype=np.float64)
    level = 1 / (max(_size(common), _size(sizes) / _MOST_RATIO) or 1)
    biases = [each.ravel().astype(np.float64) for each in vectors if each.size == len(common)]
    if len(biases) > 1:
        biases.append(np.sum(biases, axis=0))
    mean, most_taken = np.zeros_like(spread), min(_PLAIN_BIAS, _size(sizes))
    for bias in biases:
        if _size(bias) > most_taken:
            fitted = _cancelling(matrix, spread, common, bias)
            if (taken := _size(fitted @ matrix)) > most_taken:
                mean, most_taken = fitted, taken
    return Features(spread, mean, level)


def _cancelling(
    matrix: np.ndarray, spread: np.ndarray, common: np.ndarray, bias: np.ndarray
) -> np.ndarray:
    """The input whose product is nearest to `-bias`. Of many, one whose features are most alike."""
    from scipy.sparse.linalg import lsqr

    alike = -(common @ bias) / (common @ common or 1)
    rest = lsqr(matrix.T * spread, -bias - alike * common, iter_lim=_FITTING_STEPS)[0]
    return alike + spread * rest


def correlation_gain(matrix: np.ndarray) -> float:
    """How much larger correlated inputs are, if the matrix's weak directions make up for them."""
    wide = matrix if len(matrix) < matrix.shape[1] else matrix.T
    by_design = math.ceil(0.9 * wide.shape[1])  # a square matrix has some weak ones by chance
    powers = np.linalg.eigvalsh(wide @ wide.T)[-by_design:]
    powers = powers[powers > powers[-1] / _MOST_RATIO**2]
    return math.sqrt(powers.mean() * (1 / powers).mean()) if len(powers) else 1


class Probes(NamedTuple):
    x: np.ndarray  # (T, kinds * ROWS, width). The first kind is standard features.
    is_quiet: np.ndarray  # for each kind. Those saturate nothing, so the state remembers longest.


def probes_for(width: int, expected: Sequence[Features], steps: int, nudge: float = 0) -> Probes:
    """`nudge` makes the quiet kinds louder by that share."""
    # This generator's numbers are the same in every release of NumPy.
    noise = np.random.RandomState(0).standard_normal((steps, ROWS, width))
    loud, quiet = [noise, abs(noise)], []
    for spread, mean, level in expected:
        even = spread * noise
        loud += [mean + even, mean + (even + level) / 2, *([mean + noise] if mean.any() else [])]
        quiet += [mean + even * (1 + nudge) * share for share in _QUIET]
    x = np.concatenate(loud + quiet, axis=1, dtype=np.float32)
    return Probes(x, np.repeat([False, True], [len(loud), len(quiet)]))
