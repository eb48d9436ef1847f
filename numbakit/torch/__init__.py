"""PyTorch's recurrent modules, and step functions as modules, computed by numbakit on the CPU."""

from numbakit.core.extras import require

require("torch", extra="torch")

from numbakit.torch._modules import GRU, LSTM, RNN  # noqa: E402
from numbakit.torch._recurrent import Recurrent  # noqa: E402

__all__ = ["GRU", "LSTM", "RNN", "Recurrent"]
