"""The extras for CUDA, and what the docs say of them. Needs no GPU."""

import tomllib
from importlib import metadata

import pytest
from packaging.requirements import Requirement

from tests.conftest import peer
from tests.processes import ROOT

# What PyTorch's wheels for Linux pin, by the extra that goes with them.
PINS = {
    "2.16": ("cuda", {"cuda-toolkit": "13.2.2", "nvidia-cublas": "13.4.3.11"}),
    "2.11": ("cuda", {"cuda-toolkit": "13.0.2", "nvidia-cublas": "13.1.0.3"}),
    "2.10": ("cuda12", {"nvidia-cublas-cu12": "12.8.4.1"}),
}


@pytest.mark.parametrize(("extra", "pins"), PINS.values(), ids=PINS)
def test_an_extra_admits_what_pytorch_pins(extra, pins):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    ours = {each.name: each for each in map(Requirement, project["optional-dependencies"][extra])}
    for name, version in pins.items():
        assert version in ours[name].specifier
    assert ours["cuda-toolkit"].extras == {"nvjitlink"}  # its "cublas" would pin another release


def test_the_docs_pass_on_the_limits_of_numba_cuda():
    peer("numba_cuda")
    page = (ROOT / "docs" / "devices.md").read_text(encoding="utf-8")
    is_maintained_only = "maintenance mode" in metadata.metadata("numba-cuda").get_payload()
    assert ("only critical fixes" in page) == is_maintained_only
    assert "no wheel for Python 3.15" in page
