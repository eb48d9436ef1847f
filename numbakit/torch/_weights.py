"""Keeping one of our layers up to date with a module's parameters."""

import copy
from typing import NamedTuple

import numpy as np

from numbakit.formats.reading import LAYERS, Loaded


class _Packed(NamedTuple):
    layer: Loaded
    layout: list[tuple[str, tuple[int, ...], np.dtype]]
    contents: list[bytearray] | None  # of the arrays that it was packed from


class Packer:
    """Threads may share one: a layer that it has given out never changes.

    A write through `.data` or NumPy leaves no trace on a tensor, so only the values can tell that
    a layer is still current.
    """

    def __init__(self) -> None:
        self._last: _Packed | None = None

    def layer(self, kind: str, weights: dict[str, np.ndarray], is_training: bool) -> Loaded:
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
            layer = LAYERS[kind].from_state_dict(weights)
        self._last = _Packed(layer, layout, contents)
        return layer
