"""PyTorch's state dicts, in each kind of file that holds them."""

import io
import os
import zipfile

import numpy as np
import pytest

import numbakit as nk
from tests.arrays import assert_same, peak_bytes
from tests.conftest import peer
from tests.formats.checks import (
    assert_all_near,
    assert_computes,
    assert_damage_is_noticed,
    assert_every_cut_is_refused,
    assert_refused,
    assert_same_layer,
    flat,
)
from tests.processes import run_python

suffixes = pytest.mark.parametrize("suffix", [".safetensors", ".npz", ".pt", ".PTH"])


@pytest.fixture
def write(torch, tmp_path):
    def write(tensors, suffix):
        path = tmp_path / f"model{suffix}"
        if suffix == ".npz":
            np.savez(path, **{key: tensor.numpy() for key, tensor in tensors.items()})
        elif suffix == ".safetensors":
            peer("safetensors.torch").save_file(tensors, path, {"format": "pt"})
        else:
            torch.save(tensors, path, _use_new_zipfile_serialization=suffix == ".pt")
        return path

    return write


@pytest.fixture
def model(torch):
    nn = torch.nn
    torch.manual_seed(0)
    encoder = {"norm": nn.BatchNorm1d(3), "rnn": nn.LSTM(3, 5, 2, bidirectional=True, proj_size=2)}
    return nn.ModuleDict(
        {
            "embedding": nn.Embedding(9, 3),
            "encoder": nn.ModuleDict(encoder),
            "rnn": nn.GRU(3, 4, 11, bias=False),
            "rnn2": nn.LSTM(3, 3),
            "cells": nn.ModuleList([nn.LSTMCell(3, 6), nn.GRUCell(3, 8), nn.RNNCell(3, 12)]),
            "plain": nn.RNN(3, 12),
        }
    ).requires_grad_(False)


@suffixes
@pytest.mark.filterwarnings("ignore:LSTM with projections")
def test_layers_among_other_tensors(suffix, model, write, torch):
    path, x = write(model.state_dict(), suffix), torch.randn(7, 2, 3)
    with pytest.warns(UserWarning, match="left out of .*layer '(plain|cells.2)': .*tanh or relu"):
        layers = nk.load_all(path)
    assert sorted(layers) == ["cells.0", "cells.1", "encoder.rnn", "rnn", "rnn2"]
    for name in ("encoder.rnn", "rnn", "rnn2"):
        assert_all_near(flat(layers[name](x)), flat(model.get_submodule(name)(x)))
        assert_same_layer(nk.load(path, name), layers[name])
    assert_all_near(layers["cells.0"](x[:1])[1], [part[None] for part in model.cells[0](x[0])])
    assert_all_near(layers["cells.1"](x[:1])[1], [model.cells[1](x[0])])
    assert_refused(path, "several layers; choose a name from .*'encoder.rnn'")
    assert_refused(path, "name = 'other' is not one of its layers, .*'rnn2'", "other")
    with pytest.raises(TypeError, match="name must be a string or None, not 0"):
        nk.load(path, 0)


@suffixes
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float64"])
def test_dtypes(suffix, dtype, write, torch):
    if (suffix, dtype) == (".npz", "bfloat16"):
        pytest.skip("NumPy has no bfloat16")
    tensors = torch.nn.GRU(3, 4).to(getattr(torch, dtype)).state_dict()
    weights = nk.load(
        write(tensors | {"head.weight": torch.ones(2, 4).double()}, suffix)
    ).state_dict()
    for key, tensor in tensors.items():
        assert_same(weights[key], (tensor if dtype == "float64" else tensor.float()).numpy())


@pytest.mark.slow
def test_bfloat16_needs_no_other_import(write, torch):
    path = write(torch.nn.GRU(3, 4).bfloat16().state_dict(), ".safetensors")
    assert run_python(f"import numbakit; print(numbakit.load({str(path)!r}))") == "GRU(3, 4)"


@suffixes
@pytest.mark.parametrize("activation", ["tanh", "relu"])
def test_a_plain_rnn_must_be_told_its_activation(activation, suffix, write, torch):
    module = torch.nn.RNN(3, 4, 2, nonlinearity=activation, bidirectional=True, batch_first=True)
    path = write(module.state_dict(prefix="rnn."), suffix)
    advice = r"tanh or relu; state it, as in nk.load\(path, 'rnn', activation='tanh'\)"
    assert_refused(path, advice)
    with pytest.raises(ValueError, match=advice):
        nk.load_all(path)
    assert_computes(nk.load(path, "rnn", activation=activation, batch_first=True), module, torch)
    assert nk.load(path, activation=activation).activation == activation


def test_the_only_gated_layer_needs_no_name(write, torch):
    model = torch.nn.ModuleDict({"plain": torch.nn.RNN(3, 4), "gru": torch.nn.GRU(3, 4)})
    path = write(model.state_dict(), ".pt")
    assert_computes(nk.load(path), model.gru, torch)
    with pytest.raises(ValueError, match="several layers"):  # or the GRU would get the relu
        nk.load(path, activation="relu")


@suffixes
def test_every_array(suffix, model, write, torch):
    tensors = model.state_dict() | {"flags": torch.ones(2).bool(), "half": torch.rand(3).half()}
    arrays = nk.load_arrays(write(tensors, suffix))
    assert arrays.keys() == tensors.keys()
    for key, tensor in tensors.items():
        assert_same(arrays[key], tensor.numpy())
        assert arrays[key].flags.writeable


@pytest.mark.parametrize("suffix", [".safetensors", ".pt"])
def test_arrays_of_dtypes_that_numpy_lacks(suffix, write, torch):
    tensor = torch.rand(3).bfloat16()
    assert_same(nk.load_arrays(write({"w": tensor}, suffix))["w"], tensor.float().numpy())
    with pytest.raises(ValueError, match=r"w holds .*8.*NumPy lacks; save it as float32"):
        nk.load_arrays(write({"w": tensor.to(torch.float8_e4m3fn)}, suffix))


def test_a_training_checkpoint(write, torch):
    model = torch.nn.DataParallel(torch.nn.ModuleDict({"gru": torch.nn.GRU(3, 4)}))
    optimiser = torch.optim.Adam(model.parameters())
    model.module.gru(torch.ones(2, 3))[0].sum().backward()
    optimiser.step()
    checkpoint = {"epoch": 3, "model": model.state_dict(), "optimizer": optimiser.state_dict()}
    checkpoint |= {"best": {7: [None, dict(model.module.gru.named_parameters())]}}
    layers = nk.load_all(write(checkpoint, ".pt"))
    assert list(layers) == ["model.module.gru", "best.7.1"]
    for layer in layers.values():
        assert_same_layer(layer, nk.GRU.from_state_dict(model.module.gru.state_dict()))


def test_a_checkpoint_from_a_gpu(write, torch, monkeypatch):
    tensors = torch.nn.GRU(3, 4).state_dict()
    with monkeypatch.context() as patch:
        patch.setattr(torch.serialization, "location_tag", lambda _: "cuda:3")
        path = write(tensors, ".pt")
    assert b"cuda:3" in path.read_bytes()
    assert_same_layer(nk.load(path), nk.GRU.from_state_dict(tensors))


class MakesAFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_no_code_is_run(write, torch, tmp_path):
    tensors, trap = torch.nn.GRU(3, 4).state_dict(), MakesAFolder(tmp_path / "ran")
    assert_refused(write(tensors | {"extra": trap}, ".pt"), "could run code.*mkdir")
    assert_refused(write(torch.nn.GRU(3, 4), ".pt"), "whole module.*rnn.GRU")
    np.savez(path := tmp_path / "a.npz", **tensors, extra=np.array(trap))
    assert nk.load(path).hidden_size == 4
    np.savez(path, **tensors | {"bias_ih_l0": np.array([trap])})
    assert_refused(path, "bias_ih_l0.*Object arrays")
    with pytest.raises(ValueError, match="Object arrays"):
        nk.load_arrays(path)
    assert not trap.path.exists()


@suffixes
def test_a_truncated_file(suffix, write, torch):
    assert_every_cut_is_refused(write(torch.nn.LSTM(3, 4).state_dict(), suffix))


@suffixes
def test_faulty_layers(suffix, write, torch):
    good = torch.nn.LSTM(3, 4, 2).state_dict()
    for changes, cause in [
        ({"weight_hh_l0": None}, r"lacks \['weight_hh_l0'\]"),
        ({"weight_ih_l0": None}, r"lacks \['weight_ih_l0'\]"),
        ({"bias_hh_l1": None}, r"lacks \['bias_hh_l1'\]"),
        ({"weight_ih_l1": None}, "surplus.*weight_hh_l1"),
        ({"weight_hh_l0": torch.ones(8, 4)}, r"\(8, 4\), which fits neither"),
        ({"weight_hh_l0": torch.ones(())}, r"\(\), which fits neither"),
        ({"weight_ih_l0": torch.ones(4 * 10**9, 0)}, "input_size must be at least 1"),
        ({"bias_ih_l0": torch.ones(15)}, r"bias_ih_l0 must have shape \(16,\)"),
        ({"weight_hh_l0": torch.ones(16, 4).char()}, "weight_hh_l0 holds .*8, not floats"),
    ]:
        tensors = {
            f"bad.{k}": tensor for k, tensor in (good | changes).items() if tensor is not None
        }
        path = write(tensors | torch.nn.GRU(3, 4).state_dict(prefix="good."), suffix)
        assert_refused(path, f"layer 'bad': .*{cause}", "bad")
        assert nk.load(path, "good").hidden_size == 4
        with pytest.raises(ValueError, match=cause):
            nk.load_all(path)


def test_files_without_a_layer(write, torch):
    assert_refused(
        write(torch.nn.Linear(2, 2).state_dict(), ".npz"), r"no LSTM.*\['weight', 'bias'"
    )
    assert_refused(write(torch.ones(3), ".pt"), "no LSTM or GRU")


@pytest.mark.parametrize("way", ["prune", "parametrizations"])
def test_a_reparametrised_layer_is_not_dropped(way, write, torch):
    module, tools = torch.nn.GRU(3, 4, 2, bias=False), peer(f"torch.nn.utils.{way}")
    for name in ("weight_ih_l1", "weight_hh_l1"):
        (tools.identity if way == "prune" else tools.weight_norm)(module, name)
    assert_refused(write(module.state_dict(), ".pt"), "weight_ih_l1 is pruned or reparametrised")
    permanent = peer("torch.nn.utils.parametrize").remove_parametrizations
    for name in ("weight_ih_l1", "weight_hh_l1"):
        (tools.remove if way == "prune" else permanent)(module, name)
    assert_computes(nk.load(write(module.state_dict(), ".pt")), module, torch)


def test_tensors_without_their_values(write, torch):
    good = torch.nn.GRU(3, 4).state_dict()
    for tensor, cause in [
        (torch.ones(1).half().expand(12, 10**10), r"claims shape \(12, 10000000000\).* 2 bytes"),
        (torch.ones(12, 3, device="meta"), "a meta tensor"),
        (torch.ones(12, 3).to_sparse(), "sparse"),
    ]:
        assert_refused(write(good | {"weight_ih_l0": tensor}, ".pt"), cause)


def test_npz_allocates_only_for_the_layer_that_it_really_holds(tmp_path):
    layer, path, header = nk.GRU(3, 4), tmp_path / "a.npz", io.BytesIO()
    weights = {key: np.asfortranarray(w, ">f4") for key, w in layer.state_dict().items()}
    np.savez_compressed(path, **weights, embedding=np.zeros(10**6))
    assert_same_layer(nk.load(path), layer)
    assert peak_bytes(lambda: nk.load(path)) < 10**6

    claim = {"descr": "<f4", "fortran_order": False, "shape": (12, 10**8)}
    np.lib.format.write_array_header_1_0(header, claim)
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("big.weight_ih.npy", header.getvalue())
    assert peak_bytes(lambda: assert_refused(path, r"claims shape \(12, 1000", "big")) < 10**6


@pytest.mark.parametrize(
    ("options", "end"), [({"num_layers": 2}, "_l1"), ({"bidirectional": True}, "_l0_reverse")]
)
def test_tied_weights(options, end, torch, tmp_path):
    lstm, path = torch.nn.LSTM(4, 4, **options), tmp_path / "tied.safetensors"
    for name in ("weight_ih", "weight_hh", "bias_ih", "bias_hh"):
        setattr(lstm, name + end, getattr(lstm, f"{name}_l0"))
    model = torch.nn.ModuleDict({"encoder": lstm, "decoder": lstm})
    peer("safetensors.torch").save_model(model, path, {"format": "pt"})
    layers = nk.load_all(path)
    assert list(layers) == ["decoder", "encoder"]
    for layer in layers.values():
        assert_computes(layer, lstm, torch)
    assert nk.load_arrays(path).keys() == model.state_dict().keys()


def test_a_weight_tied_to_one_that_is_missing(torch, tmp_path):
    tensors, path = torch.nn.GRU(4, 4, bias=False).state_dict(), tmp_path / "tied.safetensors"
    peer("safetensors.torch").save_file(tensors, path, {"bias_ih_l0": "gone", "bias_hh_l0": "gone"})
    assert_refused(path, "gone is truncated")


@suffixes
def test_a_shard_is_not_a_smaller_layer(suffix, write, torch):
    tensors = torch.nn.LSTM(3, 4, 2).state_dict()
    path = write({key: tensor for key, tensor in tensors.items() if "_l0" in key}, suffix)
    for stem in ("model-00001-of-00002", "pytorch_model-00001-of-00010", "a_1_of_2", "shard_0"):
        assert_refused(path := path.rename(path.with_stem(stem)), "one shard of several")
    for stem in ("model-00001-of-00001", "best_of_3"):
        path = path.rename(path.with_stem(stem))
        assert nk.load(path).num_layers == 1


@pytest.mark.parametrize(("kept", "lost"), [("02", "weight_ih_l1"), ("12", "weight_ih_l0")])
def test_gaps_in_the_layers(kept, lost, write, torch):
    tensors = torch.nn.GRU(4, 4, 3).state_dict(prefix="cut.")
    tensors = {key: tensor for key, tensor in tensors.items() if key[-1] in kept}
    with pytest.raises(ValueError, match=f"layer 'cut': .*lacks .*{lost}"):
        nk.load_all(write(tensors | torch.nn.GRU(3, 4).state_dict(prefix="whole."), ".pt"))


@pytest.mark.parametrize("suffix", [".safetensors", ".pt"])
@pytest.mark.parametrize("has_dropped_copy", [True, False])
@pytest.mark.parametrize(
    ("prefix", "raw_prefix"),
    [("", ""), ("rnn.module.", "rnn.module."), ("rnn.module.", "rnn."), ("module.", "")],
)
def test_weight_drop(prefix, raw_prefix, has_dropped_copy, suffix, write, torch):
    lstm = torch.nn.LSTM(3, 4, 2)
    tensors = lstm.state_dict(prefix=prefix)
    for name in ("weight_hh_l0", "weight_hh_l1"):
        tensors[f"{raw_prefix}{name}_raw"] = raw = tensors.pop(prefix + name)
        if has_dropped_copy:
            tensors[prefix + name] = torch.nn.functional.dropout(raw)
    assert_computes(nk.load(write(tensors, suffix)), lstm, torch)


def test_a_raw_weight_above_two_layers(write, torch):
    tensors = torch.nn.ModuleList([torch.nn.GRU(3, 4), torch.nn.GRU(3, 4)]).state_dict()
    path = write(tensors | {"weight_hh_l0_raw": torch.ones(12, 4)}, ".pt")
    assert_refused(path, "weight_hh_l0_raw.* could belong to any of", "0")


@pytest.mark.parametrize(
    ("kind", "prefix", "extra"),
    [
        ("LSTM", "rnn.", "start"),
        ("LSTMCell", "rnn.", "cell_norm.weight"),
        ("LSTMCell", "", "anything"),
        ("LSTM", "", "weight_hh_l0_scale"),
        ("LSTM", "", "ln_cell.weight"),
        ("GRU", "", "h0"),
    ],
)
def test_parts_that_no_standard_layer_has(kind, prefix, extra, write, torch):
    tensors = getattr(torch.nn, kind)(3, 4).state_dict(prefix=prefix)
    path = write(tensors | {prefix + extra: torch.ones(4)}, ".pt")
    assert_refused(path, f"also has .*{extra}.*nk.load_arrays to from_state_dict")
    others = {key: w for key, w in nk.load_arrays(path).items() if key != prefix + extra}
    made = getattr(nk, kind.removesuffix("Cell")).from_state_dict
    assert_same_layer(made(others, prefix=prefix), made(tensors, prefix=prefix))


def test_a_stale_weight_beside_its_parts(write, torch):
    tensors = torch.nn.GRU(3, 4).state_dict() | {"weight_hh_l0_v": torch.ones(12, 4)}
    assert_refused(write(tensors, ".pt"), "weight_hh_l0 is pruned or reparametrised")


@pytest.mark.parametrize("suffix", [".npz", ".pt"])
def test_zeroed_bytes(suffix, write, torch):
    tensors = torch.nn.LSTM(3, 40).state_dict()
    path, start = write(tensors, suffix), tensors["weight_hh_l0"].numpy().tobytes()[:64]
    path.write_bytes(path.read_bytes().replace(start, bytes(64)))
    assert_refused(path, "damaged.*CRC")


def test_a_checkpoint_without_crcs(write, torch):
    module = torch.nn.GRU(3, 4)
    with peer("torch.utils.serialization").config.patch({"save.compute_crc32": False}):
        path = write(module.state_dict(), ".pt")
    assert_computes(nk.load(path), module, torch)


def test_an_npz_header_that_claims_too_little(tmp_path):
    np.savez(path := tmp_path / "a.npz", **nk.GRU(90, 40).state_dict())
    path.write_bytes(path.read_bytes().replace(b"(120, 90)", b"(120, 10)"))
    assert_refused(path, "weight_ih_l0 is .*damaged")


@pytest.mark.slow
@pytest.mark.parametrize("suffix", [".npz", ".pt"])
def test_no_damaged_byte_gives_another_layer(suffix, write, torch):
    tensors = torch.nn.GRU(1, 2, 2).state_dict()
    assert_damage_is_noticed(write(tensors, suffix), nk.GRU.from_state_dict(tensors))
