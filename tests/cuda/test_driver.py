"""The backend beside NVIDIA's libraries. Needs no GPU."""

import numpy as np
import pytest

import numbakit as nk
from numbakit.cli import main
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


def test_warmup_with_no_gpu_serves_another_machine_that_has_one(tmp_path):
    peer("numba_cuda")
    np.savez(model := tmp_path / "model.npz", **nk.GRU(8, 16).state_dict())
    targets = "--gpu", "sm_90", model, "concat"
    report = finish(start("-m", "numbakit", "warmup", *targets, NUMBA_CACHE_DIR=tmp_path / "built"))
    assert "-sm_90-" in report
    code = f"""
        import sys, numbakit as nk
        from numbakit.backends.cuda.kernels import CudaKernel
        from tests.cuda.driver_double import Driver
        sys.version, CudaKernel.compile = "another", None
        (driver := Driver()).install(compiles=True)
        driver.card["MULTIPROCESSOR_COUNT"] = 114
        layer = nk.load({str(model)!r}).to("cuda")
        for steps, batch in ((1, 1), (50, 3), (7, 333), (100, 2000)):
            y, h = layer(x := driver.array((steps, batch, 8)), lengths=[steps] * batch)
            layer(x, h), layer.stream(batch).step(driver.array((batch, 8)))
        nk.concat([driver.array((5, 12))] * 3, 1)
        print(driver.calls.count("cuModuleLoadData") > 5)
    """
    carried = (tmp_path / "built").rename(tmp_path / "carried")
    assert run_python(code, NUMBA_CACHE_DIR=carried, NUMBA_CPU_NAME="generic") == "True"


def test_every_job_of_warmup_launches_kernels(monkeypatch):
    peer("numba_cuda")
    from numbakit.backends.cuda import compiling_for, kernels
    from numbakit.cli import gpu_warmup, warmup

    monkeypatch.setattr(kernels.CudaKernel, "cached", lambda kernel, capability: None)
    assert warmup.BY_NAME.keys() - gpu_warmup.BY_NAME.keys() == {"njit"}
    for job in {job for jobs in gpu_warmup.BY_NAME.values() for job in jobs}:
        with compiling_for("sm_86:20") as queue:
            job()
        assert queue.launched, job


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["H100"], "gpu = 'H100' is not one of sm_70, "),
        (["sm_91"], "gpu = 'sm_91' is not one of"),
        (["sm_90:0"], "gpu = 'sm_90:0' is not one of"),
        (["sm_90", "njit"], "njit is not one of gather, "),
        (["sm_90", "small.safetensors"], "a quantised layer runs on the CPU"),
    ],
)
def test_warmup_refuses_what_no_gpu_can_do(tmp_path, monkeypatch, arguments, cause):
    peer("numba_cuda")
    monkeypatch.chdir(tmp_path)
    nk.GRU(3, 4).quantize("float16").save("small.safetensors")
    with pytest.raises(SystemExit, match=f"^error: {cause}"):
        main(["warmup", "--gpu", *arguments])
