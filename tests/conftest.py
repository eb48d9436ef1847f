import importlib
import os

import numba
import numpy as np
import pytest
from hypothesis import HealthCheck, settings

# No deadline: an example may have to compile a kernel.
settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=300,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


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


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def on_each_thread_count():
    """Gives a function's results on one thread and on all."""

    def results(function):
        for count in (1, numba.config.NUMBA_NUM_THREADS):
            numba.set_num_threads(count)
            yield function()

    yield lambda function: list(results(function))
    numba.set_num_threads(numba.config.NUMBA_NUM_THREADS)
