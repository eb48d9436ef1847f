import itertools
import logging
import os
import tempfile
from pathlib import Path
from typing import Any

import numba
import numpy as np
import onnx
import onnxruntime
from llvmlite import binding
from onnx import helper, numpy_helper
from onnxruntime.quantization import quantize_dynamic

from asv_bench.benchmarks.copies import ranges_of, tiles_of
from asv_bench.benchmarks.workloads import Call, Shape, Weights

VERSION = onnxruntime.__version__

# Without VNNI its sums of 8-bit weights saturate. With 7 bits they are right, and as fast.
_FEATURES = binding.get_host_cpu_features()
_SATURATES = _FEATURES.get("avx2") and not (_FEATURES["avx512vnni"] or _FEATURES["avxvnni"])


def _in_int8(model: Any, bits: int) -> Any:
    logging.disable(logging.WARNING)  # its advice to optimise the graph first
    with tempfile.TemporaryDirectory() as folder:
        quantize_dynamic(model, path := Path(folder, "int8.onnx"), reduce_range=bits == 7)
        return onnx.load(path)


def _session(model: bytes | Path, threads: int | None) -> Any:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 3  # errors alone, and no remarks on a file's unused weights
    return onnxruntime.InferenceSession(model, options)


def _sessions(
    node: Any, inputs: dict[str, np.ndarray], bits: int = 32, **constants: np.ndarray
) -> list[Any]:
    """The one-node model, on one thread and on all cores."""

    def declare(name: str, array: np.ndarray) -> Any:
        kind = helper.np_dtype_to_tensor_dtype(array.dtype)
        return helper.make_tensor_value_info(name, kind, array.shape)

    graph = helper.make_graph(
        [node],
        "benchmark",
        [declare(name, array) for name, array in inputs.items()],
        [helper.make_empty_tensor_value_info(name) for name in node.output if name],
        [numpy_helper.from_array(array, name) for name, array in constants.items()],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9)
    model = _in_int8(model, bits) if bits < 32 else model
    return [_session(model.SerializeToString(), threads) for threads in (1, os.cpu_count())]


def gather(table: np.ndarray, draws: list[np.ndarray], axis: int) -> list[Call]:
    def call_with(session: Any) -> Call:
        feeds = itertools.cycle([{"table": table, "indices": draw} for draw in draws])
        return lambda: session.run(["y"], next(feeds))[0]

    node = helper.make_node("Gather", ["table", "indices"], ["y"], axis=axis)
    return list(map(call_with, _sessions(node, {"table": table, "indices": draws[0]})))


def _calls(node: Any, inputs: dict[str, np.ndarray], **constants: np.ndarray) -> list[Call]:
    def call_with(session: Any) -> Call:
        wanted = 0 if len(node.output) == 1 else slice(None)
        return lambda: session.run(None, inputs)[wanted]

    return list(map(call_with, _sessions(node, inputs, **constants)))


def strided_slice(x: np.ndarray, key: Any, order: Shape) -> list[Call]:
    if key is ...:
        return _calls(helper.make_node("Transpose", ["x"], ["y"], perm=order), {"x": x})
    starts, ends, steps = np.array([(r.start, r.stop, r.step) for r in ranges_of(key, x.shape)]).T
    ends[ends < 0] = np.iinfo(np.int64).min  # past the front
    bounds = {"starts": starts, "ends": ends, "axes": np.arange(x.ndim), "steps": steps}
    calls = _calls(helper.make_node("Slice", ["x", *bounds], ["y"]), {"x": x}, **bounds)
    shape = x[key].shape
    return [lambda call=call: call().reshape(shape) for call in calls]


def tile(x: np.ndarray, multiples: Shape) -> list[Call]:
    return _calls(helper.make_node("Tile", ["x", "m"], ["y"]), {"x": x}, m=np.array(multiples))


def tile_grad(grad: np.ndarray, multiples: Shape, shape: Shape) -> list[Call]:
    view, axes = tiles_of(grad, multiples, shape)
    node = helper.make_node("ReduceSum", ["x", "axes"], ["y"], keepdims=0)
    return _calls(node, {"x": view}, axes=np.array(axes))


def split(x: np.ndarray, num: int, axis: int) -> list[Call]:
    return _calls(
        helper.make_node("Split", ["x"], [f"y{n}" for n in range(num)], axis=axis), {"x": x}
    )


def concat(parts: list[np.ndarray], axis: int) -> list[Call]:
    inputs = {f"x{n}": part for n, part in enumerate(parts)}
    return _calls(helper.make_node("Concat", list(inputs), ["y"], axis=axis), inputs)


def _recurrent(
    cell: str,
    weights: Weights,
    inputs: dict[str, np.ndarray],
    outputs: list[str],
    bits: int = 32,
) -> list[Any]:
    order = [0, 3, 1, 2] if cell == "LSTM" else [1, 0, 2]  # i o f c, or z r n

    def reordered(weight: np.ndarray) -> np.ndarray:
        return np.concatenate([np.split(weight, len(order))[gate] for gate in order])[None]

    w_ih, w_hh, b_ih, b_hh = map(reordered, weights.values())
    form = {} if cell == "LSTM" else {"linear_before_reset": 1}
    names = ["x", "w", "r", "b", "", *list(inputs)[1:]]
    node = helper.make_node(cell, names, outputs, hidden_size=w_hh.shape[2], **form)
    return _sessions(node, inputs, bits, w=w_ih, r=w_hh, b=np.hstack([b_ih, b_hh]))


def layer(cell: str, weights: Weights, x: np.ndarray, bits: int = 32) -> list[Call]:
    sessions = _recurrent(cell, weights, {"x": x}, ["y"], bits)
    return [lambda session=session: session.run(["y"], {"x": x})[0][:, 0] for session in sessions]


def int8_layer(cell: str, weights: Weights, x: np.ndarray) -> list[Call]:
    """And float32, which is all that it has for a GRU."""
    quantized = layer(cell, weights, x, 7 if _SATURATES else 8) if cell == "LSTM" else []
    return quantized + layer(cell, weights, x)


def one_step(cell: str, weights: Weights, x: np.ndarray) -> list[Call]:
    zeros = np.zeros((1, 1, weights["weight_hh_l0"].shape[1]), np.float32)
    letters = ["h", "c"] if cell == "LSTM" else ["h"]
    first, outputs = {"x": x[None]} | dict.fromkeys(letters, zeros), [f"next_{s}" for s in letters]

    def call_with(session: Any) -> Call:
        feeds = dict(first)

        def call() -> np.ndarray:
            state = session.run(outputs, feeds)
            feeds["h"] = state[0]
            if cell == "LSTM":
                feeds["c"] = state[1]
            return state[0][0]

        return call

    return list(map(call_with, _recurrent(cell, weights, first, ["", *outputs])))


def _sessions_of(path: Path) -> list[Any]:
    """On one thread, and on as many as we have."""
    return [_session(path, threads) for threads in {1, numba.get_num_threads()}]


def model(path: Path, inputs: dict[str, np.ndarray]) -> list[Call]:
    def call_with(session: Any) -> Call:
        names = [output.name for output in session.get_outputs()]
        return lambda: session.run(names, inputs)[0]

    return list(map(call_with, _sessions_of(path)))


def model_stream(path: Path, state: dict[str, str], one: Any, batch: Any) -> list[Call]:
    def call_with(session: Any) -> Call:
        names, feeds = [session.get_outputs()[0].name, *state.values()], dict(batch)

        def call() -> np.ndarray:
            y, *after = session.run(names, feeds)
            feeds.update(zip(state, after, strict=True))
            return y

        return call

    return list(map(call_with, _sessions_of(path)))
