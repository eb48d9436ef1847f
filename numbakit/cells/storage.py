"""Storage: a place and an offset for each value. Memory is reused once its value is dead."""

import heapq
from collections import defaultdict
from collections.abc import Iterator

from numbakit.cells.graph import Node
from numbakit.cells.phases import PANEL
from numbakit.cells.program import (
    LOOP,
    Access,
    Kernel,
    Matrix,
    Nest,
    Phases,
    Product,
    Program,
    Stage,
)
from numbakit.cells.recurrence import CHUNK, LINE, STEP, VECTORS, alignment
from numbakit.indexmath import ceil_div


def with_storage(phases: Phases) -> Program:
    homes, widths = _homes(phases)
    matrices: dict[Matrix, int] = {}

    def placed(access: Access) -> Access:
        place, offset = homes.get(access.home) or access.home.settings
        return access._replace(home=place, at=access.at.moved(offset))

    def product(each: Product) -> Product:
        number = matrices.setdefault(each.matrix, len(matrices))
        return Product(placed(each.operand), placed(each.result), number)

    def kernel(own: Kernel) -> Kernel:
        work = (
            each.changed(placed) if isinstance(each, Nest) else product(each) for each in own.work
        )
        return Kernel(tuple(work), own.by_units)

    finished = tuple(
        tuple(Stage(tuple(map(product, s.products)), s.kernel and kernel(s.kernel)) for s in stages)
        for stages in phases
    )
    vectors = tuple((offset, node) for node, (place, offset) in homes.items() if place == VECTORS)
    return Program(finished, tuple(matrices), vectors, widths)


def _moments(phases: Phases) -> Iterator[tuple[int, list[Product | Nest]]]:
    """Each phase's work, in groups that are wholly over for a row before the next begins."""
    for phase, stages in enumerate(phases):
        for products, kernel in stages:
            if kernel and not kernel.by_units:
                yield from ((phase, [each]) for each in kernel.work)
            else:
                yield phase, [*products, *(kernel.work if kernel else ())]


def _homes(phases: Phases) -> tuple[dict[Node, tuple[int, int]], dict[int, int]]:
    uses: dict[Node, list[tuple[int, int]]] = defaultdict(list)  # each a moment and its phase
    for moment, (phase, work) in enumerate(_moments(phases)):
        for home in (access.home for each in work for access in each.accesses()):
            if home.op != "given":
                uses[home].append((moment, phase))
    homes, widths = {}, dict.fromkeys([STEP, CHUNK, VECTORS], 0)
    taken: dict[tuple[int, int], list[tuple[int, int]]] = defaultdict(list)  # until when, and where
    for node, ((first, start), *_) in uses.items():
        last, end = uses[node][-1]
        place = VECTORS if not node.has_rows else STEP if start == end == LOOP else CHUNK
        multiple = PANEL if node.op == "product" and node.has_rows else alignment(node.size)
        alike = taken[place, room := ceil_div(node.size, multiple) * multiple]
        if node.has_rows and alike and alike[0][0] < first:
            offset = heapq.heappop(alike)[1]
        else:
            offset = ceil_div(widths[place], alignment(room)) * alignment(room)
            widths[place] = offset + room
        heapq.heappush(alike, (last, offset))
        homes[node] = place, offset
    return homes, {place: ceil_div(width, LINE) * LINE for place, width in widths.items()}
