"""Which matrices can be rounded: the layer runs with and without, on inputs that suit it."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from numbakit.rnn.options import Options
from numbakit.rnn.quantizing import Rounded, Use, widened
from numbakit.rnn.trial_inputs import ROWS, Features, correlation_gain, features_of, probes_for

_INT8_ERROR, _FLOAT16_ERROR = 0.05, 0.008  # the most, of the results' norm
_MARGIN = 0.8  # of that, where the inputs are only a guess
_MOST_LOSS = 5  # times that, of any one input's weights
_OVER_QUARTILE = 1.2  # about what the norm of steady errors is, over their lower quartile

_SHORT, _LONG = 64, 512  # steps: for a layer that forgets, and for one in which errors build up
_FORGOTTEN = 0.01  # of the output, after half a short run
_MULTIPLICATIONS = 1 << 34  # in a long run, at most
_MOST_EXPECTED = 6  # matrices that get inputs of their own
_STEADY, _MOST_GROWTH = 1.5, 4  # of the errors, from one half of a run to the other
_NUDGE = 0.005
_IDLE_GAIN, _CHAOTIC_GAIN = 0.1, 4  # of the results' change, over the nudge

Weights = Mapping[str, Any]
Run = Callable[[dict[str, Any], np.ndarray], list[np.ndarray]]  # gives y and the last state


def harmless(
    options: Options, weights: Weights, small: Weights, uses: Mapping[str, Use], run: Run
) -> set[str]:
    """The keys of the `small` matrices that may replace those among the `weights`."""
    exact = {key for key in small if np.array_equal(widened(small[key]), weights[key])}
    most = _INT8_ERROR if Rounded in map(type, small.values()) else _FLOAT16_ERROR
    # Earlier rounding has spent an unknown part of it. So a matrix that one processor has kept
    # is no close call on another, which is given the rounded weights.
    most /= 2 if any(weights[key].any() for key in exact) else 1
    with np.errstate(all="ignore"):
        keys, biases = [key for key in small if key not in exact], _biases(options, weights)
        keys = [k for k in keys if _loss(weights[k], small[k], uses[k], biases[k]) < most]
        found = _Trials(options, weights, small, uses, run).passing(keys, most) if keys else set()
    if not found:
        return exact
    # Until nothing changes, so that quantising the result again gives the same.
    return harmless(options, {**weights, **{k: widened(small[k]) for k in found}}, small, uses, run)


def _biases(options: Options, weights: Weights) -> dict[str, list[np.ndarray]]:
    """For each key, the vectors of its direction."""
    found: dict[str, list[np.ndarray]] = {}
    for end, names in options.shapes.items():
        own = {name + end: weights[name + end] for name in names}
        vectors = [array for array in own.values() if array.size in array.shape]
        found |= dict.fromkeys(own, vectors)
    return found


def _loss(weight: np.ndarray, small: Any, use: Use, biases: list[np.ndarray]) -> float:
    """The error of a matrix's product alone, which no probe may reach with fitting operands."""
    matrix, rounded = map(use.as_matrix, (weight, widened(small)))
    spread, mean, _ = features_of(matrix, biases if use.takes_x else ())
    gain = correlation_gain(matrix * spread[:, None]) if use.takes_x else 1
    lost = np.square(matrix - rounded, dtype=np.float64).mean(axis=1)
    of_all = math.sqrt(lost @ ((gain * spread) ** 2 + mean**2))
    of_one_input = math.sqrt((lost * spread**2).max() * len(matrix))
    return max(of_all / _MARGIN, of_one_input / _MOST_LOSS)


def _expected_of_x(options: Options, weights: Weights, uses: Mapping[str, Use]) -> list[Features]:
    width, biases, expected = options.inputs.size, _biases(options, weights), []
    first_layer = list(options.shapes.items())[: options.directions]
    for key in (name + end for end, names in first_layer for name in names):
        if key in uses and uses[key].takes_x and weights[key].size:
            matrix = uses[key].as_matrix(weights[key])
            # A longer one takes x and something else, side by side.
            parts = [matrix] if len(matrix) == width else [matrix[:width], matrix[-width:]]
            expected += [features_of(part, biases[key]) for part in parts if len(part) == width]
    return expected[:_MOST_EXPECTED]


class _Trials:
    """Probes, what float32 makes of them, and how far each kind may stray from that."""

    def __init__(
        self, options: Options, weights: Weights, small: Weights, uses: Mapping[str, Use], run: Run
    ) -> None:
        self._weights, self._small, self._run = dict(weights), small, run
        expected = _expected_of_x(options, weights, uses)
        probes = functools.partial(probes_for, options.inputs.size, expected)
        self._x, is_quiet = probes(_SHORT)
        self._exact = run(self._weights, self._x)
        if self._remembers():
            # These bound the memory.
            widths = options.inputs.size + options.outputs.size // options.directions
            cost = sum(each.size for each in weights.values()) + 1024 * widths
            self._x = probes(np.clip(_MULTIPLICATIONS // cost // self._x.shape[1], _SHORT, _LONG)).x
            self._exact = run(self._weights, self._x)
        # A trained layer that is fed next to nothing idles or turns chaotic, and either can be far
        # off. So a quiet kind counts only as far as the results follow it.
        nudged = run(self._weights, probes(len(self._x), _NUDGE).x)
        gains = _typical_errors(nudged[0], self._exact[0]) / _NUDGE
        follows = (gains > _IDLE_GAIN) & (self._errors(nudged) < _CHAOTIC_GAIN * _NUDGE)
        self._shares = _MARGIN / np.where(is_quiet, follows * gains.clip(max=1), 1)
        self._shares[0] = 1

    def _remembers(self) -> bool:
        """Whether an output depends on inputs half a run away, in either direction."""
        half, y = _SHORT // 2, self._exact[0]
        early, late = (self._run(self._weights, x)[0] for x in (self._x[:half], self._x[half:]))
        errors = _typical_errors(early[:1], y[:1]), _typical_errors(late[-1:], y[-1:])
        return bool(np.max(errors) > _FORGOTTEN)

    def passing(self, keys: list[str], most: float) -> set[str]:
        """Errors add up as squares, so each group has its part of what all may lose."""
        found = self._run(self._weights | {key: self._small[key] for key in keys}, self._x)
        allowed = most * self._shares * math.sqrt(len(keys) / len(self._small))
        if (self._errors(found) <= allowed).all():
            return set(keys)
        half = len(keys) // 2
        return self.passing(keys[:half], most) | self.passing(keys[half:], most) if half else set()

    def _errors(self, found: list[np.ndarray]) -> np.ndarray:
        """For each kind, in a run of four times the length if they go on growing as they have."""
        (y, *state), (exact, *exact_state) = found, self._exact
        early, late = map(_typical_errors, np.array_split(y, 2), np.array_split(exact, 2))
        grows = (early > 0) & (late > _STEADY * early)
        growth = np.where(grows, late / early, 1).clip(max=_MOST_GROWTH)
        # The last state is few samples, so it counts for half.
        lasts = (errors / 2 for errors in map(_typical_errors, state, exact_state))
        return np.max([early, late * growth**2, *lasts], axis=0)


def _typical_errors(found: np.ndarray, exact: np.ndarray) -> np.ndarray:
    """For each kind. A quartile, since on noise a trained layer's rows tip now and then.

    A row's step counts only if float32 itself has a result there, and one that is not zero.
    """
    lost, whole = (
        np.square(np.where(np.isfinite(exact), each, 0), dtype=np.float64).sum(axis=2)
        for each in (found - exact, exact)
    )
    errors = np.where(whole > 0, np.nan_to_num(np.sqrt(lost / whole), nan=1, posinf=1), np.nan)
    kinds = (each[~np.isnan(each)] for each in errors.T.reshape(-1, ROWS * len(exact)))
    return np.array([_OVER_QUARTILE * np.quantile(e, 0.25) if len(e) else 0 for e in kinds])
