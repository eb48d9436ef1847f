"""A step's passes over time: for inference, and forwards and backwards for training.

The forward pass of training writes a *tape*, with what the backward pass cannot cheaply compute
again. The weights' gradients are *totals* over all rows and steps. For some the backward pass adds
up each row's part as it goes. For the rest it writes *terms*, which are summed afterwards.
"""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

from numbakit.cells.gradients import gradients
from numbakit.cells.graph import Kind, Node, ordered, replaced, with_rows
from numbakit.cells.recurrence import (
    HELD,
    LINE,
    LOOP,
    SEQUENCES,
    STATE,
    Recurrence,
    Step,
    Write,
    columns_of,
    given,
    next_of,
    offsets_of,
    place_of,
    sequences,
)
from numbakit.cells.regrouping import regrouped
from numbakit.cells.tape import to_save
from numbakit.core.lazy import kept_on_first
from numbakit.indexmath import ceil_div

SHORT_ROW = 4 * LINE
_SEEDS = -1  # a place that no forward node reads


class Total(NamedTuple):
    """A sum over all rows and steps, and where its arguments lie."""

    node: Node
    term: Node
    operand: Node | None  # on the tape


class Training(NamedTuple):
    """The backward pass has a longer state: the state's gradient, the `sums`, what is `held`."""

    forward: Recurrence  # its last sequence is the tape
    backward: Recurrence  # over the same steps, last first: from dy to dx, then the tape and terms
    backward_without_dx: Recurrence
    tape_width: int
    terms_width: int
    totals: list[Total]  # of terms
    sums: dict[Node, slice]  # by their total
    held: list[tuple[slice, slice]]  # in the forward state, and in this one
    state_width: int
    weight_gradients: tuple[Node, ...]  # from the weights and the totals


@kept_on_first
def inference_of(step: Step) -> Recurrence:
    """Its writes are the outputs, and then the states that change."""
    pairs = zip(step.state + step.fault_state, step.next_state + step.next_fault_state, strict=True)
    changing = {next_of(state): after for state, after in pairs if place_of(state) == STATE}
    targets = sequences(len(step.inputs), [node.shape for node in step.outputs])
    nodes = regrouped(step.outputs, list(changing.values()))
    return Recurrence(list(map(Write, [*targets, *changing], nodes)))


@kept_on_first
def training_of(step: Step) -> Training:
    forward, inputs, outputs = inference_of(step).writes, len(step.inputs), len(step.outputs)
    changing, held = ([s for s in step.state if place_of(s) == place] for place in (STATE, HELD))
    results = [write.node for write in forward[: outputs + len(changing)]]
    seeds = [given(_SEEDS, n, node.shape) for n, node in enumerate(results)]
    wanted = [*step.inputs, *changing, *held, *step.weights]
    found = gradients(zip(results, seeds, strict=True), wanted, step.keeps_zeros)
    of_rows, of_weights = found[: inputs + len(step.state)], found[inputs + len(step.state) :]

    totals = [node for node in ordered(of_weights, _is_total) if _is_total(node)]
    summed = _to_sum_as_it_goes(totals, results, of_rows[inputs:])
    totals = [node for node in totals if node not in summed]
    terms = list(dict.fromkeys(node.args[0] for node in totals))
    backward = [*of_rows, *(node.args[0] for node in summed), *terms]
    saved = to_save(results, backward, [arg for node in totals for arg in node.args[1:]])

    tape = SEQUENCES + inputs + outputs
    on_tape, in_terms = _laid_out(tape, saved), _laid_out(tape + 1, terms)
    in_state = _laid_out(HELD, [*summed, *held], ceil_div(step.state_width, LINE) * LINE)
    sources = sequences(0, [node.shape for node in step.outputs]) + changing
    renamed = dict(zip(seeds, sources, strict=True)) | {s: in_state[s] for s in held} | on_tape
    targets = sequences(outputs, [node.shape for node in step.inputs]) + list(
        map(next_of, changing)
    )
    targets += [*held, *map(in_state.__getitem__, summed), *in_terms.values()]
    writes = [
        Write(target, node, LOOP, adds=True) if place_of(target) == HELD else Write(target, node)
        for target, node in zip(targets, replaced(backward, renamed), strict=True)
    ]
    return Training(
        forward=Recurrence([*forward, *map(Write, on_tape.values(), saved)]),
        backward=Recurrence(writes),
        backward_without_dx=Recurrence(writes[inputs:]),
        tape_width=_end_of(on_tape),
        terms_width=_end_of(in_terms),
        totals=[Total(node, in_terms[node.args[0]], _operand(node, on_tape)) for node in totals],
        sums={node: columns_of(in_state[node]) for node in summed},
        held=[(columns_of(state), columns_of(in_state[state])) for state in held],
        state_width=max(step.state_width, _end_of(in_state)),
        weight_gradients=tuple(of_weights),
    )


def _laid_out(place: int, nodes: Sequence[Node], first: int = 0) -> dict[Node, Node]:
    """A short row has no gaps."""
    sizes = [node.size for node in nodes]
    offsets = accumulate(sizes, initial=0) if sum(sizes) < SHORT_ROW else offsets_of(sizes)
    return {n: given(place, first + at, n.shape) for n, at in zip(nodes, offsets, strict=False)}


def _end_of(places: dict[Node, Node]) -> int:
    return max((columns_of(node).stop for node in places.values()), default=0)


def _to_sum_as_it_goes(
    totals: list[Node], results: list[Node], d_state: list[Node]
) -> dict[Node, None]:
    """Unless the term is written anyway, or would draw a product into the loop over time."""
    written = {node.args[0] for node in totals if node.op != "total"}
    in_loop, outside = set(with_rows([*results, *d_state])), set[Node]()
    for node in with_rows(node.args[0] for node in totals):
        if node not in in_loop and (node.op == "product" or not outside.isdisjoint(node.args)):
            outside.add(node)
    return dict.fromkeys(n for n in totals if not (n.args[0] in written or n.args[0] in outside))


def _is_total(node: Node) -> bool:
    return node.kind is Kind.TOTAL


def _operand(total: Node, on_tape: dict[Node, Node]) -> Node | None:
    return on_tape[total.args[1]] if total.args[1:] else None
