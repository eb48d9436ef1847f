"""What leaves the loop over time, which products are inline, and what must be copied for that.

Pointwise work is done inside whatever reads it. So to move some to another phase is to put a copy
between it and its readers.
"""

from collections.abc import Sequence

from numbakit.cells.graph import (
    Kind,
    Node,
    beneath,
    copied,
    reshaped,
    rewritten,
    sliced,
    viewed,
    with_rows,
)
from numbakit.cells.loops import inside_loops
from numbakit.cells.maps import IndexMap
from numbakit.cells.program import Across, Form
from numbakit.cells.recurrence import (
    AFTER,
    BEFORE,
    END,
    HELD,
    LINE,
    LOOP,
    SEQUENCES,
    START,
    STATE,
    Write,
    needing_state,
    place_of,
    varying,
)
from numbakit.cells.regrouping import as_sums, lines_of
from numbakit.indexmath import ceil_div

PANEL = 2 * LINE  # a product may write its last columns up to a multiple of this
_MANY_LINES = 12
_FEW_ITEMS = 4  # a function of more fills enough of a vector, and stays in the loop


def with_phases(writes: Sequence[Write], form: Form) -> tuple[list[Write], bool]:
    """A product's settings become its phase and whether it is inline.

    Also gives whether what needs no state may come before the loop.
    """
    own = [write for write in writes if write.phase not in (START, END)]
    roots = [write.node for write in own]
    if not form.is_packed:
        roots = rewritten(roots, lambda node, args: as_sums(*args) if _has_lines(node) else None)
    states = [root for root, write in zip(roots, own, strict=True) if write.is_of_state]
    phases = _Phases(roots, states, form)
    pairs = zip(own, phases.roots(), strict=True)
    others = [write for write in writes if write.phase in (START, END)]
    return others + [write._replace(node=node) for write, node in pairs], phases.hoists


class _Phases:
    def __init__(self, roots: list[Node], states: list[Node], form: Form) -> None:
        self._roots, nodes = roots, with_rows(roots)
        self._stateful, fed_back = needing_state(nodes), set(with_rows(states))
        self._inside = inside_loops(nodes)
        self._varying = set(nodes) if form.is_one_step else varying(nodes)
        products = [node for node in nodes if node.op == "product" and node in self._varying]
        in_loop = [node for node in products if node in self._stateful and node in fed_back]
        is_small = bool(products) and _fit_inline(products, form)
        inline = products if is_small else in_loop
        self._inline = set(inline if _fit_inline(inline, form) else ())
        # These use a matrix again and again, so it need only fit the cache by itself.
        repeated = (node for node in products if _has_lines(node) or node in self._inside)
        self._inline |= {node for node in repeated if node.args[1].size <= form.inline_items}
        self._inline |= {node for node in products if form.inline_items and _copies_much(node)}
        self.hoists = not (is_small or form.is_one_step or form.lanes is not Across.UNITS)
        self._turns_rows = form.lanes is Across.ROWS
        self._early: set[Node] = set()
        late = {node for node in products if self.hoists and node in self._stateful} - fed_back
        if form.lanes is Across.STEPS:
            # Outside the loop, a vector takes many steps. That repays a copy only for dear work.
            stateless, unfed = self._varying - self._stateful, self._stateful - fed_back
            dear = {node for node in nodes if node.primitive.cost > 1 and node.size <= _FEW_ITEMS}
            self._early = stateless.intersection(with_rows(dear & stateless))
            late = dear & unfed
            self.hoists = bool(self._early)
        for node in nodes:
            if not late.isdisjoint(node.args):
                late.add(node)
        self._late = late

    def roots(self) -> list[Node]:
        pairs = zip(self._roots, rewritten(self._roots, self._rule), strict=True)
        return [new if old in self._varying else self._once(new) for old, new in pairs]

    def _rule(self, node: Node, args: list[Node]) -> Node:
        args = [self._argument(node, *pair) for pair in zip(node.args, args, strict=True)]
        if node.op != "product":
            return node.on(args)
        (operand, matrix), phase = args, self._phase_of(node)
        is_inline, (base, at) = node in self._inline, beneath(operand)
        depth = matrix.shape[0]
        if not (_has_lines(node) or node in self._inside):
            operand = operand if self._lies_ready(operand, phase) else copied(operand)
        elif not (at.cut(depth) if is_inline else _lies_evenly(at, depth)) or not _can_be_read(
            base
        ):
            operand = copied(operand)
        elif base.op == "given" and not (is_inline or self._lies_ready(base, phase)):
            operand = reshaped(viewed(copied(base), at), operand.shape)
        width = matrix.shape[1]
        width = ceil_div(width, PANEL) * PANEL if _has_lines(node) and not is_inline else width
        shape = *node.shape[:-1], width
        return sliced(
            Node("product", [operand, matrix], shape, phase, is_inline), 0, matrix.shape[1]
        )

    def _lies_ready(self, operand: Node, phase: int) -> bool:
        """Whether a product can read it where it is given. Only one step's rows lie evenly."""
        base, at = beneath(operand)
        if (place := place_of(base)) is None or phase not in (START, LOOP) or not at.is_contiguous:
            return False
        return place in (STATE, HELD) or (place >= SEQUENCES and not (self.hoists or self._inside))

    def _phase_of(self, product: Node) -> int:
        if product not in self._varying:
            return START
        if product in self._late:
            return AFTER
        return BEFORE if self.hoists and product not in self._stateful else LOOP

    def _argument(self, node: Node, old: Node, new: Node) -> Node:
        if not old.has_rows or node not in self._varying:
            return new
        if old not in self._varying:
            return self._once(new)
        if node in self._late and old in self._stateful and old not in self._late:
            return _copy_for(AFTER, new)  # the state has moved on by then
        if old in self._early and node not in self._early:
            return self._once(new)
        return new

    def _once(self, node: Node) -> Node:
        """Stored by itself, and so as early as it can be, if it takes any work.

        With a row in each lane, so does reading the caller's state: it must be turned.
        """
        source = node
        while source.op == "view":
            source = source.args[0]
        is_work = source.kind is Kind.POINTWISE or (self._turns_rows and place_of(source) == HELD)
        return _copy_for(START, node) if is_work else node


def _has_lines(node: Node) -> bool:
    return node.op == "product" and lines_of(node) > 1


def _lies_evenly(operand: IndexMap, depth: int) -> bool:
    """As a packed product needs it."""
    axes = operand.cut(depth)
    return bool(axes) and len(axes[0].shape) < 2 and axes[1].is_contiguous


def _copies_much(product: Node) -> bool:
    """Whether a packed product of windows would spend most of its time on copies or padding."""
    (base, at), (depth, width) = beneath(product.args[0]), product.args[1].shape
    is_window = at.size > base.size and lines_of(product) >= _MANY_LINES and at.cut(depth)
    return bool(is_window) and width <= (LINE if _lies_evenly(at, depth) else 4 * LINE)


def _fit_inline(products: list[Node], form: Form) -> bool:
    items = sum(matrix.size for matrix in {node.args[1] for node in products})
    return items <= form.inline_items and not any(map(_has_lines, products))


def _copy_for(phase: int, node: Node) -> Node:
    """One that nothing reads before that phase. Of a broadcast, only what it repeats is copied."""
    if node.op == "view" and node.size > node.args[0].size:
        return node.on([_copy_for(phase, node.args[0])])
    return Node("copy", [node], node.shape, phase)


def _can_be_read(base: Node) -> bool:
    """By a product, where it lies. A loop's own state has a known layout, and its inputs do not."""
    if base.op == "turn":
        return beneath(base.args[0])[0].op == "history"
    return base.op not in ("window", "lift", "number")
