"""Errors that only a run can find, such as a bad index.

Kernels never raise. So a step that has checks gets two more states, which keep the number of a
row's first failed check and the value at fault. The caller looks at them afterwards.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from numbakit.cells.graph import Node, folded, lifted, reshaped, where

FAULT_SHAPES = (), ()


class Fault(NamedTuple):
    error: type[Exception]
    message: str  # with a field for the value


class Check(NamedTuple):
    is_good: Node
    value: Node  # of the same shape
    fault: Fault


def recorded(checks: Sequence[Check], number: Node, value: Node) -> tuple[Node, Node]:
    """The next values of those two states."""
    found, at_fault = number, value
    for own, (is_good, values, _) in reversed(list(enumerate(checks, 1))):
        is_bad = _largest(1 - is_good)
        found = where(is_bad, own, found)
        at_fault = where(is_bad, _largest(where(is_good, -math.inf, values)), at_fault)
    return where(number, number, found), where(number, value, at_fault)


def _largest(node: Node) -> Node:
    return lifted(reshaped(folded("max", node, range(len(node.shape))), ()))
