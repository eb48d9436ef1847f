"""Other CPUs: their kernels run here where they can, and their tiles must fit the registers."""

import inspect
import platform
import re

import numpy as np
import pytest
from llvmlite import binding
from numba.core.caching import NullCache

from numbakit.backends.cpu.rnn import product
from numbakit.compiler import jit, target
from tests.processes import finish, run_python, start

pytestmark = pytest.mark.skipif(platform.machine() not in ("x86_64", "AMD64"), reason="needs x86")

CHECKS = [
    "tests/test_activations.py",
    "tests/test_lstm.py::test_the_engines_agree",
    "tests/test_lstm.py::test_outputs_match_numpy",
    "tests/test_random_steps.py::test_small_steps",
    "tests/test_recurrent.py::test_bits_do_not_depend_on_threads_or_streaming",
    "tests/test_gather.py::test_every_row_width",
    "tests/test_copy_engine.py::test_each_fast_path",
]


@pytest.mark.slow
def test_avx2_and_generic_code_give_the_right_numbers():
    names = {"generic": "generic"}
    if binding.get_host_cpu_features().get("avx2"):
        names["haswell"] = "AVX/AVX2"
    runs = []
    for name, unit in names.items():
        cpu = {"NUMBA_CPU_NAME": name, "NUMBA_CPU_FEATURES": "", "NUMBA_NUM_THREADS": 1}
        code = "from numbakit.compiler.target import vector_unit; print(vector_unit().name)"
        assert run_python(code, **cpu) == unit
        runs.append(start("-m", "pytest", "-q", "-p", "no:cacheprovider", *CHECKS, **cpu))
    for run in runs:
        assert " passed" in finish(run)


@pytest.mark.parametrize(
    ("unit", "triple", "cpu", "multiply_add", "spill"),
    [
        (target.AVX512, "x86_64-linux", "skylake-avx512", r"vfmadd.*zmm", r"[xyz]mm.*\(%rsp\)"),
        (target.AVX, "x86_64-linux", "haswell", r"vfmadd.*ymm", r"[xy]mm.*\(%rsp\)"),
        (target.NEON, "aarch64-linux", "neoverse-n1", r"fmla\s+v", r"\sq\d+, \[sp"),
    ],
    ids=["AVX-512", "AVX2", "NEON"],
)
@pytest.mark.parametrize("rows", [1, 2, 3, 6])
def test_tiles_fit_the_registers(monkeypatch, unit, triple, cpu, multiply_add, spill, rows):
    for module in (target, product):
        monkeypatch.setattr(module, "vector_unit", lambda: unit)
    monkeypatch.setattr(jit, "KernelCache", lambda name: NullCache())
    dtype, span = np.dtype(np.float32), product.widest_span(rows)
    multiply = inspect.unwrap(product.tile)(dtype, rows, span)
    name = f"tile_{rows}_{cpu}".replace("-", "_")
    code = jit.compile_routine(name, multiply, dtype).compiled.inspect_llvm()

    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    machine = binding.Target.from_triple(triple).create_target_machine(cpu)
    module = binding.parse_assembly(code)
    module.triple, module.data_layout = triple, str(machine.target_data)
    blocks = re.split(r"\n\.LBB\w+:", machine.emit_assembly(module))
    loop = max(blocks, key=lambda block: len(re.findall(multiply_add, block)))
    assert len(re.findall(multiply_add, loop)) >= 4 * rows * 2 * span  # unrolled four times
    assert not re.search(spill, loop)
