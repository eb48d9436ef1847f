"""`torch.nn.LSTM` and `torch.nn.GRU`, computed by numbakit on the CPU."""

from numbakit.core.extras import require

require("torch", extra="torch")

from numbakit.torch._modules import GRU, LSTM  # noqa: E402

__all__ = ["GRU", "LSTM"]
