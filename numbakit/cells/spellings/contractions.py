"""`@`, `dot` and `einsum`. Each becomes products with a matrix of weights, or sums of products."""

import collections
import itertools
import math
import re
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from numbakit.cells import graph
from numbakit.cells.graph import Node, folded, joined, product, reshaped, sliced
from numbakit.cells.maps import IndexMap, whole
from numbakit.cells.spellings.elementwise import arithmetic_result
from numbakit.cells.standins import Trace, Value, refuse, refuse_across_rows, shapes_of, spells

Labels = Sequence[Hashable]  # one for each axis
_LEAST_MATRIX, _MOST_MATRICES = 64, 64  # a stack of weights is worth a product each


class _Term(NamedTuple):
    node: Node
    labels: Labels

    @property
    def sizes(self) -> dict[Hashable, int]:
        return dict(zip(self.labels, self.node.shape, strict=True))

    def along(self, labels: Labels, sizes: dict[Hashable, int]) -> Node:
        """With these axes: broadcast along any that it lacks, and the diagonal of any repeated."""
        axes = list(zip(self.labels, whole(self.node.shape).axes, strict=True))
        strides = (sum(s for own, (n, s) in axes if own == label and n > 1) for label in labels)
        return graph.viewed(
            self.node, IndexMap(tuple(sizes[each] for each in labels), tuple(strides))
        )

    def summed_to(self, wanted: Labels) -> "_Term":
        kept = [label for label in self.labels if label in wanted]
        axes = [axis for axis, label in enumerate(self.labels) if label not in wanted]
        shape = tuple(self.sizes[label] for label in kept)
        return _Term(reshaped(folded("sum", self.node, axes), shape), kept)


def _contracted(a: _Term, b: _Term, wanted: Labels) -> _Term:
    a, b = a.summed_to([*wanted, *b.labels]), b.summed_to([*wanted, *a.labels])
    if b.node.has_rows and not a.node.has_rows:
        a, b = b, a
    sizes, shared = a.sizes | b.sizes, [label for label in a.labels if label in b.labels]
    batch, inner = [n for n in shared if n in wanted], [n for n in shared if n not in wanted]
    lines, columns = ([n for n in each.labels if n not in shared] for each in (a, b))
    count, depth, width = (math.prod(sizes[n] for n in each) for each in (batch, inner, columns))
    is_worthwhile = count <= _MOST_MATRICES and width > 1 and depth * width >= _LEAST_MATRIX
    if b.node.has_rows or not inner or (count != 1 and not (count and is_worthwhile)):
        order = _loop_order(a, b, inner)
        return _Term(a.along(order, sizes) * b.along(order, sizes), order).summed_to(wanted)
    line_shape = tuple(sizes[label] for label in lines)
    operands = reshaped(a.along([*batch, *lines, *inner], sizes), (count, *line_shape, depth))
    matrices = reshaped(b.along([*batch, *inner, *columns], sizes), (count, depth, width))
    results = [
        reshaped(product(_item(operands, n), _item(matrices, n)), (1, *line_shape, width))
        for n in range(count)
    ]
    labels = [*batch, *lines, *columns]
    return _Term(reshaped(joined(results, 0), tuple(sizes[label] for label in labels)), labels)


def _item(node: Node, n: int) -> Node:
    return reshaped(sliced(node, n, n + 1, 0), node.shape[1:])


def _loop_order(a: _Term, b: _Term, inner: Labels) -> Labels:
    """The larger is read in its own order, and the last axis is contiguous in whatever has it."""
    small, large = sorted([b, a], key=lambda term: term.node.size)
    order = [label for label in small.labels if label not in large.labels] + list(large.labels)
    if inner and order[-1] in inner and small.labels[-1] not in large.labels:
        order.append(order.pop(order.index(small.labels[-1])))
    return order


def _einsum(name: str, values: list[Value], labels: list[Labels], result: Labels) -> Value:
    firsts = {own[0] for value, own in zip(values, labels, strict=True) if value.has_rows}
    sizes: dict[Hashable, int] = {}
    for value, own in zip(values, labels, strict=True):
        for label, size in zip(own[value.has_rows :], value.row_shape, strict=True):
            if label in firsts and size != 1:
                refuse_across_rows(f"{name} of the shapes {shapes_of(values)}")
            if size != 1 and sizes.get(label, 1) not in (1, size):
                raise ValueError(f"the shapes {shapes_of(values)} do not fit this {name}")
            sizes[label] = size if size != 1 else sizes.get(label, 1)
    if firsts and firsts != set(result[:1]):
        refuse_across_rows(f"{name} of the shapes {shapes_of(values)}")
    result, terms = result[len(firsts) :], []
    for value, own in zip(values, labels, strict=True):
        term = _Term(value.node, own[value.has_rows :])
        kept = [n for n, size in term.sizes.items() if n not in firsts and size == sizes[n]]
        terms.append(_Term(term.along(kept, sizes), kept))
    total = terms[0]
    for n, term in enumerate(terms[1:], 2):
        total = _contracted(
            total, term, [*result, *itertools.chain(*(t.labels for t in terms[n:]))]
        )
    dtype = np.result_type(*(value.dtype for value in values))
    return arithmetic_result(values[0].owner, total.summed_to(result).along(result, sizes), dtype)


@spells(np.einsum)
def _by_subscripts(trace: Trace, subscripts: Any, *operands: Any, optimize: Any = False) -> Value:
    if not isinstance(subscripts, str):
        refuse("einsum with lists of axes", "give its subscripts as a string")
    values = list(map(trace.value_of, operands))
    np.einsum(subscripts, *(np.ones((1,) * value.ndim) for value in values))  # checks the text
    inputs, arrow, output = subscripts.replace(" ", "").partition("->")

    def labels_of(text: str, rank: int) -> list[Hashable]:
        """Those of an ellipsis count from the end, as in broadcasting."""
        before, _, after = text.partition("...")
        return [*before, *range(len(before + after) - rank, 0), *after]

    labels = [labels_of(text, v.ndim) for text, v in zip(inputs.split(","), values, strict=True)]
    if not arrow:
        counts = collections.Counter(re.findall("[a-zA-Z]", inputs))
        output = "..." + "".join(sorted(label for label in counts if counts[label] == 1))
    unnamed = {label for own in labels for label in own if type(label) is int}
    rank = len(output.replace("...", "")) + len(unnamed)
    return _einsum("einsum", values, list(labels), labels_of(output, rank))


def _multiplied(name: str, values: list[Value], stacks: list[Labels], both: Labels) -> Value:
    """Matrices or vectors. `stacks` label the axes before theirs, and `both` the result's."""
    a, b = values
    lines, columns = ["line"] * (a.ndim > 1), ["column"] * (b.ndim > 1)
    if not (a.ndim and b.ndim):
        raise ValueError(f"the shapes {shapes_of(values)} cannot be multiplied as matrices")
    depths = a.shape[-1], b.shape[-1 - len(columns)]
    if all(type(depth) is int for depth in depths) and depths[0] != depths[1]:
        raise ValueError(f"the shapes {shapes_of(values)} cannot be multiplied as matrices")
    labels: list[Labels] = [[*stacks[0], *lines, "depth"], [*stacks[1], "depth", *columns]]
    order = [*both, *lines] if name == "matmul" else [*stacks[0], *lines, *stacks[1]]
    return _einsum(name, values, labels, order + columns)


@spells("matmul")
def _matmul(trace: Trace, _: Any, *operands: Any) -> Value:
    values = list(map(trace.value_of, operands))
    stacks: list[Labels] = [range(2 - value.ndim, 0) for value in values]
    return _multiplied("matmul", values, stacks, max(stacks, key=len))


@spells(np.dot)
def _dot(trace: Trace, a: Any, b: Any) -> Any:
    values = list(map(trace.value_of, (a, b)))
    if not all(value.ndim for value in values):
        return values[0] * values[1]
    stacks: list[Labels] = [[(n, k) for k in range(v.ndim - 2)] for n, v in enumerate(values)]
    return _multiplied("dot", values, stacks, ())


@spells(np.outer)
def _outer(trace: Trace, a: Any, b: Any) -> Any:
    a, b = map(trace.value_of, (a, b))
    if a.has_rows or b.has_rows:
        refuse("outer across the batch's axis", "write a[..., :, None] * b[..., None, :]")
    return a.reshape(-1, 1) * b.reshape(1, -1)
