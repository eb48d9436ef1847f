"""Fast tensor kernels and recurrent layers for NumPy and Numba, without a framework."""

from numbakit.ops.gather import gather, gather_grad, scatter_add
from numbakit.ops.gemm import gemm
from numbakit.rnn.layers import LSTM

__version__ = "0.1.0"
__all__ = ["LSTM", "gather", "gather_grad", "gemm", "scatter_add"]
