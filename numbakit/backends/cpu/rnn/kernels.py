"""A program's kernels as machine code, with their sizes as constants. Both engines use these."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from numbakit.backends.cpu.rnn import elementary
from numbakit.backends.cpu.rnn.narrow import AcrossRows, AcrossSteps, InRegisters
from numbakit.backends.cpu.rnn.rows import Block, KernelWriter, takes_all_rows
from numbakit.cells.primitives import FUNCTION_COST
from numbakit.cells.printing import code_key
from numbakit.cells.program import Across, Kernel, Nest, Program, Work, unlooped
from numbakit.compiler.building import shielded
from numbakit.compiler.emitting import Function, loop
from numbakit.compiler.loading import freeable_functions
from numbakit.compiler.pointer import Ints
from numbakit.compiler.target import lanes
from numbakit.core.lazy import kept_on_first

_MOST_NODES = 400  # in a function: LLVM's time grows faster than a function does
_MOST_INLINED = 100  # elementary functions in a program; with more, each is a call
_ALL_ROWS = 1 << 40

Code = Callable[[Ints, Ints, int, int, int, int, int, int], None]


@kept_on_first
@shielded
def code_of(program: Program, dtype: np.dtype) -> dict[Kernel, int]:
    """Each kernel's address. The code lives as long as any of them does."""
    names = {kernel: f"kernel_{code_key([kernel])}" for kernel in program.kernels}
    count = sum(n.primitive.cost >= FUNCTION_COST for nest in program.nests for n in nest.nodes)
    library = elementary if count <= _MOST_INLINED else _Calls()

    def write(module: Any) -> None:
        for name, kernel in {name: kernel for kernel, name in names.items()}.items():
            _write_kernel(Function(name, len(Block._fields), dtype, module), kernel, library)

    key = code_key([], dtype, library is elementary, *names.values())
    return dict(zip(names, freeable_functions(f"step_{key}", names.values(), write), strict=True))


class _Calls:
    """The elementary functions, each written once for each width of vector."""

    def __getattr__(self, name: str) -> Callable[..., Any]:
        return lambda x, *others: x.outlined(name, getattr(elementary, name), *others)


def _write_kernel(function: Function, kernel: Kernel, library: Any) -> None:
    """A long one calls its parts in turn, for each vector of rows or steps."""
    block, parts = Block(*function.arguments), list(_parts(kernel.work))
    if len(parts) == 1:
        _write_part(function, kernel, kernel.work, library)
        return
    others = [function.sibling(f"part{n}") for n in range(len(parts))]
    for other, work in zip(others, parts, strict=True):
        _write_part(other, kernel, work, library)
    steps, rows = (
        lanes(function.dtype) if kernel.lanes is n else 1 for n in (Across.STEPS, Across.ROWS)
    )
    rows = _ALL_ROWS if any(map(takes_all_rows, kernel.work)) else rows
    for step in loop(block.step, block.last_step, steps):
        for row in loop(block.row, block.last_row, rows):
            bounds = (
                step,
                block.last_step.at_most(step + steps),
                row,
                block.last_row.at_most(row + rows),
            )
            for other in others:
                function.call(other, *block[:2], *bounds, *block[-2:])
    function.finish()


def _parts(work: Sequence[Work]) -> Iterator[Sequence[Work]]:
    start = count = 0
    for n, each in enumerate(work):
        for _, own in unlooped([each]):
            count += len(own.nodes) + 4 * len(own.stores) if isinstance(own, Nest) else 20
        if count > _MOST_NODES or n + 1 == len(work):
            yield work[start : n + 1]
            start, count = n + 1, 0


@shielded  # so that Ctrl-C ends a long program's compiling here
def _write_part(function: Function, kernel: Kernel, work: Sequence[Work], library: Any) -> None:
    writer = {Across.ROWS: AcrossRows, Across.STEPS: AcrossSteps}.get(kernel.lanes, KernelWriter)
    if kernel.in_registers and work is kernel.work:
        writer = InRegisters
    writer(function, work, kernel, library).write()
    function.finish()
