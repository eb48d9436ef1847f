"""Graphs and programs as text. A kernel's text says all that its code depends on."""

import hashlib
import textwrap
from collections.abc import Iterable, Iterator

from numbakit.cells.graph import Node, ordered
from numbakit.cells.maps import IndexMap
from numbakit.cells.program import Access, Kernel, Loop, Nest, Product, Program, Work
from numbakit.cells.recurrence import SEQUENCES, Recurrence

_PLACES = "state", "next_state", "held", "call", "step", "chunk", "vectors"
_PHASES = "at the start", "before the loop", "in the loop", "after the loop", "at the end"


def code_key(kernels: Iterable[Kernel], *more: object) -> str:
    """For the cache of compiled code."""
    text = "\n".join([*map(str, more), *map(kernel_text, kernels)])
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def _place(number: int) -> str:
    return _PLACES[number] if number < SEQUENCES else f"sequence{number - SEQUENCES}"


def _position(at: IndexMap) -> str:
    terms = [f"{stride}*i{n}".removeprefix("1*") for n, stride in enumerate(at.strides) if stride]
    return " + ".join([str(at.offset)] * bool(at.offset or not terms) + terms)


def _access(access: Access) -> str:
    position = _position(access.at) + f" + {access.slide}*step" * bool(access.slide)
    position += f" + {access.turn}*turn" * bool(access.turn)
    if lookup := access.lookup:
        position += f" + {lookup.stride}*line({_access(lookup.source)}, {lookup.lines})"
    gate = f", gate {access.gate} of {access.gates}" * (access.gates > 1)
    return f"{_place(access.home)}[{position}{gate}]"


def _product(product: Product) -> str:
    def span(access: Access) -> str:
        at = access.at
        if access.turn or len(at.shape) != 2 or at.strides[1] != 1:
            return f"{_access(access)} for {at.shape}"
        start, (lines, size) = at.offset, at.shape
        repeats = f", {lines} lines {access.at.strides[0]} apart" * (lines > 1)
        return f"{_place(access.home)}[{start}:{start + size}{repeats}]"

    gates = f", in {product.result.gates} gates" * (product.result.gates > 1)
    return f"{span(product.result)} = {span(product.operand)} @ matrix{product.matrix}{gates}"


def _nest(nest: Nest) -> Iterator[str]:
    axes = zip(nest.shape, nest.serial, strict=True)
    yield f"for {', '.join(f'i{n} < {size}' + ' in turn' * s for n, (size, s) in enumerate(axes))}:"
    names: dict[Node, str] = {}
    count = 0
    for node in nest.nodes:
        if node.args:
            yield f"    v{count} = {node.op}({', '.join(names[arg] for arg in node.args)})"
            names[node], count = f"v{count}", count + 1
        else:
            names[node] = (_access if node.op == "load" else repr)(node.settings[0])
    for value, target, fold, adds, _ in nest.stores:
        result = f"{fold}({names[value]})" if fold else names[value]
        yield f"    {_access(target)} {'+' * adds}= {result}"


def _body(work: Iterable[Work]) -> str:
    lines: list[str] = []
    for each in work:
        if isinstance(each, Loop):
            lines += f"for turn < {each.turns}:", _body(each.work)
        elif isinstance(each, Nest):
            lines += _nest(each)
        else:
            lines.append(_product(each) + ", packed" * (not each.is_inline))
    return textwrap.indent("\n".join(lines), "    ")


def kernel_text(kernel: Kernel) -> str:
    body = _body(kernel.work)
    shared, registers = (
        "units" if kernel.by_units else "rows",
        ", in registers" * kernel.in_registers + ", rushed" * kernel.is_rushed,
    )
    return f"kernel, threads across {shared}, lanes across {kernel.lanes.value}{registers}:\n{body}"


def program_text(program: Program) -> str:
    lines = []
    for name, stages in zip(_PHASES, program.phases, strict=True):
        lines += [f"{name}:"] * bool(stages)
        for products, kernel in stages:
            own = [*map(_product, products), *map(kernel_text, filter(None, [kernel]))]
            lines += [textwrap.indent(each, "    ") for each in own]
    return "\n".join(lines)


def graph_text(recurrence: Recurrence) -> str:
    def place_of(node: Node) -> str:
        place, offset = node.settings
        return f"{_place(place)}[{offset}:{offset + node.size}]"

    names: dict[Node, str] = {}
    lines: list[str] = []
    for node in ordered(write.node for write in recurrence.writes):
        if node.op == "number":
            names[node] = repr(node.settings[0])
            continue
        settings = (
            [place_of(node)]
            if node.op == "given"
            else [
                _position(each) if isinstance(each, IndexMap) else f"{each!r:.40}"
                for each in node.settings
            ]
        )
        names[node], shape = (
            f"n{len(lines)}",
            ", ".join(map(str, ["B"] * node.has_rows + [*node.shape])),
        )
        arguments = ", ".join([*(names[arg] for arg in node.args), *settings])
        lines.append(f"{names[node]}: ({shape}) = {node.op}({arguments})")
    return "\n".join(
        lines + [f"{place_of(w.target)} {'+' * w.adds}= {names[w.node]}" for w in recurrence.writes]
    )
