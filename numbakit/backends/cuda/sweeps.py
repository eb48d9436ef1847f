"""A program's sweeps as kernels, each written out as Python source.

Sizes and offsets are arguments, so layers of all sizes share them. A sweep has a thread for each
unit of each row; if it reduces, it has a block for each row.
"""

import functools
import hashlib
import math
import textwrap
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numba import cuda

from numbakit.backends.cuda.access import Access, loader, storer
from numbakit.backends.cuda.gpu import Gpu
from numbakit.backends.cuda.kernels import BLOCK, builtin, kernel
from numbakit.backends.device_array import DeviceArray
from numbakit.cells.graph import Node, ordered
from numbakit.cells.primitives import PRIMITIVES
from numbakit.cells.program import NEUTRAL, Kernel, Slot, Sweep
from numbakit.cells.recurrence import NEXT_STATE, STATE
from numbakit.compiler.building import once
from numbakit.compiler.emitting import Lanes
from numbakit.indexmath import ceil_div

_POINTWISE = """
def run(steps, rows, width, {parameters}):
    item = cuda.grid(1)
    while item < steps * rows * width:
        line, unit = divmod(item, width)
        step, row = divmod(line, rows)
{body}
        item += cuda.gridsize(1)
"""
_REDUCING = """
def run(steps, rows, width, {parameters}):
    partial, thread = cuda.shared.array(BLOCK, real), cuda.threadIdx.x
    for line in range(cuda.blockIdx.x, steps * rows, cuda.gridDim.x):
        step, row = divmod(line, rows)
{starts}
        for unit in range(thread, width, BLOCK):
{body}
{folds}
"""
_FOLD = """
partial[thread], half = {total}, BLOCK // 2
while half:
    cuda.syncthreads()
    if thread < half:
        partial[thread] = {op}(partial[thread], partial[thread + half])
    half //= 2
if thread == 0:
    store({address}, (partial[0],))
cuda.syncthreads()
"""


class _Libdevice:
    """The functions that the primitives' code asks of a backend."""

    def __getattr__(self, name: str) -> Callable[..., Lanes]:
        symbol = "__nv_" + ("pow" if name == "power" else name)
        return lambda x, *more: x.external(symbol + "f" * (x.dtype == np.float32), *more)

    def sigmoid(self, x: Lanes) -> Lanes:
        return 1 / (1 + self.exp(0 - x))


@once
def _operation(op: str) -> Callable[..., Any]:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        dtype = np.dtype(signature.return_type.name)
        operands = (Lanes(builder, dtype, [each]) for each in args)
        return PRIMITIVES[op].code(_Libdevice(), *operands).parts[0]

    @builtin(lambda *kinds: kinds[0], emit)
    def compute(*numbers: Any) -> Any:
        with np.errstate(all="ignore"):
            return type(numbers[0])(PRIMITIVES[op].on_arrays(*numbers))

    return compute


class Source(NamedTuple):
    dtype: np.dtype
    text: str

    def __str__(self) -> str:
        return f"{self.dtype}_{hashlib.sha256(self.text.encode()).hexdigest()[:32]}"


@kernel
def sweep_kernel(source: Source) -> Callable[..., None]:
    access = Access.of(source.dtype)
    names = {op: _operation(op) for op, primitive in PRIMITIVES.items() if primitive.code}
    names |= {"load": loader(access), "store": storer(access), "real": source.dtype.type}
    scope: dict[str, Any] = {
        "cuda": cuda,
        "BLOCK": BLOCK,
        "inf": math.inf,
        "nan": math.nan,
        **names,
    }
    exec(source.text, scope)  # it holds only our own names, and numbers
    return scope["run"]


@functools.lru_cache(maxsize=1024)
def written_out(sweep: Sweep, dtype: np.dtype) -> tuple[Source, list[int], list[Slot]]:
    """The kernel takes two strides for each of the places, then the address of each slot."""
    slots: dict[Slot, int] = {}

    def address(slot: Slot, unit: str) -> str:
        number, place = slots.setdefault(slot, len(slots)), slot.place
        return f"at{number} + step * step{place} + row * row{place} + {unit} * {dtype.itemsize}"

    names: dict[Node, str] = {}
    body, starts, folds = [], [], []
    for node in ordered(store.node for store in sweep.stores):
        if node.op == "number":
            value = f"real({node.settings[0]!r})"
        elif node.op in ("load", "splat"):
            value = (
                f"real(load({address(node.settings[0], 'unit' if node.op == 'load' else '0')})[0])"
            )
        else:
            value = f"{node.op}({', '.join(names[arg] for arg in node.args)})"
        names[node] = f"v{len(names)}"
        body.append(f"{names[node]} = {value}")
    for number, (node, slot, op) in enumerate(sweep.stores):
        if op:
            starts.append(f"total{number} = real({NEUTRAL[op]!r})")
            body.append(f"total{number} = {op}(total{number}, {names[node]})")
            folds.append(_FOLD.format(total=f"total{number}", op=op, address=address(slot, "0")))
        else:
            body.append(f"store({address(slot, 'unit')}, ({names[node]},))")
    places = sorted({slot.place for slot in slots})
    parameters = [*(f"step{n}, row{n}" for n in places), *(f"at{n}" for n in slots.values())]
    text = (_REDUCING if folds else _POINTWISE).format(
        parameters=", ".join(parameters),
        starts=_indented(starts, 2),
        body=_indented(body, 3 if folds else 2),
        folds=_indented(folds, 2),
    )
    return Source(dtype, text), places, list(slots)


def _indented(lines: list[str], depth: int) -> str:
    return textwrap.indent("\n".join(lines), "    " * depth)


def bind_kernel(
    backend: Gpu, stage: Kernel, places: Sequence[DeviceArray], rows: int
) -> Callable[[int, int], None]:
    dtype = places[STATE].dtype
    sweeps = [(each, *written_out(each, dtype)) for each in stage.work if isinstance(each, Sweep)]
    strides = [(0, 0, *place.strides)[-3:-1] for place in places]

    def launch(step: int, last_step: int) -> None:
        starts = [place.address + step * own[0] for place, own in zip(places, strides, strict=True)]
        if step % 2:
            starts[STATE], starts[NEXT_STATE] = starts[NEXT_STATE], starts[STATE]
        for sweep, source, used, slots in sweeps:
            lines, reduces = (last_step - step) * rows, any(store.fold for store in sweep.stores)
            backend.launch(
                sweep_kernel(source),
                lines if reduces else ceil_div(lines * sweep.width, BLOCK),
                *(last_step - step, rows, sweep.width),
                *(stride for place in used for stride in strides[place]),
                *(starts[slot.place] + slot.offset * dtype.itemsize for slot in slots),
            )

    return launch
