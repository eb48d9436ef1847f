"""Storage: a place and an offset for each value. Memory is reused once its value is dead."""

import dataclasses
import heapq
from collections import defaultdict
from collections.abc import Iterator

from numbakit.cells.graph import Node
from numbakit.cells.maps import IndexMap
from numbakit.cells.phases import PANEL
from numbakit.cells.program import (
    Access,
    Across,
    Kernel,
    Loop,
    Matrix,
    Nest,
    Phases,
    Product,
    Program,
    Stage,
    Work,
)
from numbakit.cells.recurrence import (
    CALL,
    CHUNK,
    LINE,
    LOOP,
    SEQUENCES,
    START,
    STEP,
    VECTORS,
    alignment,
)
from numbakit.indexmath import ceil_div

_FEWEST_STEPS, _ANY_STEPS = 64, 1 << 62  # for which a window has room to slide
PLANE = 17 * LINE  # steps; an odd number of lines, so that the planes do not compete in the cache


def with_storage(phases: Phases) -> Program:
    homes, widths, most_steps = _homes(phases)
    plane = PLANE if _across_steps(phases) else 0
    widths[CHUNK] *= plane or 1
    matrices: dict[Matrix, int] = {}

    def placed(access: Access) -> Access:
        place, offset = homes.get(access.home) or access.home.settings
        at = access.at.moved(offset)
        if place == CHUNK and plane:
            at = IndexMap(
                at.shape, tuple(stride * plane for stride in at.strides), at.offset * plane
            )
        return access._replace(home=place, at=at, slide=_slide(access.home))

    def product(each: Product) -> Product:
        number = matrices.setdefault(each.matrix, len(matrices))
        return Product(placed(each.operand), placed(each.result), number, each.is_inline)

    def work(each: Work) -> Work:
        if isinstance(each, Loop):
            return each._replace(work=tuple(map(work, each.work)))
        return each.changed(placed) if isinstance(each, Nest) else product(each)

    def kernel(own: Kernel) -> Kernel:
        return dataclasses.replace(own, work=tuple(map(work, own.work)))

    finished = tuple(
        tuple(Stage(tuple(map(product, s.products)), s.kernel and kernel(s.kernel)) for s in stages)
        for stages in phases
    )
    vectors = tuple((offset, node) for node, (place, offset) in homes.items() if place == VECTORS)
    return Program(finished, tuple(matrices), vectors, widths, most_steps, plane)


def _moments(phases: Phases) -> Iterator[tuple[int, list[Work]]]:
    """Each phase's work, in groups that are wholly over for a row before the next begins."""
    for phase, stages in enumerate(phases):
        for products, kernel in stages:
            if kernel and not kernel.by_units:
                yield from ((phase, [each]) for each in kernel.work)
            else:
                yield phase, [*products, *(kernel.work if kernel else ())]


def _across_steps(phases: Phases) -> set[int]:
    return {n for n, own in enumerate(phases) if any(k and k.lanes is Across.STEPS for _, k in own)}


def _slide(node: Node) -> int:
    return node.settings[0] if node.op == "window" else 0


def _most_steps(windows: list[Node]) -> int:
    """Copying them in and out then costs no more than the writes to them."""
    sizes, slides = sum(each.size for each in windows), sum(abs(_slide(each)) for each in windows)
    return max(2 * sizes // slides, _FEWEST_STEPS) if windows else _ANY_STEPS


def _homes(phases: Phases) -> tuple[dict[Node, tuple[int, int]], dict[int, int], int]:
    uses: dict[Node, list[tuple[int, int]]] = defaultdict(list)  # each a moment and its phase
    for moment, (phase, work) in enumerate(_moments(phases)):
        for home in (access.home for each in work for access in each.accesses()):
            if home.op != "given":
                uses[home].append((moment, phase))
    most_steps = _most_steps(list(filter(_slide, uses)))
    in_turn = _across_steps(phases)
    homes, widths = {}, dict.fromkeys([CALL, STEP, CHUNK, VECTORS], 0)
    taken: dict[tuple[int, int], list[tuple[int, int]]] = defaultdict(list)  # until when, and where
    for node, ((first, start), *_) in uses.items():
        if node.op == "window" and node.settings[1].settings[0] >= SEQUENCES:  # a slot of a ring
            homes[node] = node.settings[1].settings
            continue
        (last, end), travel = uses[node][-1], most_steps * _slide(node)
        is_brief = start == end and (start == LOOP or start in in_turn)
        place = (
            VECTORS
            if not node.has_rows
            else STEP
            if is_brief
            else CALL
            if start == START
            else CHUNK
        )
        multiple = PANEL if node.op == "product" and node.has_rows else alignment(node.size)
        alike = taken[place, room := ceil_div(node.size + abs(travel), multiple) * multiple]
        if node.has_rows and alike and alike[0][0] < first:
            offset = heapq.heappop(alike)[1]
        else:
            offset = ceil_div(widths[place], alignment(room)) * alignment(room)
            widths[place] = offset + room
        heapq.heappush(alike, (last, offset))
        homes[node] = place, offset - min(travel, 0)
    return (
        homes,
        {
            place: ceil_div(n, LINE) * LINE if place != CHUNK or not in_turn else n
            for place, n in widths.items()
        },
        most_steps,
    )
