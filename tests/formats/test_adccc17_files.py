"""Each kind of file and pickle that commit adccc17 could write. See ../data/README.md."""

import pickle
from pathlib import Path

import numpy as np
import pytest

import numbakit as nk
from tests.arrays import assert_same
from tests.conftest import peer
from tests.formats.checks import assert_all_near

FOLDER = Path(__file__).parent.parent / "data" / "adccc17"
with np.load(FOLDER / "results.npz") as archive:
    RESULTS = dict(archive)
X = RESULTS["x"]


def under(prefix):
    return {key.removeprefix(prefix): v for key, v in RESULTS.items() if key.startswith(prefix)}


LAYERS = [key.removesuffix("/repr") for key in RESULTS if key.endswith("/repr")]
SAVED = [name for name in LAYERS if not RESULTS[f"{name}/repr"].item().startswith("Recurrent")]


def unpickled(name):
    return pickle.loads((FOLDER / f"{name}.pickle").read_bytes())


def assert_whole(layer, name):
    weights = under(f"{name}/weights/")
    assert repr(layer) == RESULTS[f"{name}/repr"].item()
    assert layer.state_dict().keys() == weights.keys()
    for key, weight in layer.state_dict().items():
        assert_same(weight, weights[key])
    assert_all_near([layer(X)[0]], [RESULTS[name]])


@pytest.mark.parametrize("name", LAYERS)
def test_pickled_layers(name):
    assert_whole(layer := unpickled(name), name)
    assert_whole(pickle.loads(pickle.dumps(layer)), name)


@pytest.mark.parametrize("name", SAVED)
def test_saved_layers(name, tmp_path):
    assert_whole(layer := nk.load(FOLDER / f"{name}.safetensors"), name)
    layer.save(again := tmp_path / "again.safetensors")
    assert_whole(nk.load(again), name)


@pytest.mark.parametrize("name", under("stream_"))
def test_streams_go_on_from_their_states(name):
    assert_all_near([unpickled(f"stream_{name}")(X)], [RESULTS[f"stream_{name}"]])


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize("name", [name for name in under("torch_") if "/" not in name])
def test_torch_modules_compute_and_train(name, torch):
    module = torch.load(FOLDER / f"torch_{name}.pt", weights_only=False)
    assert type(module) is getattr(peer("numbakit.torch"), type(module).__name__)
    (y := module(torch.tensor(X))[0]).sum().backward()
    grads, parameters = under(f"torch_{name}/grads/"), dict(module.named_parameters())
    assert parameters.keys() == grads.keys()
    assert_all_near([y.detach()], [RESULTS[f"torch_{name}"]])
    assert_all_near([parameters[key].grad for key in grads], grads.values())
