"""What depends on weights alone. NumPy computes it, once for each set of weights."""

from collections.abc import Mapping, Sequence

import numpy as np

from numbakit.backends.copying import copy_of
from numbakit.backends.interface import Backend
from numbakit.cells.graph import Node
from numbakit.cells.maps import IndexMap, whole
from numbakit.cells.program import Program
from numbakit.cells.recurrence import VECTORS
from numbakit.core.host import Array

_ON_ANY_DEVICE = {  # with views, all that the built-in layers need
    "add": lambda node, a, b: a + b,
    "concatenate": lambda node, *parts: np.concatenate(parts, *node.settings),
}


def _recipe_of(node: Node) -> tuple[tuple[Node, ...], IndexMap | None]:
    """What it is computed from. A view goes by one map to the first array that it can."""
    if "recipe" not in node.__dict__:  # it is needed again for each set of weights
        args, at = node.args, node.settings[0] if node.op == "view" else None
        while at and args[0].op == "view" and (inner := at.through(args[0].settings[0])):
            args, at = args[0].args, inner
        node.__dict__["recipe"] = args, at
    return node.__dict__["recipe"]


class Derived:
    """An engine's `Weights`. `known` has the values of some leaves."""

    def __init__(self, backend: Backend, dtype: np.dtype, known: Mapping[Node, Array]) -> None:
        self._backend, self.dtype, self.weight_dtype = backend, dtype, dtype
        self._values = {node.digest: value for node, value in known.items()}  # quicker to hash

    def scales_of(self, node: Node) -> None:
        return None

    def given(self, more: Mapping[Node, Array]) -> "Derived":
        other = Derived(self._backend, self.dtype, more)
        other._values |= self._values
        return other

    def value_of(self, node: Node) -> Array:
        values = self._values
        waiting = [] if node.digest in values else [node]
        while waiting:
            if (each := waiting.pop()).digest not in values:
                args, at = _recipe_of(each)
                if missing := [arg for arg in args if arg.digest not in values]:
                    waiting += each, *missing
                else:
                    arrays = [values[arg.digest] for arg in args]
                    values[each.digest] = (
                        _view(arrays[0], at) if at else self._computed(each, arrays)
                    )
        return values[node.digest]

    def _computed(self, node: Node, args: list[Array]) -> Array:
        backend = self._backend
        if not args:
            return backend.from_host(np.full(node.shape, node.settings[0], self.dtype))
        if backend.is_asynchronous and node.op in _ON_ANY_DEVICE:
            return _ON_ANY_DEVICE[node.op](node, *args)
        with np.errstate(all="ignore"):  # as in the kernels
            value = node.primitive.on_arrays(node, *map(backend.to_host, args))
        return backend.from_host(np.asarray(value, self.dtype))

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


def _view(array: Array, at: IndexMap) -> Array:
    if not array.flags.c_contiguous:
        turned = whole(array.shape[::-1])
        inner = array.T.flags.c_contiguous and at.through(turned.with_axes(turned.axes[::-1]))
        array, at = (array.T, inner) if inner else (array.copy(), at)
    size = array.itemsize
    offset, strides = at.offset * size, tuple([stride * size for stride in at.strides])
    if type(array) is np.ndarray:
        return np.ndarray(at.shape, array.dtype, array, offset, strides)
    return array.at(offset, at.shape, strides)
