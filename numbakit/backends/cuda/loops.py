"""A whole loop over time as one kernel, since launching a step takes longer than most steps do."""

import functools
import hashlib
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from numbakit.backends.cuda import narrow, nests, products, teams
from numbakit.backends.cuda.access import WIDEST, anew
from numbakit.backends.cuda.gpu import Gpu
from numbakit.backends.cuda.kernels import MOST_PARAMETERS, CudaKernel, kernel
from numbakit.backends.cuda.nests import Addresses, Source, indented
from numbakit.backends.cuda.products import Panel, Tile
from numbakit.backends.cuda.teams import Plan, Share
from numbakit.backends.device_array import DeviceArray
from numbakit.cells.program import Nest, Product, Stage
from numbakit.cells.recurrence import STATE
from numbakit.indexmath import ceil_div, chunk, prepare_divisor

_COUNTER_BYTES = 128  # a cache line for each team
_BYTE = np.dtype(np.uint8)

_LOOP = """
def run(
    first_step, last_step, rows, team_rows, own_rows, members, counters, panels, panel_bytes,
    {parameters}
):
    partial, thread = cuda.shared.array(BLOCK, real), cuda.threadIdx.x
    team, member = divmod(cuda.blockIdx.x, members)
    first_row, last_row = chunk(rows, team_rows, team)
    first_own = first_row + member * own_rows
    last_own = min(first_own + own_rows, last_row)
    panels += cuda.blockIdx.x * panel_bytes
{packing}
    arrivals = 0
    for step in range(first_step, last_step):
{stages}
"""
_PACK = """
first = member * share{n}
own = max(min(share{n}, units{n} - first), 0)
start = panels + start{n}
panel{n} = Panel(start, depth{n}, line{n}, multiplier{n}, shift{n}, units{n}, first, own)
pack{n}(panel{n}, matrix{n}, down{n}, across{n}, thread)
"""
_MULTIPLY = """
row = first_row
while row < last_row:
    count = min(batch{n}, last_row - row)
    stage{n}(panel{n}, {operand}, row{product.operand.home}, count, thread)
    cuda.syncthreads()
    multiply{n}(panel{n}, {result}, row{product.result.home}, count, thread)
    cuda.syncthreads()
    row += batch{n}
"""
_POINTWISE = """
item = thread + 0
while item < (last_{rows} - first_{rows}) << bits{n}:
    row = first_{rows} + (item >> bits{n})
    unit = ({member} << bits{n}) + (item & (1 << bits{n}) - 1)
    if unit < width{n}:
{code}
    item += BLOCK
cuda.syncthreads()
"""
_REDUCING = """
width = width{n}
for row in range(first_own, last_own):
{code}
"""
_MEET = f"""
if members > 1:
    arrivals += members
    if thread == 0:
        meet(counters + {_COUNTER_BYTES} * team, arrivals)
    cuda.syncthreads()
"""


class LoopSource(NamedTuple):
    source: Source
    tiles: tuple[Tile, ...]

    def __str__(self) -> str:
        tiles = " ".join(map(str, self.tiles))
        return f"{self.source}_{hashlib.sha256(tiles.encode()).hexdigest()[:16]}"


@kernel
def loop_kernel(loop: LoopSource) -> Callable[..., None]:
    names: dict[str, Any] = {"Panel": Panel, "chunk": chunk, "meet": teams.meet, "anew": anew}
    for n, tile in enumerate(loop.tiles):
        routines = products.routines(loop.source.dtype, tile)
        names |= {f"{name}{n}": routine for name, routine in routines.items()}
    return nests.function_of(loop.source, **names)


class _Writer:
    """A loop's source, and the values of those parameters that its plan decides."""

    def __init__(self, stages: Sequence[Stage], plan: Plan, dtype: np.dtype) -> None:
        self._plan, self._dtype = plan, dtype
        self.addresses, self.sizes = Addresses(dtype), dict[str, int]()
        products, nest_numbers, code = itertools.count(), itertools.count(), []
        for stage in stages:
            code += [self._product(next(products), each) for each in stage.products]
            by_units = bool(stage.kernel and stage.kernel.by_units)
            code += [self._nest(next(nest_numbers), s, by_units) for s in teams.nests_of(stage)]
            code.append(_MEET)
        if len(stages) > 1 or teams.is_crowded(stages):  # their addresses must not all be held
            code = [f"thread = anew(thread){piece}" for piece in code]
        numbers = range(len(plan.shares))
        matrices = [f"{name}{n}" for n in numbers for name in ("matrix", "down", "across")]
        self.parameters = [*self.sizes, *matrices, *self.addresses.parameters()]
        text = _LOOP.format(
            parameters=", ".join(self.parameters),
            packing=indented([_PACK.format(n=n) for n in numbers], 1),
            stages=indented(code, 2),
        )
        self.source = Source(dtype, text)

    def _note(self, n: int, **sizes: int) -> None:
        self.sizes |= {f"{name}{n}": size for name, size in sizes.items()}

    def _product(self, n: int, product: Product) -> str:
        share: Share = self._plan.shares[n]
        multiplier, shift = prepare_divisor(share.line)
        self._note(
            n,
            start=sum(earlier.panel_bytes for earlier in self._plan.shares[:n]),
            depth=product.depth * self._dtype.itemsize,
            line=share.line,
            multiplier=multiplier,
            shift=shift,
            units=product.units,
            share=share.units,
            batch=share.batch,
        )
        operand, result = map(self.addresses.first, product.accesses())
        return _MULTIPLY.format(n=n, product=product, operand=operand, result=result)

    def _nest(self, n: int, nest: Nest, by_units: bool) -> str:
        code, width = [nests.code_of(nest, self.addresses)], nests.width_of(nest)
        self._note(
            n, width=width, bits=teams.unit_bits(width, self._plan.members if by_units else 1)
        )
        if nests.takes_a_block(nest):
            return _REDUCING.format(n=n, code=indented(code, 1))
        rows, member = ("row", "member") if by_units else ("own", "0")
        return _POINTWISE.format(n=n, rows=rows, member=member, code=indented(code, 2))


@functools.lru_cache(maxsize=1024)
def written_out(
    stages: tuple[Stage, ...], plan: Plan, dtype: np.dtype, are_aligned: tuple[bool, ...]
) -> tuple[CudaKernel, _Writer]:
    writer = _Writer(stages, plan, dtype)
    tiles = [
        Tile(*share.tile, product.result.gates, plan.is_resident, is_aligned)
        for product, share, is_aligned in zip(
            teams.products_of(stages), plan.shares, are_aligned, strict=True
        )
    ]
    return loop_kernel(LoopSource(writer.source, tuple(tiles))), writer


def _is_aligned(product: Product, places: list[DeviceArray]) -> bool:
    place, size = places[product.operand.home], places[STATE].itemsize
    sizes = product.operand.at.offset * size, product.depth * size
    return not any(n % WIDEST for n in (place.address, *sizes, *place.strides[:-1]))


def bind_loop(
    backend: Gpu,
    stages: tuple[Stage, ...],
    matrices: list[DeviceArray],
    places: list[DeviceArray],
    steps: int,
) -> Callable[[], None] | None:
    if by_rows := narrow.bind_rows(backend, stages, places, steps):
        return by_rows
    rows, dtype = len(places[STATE]), places[STATE].dtype
    if not (plan := teams.best_plan(stages, rows, dtype.itemsize, backend.queue.card)):
        return None
    own = teams.products_of(stages)
    run, writer = written_out(stages, plan, dtype, tuple(_is_aligned(p, places) for p in own))
    if run.arity > MOST_PARAMETERS:
        return None
    arguments = list(writer.sizes.values())
    for product in own:
        arguments += matrices[product.matrix].address, *matrices[product.matrix].strides
    arguments += writer.addresses.arguments(places)
    sizes, meet = (
        (rows, plan.rows, ceil_div(plan.rows, plan.members), plan.members),
        plan.members > 1,
    )
    shared = plan.staged_bytes + plan.is_resident * plan.panel_bytes
    blocks, spans = plan.teams * plan.members, teams.spans_of(steps, plan.cycles)

    def launch(kept_alive: Any = (matrices, places)) -> None:
        panels: tuple[Any, int] = plan.staged_bytes, 0
        if not plan.is_resident:
            panels = backend.aligned_empty((blocks, plan.panel_bytes), _BYTE), plan.panel_bytes
        for span in spans:
            counters = meet and backend.filled((plan.teams, _COUNTER_BYTES), _BYTE)
            words = *span, *sizes, counters, *panels, *arguments
            backend.launch(run, blocks, *words, shared=shared, meet=meet)

    return launch
