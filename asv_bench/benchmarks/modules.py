"""Driving a PyTorch module, whether torch.nn's or ours. Only calling these needs PyTorch."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np


def with_weights(kind: type, weights: Mapping[str, np.ndarray]) -> Any:
    import torch

    sizes = weights["weight_ih_l0"].shape[1], weights["weight_hh_l0"].shape[1]
    directions = 1 + ("weight_ih_l0_reverse" in weights)
    module = kind(*sizes, len(weights) // 4 // directions, bidirectional=directions > 1)
    module.load_state_dict({key: torch.from_numpy(value) for key, value in weights.items()})
    return module


def training_step(module: Any, x: np.ndarray, dy: np.ndarray) -> Callable[[], Any]:
    import torch

    inputs, seed = torch.tensor(x, requires_grad=True), torch.as_tensor(dy)
    return lambda: torch.autograd.grad(module(inputs)[0], [inputs, *module.parameters()], seed)[0]
