"""What depends on weights alone. NumPy computes it, once for each set of weights."""

from collections.abc import Mapping, Sequence

import numpy as np

from numbakit.backends.copying import copy_of
from numbakit.backends.interface import Backend
from numbakit.cells.graph import Kind, Node, ordered
from numbakit.cells.maps import IndexMap, whole
from numbakit.cells.program import Program
from numbakit.cells.recurrence import VECTORS
from numbakit.core.host import Array

_ON_ANY_DEVICE = {  # with views, all that the built-in layers need
    "add": lambda node, a, b: a + b,
    "concatenate": lambda node, *parts: np.concatenate(parts, *node.settings),
}


class Derived:
    """An engine's `Weights`. `known` has the values of some leaves."""

    def __init__(self, backend: Backend, dtype: np.dtype, known: Mapping[Node, Array]) -> None:
        self._backend, self.dtype, self._values = backend, dtype, dict(known)
        self.weight_dtype = dtype

    def scales_of(self, node: Node) -> None:
        return None

    def given(self, more: Mapping[Node, Array]) -> "Derived":
        return Derived(self._backend, self.dtype, self._values.copy() | dict(more))

    def value_of(self, node: Node) -> Array:
        if (value := self._values.get(node)) is None:
            for each in ordered([node], self._values.__contains__):
                if each not in self._values:
                    self._values[each] = self._computed(each)
        return self._values[node] if value is None else value

    def _computed(self, node: Node) -> Array:
        backend, args = self._backend, [self._values[arg] for arg in node.args]
        if node.kind is Kind.LEAF:
            return backend.from_host(np.full(node.shape, node.settings[0], self.dtype))
        if node.op == "view":
            return self._view(node)
        if backend.is_asynchronous and node.op in _ON_ANY_DEVICE:
            return _ON_ANY_DEVICE[node.op](node, *args)
        with np.errstate(all="ignore"):  # as in the kernels
            value = node.primitive.on_arrays(node, *map(backend.to_host, args))
        return backend.from_host(np.asarray(value, self.dtype))

    def _view(self, node: Node) -> Array:
        """In the memory of the first array that it comes from, where one map can say that."""
        (source,), (at,) = node.args, node.settings
        while source.op == "view" and (inner := at.through(source.settings[0])):
            (source,), at = source.args, inner
        array = self._values[source]
        if not array.flags.c_contiguous:
            turned = whole(array.shape[::-1])
            inner = array.T.flags.c_contiguous and at.through(turned.with_axes(turned.axes[::-1]))
            array, at = (array.T, inner) if inner else (array.copy(), at)
        return _strided(array, at)

    def vectors_of(self, program: Program) -> Array:
        row = self._backend.aligned_empty((program.widths[VECTORS],), self.dtype)
        for offset, node in program.vectors:
            row[offset : offset + node.size].reshape(node.shape)[...] = self.value_of(node)
        return row

    def fresh_values(self, nodes: Sequence[Node]) -> list[Array]:
        """For gradients: contiguous arrays that share no memory."""
        arrays, taken = [], set()
        for node in nodes:
            array = self.value_of(node)
            while node.op == "view":
                node = node.args[0]
            flags = array.flags
            is_shared = node in taken or node.op == "number"  # the layer may hold the same zeros
            is_free = not is_shared and flags.c_contiguous and getattr(flags, "writeable", True)
            arrays.append(array if is_free else copy_of(self._backend, array))
            taken.add(node)
        return arrays


def _strided(contiguous: Array, at: IndexMap) -> Array:
    size = contiguous.itemsize
    offset, strides = at.offset * size, tuple([stride * size for stride in at.strides])
    if isinstance(contiguous, np.ndarray):
        return np.ndarray(at.shape, contiguous.dtype, contiguous, offset, strides)
    return contiguous.at(offset, at.shape, strides)
