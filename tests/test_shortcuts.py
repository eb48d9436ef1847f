"""Which calls are left to NumPy. What they then give is tested with each operation, as "numpy"."""

import numpy as np
import pytest

import numbakit as nk
from numbakit.backends import shortcuts
from numbakit.backends.cpu import threads
from tests.arrays import assert_same, peak_bytes
from tests.processes import run_python

IMAGE = np.arange(90 * 400 * 3).astype(np.uint8).reshape(90, 400, 3)


@pytest.fixture
def plans(monkeypatch, kernels_take_all):
    """The kernels that have been planned, while the shortcuts choose freely."""
    made, bind = [], threads.bind
    monkeypatch.setattr(shortcuts, "forced", None)
    monkeypatch.setattr(shortcuts, "_novelty", 0)
    monkeypatch.setattr(threads, "bind", lambda *args: made.append(args) or bind(*args))
    shortcuts._sightings.cache_clear()
    return made


def flip(width):
    key = np.s_[:11, width:0:-1]
    assert_same(nk.strided_slice(IMAGE, key), IMAGE[key])


def test_a_layout_is_planned_at_once_unless_most_are_new(plans):
    flip(101)
    assert plans
    for width in range(102, 120):
        flip(width)
    plans.clear()
    for width in range(120, 200):
        flip(width)
    assert not plans
    for _ in range(5):
        flip(201)
    assert plans


def test_much_work_is_planned_though_most_layouts_are_new(plans):
    for width in range(202, 230):
        flip(width)
    plans.clear()
    nk.strided_slice(IMAGE, np.s_[1:, 398::-1])
    assert plans


def test_a_large_interleaved_value_is_not_staged(plans):
    x = np.ones((4, 1 << 19), np.float32)
    assert peak_bytes(lambda: nk.strided_slice_assign(x, np.s_[::2], x[1::2])) < x.nbytes / 20


@pytest.mark.parametrize("width", [0, 1])
@pytest.mark.parametrize("axis", [0, -1])
def test_lengths_that_would_wrap_around_in_numpy(plans, width, axis):
    parts = [np.broadcast_to(np.uint8(1), (length, width)) for length in (1, *[2**62] * 4)]
    with pytest.raises(ValueError, match="together too large to address"):
        nk.concat([part.T for part in parts] if axis else parts, axis)


def test_small_copies_compile_nothing(tmp_path):
    code = """
        import numpy as np, numbakit as nk
        x = nk.tile(nk.gather(np.eye(3), [2, 0]), (2, 2))
        x = nk.concat(nk.split(nk.strided_slice(x, np.s_[::-1]), 2), 1)
        print(nk.strided_slice_grad(nk.strided_slice_assign(x, 0, 2.0), np.s_[:2], (3, 12)).sum())
    """
    assert run_python(code, NUMBA_CACHE_DIR=tmp_path) == "28.0"
    assert not list(tmp_path.rglob("*.bin"))
