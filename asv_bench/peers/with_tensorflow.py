import itertools
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from asv_bench.benchmarks.copies import tiles_of
from asv_bench.benchmarks.workloads import Call, Points, Shape, Weights
from asv_bench.peers import bag_numbers

VERSION = tf.__version__


def gather(table: np.ndarray, draws: list[np.ndarray], axis: int) -> Call:
    params, along = tf.constant(table), tf.constant(axis)
    fresh = itertools.cycle([tf.constant(draw) for draw in draws])
    return lambda: tf.raw_ops.GatherV2(params=params, indices=next(fresh), axis=along)


def gather_grad(grad: np.ndarray, indices: np.ndarray, shape: tuple[int, int]) -> Call:
    rows, at, count = tf.constant(grad), tf.constant(indices), tf.constant(shape[0])
    return lambda: tf.raw_ops.UnsortedSegmentSum(data=rows, segment_ids=at, num_segments=count)


def gather_reduce(table: Any, draws: list[Any], offsets: Any, reduce: str, weights: Any) -> Any:
    if reduce == "max" or weights is not None:  # it would store the rows
        return []
    params, numbers = tf.constant(table), tf.constant(bag_numbers(offsets))
    fresh = itertools.cycle([tf.constant(draw) for draw in draws])
    fold = getattr(tf.sparse, f"segment_{reduce}")
    return lambda: fold(params, next(fresh), numbers, num_segments=len(offsets) - 1)


def scatter_max(target: np.ndarray, indices: np.ndarray, updates: np.ndarray) -> Call:
    given = tf.constant(target), tf.constant(indices[:, None]), tf.constant(updates)
    return lambda: tf.tensor_scatter_nd_max(*given)


def gather_points(grid: np.ndarray, points: Points) -> Call:
    params, at = tf.constant(grid), tf.constant(np.stack(points, 1))
    return lambda: tf.raw_ops.GatherNd(params=params, indices=at)


def add_points(grid: np.ndarray, points: Points, updates: np.ndarray) -> Call:
    given = tf.constant(grid), tf.constant(np.stack(points, 1)), tf.constant(updates)
    return lambda: tf.tensor_scatter_nd_add(*given)


def strided_slice(x: np.ndarray, key: Any, order: Shape) -> Call:
    tensor = tf.constant(x)
    return (lambda: tf.transpose(tensor, order)) if key is ... else lambda: tensor[key]


def tile(x: np.ndarray, multiples: Shape) -> Call:
    tensor, counts = tf.constant(x), tf.constant(multiples)
    return lambda: tf.raw_ops.Tile(input=tensor, multiples=counts)


def tile_grad(grad: np.ndarray, multiples: Shape, shape: Shape) -> list[Call]:
    view, axes = map(tf.constant, tiles_of(grad, multiples, shape))
    return [lambda: tf.reduce_sum(view, axes)] if view.ndim <= 8 else []  # its highest rank


def split(x: np.ndarray, num: int, axis: int) -> list[Call]:
    tensor, along = tf.constant(x), tf.constant(axis)
    # On the first axis it returns views, which is another job.
    return [lambda: tf.raw_ops.Split(axis=along, value=tensor, num_split=num)] if axis else []


def concat(parts: list[np.ndarray], axis: int) -> Call:
    tensors, along = list(map(tf.constant, parts)), tf.constant(axis)
    return lambda: tf.raw_ops.ConcatV2(values=tensors, axis=along)


def keras_model(path: Path, x: np.ndarray) -> list[Call]:
    """Under `tf.function`, with and without XLA."""
    model, tensor = tf.keras.models.load_model(path), tf.constant(x)
    functions = [tf.function(model, jit_compile=with_xla) for with_xla in (False, True)]
    return [lambda function=function: function(tensor) for function in functions]


def _block_inputs(weights: Weights, x: np.ndarray) -> dict[str, Any]:
    w_ih, w_hh, b_ih, b_hh = weights.values()
    state, peephole = tf.zeros((x.shape[1], w_hh.shape[1])), tf.zeros(w_hh.shape[1])
    return {
        "seq_len_max": tf.constant(len(x), tf.int64),
        "x": tf.constant(x),
        "w": tf.constant(np.hstack([w_ih, w_hh]).T),
        "b": tf.constant(b_ih + b_hh),
        "use_peephole": False,
        **dict.fromkeys(["cs_prev", "h_prev"], state),
        **dict.fromkeys(["wci", "wcf", "wco"], peephole),
    }


def block_op(op: str, arguments: dict[str, Any]) -> Call:
    function, inputs = getattr(tf.raw_ops, op), {k: tf.constant(v) for k, v in arguments.items()}
    return lambda: function(**inputs).h


def layer(cell: str, weights: Weights, x: np.ndarray) -> list[Call]:
    if cell != "LSTM":  # its fused GRU is a single step, of the other form
        return []
    inputs = _block_inputs(weights, x)
    return [lambda: tf.raw_ops.BlockLSTMV2(**inputs).h]


def training(cell: str, weights: Weights, x: np.ndarray, dy: np.ndarray) -> list[Call]:
    if cell != "LSTM":
        return []
    inputs = _block_inputs(weights, x)
    seeds = {"h_grad": tf.constant(dy), "cs_grad": tf.zeros_like(dy)}

    def call() -> Any:
        outputs = tf.raw_ops.BlockLSTMV2(**inputs)._asdict()
        return tf.raw_ops.BlockLSTMGradV2(**inputs, **outputs, **seeds).x_grad

    return [call]
