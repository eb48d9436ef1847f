"""The on-disk cache, seen from new processes."""

import shutil

import pytest

from tests.processes import ROOT, finish, run_python, start

# Prints the result, and whether anything was compiled.
GATHER = """
from numba.core.event import install_recorder
with install_recorder("numba:run_pass") as passes:
    import numbakit as nk
    print(nk.gather([10, 20, 30], [-1], mode="clip")[0], bool(passes.buffer))
"""


@pytest.fixture(scope="module")
def filled(tmp_path_factory):
    """A cache that several processes filled at once."""
    folder = tmp_path_factory.mktemp("cache")
    processes = [start("-c", GATHER, NUMBA_CACHE_DIR=folder) for _ in range(3)]
    outputs = [finish(process) for process in processes]
    assert "10 True" in outputs
    assert set(outputs) <= {"10 True", "10 False"}
    return folder


def test_import_compiles_nothing_and_loads_no_framework(tmp_path):
    code = """
        import sys
        from numba.core.event import install_recorder
        with install_recorder("numba:run_pass") as passes:
            import numbakit
        print(len(passes.buffer), {"torch", "numba.cuda", "tqdm"} & set(sys.modules))
    """
    assert run_python(code, NUMBA_CACHE_DIR=tmp_path) == "0 set()"


@pytest.mark.slow
def test_a_filled_cache_saves_all_compiling(filled):
    assert run_python(GATHER, NUMBA_CACHE_DIR=filled) == "10 False"
    assert not list(filled.rglob("*.tmp"))


@pytest.mark.slow
def test_an_edit_to_shared_code_takes_effect(filled, tmp_path):
    package = shutil.copytree(ROOT / "numbakit", tmp_path / "numbakit")
    assert run_python(GATHER, cwd=tmp_path, NUMBA_CACHE_DIR=filled) == "10 False"
    source = package / "indexmath.py"
    source.write_text(
        source.read_text().replace("return 0 if index < 0", "return 2 - 1 if index < 0")
    )
    assert run_python(GATHER, cwd=tmp_path, NUMBA_CACHE_DIR=filled) == "20 True"


@pytest.mark.slow
def test_damaged_files_are_replaced(filled, tmp_path):
    folder = shutil.copytree(filled, tmp_path / "cache")
    for n, file in enumerate(folder.rglob("*.bin")):
        file.write_bytes(file.read_bytes()[: n * 1000])
    assert run_python(GATHER, NUMBA_CACHE_DIR=folder) == "10 True"
    assert run_python(GATHER, NUMBA_CACHE_DIR=folder) == "10 False"


@pytest.mark.slow
def test_nowhere_to_write(tmp_path):
    package = shutil.copytree(
        ROOT / "numbakit", tmp_path / "numbakit", ignore=shutil.ignore_patterns("__pycache__")
    )
    before = sorted(package.rglob("*"))
    blocked = package / "py.typed" / "cache"  # not even root can make a folder inside a file
    options = {"cwd": tmp_path, "NUMBA_CACHE_DIR": blocked, "PYTHONDONTWRITEBYTECODE": 1}
    complaint = f"cannot write to {blocked}"
    output = run_python(GATHER, **options, PYTHONWARNINGS="always::UserWarning")
    assert output.endswith("10 True")
    assert output.count(complaint) == 1
    assert complaint in finish(start("-m", "numbakit", "info", **options))
    assert sorted(package.rglob("*")) == before
