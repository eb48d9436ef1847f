"""Models as PyTorch's two exporters and tf2onnx write them."""

import numpy as np
import pytest

import numbakit as nk
from tests.conftest import peer
from tests.models.onnx_checks import assert_near, assert_runs_alike, normal

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]


def torch_models(torch):
    nn, functional = torch.nn, torch.nn.functional

    class Of(nn.Module):
        def __init__(self, function, *parts):
            super().__init__()
            self.function, self.parts = function, nn.ModuleList(parts)

        def forward(self, x):
            return self.function(x, *self.parts)

    def tagger(x, table, gru, lstm, head):
        return head(lstm(gru(table(x))[0])[0]).log_softmax(-1)

    def denoiser(x, down, norm, prelu, gru, up):
        h = prelu(norm(down(functional.pad(x, (1, 1, 2, 0), "reflect"))))
        y = gru(h.permute(0, 2, 1, 3).flatten(2))[0]
        return up(h * y.reshape(h.transpose(1, 2).shape).transpose(1, 2).sigmoid())

    def cache(x, convolution):
        later = x.clone()
        later[:, 1:3, 2:] = convolution(x)[:, :2, 1:-1].cumsum(2)
        return later.roll(1, 2), torch.where(x > 0, x, 0).flip(1).argmax(1)

    picture = nn.Sequential(
        *(nn.Conv2d(2, 8, 3, 2, 1), nn.GroupNorm(2, 8), nn.SiLU(), nn.Conv2d(8, 8, 3, groups=8)),
        *(nn.InstanceNorm2d(8), nn.Hardswish(), nn.Upsample(scale_factor=2), nn.MaxPool2d(2, 1)),
        *(nn.AvgPool2d(2, ceil_mode=True), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 3)),
    )
    layers = (
        nn.GRU(6, 9, 2, batch_first=True, bidirectional=True),
        nn.LSTM(18, 70, batch_first=True),
    )
    down = nn.Conv2d(2, 4, 3, (1, 2)), nn.BatchNorm2d(4), nn.PReLU(4)
    up = nn.GRU(20, 20, batch_first=True), nn.ConvTranspose2d(4, 2, (1, 3), (1, 2), (0, 1))
    encoder = nn.Sequential(
        nn.TransformerEncoderLayer(16, 4, 24, activation="gelu", batch_first=True)
    )
    return {
        "tagger": (Of(tagger, nn.Embedding(50, 6), *layers, nn.Linear(70, 5)), (3, 7)),
        "denoiser": (Of(denoiser, *down, *up), (2, 2, 6, 9)),
        "picture": (picture, (2, 2, 13, 11)),
        "encoder": (encoder, (2, 5, 16)),
        "cache": (Of(cache, nn.Conv1d(4, 4, 3, padding="same")), (2, 4, 9)),
    }


@pytest.mark.parametrize("dynamo", [False, True])
@pytest.mark.parametrize("name", ["tagger", "denoiser", "picture", "encoder", "cache"])
def test_an_export_of_pytorch_matches_it(name, dynamo, torch, rng, tmp_path):
    peer("onnxscript")
    torch.manual_seed(0)
    module, shape = torch_models(torch)[name]
    x = rng.integers(50, size=shape) if name == "tagger" else normal(rng, *shape)
    free = {} if dynamo else {"dynamic_axes": {"x": [0]}}
    path, example = tmp_path / "model.onnx", (torch.tensor(x),)
    torch.onnx.export(module.eval(), example, path, dynamo=dynamo, input_names=["x"], **free)
    model = assert_runs_alike(path, x)
    x = x if dynamo else x[:1]
    expected = module(torch.tensor(x))
    assert_near(
        model(x), [y.detach().numpy() for y in (expected if name == "cache" else [expected])]
    )


def keras_layers(layers):
    return {
        "gru": [layers.GRU(9, return_sequences=True), layers.GRU(70, reset_after=False)],
        "both_ways": [
            layers.Bidirectional(layers.LSTM(8, return_sequences=True)),
            layers.SimpleRNN(5),
        ],
        "masked": [layers.Masking(), layers.LSTM(8, return_sequences=True), layers.GRU(4)],
        "convolved": [
            layers.Conv1D(8, 3, padding="causal", dilation_rate=2, activation="elu"),
            *(layers.BatchNormalization(), layers.MaxPooling1D(), layers.LayerNormalization()),
            *(layers.LSTM(6, go_backwards=True), layers.Dense(3, activation="softmax")),
        ],
    }


@pytest.mark.parametrize(
    ("name", "library"),
    [("gru", "tf_keras"), ("both_ways", "tf_keras"), ("masked", "keras"), ("convolved", "keras")],
)
def test_an_export_of_keras_matches_it(name, library, tf, rng, tmp_path):
    keras, path = peer(library), str(tmp_path / "model.onnx")
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input((None, 5)), *keras_layers(keras.layers)[name]])
    signature = [tf.TensorSpec((None, None, 5), name="x")]
    function = tf.function(lambda x: model(x), input_signature=signature)
    peer("tf2onnx").convert.from_function(function, signature, opset=15, output_path=path)
    ours = nk.load_model(path)
    for shape in ((3, 11, 5), (1, 600, 5)):
        x = normal(rng, *shape)
        x[0, [0, 4, -1]] = 0
        assert_near(ours(x), [np.asarray(model(x))])
