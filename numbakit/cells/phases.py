"""Which products leave the loop over time, which are inline, and what must be copied for them."""

from collections.abc import Sequence

from numbakit.cells.graph import Node, copied, rewritten, sliced, with_rows
from numbakit.cells.program import AFTER, BEFORE, LOOP, Form
from numbakit.cells.recurrence import LINE, NEXT_STATE, STATE, Write, needing_state, place_of
from numbakit.cells.regrouping import as_sums, lines_of
from numbakit.indexmath import ceil_div

PANEL = 2 * LINE  # a product may write its last columns up to a multiple of this


def with_phases(writes: Sequence[Write], form: Form) -> tuple[list[Write], bool]:
    """A product's settings become its phase and whether it is inline.

    Also gives whether anything may leave the loop.
    """
    roots = [write.node for write in writes]
    if not form.takes_lines:
        roots = rewritten(roots, lambda node, args: (_has_lines(node) and as_sums(*args)) or None)
    nodes = with_rows(roots)
    states = [
        root for root, w in zip(roots, writes, strict=True) if place_of(w.target) == NEXT_STATE
    ]
    stateful, fed_back = needing_state(nodes), set(with_rows(states))
    products = [node for node in nodes if node.op == "product"]
    is_small = bool(products) and _fit_inline(products, form)
    hoists = not (is_small or form.is_one_step)
    phases = {
        node: BEFORE if node not in stateful else LOOP if node in fed_back else AFTER
        for node in products
    }
    inline = products if is_small else [node for node in products if phases[node] == LOOP]
    are_inline = set(inline if _fit_inline(inline, form) else ())
    late: set[Node] = set()
    for node in nodes if hoists else ():
        if phases.get(node) == AFTER or not late.isdisjoint(node.args):
            late.add(node)

    def rule(node: Node, args: list[Node]) -> Node:
        if node in late:  # the state has moved on by then
            pairs = zip(node.args, args, strict=True)
            args = [
                _kept(new) if old in stateful and old not in late else new for old, new in pairs
            ]
        if node.op != "product":
            return node.on(args)
        (operand, matrix), phase = args, phases[node] if hoists else LOOP
        if not _lies_ready(operand, hoists):
            operand = copied(operand)
        width = ceil_div(matrix.shape[1], PANEL) * PANEL if _has_lines(node) else matrix.shape[1]
        own = Node(
            "product", [operand, matrix], (*node.shape[:-1], width), phase, node in are_inline
        )
        return sliced(own, 0, matrix.shape[1])

    pairs = zip(writes, rewritten(roots, rule), strict=True)
    return [Write(write.target, node) for write, node in pairs], hoists


def _has_lines(node: Node) -> bool:
    return node.op == "product" and lines_of(node) > 1


def _fit_inline(products: list[Node], form: Form) -> bool:
    items = sum(matrix.size for matrix in {node.args[1] for node in products})
    return items <= form.inline_items and not any(map(_has_lines, products))


def _kept(node: Node) -> Node:
    """A copy, of what a broadcast repeats."""
    if node.op == "view" and node.size > node.args[0].size:
        return node.on([_kept(node.args[0])])
    return copied(node)


def _lies_ready(operand: Node, hoists: bool) -> bool:
    """Whether a product can read it where it is given. Only one step's rows lie evenly."""
    while operand.op == "view" and operand.settings[0].is_contiguous:
        operand = operand.args[0]
    return place_of(operand) == STATE if hoists else operand.op == "given"
