"""`.ci/gpu`, with stand-ins for the programs that it starts. Needs no GPU."""

import os
import re
import subprocess

import pytest

from tests.conftest import peer
from tests.devices import IS_SIMULATED
from tests.processes import ROOT, finish, start

pytestmark = [pytest.mark.slow, pytest.mark.linux]

_PROGRAM = """#!/bin/sh
echo "$(basename "$0") $*"
case "$*" in
*" info") echo "CUDA             $CARD" ;;
*"cuda lstm") exit 1 ;;
*"cuda narrow") [ -z "$HANGS" ] || exec sleep 200 ;;
esac
"""


@pytest.fixture
def ci_gpu(tmp_path):
    """Gives the exit status and the report."""
    for name in ("python", "nvidia-smi", "compute-sanitizer"):
        (tmp_path / name).write_text(_PROGRAM)
        (tmp_path / name).chmod(0o755)

    def run(*arguments, **environment):
        given = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "NUMBA_CACHE_DIR": str(tmp_path)}
        given = {**os.environ, **given, "CARD": "cuda:0", **environment}
        command = ROOT / ".ci" / "gpu", *arguments
        done = subprocess.run(command, cwd=tmp_path, env=given, capture_output=True, timeout=100)
        report = tmp_path / "gpu-report.md"
        return done.returncode, report.read_text() if report.exists() else done.stderr.decode()

    return run


def sections_of(report):
    return dict(re.findall(r"(?s)## (\S+)\n(.*?) kernels\n", report))


def test_every_section_runs_though_one_fails(ci_gpu):
    from asv_bench.benchmarks.suites import DEVICE_SUITES

    status, report = ci_gpu()
    assert (status, report.splitlines()[-1]) == (1, "Failed: layer-speed")
    assert list(sections_of(report))[:3] == ["card", "core", "layer-speed"]
    assert sorted(re.findall(r"--device cuda (\S+)", report)) == sorted(DEVICE_SUITES["cuda"])
    for command in re.findall(r".*-m pytest.*", report):
        assert re.search(r"faulthandler_timeout=\d+ -o faulthandler_exit_on_timeout=true", command)
    tested = re.findall(
        r" (tests/\S+)", sections_of(report)["core"] + sections_of(report)["operations"]
    )
    assert all((ROOT / file).exists() for file in tested)
    assert re.findall(r"--ignore=(\S+)", sections_of(report)["layers"]) == tested


def test_chosen_sections_add_to_the_report(ci_gpu):
    assert ci_gpu("racecheck")[0] == 0
    status, report = ci_gpu("core")
    assert (status, list(sections_of(report))) == (0, ["card", "racecheck", "core"])
    assert "compute-sanitizer --tool racecheck" in report


def test_a_section_ends_at_its_limit(ci_gpu):
    status, report = ci_gpu("step-speed", "core", HANGS="1", NUMBAKIT_SECTION_SECONDS="2")
    assert (status, report.splitlines()[-1]) == (1, "Failed: step-speed")
    assert re.search("No time was left for: .* cells", report)


def test_nothing_passes_without_a_card(ci_gpu):
    status, report = ci_gpu(CARD="none: there is no NVIDIA driver")
    assert (status, list(sections_of(report))) == (1, ["card"])


def test_an_unknown_section(ci_gpu):
    status, complaint = ci_gpu("core", "loop")
    assert (status, complaint[:41]) == (2, "error: 'loop' is not one of the sections:")


@pytest.mark.skipif(IS_SIMULATED, reason="nothing is compiled")
def test_compiling_ahead_goes_on_past_checks_that_fail(tmp_path):
    peer("numba_cuda")
    options = "-p", "tests.cuda.compiling_ahead", "--compile-for=sm_80", "--assert=plain"
    test = "tests/cuda/test_backend.py::test_moves_are_as_wide_as_the_addresses_allow[0-16]"
    finish(start("-m", "pytest", *options, test, NUMBA_CACHE_DIR=tmp_path))
    compiled = [file.name[:9] for file in tmp_path.glob("numbakit/cuda*-sm_80-*/*.bin")]
    assert sorted(compiled) == ["copy_32bi", "copy_rows"]  # the first follows a failed check
