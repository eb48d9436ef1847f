"""Fast tensor kernels and recurrent layers for NumPy and Numba, without a framework."""

import typing as _typing

from numbakit import njit  # noqa: F401
from numbakit.compiler.building import imported as _imported

__version__ = "0.1.0"
__all__ = [
    "GRU",
    "LSTM",
    "RNN",
    "Recurrent",
    "concat",
    "gather",
    "gather_grad",
    "gather_reduce",
    "gather_reduce_grad",
    "gemm",
    "load",
    "load_all",
    "load_arrays",
    "load_model",
    "scatter",
    "scatter_add",
    "slice_key",
    "split",
    "stop_gradient",
    "strided_slice",
    "strided_slice_assign",
    "strided_slice_grad",
    "tile",
    "tile_grad",
]
# A module is imported when one of its names is first used.
_EXPORTS = {
    "cells.standins": ("stop_gradient",),
    "formats": ("load", "load_all", "load_arrays"),
    "models": ("load_model",),
    "ops.bags": ("gather_reduce", "gather_reduce_grad"),
    "ops.gather": ("gather", "gather_grad"),
    "ops.gemm": ("gemm",),
    "ops.keys": ("slice_key",),
    "ops.scatter": ("scatter", "scatter_add"),
    "ops.slicing": ("strided_slice", "strided_slice_assign", "strided_slice_grad"),
    "ops.split": ("concat", "split"),
    "ops.tile": ("tile", "tile_grad"),
    "rnn.built_in": ("GRU", "LSTM", "RNN"),
    "rnn.recurrent": ("Recurrent",),
}
_MODULES = {name: module for module, names in _EXPORTS.items() for name in names}
_PACKAGES = "formats", "models", "rnn"

if _typing.TYPE_CHECKING:
    from numbakit import formats, models, rnn  # noqa: F401
    from numbakit.cells.standins import stop_gradient
    from numbakit.formats import load, load_all, load_arrays
    from numbakit.models import load_model
    from numbakit.ops.bags import gather_reduce, gather_reduce_grad
    from numbakit.ops.gather import gather, gather_grad
    from numbakit.ops.gemm import gemm
    from numbakit.ops.keys import slice_key
    from numbakit.ops.scatter import scatter, scatter_add
    from numbakit.ops.slicing import strided_slice, strided_slice_assign, strided_slice_grad
    from numbakit.ops.split import concat, split
    from numbakit.ops.tile import tile, tile_grad
    from numbakit.rnn.built_in import GRU, LSTM, RNN
    from numbakit.rnn.recurrent import Recurrent
else:

    def __getattr__(name: str) -> _typing.Any:
        if name in _PACKAGES:
            return _imported(f"numbakit.{name}")
        if name not in _MODULES:
            raise AttributeError(f"module 'numbakit' has no attribute {name!r}")
        return globals().setdefault(name, getattr(_imported(f"numbakit.{_MODULES[name]}"), name))

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__, *_PACKAGES})
