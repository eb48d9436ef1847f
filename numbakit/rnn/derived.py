"""What depends on weights alone. NumPy computes it, once for each set of weights."""

import functools
from collections.abc import Mapping, Sequence

import numpy as np

from numbakit.backends.copying import copy_of
from numbakit.backends.interface import Backend
from numbakit.cells.graph import Node, fixed_value, ordered
from numbakit.cells.primitives import PRIMITIVES
from numbakit.cells.program import Program
from numbakit.cells.recurrence import VECTORS
from numbakit.core.host import Array

_VIEWS = {"slice", "transpose", "reshape", "broadcast"}
_ON_ANY_DEVICE = {*_VIEWS, "concatenate", "add"}  # all that the built-in layers need


@functools.lru_cache(maxsize=1024)
def _needed_for(node: Node) -> list[Node]:
    return ordered([node], lambda each: each.op in ("total", "outer"))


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
        values = self._values
        for each in () if node in values else _needed_for(node):
            if each not in values:
                values[each] = self._computed(each, [values[arg] for arg in each.args])
        return values[node]

    def _computed(self, node: Node, args: list[Array]) -> Array:
        backend = self._backend
        if not args:
            return backend.from_host(np.full(node.shape, fixed_value(node), self.dtype))
        compute = PRIMITIVES[node.op].on_arrays
        if node.op in _VIEWS or (backend.is_asynchronous and node.op in _ON_ANY_DEVICE):
            return args[0] + args[1] if node.op == "add" else compute(*args, *node.settings)
        with np.errstate(all="ignore"):  # as in the kernels
            value = compute(*map(backend.to_host, args), *node.settings)
        return backend.from_host(np.asarray(value, self.dtype))

    def vectors_of(self, program: Program) -> Array:
        row = self._backend.aligned_empty((program.widths[VECTORS],), self.dtype)
        for offset, node in program.vectors:
            row[offset : offset + node.width] = self.value_of(node)
        return row

    def fresh_values(self, nodes: Sequence[Node]) -> list[Array]:
        """For gradients: contiguous arrays that share no memory."""
        arrays, taken = [], set()
        for node in nodes:
            array = self.value_of(node)
            while node.op in _VIEWS:
                node = node.args[0]
            flags = array.flags
            is_shared = node in taken or node.op == "number"  # the layer may hold the same zeros
            is_free = not is_shared and flags.c_contiguous and getattr(flags, "writeable", True)
            arrays.append(array if is_free else copy_of(self._backend, array))
            taken.add(node)
        return arrays
