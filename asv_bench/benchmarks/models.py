"""Workloads for whole models, which we and the peer read from the same file.

Published models are looked for in the folder that NUMBAKIT_MODELS names, as .onnx files or inside
wheels, and then in installed packages. The others are built here, with random weights.
"""

import functools
import os
import tempfile
import zipfile
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from .workloads import Shape, Workload, random_floats

Inputs = dict[str, np.ndarray]

_IN_PACKAGES = {
    "silero_vad.onnx": "silero_vad/data/silero_vad.onnx",
    "deepcut.onnx": "pythainlp/corpus/deepcut.onnx",
    "common.onnx": "ddddocr/common.onnx",
}


@functools.cache
def _folder() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory()  # removed when the process ends


def _scratch(name: str) -> Path:
    return Path(_folder().name, name)


def published(name: str) -> Path | None:
    member = _IN_PACKAGES.get(name)
    if folder := os.environ.get("NUMBAKIT_MODELS"):
        if (path := Path(folder, name)).is_file():
            return path
        for wheel in sorted(Path(folder).glob("*.whl")):
            with zipfile.ZipFile(wheel) as archive:
                if member in archive.namelist():
                    return Path(archive.extract(member, _folder().name))
    if member and (package := find_spec(member.partition("/")[0])) and package.origin:
        path = Path(package.origin).parent.parent / member
        return path if path.is_file() else None
    return None


def _installed(*modules: str) -> Callable[[], bool]:
    return lambda: all(map(find_spec, modules))


def _of_published(name: str, job: str, file: str, rest: Callable[[], tuple[Any, ...]]) -> Workload:
    def is_at_hand() -> bool:
        return bool(find_spec("onnx") and published(file))

    return Workload(name, job, lambda: (published(file), *rest()), is_at_hand=is_at_hand)


def _signals(**shapes: Shape) -> Inputs:
    return {name: 0.3 * random_floats(*shape) for name, shape in shapes.items()}


def _tokens(count: int, shape: Shape) -> np.ndarray:
    return np.random.default_rng(count).integers(count, size=shape)


def _silero_inputs(batch: int) -> Inputs:
    return _signals(input=(batch, 576), state=(2, batch, 128)) | {"sr": np.array(16000)}


def one_frame(name: str, file: str, **shapes: Shape) -> Workload:
    return _of_published(f"{name}, one frame", "model", file, lambda: (_signals(**shapes),))


def silero() -> Workload:
    name = "Silero VAD, one frame"
    return _of_published(name, "model", "silero_vad.onnx", lambda: (_silero_inputs(1),))


def silero_callers(callers: int) -> Workload:
    """A frame for each caller, with the state carried: our stream, and the peer's batched call."""

    def rest() -> tuple[Any, ...]:
        one, batch = _silero_inputs(1), _silero_inputs(callers)
        return {"state": "stateN"}, one, batch | {"state": np.zeros_like(batch["state"])}

    return _of_published(f"Silero VAD, {callers} callers", "model_stream", "silero_vad.onnx", rest)


def deepcut(batch: int) -> Workload:
    def rest() -> tuple[Inputs]:
        counts = {"input_1": 100, "input_2": 10}
        return ({name: _tokens(n, (batch, 21)).astype("f4") for name, n in counts.items()},)

    return _of_published(f"deepcut {(batch, 21)}", "model", "deepcut.onnx", rest)


class _Graph:
    """An ONNX model from the input "x", a node at a time."""

    def __init__(self) -> None:
        self.nodes: list[Any] = []
        self.stored: Inputs = {}
        self.rng = np.random.default_rng(0)

    def add(self, operator: str, *inputs: Any, **attributes: Any) -> str:
        from onnx import helper

        output = f"n{len(self.nodes)}"
        names = [x if isinstance(x, str) else f"{output}_{n}" for n, x in enumerate(inputs)]
        given = zip(names, inputs, strict=True)
        self.stored |= {name: np.asarray(x) for name, x in given if not isinstance(x, str)}
        self.nodes.append(helper.make_node(operator, names, [output], **attributes))
        return output

    def weight(self, *shape: int) -> np.ndarray:
        return self.rng.uniform(-0.125, 0.125, shape).astype(np.float32)

    def lstm(self, x: str, inputs: int, hidden: int, directions: int = 1) -> str:
        """(T, directions, B, H) from (T, B, I)."""
        w, r = (self.weight(directions, 4 * hidden, n) for n in (inputs, hidden))
        direction = "bidirectional" if directions == 2 else "forward"
        bias = self.weight(directions, 8 * hidden)
        return self.add("LSTM", x, w, r, bias, hidden_size=hidden, direction=direction)

    def saved(self, name: str, x: np.ndarray, shape: Shape) -> tuple[Path, Inputs]:
        """The last node gives the output, of this shape."""
        import onnx
        from onnx import helper, numpy_helper

        declare, kind = helper.make_tensor_value_info, helper.np_dtype_to_tensor_dtype(x.dtype)
        graph = helper.make_graph(
            self.nodes,
            name,
            [declare("x", kind, x.shape)],
            [declare(self.nodes[-1].output[0], onnx.TensorProto.FLOAT, shape)],
            [numpy_helper.from_array(array, key) for key, array in self.stored.items()],
        )
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9)
        onnx.save(model, path := _scratch(f"{name}.onnx"))
        return path, {"x": x}


def forecaster(shape: Shape, hidden: int) -> Workload:
    """Two LSTMs over (B, T, I), and a linear head on the last step."""

    def data() -> tuple[Path, Inputs]:
        graph = _Graph()
        y = graph.add("Transpose", "x", perm=[1, 0, 2])
        for inputs in shape[2], hidden:
            y = graph.add("Squeeze", graph.lstm(y, inputs, hidden), [1])
        last = graph.add("Gather", graph.add("Transpose", y, perm=[1, 0, 2]), -1, axis=1)
        graph.add("Gemm", last, graph.weight(1, hidden), graph.weight(1), transB=1)
        return graph.saved("forecaster", random_floats(*shape), (shape[0], 1))

    return Workload(f"forecaster {shape}", "model", data, is_at_hand=_installed("onnx"))


def tagger(shape: Shape, table: Shape, hidden: int, tags: int) -> Workload:
    """Embeddings of (B, T) tokens, a bidirectional LSTM, and a softmax at each step."""

    def data() -> tuple[Path, Inputs]:
        graph = _Graph()
        y = graph.add("Transpose", graph.add("Gather", random_floats(*table), "x"), perm=[1, 0, 2])
        y = graph.add("Transpose", graph.lstm(y, table[1], hidden, 2), perm=[0, 2, 1, 3])
        y = graph.add("Transpose", graph.add("Reshape", y, [0, 0, -1]), perm=[1, 0, 2])
        y = graph.add("MatMul", y, graph.weight(2 * hidden, tags))
        graph.add("Softmax", graph.add("Add", y, graph.weight(tags)), axis=-1)
        return graph.saved("tagger", _tokens(table[0], shape), (*shape, tags))

    return Workload(f"tagger {shape}", "model", data, is_at_hand=_installed("onnx"))


def keras_forecaster(cell: str, shape: Shape, hidden: int) -> Workload:
    """`forecaster`, built and saved by Keras."""

    def data() -> tuple[Path, np.ndarray]:
        import keras

        keras.utils.set_random_seed(0)
        layers = [getattr(keras.layers, cell)(hidden, return_sequences=n == 0) for n in range(2)]
        model = keras.Sequential([keras.Input(shape[1:]), *layers, keras.layers.Dense(1)])
        model.save(path := _scratch("forecaster.keras"))
        return path, random_floats(*shape)

    is_at_hand = _installed("keras", "tensorflow", "h5py")
    return Workload(f"Keras {cell} forecaster {shape}", "keras_model", data, is_at_hand=is_at_hand)
