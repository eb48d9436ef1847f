import pytest

from tests import devices


@pytest.fixture
def gpu():
    """Numba's `cuda` module, on a GPU or in the simulator."""
    if "cuda" not in devices.available():
        pytest.skip("there is no GPU, and NUMBA_ENABLE_CUDASIM is not 1")
    return devices.available()["cuda"].cuda


@pytest.fixture
def launches(gpu, monkeypatch):
    """The names of the kernels that Python launches from here on, and "download" for each wait."""
    names, kind = [], type(devices.available()["cuda"].backend.queue)
    launch, download = kind.launch, kind.download

    def noting(method, name_of):
        return lambda *args: (names.append(name_of(args[1])), method(*args))[1]

    monkeypatch.setattr(kind, "launch", noting(launch, lambda kernel: kernel.name))
    monkeypatch.setattr(kind, "download", noting(download, lambda array: "download"))
    return names
