"""Rounding a layer's matrices to int8 or float16, and what engines then see of them.

Rounding is exact on its own result. A file therefore loads by having its small matrices widened and
rounded again, so a change here must leave what earlier releases rounded as it is.
"""

import contextlib
import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from numbakit.backends import cpu
from numbakit.cells.graph import Node, ordered, with_rows
from numbakit.cells.maps import whole
from numbakit.cells.program import Program
from numbakit.cells.recurrence import Step, needing_state
from numbakit.cells.regrouping import inputs_apart
from numbakit.rnn.derived import Derived

BYTE, HALF, SINGLE = map(np.dtype, (np.int8, np.float16, np.float32))

_SCALE_BITS = np.uint32(0xFFFFFF00)  # so few that a byte's product with a scale is exact
_LEAST_KERNEL = 1 << 13  # items that repay the trials; a model has many smaller ones


class Rounded(NamedTuple):
    """An int8 matrix."""

    values: np.ndarray
    scales: np.ndarray  # one for each output unit, along an axis that broadcasts


class Use(NamedTuple):
    """How products take a matrix."""

    axes: tuple[int, ...]  # of its inputs: several in a convolution's kernel
    takes_x: bool  # or what is made of x alone, whose size nothing in the layer bounds

    def as_matrix(self, weight: np.ndarray) -> np.ndarray:
        """With a row for each input."""
        moved = np.moveaxis(weight, self.axes, range(count := len(self.axes)))
        return moved.reshape(math.prod(moved.shape[:count]), math.prod(moved.shape[count:]))


def as_weight_dtype(value: Any) -> np.dtype:
    for dtype in (BYTE, HALF):
        with contextlib.suppress(TypeError, ValueError):
            if value is not None and dtype == value:
                return dtype
    raise ValueError(f"weight_dtype must be 'int8' or 'float16', not {value!r}")


def is_small(weight: Any) -> bool:
    return isinstance(weight, tuple) or weight.dtype == HALF


def widened(weight: Any) -> np.ndarray:
    """A new float32 array."""
    return np.multiply(*weight) if isinstance(weight, tuple) else weight.astype(SINGLE)


def uses_of(step: Step) -> list[Use | None]:
    """For each weight. None unless products take it as it is, or rearranged."""
    nodes = with_rows(inputs_apart([*step.outputs, *step.next_state]))
    products, recurrent = [node for node in nodes if node.op == "product"], needing_state(nodes)
    axes = _input_axes(products)
    of_x = _input_axes([node for node in products if node not in recurrent])
    return [Use(axes[node], node in of_x) if node in axes else None for node in step.weights]


def _input_axes(products: list[Node]) -> dict[Node, tuple[int, ...]]:
    axes = {node.args[1]: 0 for node in products}
    for node in reversed(ordered(axes, lambda node: _axis_order(node) is None)):
        if order := _axis_order(node):
            for arg in node.args:
                axes.setdefault(arg, order[axes[node]])
    found = dict(pair for node in products for pair in _kernel_axes(node.args[1]))
    return found | {node: (axis,) for node, axis in axes.items()}


def _leaves(matrix: Node) -> list[Node]:
    """Those that it only rearranges."""
    moves = "view", "concatenate"
    return [n for n in ordered([matrix], lambda node: node.op not in moves) if n.op not in moves]


def _kernel_axes(matrix: Node) -> Iterator[tuple[Node, tuple[int, ...]]]:
    """If it is made of one weight with over two axes: those along which a column runs."""
    weight, *others = _leaves(matrix)
    if (
        weight.op == "weight"
        and len(weight.shape) > 2
        and matrix.size >= _LEAST_KERNEL
        and not others
    ):
        numbers = {weight: np.arange(weight.size).reshape(weight.shape)}
        column = Derived(cpu, np.dtype(np.intp), numbers).value_of(matrix)[:, 0]
        coordinates = np.unravel_index(column, weight.shape)
        yield weight, tuple(axis for axis, each in enumerate(coordinates) if np.ptp(each))


def _axis_order(node: Node) -> tuple[int, int] | None:
    """If it only joins, slices or transposes matrices: which of their axes its own two are."""
    if not node.args or {len(each.shape) for each in (node, *node.args)} != {2}:
        return None
    if node.op == "view":
        at, (down, across) = node.settings[0], whole(node.args[0].shape).strides
        for order, strides in {(0, 1): (down, across), (1, 0): (across, down)}.items():
            follows = all(n == 1 or own == s for (n, own), s in zip(at.axes, strides, strict=True))
            if follows and at.coordinates(node.args[0].shape):
                return order
    return (0, 1) if node.op == "concatenate" else None


def _to_halves(array: np.ndarray, key: str) -> np.ndarray:
    with np.errstate(over="ignore"):
        halves = array.astype(HALF)
    if not np.isfinite(halves).all():
        raise ValueError(
            f"{key} holds {array[np.isinf(halves)][0]:g}, which is too large for float16"
        )
    return halves


def _to_bytes(array: np.ndarray, axes: tuple[int, ...]) -> Rounded:
    largest = np.abs(array).max(axes, keepdims=True, initial=0)
    scales = np.maximum(largest / SINGLE.type(127), np.finfo(np.float32).tiny)
    scales = (scales.view(np.uint32) & _SCALE_BITS).view(SINGLE)
    return Rounded(np.rint(array / scales).astype(BYTE), scales)


def rounded_matrices(
    weights: Mapping[str, np.ndarray], uses: Mapping[str, Use], dtype: np.dtype
) -> dict[str, Any]:
    """The small form of each weight that has a use."""
    for key, array in weights.items():
        if not np.isfinite(array).all():
            raise ValueError(f"{key} holds {array[~np.isfinite(array)][0]}, so cannot be quantised")
    return {
        key: _to_halves(weights[key], key) if dtype == HALF else _to_bytes(weights[key], use.axes)
        for key, use in uses.items()
    }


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
        leaves = _leaves(node)
        if not all(type(self._known.get(each)) is Rounded for each in leaves):
            return None
        spread = {each: np.broadcast_to(self._known[each].scales, each.shape) for each in leaves}
        scales = Derived(cpu, SINGLE, spread).value_of(node)
        return scales[0] if (scales == scales[0]).all() else None
