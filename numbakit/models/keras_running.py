"""Running a Keras model's calls in turn. Each is a function in a table, and is given a `Call`."""

import enum
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from numbakit.formats.keras_config import flattened
from numbakit.formats.reading import numbered
from numbakit.models.source import Weights

Function = Callable[..., Any]
Options = dict[str, Any]


class Row(NamedTuple):
    """`function(call, *arguments, **options)` names every option that it honours."""

    function: Function
    keeps_mask: bool

    @property
    def options(self) -> dict[str, bool]:
        """Whether each is required."""
        found = inspect.signature(self.function).parameters.values()
        named = (each for each in found if each.kind is each.KEYWORD_ONLY or each.default is None)
        return {each.name: each.default is each.empty for each in named}


ROWS: dict[str, Row] = {}  # by class, and by "ops." and the name of a function on tensors


def runs(kinds: str, keeps_mask: bool = False) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        ROWS.update(dict.fromkeys(kinds.split(), Row(function, keeps_mask)))
        return function

    return register


@dataclass(frozen=True)
class Slot:
    """A tensor. The model's inputs come first, and then each node's outputs."""

    number: int


class Node(NamedTuple):
    name: str
    kind: str  # its row
    arguments: list[Any]
    options: Options  # from its config and its keywords
    weights: Sequence[str] = ()


def substituted(value: Any, kind: type, function: Function) -> Any:
    if isinstance(value, list):
        return [substituted(item, kind, function) for item in value]
    if isinstance(value, dict):
        return {key: substituted(item, kind, function) for key, item in value.items()}
    return function(value) if isinstance(value, kind) else value


class Time(enum.IntEnum):
    """What a value holds while a model runs step by step. In a whole run, all are `NONE`."""

    NONE = enum.auto()
    FOLDED = enum.auto()  # this step, inside a `TimeDistributed`
    SO_FAR = enum.auto()  # what it would be if the sequence ended with this step
    AXIS = enum.auto()  # this step, on an axis 1 of size 1


class Masked(NamedTuple):
    value: Any
    mask: Any = None
    time: Time | None = None  # if it is not that of its call


@dataclass
class Run:
    """One pass through a model."""

    release: tuple[int, ...]  # of the Keras that wrote it, whose rules for masks it follows
    length: int | None = None  # of the whole sequence
    state: dict[str, Any] = field(default_factory=dict)  # before a step, and then after it
    mixers: list[str] = field(default_factory=list)  # the layers that work across the batch

    def passed_on(self, mask: Any) -> Any:
        """By a recurrent layer or a wrapper. One release of Keras drops it there."""
        return None if self.release == (3, 16, 0) else mask


@dataclass
class Call:
    """One call of a layer."""

    run: Run
    name: str  # which no other call has
    weights: list[Any]  # those that are not yet taken
    masks: list[Any]  # of its inputs, each an array or None
    is_masked_by_hand: bool
    time: Time  # of its inputs, and then of its outputs

    @property
    def mask(self) -> Any:
        return self.masks[0]

    @property
    def is_stepping(self) -> bool:
        return self.time is Time.AXIS

    def weight(self, *shape: int) -> Any:
        """The next one, which must have this shape."""
        if (found := self.weights[0].shape if self.weights else None) != shape:
            raise ValueError(
                f"its config and its input call for a weight of shape {shape}, but the file has "
                f"{found or 'no more of its weights'}"
            )
        return self.weights.pop(0)

    def weight_along(self, x: Any, axes: tuple[int, ...]) -> Any:
        """The next one, which has these axes of `x`, and perhaps the others with a size of 1."""
        shape = tuple(size if n in axes else 1 for n, size in enumerate(x.shape))
        is_full = self.weights and self.weights[0].ndim == x.ndim
        return self.weight(*(shape if is_full else (shape[n] for n in sorted(axes)))).reshape(shape)

    def along(self, x: Any, axes: Any) -> tuple[int, ...]:
        """A layer declares the axes whose items it mixes, moves or tells apart. None is all."""
        found = normalize_axis_tuple(range(x.ndim) if axes is None else axes, x.ndim, "axis")
        if 0 in found:
            self.run.mixers.append(self.name)
        if 1 in found and self.is_stepping:
            self.refuse_to_step()
        return found

    def lined_up(self, *operands: Any) -> list[Any]:
        """For broadcasting, which may pair the batch with a constant's rows or with other axes."""
        arrays = [np.asarray(each) if isinstance(each, list) else each for each in operands]
        rank = max(map(np.ndim, arrays))
        for each in arrays:
            if isinstance(each, np.ndarray):
                self.along(each, [0] if each.ndim == rank and each.shape[:1] > (1,) else [])
            elif not np.isscalar(each) and each.ndim < rank:
                self.along(each, 0)
        return arrays

    def refuse_to_step(self) -> None:
        raise ValueError(
            "it looks ahead, or needs the whole sequence, so the model cannot run step by step; "
            "call the model itself"
        )

    def recall(self, part: str, zeros: np.ndarray) -> Any:
        return self.run.state.get(f"{self.name}.{part}", zeros)

    def keep(self, part: str, value: Any) -> None:
        self.run.state[f"{self.name}.{part}"] = value


class Network(NamedTuple):
    """A model without its weights."""

    release: tuple[int, ...]
    nodes: list[Node]
    ends: list[Slot]

    def results(self, run: Run, inputs: list[Masked], weights: Weights) -> list[Masked]:
        found = list(inputs)
        for node, name in zip(self.nodes, numbered(n.name for n in self.nodes), strict=True):
            try:
                found += _called(node, name, run, found, weights)
            except (TypeError, ValueError, LookupError, AttributeError, ArithmeticError) as error:
                raise ValueError(f"layer {node.name!r}: {error}") from error
        return [found[slot.number] for slot in self.ends]


def _called(node: Node, name: str, run: Run, found: list[Masked], weights: Weights) -> list[Masked]:
    def among(value: Any) -> list[Masked]:
        return [found[each.number] for each in flattened(value) if isinstance(each, Slot)]

    row, operands = ROWS[node.kind], among(node.arguments)
    times = {each.time or Time.NONE for each in operands + among(node.options)}
    arguments, options = substituted(
        [node.arguments, node.options], Slot, lambda slot: found[slot.number].value
    )
    by_hand = options.pop("mask", None)
    masks = by_hand or [each.mask for each in operands]
    call = Call(run, name, [weights[key] for key in node.weights], masks, bool(by_hand), max(times))
    ranks = {each.value.ndim for each in operands if each.time is not Time.FOLDED}
    is_shifted = any(x.time is Time.AXIS and x.value.ndim < max(ranks) for x in operands)
    if is_shifted or times >= {Time.AXIS, Time.SO_FAR}:  # broadcasting shifts the time axis
        call.refuse_to_step()
    results = row.function(call, *arguments, **options)
    if call.weights:
        raise ValueError(f"the file has {len(call.weights)} more weights than its config calls for")
    outputs = []
    for y in results if isinstance(results, list) else [results]:
        value, mask, time = (
            y if isinstance(y, Masked) else Masked(y, call.mask if row.keeps_mask else None)
        )
        # Early releases of Keras 3 pass on no mask from a list of inputs, nor one given by hand.
        if (3,) <= run.release < (3, 4) and isinstance(arguments[0], list):
            mask = None
        elif (3,) <= run.release < (3, 11) and mask is call.mask and node.kind != "Mask.given":
            mask = operands[0].mask if by_hand else mask
        if (time := time or call.time) is Time.AXIS and value.shape[1] != 1:
            call.refuse_to_step()  # a constant has a value for each step
        outputs.append(Masked(value, mask, time))
    return outputs
