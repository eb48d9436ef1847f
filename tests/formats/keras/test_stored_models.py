"""`load_model` on files from old versions of Keras, whole and edited. They need only h5py."""

import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest

import numbakit as nk
from tests.arrays import assert_same
from tests.conftest import peer
from tests.formats.checks import assert_all_near
from tests.formats.keras.conftest import edit
from tests.formats.keras.test_stored_files import FOLDER

LATEST = "3.15.1.keras"
OTHERS = "1.2.2-saved-again.h5", "2.0.2.h5", "2.2.4.h5", "2.13.1.keras", "3.3.3.keras", "3.10.0.h5"


@pytest.fixture(autouse=True)
def h5py():
    return peer("h5py")


def stored(name):
    """The model, its inputs, and Keras's output."""
    with np.load(FOLDER / f"{name}.npz") as results:
        *inputs, y = results.values()
    return nk.load_model(FOLDER / name), inputs, y


@pytest.mark.parametrize(
    "name", [LATEST, *(pytest.param(n, marks=pytest.mark.slow) for n in OTHERS)]
)
def test_against_the_keras_that_wrote_it(name):
    model, inputs, expected = stored(name)
    assert_all_near([y := model(*inputs)], [expected])
    assert_same(model(*(x[1:2] for x in inputs)), y[1:2])
    assert_same(pickle.loads(pickle.dumps(model))(*inputs), y)


def test_names_and_shapes():
    model = nk.load_model(FOLDER / LATEST)
    assert model.inputs == {"ids": ((None, None), np.int32), "x": ((None, None, 2), np.float32)}
    assert model.outputs == {"head": ((None, None, 2), np.float32)}


def test_steps_give_the_whole_result():
    model, (ids, x), expected = stored(LATEST)
    assert_all_near([model.recurrent()({"ids": ids, "x": x})[0]], [expected])
    with pytest.raises(TypeError, match="takes no arguments for a Keras model"):
        model.recurrent({})
    with pytest.raises(ValueError, match="layer 'both': it looks ahead"):
        nk.load_model(FOLDER / "2.2.4.h5").recurrent()


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        (b'"units": 2', b'"units": 2000000000', r"\(2, \d000000000\), but the file has \(2, \d\)"),
        (b'"input_dim": 5', b'"input_dim": 50', r"'embedding'.*\(50, 2\), but .* \(5, 2\)"),
        (b'"use_bias": true', b'"use_bias": false', "the file has 1 more weights"),
        (b'"mask_value"', b'"level": 0, "mask_value"', "'masking'.*level = 0 is not supported"),
        (b'"kwargs": {}', b'"kwargs": {"flip": true}', "flip = True is not supported"),
        (b'"mask_zero": true, ', b"", "its config lacks 'mask_zero'"),
        (b'"tanh"', b'"sparsemax"', "activation = 'sparsemax' is not supported"),
        (b'"sparse": false', b'"sparse": true', "input 'ids': sparse = True"),
        (b'"int32"', b'"complex64"', "input 'ids': it holds complex64"),
        (b'"batch_shape": [null, null', b'"batch_shape": [null, 99999999999', "too large"),
        (b'"batch_shape": [null, null', b'"batch_shape": [null, -1', "its shape is"),
        (b'["masking", 0, 0]', b'["head", 0, 0]', "cycle"),
        (b'["masking", 0, 0]', b'["nowhere", 0, 0]', "damaged.*nowhere"),
    ],
)
def test_edited_configs(old, new, cause, tmp_path):
    path = Path(shutil.copy(FOLDER / LATEST, tmp_path))
    with pytest.raises(ValueError, match=cause):
        nk.load_model(edit(path, "config.json", lambda data: data.replace(old, new)))
