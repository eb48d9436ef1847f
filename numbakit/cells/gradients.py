"""The gradient of a graph, which is another graph, and what the forward pass must keep for it."""

import functools
import itertools
import operator
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from numbakit.cells.graph import Node, apply, joined, number, ordered, replaced, sliced
from numbakit.cells.primitives import PRIMITIVES, where
from numbakit.cells.recurrence import (
    NEXT_STATE,
    STATE,
    TAPE,
    TERMS,
    Recurrence,
    Step,
    X,
    Y,
    offsets_of,
    reads,
    writes,
)

_DY, _D_STATE = -1, -2  # places that no forward node reads
_PASSING_ON = {"add", "subtract", "where", "maximum", "minimum", "clip", "absolute"}  # no factor


def gradients(
    seeds: Iterable[tuple[Node, Node]], wanted: Sequence[Node], keeps_zeros: bool = False
) -> list[Node]:
    """Those of the `wanted` nodes, from pairs of a result and its gradient."""
    # By node, then by the axis along which they cover only a part: a start and a gradient.
    parts: dict[Node, dict[int | None, list[tuple[int, Node]]]] = defaultdict(dict)
    for node, seed in seeds:
        parts[node].setdefault(None, []).append((0, seed))
    found = {}
    for node in reversed(ordered(list(parts))):
        if node not in parts or 0 in node.shape:
            continue
        found[node] = _sum(_assembled(node, axis, each) for axis, each in parts[node].items())
        if node.args:
            own = PRIMITIVES[node.op].gradient(found[node], node, *node.args, *node.settings)
            if keeps_zeros and node.is_pointwise and node.op not in _PASSING_ON:
                own = [each and where(found[node], each, 0) for each in own]
            start, _, axis = node.settings if node.op == "slice" else (0, 0, None)
            for arg, gradient in zip(node.args, own, strict=True):
                if gradient is not None:
                    parts[arg].setdefault(axis, []).append((start, gradient))
    return [found.get(node, number(0, node.shape)) for node in wanted]


def _sum(nodes: Iterable[Node]) -> Node:
    return functools.reduce(operator.add, nodes)


def _assembled(node: Node, axis: int | None, parts: list[tuple[int, Node]]) -> Node:
    if axis is None:
        return _sum(gradient for _, gradient in parts)
    spans = [(start, start + part.shape[axis], part) for start, part in parts]
    cuts, pieces = sorted({0, node.shape[axis], *(end for s in spans for end in s[:2])}), []
    for low, high in itertools.pairwise(cuts):
        covering = [
            sliced(part, low - start, high - start, axis)
            for start, stop, part in spans
            if start <= low < stop
        ]
        pieces.append(_sum(covering or [number(0, sliced(node, low, high, axis).shape)]))
    return joined(pieces, axis)


class Sums(NamedTuple):
    """Sums over all rows, with some columns of the terms: their own, and their outer products."""

    columns: slice
    operands: list[slice]  # columns of the tape
    results: list[Node]  # the total, then one for each operand


class Training(NamedTuple):
    forward: Recurrence
    backward: Recurrence  # over the same steps, last first
    backward_without_dx: Recurrence
    tape_width: int
    terms_width: int
    sums: list[Sums]
    weight_gradients: tuple[Node, ...]  # from the weights and the results of the sums


def training_of(step: Step) -> Training:
    return _training_of(step.without_constants)


@functools.lru_cache(maxsize=256)
def _training_of(step: Step) -> Training:
    results, state_sizes = [step.y, *step.next_state], [part.width for part in step.state]
    seeds = reads(_DY, [step.y.width]) + reads(_D_STATE, state_sizes)
    wanted = [step.x, *step.state, *step.weights]
    found = gradients(zip(results, seeds, strict=True), wanted, step.keeps_zeros)
    of_rows, of_weights = found[: len(results)], found[len(results) :]

    operands: dict[Node, list[Node]] = {}  # by the term that they multiply
    for node in ordered(of_weights, _sums_rows):
        if _sums_rows(node):
            operands.setdefault(node.args[0], []).extend(node.args[1:])
    kept = list(itertools.chain(*operands.values()))
    saved = _to_save(results, [*of_rows, *operands], kept)
    saved_widths = [node.width for node in saved]

    sources = reads(X, [step.y.width]) + reads(STATE, state_sizes) + reads(TAPE, saved_widths)
    renamed = dict(zip(seeds + saved, sources, strict=True))
    dx, *others = replaced([*of_rows, *operands], renamed)
    d_state, terms = others[: len(state_sizes)], others[len(state_sizes) :]
    in_tape, in_terms = _columns(saved), _columns(list(operands))
    sums = [
        Sums(
            in_terms[term],
            [in_tape[each] for each in own],
            [apply("total", [term]), *(apply("outer", [term, each]) for each in own)],
        )
        for term, own in operands.items()
    ]
    return Training(
        forward=step.recurrence + writes(TAPE, saved),
        backward=writes(NEXT_STATE, d_state) + writes(Y, [dx]) + writes(TERMS, terms),
        backward_without_dx=writes(NEXT_STATE, d_state) + writes(TERMS, terms),
        tape_width=offsets_of(saved_widths)[-1],
        terms_width=offsets_of(term.width for term in terms)[-1],
        sums=sums,
        weight_gradients=tuple(of_weights),
    )


def _sums_rows(node: Node) -> bool:
    return node.op in ("total", "outer")


def _columns(nodes: list[Node]) -> dict[Node, slice]:
    return {node: slice(at, at + node.width) for _, at, node in writes(TAPE, nodes)}


def _to_save(results: list[Node], backward: list[Node], kept: list[Node]) -> list[Node]:
    """`kept`, and the forward values that `backward` needs and cannot get from those pointwise.

    The tape is too long for the caches, so even a `tanh` is cheaper to compute again.
    """
    forward = dict.fromkeys(ordered(results))
    needed = {
        node.args[0] if node.op == "broadcast" else node
        for node in ordered(backward, forward.__contains__)
    }
    saved = dict.fromkeys(kept)
    known = set(saved)
    for node in forward:
        is_cheap = node.op not in ("given", "product", "sum", "max")
        if not node.has_rows or (is_cheap and known.issuperset(node.args)):
            known.add(node)
        elif node in needed:
            known.add(node)
            saved[node] = None
    return list(saved)
