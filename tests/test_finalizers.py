"""Ctrl-C while an object dies, where Python would print it and go on."""

import _thread
import functools
import gc
import operator
import signal
from collections import deque

import numpy as np
import pytest

from numbakit.backends.cpu.memory import Arena, recycled_result
from tests.conftest import peer


@pytest.fixture(autouse=True)
def heed_ctrl_c():
    """A shell's background job starts with it ignored."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


def interrupt_while_dropping(owners):
    """The signal is due as the finalizers begin, since no Python runs between the two."""
    list(map(operator.call, [_thread.interrupt_main, owners.clear]))
    for _ in range(3):
        pass


def test_an_arena_gives_its_memory_back():
    owners = [Arena(spares := deque())]
    owners[0].allocate((1 << 18,), np.dtype("f4"))
    with pytest.raises(KeyboardInterrupt):
        interrupt_while_dropping(owners)
    assert len(spares) == 1


@pytest.mark.posix
def test_a_large_result_is_recycled_only_after_its_last_view():
    spares, size = deque(), 20 << 20
    first = recycled_result(spares, (size,), np.dtype("f4"))
    first[...], address = 1, first.ctypes.data
    view, first = first[::1000], None
    second = recycled_result(spares, (size,), np.dtype("f4"))
    second[...] = 2
    assert (view == 1).all()
    del view
    third = recycled_result(spares, (size,), np.dtype("f4"))
    third[...] = 3
    assert (third.ctypes.data, third.min(), second.max()) == (address, 3, 2)


class Owner:
    pass


@pytest.fixture
def when_gone():
    peer("numba_cuda")
    return peer("numbakit.backends.cuda.finalizing").when_gone


def test_what_a_gpu_holds_is_released(when_gone):
    owners, released = [Owner(), Owner()], []
    for number in range(2):
        when_gone(owners[number], functools.partial(released.append, number))
    assert not released
    with pytest.raises(KeyboardInterrupt):
        interrupt_while_dropping(owners)
    assert sorted(released) == [0, 1]


def test_an_owner_in_a_cycle_is_released_once(when_gone):
    owner, released = Owner(), []
    owner.itself = owner
    when_gone(owner, lambda: released.append(True))
    del owner
    gc.collect()
    assert released == [True]
