"""The gates' functions for plain numbers. Each backend supplies its own for compiled code."""

import math
from typing import Any


def tanh(x: Any) -> Any:
    return math.tanh(x)


def sigmoid(x: Any) -> Any:
    return 1 / (1 + math.exp(-x)) if x > 0 else math.exp(x) / (1 + math.exp(x))


def clip(x: Any, limit: Any) -> Any:
    """`x`, brought within [-limit, limit]. NaN is kept."""
    return min(max(x, 0 - limit), limit)


def unless_clipped(gradient: Any, x: Any, limit: Any) -> Any:
    """The gradient of `clip(x, limit)` for `x`."""
    return 0.0 if abs(x) > limit else gradient
