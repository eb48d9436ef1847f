"""Fast tensor kernels and recurrent layers for NumPy and Numba, without a framework."""

from numbakit import njit  # noqa: F401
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
