"""A program's nests as kernels, each written out as Python source.

A nest has a thread for each point of its free axes, which loops over the serial ones. One that
only folds a vector has a block for each row. Offsets are arguments, and so is the length of a
single loop, so that layers of all sizes share their kernels.
"""

import functools
import hashlib
import itertools
import math
import textwrap
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numba import cuda

from numbakit.backends.cuda.access import Access, loader, storer
from numbakit.backends.cuda.gpu import Gpu
from numbakit.backends.cuda.kernels import BLOCK, builtin, helper, kernel
from numbakit.backends.device_array import DeviceArray
from numbakit.cells import program
from numbakit.cells.graph import PRIMITIVES, Node
from numbakit.cells.program import Kernel, Nest, Program
from numbakit.cells.recurrence import NEXT_STATE, STATE
from numbakit.compiler.building import once
from numbakit.compiler.operands import Lanes
from numbakit.core.lazy import lazy
from numbakit.indexmath import ceil_div

# A kernel may have 512 parameters. It needs three for each place, and then has room for these.
_MOST_OFFSETS = 64
# Numba's time is quadratic in a run of statements with no branch. LLVM removes this one.
_BRANCH, _LONGEST_RUN = "if BLOCK < 0: return", 16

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
        symbol = "__nv_" + ("pow" if name == "power" else name.replace("arc", "a"))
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
            return type(numbers[0])(PRIMITIVES[op].on_arrays(None, *numbers))

    return compute


@helper
def _line_at(index: float, lines: int) -> int:
    return int(index) if 0 <= index < lines else 0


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
    scope |= {"line_at": _line_at}
    exec(source.text, scope)  # it holds only our own names, and numbers
    return scope["run"]


@kernel
def nest_kernel(source: Source) -> Callable[..., None]:
    return function_of(source)


class Addresses:
    """Gives a kernel's code the addresses of items, and the kernel the parameters for them."""

    def __init__(self, dtype: np.dtype) -> None:
        self._size = dtype.itemsize
        self._slots: dict[tuple[int, int], int] = {}  # by place and offset in bytes
        self.names = map("v{}".format, itertools.count())  # Numba is slow where one is reused

    def first(self, access: program.Access) -> str:
        """At `step` and `row`. Gates lie one after another."""
        place, offset = access.home, (access.at.offset + access.gate * access.at.size) * self._size
        slot = place, offset
        if len(self._slots) >= _MOST_OFFSETS:  # the code then has the distance from another
            slot = next((each for each in self._slots if each[0] == place), slot)
        start = f"at{self._slots.setdefault(slot, len(self._slots))}"
        start += f" + {offset - slot[1]}" if offset != slot[1] else ""
        step = "(step & 1)" if place in (STATE, NEXT_STATE) else "step"  # they change places
        return f"{start} + {step} * step{place} + row * row{place}"

    def of(self, access: program.Access) -> str:
        """At the point `i0`, `i1`, ... too."""
        strides = enumerate(access.at.strides)
        terms = [self.first(access), *(f"i{n} * {s * self._size}" for n, s in strides if s)]
        if lookup := access.lookup:
            line = f"line_at({self.loaded(lookup.source)}, {lookup.lines})"
            terms.append(f"{line} * {lookup.stride * self._size}")
        return " + ".join(terms)

    def loaded(self, access: program.Access) -> str:
        return f"real(load({self.of(access)})[0])"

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


def takes_a_block(nest: Nest) -> bool:
    """For each row."""
    return nest.serial == (True,) and not nest.stores[0].adds


def width_of(nest: Nest, is_alone: bool = False) -> int:
    """How many units its code takes. If a thread `is_alone`, no block helps it."""
    free = (size for size, is_serial in zip(nest.shape, nest.serial, strict=True) if not is_serial)
    return nest.shape[0] if takes_a_block(nest) and not is_alone else math.prod(free)


def code_of(nest: Nest, addresses: Addresses, is_alone: bool = False) -> str:
    """For one `unit` of a `row`; or if it takes a block, for all that row's `width`."""
    by_block = takes_a_block(nest) and not is_alone
    names: dict[Node, str] = {}
    body, starts, ends = [], [], []
    for node in nest.nodes:
        if node.op == "number":
            value = f"real({node.settings[0]!r})"
        elif node.op == "load":
            value = addresses.loaded(node.settings[0])
        else:
            value = f"{node.op}({', '.join(names[arg] for arg in node.args)})"
        names[node] = next(addresses.names)
        body.append(f"{names[node]} = {value}")
    for node, target, fold, adds, _ in nest.stores:
        (op, start), total = PRIMITIVES[fold or "sum"].fold, next(addresses.names)
        if fold:
            starts.append(f"{total} = real({start!r})")
            body.append(f"{total} = {op}({total}, {names[node]})")
            end = _FOLD if by_block else "store({address}, ({total},))"
            ends.append(end.format(total=total, op=op, address=addresses.of(target)))
        else:
            value = f"{op}({addresses.loaded(target)}, {names[node]})" if adds else names[node]
            body.append(f"store({addresses.of(target)}, ({value},))")
    for position in reversed(range(_LONGEST_RUN, len(body), _LONGEST_RUN)):
        body.insert(position, _BRANCH)
    if by_block:
        return indented(
            [*starts, "for i0 in range(thread, width, BLOCK):", indented(body, 1), *ends], 0
        )
    free, rest = [axis for axis, is_serial in enumerate(nest.serial) if not is_serial], "unit"
    for axis in reversed(free):
        is_first = axis == free[0]
        starts.append(
            f"i{axis} = {rest}"
            if is_first
            else f"rest, i{axis} = divmod({rest}, {nest.shape[axis]})"
        )
        rest = "rest"
    for axis in reversed([axis for axis in range(len(nest.shape)) if axis not in free]):
        body = [f"for i{axis} in range({nest.shape[axis]}):", indented(body, 1)]
    return indented([*starts, *body, *ends], 0)


def indented(lines: list[str], depth: int) -> str:
    return textwrap.indent("\n".join(lines), "    " * depth)


@functools.lru_cache(maxsize=1024)
def written_out(nest: Nest, dtype: np.dtype) -> tuple[Source, Addresses]:
    addresses = Addresses(dtype)
    code = indented([code_of(nest, addresses)], 2)
    template = _REDUCING if takes_a_block(nest) else _POINTWISE
    text = template.format(parameters=", ".join(addresses.parameters()), code=code)
    return Source(dtype, text), addresses


def bind_kernel(
    backend: Gpu, _: Program, stage: Kernel, places: Sequence[DeviceArray], rows: int
) -> Callable[[int, int], None]:
    launches = []
    for nest in stage.work:
        assert isinstance(nest, Nest)  # no product is inline
        source, addresses = written_out(nest, places[STATE].dtype)
        threads = rows * (BLOCK if takes_a_block(nest) else width_of(nest))  # for each step
        arguments = rows, width_of(nest), *addresses.arguments(places)
        launches.append((nest_kernel(source), threads, arguments))

    def launch(step: int, last_step: int, kept_alive: Any = places) -> None:
        steps = last_step - step
        for run, threads, arguments in launches:
            backend.launch(run, ceil_div(steps * threads, BLOCK), step, steps, *arguments)

    return launch
