"""Our own files, and the arguments of `save` and `load`."""

import inspect
import json
import os
import pickle
import stat
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import numbakit as nk
from tests.conftest import peer
from tests.formats.checks import (
    assert_all_near,
    assert_damage_is_noticed,
    assert_every_cut_is_refused,
    assert_refused,
    assert_same_layer,
)
from tests.processes import run_python

VERSION_1 = Path(__file__).parent.parent / "data" / "version_1.safetensors"
SHARED = {"num_layers": 2, "bias": False, "batch_first": True, "dropout": 0.1, "reverse": True}
SHARED |= {"bidirectional": True, "dtype": np.float64, "engine": "blas", "activation": "relu"}
OPTIONS = {
    nk.LSTM: SHARED
    | {"proj_size": 2, "peepholes": True, "cell_clip": 1 / 3, "gate_activation": "tanh"},
    nk.GRU: SHARED | {"reset_after": False, "gate_activation": "hard_sigmoid"},
    nk.RNN: SHARED,
}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "layer.safetensors"


def metadata_of(path):
    with safetensors.safe_open(path, "numpy") as file:
        return file.metadata()


def rewrite(path, changes):
    library = safetensors.numpy
    library.save_file(library.load_file(path), path, metadata_of(path) | changes)


@pytest.mark.parametrize("kind", OPTIONS)
def test_every_option_survives(kind, path):
    changed = OPTIONS[kind]
    assert {*changed, "input_size", "hidden_size", "rng"} == set(inspect.signature(kind).parameters)
    for options in [{}, *({name: value} for name, value in changed.items())]:
        for given in (options, changed | {"reverse": False}):
            (layer := kind(3, 5, **given)).save(path)
            assert_same_layer(nk.load(path), layer)


def test_pytorch_reads_the_file(torch, path):
    (layer := nk.LSTM(3, 5, 2, bidirectional=True, proj_size=2)).save(path)
    module = torch.nn.LSTM(3, 5, 2, bidirectional=True, proj_size=2)
    module.load_state_dict(peer("safetensors.torch").load_file(path))
    assert_same_layer(nk.LSTM.from_state_dict(module.state_dict()), layer)


@pytest.mark.parametrize("kind", OPTIONS)
@pytest.mark.filterwarnings("ignore:dropout option", "ignore:LSTM with projections")
def test_pytorch_computes_the_same_or_refuses(kind, torch, path):
    x, read = torch.randn(4, 4, 3) * 9, peer("safetensors.torch").load_file
    known = {"num_layers", "bias", "batch_first", "dropout", "bidirectional", "proj_size"}
    changes = [*OPTIONS[kind].items(), ("activation", "softsign"), ("activation", "linear")]
    for name, value in changes:
        (layer := kind(3, 5, **{name: value})).save(path)
        theirs = {name: value} if name in known else {}
        if (kind, value) == (nk.RNN, "relu"):
            theirs = {"nonlinearity": value}
        module = getattr(torch.nn, kind.__name__)(3, 5, **theirs).eval()
        if theirs or name in ("dtype", "engine"):
            module.load_state_dict(read(path))
            assert_all_near([layer(x)[0]], [module(x)[0].detach()])
        else:
            with pytest.raises(RuntimeError, match=f"Unexpected key.*({name}={value}|weight_ch)"):
                module.load_state_dict(read(path))
        assert nk.load_arrays(path).keys() == layer.state_dict().keys()


def test_options_that_were_lost_with_the_metadata_are_not_guessed(path):
    nk.GRU(3, 5, reset_after=False).save(path)
    safetensors.numpy.save_file(safetensors.numpy.load_file(path), path)
    assert_refused(path, "numbakit.needs.reset_after=False")


def test_version_1_stays_readable():
    options = {"batch_first": True, "reverse": True, "peepholes": True, "cell_clip": 0.75}
    layer = nk.LSTM(2, 3, 2, dropout=0.25, proj_size=1, **options)
    layer.load_state_dict(
        {
            key: np.arange(array.size).reshape(array.shape) / 16 - n
            for n, (key, array) in enumerate(layer.state_dict().items())
        }
    )
    assert_same_layer(nk.load(VERSION_1), layer)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"numbakit.format_version": "3"}, "format version 3, .* reads versions 1 and 2; upgrade"),
        ({"numbakit.format_version": "2"}, "metadata is .*damaged"),
        ({"numbakit.format_version": "one"}, "metadata is .*damaged"),
        ({"numbakit.options": "{"}, "metadata is .*damaged"),
        ({"numbakit.options": "[1]"}, "metadata is .*damaged"),
    ],
)
def test_bad_metadata(changes, cause, path):
    nk.GRU(3, 5).save(path)
    rewrite(path, changes)
    assert_refused(path, cause)


@pytest.mark.parametrize(
    ("claim", "cause"),
    [
        ({"num_layers": 10**12}, "num_layers = 1000000000000, but the tensors have 1"),
        ({"hidden_size": 10**9}, "hidden_size = 1000000000, but the tensors have 5"),
        ({"dtype": "float64"}, "dtype = 'float64', but the tensors have 'float32'"),
        ({"dropout": 2}, r"dropout = 2 is not in \[0, 1\]"),
        ({"reset_after": "no"}, "reset_after"),
        ({"zoneout": 0.5}, "no option 'zoneout'; upgrade numbakit"),
    ],
)
def test_false_options(claim, cause, path):
    nk.GRU(3, 5).save(path)
    options = json.loads(metadata_of(path)["numbakit.options"])
    rewrite(path, {"numbakit.options": json.dumps(options | claim)})
    assert_refused(path, cause)


@pytest.mark.parametrize("kind", OPTIONS)
def test_no_damaged_byte_gives_another_layer(kind, path):
    (layer := kind(1, 3, **OPTIONS[kind] | {"bidirectional": False, "num_layers": 1})).save(path)
    options = json.dumps(metadata_of(path)["numbakit.options"]).encode()
    assert_damage_is_noticed(path, layer, spared=options)  # which users may edit


def test_the_checksum_covers_what_is_still_a_valid_layer(path):
    library, layer = safetensors.numpy, nk.LSTM(3, 5, cell_clip=0.5)
    layer.save(path)
    weights, metadata = library.load_file(path), metadata_of(path)
    swapped = {"bias_ih_l0": weights["bias_hh_l0"], "bias_hh_l0": weights["bias_ih_l0"]}
    for tensors in (weights | swapped, {key: w.astype("f2") for key, w in weights.items()}):
        library.save_file(tensors, path, metadata)
        assert_refused(path, "damaged.*drop numbakit.checksum")
    library.save_file(weights, path, metadata | {"numbakit.options": "{}"})
    assert nk.load(path).cell_clip is None


def test_a_truncated_file(path):
    nk.GRU(3, 5).save(path)
    assert_every_cut_is_refused(path)


@pytest.mark.parametrize("step", ["fsync", "replace"])
@pytest.mark.parametrize("fault", [OSError(28, "No space left on device"), KeyboardInterrupt()])
def test_a_failed_save_leaves_the_old_file_and_no_other(step, fault, path, monkeypatch):
    def fail(*_):
        raise fault

    (old := nk.GRU(3, 5)).save(path)
    monkeypatch.setattr(os, step, fail)
    with pytest.raises(type(fault)):
        nk.LSTM(3, 5).save(path)
    assert list(path.parent.iterdir()) == [path]
    assert_same_layer(nk.load(path), old)


@pytest.mark.posix
def test_modes_and_links_are_those_of_a_plain_write(path):
    plain, link = path.with_name("plain"), path.with_name("latest.safetensors")
    plain.touch()
    nk.GRU(3, 5).save(path)
    assert path.stat().st_mode == plain.stat().st_mode
    path.chmod(0o640)
    link.symlink_to(path.name)
    (layer := nk.LSTM(3, 5)).save(link)
    assert link.is_symlink()
    assert stat.S_IMODE(path.stat().st_mode) == 0o640
    assert_same_layer(nk.load(path), layer)


def test_paths(path, monkeypatch):
    monkeypatch.chdir(path.parent)
    layer = nk.GRU(3, 5)
    for name in ("a.v2.SafeTensors", "modèle 1.safetensors", "n" * 240 + ".safetensors"):
        layer.save(name)
        assert_same_layer(nk.load(os.fsencode(name)), layer)
    with pytest.raises(ValueError, match=r"path = 'a.npz' must end in .safetensors"):
        layer.save("a.npz")
    with pytest.raises(FileNotFoundError, match=r"nowhere.a\.safetensors"):
        layer.save("nowhere/a.safetensors")
    path.mkdir()
    with pytest.raises(FileExistsError, match="not a regular file"):
        layer.save(path)


@pytest.mark.parametrize("read", [nk.load, nk.load_all, nk.load_arrays])
def test_bad_paths_to_load(read, tmp_path):
    with pytest.raises(TypeError, match="path must be a string or a path, not 3"):
        read(3)
    with pytest.raises(ValueError, match=r"path = 'a.txt' must end in one of .safetensors, "):
        read("a.txt")
    (pointer := tmp_path / "a.h5").write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(ValueError, match="only a Git LFS pointer"):
        read(pointer)
    for suffix in ("safetensors", "npz", "pt", "json", "onnx", "keras", "h5"):
        with pytest.raises(FileNotFoundError, match=f"absent.{suffix}"):
            read(tmp_path / f"absent.{suffix}")


@pytest.mark.parametrize(
    ("suffix", "library", "extra"),
    [
        ("pth", "torch", "torch"),
        ("onnx", "onnx", "onnx"),
        ("keras", "h5py", "keras"),
    ],
)
def test_a_missing_library_names_its_extra(suffix, library, extra, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, library, None)
    (path := tmp_path / f"model.{suffix}").touch()
    with pytest.raises(ImportError, match=rf"{library} is needed.*numbakit\[{extra}\]"):
        nk.load(path)


def test_importing_numbakit_imports_no_format_library():
    code = "import sys, numbakit; print({'torch', 'onnx', 'h5py', 'safetensors'} & {*sys.modules})"
    assert run_python(code) == "set()"


@pytest.mark.parametrize("weight_dtype", ["int8", "float16"])
@pytest.mark.parametrize("kind", OPTIONS)
def test_a_quantised_layer_is_stored_small(kind, weight_dtype, path, rng):
    options = OPTIONS[kind] | {"reverse": False, "dtype": "f4", "rng": 0}
    if kind is nk.LSTM:  # with gates of tanh, errors grow, and so some matrices stay in float32
        options["gate_activation"] = "sigmoid"
    layer, x = kind(80, 90, **options), rng.random((3, 80))
    layer.save(path)
    whole = path.stat().st_size
    assert metadata_of(path)["numbakit.format_version"] == "1"
    (small := layer.quantize(weight_dtype)).save(path)
    assert metadata_of(path)["numbakit.format_version"] == "2"
    assert path.stat().st_size < whole * (0.55 if weight_dtype == "float16" else 0.33)
    assert_same_layer(nk.load(path), small)
    assert nk.load(path)(x)[0].tobytes() == small(x)[0].tobytes()


def version_2_layer():
    layer = nk.GRU(4, 3, 2, batch_first=True, activation="relu")
    weights = {
        key: np.cos(n + np.arange(array.size)).round(3).reshape(array.shape)
        for n, (key, array) in enumerate(layer.state_dict().items())
    }
    weights["weight_ih_l0"][:, 0] /= 1000  # so that it stays float32 under int8
    layer.load_state_dict(weights)
    return layer


@pytest.mark.parametrize("weight_dtype", ["int8", "float16"])
def test_version_2_stays_readable(weight_dtype):
    file = VERSION_1.with_name(f"version_2_{weight_dtype}.safetensors")
    tensors, layer = safetensors.numpy.load_file(file), nk.load(file)
    assert repr(layer) == f"{version_2_layer()!r}.quantize('{weight_dtype}')"
    assert layer.kept_in_float32 == (("weight_ih_l0",) if weight_dtype == "int8" else ())
    for key, weight in version_2_layer().state_dict().items():
        assert np.abs(layer.state_dict()[key] - weight).max() < 0.5 / 127
    assert tensors["weight_hh_l1"].dtype == weight_dtype
    for key, weight in layer.state_dict().items():
        assert (weight == tensors[key] * tensors.get(f"{key}.scales", 1)).all()
    assert_same_layer(pickle.loads(file.with_suffix(".pickle").read_bytes()), layer)


def test_a_damaged_quantised_file(path):
    (layer := nk.RNN(2, 3, rng=0).quantize("int8")).save(path)
    library, metadata = safetensors.numpy, metadata_of(path)
    tensors = library.load_file(path)
    assert_damage_is_noticed(path, layer, json.dumps(metadata["numbakit.options"]).encode())
    del metadata["numbakit.checksum"]
    library.save_file(tensors | {"weight_hh_l0.scales": np.ones(3, "f4")}, path, metadata)
    assert_refused(path, "weight_hh_l0.scales has no scale for each")
