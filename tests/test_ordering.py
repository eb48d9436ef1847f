"""The order of atomics, read from Arm assembly, since neither x86 nor an emulator shows it."""

import inspect
import re
from collections import Counter

import numba
import pytest
from numba.core.caching import NullCache

from numbakit.backends.cpu import blas_gate, threads
from numbakit.backends.cpu.rnn import teams
from numbakit.compiler import jit, memo
from numbakit.compiler.pipeline import HelperCompiler
from tests.test_targets import assembly_of

# With atomic instructions, and with only exclusive loads and stores.
pytestmark = [pytest.mark.slow, pytest.mark.parametrize("cpu", ["neoverse-n1", "cortex-a72"])]

# In each name, `a` stands for acquire and `l` for release.
ADD = {"neoverse-n1": ["ldaddal"], "cortex-a72": ["ldaxr", "stlxr"]}
SWAP = {"neoverse-n1": ["casal"], "cortex-a72": ["ldaxr", "stlxr"]}
LOAD = {"neoverse-n1": ["ldapr"], "cortex-a72": ["ldar"]}
STORE = {"neoverse-n1": ["stlr"], "cortex-a72": ["stlr"]}
UNORDERED_MIN = {"neoverse-n1": ["ldsmin"], "cortex-a72": ["ldxr", "stxr"]}
_ATOMIC = r"^\t(ld(?:a|x|smin|set)\w*|st(?:l|x|add|smin)\w*|cas\w*|swp\w*|dmb)\t"


@pytest.fixture
def code_of(monkeypatch):
    """A routine's IR, before this machine's optimiser and code generator have changed it."""
    monkeypatch.setattr(jit, "KernelCache", lambda name: NullCache())
    monkeypatch.setattr(jit, "RoutineCompiler", HelperCompiler)

    def code(function):
        routine = jit.compile_routine(function.__name__, function, None)
        return re.sub(r"@llvm\.(x86|aarch64)", r"@\1", routine.compiled.inspect_llvm())

    return code


def assert_atomics(code, cpu, expected):
    found = Counter(re.findall(_ATOMIC, assembly_of(code, cpu), re.MULTILINE))
    wanted = Counter(name for operation in expected for name in operation[cpu])
    assert set(found) == set(wanted)
    assert found >= wanted  # Python and LLVM both repeat a loop's test


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        pytest.param(inspect.unwrap(teams.next_share)(), [ADD, LOAD, LOAD, SWAP], id="meeting"),
        pytest.param(threads._work, [UNORDERED_MIN, ADD], id="worker"),
        pytest.param(blas_gate.enter_blas, [ADD, LOAD, ADD, LOAD, ADD], id="entering BLAS"),
        pytest.param(blas_gate.leave_blas, [ADD], id="leaving BLAS"),
        pytest.param(blas_gate.calls_in_blas, [ADD], id="forking"),
    ],
)
def test_kernels_acquire_and_release(function, expected, cpu, code_of):
    assert_atomics(code_of(function), cpu, expected)


def test_a_remembered_answer_is_published_whole(cpu):
    ask = memo.remembering(abs)
    compiled = numba.njit("int64(int64)", no_cpython_wrapper=True)(lambda n: ask(n))
    assert_atomics(compiled.inspect_llvm(compiled.signatures[0]), cpu, [LOAD, STORE])


def test_the_clock_is_one_that_a_process_may_read(cpu, code_of):
    """Reading the cycle counter would trap."""
    registers = re.findall(r"mrs\t\w+, (\w+)", assembly_of(code_of(threads._work), cpu))
    assert set(registers) == {"CNTVCT_EL0"}
