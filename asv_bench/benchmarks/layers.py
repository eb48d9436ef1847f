"""Workloads for the recurrent layers and the block ops. Sizes are (T, B, I, H)."""

import functools
from typing import Any

import numpy as np

import numbakit as nk

from .workloads import Shape, Weights, Workload, random_floats


def _layer_data(cell: str, sizes: Shape, **options: Any) -> tuple[str, Weights, np.ndarray]:
    weights = getattr(nk, cell)(*sizes[2:], **options, rng=0).state_dict()
    return cell, weights, random_floats(*sizes[:3])


def _flops(cell: str, sizes: Shape) -> int:
    steps, batch, inputs, hidden = sizes
    return (8 if "LSTM" in cell else 6) * steps * batch * hidden * (inputs + hidden)


def inference(cell: str, sizes: Shape) -> Workload:
    data = functools.partial(_layer_data, cell, sizes)
    return Workload(f"{cell} {sizes}", "layer", data, flops=_flops(cell, sizes))


def int8_inference(cell: str, sizes: Shape) -> Workload:
    """Its rivals are the peers' int8 and float32, which agree only as far as int8 is right."""
    name = f"{cell} int8 {sizes}"
    return inference(cell, sizes)._replace(name=name, job="int8_layer", tolerance=0.1)


def training(cell: str, sizes: Shape) -> Workload:
    def data() -> tuple[Any, ...]:
        return *_layer_data(cell, sizes), random_floats(*sizes[:2], sizes[3])[::-1].copy()

    return Workload(f"{cell} training {sizes}", "training", data, flops=3 * _flops(cell, sizes))


def module_training(cell: str, sizes: Shape) -> Workload:
    """`training` through `numbakit.torch`, whose only rival is the module that it replaces."""
    name = f"torch {cell} training {sizes}"
    return training(cell, sizes)._replace(name=name, job="module_training")


def one_step(cell: str, inputs: int, hidden: int) -> Workload:
    def data() -> tuple[Any, ...]:
        return *_layer_data(cell, sizes)[:2], random_floats(1, inputs)

    sizes = 1, 1, inputs, hidden
    return Workload(
        f"{cell} one step {inputs} -> {hidden}", "one_step", data, flops=_flops(cell, sizes)
    )


def stack(cell: str, sizes: Shape) -> Workload:
    def data() -> tuple[Any, ...]:
        return *_layer_data(cell, sizes, num_layers=3, bidirectional=True), None

    flops = 2 * _flops(cell, sizes) + 4 * _flops(cell, (*sizes[:2], 2 * sizes[3], sizes[3]))
    return Workload(
        f"{cell} 3 layers, bidirectional {sizes}", "layer_with_options", data, flops=flops
    )


def ragged(cell: str, sizes: Shape) -> Workload:
    """Lengths spread evenly from 1 to T, so that half of the batch is padding."""

    def data() -> tuple[Any, ...]:
        lengths = np.linspace(1, sizes[0], sizes[1]).round().astype(int)
        return *_layer_data(cell, sizes), np.random.default_rng(4).permutation(lengths)

    name, flops = f"{cell} half padding {sizes}", _flops(cell, sizes) // 2
    return Workload(name, "layer_with_options", data, flops=flops)


def block_op(op: str, sizes: Shape) -> Workload:
    steps, batch, inputs, hidden = sizes

    def data() -> tuple[Any, ...]:
        def matrix(gates: int) -> np.ndarray:
            return random_floats(inputs + hidden, gates * hidden) / np.float32(hidden**0.5)

        given: dict[str, Any] = {
            "x": random_floats(batch, inputs),
            "h_prev": random_floats(batch, hidden),
        }
        if op == "GRUBlockCell":
            biases = {"b_ru": random_floats(2 * hidden), "b_c": random_floats(hidden)}
            return op, given | {"w_ru": matrix(2), "w_c": matrix(1)} | biases
        if op == "BlockLSTM":
            given |= {"seq_len_max": np.int64(steps), "x": random_floats(steps, batch, inputs)}
        given |= dict.fromkeys(["wci", "wcf", "wco"], random_floats(hidden))
        return op, given | {
            "cs_prev": given["h_prev"],
            "w": matrix(4),
            "b": random_floats(4 * hidden),
        }

    return Workload(f"{op} {sizes}", "block_op", data, flops=_flops(op, sizes))
