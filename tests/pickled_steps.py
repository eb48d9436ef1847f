"""The steps that the pickles in data/ name. Never move, rename or change one."""

import numpy as np

RESERVOIR = 0.3 * np.cos(np.arange(64.0) ** 2).reshape(8, 8)
LEAK = np.linspace(0.1, 0.9, 8)


def elman(x, state, w):
    h = np.tanh(x @ w["in"] + state[0] @ w["back"] + w["bias"])
    return h, (h,)


def echo(x, state, w):
    """With nested weights, constants and two states."""
    h, total = state
    h = (1 - LEAK) * h + LEAK * np.tanh(x @ w["cell"]["in"] + h @ RESERVOIR)
    y = h @ w["heads"][0]["out"] + 0.5 * total
    return y, (h, y)
