"""Files and pickles from an earlier release, which outlive new options. See ../data/README.md."""

import dataclasses
import pickle
from pathlib import Path

import numpy as np
import pytest

import numbakit as nk
from tests.conftest import peer
from tests.formats.checks import assert_all_near

FOLDER = Path(__file__).parent.parent / "data" / "15dcf80"
DEFAULTS = {"input_size": 2, "hidden_size": 3, "num_layers": 1, "bias": True, "dropout": 0}
DEFAULTS |= {"batch_first": False, "bidirectional": False, "reverse": False}
DEFAULTS |= {"dtype": "float32", "engine": "auto"}
CHANGED = DEFAULTS | {"num_layers": 2, "bias": False, "batch_first": True, "dropout": 0.25}
CHANGED |= {"dtype": "float64", "engine": "blas"}
LSTM_ONLY = {"proj_size": 2, "peepholes": True, "cell_clip": 0.125}
OPTIONS = {
    "lstm_defaults": DEFAULTS | {"proj_size": 0, "peepholes": False, "cell_clip": None},
    "lstm_options": CHANGED | LSTM_ONLY | {"bidirectional": True},
    "gru_defaults": DEFAULTS | {"reset_after": True},
    "gru_options": CHANGED | {"reverse": True, "reset_after": False},
}


@pytest.fixture(scope="module")
def results():
    with np.load(FOLDER / "results.npz") as archive:
        return dict(archive)


@pytest.fixture(autouse=True, params=[{}, {"novelty": False}], ids=["today", "with a new option"])
def new_options(request, monkeypatch):
    added = [(name, bool, default) for name, default in request.param.items()]
    for kind in (nk.LSTM, nk.GRU):
        grown = dataclasses.make_dataclass("Grown", added, bases=(kind._options_type,), frozen=True)
        monkeypatch.setattr(kind, "_options_type", grown)
    return request.param


def unpickled(name):
    return pickle.loads((FOLDER / f"{name}.pickle").read_bytes())


def loaded(name):
    return nk.load(FOLDER / f"{name}.safetensors")


@pytest.mark.parametrize("read", [loaded, unpickled])
@pytest.mark.parametrize("name", OPTIONS)
def test_layers(name, read, results, new_options):
    layer = read(name)
    assert layer.__getstate__()["options"].items() >= (OPTIONS[name] | new_options).items()
    assert_all_near([layer(results["x"])[0]], [results[name]])


def test_a_checksum_stays_valid(results):
    layer = nk.load(FOLDER.parent / "checksummed.safetensors")
    assert_all_near([layer(results["x"])[0]], [results["lstm_options"]])


def test_a_stream_goes_on_from_its_state(results):
    assert_all_near([unpickled("stream")(results["x"])], [results["stream"]])


@pytest.mark.parametrize("kind", ["LSTM", "GRU"])
def test_torch_modules(kind, results, torch):
    name = f"torch_{kind.lower()}"
    module = torch.load(FOLDER / f"{name}.pt", weights_only=False)
    assert type(module) is getattr(peer("numbakit.torch"), kind)
    assert_all_near([module(torch.tensor(results["x"]))[0].detach()], [results[name]])
