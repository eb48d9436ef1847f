"""The gates' functions for plain numbers. Each backend supplies its own for compiled code."""

import math
from typing import Any


def tanh(x: Any) -> Any:
    return math.tanh(x)


def sigmoid(x: Any) -> Any:
    return 1 / (1 + math.exp(-x)) if x > 0 else math.exp(x) / (1 + math.exp(x))
