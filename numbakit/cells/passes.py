"""A step's passes over time: for inference, and forwards and backwards for training.

The forward pass of training writes a *tape*, with what the backward pass cannot cheaply compute
again. That pass writes *terms*, whose sums over all rows and steps are the weights' gradients.
"""

from collections.abc import Sequence
from typing import NamedTuple

from numbakit.cells.gradients import gradients
from numbakit.cells.graph import Kind, Node, ordered, replaced, with_rows
from numbakit.cells.recurrence import (
    SEQUENCES,
    Recurrence,
    Step,
    Write,
    given,
    next_of,
    sequences,
    side_by_side,
    width_of,
)
from numbakit.cells.regrouping import regrouped
from numbakit.core.lazy import kept_on_first

_DY, _D_STATE = -1, -2  # places that no forward node reads


class Total(NamedTuple):
    """A sum over all rows and steps, and where its arguments lie."""

    node: Node
    term: Node
    operand: Node | None  # on the tape


class Training(NamedTuple):
    forward: Recurrence  # its last sequence is the tape
    backward: Recurrence  # over the same steps, last first: from dy to dx, then the tape and terms
    backward_without_dx: Recurrence
    tape_width: int
    terms_width: int
    totals: list[Total]
    weight_gradients: tuple[Node, ...]  # from the weights and the totals


@kept_on_first
def inference_of(step: Step) -> Recurrence:
    state, count = step.state + step.fault_state, len(step.outputs)
    nodes = regrouped(step.outputs, step.next_state + step.next_fault_state)
    targets = sequences(len(step.inputs), [node.shape for node in nodes[:count]])
    return Recurrence(_writes([*targets, *map(next_of, state)], nodes))


def _writes(targets: Sequence[Node], nodes: Sequence[Node]) -> list[Write]:
    return [Write(*pair) for pair in zip(targets, nodes, strict=True)]


@kept_on_first
def training_of(step: Step) -> Training:
    forward, inputs, outputs = inference_of(step).writes, len(step.inputs), len(step.outputs)
    results = [write.node for write in forward[: outputs + len(step.state)]]
    seeds = [given(_DY, n, node.shape) for n, node in enumerate(step.outputs)]
    seeds += [given(_D_STATE, n, node.shape) for n, node in enumerate(step.state)]
    wanted = [*step.inputs, *step.state, *step.weights]
    found = gradients(zip(results, seeds, strict=True), wanted, step.keeps_zeros)
    of_rows, of_weights = found[: inputs + len(step.state)], found[inputs + len(step.state) :]

    totals = [node for node in ordered(of_weights, _is_total) if _is_total(node)]
    terms = list(dict.fromkeys(node.args[0] for node in totals))
    saved = _to_save(results, of_rows + terms, [arg for node in totals for arg in node.args[1:]])
    tape = SEQUENCES + inputs + outputs
    on_tape = dict(zip(saved, side_by_side(tape, [node.shape for node in saved]), strict=True))
    in_terms = dict(zip(terms, side_by_side(tape + 1, [node.shape for node in terms]), strict=True))

    sources = sequences(0, [node.shape for node in step.outputs]) + list(step.state)
    targets = sequences(outputs, [node.shape for node in step.inputs])
    targets += [*map(next_of, step.state), *in_terms.values()]
    renamed = dict(zip(seeds, sources, strict=True)) | on_tape
    backward = _writes(targets, replaced(of_rows + terms, renamed))
    return Training(
        forward=Recurrence([*forward, *_writes(list(on_tape.values()), saved)]),
        backward=Recurrence(backward),
        backward_without_dx=Recurrence(backward[inputs:]),
        tape_width=width_of(saved),
        terms_width=width_of(terms),
        totals=[Total(node, in_terms[node.args[0]], _operand(node, on_tape)) for node in totals],
        weight_gradients=tuple(of_weights),
    )


def _is_total(node: Node) -> bool:
    return node.kind is Kind.TOTAL


def _operand(total: Node, on_tape: dict[Node, Node]) -> Node | None:
    return on_tape[total.args[1]] if total.args[1:] else None


def _to_save(results: list[Node], backward: list[Node], kept: list[Node]) -> list[Node]:
    """`kept`, and the least that gives the forward values which `backward` needs.

    The tape is too long for the caches, so even a `tanh` is cheaper to compute again.
    """
    forward = dict.fromkeys(with_rows(results))
    needed = set(ordered(backward, lambda node: node in forward or not node.has_rows))
    saved = dict.fromkeys(kept)
    room: dict[Node, int] = {}  # that the tape still needs for a node, in items
    for node in forward:
        is_cheap = node.kind in (Kind.POINTWISE, Kind.MOVE) or node.op == "number"
        from_args = sum(room.get(arg, 0) for arg in node.args) if is_cheap else node.size
        room[node] = 0 if node in saved else min(node.size, from_args)
        waiting = [node] if node in needed else []
        while waiting:
            if room.get(each := waiting.pop()):
                if room[each] < each.size:
                    waiting += each.args
                else:
                    saved[each] = None
                room[each] = 0
    return _without_the_derivable(saved, forward, set(kept))


def _without_the_derivable(
    saved: dict[Node, None], forward: dict[Node, None], kept: set[Node]
) -> list[Node]:
    """A later choice may have saved all that an earlier one is made of."""
    known: set[Node] = set()
    for node in forward:
        is_cheap = node.kind in (Kind.POINTWISE, Kind.MOVE) or node.op == "number"
        if is_cheap and all(arg in known or not arg.has_rows for arg in node.args):
            known.add(node)
            if node not in kept:
                saved.pop(node, None)
        elif node in saved:
            known.add(node)
    return list(saved)
