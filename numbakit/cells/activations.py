"""The gates' functions, for numbers or vectors.

A backend supplies `exp`, `tanh` and `if_greater` for its own type, and compiles the rest from here.
"""

import math
from typing import Any


def exp(x: Any) -> Any:
    """It may stop short of zero, at the least normal number."""
    return math.inf if x > 709 else math.exp(x)


def tanh(x: Any) -> Any:
    return math.tanh(x)


def if_greater(a: Any, b: Any, then: Any, otherwise: Any) -> Any:
    return then if a > b else otherwise


def sigmoid(x: Any) -> Any:
    return 1 / (1 + exp(0 - x))


def clip(x: Any, limit: Any) -> Any:
    """`x`, brought within [-limit, limit]. NaN is kept."""
    raised = if_greater(0 - limit, x, 0 - limit, x)
    return if_greater(raised, limit, limit, raised)


def unless_clipped(gradient: Any, x: Any, limit: Any) -> Any:
    """The gradient of `clip(x, limit)` for `x`."""
    return if_greater(x, limit, 0, if_greater(0 - limit, x, 0, gradient))
