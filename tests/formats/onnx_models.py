"""Small ONNX models, and onnxruntime's results for them."""

import numpy as np

from tests.conftest import peer

STEPS, BATCH, INPUTS, HIDDEN = 6, 3, 4, 5


def random_tensors(rng, kind, directions=1, roles="WRB"):
    rows = {"LSTM": 4, "GRU": 3, "RNN": 1}[kind] * HIDDEN
    shapes = {"W": (rows, INPUTS), "R": (rows, HIDDEN), "B": (2 * rows,), "P": (3 * HIDDEN,)}
    return {role: rng.uniform(-1, 1, (directions, *shapes[role])).astype("f4") for role in roles}


def recurrent_node(kind, given, **attributes):
    """`given` has the names of the optional inputs that it takes."""
    optional = ["B", "sequence_lens", "initial_h", *(["initial_c", "P"] if kind == "LSTM" else [])]
    inputs = ["X", "W", "R", *(name if name in given else "" for name in optional)]
    outputs = ["Y", "Y_h", "Y_c"][: 3 if kind == "LSTM" else 2]
    attributes = {"hidden_size": HIDDEN} | attributes
    return peer("onnx").helper.make_node(kind, inputs, outputs, **attributes)


def graph_of(nodes, stored, feeds):
    onnx = peer("onnx")
    helper = onnx.helper
    inputs = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        for name, x in feeds.items()
    ]
    outputs = [helper.make_tensor_value_info(y, 1, None) for y in nodes[-1].output]
    tensors = [onnx.numpy_helper.from_array(np.asarray(x), name) for name, x in stored.items()]
    return helper.make_graph(nodes, "graph", inputs, outputs, tensors)


def write(path, nodes, stored, feeds=None, functions=(), **options):
    onnx = peer("onnx")
    domains = {"": 17} | {each.domain: 1 for each in (*functions, *nodes) if each.domain}
    opsets = [onnx.helper.make_opsetid(*each) for each in domains.items()]
    graph = graph_of(nodes, stored, feeds or {})
    model = onnx.helper.make_model(graph, opset_imports=opsets, ir_version=8, functions=functions)
    onnx.save(model, path, format="protobuf", **options)
    return path


def run(model, feeds):
    return peer("onnxruntime").InferenceSession(model).run(None, feeds)


def in_our_layout(y, *state):
    """(T, D, B, H) becomes (T, B, D * H)."""
    return [np.concatenate(y.swapaxes(0, 1), axis=-1), *state]
