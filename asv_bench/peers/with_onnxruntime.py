import itertools
import os
from typing import Any

import numpy as np
import onnxruntime
from onnx import helper, numpy_helper

from asv_bench.benchmarks.workloads import Call

VERSION = onnxruntime.__version__


def _sessions(node: Any, inputs: dict[str, np.ndarray], **constants: np.ndarray) -> list[Any]:
    """The one-node model, on one thread and on all cores."""

    def declare(name: str, array: np.ndarray) -> Any:
        kind = helper.np_dtype_to_tensor_dtype(array.dtype)
        return helper.make_tensor_value_info(name, kind, array.shape)

    graph = helper.make_graph(
        [node],
        "benchmark",
        [declare(name, array) for name, array in inputs.items()],
        [helper.make_empty_tensor_value_info(name) for name in node.output],
        [numpy_helper.from_array(array, name) for name, array in constants.items()],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9)
    sessions = []
    for threads in (1, os.cpu_count()):
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        sessions.append(onnxruntime.InferenceSession(model.SerializeToString(), options))
    return sessions


def gather(table: np.ndarray, draws: list[np.ndarray], axis: int) -> list[Call]:
    def call_with(session: Any) -> Call:
        feeds = itertools.cycle([{"table": table, "indices": draw} for draw in draws])
        return lambda: session.run(["y"], next(feeds))[0]

    node = helper.make_node("Gather", ["table", "indices"], ["y"], axis=axis)
    return list(map(call_with, _sessions(node, {"table": table, "indices": draws[0]})))


def lstm(weights: dict[str, np.ndarray], x: np.ndarray) -> list[Call]:
    def as_iofc(weight: np.ndarray) -> np.ndarray:
        i, f, c, o = np.split(weight, 4)
        return np.concatenate([i, o, f, c])[None]

    w_ih, w_hh, b_ih, b_hh = map(as_iofc, weights.values())
    node = helper.make_node("LSTM", ["x", "w", "r", "b"], ["y"], hidden_size=w_hh.shape[2])
    sessions = _sessions(node, {"x": x}, w=w_ih, r=w_hh, b=np.hstack([b_ih, b_hh]))
    return [lambda session=session: session.run(["y"], {"x": x})[0][:, 0] for session in sessions]
