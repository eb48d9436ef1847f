"""A narrow step's loop over time: one thread takes each row through all steps."""

import functools
import math
from collections.abc import Callable

import numpy as np

from numbakit.backends.cuda.gpu import Gpu
from numbakit.backends.cuda.kernels import BLOCK
from numbakit.backends.cuda.nests import Addresses, Source, code_of, indented, nest_kernel, width_of
from numbakit.backends.cuda.teams import nests_of, spans_of
from numbakit.backends.device_array import DeviceArray
from numbakit.cells.program import Stage
from numbakit.cells.recurrence import STATE
from numbakit.indexmath import ceil_div

_MOST_POINTS, _MOST_NODES = 256, 2000  # of a nest, and of the whole step
_NODE_CYCLES, _NEST_CYCLES = 30, 500  # estimates, for a thread that waits for each result

_ROWS = """
def run(first_step, last_step, rows, {parameters}):
    for row in range(cuda.grid(1), rows, cuda.gridsize(1)):
        for step in range(first_step, last_step):
{code}
"""


@functools.lru_cache(maxsize=256)
def written_out(stages: tuple[Stage, ...], dtype: np.dtype) -> tuple[Source, Addresses, int] | None:
    """With a step's cycles. None if the step has work for more than one thread."""
    nests = [nest for stage in stages for nest in nests_of(stage)]
    is_wide = any(math.prod(nest.shape) > _MOST_POINTS for nest in nests)
    if is_wide or any(s.products for s in stages) or sum(len(n.nodes) for n in nests) > _MOST_NODES:
        return None
    addresses, code = Addresses(dtype), list[str]()
    for nest in nests:
        body = code_of(nest, addresses, is_alone=True)
        code += f"for unit in range({width_of(nest, is_alone=True)}):", indented([body], 1)
    text = _ROWS.format(parameters=", ".join(addresses.parameters()), code=indented(code, 3))
    cycles = sum(math.prod(n.shape) * len(n.nodes) * _NODE_CYCLES + _NEST_CYCLES for n in nests)
    return Source(dtype, text), addresses, cycles


def bind_rows(
    backend: Gpu, stages: tuple[Stage, ...], places: list[DeviceArray], steps: int
) -> Callable[[], None] | None:
    if not (written := written_out(stages, places[STATE].dtype)):
        return None
    (source, addresses, cycles), rows = written, len(places[STATE])
    run, arguments, blocks = nest_kernel(source), addresses.arguments(places), ceil_div(rows, BLOCK)
    spans = spans_of(steps, cycles * ceil_div(blocks, backend.queue.card.processors))

    def launch(kept_alive: object = places) -> None:
        for span in spans:
            backend.launch(run, blocks, *span, rows, *arguments)

    return launch
