"""Where the elements of a value in a model come from: its inputs' values, or the file itself.

A layer takes its initial state and lengths from its caller. What a model fixes of them, by storing
it or by computing it from shapes or random numbers, would be lost.
"""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np


class Origin(NamedTuple):
    is_fed: bool  # whether some elements come from the inputs' values
    fixed: Any  # the number that all others are, NaN if there is no such number, None without any

    @property
    def is_fed_or_zero(self) -> bool:
        return not self.fixed

    @property
    def is_known(self) -> bool:
        """Whether the fixed elements are one number."""
        return self.fixed is not None and not math.isnan(self.fixed)


FED = Origin(True, None)
ZERO = Origin(False, np.float32(0))
STORED = Origin(False, math.nan)  # this one NaN, which a tuple finds equal to itself

Rule = Callable[[list[Origin]], Origin]
Step = tuple[Rule, Sequence[Hashable]]  # how a value follows from other values, or from origins


def of_array(array: Any) -> Origin:
    values = np.asarray(array)
    first = values.flat[0] if values.size else ZERO.fixed
    is_uniform = values.dtype.kind not in "OSU" and np.all(values == first)
    return Origin(False, first) if is_uniform else STORED


def among(origins: list[Origin]) -> Origin:
    """For elements that are each taken from one of several values."""
    first, *rest = [each.fixed for each in origins if each.fixed is not None] or [None]
    fixed = first if all(other == first for other in rest) else STORED.fixed
    return Origin(any(each.is_fed for each in origins), fixed)


def blended(origins: list[Origin]) -> Origin:
    """For elements that may each depend on all of several values."""
    return FED if any(each.is_fed for each in origins) else STORED


def linear(origins: list[Origin]) -> Origin:
    """As `blended`, where zeros give zeros."""
    return ZERO if all(each == ZERO for each in origins) else blended(origins)


def product(origins: list[Origin]) -> Origin:
    """Of two factors. A third value is added."""
    return among([ZERO, *origins[2:]]) if ZERO in origins[:2] else blended(origins)


def elementwise(function: Callable[..., Any], origins: list[Origin]) -> Origin:
    if FED in origins:
        return FED
    result = STORED
    if all(each.is_known for each in origins):
        with np.errstate(all="ignore"):
            result = of_array(function(*(np.reshape(each.fixed, 1) for each in origins)))
    return Origin(any(each.is_fed for each in origins), result.fixed)


def trace(value: Hashable, step_to: Callable[[Any], Step]) -> Origin:
    """Without recursion, since models are deep. Loops are followed until nothing changes."""
    steps = _steps_before(value, step_to)
    origins: dict[Hashable, Origin] = {}
    before = None
    while origins != before:
        before = dict(origins)
        for key, (rule, operands) in steps.items():
            known = [origins[each] for each in operands if each in origins]
            # On a loop's first pass, what it carries has only its starting value.
            if len(known) == len(operands) or (known and rule is among):
                origin = rule(known)
                origins[key] = among([origins.get(key, origin), origin])
    return origins.get(value, STORED)


def _steps_before(value: Hashable, step_to: Callable[[Any], Step]) -> dict[Hashable, Step]:
    """Each after its operands, as far as loops allow."""
    seen: dict[Hashable, Step] = {}
    ordered: dict[Hashable, Step] = {}
    pending = [value]
    while pending:
        if (key := pending[-1]) in seen:
            ordered.setdefault(pending.pop(), seen[key])
        else:
            seen[key] = given(key) if isinstance(key, Origin) else step_to(key)
            pending += [each for each in seen[key][1] if each not in seen]
    return ordered


def given(origin: Origin) -> Step:
    return lambda _: origin, ()
