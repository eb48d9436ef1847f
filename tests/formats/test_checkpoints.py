"""What people keep beside PyTorch's weights, the names that they give them, and their shards."""

import argparse
import collections
import concurrent.futures
import datetime
import fractions
import json
import pathlib
import pickle
import re
import tarfile
import warnings

import numpy as np
import pytest

import numbakit as nk
from tests.arrays import assert_same
from tests.conftest import peer
from tests.formats.checks import assert_computes, assert_refused

NUMPY_SCALAR = np.float64(1).__reduce__()[0]


@pytest.fixture
def lstm(torch):
    return torch.nn.LSTM(3, 4, 2)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.ckpt"


@pytest.mark.parametrize("is_zip", [True, False])
@pytest.mark.parametrize("name", ["last.ckpt", "a.tar", "best.pth.tar", "pytorch_model.bin"])
def test_harmless_things_beside_the_weights(name, is_zip, lstm, torch, tmp_path):
    mean = np.asfortranarray(np.arange(6).reshape(2, 3), ">f4")
    checkpoint = {
        "folds": {np.int64(3): {np.str_("best"): lstm.state_dict()}},
        "scalars": [
            np.float64(0.5),
            np.float32(2),
            np.bool_(1),
            np.str_(""),
            np.datetime64(0, "s"),
        ],
        "args": argparse.Namespace(lr=np.float16(1), data=pathlib.Path("data")),
        "mean": mean,
        "labels": np.array([None, "a"]),
        "history": collections.defaultdict(list, loss=[1.0]),
        "made": (datetime.datetime.now(datetime.UTC), torch.__version__),
    }
    torch.save(checkpoint, path := tmp_path / name, _use_new_zipfile_serialization=is_zip)
    assert_computes(nk.load(path, "folds.3.best"), lstm, torch)
    arrays = nk.load_arrays(path)
    assert list(arrays) == [*lstm.state_dict(prefix="folds.3.best."), "mean"]
    np.testing.assert_array_equal(arrays["mean"], mean)


def test_scalars_from_numpy_1(lstm, torch, path):
    checkpoint = {"loss": np.float32(1), **lstm.state_dict()}
    torch.save(checkpoint, path, _use_new_zipfile_serialization=False)
    path.write_bytes(path.read_bytes().replace(b"numpy._core", b"numpy.core"))
    assert b"numpy.core" in path.read_bytes()
    assert_computes(nk.load(path), lstm, torch)


def test_an_array_that_claims_more_than_it_has(lstm, torch, path):
    class Claim:
        def __reduce__(self):
            *start, (version, _, *rest) = np.ones(2).__reduce__()
            return *start, (version, (10**12,), *rest)

    torch.save({"claim": Claim(), **lstm.state_dict()}, path)
    assert_computes(nk.load(path), lstm, torch)
    with pytest.raises(ValueError, match=r"claim is .*damaged"):
        nk.load_arrays(path)


def test_the_caller_s_safe_globals_hold_and_stay(lstm, torch, path):
    torch.save([fractions.Fraction(1, 3), np.float64(1), lstm.state_dict()], path)
    assert_refused(path, r"it holds objects that could run code.*\(fractions.Fraction\)")
    with torch.serialization.safe_globals([fractions.Fraction, NUMPY_SCALAR, np.dtype]):
        before = set(torch.serialization.get_safe_globals())
        with concurrent.futures.ThreadPoolExecutor(4) as pool:
            layers = list(pool.map(nk.load, [path] * 20))
        assert set(torch.serialization.get_safe_globals()) == before
    assert_computes(layers[-1], lstm, torch)


def test_another_thread_sees_nothing_of_a_load(lstm, torch, path):
    """It runs while the load is half way through the pickle."""
    seen, own, allowed = {}, type("Own", (), {}), torch.serialization
    torch.save(argparse.Namespace(rate=0.1), settings := path.with_name("settings.pt"))
    torch.save(datetime.timedelta(1), refused := path.with_name("refused.pt"))

    def meanwhile():
        seen["allowed"], seen["filters"] = set(allowed.get_safe_globals()), list(warnings.filters)
        seen["settings"] = torch.load(settings)
        with pytest.raises(pickle.UnpicklingError, match="timedelta"):
            torch.load(refused)
        allowed.add_safe_globals([own])

    def pause(*_):
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            pool.submit(meanwhile).result()

    torch.save([fractions.Fraction(1, 3), argparse.Namespace(), lstm.state_dict()], path)
    with allowed.safe_globals([argparse.Namespace, (pause, "fractions.Fraction")]):
        before, filters = set(allowed.get_safe_globals()), list(warnings.filters)
        assert_computes(nk.load(path), lstm, torch)
        after = set(allowed.get_safe_globals())
        assert torch.load(settings) == argparse.Namespace(rate=0.1)
    with allowed.safe_globals([own]):  # which takes it off the list again
        assert after == before | {own}
    assert seen == {"allowed": before, "filters": filters, "settings": argparse.Namespace(rate=0.1)}


def test_bytes_from_python_2(torch, path, recwarn):
    torch.save({"mean": np.uint8([200, 201])}, path, _use_new_zipfile_serialization=False)
    encoded = rb"h.X\x04\0\0\0\xc3\x88\xc3\x89q.h.\x86q.R"  # as Python 3 pickles those two bytes
    old, count = re.subn(encoded, b"U\x02\xc8\xc9", path.read_bytes(), flags=re.DOTALL)
    path.write_bytes(old)
    assert (count, nk.load_arrays(path)["mean"].tolist(), recwarn.list) == (1, [200, 201], [])


@pytest.mark.parametrize("version", ["2.6.0", "2.9.1+cpu", "2.10.0a0+git1"])
def test_a_pytorch_whose_unpickler_is_unsafe(version, lstm, torch, path, monkeypatch):
    torch.save(lstm.state_dict(), path)
    monkeypatch.setattr(torch, "__version__", version)
    for read in (nk.load, nk.load_all, nk.load_arrays):
        with pytest.raises(ImportError, match=f"needs PyTorch 2.10, not {re.escape(version)}"):
            read(path)
    monkeypatch.setattr(torch, "__version__", "2.10.0+cpu")
    assert_computes(nk.load(path), lstm, torch)


@pytest.mark.filterwarnings("ignore:Detected pickle protocol")
@pytest.mark.parametrize(
    ("protocol", "cause"), [(2, r"whole module.*rnn.LSTM"), (4, "a pickle protocol")]
)
def test_the_advice_for_code(protocol, cause, lstm, torch, path):
    torch.save(lstm, path, pickle_protocol=protocol)
    assert_refused(path, rf"{cause}.*torch.load\(path, weights_only=False\)")
    torch.save(torch.load(path, weights_only=False).state_dict(), path)
    assert_computes(nk.load(path), lstm, torch)


@pytest.mark.filterwarnings("ignore:.*(TorchScript|torch.jit|Converting a tensor)")
def test_the_advice_for_torchscript(lstm, torch, path):
    torch.jit.trace(lstm, torch.ones(2, 3)).save(path)
    assert_refused(path, r"TorchScript.*torch.jit.load\(path\).state_dict\(\)")
    torch.save(torch.jit.load(path).state_dict(), path)
    assert_computes(nk.load(path), lstm, torch)


def test_other_files_with_these_suffixes(lstm, torch, path):
    torch.save(lstm.state_dict(), path)
    with tarfile.open(bundle := path.with_suffix(".tar"), "w") as archive:
        archive.add(path, path.name)
    assert_refused(bundle, "it is a tar archive")
    np.arange(99.0).tofile(raw := path.with_suffix(".bin"))
    assert_refused(raw, "not what torch.save writes")


@pytest.fixture(params=[".safetensors", ".bin"])
def index(request, lstm, torch, tmp_path):
    """Of shards that are cut inside the layer."""
    save = torch.save if request.param == ".bin" else peer("safetensors.torch").save_file
    tensors, homes = list(lstm.state_dict(prefix="rnn.").items()), {}
    for n, part in enumerate([tensors[:4], tensors[4:6], tensors[6:]], 1):
        save(dict(part), tmp_path / (name := f"model-0000{n}-of-00003{request.param}"))
        homes |= dict.fromkeys(dict(part), name)
    index = tmp_path / f"model{request.param}.index.json"
    index.write_text(json.dumps({"metadata": {"total_size": 1216}, "weight_map": homes}))
    return index


def test_shards_load_through_their_index(index, lstm, torch):
    assert_refused(next(index.parent.glob("*1-of*")), "one shard of several.*load their index")
    assert_computes(nk.load(index, "rnn"), lstm, torch)
    arrays = nk.load_arrays(index)
    for key, tensor in lstm.state_dict(prefix="rnn.").items():
        assert_same(arrays.pop(key), tensor.numpy())
    assert not arrays


@pytest.mark.posix
def test_shards_in_a_model_cache(index, lstm, torch):
    (snapshot := index.parent / "snapshot").mkdir()
    for n, file in enumerate(list(index.parent.glob("model*"))):
        (snapshot / file.name).symlink_to(file.rename(file.with_name(f"blob{n}")))
    assert_computes(nk.load(snapshot / index.name), lstm, torch)


def test_an_index_with_tied_weights(index):
    tied = json.loads(index.read_text()) | {"metadata": {"head.weight": "rnn.weight_hh_l1"}}
    index.write_text(json.dumps(tied), "utf-8-sig")  # as some editors save it
    arrays = nk.load_arrays(index)
    assert_same(arrays["head.weight"], arrays["rnn.weight_hh_l1"])


def test_faulty_indices(index):
    whole, last = index.read_text(), next(index.parent.glob("*3-of*"))
    for text, cause in [
        (whole.replace("00003-of", "00002-of"), "shard model-00002.* lacks rnn.bias_ih_l1"),
        (whole.replace("00003-of", "00004-of"), "shard model-00004.* is not a file"),
        (whole.replace('"model', f'"../{index.parent.name}/model'), "not a file in the index's"),
        (whole[:-9], "truncated"),
        ('{"weight_map": {"w": 3}}', "damaged"),
        ('{"hidden_size": 4}', "not the index of a sharded state dict"),
    ]:
        index.write_text(text)
        assert_refused(index, cause)
    index.write_text(whole)
    last.write_bytes(last.read_bytes()[:-9])
    assert_refused(index, "its shard model-00003.*truncated")
