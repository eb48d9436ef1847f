"""ONNX nodes with each attribute and input, against onnxruntime."""

import itertools

import numpy as np
import pytest

import numbakit as nk
from tests.conftest import peer
from tests.formats import onnx_models as models
from tests.formats.checks import (
    assert_all_near,
    assert_every_cut_is_refused,
    assert_refused,
    assert_same_layer,
    flat,
)
from tests.formats.onnx_models import BATCH, HIDDEN, INPUTS, STEPS, recurrent_node, write


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.ONNX"


@pytest.fixture
def node():
    return peer("onnx").helper.make_node


@pytest.fixture
def stored(rng):
    return models.random_tensors(rng, "LSTM")


@pytest.fixture
def lstm(stored):
    return recurrent_node("LSTM", stored)


@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
@pytest.mark.parametrize(
    ("kind", "roles", "attributes"),
    [
        ("LSTM", "WR", {}),
        ("LSTM", "WRBP", {"input_forget": 0}),
        ("GRU", "WRB", {}),
        ("GRU", "WRB", {"linear_before_reset": 1}),
    ],
)
def test_against_onnxruntime(kind, roles, attributes, direction, rng, path):
    directions = 1 + (direction == "bidirectional")
    stored = models.random_tensors(rng, kind, directions, roles)
    x, lengths = rng.standard_normal((STEPS, BATCH, INPUTS), "f4"), np.array([2, 6, 1], "i4")
    h, c = rng.standard_normal((2, directions, BATCH, HIDDEN), "f4")
    feeds = {"X": x, "sequence_lens": lengths, "initial_h": h, "initial_c": c}
    lone = recurrent_node(kind, stored | feeds, direction=direction, **attributes)
    layer = nk.load(write(path, [lone], stored, feeds))
    results = layer(x, (h, c) if kind == "LSTM" else h, lengths=lengths)
    assert_all_near(flat(results), models.in_our_layout(*models.run(path, feeds)))


@pytest.mark.parametrize("kind", ["LSTM", "GRU"])
def test_layout_1_is_batch_first(kind, rng, path):
    stored, x = models.random_tensors(rng, kind), rng.standard_normal((BATCH, STEPS, INPUTS), "f4")
    layer = nk.load(write(path, [recurrent_node(kind, stored, layout=1)], stored, {"X": x}))
    reference = peer("onnx.reference").ReferenceEvaluator(peer("onnx").load(path, "protobuf"))
    assert_all_near([layer(x)[0]], [reference.run(["Y"], {"X": x})[0][:, :, 0]])


@pytest.mark.parametrize(("dtype", "ours"), [("f2", "f4"), ("f8", "f8")])
def test_dtypes(dtype, ours, stored, lstm, path):
    layer = nk.load(write(path, [lstm], {role: x.astype(dtype) for role, x in stored.items()}))
    assert layer.dtype == ours
    first_gate = layer.state_dict()["weight_ih_l0"][:HIDDEN]
    np.testing.assert_array_equal(first_gate, stored["W"][0, :HIDDEN].astype(dtype))


@pytest.mark.parametrize(
    ("attributes", "cause"),
    [
        ({"clip": 3.0}, "clip = 3.0 is not supported"),
        ({"input_forget": 1}, "input_forget = 1 is not supported"),
        ({"activations": ["HardSigmoid", "Tanh", "Tanh"]}, "activations = .*HardSigmoid"),
        ({"activations": ["Sigmoid", "Tanh", "Tanh", *["Relu"] * 3]}, "activations = .*Relu"),
        ({"direction": "up"}, "direction = 'up'"),
        ({"layout": 2}, "layout = 2"),
        ({"domain": "com.example"}, "operator = 'com.example.LSTM'"),
        ({"hidden_size": 10**12}, r"hidden_size = 1000000000000, but R has shape \(1, 20, 5\)"),
        ({"direction": "bidirectional"}, r"W has shape \(1, 20, 4\), .* \(2, 20, 4\)"),
    ],
)
def test_attributes_that_we_refuse(attributes, cause, stored, path):
    assert_refused(write(path, [recurrent_node("LSTM", stored, **attributes)], stored), cause)


def test_weights_that_the_file_does_not_give(stored, lstm, node, path):
    rest, sizes = {"R": stored["R"], "B": stored["B"]}, np.array([1, 20, 10**10])
    for nodes, more, cause in [
        ([], {}, "W cannot be read: it needs 'W', which is not stored"),
        ([], {"W": stored["W"].astype("i1")}, "W holds int8"),
        ([], {"W": stored["W"][0]}, "W must be given, with 3 axes"),
        ([node("Tanh", ["R"], ["W"])], {}, "computed by Tanh"),
        ([node("Identity", ["W"], ["W"])], {}, "W cannot be read: maximum recursion"),
        ([node("Reshape", ["R", "sizes"], ["W"])], {"sizes": sizes}, "Reshape node is .*damaged"),
        ([node("ConstantOfShape", ["sizes"], ["W"])], {"sizes": sizes}, "claims 2000+ elements"),
        ([node("Concat", ["R"] * 99, ["W"], axis=2)], {}, "claims 9900 elements"),
    ]:
        assert_refused(write(path, [*nodes, lstm], rest | more), cause)

    model = peer("onnx").load(write(path, [lstm], stored), "protobuf")
    model.graph.initializer[0].dims[2] = 10**10
    path.write_bytes(model.SerializeToString())
    assert_refused(path, "the data of 'W' is truncated")


def test_a_stored_initial_state_must_be_zero(stored, node, path):
    lstm = recurrent_node("LSTM", [*stored, "initial_c"])
    one = peer("onnx").numpy_helper.from_array(np.ones(1, "f4"))
    for value, nodes in itertools.product(
        (0, 1),
        [
            [node("Identity", ["start"], ["initial_c"])],
            [node("Mul", ["start", "start"], ["c"]), node("Expand", ["c", "shape"], ["initial_c"])],
            [node("Concat", ["fed", "start"], ["initial_c"], axis=1)],
        ],
    ):
        write(path, [*nodes, lstm], stored | {"start": np.full((1, 1, HIDDEN), value, "f4")})
        if value:
            assert_refused(path, "initial_c is stored in the file and is not zero")
        else:
            assert nk.load(path).hidden_size == HIDDEN
    ones = node("ConstantOfShape", ["shape"], ["initial_c"], value=one)
    assert_refused(write(path, [ones, lstm], stored), "initial_c is stored")


def test_wherever_the_node_and_its_weights_lie(stored, lstm, node, path):
    onnx, plain = peer("onnx"), nk.load(write(path, [lstm], stored))
    constants = [
        node("Constant", [], [role], value=onnx.numpy_helper.from_array(x))
        for role, x in stored.items()
    ]
    assert_same_layer(nk.load(write(path, [*constants, lstm], {})), plain)

    computed = [
        node("Transpose", ["turned"], ["double"]),
        node("Cast", ["double"], ["row"], to=onnx.TensorProto.FLOAT),
        node("Unsqueeze", ["row"], ["W"], axes=[0]),
    ]
    others = {"turned": stored["W"][0].T.astype("f8"), "R": stored["R"], "B": stored["B"]}
    assert_same_layer(nk.load(write(path, [*computed, lstm], others)), plain)

    branch = models.graph_of([lstm], {}, {})
    choice = node("If", ["flag"], ["out"], then_branch=branch, else_branch=branch)
    layers = nk.load_all(write(path, [choice], stored))
    assert list(layers) == ["Y", "Y#2"]
    assert_same_layer(layers["Y#2"], plain)

    opsets = [onnx.helper.make_opsetid("", 17)]
    function = onnx.helper.make_function("own", "Encoder", list("XWRB"), ["Y"], [lstm], opsets)
    call = node("Encoder", list("XWRB"), ["out"], domain="own")
    assert_same_layer(nk.load(write(path, [call], stored, functions=[function])), plain)


def test_a_function_s_default_attribute(rng, node, path):
    onnx, stored = peer("onnx"), models.random_tensors(rng, "GRU")
    helper, gru = onnx.helper, recurrent_node("GRU", stored)
    default = helper.make_attribute("linear_before_reset", 1)
    gru.attribute.add(name=default.name, ref_attr_name=default.name, type=default.type)
    opsets, feeds = [helper.make_opsetid("", 17)], {"X": rng.random((STEPS, BATCH, INPUTS), "f4")}
    function = helper.make_function("own", "Encoder", list("XWRB"), ["Y"], [gru], opsets)
    function.attribute_proto.append(default)
    for given in ({}, {default.name: 0}):
        call = node("Encoder", list("XWRB"), ["out"], domain="own", **given)
        layer = nk.load(write(path, [call], stored, feeds, functions=[function]))
        assert layer.reset_after == (not given)
        assert_all_near([layer(feeds["X"])[0]], models.in_our_layout(*models.run(path, feeds)))


def test_external_data(stored, lstm, path):
    plain, data = nk.load(write(path, [lstm], stored)), path.with_name("weights.data")
    write(path, [lstm], stored, save_as_external_data=True, location=data.name, size_threshold=0)
    assert_same_layer(nk.load(path), plain)
    data.write_bytes(data.read_bytes()[:-1])
    assert_refused(path, "the data of 'B' is truncated")
    data.unlink()
    assert_refused(path, "weights.data")


def test_a_truncated_file(stored, lstm, path):
    assert_every_cut_is_refused(write(path, [lstm], stored))
