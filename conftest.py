"""Doctests that need optional libraries, or write files."""

import os
from importlib.util import find_spec

import pytest

_NEEDS = {
    "numbakit/torch": ["torch"],
    "docs/pytorch-and-dask.md": ["torch", "dask"],
}

collect_ignore = ["numbakit/backends/cuda", "numbakit/backends/sycl"]  # only a device imports them
collect_ignore += ["tests/data", "docs/notebooks"]  # their scripts make models with Keras
collect_ignore += [
    path
    for path, libraries in _NEEDS.items()
    if not (os.environ.get("NUMBAKIT_REQUIRE_PEERS") or all(map(find_spec, libraries)))
]


@pytest.fixture(autouse=True)
def _doctests_write_elsewhere(request: pytest.FixtureRequest) -> None:
    if isinstance(request.node, pytest.DoctestItem):
        request.getfixturevalue("monkeypatch").chdir(request.getfixturevalue("tmp_path"))
