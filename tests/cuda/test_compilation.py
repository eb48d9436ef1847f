"""Every kernel compiles for Ampere and Hopper, to the code that it is meant to. Needs no GPU."""

import importlib
import pkgutil
import re
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest

from tests.conftest import peer
from tests.devices import IS_SIMULATED

pytestmark = [pytest.mark.slow, pytest.mark.skipif(IS_SIMULATED, reason="nothing is compiled")]

F4, F8 = np.dtype("f4"), np.dtype("f8")


@pytest.fixture(scope="module")
def variants():
    """By a kernel's name, its arguments for each way through its code."""
    peer("numba_cuda")
    from numbakit.backends.cuda.access import Access
    from numbakit.backends.cuda.walks import Walk
    from numbakit.cells import equations

    def of(dtype, *more):
        return Access.of(np.dtype(dtype), *more)

    flat, deep, wide = Walk(True, 1, 1), Walk(True, 0, 1), Walk(False, 0, 1)
    stages = [
        equations.LSTM,
        equations.PEEPHOLE,
        equations.PROJECTION,
        equations.GRU,
        equations.RESET,
        equations.UPDATE,
    ]
    forward, backward = zip(*equations.BLOCK_STAGES.values(), strict=True)
    return {
        "copy": [
            (Walk(True, 4, 16),),
            (Walk(True, 1, 1),),
            (Walk(True, 0, 8),),
            (Walk(False, 0, 16),),
        ],
        "copy_many": [(Walk(True, 2, 16),), (Walk(False, 0, 2),)],
        "transpose": [(Walk(True, 2, 4),), (Walk(False, 0, 8),)],
        "read_rows": [(flat, of("i4")), (wide, of(">u8", 1, False))],
        "copy_rows": [
            (Walk(True, 2, 16), of("i8"), False),
            (Walk(False, 0, 4), of("u1"), False),
            (Walk(True, 3, 16), of("i8"), True),
        ],
        "tally": [()],
        "distribute": [()],
        "add_runs": [
            (of("f4", 4), True),
            (of("f4", 4), False),
            (of("f2", 4), True),
            (of("u8", 1, False), True),
            (of("f8", 2), False),
        ],
        "add_terms": [
            (of("f4"), of("f4"), Walk(True, 2, 1), flat),
            (of(ml_dtypes.bfloat16), of(ml_dtypes.bfloat16), deep, wide),
            (of("u8"), of("u8"), flat, flat),
            (of("f8"), of("f8"), wide, flat),
        ],
        "pointwise": [
            ("set", of("f4"), of("i8"), flat),
            ("set", of("f2"), of("f8"), wide),
            ("add", of("f4"), of("f4"), deep),
            ("multiply", of("f4"), of("f4"), flat),
        ],
        "draw_mask": [(of("f4"),)],
        "stage_forward": [(F8, equations.PEEPHOLE), *((F4, each) for each in (*stages, *forward))],
        "stage_backward": [
            (F8, equations.PEEPHOLE),
            *((F4, each) for each in (*stages, *backward)),
        ],
    }


@pytest.fixture(scope="module")
def kernels(variants):
    """Every kernel in the package, by name."""
    import numbakit.backends.cuda

    found = {}
    for module in pkgutil.iter_modules(numbakit.backends.cuda.__path__):
        members = vars(importlib.import_module(f"numbakit.backends.cuda.{module.name}"))
        found |= {
            name: member for name, member in members.items() if hasattr(member, "makes_kernels")
        }
    return found


@pytest.mark.parametrize("capability", [(8, 0), (9, 0)], ids=["sm_80", "sm_90"])
def test_every_kernel(kernels, variants, capability, monkeypatch):
    # Numba asks the GPU what it is whenever it compiles a helper.
    gpu = SimpleNamespace(compute_capability=capability)
    monkeypatch.setattr("numba.cuda.dispatcher.get_current_device", lambda: gpu)
    assert kernels.keys() == variants.keys()
    for kernel in (kernels[name](*each) for name in kernels for each in variants[name]):
        name, (_, _, ptx, log) = kernel.name, kernel.compile(capability)
        assert "0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads" in log, name
        if "32bit" in name and "64bit" not in name:  # half of a processor's threads then fit
            assert int(re.search(r"Used (\d+) registers", log)[1]) <= 64, name
        assert (".f64" in ptx) == ("float64" in name), name
        assert not re.search(r"\bcall\b", ptx), name
        if "by16" in name or "float32x4" in name:
            for move in ("ld", "st"):
                assert re.search(rf"{move}\.global\.v4\.[ubf]32", ptx), name
        if name.startswith("copy") and "32bit" in name and "rows" not in name:
            assert not re.search(r"\b(div|rem)\.", ptx), name


def test_a_kernel_is_compiled_once_for_each_gpu(kernels, monkeypatch, tmp_path):
    monkeypatch.setattr("numbakit.compiler.cache.directory", lambda: tmp_path)
    kernel = kernels["tally"]()
    entry, cubin = kernel.cached((8, 0))
    assert cubin.startswith(b"\x7fELF")
    assert entry.encode() in cubin
    assert kernel.cached((9, 0)) != (entry, cubin)
    monkeypatch.setattr(kernel, "compile", None)
    assert kernel.cached((8, 0)) == (entry, cubin)
