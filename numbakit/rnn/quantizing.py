"""Rounding a layer's matrices to int8 or float16, and what engines then see of them.

Rounding is exact on its own result. A file therefore loads by being widened and rounded again, so
a change here must leave what earlier releases rounded as it is.
"""

import contextlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from numbakit.backends import cpu
from numbakit.cells.graph import Node, ordered
from numbakit.cells.program import Program
from numbakit.cells.recurrence import Step
from numbakit.cells.strands import with_rows
from numbakit.rnn.derived import Derived

BYTE, HALF, SINGLE = map(np.dtype, (np.int8, np.float16, np.float32))

_REARRANGING = {"slice", "transpose", "concatenate"}
_SCALE_BITS = np.uint32(0xFFFFFF00)  # so few that a byte's product with a scale is exact
_MOST_LOSS = 0.25  # of any one input's weights, by their norm


class Rounded(NamedTuple):
    """An int8 matrix."""

    values: np.ndarray
    scales: np.ndarray  # one for each output unit, along an axis that broadcasts


def as_weight_dtype(value: Any) -> np.dtype:
    for dtype in (BYTE, HALF):
        with contextlib.suppress(TypeError, ValueError):
            if value is not None and dtype == value:
                return dtype
    raise ValueError(f"weight_dtype must be 'int8' or 'float16', not {value!r}")


def widened(weight: Any) -> np.ndarray:
    """A new float32 array."""
    return np.multiply(*weight) if isinstance(weight, tuple) else weight.astype(SINGLE)


def _input_axes(step: Step) -> dict[Node, int]:
    """For each weight that products take as it is, or rearranged, the axis of their inputs."""
    products = (node for node in with_rows([step.y, *step.next_state]) if node.op == "product")
    axes = {node.args[1]: 0 for node in products}
    for node in reversed(ordered(axes, lambda node: node.op not in _REARRANGING)):
        for arg in node.args if node.op in _REARRANGING else ():
            axes.setdefault(arg, axes[node] ^ (node.op == "transpose"))
    return axes


def _to_halves(array: np.ndarray, key: str) -> np.ndarray:
    with np.errstate(over="ignore"):
        halves = array.astype(HALF)
    if not np.isfinite(halves).all():
        raise ValueError(
            f"{key} holds {array[np.isinf(halves)][0]:g}, which is too large for float16"
        )
    return halves


def _to_bytes(array: np.ndarray, axis: int) -> Any:
    """The array itself if some input's weights are so small beside the others' that they vanish."""
    largest = np.abs(array).max(axis, keepdims=True, initial=0)
    scales = np.maximum(largest / SINGLE.type(127), np.finfo(np.float32).tiny)
    scales = (scales.view(np.uint32) & _SCALE_BITS).view(SINGLE)
    rounded = Rounded(np.rint(array / scales).astype(BYTE), scales)
    lost, whole = (
        np.square(each, dtype=np.float64).sum(1 - axis)
        for each in (array - widened(rounded), array)
    )
    return array if (lost > _MOST_LOSS**2 * whole).any() else rounded


def quantized(
    step: Step, arrays: Mapping[str, np.ndarray], end: str, dtype: np.dtype
) -> dict[str, Any]:
    """One direction's weights, whose keys are their names and `end`."""
    axes, small = _input_axes(step), dict(arrays)
    for node, (name, array) in zip(step.weights, arrays.items(), strict=True):
        if not np.isfinite(array).all():
            raise ValueError(
                f"{name + end} holds {array[~np.isfinite(array)][0]}, so cannot be quantised"
            )
        if node in axes:
            small[name] = (
                _to_halves(array, name + end) if dtype == HALF else _to_bytes(array, axes[node])
            )
    return small


class SmallWeights:
    """An engine's `Weights`, which are widened only for as long as it takes to pack them."""

    dtype = SINGLE

    def __init__(self, weight_dtype: np.dtype, known: Mapping[Node, Any]) -> None:
        self.weight_dtype, self._known = weight_dtype, known

    def _derived(self, nodes: list[Node]) -> Derived:
        needed = [node for node in ordered(nodes) if node in self._known]
        return Derived(cpu, SINGLE, {node: widened(self._known[node]) for node in needed})

    def value_of(self, node: Node) -> np.ndarray:
        return self._derived([node]).value_of(node)

    def vectors_of(self, program: Program) -> np.ndarray:
        return self._derived([node for _, node in program.vectors]).vectors_of(program)

    def scales_of(self, node: Node) -> np.ndarray | None:
        leaves = [each for each in ordered([node]) if each.op not in _REARRANGING]
        if not all(type(self._known.get(each)) is Rounded for each in leaves):
            return None
        spread = {each: np.broadcast_to(self._known[each].scales, each.shape) for each in leaves}
        scales = Derived(cpu, SINGLE, spread).value_of(node)
        return scales[0] if (scales == scales[0]).all() else None
