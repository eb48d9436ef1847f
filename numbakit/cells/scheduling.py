"""Making a `Program`: when each value is computed, and where it waits for those who need it.

Products, reductions and results come as early as their phase allows. Anything pointwise is computed
in the first sweep that needs it, and stored only if a later one does too.
"""

import functools
from collections import defaultdict
from typing import NamedTuple

from numbakit.cells.graph import Node, ordered, replaced
from numbakit.cells.program import (
    AFTER,
    BEFORE,
    LOOP,
    Form,
    Kernel,
    Matrix,
    Product,
    Program,
    Slot,
    Stage,
    Store,
    Sweep,
)
from numbakit.cells.recurrence import (
    CHUNK,
    LINE,
    NEXT_STATE,
    STEP,
    VECTORS,
    Recurrence,
    Write,
    is_state,
    needing_state,
)
from numbakit.cells.strands import FOLDS, in_strands, is_spread, source_of, with_rows, with_starts
from numbakit.indexmath import ceil_div

_PANEL = 2 * LINE  # a product may write its last columns up to a multiple of this
_CHEAP = {"add", "subtract", "multiply", "less", "less_equal", "equal", "where", "absolute"}
_FUNCTION_COST = 20


class _Time(NamedTuple):
    phase: int
    stage: int = 0
    sweep: int = 0


_LOOP_START = _Time(LOOP)


@functools.lru_cache(maxsize=256)
def program_of(recurrence: Recurrence, form: Form) -> Program:
    timetable = _Timetable(in_strands(recurrence), form)
    return _Layout(timetable, form).program()


def _is_state(tap: Node) -> bool:
    return is_state(source_of(tap)[0])


def _parts(operand: Node) -> list[tuple[int, Node]]:
    return list(with_starts(operand.args if operand.op == "concatenate" else [operand]))


class _Timetable:
    """When each node is ready, and what must be stored at each time."""

    def __init__(self, writes: Recurrence, form: Form) -> None:
        self.writes = writes
        self.nodes = with_rows([write.node for write in writes])
        self.products = [node for node in self.nodes if node.op == "product"]
        self._phases = self._phases_of_products()
        in_loop = [node for node in self.products if self._phases[node] == LOOP]
        is_small = 0 < _items(self.products) <= form.inline_items
        self.hoists = not (is_small or form.is_one_step)
        self.inline = set(self.products if is_small else in_loop)
        if _items(list(self.inline)) > form.inline_items:
            self.inline = set()
        self.ready: dict[Node, _Time] = {}
        for node in self.nodes:
            self.ready[node] = self._when_ready(node)

    def _phases_of_products(self) -> dict[Node, int]:
        stateful = needing_state(self.nodes)
        fed_back = set(with_rows([each.node for each in self.writes if each.place == NEXT_STATE]))
        return {
            node: BEFORE if node not in stateful else LOOP if node in fed_back else AFTER
            for node in self.products
        }

    def _when_ready(self, node: Node) -> _Time:
        start = _Time(BEFORE) if self.hoists and not _is_state(node) else _LOOP_START
        time = max((self.ready[arg] for arg in node.args if arg.has_rows), default=start)
        next_sweep = time._replace(sweep=time.sweep + 1)
        if node.op in FOLDS or (is_spread(node) and node.args[0].is_pointwise):
            return next_sweep
        if node.op != "product":
            return time
        phase = self._phases[node] if self.hoists else LOOP
        if phase > time.phase or self.lies_ready(node):
            return _Time(phase)
        return next_sweep if node in self.inline else _Time(phase, time.stage + 1)

    def lies_ready(self, product: Node) -> bool:
        """Whether it can read its operand where that is given. Only one step's rows lie evenly."""
        operand = product.args[0]
        if not self.hoists:
            return source_of(operand)[0].op == "given"
        return _is_state(operand) and self._phases[product] == LOOP

    def has_products(self, phase: int) -> bool:
        """Large ones. A loop without any takes many steps at once, and so needs whole rows."""
        return any(self.ready[n].phase == phase and n not in self.inline for n in self.products)

    def time_of(self, write: Write) -> _Time:
        time = self.ready[write.node]
        return max(time, _LOOP_START) if write.place == NEXT_STATE else time


def _items(products: list[Node]) -> int:
    return sum(Matrix(node).size for node in {product.args[1] for product in products})


class _Goal(NamedTuple):
    """A node to store: at a slot, or else at this offset in the working memory of `owner`."""

    node: Node
    offset: int = 0
    owner: Node | None = None
    slot: Slot | None = None


class _Layout:
    """Shares the nodes out among the sweeps, then gives a slot to all that passes between them."""

    def __init__(self, timetable: _Timetable, form: Form) -> None:
        self._timetable, self._form, self._ready = timetable, form, timetable.ready
        self._goals: dict[tuple[_Time, int], dict[_Goal, None]] = defaultdict(dict)
        self._leaves: dict[tuple[_Time, int], list[Node]] = {}
        self._computed: dict[Node, _Time] = {}
        self._phases: dict[Node, set[int]] = defaultdict(set)  # in which a stored node is touched
        self._taps: dict[Node, set[tuple[int, int]]] = defaultdict(set)  # starts and widths
        self._homes: dict[Node, Slot] = {}
        self._widths = {STEP: 0, CHUNK: 0, VECTORS: 0}
        self._matrices: dict[Matrix, int] = {}
        self._set_goals()
        for key in sorted(self._goals):
            self._share_out(*key)

    def _aim(self, time: _Time, goal: _Goal) -> None:
        self._goals[time, goal.node.width][goal] = None
        if goal.owner:
            self._phases[goal.owner].add(time.phase)

    def _set_goals(self) -> None:
        timetable, ready = self._timetable, self._ready
        for write in timetable.writes:
            self._aim(timetable.time_of(write), _Goal(write.node, slot=Slot(*write[:2])))
        for node in timetable.nodes:
            if node.op in FOLDS:
                self._aim(ready[node.args[0]], _Goal(node.args[0], owner=node))
            elif is_spread(node) and node.args[0].is_pointwise:
                self._aim(ready[node.args[0]], _Goal(node.args[0], owner=node.args[0]))
            elif node.op == "product":
                self._phases[node].add(ready[node].phase)
                if not timetable.lies_ready(node):
                    self._phases[_copy_of(node.args[0])].add(ready[node].phase)
                    for start, part in _parts(node.args[0]):
                        self._aim(ready[part], _Goal(part, start, _copy_of(node.args[0])))

    def _share_out(self, time: _Time, width: int) -> None:
        def is_leaf(node: Node) -> bool:
            return not node.is_pointwise or self._computed.get(node, time) < time

        nodes = ordered((goal.node for goal in self._goals[time, width]), is_leaf)
        leaves = self._leaves[time, width] = [node for node in nodes if is_leaf(node)]
        self._computed |= {node: time for node in nodes if not is_leaf(node)}
        for leaf in leaves:
            self._note_read(leaf.args[0] if is_spread(leaf) else leaf, time)

    def _note_read(self, node: Node, time: _Time) -> None:
        source, start = source_of(node)
        if node.is_pointwise:
            self._aim(self._computed[node], _Goal(node, owner=node))
        elif time.phase == AFTER and _is_state(node):  # the state moves on before it is read
            source = _copy_of(node)
            self._aim(_LOOP_START, _Goal(node, owner=source))
            self._leaves.setdefault((_LOOP_START, node.width), []).append(node)
        self._phases[source].add(time.phase)
        self._taps[source].add((start, node.width))

    def _gates(self, product: Node) -> int:
        """How many equal parts its taps are, or 1."""
        units = next(iter(self._taps[product]))[1]
        is_even = all(width == units and start % units == 0 for start, width in self._taps[product])
        is_even = is_even and product.width % units == 0
        return product.width // units if is_even and self._form.interleaves else 1

    def _home(self, node: Node) -> Slot:
        if node.op == "given":
            return Slot(*node.settings)
        if node not in self._homes:
            place = STEP if self._phases[node] == {LOOP} else CHUNK
            place = VECTORS if node.op == "broadcast" else place
            gates, room = (self._gates(node), _PANEL) if node.op == "product" else (1, LINE)
            self._homes[node] = Slot(place, self._widths[place], gates)
            self._widths[place] += ceil_div(node.width, room) * room
        return self._homes[node]

    def _slot(self, node: Node, phase: int) -> Slot:
        source, start = source_of(_copy_of(node) if phase == AFTER and _is_state(node) else node)
        home = self._home(source)
        if home.gates > 1:
            return home._replace(gate=start // node.width)
        return home._replace(offset=home.offset + start)

    def _sweep(self, time: _Time, width: int) -> Sweep:
        loads = {}
        for leaf in self._leaves[time, width]:
            if leaf.op != "number":
                op, node = ("splat", leaf.args[0]) if is_spread(leaf) else ("load", leaf)
                loads[leaf] = Node(op, (), leaf.shape, self._slot(node, time.phase))
        goals, stores = list(self._goals[time, width]), []
        for goal, node in zip(goals, replaced([goal.node for goal in goals], loads), strict=True):
            slot = goal.slot or self._home(goal.owner or goal.node)
            fold = FOLDS.get(goal.owner.op, "") if goal.owner else ""
            stores.append(Store(node, slot._replace(offset=slot.offset + goal.offset), fold))
        return Sweep(width, tuple(stores))

    def _product(self, node: Node) -> Product:
        (operand, weights), result = node.args, self._home(node)
        operand = operand if self._timetable.lies_ready(node) else _copy_of(operand)
        matrix = Matrix(weights, result.gates, node in self._timetable.inline)
        number = self._matrices.setdefault(matrix, len(self._matrices))
        units = node.width // result.gates
        return Product(self._slot(operand, LOOP), result, number, operand.width, units)

    def _stages(self, phase: int, number: int) -> list[Stage]:
        """One, unless its kernel needs whole rows of the products, and must wait for all shares."""
        own = [n for n in self._timetable.products if self._ready[n][:2] == (phase, number)]
        large = [node for node in own if node not in self._timetable.inline]
        keys = [key for key in sorted(self._goals) if key[0][:2] == (phase, number)]
        timed: list[tuple[_Time, Product | Sweep]] = []
        timed += [(self._ready[node], self._product(node)) for node in own if node not in large]
        timed += [(time, self._sweep(time, width)) for time, width in keys]
        work = tuple(each for _, each in sorted(timed, key=lambda pair: pair[0]))
        products = tuple(map(self._product, large))
        by_units = (
            self._timetable.has_products(phase)
            and all(
                isinstance(each, Sweep)
                and not (time.sweep or any(store.fold for store in each.stores))
                for time, each in timed
            )
            and all(self._is_aligned(key, large) for key in keys)
        )
        kernel = Kernel(work, by_units) if work else None
        stages = (
            [Stage(products, kernel)] if by_units else [Stage(products, None), Stage((), kernel)]
        )
        return [stage for stage in stages if any(stage)]

    def _is_aligned(self, key: tuple[_Time, int], products: list[Node]) -> bool:
        """Whether a sweep reads, of these products, only the units that it computes."""
        for leaf in self._leaves[key]:
            source = source_of(leaf.args[0] if is_spread(leaf) else leaf)[0]
            if source in products and (
                is_spread(leaf) or leaf.width * self._home(source).gates != source.width
            ):
                return False
        return True

    def program(self) -> Program:
        times = [*self._ready.values(), *(time for time, _ in self._goals)]
        phases: list[list[Stage]] = [[], [], []]
        for phase, number in sorted({time[:2] for time in times}):
            phases[phase] += self._stages(phase, number)
        homes = self._homes.items()
        vectors = [(slot.offset, node.args[0]) for node, slot in homes if slot.place == VECTORS]
        costs = (n.width * (1 if n.op in _CHEAP else _FUNCTION_COST) for n in self._computed)
        stages = tuple(map(tuple, phases))
        return Program(stages, tuple(self._matrices), tuple(vectors), self._widths, sum(costs))


def _copy_of(node: Node) -> Node:
    """Names working memory that holds the node's columns in their order."""
    return Node("copy", [node], node.shape)
