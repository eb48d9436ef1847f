import functools
import itertools
import warnings
from typing import Any

import numpy as np
import torch

from asv_bench.benchmarks import modules
from asv_bench.benchmarks.copies import ranges_of, tiles_of
from asv_bench.benchmarks.workloads import Call, Points, Shape, Weights

VERSION = torch.__version__
timing_context = torch.inference_mode


def gather(table: np.ndarray, draws: list[np.ndarray], axis: int) -> Call:
    tensor, fresh = torch.as_tensor(table), itertools.cycle(map(torch.as_tensor, draws))
    return lambda: torch.index_select(tensor, axis, next(fresh))


def gather_grad(grad: np.ndarray, indices: np.ndarray, shape: tuple[int, int]) -> list[Call]:
    rows, at = torch.as_tensor(grad), torch.as_tensor(indices)
    return [
        lambda: torch.zeros(shape).index_add_(0, at, rows),
        lambda: torch.ops.aten.embedding_dense_backward(rows, at, shape[0], -1, False),
    ]


def gather_reduce(table: Any, draws: list[Any], offsets: Any, reduce: str, weights: Any) -> Call:
    tensor, fresh = torch.as_tensor(table), itertools.cycle(map(torch.as_tensor, draws))
    bag = functools.partial(
        torch.nn.functional.embedding_bag,
        offsets=torch.as_tensor(offsets),
        mode=reduce,
        per_sample_weights=None if weights is None else torch.as_tensor(weights),
        include_last_offset=True,
    )
    return lambda: bag(next(fresh), tensor)


def scatter_max(target: np.ndarray, indices: np.ndarray, updates: np.ndarray) -> Call:
    own, values = torch.tensor(target), torch.as_tensor(updates)
    at = torch.as_tensor(indices)[:, None].expand_as(values)
    return lambda: own.scatter_reduce_(0, at, values, "amax")


def gather_points(grid: np.ndarray, points: Points) -> Call:
    tensor, at = torch.as_tensor(grid), tuple(map(torch.as_tensor, points))
    return lambda: tensor[at]


def add_points(grid: np.ndarray, points: Points, updates: np.ndarray) -> Call:
    own, at = torch.tensor(grid), tuple(map(torch.as_tensor, points))
    return functools.partial(own.index_put_, at, torch.as_tensor(updates), accumulate=True)


def strided_slice(x: np.ndarray, key: Any, order: Shape) -> Call:
    view = torch.as_tensor(x).permute(order)
    ranges = ranges_of(key, view.shape)
    if flipped := [axis for axis, chosen in enumerate(ranges) if chosen.step < 0]:
        rising = tuple(slice(min(r), max(r) + 1, abs(r.step)) for r in ranges)  # its only steps
        return lambda: view[rising].flip(flipped).contiguous()
    return lambda: view[key].clone(memory_format=torch.contiguous_format)


def slice_grad(grad: np.ndarray, key: Any, shape: Shape) -> Call:
    values = torch.as_tensor(grad)

    def call() -> torch.Tensor:
        result = torch.zeros(shape)
        result[key] = values
        return result

    return call


def slice_assign(x: np.ndarray, key: Any, value: np.ndarray) -> Call:
    target, values = torch.tensor(x), torch.as_tensor(value)
    return lambda: target.__setitem__(key, values) or target


def tile(x: np.ndarray, multiples: Shape) -> Call:
    tensor = torch.as_tensor(x)
    return lambda: tensor.repeat(multiples)


def tile_grad(grad: np.ndarray, multiples: Shape, shape: Shape) -> Call:
    view, axes = tiles_of(grad, multiples, shape)
    tensor = torch.as_tensor(view)
    return lambda: tensor.sum(axes)


def split(x: np.ndarray, num: int, axis: int) -> Call:
    tensor = torch.as_tensor(x)
    return lambda: torch.split_copy(tensor, x.shape[axis] // num, axis)


def concat(parts: list[np.ndarray], axis: int) -> Call:
    tensors = list(map(torch.as_tensor, parts))
    return lambda: torch.cat(tensors, axis)


def gemm(a: np.ndarray, b: np.ndarray) -> Call:
    left, right = torch.as_tensor(a), torch.as_tensor(b)
    return lambda: left @ right


def _module(cell: str, weights: Weights) -> torch.nn.Module:
    return modules.with_weights(getattr(torch.nn, cell), weights)


def layer(cell: str, weights: Weights, x: np.ndarray) -> Call:
    module, inputs = _module(cell, weights), torch.as_tensor(x)
    return lambda: module(inputs)[0]


def quantized(cell: str, weights: Weights) -> torch.nn.Module:
    model = torch.nn.Sequential(_module(cell, weights))  # only a submodule is replaced
    with warnings.catch_warnings(action="ignore"):  # that it is deprecated
        return torch.ao.quantization.quantize_dynamic(model, dtype=torch.qint8)[0]


def int8_layer(cell: str, weights: Weights, x: np.ndarray) -> Call:
    module, inputs = quantized(cell, weights), torch.as_tensor(x)
    return lambda: module(inputs)[0]


def layer_with_options(cell: str, weights: Weights, x: np.ndarray, lengths: Any) -> Call:
    if lengths is None:
        return layer(cell, weights, x)
    module, inputs, counts = _module(cell, weights), torch.as_tensor(x), torch.from_numpy(lengths)

    def call() -> torch.Tensor:
        packed = torch.nn.utils.rnn.pack_padded_sequence(inputs, counts, enforce_sorted=False)
        return torch.nn.utils.rnn.pad_packed_sequence(module(packed)[0])[0]

    return call


def training(cell: str, weights: Weights, x: np.ndarray, dy: np.ndarray) -> Call:
    return modules.training_step(_module(cell, weights), x, dy)


module_training = training


def one_step(cell: str, weights: Weights, x: np.ndarray) -> Call:
    module = getattr(torch.nn, f"{cell}Cell")(x.shape[1], weights["weight_hh_l0"].shape[1])
    module.load_state_dict({key[:-3]: torch.as_tensor(value) for key, value in weights.items()})
    inputs, state = torch.as_tensor(x), None

    def call() -> torch.Tensor:
        nonlocal state
        state = module(inputs, state)
        return state[0] if cell == "LSTM" else state

    return call
