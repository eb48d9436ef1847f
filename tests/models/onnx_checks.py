"""ONNX models from text, and onnxruntime as their oracle."""

import numpy as np

import numbakit as nk
from tests.conftest import peer


def written(folder, text, opset=18, **stored):
    """`text` is a graph in ONNX's own syntax, and `stored` are its initializers."""
    onnx = peer("onnx")
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": {opset}, "own": 1]>{text}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(w, n) for n, w in stored.items())
    onnx.save(model, path := folder / "model.onnx")
    return path


def loaded(folder, text, opset=18, **stored):
    return nk.load_model(written(folder, text, opset, **stored))


def session(model):
    runtime = peer("onnxruntime")
    options = runtime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return runtime.InferenceSession(model, options)


def as_tuple(results):
    return results if isinstance(results, tuple) else (results,)


def assert_near(ours, theirs, tolerance=2e-5):
    """Relative to each array's largest item, or to 1."""
    for own, expected in zip(as_tuple(ours), theirs, strict=True):
        scale = max(float(abs(expected.astype(float)).max(initial=0)), 1)
        np.testing.assert_allclose(own, expected, 0, tolerance * scale, strict=True)


def assert_runs_alike(path, *inputs):
    model = nk.load_model(path)
    assert_near(
        model(*inputs), session(path).run(None, dict(zip(model.inputs, inputs, strict=True)))
    )
    return model


def normal(rng, *shape, scale=1):
    return (scale * rng.standard_normal(shape)).astype(np.float32)
