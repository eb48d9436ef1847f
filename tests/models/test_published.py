"""Published models against onnxruntime. Each is skipped unless NUMBAKIT_MODELS has it."""

import numpy as np
import pytest

import numbakit as nk
from asv_bench.benchmarks.models import published
from tests.models.onnx_checks import assert_near, assert_runs_alike, normal, session

pytestmark = pytest.mark.slow
STREAMING = {  # by file: each state's output, and an example of the inputs that it leaves open
    "silero_vad.onnx": (
        {"state": "stateN"},
        {"input": np.zeros((1, 576)), "state": np.zeros((2, 1, 128)), "sr": 16000},
    ),
    "dtln_1.onnx": ({"input_3": "tf_op_layer_stack_2"}, {}),
    "dtln_2.onnx": ({"input_5": "tf_op_layer_stack_5"}, {}),
    "gtcrn_simple.onnx": ({f"{n}_cache": f"{n}_cache_out" for n in ("conv", "tra", "inter")}, {}),
}


def found(name):
    return published(name) or pytest.skip(f"needs {name}")


@pytest.mark.parametrize("name", STREAMING)
def test_a_streaming_model_matches_over_a_thousand_frames(name, rng):
    (state, like), model, run = (
        STREAMING[name],
        nk.load_model(found(name)),
        session(found(name)).run,
    )
    ours = {
        k: np.asarray(like[k], t.dtype) if k in like else np.zeros(*t)
        for k, t in model.inputs.items()
    }
    theirs, key, stream = dict(ours), next(iter(ours)), model.recurrent(state, like).stream()
    for loudness in np.abs(np.sin(np.arange(1000) / 30)):
        ours[key] = theirs[key] = abs(normal(rng, *ours[key].shape, scale=loudness))
        own, expected = (
            dict(zip(model.outputs, each, strict=True))
            for each in (model(**ours), run(None, theirs))
        )
        assert_near(
            (*own.values(), stream.step(ours[key])),
            [*expected.values(), next(iter(expected.values()))],
            1e-4,
        )
        for inputs, outputs in (ours, own), (theirs, expected):
            inputs |= {each: outputs[output] for each, output in state.items()}


@pytest.mark.parametrize("batch", [1, 13])
def test_deepcut(batch, rng):
    tokens = (rng.integers(count, size=(batch, 21)).astype(np.float32) for count in (100, 10))
    assert_runs_alike(found("deepcut.onnx"), *tokens)


@pytest.mark.parametrize("width", [64, 141])
def test_ddddocr(width, rng):
    assert_runs_alike(found("common.onnx"), normal(rng, 1, 1, 64, width))
