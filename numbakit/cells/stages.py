"""Stages: where threads must meet, and whether they can share a kernel by its units."""

import itertools
from collections import defaultdict

from numbakit.cells.graph import Node
from numbakit.cells.program import (
    Access,
    Across,
    Form,
    Kernel,
    Loop,
    Nest,
    Phases,
    Product,
    Stage,
    Work,
    unlooped,
)
from numbakit.cells.recurrence import AFTER, BEFORE, END, LOOP
from numbakit.cells.scheduling import Timed


def in_stages(timed: Timed, form: Form) -> Phases:
    gates = _gates_of_products(timed) if form.interleaves else {}
    # A loop without large products takes many steps at once, and so needs whole rows.
    with_products = {time.phase for time, each in timed if _is_large(each)}
    phases: list[list[Stage]] = [[] for _ in range(END + 1)]
    for (phase, _), group in itertools.groupby(timed, lambda pair: pair[0][:2]):
        own = [(time, _interleaved(each, gates)) for time, each in group]
        products = tuple(each for _, each in own if isinstance(each, Product) and _is_large(each))
        work = [(time, each) for time, each in own if not _is_large(each)]
        by_units = phase in with_products and all(
            not time.level and _follows_units(each, products) for time, each in work
        )
        lanes = (
            form.lanes if phase in (BEFORE, AFTER) or form.lanes is Across.ROWS else Across.UNITS
        )
        in_registers = phase == LOOP and form.lanes is Across.STEPS
        own_work = tuple(each for _, each in work)
        kernel = Kernel(own_work, by_units, lanes, in_registers, form.is_rushed) if work else None
        stages = (
            [Stage(products, kernel)] if by_units else [Stage(products, None), Stage((), kernel)]
        )
        phases[phase] += filter(any, stages)
    return tuple(map(tuple, phases))


def _is_large(work: Work) -> bool:
    return isinstance(work, Product) and not work.is_inline


def _gates_of_products(timed: Timed) -> dict[Node, int]:
    """For the products that are only ever read a whole gate at a time, how many they have."""
    units: dict[Node, set[int]] = defaultdict(set)
    for _, work in unlooped(each for _, each in timed):
        for home, at, lookup, *_, turn in work.reads():
            if home.op == "product" and home.has_rows:
                is_gate = isinstance(work, Nest) and work.is_plain and not (lookup or turn)
                is_gate = is_gate and at.strides == (1,) and home.size == home.shape[-1]
                is_gate = is_gate and at.offset % at.size == home.size % at.size == 0
                units[home].add(at.size * is_gate)
    alike = {home: size for home, (size, *others) in units.items() if size > 1 and not others}
    return {home: home.size // size for home, size in alike.items()}


def _interleaved(work: Work, gates: dict[Node, int]) -> Work:
    def of_gate(access: Access) -> Access:
        if gates.get(access.home, 1) == 1:
            return access
        at = access.at
        return Access(
            access.home, at.moved(-at.offset), None, gates[access.home], at.offset // at.size
        )

    if isinstance(work, Nest):
        return work.changed(of_gate) if any(each.home in gates for each in work.reads()) else work
    if isinstance(work, Loop):
        return work._replace(work=tuple(_interleaved(each, gates) for each in work.work))
    count = gates.get(work.result.home, 1)
    result, matrix = work.result._replace(gates=count), work.matrix._replace(gates=count)
    return work._replace(result=result, matrix=matrix)


def _follows_units(work: Work, products: tuple[Product, ...]) -> bool:
    """Whether it reads, of these products, only the units that it computes."""
    if not (isinstance(work, Nest) and work.is_plain):
        return False
    units = {each.result.home: each.units * (each.lines == 1) for each in products}
    return all(
        not each.lookup and each.at == ((units[each.home],), (1,), 0)
        for each in work.reads()
        if each.home in units
    )
