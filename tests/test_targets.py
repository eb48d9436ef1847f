"""Other CPUs: their kernels run here where they can, and their tiles must fit the registers."""

import inspect
import re

import numpy as np
import pytest
from llvmlite import binding

from numbakit.backends.cpu.rnn import tiles
from numbakit.compiler import target
from tests.processes import finish, run_python, start

pytestmark = pytest.mark.x86

CHECKS = [
    "tests/test_activations.py",
    "tests/test_lstm.py::test_the_engines_agree",
    "tests/test_lstm.py::test_outputs_match_numpy",
    "tests/test_random_steps.py::test_small_steps",
    "tests/test_recurrent.py::test_bits_do_not_depend_on_threads_or_streaming",
    "tests/test_quantizing.py::test_every_half_is_widened_exactly",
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


@pytest.mark.slow
@pytest.mark.parametrize(
    ("cpu", "needs", "form"),
    [
        ("cascadelake", "avx512vnni", "VNNI"),
        ("alderlake", "avxvnni", "VNNI"),
        ("skylake-avx512", "avx512bw", "vpmaddubsw"),
        ("haswell", "avx2", "vpmaddubsw"),
        ("generic", "sse2", "generic"),
    ],
)
def test_every_form_of_dot_product_gives_the_exact_sums(cpu, needs, form):
    if not binding.get_host_cpu_features().get(needs):
        pytest.skip(f"this processor has no {needs}")
    code = """
        import numpy as np
        from numbakit.compiler.target import byte_dots
        from tests.test_quantizing import test_integer_sums_are_exact as check
        for sizes in ((67, 131), (1030, 33)):
            check(*sizes, np.random.default_rng(0))
        print(byte_dots().name)
    """
    assert run_python(code, NUMBA_CPU_NAME=cpu, NUMBA_CPU_FEATURES="", NUMBA_NUM_THREADS=1) == form


def assembly_of(code, cpu):
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    triple = "aarch64-linux" if cpu.startswith(("neoverse", "cortex")) else "x86_64-linux"
    machine = binding.Target.from_triple(triple).create_target_machine(cpu)
    module = binding.parse_assembly(code)
    module.triple, module.data_layout = triple, str(machine.target_data)
    return machine.emit_assembly(module)


def test_arm_is_asked_for_sdot():
    assert "\tsdot" in assembly_of(target._PROBE, "neoverse-n1")
    assert "\tsdot" not in assembly_of(target._PROBE, "cortex-a72")


@pytest.mark.parametrize(
    ("cpu", "unit", "stored", "form", "instruction"),
    [
        ("skylake-avx512", target.AVX512, "f4", None, "vfmadd.*zmm"),
        ("znver4", target.AVX512, "f2", None, "vfmadd.*zmm"),
        ("haswell", target.AVX, "f4", None, "vfmadd.*ymm"),
        ("neoverse-n1", target.NEON, "f4", None, r"fmla\s+v\d+\.4s"),
        ("neoverse-n1", target.NEON, "f2", None, r"fmla\s+v\d+\.4s"),
        ("znver4", target.AVX512, "i4", target.VNNI, "vpdpbusd.*zmm"),
        ("cascadelake", target.AVX512, "i4", target.VNNI, "vpdpbusd.*zmm"),
        ("alderlake", target.AVX, "i4", target.VNNI, "vpdpbusd.*ymm"),
        ("skylake-avx512", target.AVX512, "i4", target.PAIRS, "vpmaddubsw.*zmm"),
        ("haswell", target.AVX, "i4", target.PAIRS, "vpmaddubsw.*ymm"),
        ("neoverse-n1", target.NEON, "i4", target.SDOT, r"sdot\s+v\d+\.4s"),
    ],
)
def test_tiles_fit_the_registers(monkeypatch, cpu, unit, stored, form, instruction):
    for module in (target, tiles):
        monkeypatch.setattr(module, "vector_unit", lambda: unit)
        monkeypatch.setattr(module, "byte_dots", lambda: form)
    stored = np.dtype(stored)
    for rows in (1, tiles.tallest_tile(stored)):
        span = tiles.widest_span(rows, stored)
        function = inspect.unwrap(tiles.tile)("tile", np.dtype("f4"), stored, rows, span)
        blocks = re.split(r"\n\.LBB\w+:", assembly_of(str(function.finish()), cpu))
        loop = max(blocks, key=lambda block: len(re.findall(instruction, block)))
        assert len(re.findall(instruction, loop)) == 4 * rows * 2 * span  # unrolled four times
        assert not re.search(r"mm.*\(%rsp|\(%rsp.*mm|\sq\d+, \[sp", loop)
