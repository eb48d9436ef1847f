"""Files from old versions of Keras, whole and damaged. They need only h5py."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import numbakit as nk
from tests.conftest import peer
from tests.formats.checks import assert_all_near, assert_refused
from tests.processes import run_python

FOLDER = Path(__file__).parents[2] / "data" / "old_keras"
KERNEL = "model_weights/lstm/lstm/kernel:0"


@pytest.fixture(autouse=True)
def h5py():
    return peer("h5py")


@pytest.fixture
def copy(tmp_path):
    return Path(shutil.copy(FOLDER / "2.2.4.h5", tmp_path))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["1.2.2-saved-again.h5", "2.0.2.h5", "2.2.4.h5", "2.13.1.keras"])
def test_against_the_keras_that_wrote_it(name):
    layers, arrays = nk.load_all(FOLDER / name), nk.load_arrays(FOLDER / name)
    assert list(layers) == ["lstm", "gru", "both"]
    with np.load(FOLDER / f"{name}.npz") as results:
        y, expected = results["x"], results["y"]
    for layer in layers.values():
        y, _ = layer(y)
    assert_all_near([y @ arrays["head.0"] + arrays["head.1"]], [expected])


def test_keras_1():
    """1.2.2-saved-again.h5 comes of following this advice."""
    assert_refused(FOLDER / "1.2.2.h5", "from Keras 1.2.2.* load it in Keras 2.2 and save it again")


@pytest.mark.parametrize("way", ["link", "external", "virtual"])
def test_no_other_file_is_read(way, h5py, copy):
    other = str(FOLDER / "2.2.4.h5")
    with h5py.File(copy, "r+") as file:
        shape = file[KERNEL].shape
        del file[KERNEL]
        if way == "link":
            file[KERNEL] = h5py.ExternalLink(other, KERNEL)
        elif way == "external":
            file.create_dataset(KERNEL, shape, "f4", external=other)
        else:
            layout = h5py.VirtualLayout(shape, "f4")
            layout[:] = h5py.VirtualSource(other, KERNEL, shape)
            file.create_virtual_dataset(KERNEL, layout)
    assert_refused(copy, "damaged.*kernel:0|kernel:0 claims shape .* only 0 bytes", "lstm")


@pytest.mark.parametrize("name", ["model_weights", "model_weights/lstm"])
def test_a_link_in_place_of_a_group_is_not_followed(name, h5py, copy):
    with h5py.File(copy, "r+") as file:
        del file[name]
        file[name] = h5py.ExternalLink(str(FOLDER / "2.2.4.h5"), name)
    assert_refused(copy, "damaged|no LSTM", "lstm")


def test_a_damaged_type_of_text_does_not_crash_h5py(copy):
    text_type = b"keras_version\0\0\0\x19"  # the next byte says that its items are characters
    copy.write_bytes(copy.read_bytes().replace(text_type + b"\x01", text_type + b"\x13"))
    code = f"""
        import numbakit, pytest
        print(pytest.raises(ValueError, numbakit.load, {str(copy)!r}).value)
    """
    assert "damaged" in run_python(code)
