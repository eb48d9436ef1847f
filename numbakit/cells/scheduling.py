"""Scheduling: when each store runs, and with which others in one nest.

A store runs as soon as all that it reads is ready, and joins those that run over the same box at
the same time. A value that several nests need is computed in the first, which stores it.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from numbakit.cells.graph import Kind, Node, copied, ordered, replaced, with_rows
from numbakit.cells.maps import Shape, whole
from numbakit.cells.program import Access, Loop, Nest, Product, Store, Work, load
from numbakit.cells.recurrence import HELD, LAST, LOOP, NEXT_STATE, STATE, place_of, varying

_MOST_NODES = 160  # in a nest: LLVM's time grows faster than a function does


class Time(NamedTuple):
    phase: int
    stage: int = 0
    level: int = 0  # within the stage's kernel

    def next_level(self) -> "Time":
        return self._replace(level=self.level + 1)


class _Box(NamedTuple):
    time: Time
    shape: Shape
    serial: tuple[bool, ...]
    own: int = 0  # tells apart the nests that must not merge


Timed = list[tuple[Time, Work]]


def scheduled(work: Sequence[Store | Product | Loop], once: int, each_step: int) -> Timed:
    """In the order in which they run.

    `once` is the first phase for what is the same in all steps, and `each_step` for all else.
    """
    timed: Timed = []
    boxes: dict[_Box, list[Store]] = defaultdict(list)
    loops: dict[tuple[Time, int, int], list[Store | Product]] = defaultdict(list)
    for n, (time, each) in enumerate(_with_times(work, Time(once), Time(each_step))):
        if isinstance(each, Product):
            timed.append((time, each))
        elif isinstance(each, Loop):  # small ones merge, and so hide each other's latency
            is_large = any(type(own) is Product and not own.is_inline for own in each.work)
            loops[time, each.turns, is_large * (n + 1)] += each.work
        else:
            boxes[_Box(time, each.target.at.shape, _serial(each), each.adds * (n + 1))].append(each)
    for box in [box for box in boxes if any(box.serial) and not box.own]:
        boxes[box] += boxes.pop(box._replace(serial=(False,) * len(box.shape)), [])
    for (time, turns, _), body in loops.items():
        timed.append((time, Loop(turns, tuple(each for _, each in scheduled(body, LOOP, LOOP)))))
    return sorted([*timed, *_nests(boxes)], key=lambda pair: pair[0])


def _serial(store: Store) -> tuple[bool, ...]:
    at = store.target.at
    if store.adds and not store.target.lookup:
        return (at.overlaps,) * len(at.shape)
    return tuple(not stride for stride in at.strides)


def _with_times(work: Sequence[Any], once: Time, each_step: Time) -> list[tuple[Time, Any]]:
    ready: dict[Node, Time] = {}  # of homes
    changing = varying(with_rows(each.target.home for each in work if isinstance(each, Store)))

    def earliest(home: Node) -> Time:
        if home.op == "window" or place_of(home) in (STATE, NEXT_STATE):
            return Time(LOOP)
        return each_step if home in changing or place_of(home) not in (None, HELD) else once

    def time_of(access: Access) -> Time:
        return max(ready.get(each.home) or earliest(each.home) for each in access.with_index())

    timed: list[tuple[Time, Any]] = []
    known: dict[Node, Time] = {}  # of the values in nests
    for each in work:
        if isinstance(each, Loop):
            timed.append((time := max(map(time_of, _accesses_in(each))), each))
            targets = (own.target.home for own in each.work if isinstance(own, Store))
            ready |= dict.fromkeys(targets, time.next_level())
            continue
        if isinstance(each, Product):
            (phase, is_inline), time = each.result.home.settings, time_of(each.operand)
            time = time.next_level() if each.operand.home.op == "product" else time
            if phase > time.phase:
                time = Time(phase)
            elif time.level and not is_inline:
                time = Time(phase, time.stage + 1)
            timed.append((ready.setdefault(each.result.home, time), each))
            continue
        for node in ordered([each.value], known.__contains__):
            if node not in known:
                own = time_of(node.settings[0]) if node.op == "load" else once
                known[node] = max([own, *(known[arg] for arg in node.args)])
        home = each.target.home
        time = max(known[each.value], earliest(home) if each.phase is None else Time(each.phase))
        if each.adds:  # the store before it makes the zeros, which need not come any sooner
            first = max(time, time_of(each.target.lookup.source) if each.target.lookup else once)
            timed[-1], time = (first, timed[-1][1]), first.next_level()
        timed.append((time, each))
        if home.kind is not Kind.LEAF:
            readable = Time(*home.settings) if home.op == "copy" else once
            ready[home] = max(ready.get(home, readable), time.next_level())
    last = max([Time(LOOP), *(time for time, _ in timed if time.phase == LOOP)]).next_level()
    return [(last if getattr(each, "phase", 0) == LAST else time, each) for time, each in timed]


def _accesses_in(loop: Loop) -> list[Access]:
    stores = tuple(each for each in loop.work if isinstance(each, Store))
    operands = [each.operand for each in loop.work if isinstance(each, Product)]
    return [*Nest((), (), stores).accesses(), *operands]


def _nests(boxes: dict[_Box, list[Store]]) -> Iterator[tuple[Time, Nest]]:
    drafts: list[tuple[_Box, list[Store], list[Node]]] = []  # with the nodes that each computes
    owners: dict[Node, int] = {}
    for box in sorted(boxes):
        drafts.append((box, [], []))
        for store in boxes[box]:
            pending: list[Node | Store] = [*ordered([store.value], owners.__contains__), store]
            for each in pending:
                if len(drafts[-1][1]) + len(drafts[-1][2]) >= _MOST_NODES:
                    drafts.append((box, [], []))
                if isinstance(each, Store):
                    drafts[-1][1].append(each)
                elif each.kind is Kind.POINTWISE and each not in owners:
                    owners[each] = len(drafts) - 1
                    drafts[-1][2].append(each)
    homes = {
        store.value: store.target
        for n, (_, stores, _) in enumerate(drafts)
        for store in stores
        if owners.get(store.value) == n and _can_be_read_back(store)
    }
    loads: list[dict[Node, Node]] = [{} for _ in drafts]
    for n, (box, stores, nodes) in enumerate(drafts):
        for node in (*(store.value for store in stores), *(a for each in nodes for a in each.args)):
            if owners.get(node, n) != n:
                if node not in homes:
                    homes[node] = Access(copied(node), whole(box.shape))
                    drafts[owners[node]][1].append(Store(node, homes[node]))
                loads[n][node] = load(homes[node])
    for (box, stores, _), own in zip(drafts, loads, strict=True):
        values = replaced([store.value for store in stores], own)
        finished = (s._replace(value=value) for s, value in zip(stores, values, strict=True))
        serial = box.serial if any(s.fold or s.adds for s in stores) else (False,) * len(box.shape)
        yield box.time, _with_fewest_axes(Nest(box.shape, serial, tuple(finished)))


def _can_be_read_back(store: Store) -> bool:
    return not (store.fold or store.adds or store.target.home.kind is Kind.LEAF)


def _with_fewest_axes(nest: Nest) -> Nest:
    """But at least one. Serial axes stay as they are, since they decide the order of a sum."""
    maps, groups = [each.at for each in nest.accesses()], list[tuple[int, int]]()
    for axis, size in enumerate(nest.shape):
        is_free = axis and not any(nest.serial[axis - 1 : axis + 1])
        if is_free and all(at.strides[axis - 1] == size * at.strides[axis] for at in maps):
            size *= groups.pop()[0]
        groups.append((size, axis))
    if 0 < len(groups) == len(nest.shape):
        return nest

    def merged(access: Access) -> Access:
        axes = [(size, access.at.strides[axis]) for size, axis in groups] or [(1, 1)]
        return access._replace(at=access.at.with_axes(axes))

    serial = tuple(nest.serial[axis] for _, axis in groups) or (False,)
    return nest.changed(merged)._replace(shape=tuple(n for n, _ in groups) or (1,), serial=serial)
