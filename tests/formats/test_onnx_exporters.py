"""Files as PyTorch's two exporters and tf2onnx write them, and silero-vad's trained ones."""

import os
import zipfile

import numpy as np
import pytest

import numbakit as nk
from tests.conftest import peer
from tests.formats import onnx_models as models
from tests.formats.checks import assert_all_near, assert_refused, assert_same_layer, flat

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")


def through(layers, x):
    for layer in layers.values():
        x, _ = layer(x)
    return x


@pytest.mark.parametrize(
    "exporter",
    [
        {"dynamo": False},
        {"dynamo": False, "do_constant_folding": False},
        {"dynamo": False, "do_constant_folding": False, "opset_version": 9},
        pytest.param({"dynamo": True}, marks=pytest.mark.slow),
        pytest.param({"dynamo": True, "optimize": False}, marks=pytest.mark.slow),
    ],
    ids=str,
)
@pytest.mark.filterwarnings("ignore:Converting a tensor", "ignore::FutureWarning")
def test_pytorch(exporter, torch, tmp_path):
    peer("onnxscript" if exporter["dynamo"] else "onnx")

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            # So large that the newer exporter leaves the reordering of the gates in the graph.
            self.lstm = torch.nn.LSTM(3, 64, 2, bidirectional=True)
            self.gru = torch.nn.GRU(128, 40)
            self.bare = torch.nn.GRU(40, 5, bias=False, bidirectional=True)

        def forward(self, x):
            return self.bare(self.gru(self.lstm(x)[0])[0])[0]

    torch.manual_seed(0)
    model, x = Model().eval(), torch.randn(9, 3, 3)
    torch.onnx.export(model, (torch.randn(4, 2, 3),), path := tmp_path / "model.onnx", **exporter)
    layers = nk.load_all(path)
    assert [type(layer) for layer in layers.values()] == [nk.LSTM, nk.LSTM, nk.GRU, nk.GRU]
    assert_all_near([through(layers, x)], [model(x).detach()])


@pytest.mark.parametrize("activation", ["tanh", "relu"])
@pytest.mark.filterwarnings("ignore:Converting a tensor")
def test_pytorch_s_plain_rnn(activation, torch, tmp_path):
    peer("onnx")
    rnn, x = (
        torch.nn.RNN(3, 4, 2, nonlinearity=activation, bidirectional=True),
        torch.randn(9, 3, 3),
    )
    torch.onnx.export(rnn, (x,), path := tmp_path / "model.onnx", dynamo=False)
    assert_all_near([through(nk.load_all(path), x)], [rnn(x)[0].detach()])


STARTS = {
    "added": lambda h0, x: h0 + x.new_zeros(1, x.size(1), 4),
    "multiplied": lambda h0, x: h0 * x.new_ones(1, x.size(1), 4),
    "repeated": lambda h0, x: h0.repeat(1, x.size(1), 1).tanh(),
}


@pytest.mark.parametrize("dynamo", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("start", STARTS)
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_a_learned_start_with_a_dynamic_batch(start, dynamo, torch, tmp_path):
    peer("onnxscript" if dynamo else "onnx")

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.gru, self.h0 = torch.nn.GRU(3, 4), torch.nn.Parameter(torch.randn(1, 1, 4))

        def forward(self, x):
            return self.gru(x, STARTS[start](self.h0, x))[0]

    model, x, path = Model().eval(), torch.randn(5, 2, 3), tmp_path / "model.onnx"
    options = {"dynamo": dynamo, "input_names": ["x"], "dynamic_axes": {"x": {1: "batch"}}}
    torch.onnx.export(model, (x,), path, **options)
    assert_refused(path, "initial_h is stored")
    model.h0.data.zero_()
    torch.onnx.export(model, (x,), path, **options)
    assert_all_near([nk.load(path)(x)[0]], [model(x).detach()])


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_tf2onnx(rng, tmp_path):
    peer("tf2onnx")
    keras, x = peer("keras"), rng.standard_normal((2, 7, 3), "f4")
    first, second = (keras.layers.LSTM(units, return_sequences=True) for units in (5, 4))
    model = keras.Sequential([keras.Input((7, 3)), first, keras.layers.Bidirectional(second)])
    model.set_weights([rng.uniform(-1, 1, weight.shape) for weight in model.get_weights()])
    expected = model(x)
    model.export(path := tmp_path / "model.onnx", format="onnx", verbose=False)
    assert_all_near([through(nk.load_all(path), x.swapaxes(0, 1)).swapaxes(0, 1)], [expected])


@pytest.fixture
def silero(tmp_path):
    if not (os.environ.get("NUMBAKIT_SILERO_WHEEL") or os.environ.get("NUMBAKIT_REQUIRE_PEERS")):
        pytest.skip("NUMBAKIT_SILERO_WHEEL does not name the wheel of silero-vad 6.3")
    with zipfile.ZipFile(os.environ["NUMBAKIT_SILERO_WHEEL"]) as wheel:
        wheel.extractall(tmp_path)
    return tmp_path / "silero_vad" / "data"


def test_silero_vad(silero, rng):
    onnx = peer("onnx")
    from_onnx = nk.load(silero / "silero_vad_16k_sequence.onnx")
    from_tensors = nk.load(silero / "silero_vad_16k.safetensors", "lstm_cell")
    assert_same_layer(from_tensors, from_onnx)
    assert_refused(silero / "silero_vad.onnx", "no LSTM or GRU node")

    # The whole model runs on a rising tone in noise, and shows what its LSTM takes and gives.
    model = onnx.load(silero / "silero_vad_16k_sequence.onnx")
    (node,) = (node for node in model.graph.node if node.op_type == "LSTM")
    del model.graph.output[:]
    model.graph.output.extend(onnx.ValueInfoProto(name=n) for n in (node.input[0], *node.output))
    time = np.arange(60 * 576).reshape(60, 576) / 16000
    audio = (np.sin(900 * time**2) + rng.standard_normal(time.shape) / 9).astype("f4") / 2
    h, c = rng.uniform(-1, 1, (2, 1, 1, 128)).astype("f4")
    feeds = {model.graph.input[0].name: audio, "h": h, "c": c}
    x, *expected = models.run(model.SerializeToString(), feeds)
    assert_all_near(flat(from_onnx(x, (h, c))), models.in_our_layout(*expected))
