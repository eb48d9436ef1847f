"""Keeping one of our layers up to date with a module's parameters."""

import copy
import weakref
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from numbakit.rnn.layer import Layer

Make = Callable[[dict[str, np.ndarray]], Layer]


class _Packed(NamedTuple):
    layer: Layer
    layout: list[tuple[str, tuple[int, ...], np.dtype]]
    contents: list[bytearray] | None  # of the arrays that it was packed from


class Packer:
    """Threads may share one: a layer that it has given out never changes.

    A write through `.data` or NumPy leaves no trace on a tensor, so only the values can tell that
    a layer is still current.
    """

    def __init__(self) -> None:
        self._last: _Packed | None = None

    def layer(self, make: Make, weights: dict[str, np.ndarray], is_training: bool) -> Layer:
        """Training repacks without comparing, since its weights change at every step."""
        last, contents = self._last, None
        layout = [(key, array.shape, array.dtype) for key, array in weights.items()]
        if last and last.layout != layout:
            last = None
        if not is_training:
            views = [np.ascontiguousarray(array).data for array in weights.values()]
            if last and last.contents == views:  # a bytearray compares by memcmp
                return last.layer
            contents = list(map(bytearray, views))
        if last:
            layer = copy.copy(last.layer)  # which shares its working memory
            layer.load_state_dict(weights)
        else:
            layer = make(weights)
        self._last = _Packed(layer, layout, contents)
        return layer


# Kept outside the modules, so that copies, pickles and state dicts are PyTorch's own.
# A `WeakKeyDictionary` would forget a module in Python code, which can swallow Ctrl-C.
_PACKERS: dict[weakref.ref[Any], dict[Any, Packer]] = {}


def packers_of(module: Any) -> dict[Any, Packer]:
    return _PACKERS.setdefault(weakref.ref(module, _PACKERS.pop), defaultdict(Packer))
