"""What stands between the kernels and Numba: checked calls, and other releases of either side."""

import tomllib
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pytest
from numba.core.caching import NullCache
from numba.core.errors import TypingError

from numbakit.backends.cpu import threads
from numbakit.compiler import jit, versions
from numbakit.compiler.frame import frame_of
from numbakit.compiler.pointer import Ints
from tests.processes import ROOT, run_python

Reader = Callable[[Ints, int], int]


class Job(NamedTuple):
    read: Reader
    numbers: Ints


@pytest.fixture(autouse=True)
def nothing_is_stored(monkeypatch):
    monkeypatch.setattr(jit, "KernelCache", lambda name: NullCache())


def read(numbers: Ints, n: int) -> int:
    return numbers[n]


def right(job: Job, part: int, parts: int) -> int:
    return job.read(job.numbers, 1)


def one_too_many(job: Job, part: int, parts: int) -> int:
    return job.read(job.numbers, 1, 2)


def swapped(job: Job, part: int, parts: int) -> int:
    return job.read(1, job.numbers)


def a_float(job: Job, part: int, parts: int) -> int:
    return job.read(job.numbers, 1.0)


def a_bad_record(job: Job, part: int, parts: int) -> int:
    return frame_of(Job(job.read, part)).numbers[0]


def test_a_routine_is_called_through_its_job():
    job = Job(jit.compile_routine("read", read, None, Reader), np.array([5, 7]))
    assert threads.run(jit.compile_routine("right", right, None), job) == 7


@pytest.mark.parametrize("kernel", [one_too_many, swapped, a_float, a_bad_record])
def test_a_call_that_does_not_fit_is_refused_when_compiled(kernel):
    with pytest.raises(TypingError, match="was given for"):
        jit.compile_routine(kernel.__name__, kernel, None)


def test_a_routine_must_fit_its_role():
    with pytest.raises(TypingError, match="was given for"):
        jit.compile_routine("read", read, None, threads.KernelRoutine)


@pytest.mark.parametrize(
    "internal", ["numba.core.ccallback.CFunc", "numba.core.inline_closurecall.inline_closure_call"]
)
def test_a_missing_internal_names_the_versions_that_work(internal):
    code = f"""
        import numba, {internal.rpartition(".")[0]}
        numba.njit(lambda: 0)()
        del {internal}
        try:
            import numbakit as nk
            numba.njit(lambda: nk.tile(1, 1))()
        except ImportError as error:
            print(error)
    """
    message = run_python(code)
    assert internal.rpartition(".")[2] in message
    assert "It works with Numba 0.62 to 0." in message


def test_only_the_tested_releases_of_numba_are_installed():
    needs = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    major, minor = versions.NEWEST.split(".")
    assert f"numba>={versions.OLDEST},<{major}.{int(minor) + 1}" in needs
