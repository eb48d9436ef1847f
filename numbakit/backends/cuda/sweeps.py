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
from numbakit.core.lazy import lazy
from numbakit.indexmath import ceil_div

_POINTWISE = """
def run(first_step, steps, rows, width, {parameters}):
    item = cuda.grid(1)
    while item < steps * rows * width:
        line, unit = divmod(item, width)
        step, row = divmod(line, rows)
        step += first_step
{code}
        item += cuda.gridsize(1)
"""
_REDUCING = """
def run(first_step, steps, rows, width, {parameters}):
    partial, thread = cuda.shared.array(BLOCK, real), cuda.threadIdx.x
    for line in range(cuda.blockIdx.x, steps * rows, cuda.gridDim.x):
        step, row = divmod(line, rows)
        step += first_step
{code}
"""
_ROW = """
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


def function_of(source: Source, **more: Any) -> Callable[..., None]:
    """The `run` that a source defines."""
    access = Access.of(source.dtype)
    scope: dict[str, Any] = {op: _operation(op) for op, each in PRIMITIVES.items() if each.code}
    scope |= {"load": loader(access), "store": storer(access), "real": source.dtype.type}
    scope |= {"cuda": cuda, "BLOCK": BLOCK, "inf": math.inf, "nan": math.nan, **more}
    exec(source.text, scope)  # it holds only our own names, and numbers
    return scope["run"]


@kernel
def sweep_kernel(source: Source) -> Callable[..., None]:
    return function_of(source)


class Addresses:
    """Gives a kernel's code the addresses of slots, and the kernel the parameters for them."""

    def __init__(self, dtype: np.dtype) -> None:
        self._size = dtype.itemsize
        self._slots: dict[tuple[int, int], int] = {}  # by place and offset in bytes

    def of(self, slot: Slot, width: int = 0) -> str:
        """At `step` and `row`. Its gates have this width, and lie one after another."""
        place, offset = slot.place, (slot.offset + slot.gate * width) * self._size
        number = self._slots.setdefault((place, offset), len(self._slots))
        step = "(step & 1)" if place in (STATE, NEXT_STATE) else "step"  # they change places
        return f"at{number} + {step} * step{place} + row * row{place}"

    @lazy
    def _places(self) -> list[int]:
        return sorted({place for place, _ in self._slots})

    def parameters(self) -> list[str]:
        strides = [f"{axis}{place}" for place in self._places for axis in ("step", "row")]
        return strides + [f"at{number}" for number in self._slots.values()]

    def arguments(self, places: Sequence[DeviceArray]) -> list[int]:
        strides: list[int] = []
        for place in self._places:
            step, row = (0, 0, *places[place].strides)[-3:-1]
            if place in (STATE, NEXT_STATE):
                step = places[STATE + NEXT_STATE - place].address - places[place].address
            strides += step, row
        return strides + [places[place].address + offset for place, offset in self._slots]


def reduces(sweep: Sweep) -> bool:
    return any(store.fold for store in sweep.stores)


def code_of(sweep: Sweep, addresses: Addresses, dtype: np.dtype) -> str:
    """For one `unit` of a `row`; or if it reduces, for a block to take that row's `width`."""

    def at_unit(slot: Slot) -> str:
        return f"{addresses.of(slot, sweep.width)} + unit * {dtype.itemsize}"

    names: dict[Node, str] = {}
    body, starts, folds = [], [], []
    for node in ordered(store.node for store in sweep.stores):
        if node.op == "number":
            value = f"real({node.settings[0]!r})"
        elif node.op == "load":
            value = f"real(load({at_unit(node.settings[0])})[0])"
        elif node.op == "splat":
            value = f"real(load({addresses.of(node.settings[0], 1)})[0])"
        else:
            value = f"{node.op}({', '.join(names[arg] for arg in node.args)})"
        names[node] = f"v{len(names)}"
        body.append(f"{names[node]} = {value}")
    for number, (node, slot, op) in enumerate(sweep.stores):
        if op:
            starts.append(f"total{number} = real({NEUTRAL[op]!r})")
            body.append(f"total{number} = {op}(total{number}, {names[node]})")
            folds.append(_FOLD.format(total=f"total{number}", op=op, address=addresses.of(slot)))
        else:
            body.append(f"store({at_unit(slot)}, ({names[node]},))")
    if not folds:
        return indented(body, 0)
    return _ROW.format(starts=indented(starts, 0), body=indented(body, 1), folds=indented(folds, 0))


def indented(lines: list[str], depth: int) -> str:
    return textwrap.indent("\n".join(lines), "    " * depth)


@functools.lru_cache(maxsize=1024)
def written_out(sweep: Sweep, dtype: np.dtype) -> tuple[Source, Addresses]:
    addresses = Addresses(dtype)
    code = indented([code_of(sweep, addresses, dtype)], 2)
    template = _REDUCING if reduces(sweep) else _POINTWISE
    text = template.format(parameters=", ".join(addresses.parameters()), code=code)
    return Source(dtype, text), addresses


def bind_kernel(
    backend: Gpu, stage: Kernel, places: Sequence[DeviceArray], rows: int
) -> Callable[[int, int], None]:
    launches = []
    for sweep in stage.work:
        assert isinstance(sweep, Sweep)  # no product is inline
        source, addresses = written_out(sweep, places[STATE].dtype)
        threads = rows * (BLOCK if reduces(sweep) else sweep.width)  # for each step
        arguments = rows, sweep.width, *addresses.arguments(places)
        launches.append((sweep_kernel(source), threads, arguments))

    def launch(step: int, last_step: int, kept_alive: Any = places) -> None:
        steps = last_step - step
        for run, threads, arguments in launches:
            backend.launch(run, ceil_div(steps * threads, BLOCK), step, steps, *arguments)

    return launch
