"""The backend beside NVIDIA's libraries. Needs no GPU."""

import pytest

from tests.conftest import peer
from tests.devices import IS_SIMULATED
from tests.processes import finish, run_python, start

pytestmark = [pytest.mark.slow, pytest.mark.skipif(IS_SIMULATED, reason="there is no driver")]


def test_streams_graphs_and_memory_on_a_double_of_the_driver():
    peer("numba_cuda")
    report = finish(start("-m", "pytest", "-m", "", "tests/cuda/driver_cases.py"))
    assert "skipped" not in report


def test_kernels_compile_beside_the_libraries_of_cuda_12():
    peer("numba_cuda")
    (folder,) = peer("nvidia.nvjitlink").__path__
    code = f"""
        import ctypes
        ctypes.CDLL("{folder}/lib/libnvJitLink.so.12", ctypes.RTLD_GLOBAL)
        from numbakit.backends.cuda.sorting import tally
        print(tally().compile((9, 0)).cubin[1:4].decode())
    """
    assert run_python(code) == "ELF"
