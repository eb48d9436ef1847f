"""How a user holds a step's inputs, state or outputs: as one array, a tuple, a dict or None."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from numbakit.cells.maps import Shape
from numbakit.core.lazy import lazy


@dataclass(frozen=True)
class Structure:
    kind: Any  # `np.ndarray` for one array; else `tuple`, `dict` or None
    keys: tuple[Any, ...]
    shapes: tuple[Shape, ...]  # of a row of each array

    @classmethod
    def of_one(cls, size: int | Shape) -> "Structure":
        return cls(np.ndarray, (None,), (shape_of(size),))

    @classmethod
    def of_several(cls, sizes: Mapping[Any, Any] | Sequence[Any]) -> "Structure":
        if isinstance(sizes, Mapping):
            return cls(dict, tuple(sizes), tuple(map(shape_of, sizes.values())))
        return cls(tuple, tuple(range(len(sizes))), tuple(map(shape_of, sizes)))

    @lazy
    def is_one(self) -> bool:
        return self.kind is np.ndarray

    @lazy
    def sizes(self) -> Shape:
        """Of a row of each array."""
        return tuple(map(math.prod, self.shapes))

    @property
    def size(self) -> int:
        return sum(self.sizes)

    def joined(self, parts: Sequence[Any]) -> Any:
        if self.is_one:
            return parts[0]
        if self.kind is tuple:
            return tuple(parts)
        return self.kind and dict(zip(self.keys, parts, strict=True))

    def parts(self, value: Any, name: str, may_lack: bool = False) -> Sequence[Any]:
        """Its arrays. If it `may_lack` some or all, None stands for them."""
        if self.is_one:
            return (value,)
        if value is None and (may_lack or self.kind is None):
            return (None,) * len(self.keys)
        if self.kind is tuple and isinstance(value, tuple | list) and len(value) == len(self.keys):
            return value
        if self.kind is dict and isinstance(value, Mapping):
            lacking = [] if may_lack else [key for key in self.keys if key not in value]
            if lacking or value.keys() - self.keys:
                raise ValueError(f"{name} must have the keys {list(self.keys)}, not {list(value)}")
            return [value.get(key) for key in self.keys]
        names = f"({', '.join(self.keys)})" if self._has_names else f"of {len(self.keys)}"
        wanted = {tuple: f"a tuple {names}", dict: f"a dict of {list(self.keys)}"}
        choices = filter(None, (wanted.get(self.kind), "None" * (may_lack or not self.kind)))
        count = f" of {len(value)}" if isinstance(value, tuple | list) else ""
        raise TypeError(f"{name} must be {' or '.join(choices)}, not {type(value).__name__}{count}")

    @property
    def _has_names(self) -> bool:
        """A built-in layer's state is a tuple whose members have them."""
        return self.kind is tuple and str in map(type, self.keys)

    def label(self, name: str, n: int) -> str:
        if self._has_names:
            return f"{name}'s {self.keys[n]}"
        return name if self.is_one else f"{name}[{self.keys[n]!r}]"


def shape_of(size: int | Shape) -> Shape:
    return (size,) if isinstance(size, int) else size


def arrays_in(value: Any) -> Sequence[Any]:
    """Whatever may be an array in a structure, before any check."""
    if isinstance(value, Mapping):
        return list(value.values())
    return value if isinstance(value, tuple | list) else (value,)
