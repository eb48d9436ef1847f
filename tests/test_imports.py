"""The package's names, whose modules are imported on first use."""

import pickle

import numpy as np
import pytest

import numbakit as nk
from tests.processes import run_python


def test_a_name_loads_only_what_it_needs():
    code = """
        import sys, numbakit as nk

        def loaded():
            folders = "ops", "rnn", "formats", "models"
            return [name for name in folders if f"numbakit.{name}" in sys.modules]

        print({*nk.__all__, "rnn"} <= {*dir(nk)}, loaded())
        print(nk.gather.__name__, loaded())
        print(nk.rnn.Stream.__name__, loaded())
    """
    assert run_python(code).splitlines() == ["True []", "gather ['ops']", "Stream ['ops', 'rnn']"]


def test_every_name_is_found_and_no_other():
    assert [getattr(nk, name).__name__ for name in nk.__all__] == nk.__all__
    with pytest.raises(AttributeError, match="module 'numbakit' has no attribute 'gahter'"):
        _ = nk.gahter


@pytest.mark.slow
def test_compiled_code_may_be_the_first_to_name_an_operation():
    code = """
        import numba, numpy as np, numbakit as nk

        print(numba.njit(lambda x: nk.strided_slice(x, np.s_[::-1]))(np.arange(3)))
        print(numba.njit(lambda x: nk.tile(x, 2))(np.arange(2)))
    """
    assert run_python(code).splitlines() == ["[2 1 0]", "[0 1 0 1]"]


@pytest.mark.slow
def test_compiled_code_takes_a_stream_that_only_a_pickle_has_named():
    gru = nk.GRU(4, 3, rng=0)
    code = f"""
        import pickle, numba, numpy as np

        stream = pickle.loads({pickle.dumps(gru.stream())!r})
        print(*numba.njit(lambda stream, x: stream.step(x))(stream, np.ones(4, "f4")))
    """
    found = np.array(run_python(code).split(), float)
    np.testing.assert_allclose(found, gru(np.ones((1, 4), "f4"))[0][0], atol=1e-6)
