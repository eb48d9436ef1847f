"""ONNX nodes with each attribute and input, against onnxruntime."""

import itertools
import shutil

import numpy as np
import pytest

import numbakit as nk
from tests.arrays import assert_same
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
        ("RNN", "WRB", {}),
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


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "functions", "alphas", "betas"),
    [
        ("RNN", ["Relu"], [], []),
        ("RNN", ["Affine"], [1.0], [0.0]),
        ("GRU", ["HardSigmoid", "Softsign"], [], []),
        ("GRU", ["HardSigmoid", "Affine"], [1 / 6, 1.0], [0.5, 0.0]),
        ("LSTM", ["Sigmoid", "Relu", "Relu"], [], []),
        ("LSTM", ["Sigmoid", "HardSigmoid", "HardSigmoid"], [1 / 6] * 2, [0.5] * 2),
        ("LSTM", ["HardSigmoid", "Tanh", "Tanh"], [0.2], [0.5]),
    ],
)
def test_activations(kind, functions, alphas, betas, rng, path):
    stored = {role: x / 2 for role, x in models.random_tensors(rng, kind, 2).items()}
    lists = {"activations": functions, "activation_alpha": alphas, "activation_beta": betas}
    twice = {name: values * 2 for name, values in lists.items() if values}
    feeds = {"X": 3 * rng.standard_normal((STEPS, BATCH, INPUTS), "f4")}
    write(path, [recurrent_node(kind, stored, direction="bidirectional", **twice)], stored, feeds)
    results = nk.load(path)(feeds["X"])
    assert_all_near(flat(results), models.in_our_layout(*models.run(path, feeds)))


def test_a_plain_rnn_takes_nothing_from_a_gated_layer(stored, lstm, node, rng, path):
    stored |= {role.lower(): x for role, x in models.random_tensors(rng, "RNN").items()}
    lstm.name = "same"
    write(path, [node("RNN", ["X", "w", "r"], ["y"], "same"), lstm], stored)
    assert repr(nk.load_all(path)) == "{'same#2': RNN(4, 5, bias=False), 'same': LSTM(4, 5)}"
    assert repr(nk.load(path)) == "LSTM(4, 5)"
    write(path, [node("RNN", ["X", "w", "r"], ["y"], clip=1.0), lstm], stored)
    with pytest.warns(UserWarning, match="layer 'y': clip = 1.0"):
        assert list(nk.load_all(path)) == ["same"]


@pytest.mark.parametrize("per_channel", [False, True])
def test_a_dynamically_quantised_lstm(per_channel, rng, tmp_path):
    """onnxruntime rounds the inputs too, so only weights on its grid give an exact oracle."""
    tools, feeds = peer("onnxruntime.quantization"), {"X": rng.random((STEPS, BATCH, INPUTS), "f4")}
    stored = models.random_tensors(rng, "LSTM", 2)
    for role in "WR":
        stored[role] = np.rint(stored[role] * 120) / 128
        stored[role][..., 0] = 127 / 128
    lstm = recurrent_node("LSTM", stored, direction="bidirectional")
    exact, small = write(tmp_path / "a.onnx", [lstm], stored, feeds), tmp_path / "small.onnx"
    tools.quantize_dynamic(exact, small, per_channel=per_channel)
    assert b"DynamicQuantizeLSTM" in small.read_bytes()
    assert_all_near(
        flat(nk.load(small)(feeds["X"])), models.in_our_layout(*models.run(exact, feeds))
    )


@pytest.mark.parametrize(("dtype", "zero", "shape"), [("i1", 0, (2, 4 * HIDDEN)), ("u1", 90, 2)])
def test_scales_that_differ_by_unit_and_direction(dtype, zero, shape, rng, node, path):
    stored = models.random_tensors(rng, "LSTM", 2, "B")
    for role, rows in {"W": INPUTS, "R": HIDDEN}.items():
        stored[role] = rng.integers(zero - 60, zero + 60, (2, rows, 4 * HIDDEN), dtype)
        stored[f"{role}_scale"] = rng.uniform(0.002, 0.02, shape).astype("f4")
        stored[f"{role}_zero_point"] = np.full(shape, zero, dtype)
    inputs = [*"XWRB", *[""] * 4, "W_scale", "W_zero_point", "R_scale", "R_zero_point"]
    options = {"domain": "com.microsoft", "direction": "bidirectional", "hidden_size": HIDDEN}
    lstm = node("DynamicQuantizeLSTM", inputs, ["Y"], **options)
    # One step of inputs on onnxruntime's own grid, from a zero state, loses nothing to rounding.
    feeds = {"X": (rng.permutation(np.arange(255, 0, -22)) / 128).astype("f4").reshape(1, 3, 4)}
    layer = nk.load(write(path, [lstm], stored, feeds))
    assert_all_near([layer(feeds["X"])[0]], models.in_our_layout(*models.run(path, feeds)))
    write(path, [lstm], stored | {"R_scale": np.ones((2, 3), "f4")})
    assert_refused(path, "R_scale or R_zero_point is .*damaged")


def test_weights_behind_a_dequantize_node(stored, lstm, node, rng, path):
    small = {"q": rng.integers(0, 256, stored.pop("W").shape, "u1")}
    small |= {"scale": rng.random(20, "f4") / 99, "zero": rng.integers(99, 140, 20, "u1")}
    feeds = {"X": rng.random((STEPS, BATCH, INPUTS), "f4")}
    write(path, [node("DequantizeLinear", list(small), ["W"]), lstm], stored | small, feeds)
    assert_all_near(flat(nk.load(path)(feeds["X"])), models.in_our_layout(*models.run(path, feeds)))


def test_every_array(stored, lstm, node, path):
    inner = {"ids": np.arange(3), "W": np.ones(2, "f2")}
    branch = models.graph_of([node("Identity", ["ids"], ["y"])], inner, {})
    arrays = nk.load_arrays(write(path, [node("If", ["c"], ["y"], then_branch=branch)], stored))
    expected = stored | {"ids": inner["ids"], "W#2": inner["W"]}
    assert list(arrays) == list(expected)
    for name, array in expected.items():
        assert_same(arrays[name], array)
        assert arrays[name].flags.writeable

    constant = node("Constant", [], ["W"], value=peer("onnx").numpy_helper.from_array(stored["W"]))
    assert_same(nk.load_arrays(write(path, [constant], {}))["W"], stored["W"])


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
        ({"activations": ["Elu", "Tanh", "Tanh"]}, "activations = 'Elu' is not supported"),
        ({"activations": ["Sigmoid", "Relu", "Tanh"]}, "activations = .*Relu.*one for the rest"),
        ({"activations": ["Sigmoid", "Tanh"]}, "a direction has 3"),
        (
            {"activations": ["HardSigmoid", "Tanh", "Tanh"], "activation_alpha": [0.25]},
            r"activations = 'HardSigmoid\(0.25, 0.5\)'",
        ),
        (
            {
                "activations": ["Sigmoid", "Tanh", "Tanh", *["Relu"] * 3],
                "direction": "bidirectional",
            },
            "activations = .*Relu",
        ),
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
    assert_refused(path, "weights.data is missing")


@pytest.mark.posix
def test_external_data_behind_links(stored, lstm, tmp_path):
    blobs, snapshot, elsewhere = folders = [tmp_path / name for name in ("blobs", "main", "other")]
    for folder in folders:
        folder.mkdir()
    path, data = snapshot / "model.onnx", snapshot / "model.onnx_data"
    plain = nk.load(write(path, [lstm], stored))
    write(path, [lstm], stored, save_as_external_data=True, location=data.name, size_threshold=0)
    for file, blob in {path: "1a", data: "2b"}.items():
        file.rename(blobs / blob)
        file.symlink_to(f"../blobs/{blob}")
    (elsewhere / "2b").hardlink_to(blobs / "2b")  # as installers make
    assert_same_layer(nk.load(path), plain)
    assert_same(nk.load_arrays(path)["R"], stored["R"])

    data.unlink()
    data.symlink_to(elsewhere / "2b")
    assert_refused(path, "outside the model's folder.*put a copy in the link's place")
    data.unlink()
    shutil.copy(elsewhere / "2b", data)
    assert_same_layer(nk.load(path), plain)


@pytest.mark.parametrize(
    ("key", "value", "cause"),
    [
        ("location", "../weights.data", "not named inside the model's folder"),
        ("location", "{folder}/weights.data", "not named inside the model's folder"),
        ("length", str(10**14), "it ends at byte 100000000000000"),
        ("offset", "-4", "damaged"),
    ],
)
def test_false_external_data(key, value, cause, stored, lstm, path):
    options = {"save_as_external_data": True, "location": "weights.data", "size_threshold": 0}
    model = peer("onnx").load(write(path, [lstm], stored, **options), "protobuf", False)
    (entry,) = (each for each in model.graph.initializer[0].external_data if each.key == key)
    entry.value = value.format(folder=path.parent)
    path.write_bytes(model.SerializeToString())
    assert_refused(path, cause)


def test_a_truncated_file(stored, lstm, path):
    assert_every_cut_is_refused(write(path, [lstm], stored))
