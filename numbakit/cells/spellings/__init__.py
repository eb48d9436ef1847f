"""NumPy's functions in terms of the primitives. A spelling needs no gradient and no code."""

from numbakit.cells.spellings import (
    contractions,
    elementwise,
    indexing,
    matrices,
    moves,
    neighbours,
    reductions,
)

__all__ = [
    "contractions",
    "elementwise",
    "indexing",
    "matrices",
    "moves",
    "neighbours",
    "reductions",
]
