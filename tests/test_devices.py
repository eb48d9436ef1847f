"""What needs no device: asking for one that is not there, and the GPU's index arithmetic."""

from importlib.util import find_spec

import pytest

import numbakit as nk
from numbakit.indexmath import prepare_divisor
from tests import devices
from tests.processes import run_python

_ASK_FOR_A_GPU = """
import sys, numbakit as nk
nk.gather([1], [0]), nk.GRU(1, 1).to("cpu")
assert not [name for name in sys.modules if "cuda" in name.split(".") or "sycl" in name]
{}
try:
    nk.GRU(1, 1).to("cuda")
except (ImportError, RuntimeError) as error:
    print(error)
"""


def test_a_missing_package_is_named():
    output = run_python(_ASK_FOR_A_GPU.format("sys.modules['numba_cuda'] = None"))
    assert "install numbakit with its 'cuda' extra, or 'cuda12'" in output


def test_a_missing_driver_is_named():
    if "cuda" in devices.available() or not find_spec("numba_cuda"):
        pytest.skip("needs numba-cuda and no GPU")
    assert "there is no NVIDIA driver" in run_python(_ASK_FOR_A_GPU.format(""))


@pytest.mark.parametrize("name", ["gpu", "cuda:", "cuda:-1", "cpu:0", 0, None])
def test_a_bad_name(name):
    with pytest.raises(ValueError, match=f"device = {name!r} is not"):
        nk.GRU(1, 1).to(name)


@pytest.mark.parametrize("size", [1, 2, 3, 7, 641, 2**16 + 1, 2**30, 2**30 + 1, 2**31 - 1])
def test_prepared_divisors(size):
    multiplier, shift = prepare_divisor(size)
    assert multiplier < 2**32
    for number in (0, size - 1, size, (2**31 - 1) // size * size - 1, 2**31 - 1):
        assert number * multiplier >> shift == number // size
