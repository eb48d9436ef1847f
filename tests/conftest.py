import importlib
import os
import sys
from importlib.util import find_spec

import numba
import numpy as np
import pytest
from hypothesis import HealthCheck, settings

from numbakit.backends import shortcuts
from numbakit.backends.cpu import cores, threads
from numbakit.backends.cpu.rnn import teams
from numbakit.compiler.target import is_x86
from numbakit.core.marks import Mark
from numbakit.rnn import blocks, options
from tests import devices

# No deadline: an example may have to compile a kernel.
settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=60 if devices.IS_SIMULATED or find_spec("dpnp") else 300,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


_OF_COPIES = {
    f"tests.test_{name}" for name in ("gather", "gather_errors", "slicing", "split", "tile")
}
_PLATFORMS = {"linux": sys.platform == "linux", "posix": os.name == "posix", "x86": is_x86()}


def pytest_runtest_setup(item):
    for name, is_here in _PLATFORMS.items():
        if item.get_closest_marker(name) and not is_here:
            pytest.skip(f"needs {name}")


def pytest_configure(config):
    if devices.IS_SIMULATED:
        from numbakit.backends.cuda import cublas
        from tests.cuda import cublas_double

        cublas.library = cublas_double.library


def pytest_generate_tests(metafunc):
    marks = {mark.name for mark in metafunc.definition.iter_markers()}
    if "device" in metafunc.fixturenames and "host_only" not in marks:
        is_too_slow = "large" in marks and devices.IS_SIMULATED
        others = [] if is_too_slow else devices.available()
        others = [name for name in others if name != "sycl" or "not_on_sycl" not in marks]
        named = [pytest.param(name, marks=getattr(pytest.mark, name)) for name in others]
        hosts = ["cpu", "numpy"] if metafunc.module.__name__ in _OF_COPIES else ["cpu"]
        metafunc.parametrize("device", [*hosts, *named], indirect=True)


@pytest.fixture
def device(request, monkeypatch, kernels_take_all):
    """Runs a test on each device that there is, through `devices.mirror`, and by the shortcuts."""
    name = getattr(request, "param", "cpu")
    if name == "numpy":
        monkeypatch.setattr(shortcuts, "forced", True)
        return "cpu"
    if name != "cpu":
        devices.mirror(devices.available()[name], monkeypatch)
    return name


def pytest_collection_modifyitems(items):
    """On a GPU both engines are one."""
    items[:] = [item for item in items if not ("[cuda" in item.name and "blas" in item.name)]


def slow(values):
    """Parameters for the slow run only, as where each compiles kernels of its own."""
    return [pytest.param(value, marks=pytest.mark.slow) for value in values]


def peer(name):
    """Import an optional library. Where the peers must be installed, a missing one fails."""
    if os.environ.get("NUMBAKIT_REQUIRE_PEERS"):
        return importlib.import_module(name)
    return pytest.importorskip(name)


@pytest.fixture(scope="session")
def torch():
    return peer("torch")


@pytest.fixture(scope="session")
def tf():
    return peer("tensorflow")


@pytest.fixture(autouse=True)
def threads_never_rest(monkeypatch):
    """Or the machine's load would decide which code a test runs."""
    monkeypatch.setattr(cores, "_LONGEST_REST", 0.0)
    threads.ledger.rest = 0.0


@pytest.fixture(autouse=True)
def kernels_take_all(monkeypatch):
    """Or NumPy would answer most tests, whose arrays are small."""
    monkeypatch.setattr(shortcuts, "forced", False)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def forget_plans():
    """Each has its number of threads."""
    options._traced.cache_clear()  # a step owns its plans
    blocks.traced.cache_clear()
    for name, module in list(sys.modules.items()):
        for each in vars(module).values() if name.startswith("numbakit.") else ():
            if getattr(each, "mark", None) is Mark.PROCEDURE and hasattr(each, "cache_clear"):
                each.cache_clear()


@pytest.fixture
def on_each_thread_count(request, monkeypatch):
    """Gives a function's results on one thread and on all, which any work then deserves."""
    is_on_host = not any(map(request.node.get_closest_marker, ("cuda", "sycl")))
    monkeypatch.setattr(threads, "GRAIN", 1)
    monkeypatch.setattr(teams, "_WORKER_NS", 1e-6)
    forget_plans()

    def results(function, may_be_shared=True):
        for count in (1, numba.config.NUMBA_NUM_THREADS):
            numba.set_num_threads(count)
            workers_ticks = np.asarray(threads._report)[2:]
            workers_ticks[:] = 0
            yield function()
            if is_on_host and may_be_shared and threads.MOST > 1:
                assert workers_ticks[1:].any() == (count > 1), f"the work of {count} threads"

    yield lambda *args, **options: list(results(*args, **options))
    numba.set_num_threads(numba.config.NUMBA_NUM_THREADS)
    forget_plans()
