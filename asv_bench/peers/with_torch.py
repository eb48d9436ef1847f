import itertools

import numpy as np
import torch

from asv_bench.benchmarks.workloads import Call

VERSION = torch.__version__
timing_context = torch.inference_mode


def gather(table: np.ndarray, draws: list[np.ndarray], axis: int) -> Call:
    tensor, fresh = torch.from_numpy(table), itertools.cycle(map(torch.from_numpy, draws))
    return lambda: torch.index_select(tensor, axis, next(fresh))


def gather_grad(grad: np.ndarray, indices: np.ndarray, shape: tuple[int, int]) -> list[Call]:
    rows, at = torch.from_numpy(grad), torch.from_numpy(indices)
    return [
        lambda: torch.zeros(shape).index_add_(0, at, rows),
        lambda: torch.ops.aten.embedding_dense_backward(rows, at, shape[0], -1, False),
    ]


def _layer(weights: dict[str, np.ndarray]) -> torch.nn.LSTM:
    layer = torch.nn.LSTM(weights["weight_ih_l0"].shape[1], weights["weight_hh_l0"].shape[1])
    layer.load_state_dict({key: torch.from_numpy(value) for key, value in weights.items()})
    return layer


def lstm(weights: dict[str, np.ndarray], x: np.ndarray) -> Call:
    layer, inputs = _layer(weights), torch.from_numpy(x)
    return lambda: layer(inputs)[0]


def lstm_training(weights: dict[str, np.ndarray], x: np.ndarray, dy: np.ndarray) -> Call:
    layer, inputs, seed = _layer(weights), torch.tensor(x, requires_grad=True), torch.from_numpy(dy)
    return lambda: torch.autograd.grad(layer(inputs)[0], [inputs, *layer.parameters()], seed)[0]
