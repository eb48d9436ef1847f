"""A test that writes a model runs for Keras 3 and Keras 2 (tf_keras), and for both suffixes."""

import zipfile

import numpy as np
import pytest

from tests.conftest import peer
from tests.formats.checks import assert_all_near, flat

MARKS = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore:__array__ implementation", "ignore:You are saving"),
]
EVERYTHING = {"return_sequences": True, "return_state": True}


def only(*writers):
    return pytest.mark.parametrize("writer", writers)


@pytest.fixture(params=["keras.keras", "keras.h5", "tf_keras.keras", "tf_keras.h5"])
def writer(request):
    return request.param


@pytest.fixture
def keras(writer):
    peer("tensorflow")
    library = peer(writer.partition(".")[0])
    library.backend.clear_session()  # so that layers' names do not depend on earlier tests
    return library


@pytest.fixture
def path(writer, tmp_path):
    return tmp_path / writer


@pytest.fixture
def write(keras, rng, path):
    """Saves layers side by side in a model, with random weights: Keras's biases start constant."""

    def write(*layers, path=path):
        x = keras.Input((None, 3))
        outputs = [peer("tensorflow").nest.flatten(layer(x))[0] for layer in layers]
        model = keras.Model(x, outputs)
        model.set_weights([rng.uniform(-1, 1, weight.shape) for weight in model.get_weights()])
        model.save(path)
        return path

    return write


@pytest.fixture
def x(rng):
    return rng.standard_normal((2, 4, 3), "f4")


def assert_computes(ours, layer, x):
    """For a layer that returns everything."""
    (y, *state), results = layer(x), flat(ours(x))
    parts = len(results) - 1  # Keras lists one direction's parts, then the other's
    y = y[:, ::-1] if getattr(layer, "go_backwards", False) else y
    assert_all_near(results, [y, *(np.stack(state[n::parts]) for n in range(parts))])


def edit(path, member, change):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(edited := path.with_name("edited.KERAS"), "w") as archive:
        for name, data in members.items():
            archive.writestr(name, change(data) if name == member else data)
    return edited
